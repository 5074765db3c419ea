"""Which attributes a function's code may reach, to tell who changed an object that two share."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

_MOST_FUNCTIONS = 200


def names_used(fn: Any, cls: type) -> frozenset[str]:
    """The names in its code, in the methods of `cls` that it names, and in its helpers."""
    function = function_of(fn)
    return frozenset() if function is None else _names_used(function, cls)


@functools.lru_cache(maxsize=64)
def _names_used(start: types.FunctionType, cls: type) -> frozenset[str]:
    names: set[str] = set()
    found = [start]
    for function in found:
        new = _names_in(function.__code__) - names
        names |= new
        for name in sorted(new):
            for held in inspect.getattr_static(cls, name, None), function.__globals__.get(name):
                callee = function_of(held)
                if callee is not None and callee not in found and len(found) < _MOST_FUNCTIONS:
                    found.append(callee)
    return frozenset(names)


def function_of(thing: Any) -> types.FunctionType | None:
    for wrapper in ("__wrapped__", "func", "__func__", "fget"):
        if callable(thing) or isinstance(thing, property | classmethod):
            inner = inspect.getattr_static(thing, wrapper, None)
            if inner is not None and not isinstance(thing, type):
                return function_of(getattr(thing, wrapper))
    return thing if isinstance(thing, types.FunctionType) else None


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
