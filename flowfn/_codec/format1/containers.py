"""Encodings of sequences, mappings and sets."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from flowfn._codec.classes import attributes_of, name_of
from flowfn._codec.encoding import SCALARS, Steps, each, joined, text
from flowfn._codec.format1.columns import SHORTEST_COLUMN, can_sort, columns

_first = itemgetter(0)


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
