"""Binding arguments to parameter names, several times faster than `inspect` does."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from flowfn._codec.annotations import signature

_ANYTHING = [
    Parameter("args", Parameter.VAR_POSITIONAL),
    Parameter("kwargs", Parameter.VAR_KEYWORD),
]


class Parameters:
    """The parameters of one callable. One that has no signature takes anything."""

    def __init__(self, fn: Callable[..., Any], *, follow_wrapped: bool = True) -> None:
        try:
            found = list(signature(fn, follow_wrapped=follow_wrapped).parameters.values())
        except (TypeError, ValueError):
            found = _ANYTHING

        def named(*kinds: object) -> list[str]:
            return [parameter.name for parameter in found if parameter.kind in kinds]

        self.names = [parameter.name for parameter in found]
        self.defaults = {p.name: p.default for p in found if p.default is not p.empty}
        self.positional = named(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.rest = "".join(named(Parameter.VAR_POSITIONAL))
        self.rest_keywords = "".join(named(Parameter.VAR_KEYWORD))
        self._keyword_only = named(Parameter.KEYWORD_ONLY)
        self._keywords = {*named(Parameter.POSITIONAL_OR_KEYWORD), *self._keyword_only}
        self._required = {*self.positional, *self._keyword_only} - self.defaults.keys()
        # With this many positional arguments and no others, a call is sure to fit.
        self._plain_counts = range(len(self._required), len(self.positional) + 1)
        if self._required.intersection(self._keyword_only):
            self._plain_counts = range(0)
        # The only parameter that needs an argument, if that may be given by position.
        self.sole = self.positional[0] if self._plain_counts[:1] == range(1, 2) else ""

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The arguments by name, or None if they do not fit."""
        bound = dict(zip(self.positional, args))  # noqa: B905 (a keyword would slow every call)
        if not kwargs and len(args) in self._plain_counts:
            return bound
        if len(args) > len(bound):
            if not self.rest:
                return None
            bound["*" + self.rest] = tuple(args[len(bound) :])
        for name, value in kwargs.items():
            if name in self._keywords:
                if name in bound:
                    return None
            elif not self.rest_keywords:
                return None
            elif name in self.positional:
                name = "**" + name
            bound[name] = value
        return bound if self._required <= bound.keys() else None

    def misfit(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TypeError:
        """Get Python's own words for a bad call, from an empty function with these parameters."""
        names = [*self.positional, *self._keyword_only, self.rest, self.rest_keywords]
        variables = tuple(filter(None, names))
        empty = (lambda: None).__code__
        code = empty.replace(
            co_argcount=len(self.positional),
            co_posonlyargcount=len(set(self.positional) - self._keywords),
            co_kwonlyargcount=len(self._keyword_only),
            co_nlocals=len(variables),
            co_varnames=variables,
            co_flags=empty.co_flags
            | (inspect.CO_VARARGS if self.rest else 0)
            | (inspect.CO_VARKEYWORDS if self.rest_keywords else 0),
        )
        twin = types.FunctionType(code, {})
        twin.__qualname__ = name
        twin.__defaults__ = tuple(None for each in self.positional if each in self.defaults)
        twin.__kwdefaults__ = {each: None for each in self._keyword_only if each in self.defaults}
        try:
            twin(*args, **kwargs)
        except TypeError as error:
            return error.with_traceback(None)
        return TypeError(f"{name}() cannot take these arguments")
