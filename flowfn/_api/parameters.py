"""A flow's parameters, for arguments that come from outside Python: as words, or as JSON."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import takewhile
from typing import Any, NamedTuple

from flowfn._api.program import INJECTED
from flowfn._codec.annotations import resolved, signature
from flowfn._codec.answers.schema import describe
from flowfn._codec.preview import preview
from flowfn._model.durations import DURATIONS, seconds_in
from flowfn._model.errors import UsageError


class Misfit(UsageError):
    """An argument does not fit the flow's parameters."""


class Parameter(NamedTuple):
    label: str
    """Its name, as a message shows it."""
    hint: Any

    def read(self, given: Any, read_as: Callable[[Any], Any]) -> Any:
        """Convert an argument. `read_as` does so for a schema or for None, or raises `Misfit`."""
        is_union = typing.get_origin(self.hint) in (typing.Union, types.UnionType)
        kinds = typing.get_args(self.hint) if is_union else (self.hint,)
        if timedelta not in kinds:
            return read_as(_as_schema(self.hint))
        # No schema reads a timedelta, and with none the flow would get text.
        with suppress(OverflowError):
            if isinstance(given, str) and (seconds := seconds_in(given)) is not None:
                return timedelta(seconds=seconds)
        for kind in kinds:
            if kind is not timedelta:
                with suppress(Misfit):
                    return read_as(_as_schema(kind))
        raise Misfit(
            f"{self.label} must be a duration such as {DURATIONS}, not {preview(given, 60)}."
        )


class Parameters:
    """Finds the parameter for each argument of one call. `skipped` counts `self`."""

    def __init__(self, fn: Callable[..., Any], skipped: int) -> None:
        self._fn = fn
        own = list(signature(fn).parameters.values())[skipped:]
        self._named = {
            p.name: p for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self.injected = {p.name for p in own[1:]} & INJECTED.keys()
        self._in_order = [p for p in own if p.kind <= p.VAR_POSITIONAL]
        # A stray value must not stand in for `previous`, or for another argument that is injected.
        self._in_order[1:] = takewhile(lambda p: p.name not in INJECTED, self._in_order[1:])
        self._any_name = next((p for p in own if p.kind is p.VAR_KEYWORD), None)

    def named(self, name: str, advice: str = "") -> Parameter:
        if (found := self._named.get(name, self._any_name)) is None:
            names = ", ".join(self._named) or "none"
            raise Misfit(f"The flow has no parameter `{name}`, only: {names}.{advice}")
        return Parameter(f"`{name}`", _hint_of(self._fn, found))

    def next_in_order(self, given: Any) -> Parameter:
        if not self._in_order:
            raise Misfit(f"The flow has no parameter left for {preview(given, 60)}.")
        if (first := self._in_order[0]).kind is not first.VAR_POSITIONAL:
            del self._in_order[0]
        return Parameter(f"`{first.name}`", _hint_of(self._fn, first))


def _hint_of(fn: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    hint = resolved(parameter.annotation, fn, Any, include_extras=True)
    try:
        return hint | None if parameter.default is None and hint is not Any else hint
    except TypeError:
        return Any


def _as_schema(hint: Any) -> Any:
    """The annotation as a schema, or None if it does not say how to read a value."""
    try:
        return hint if describe(hint) else None
    except (AttributeError, SyntaxError, TypeError, UsageError):
        return None
