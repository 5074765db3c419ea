"""Copies of the state. Replay could not repeat a change that a node made to the original."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from flowfn._codec.classes import per_class
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._lowlevel import warn

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_CONTAINERS = frozenset({dict, list})
_new, _put = object.__new__, object.__setattr__


def isolated(value: Any) -> Any:
    """A deep copy, and for plain data and messages a much quicker one than `deepcopy` makes."""
    try:
        return _copy(value)
    except RecursionError:
        return copy.deepcopy(value)


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        twin = {**value}
        for key, item in value.items():
            if (cls := type(item)) not in _ATOMS:  # Most of what a message holds is empty.
                twin[key] = item.copy() if cls in _CONTAINERS and not item else _copy(item)
        return twin
    if kind is list:
        return [item if type(item) in _ATOMS else _copy(item) for item in value]
    if kind in _ATOMS:
        return value
    if kind is tuple:
        return tuple(map(_copy, value))
    if _is_model(kind) and getattr(value, "__pydantic_private__", True) is None:
        model, extra = _new(kind), value.__pydantic_extra__
        _put(model, "__dict__", _copy(value.__dict__))
        _put(model, "__pydantic_extra__", {} if extra == {} else _copy(extra))
        _put(model, "__pydantic_fields_set__", set(value.__pydantic_fields_set__))
        _put(model, "__pydantic_private__", None)
        return model
    try:
        return copy.deepcopy(value)
    except Exception:  # It cannot be stored either, and that has the better error.
        return value


@per_class
def _is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields__") and not getattr(cls, "__pydantic_root_model__", True)


def warn_of_lost_changes(
    who: str, state: Mapping[str, Any], copies: Mapping[str, Any], returned: Container[str]
) -> None:
    for key, value in copies.items():
        if value is not state[key] and key not in returned and _differs(state[key], value):
            warn(
                f"{who} changed {key!r} in place. That was a copy, as replay could not repeat the "
                f"change, so the state is as it was. Have a node return {{{key!r}: ...}}."
            )


def warn_of_lost_items(who: str, key: str, original: Any, copies: Any, returned: Any) -> None:
    """For a list with a reducer, which a node has both added to in place and returned items for."""
    if type(original) is not list or type(copies) is not list or len(copies) <= len(original):
        return
    pairs = enumerate(zip(original, copies, strict=False))
    first_new = next((at for at, pair in pairs if _differs(*pair)), len(original))
    if not _holds(returned, copies[first_new]):
        warn(
            f"{who} added to {key!r} in place, and returned other items. It added to a copy, as "
            "replay could not repeat that, so only what it returned is kept. Return the new "
            "items too, or add them to a list of its own."
        )


def _holds(value: Any, item: Any, depth: int = 6) -> bool:
    """Whether the item is in an update, which may lie in a `Command` in a list."""
    if value is item or not depth:
        return value is item
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
    else:
        parts = getattr(value, "__dict__", {}).values()
    return any(_holds(part, item, depth - 1) for part in parts)


def _differs(original: Any, copies: Any) -> bool:
    with suppress(Exception):  # Arrays have no plain answer to this.
        if original == copies:
            return False
    return fingerprint(original) != fingerprint(copies)
