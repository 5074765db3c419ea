"""Reading and digesting a file by its descriptor, without moving its position."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator

_CHUNK = 2**20
_WORTH_REMEMBERING = 2**16
_MOST_REMEMBERED = 4096
_SECOND = 10**9

_known: dict[tuple[int, ...], str] = {}


def digest(descriptor: int, start: int = 0) -> str:
    """The SHA-256 of a regular file from `start` on. A large one is read once while it is as is."""
    now, status = time.time_ns(), os.fstat(descriptor)
    key = (
        *(status.st_dev, status.st_ino, status.st_size),
        *(status.st_mtime_ns, status.st_ctime_ns, start),
    )
    if found := _known.get(key):
        return found
    hasher = hashlib.sha256()
    for chunk in chunks(descriptor, start):
        hasher.update(chunk)
    found = hasher.hexdigest()
    if status.st_size >= _WORTH_REMEMBERING and _has_settled(status, now):
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        _known[key] = found
    return found


def _has_settled(status: os.stat_result, now: int) -> bool:
    """Whether any later edit must get a later time. A file system's clock moves in ticks."""
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    tick = _SECOND // 10 if changed % _SECOND else 2 * _SECOND
    return now - changed > tick


def chunks(descriptor: int, start: int = 0) -> Iterator[bytes]:
    while chunk := _read_at(descriptor, start):
        start += len(chunk)
        yield chunk


def _read_at(descriptor: int, offset: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, _CHUNK, offset)
    position = os.lseek(descriptor, 0, os.SEEK_CUR)  # Windows has no pread.
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, _CHUNK)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
