"""What a task's result and its rows say of whether replay can stand in for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from flowfn._codec.classes import attributes_of, fields_of, set_attributes
from flowfn._codec.encoding import SCALARS
from flowfn._codec.identity.entries import Row
from flowfn._codec.identity.parts import WHOLE
from flowfn._codec.identity.table import entry_of
from flowfn._codec.identity.views import files
from flowfn._engine.step import Step
from flowfn._engine.tracking import blame, messages

_MOST_MEMBERS = 200
_SAVING = {"save", "asave", "update", "aupdate", "bulk_update", "refresh_from_db", "delete"}

At = list[int | str]
"""Where in a result: nowhere further for the result itself, or at one index or key."""


def members(result: Any) -> dict[int, At]:
    """By id, the result and the values directly in it."""
    found: dict[int, At] = {}
    if type(result) is dict:
        keyed = islice(result.items(), _MOST_MEMBERS)
        found = {id(member): [key] for key, member in keyed if type(key) in (str, int)}
    elif type(result) in (list, tuple):
        found = {id(member): [index] for index, member in enumerate(result[:_MOST_MEMBERS])}
    return {**found, id(result): []}


def can_put_back(obj: object, changed: list[str]) -> bool:
    """Whether the stored copy of an object has all its changes in attributes."""
    return WHOLE not in changed and set(changed) <= attributes_of(obj).keys()


def put_back(result: Any, at: At, original: object, names: list[str]) -> Any:
    """Give the original the changes that its stored copy has, and put it in that copy's place."""
    copy = result[at[0]] if at else result
    if type(copy) is not type(original):
        return result
    held = attributes_of(copy)
    set_attributes(original, {name: held[name] for name in names if name in held})
    if not at:
        return original
    rebuilt: Any = list(result) if type(result) is tuple else result
    rebuilt[at[0]] = original
    return type(result)(rebuilt)


def is_read_through(obj: Any, changed: list[str]) -> bool:
    """A file that a task has read to its end holds nothing more for any other."""
    if changed != ["position"]:
        return False
    with suppress(Exception):
        return files.is_at_end(obj)
    return False


def unsaved(step: Step, row: Any, entry: Row, before: dict[str, Any]) -> list[str]:
    """The columns that a task set and did not save."""
    if entry.is_dirty is not None and not entry.is_dirty(row):
        return []
    after = entry.columns(row)
    names = [name for name in before if after.get(name, before[name]) is not before[name]]
    names = [
        name for name in names if type(after[name]) not in SCALARS or after[name] != before[name]
    ]
    if names and entry.is_dirty is None and _SAVING & blame.names_used(step.spec.fn, type(row)):
        return []
    return names


def doubt_attached_rows(step: Step, result: object) -> None:
    for value in islice(_sample(result, 3), _MOST_MEMBERS):
        entry = entry_of(value)
        if isinstance(entry, Row) and entry.is_attached(value):
            step.doubt(f"attached {step.spec.name}", messages.attached(value))
            return


def _sample(value: Any, depth: int) -> Iterator[Any]:
    """A value, and the first values in it. A list of rows is told by its first ones."""
    if type(value) in SCALARS:
        return
    yield value
    inner: Any = ()
    if isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, list | tuple | set) or hasattr(type(value), "_mapping"):
        inner = value
    elif fields_of(type(value)):
        inner = attributes_of(value).values()
    for member in islice(inner, 16 if depth else 0):
        yield from _sample(member, depth - 1)
