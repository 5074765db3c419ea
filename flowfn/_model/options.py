"""Check the options and the ids that a decorator or a method was given."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from flowfn._model.errors import LimitExceeded, UsageError

Options = TypeVar("Options")

MAX_THREAD_ID_BYTES = 1024


class Nothing:
    def __repr__(self) -> str:
        return "..."

    def __reduce__(self) -> str:
        """A copy is the same object, as in a `Command` that a `Send` carries."""
        return "NOTHING"


NOTHING: Any = Nothing()
"""The default of parameters for which None is a value."""


def respelled(options: Options) -> Options:
    """Accept the old names that LangGraph still accepts."""
    given: Any = options
    for old, new in (("retry", "retry_policy"), ("config_schema", "context_schema")):
        if old in given:
            _warn_of_old_name(old, new)
            given.setdefault(new, given.pop(old))
    return options


def renamed(taker: str, extra: Mapping[str, Any], **names: tuple[str, Any]) -> list[Any]:
    """The values of parameters that may be among the `extra` keywords, under their old names.

    `names` has the new name for each old one, and what was given under that.
    """
    for old in extra:
        if old not in names:
            raise TypeError(f"{taker} has no option {old}=.")
        _warn_of_old_name(old, names[old][0])
    return [extra.get(old) if value is None else value for old, (_, value) in names.items()]


def _warn_of_old_name(old: str, new: str) -> None:
    warnings.warn(f"{old}= is deprecated. Write {new}=.", DeprecationWarning, stacklevel=4)


def check_options(taker: str, given: Iterable[str], known: type, *others: str) -> None:
    """`known` is a TypedDict. `others` are the options that have parameters of their own."""
    if unknown := set(given).difference(known.__annotations__):
        names = ", ".join([*others, *known.__annotations__])
        raise TypeError(f"{taker} has no option {min(unknown)}=. It has {names}.")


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


def is_storable(text: str) -> bool:
    """No database takes a lone surrogate, and PostgreSQL takes no NUL."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def to_thread_id(given: object) -> str:
    is_number = isinstance(given, int) and not isinstance(given, bool)
    # Several libraries have a UUID class of their own.
    is_uuid = hasattr(given, "urn") and given.urn == f"urn:uuid:{given}"
    text = str(given) if is_number or is_uuid else given
    if not isinstance(text, str) or not text:
        raise UsageError(
            f"A thread id is text that is not empty, a number or a UUID, not {given!r}."
        )
    if (size := len(text.encode(errors="replace"))) > MAX_THREAD_ID_BYTES:
        raise LimitExceeded(
            f"The thread id {text[:30]!r}... has {size:,} bytes, over the limit of "
            f"{MAX_THREAD_ID_BYTES:,}. Use a hash of it."
        )
    if not is_storable(text):
        raise UsageError(f"The thread id {text!r} has a NUL or a lone surrogate. Leave that out.")
    return str.__str__(text)
