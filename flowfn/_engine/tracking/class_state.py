"""What a class holds for all its objects. It is no part of an argument, so nothing puts it back."""

from __future__ import annotations

from collections import deque
from typing import Any

from flowfn._codec.classes import per_class
from flowfn._codec.identity.table import ignored_in

_CONTAINERS = (list, dict, set, deque)


def look_at(owner: object) -> dict[str, Any]:
    """The numbers in a class, or in an object's class, and the lengths of its containers."""
    cls = owner if isinstance(owner, type) else type(owner)
    names = (name for name in _names_in(cls) if name not in ignored_in(cls))
    return {name: _mark(getattr(cls, name, None)) for name in names}


def _mark(value: object) -> object:
    return (id(value), len(value)) if isinstance(value, _CONTAINERS) else repr(value)


@per_class
def _names_in(cls: type) -> list[str]:
    """The bases from other modules are left out, as libraries keep caches in theirs."""
    return [
        name
        for base in cls.__mro__
        if base.__module__ == cls.__module__
        for name, value in vars(base).items()
        if issubclass(type(value), (*_CONTAINERS, int, float)) and not name.endswith("_")
    ]
