"""Copies of the state. Replay could not repeat a change that a node made to the original."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from typing import Any

from flowfn._codec.classes import model_setters, per_class
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._lowlevel import warn

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


def isolated(value: Any) -> Any:
    """A deep copy, and for plain data and messages a much quicker one than `deepcopy` makes."""
    try:
        return _copy(value)
    except RecursionError:
        return copy.deepcopy(value)


def _copy(value: Any) -> Any:
    kind = type(value)
    return value if kind in _ATOMS else _copier(kind)(value)


@per_class
def _copier(cls: type) -> Callable[[Any], Any]:
    if hasattr(cls, "__pydantic_fields__") and not getattr(cls, "__pydantic_root_model__", True):
        return _model_copier(cls)
    return _COPIERS.get(cls, _copy_other)


def _copy_dict(value: dict[Any, Any]) -> dict[Any, Any]:
    twin = value.copy()
    for key, item in value.items():
        # Most of what a message holds is None, text or empty, and that takes no call.
        if item is None or (kind := type(item)) is str:
            continue
        if kind is dict:
            twin[key] = _copy_dict(item) if item else {}
        elif kind is list:
            twin[key] = _copy_list(item) if item else []
        elif kind not in _ATOMS:
            twin[key] = _copier(kind)(item)
    return twin


def _copy_list(value: Iterable[Any]) -> list[Any]:
    return [item if (kind := type(item)) in _ATOMS else _copier(kind)(item) for item in value]


def _model_copier(cls: type) -> Callable[[Any], Any]:
    set_values, set_given, set_extra, set_private = model_setters(cls)
    new = object.__new__

    def copy_model(model: Any) -> Any:
        if getattr(model, "__pydantic_private__", True) is not None:
            return _copy_other(model)
        twin: Any = new(cls)
        extra = model.__pydantic_extra__
        set_values(twin, _copy_dict(model.__dict__))
        set_given(twin, {*model.__pydantic_fields_set__})
        set_extra(twin, {} if extra == {} else _copy(extra))
        set_private(twin, None)
        return twin

    return copy_model


def _copy_other(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # It cannot be stored either, and that has the better error.
        return value


_COPIERS: dict[type, Callable[[Any], Any]] = {
    dict: _copy_dict,
    list: _copy_list,
    tuple: lambda value: tuple(_copy_list(value)),
}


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
