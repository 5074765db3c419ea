"""The canonical bytes of scalars and built-in containers. They are part of the storage format.

Every encoding starts with a tag and shows where it ends, so encodings can be joined without
ambiguity. An encoder of nested values is a generator: it yields a child and is sent the child's
encoding. So the depth of a value never becomes the depth of Python's stack.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from flowfn._codec.classes import attributes_of, name_of

Steps = Generator[Any, bytes, bytes]

_LONGEST_UNHASHED = 96
_SHORTEST_PACKED = 16


def digest(data: Any) -> bytes:
    return blake2b(data, digest_size=16).digest()


def sized(tag: bytes, data: Any) -> bytes:
    """Encode a flat buffer. A long one is hashed, so that no parent copies it."""
    size = len(data)
    if size > _LONGEST_UNHASHED:
        return b"%b#%b" % (tag, blake2b(data, digest_size=16).digest())
    return b"%b%d:%b" % (tag, size, data)


def joined(tag: bytes, parts: Iterable[bytes]) -> bytes:
    return sized(tag, b"".join(parts))


def text(value: str) -> bytes:
    return sized(b"s", str.encode(value, "utf-8", "surrogatepass"))


SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"N",
    bool: lambda value: b"T" if value else b"F",
    int: b"i%x;".__mod__,
    float: lambda value: b"f%b;" % float.hex(value).encode(),
    str: text,
    bytes: lambda value: sized(b"b", value),
}


def sequence(tag: bytes, items: Sequence[Any]) -> bytes | Steps:
    if len(items) >= _SHORTEST_PACKED and (packed := _packed(items)):
        return sized(tag, packed)
    try:
        return joined(tag, [SCALARS[type(item)](item) for item in items])
    except KeyError:
        return each(tag, tuple(items))


def each(tag: bytes, items: Iterable[Any]) -> Steps:
    parts = []
    for item in items:
        scalar = SCALARS.get(type(item))
        parts.append(scalar(item) if scalar else (yield item))
    return joined(tag, parts)


def _packed(items: Sequence[Any]) -> bytes | None:
    """Encode items that are all ints, all floats or all strings, with no Python call for each."""
    kind, count = type(items[0]), len(items)
    if kind not in (int, float, str) or len(set(map(type, items))) > 1:
        return None
    if kind is str:
        lengths = struct.pack(f"<{count}q", *map(len, items))
        return sized(b"S", lengths) + text("".join(items))
    if kind is float:
        # A NaN has many bit patterns.
        has_nan = any(map(math.isnan, items))
        return None if has_nan else sized(b"D", struct.pack(f"<{count}d", *items))
    try:
        return sized(b"Q", struct.pack(f"<{count}q", *items))
    except struct.error:
        return None


def mapping(tag: bytes, value: Mapping[Any, Any]) -> bytes | Steps:
    pairs = list(value.items())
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


def unordered(tag: bytes, items: Collection[Any]) -> Steps:
    parts = []
    for outline, item in sorted(((_outline(item), item) for item in tuple(items)), key=_first):
        parts.append(outline if type(item) in SCALARS else (yield item))
    return joined(tag, sorted(parts))


def _first(pair: tuple[bytes, Any]) -> bytes:
    return pair[0]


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
