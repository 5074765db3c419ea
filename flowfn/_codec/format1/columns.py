"""Encodings of sequences, mappings and sets. Long ones are columns, with no Python call per item.

A column is split by type. Scalars of one type are packed, and the contents of all its lists, or of
all its dicts, form further columns. What is left is yielded, as in any other encoder. Each choice
depends on content alone, and so the numbers here are part of the storage format.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import countOf, itemgetter
from typing import Any

from flowfn._codec.classes import attributes_of, name_of
from flowfn._codec.encoding import SCALARS, Steps, each, joined, sized, text

_first = itemgetter(0)

SHORTEST_COLUMN = 16
_SHORTEST_MIXED = 64
_ROOM_PER_ITEM = 128
_DEEPEST = 12
_BLOCK_ITEMS = 256
_BLOCK_CHARACTERS = 2**18
_CONTAINERS = (list, tuple, dict)
_NAN = struct.unpack(">d", b"\x7f\xf8\0\0\0\0\0\0")[0]


def sequence(tag: bytes, items: Sequence[Any]) -> bytes | Steps:
    if len(items) >= SHORTEST_COLUMN:
        return columns(tag, tuple(items))
    try:
        return joined(tag, [SCALARS[type(item)](item) for item in items])
    except KeyError:
        return each(tag, tuple(items))


def mapping(tag: bytes, value: Mapping[Any, Any]) -> bytes | Steps:
    return paired(tag, list(value.items()))


def paired(tag: bytes, pairs: list[tuple[Any, Any]]) -> bytes | Steps:
    if len(pairs) >= SHORTEST_COLUMN and can_sort(map(_first, pairs)):
        pairs.sort(key=_first)
        return columns(tag, *zip(*pairs, strict=True))
    try:
        parts = [SCALARS[type(key)](key) + SCALARS[type(item)](item) for key, item in pairs]
    except KeyError:
        return _each_pair(tag, pairs)
    parts.sort()
    return joined(tag, parts)


def _each_pair(tag: bytes, pairs: list[tuple[Any, Any]]) -> Steps:
    parts = []
    for outline, (key, item) in sorted(((_outline(pair[0]), pair) for pair in pairs), key=_first):
        head = outline if type(key) in SCALARS else (yield key)
        scalar = SCALARS.get(type(item))
        parts.append(head + (scalar(item) if scalar else (yield item)))
    return joined(tag, sorted(parts))


def unordered(tag: bytes, value: Collection[Any]) -> Steps:
    items = tuple(value)
    if len(items) >= SHORTEST_COLUMN and can_sort(items):
        return (yield from columns(tag, sorted(items)))
    parts = []
    for outline, item in sorted(((_outline(item), item) for item in items), key=_first):
        parts.append(outline if type(item) in SCALARS else (yield item))
    return joined(tag, sorted(parts))


def _outline(value: Any, depth: int = 2) -> bytes:
    """A shallow encoding, by which to visit members in the same order in every process.

    The order matters only in a cycle, whose encoding depends on where it is entered.
    """
    if scalar := SCALARS.get(type(value)):
        return scalar(value)
    if type(value) is tuple:
        return b"".join([_outline(item, depth - 1) for item in value[:8]]) if depth else b""
    parts = [
        text(str(name)) + scalar(item)
        for name, item in attributes_of(value).items()
        if (scalar := SCALARS.get(type(item)))
    ]
    return text(name_of(type(value))) + b"".join(sorted(parts))


def can_sort(keys: Iterable[Any]) -> bool:
    return set(map(type, keys)) in ({str}, {int})


def columns(tag: bytes, *contents: Sequence[Any]) -> Steps:
    parts = []
    for items in contents:
        try:
            parts.append((yield from _Flattener(len(items)).column(items, 0)))
        except (_TooLarge, KeyError, RuntimeError):  # or another thread is changing a dict
            parts.append((yield from each(b"*e", items)))
    return joined(tag, parts)


class _TooLarge(Exception):
    pass


class _Flattener:
    """A splitter of nested data into columns. It has limits, as it cannot see sharing or cycles."""

    def __init__(self, count: int) -> None:
        self._room = _ROOM_PER_ITEM * count

    def column(self, items: Sequence[Any], depth: int) -> Steps:
        if len(items) >= SHORTEST_COLUMN:
            cls = type(items[0])
            if countOf(map(type, items), cls) < len(items):
                if len(items) >= _SHORTEST_MIXED:
                    return (yield from self._mixed(items, depth))
            elif cls in _CONTAINERS:
                return (yield from self._containers(cls, items, depth + 1))
            elif cls in _PACKERS and (packed := _PACKERS[cls](items)):
                return packed
        return (yield from each(b"*e", items))

    def _mixed(self, items: Sequence[Any], depth: int) -> Steps:
        codes = bytes(map(_CODES.get, map(type, items), repeat(0)))
        parts = [sized(b"b", codes)]
        for code in sorted(set(codes)):
            group = list(compress(items, codes.translate(_SELECTORS[code])))
            parts.append((yield from self.column(group, depth) if code else each(b"*e", group)))
        return joined(b"*m", parts)

    def _containers(self, cls: type, rows: Sequence[Any], depth: int) -> Steps:
        self._room -= sum(map(len, rows))
        if self._room < 0 or depth > _DEEPEST:
            raise _TooLarge
        empty = yield cls()  # This also tells the walk whether there is data that can change.
        if cls is dict:
            return joined(b"*c", [empty, (yield from self._dicts(rows, depth))])
        contents = yield from self.column(list(chain.from_iterable(rows)), depth)
        return joined(b"*c", [empty, _lengths(rows), contents])

    def _dicts(self, rows: Sequence[dict[Any, Any]], depth: int) -> Steps:
        keys = list(chain.from_iterable(rows))
        if not can_sort(keys):
            return (yield from each(b"*e", rows))
        names = set(keys)
        if len(names) * len(rows) == len(keys):  # Every row has every name.
            parts = [(yield from each(b"*n", header := sorted(names)))]
            for name in header:
                parts.append((yield from self.column([*map(itemgetter(name), rows)], depth)))
            return joined(b"*t", parts)
        ordered = list(map(sorted, rows))
        values = [row[key] for row, own in zip(rows, ordered, strict=True) for key in own]
        key_column = yield from self.column(list(chain.from_iterable(ordered)), depth)
        value_column = yield from self.column(values, depth)
        return joined(b"*d", [_lengths(rows), key_column, value_column])


def _lengths(items: Sequence[Any]) -> bytes:
    return sized(b"*l", struct.pack(f"<{len(items)}q", *map(len, items)))


def _texts(items: Sequence[str]) -> bytes:
    """Encode strings in blocks, so that no large copy is made."""
    parts: list[bytes] = []
    for start in range(0, len(items), _BLOCK_ITEMS):
        block = items[start : start + _BLOCK_ITEMS]
        if sum(map(len, block)) > _BLOCK_CHARACTERS or "\0" in "".join(block):
            parts += map(text, block)
        else:
            parts.append(b"*" + text("\0".join(block)))
    return joined(b"*s", parts)


def _ints(items: Sequence[int]) -> bytes | None:
    try:
        return sized(b"*i", struct.pack(f"<{len(items)}q", *items))
    except struct.error:
        return None


def _floats(items: Sequence[float]) -> bytes:
    if (total := sum(items)) != total:
        items = [item if item == item else _NAN for item in items]  # A NaN has many bit patterns.
    return sized(b"*f", struct.pack(f"<{len(items)}d", *items))


_PACKERS: dict[type, Callable[[Sequence[Any]], bytes | None]] = {
    type(None): lambda items: b"*N%d;" % len(items),
    bool: lambda items: sized(b"*b", bytes(items)),
    int: _ints,
    float: _floats,
    str: _texts,
}
_CODES = {cls: code for code, cls in enumerate([*_PACKERS, *_CONTAINERS], 1)}
_SELECTORS = [(bytes(code) + b"\1").ljust(256, b"\0") for code in range(len(_CODES) + 1)]
