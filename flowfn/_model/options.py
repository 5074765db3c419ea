"""Check the options that a decorator or a method was given."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from flowfn._model.errors import UsageError
from flowfn._model.thread_ids import is_storable

Options = TypeVar("Options")

NOTHING: Any = type("Nothing", (), {"__repr__": lambda self: "..."})()
"""The default of parameters for which None is a value."""


def respelled(options: Options) -> Options:
    """Accept the old names that LangGraph still accepts."""
    given: Any = options
    for old, new in (("retry", "retry_policy"), ("config_schema", "context_schema")):
        if old in given:
            warnings.warn(f"{old}= is deprecated. Write {new}=.", DeprecationWarning, stacklevel=3)
            given.setdefault(new, given.pop(old))
    return options


def check_options(taker: str, given: Iterable[str], known: type, *others: str) -> None:
    """`known` is a TypedDict. `others` are the options that have parameters of their own."""
    if unknown := sorted(set(given) - known.__annotations__.keys()):
        names = ", ".join([*others, *known.__annotations__])
        raise TypeError(f"{taker} has no option {unknown[0]}=. It has {names}.")


def check_text(what: str, text: object) -> None:
    if not (isinstance(text, str) and text and is_storable(text)):
        raise UsageError(
            f"{what} takes text that is not empty and has no NUL or lone surrogate, not {text!r}."
        )


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 0:
            raise UsageError(f"{name}= takes a whole number that is not negative, not {count!r}.")


def check_at_least(name: str, number: object, least: int) -> None:
    if type(number) is not int or number < least:
        raise UsageError(f"{name}= takes a whole number from {least} up, not {number!r}.")
