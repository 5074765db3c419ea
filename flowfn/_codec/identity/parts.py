"""The named parts of an object that is not plain data, so that each can be compared by itself."""

from __future__ import annotations

import gc
import operator
import types
from collections.abc import Iterator
from itertools import count
from typing import Any

from flowfn._codec.classes import attributes_of, has_named_fields, name_of
from flowfn._codec.format1.kinds import MUTABLE, OTHER, kind_of
from flowfn._codec.format1.objects import lasting, pickled_parts
from flowfn._codec.identity.entries import Data, Entry, Handle, Ignoring, Row, UnreadableError
from flowfn._codec.identity.table import entry_of

WHOLE = ""
"""The name of the part that is all of an object, or all that its attributes do not hold."""

Parts = dict[str, Any]


def parts_of(value: Any, entry: Entry | None) -> Parts:
    """An object's parts. This raises `UnreadableError` if it shows nothing of what it holds."""
    if isinstance(entry, Data):
        return _named(entry.view(value))
    if isinstance(entry, Handle):
        target = entry.target and entry.target(value)
        return {} if target is None else _named(target, "target")
    if isinstance(entry, Row):
        return dict(entry.columns(value))
    return without_ignored(_own_parts(value), entry)


def without_ignored(parts: Parts, entry: Entry | None) -> Parts:
    if isinstance(entry, Ignoring):
        return {name: part for name, part in parts.items() if name not in entry.names}
    return parts


def readable_parts(value: Any, entry: Entry | None) -> Parts:
    try:
        return parts_of(value, entry)
    except UnreadableError:
        return {}


def is_private(name: str) -> bool:
    return name[:1] == "_"


def _named(view: object, otherwise: str = WHOLE) -> Parts:
    is_named = type(view) is dict and all(type(name) is str for name in view)
    return view if is_named else {otherwise: view}  # type: ignore[return-value]


def _own_parts(value: Any) -> Parts:
    cls = type(value)
    if cls is types.CellType:
        return {WHOLE: value.cell_contents}
    if cls is types.GeneratorType:
        return _generator(value.__qualname__, value.gi_frame)
    if cls is types.AsyncGeneratorType:
        return _generator(value.__qualname__, value.ag_frame)
    if cls.__module__ == "unittest.mock":  # A mock records its calls.
        return {}
    if has_named_fields(cls):
        return {**held_by(value), **hidden_in_model(value)}
    if isinstance(value, tuple | frozenset) or kind_of(value).nature is MUTABLE:
        return {WHOLE: value}
    try:
        if cls.__module__ != "itertools":  # It warns when it is pickled.
            return _pickled(value)
    except Exception:
        pass
    parts = held_by(value)
    if isinstance(value, Iterator):
        return {**parts, **_iterator(value)}
    if not parts:
        raise UnreadableError(f"a {name_of(cls)} does not show what it holds")
    return parts


def held_by(value: object) -> Parts:
    return lasting(type(value), attributes_of(value))


def hidden_in_model(value: Any) -> Parts:
    """What a pydantic model keeps beside its fields."""
    if not hasattr(type(value), "__pydantic_extra__"):
        return {}
    extra = getattr(value, "__pydantic_extra__", None) or {}
    return {**extra, **(getattr(value, "__pydantic_private__", None) or {})}


def _pickled(value: Any) -> Parts:
    """What pickle would store, as its class knows best which of its attributes matter."""
    if isinstance(reduced := pickled_parts(value), str):
        return {WHOLE: reduced}
    arguments, held, items, pairs = reduced
    parts: Parts = {}
    if type(held) is dict and all(type(name) is str for name in held):
        parts, held = lasting(type(value), held), None
    if arguments or held is not None or items or pairs:
        parts[WHOLE] = arguments, held, items, pairs
    return parts


def _generator(name: str, frame: types.FrameType | None) -> Parts:
    if frame is None:
        return {"function": name, "_position": "ended"}
    # An object such as `self` may be large, and is not what the generator runs over.
    variables = {
        name: type(held) if _is_unrelated(held) else held for name, held in frame.f_locals.items()
    }
    line = (frame.f_lineno or 0) - frame.f_code.co_firstlineno
    return {"function": name, "_variables": variables, "_position": line}


def _is_unrelated(value: object) -> bool:
    is_plain = entry_of(value) is None and kind_of(value).nature is OTHER
    return is_plain and not isinstance(value, Iterator)


def _iterator(value: Iterator[Any]) -> Parts:
    """The parts of an iterator written in C: at most its sources, and how far it has come."""
    counted = repr(value) if type(value) is count else getattr(value, "line_num", None)
    sources = [held for held in gc.get_referents(value) if isinstance(held, Iterator)]
    return {"_position": (counted, operator.length_hint(value)), "_sources": sources}
