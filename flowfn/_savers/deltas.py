"""Write bytes as copies from similar bytes, and what is left over. This is in the storage format.

A delta is a zlib stream of pieces: a header, and then the bytes that come before the piece's copy.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

_PIECE = struct.Struct("<QQQ")  # How many bytes follow; where the copy starts; its length.
_ANCHOR = 32
_LONGEST_STRIDE = 1 << 16
# These bound the time spent on values that have little in common.
_MOST_PIECES = 20_000
_MOST_SCANS = 32


class DamagedDelta(ValueError):
    pass


def make(target: bytes, base: bytes) -> bytes | None:
    """A delta that gives `target` from `base`, or None if too little of it can be copied."""
    pieces: list[bytes] = []
    done = copied = 0
    for at, start, length in _Matcher(target, base).matches():
        pieces += _PIECE.pack(at - done, start, length), target[done:at]
        done, copied = at + length, copied + length
    if 2 * copied < len(target):
        return None
    pieces += _PIECE.pack(len(target) - done, 0, 0), target[done:]
    delta = zlib.compress(b"".join(pieces), 1)
    return delta if len(delta) < len(target) else None


def apply(delta: bytes, base: bytes) -> bytes:
    parts: list[memoryview] = []
    source, at = memoryview(base), 0
    try:
        pieces = memoryview(zlib.decompress(delta))
        while at < len(pieces):
            size, start, length = _PIECE.unpack_from(pieces, at)
            at += _PIECE.size + size
            parts += pieces[at - size : at], source[start : start + length]
            if start + length > len(base):
                raise DamagedDelta("it copies more than its base holds")
    except (zlib.error, struct.error) as error:
        raise DamagedDelta(str(error)) from error
    return b"".join(parts)


class _Matcher:
    """A search for common stretches. A prefix will not do: pickle has lengths every 64 KiB."""

    def __init__(self, target: bytes, base: bytes) -> None:
        self._target, self._base = target, base
        self._may_scan = _MOST_SCANS * len(base)

    def matches(self) -> Iterator[tuple[int, int, int]]:
        """Each stretch in common: its start in the target and in the base, and its length."""
        done = expected = skip = pieces = 0
        while done + skip + _ANCHOR <= len(self._target) and pieces < _MOST_PIECES:
            at = done + skip
            start = self._find(self._target[at : at + _ANCHOR], expected, skip)
            if start < 0:
                skip = 2 * skip or 8
                continue
            before = self._base[max(0, start - skip) : start]
            back = _in_common(self._target[done:at][::-1], 0, before[::-1], 0)
            length = back + _in_common(self._target, at, self._base, start)
            yield at - back, start - back, length
            done, expected = at - back + length, start - back + length
            skip, pieces = 0, pieces + 1

    def _find(self, anchor: bytes, expected: int, skip: int) -> int:
        base = self._base
        # Most differences replace a few bytes, and in repetitive data a search would go astray.
        if base.startswith(anchor, expected + skip):
            return expected + skip
        if skip < _ANCHOR or self._may_scan <= 0:
            return -1
        found = base.find(anchor, expected)
        if found >= 0:
            self._may_scan -= found - expected
            return found
        self._may_scan -= len(base)
        return base.find(anchor, 0, expected + _ANCHOR)


def _in_common(one: bytes, at: int, other: bytes, start: int) -> int:
    """How many bytes agree, from these two places on."""
    most, length, stride = min(len(one) - at, len(other) - start), 0, 64
    while length < most:
        size = min(stride, most - length)
        mine = one[at + length : at + length + size]
        if other.startswith(mine, start + length):
            length, stride = length + size, min(2 * stride, _LONGEST_STRIDE)
        elif size == 1:
            break
        else:
            most, stride = length + size, size // 2
    return length
