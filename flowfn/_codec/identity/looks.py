"""A look at an object that is cheap however large it is, to see later which parts have changed.

A small part is read whole. Of a large one only the surface is: its size, its first and last items,
and whether it is still the same object.
"""

from __future__ import annotations

import array
import collections
import functools
import types
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from flowfn._codec.classes import attributes_of, is_a, lineage, name_of, per_class
from flowfn._codec.encoding import SCALARS, joined, sized, text
from flowfn._codec.format1.kinds import OTHER, kind_of
from flowfn._codec.identity.entries import Entry, Handle, Row
from flowfn._codec.identity.parts import WHOLE, Parts, held_by, is_private, readable_parts
from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.table import is_handle
from flowfn._codec.identity.views import tensors
from flowfn._codec.identity.walk import StrictWalk, entry_for

SMALL = 1_000
"""The most values in a part that is read whole. A kilobyte of text or of an array counts as one."""

_SMALL_IN_ALL = 2 * SMALL
_SURFACE_VALUES = 64
_ENDS = 4
_SEQUENCES = (list, tuple, collections.deque)
_BUFFERS = (str, bytes, bytearray, array.array)
_TABLES = {
    *("pandas.NDFrame", "pandas.Index", "pandas.ExtensionArray", "pyarrow.Table"),
    *("polars.DataFrame", "polars.Series"),
}

Look = dict[str, tuple[bytes, int]]
"""For each part, what any process would see of it, and its address if that is only its surface."""


class _Walk(StrictWalk):
    """The walk of a small part. It pins nothing, and to use a handle is no change."""

    __slots__ = ()
    omits_defaults = False

    def name(self, thing: Any) -> str:
        return name_of(thing)

    def _parts_of(self, value: object, entry: Entry | None) -> Parts:
        return _watched_parts(value, entry)


def _watched_parts(value: object, entry: Entry | None) -> Parts:
    if isinstance(entry, Handle):
        return {}
    # A private handle is often made when it is first needed, and then again after a resume.
    return {
        name: part
        for name, part in readable_parts(value, entry).items()
        if not (is_private(name) and (part is None or is_handle(part)))
    }


def large_parts(obj: object) -> frozenset[str]:
    """The parts that would take a look at this object past its limit."""
    parts = _watched_parts(obj, entry_for(obj))
    weights = {name: _weigh(part, obj) for name, part in parts.items()}
    total, large = 0, []
    for name in sorted(weights, key=lambda name: (weights[name], name)):
        total += weights[name] - 1
        if weights[name] > SMALL or total > _SMALL_IN_ALL:
            large.append(name)
    return frozenset(large)


def look_at(obj: object, large: frozenset[str]) -> Look:
    parts, walk, look = _watched_parts(obj, entry_for(obj)), _Walk(Pins()), {}
    walk.skip(obj, parts)
    for name, part in sorted(parts.items()):  # In a cycle the order counts.
        cls = type(part)
        if cls in SCALARS and (cls not in _BUFFERS or len(part) < SMALL):
            look[name] = SCALARS[cls](part), 0
        elif name not in large and _weigh(part, obj) <= SMALL:
            look[name] = walk.encode(part), 0
        else:
            is_kept = name != WHOLE and attributes_of(obj).get(name) is part
            look[name] = _Surface(obj).of(part), id(part) if is_kept else 0
    return look


def differing(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


@per_class
def _shape_of(cls: type) -> str:
    bases = set(lineage(cls))
    if "torch.Tensor" in bases:
        return "tensor"
    return "array" if "numpy.ndarray" in bases else "table" if bases & _TABLES else ""


def _weigh(part: object, owner: object) -> int:
    """Count the values in a part, but not far past the limit."""
    weight, stack = 0, [part]
    seen = {} if part is owner else {id(owner): owner}
    while stack and weight <= SMALL:
        value = stack.pop()
        weight += 1
        if isinstance(value, _BUFFERS):
            weight += len(value) >> 10
        elif type(value) not in SCALARS and id(value) not in seen:
            seen[id(value)] = value
            extra, inner = _contents(value)
            weight += extra
            stack += inner
    return weight


def _contents(value: Any) -> tuple[int, Iterable[Any]]:
    """Its own weight, and the values in it."""
    if isinstance(value, (dict, set, frozenset, *_SEQUENCES)):
        if len(value) > SMALL:
            return len(value), ()
        return 0, chain(*zip(*value.items(), strict=True)) if isinstance(value, dict) else value
    if (shape := _shape_of(type(value))) == "array":
        return value.size if value.dtype.hasobject else value.nbytes >> 10, ()
    if shape == "tensor" and tensors.is_dense(value):
        return value.nbytes >> 10, ()
    if shape == "table":
        rows, columns = (*value.shape, 1)[:2]
        return columns * (50 + rows // 10), ()
    if isinstance(value, memoryview):
        return value.nbytes >> 10, ()
    if isinstance(value, types.FunctionType):
        return 0, [*(value.__closure__ or ()), value.__defaults__]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return 0, [value.__self__]
    if isinstance(value, functools.partial):
        return 0, [value.func, value.args, value.keywords]
    entry = entry_for(value)
    if isinstance(value, type | types.ModuleType) or isinstance(entry, Handle | Row):
        return 0, ()
    if entry is not None or kind_of(value).nature is OTHER:
        return 0, readable_parts(value, entry).values()
    return 0, held_by(value).values()


class _Surface:
    def __init__(self, owner: object) -> None:
        self._room = _SURFACE_VALUES
        self._owner = owner

    def of(self, value: Any) -> bytes:
        self._room -= 1
        cls = type(value)
        if isinstance(value, _BUFFERS):
            return text(f"{len(value)} {value[:64]!r} {value[-64:]!r}")
        if cls in SCALARS:
            return SCALARS[cls](value)
        found = [text(name_of(cls))]
        if isinstance(value, (dict, set, frozenset, *_SEQUENCES)):
            found.append(b"%d;" % len(value))
        elif (shape := _shape_of(cls)) == "tensor":
            return joined(b"S", [*found, sized(b"b", tensors.sample(value, _SURFACE_VALUES))])
        elif shape:
            return joined(b"S", [*found, text(str(value.shape)), _sample(value, shape)])
        with suppress(RuntimeError):  # Another thread is changing it.
            for inner in self._inside(value):
                if self._room > 0 and inner is not self._owner:
                    found.append(self.of(inner))
        return joined(b"S", found)

    @staticmethod
    def _inside(value: Any) -> list[Any]:
        if isinstance(value, (dict, *_SEQUENCES)):
            items = value.values() if isinstance(value, dict) else value
            return [*islice(reversed(items), _ENDS), *islice(items, _ENDS)]
        entry = entry_for(value)
        if entry is not None or isinstance(value, type | types.ModuleType | types.FunctionType):
            return []
        if is_a(value, "torch.Module"):  # It keeps its weights in private attributes.
            weights = list(value.parameters())
            return [value.training, *weights[-_ENDS:], *weights[:_ENDS]]
        held = held_by(value)
        # Scalars come first, as they take the least room. Private attributes may be caches.
        names = sorted(held, key=lambda name: (type(held[name]) not in SCALARS, str(name)))
        return [held[name] for name in names if not is_private(str(name))]


def _sample(value: Any, shape: str) -> bytes:
    if shape == "table" or value.dtype.hasobject or value.dtype.names or not value.size:
        return b""
    return sized(b"b", value.flat[:: max(value.size // _SURFACE_VALUES, 1)].tobytes())
