"""A quick way to see that plain data is as it was. It means nothing in another process."""

from __future__ import annotations

import pickle
import sys
from typing import Any
from zlib import crc32

from flowfn._codec.encoding import LARGE

# With a higher recursion limit, pickling deep data might overflow the C stack.
_SAFE_DEPTH = 10_000


def checksum(value: object) -> int | None:
    """A checksum of built-in containers, scalars and arrays of numbers. None for other values.

    Equal values may have different checksums, since order and sharing count here.
    """
    if sys.getrecursionlimit() > _SAFE_DEPTH:
        return None
    if _is_array(value):  # To fingerprint it again is one pass, and two checksums are two.
        return None
    sink = _Sink()
    try:
        _PlainPickler(sink, 5).dump(value)
    except Exception:
        return None
    return sink.crc


def _is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


class _Sink:
    crc = 0

    def write(self, data: Any) -> None:
        if memoryview(data).nbytes > LARGE:
            from xxhash import xxh3_64_digest

            data = xxh3_64_digest(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        self.crc = crc32(data, self.crc)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Refuse all but plain data, which pickle never asks about. So no user's code runs."""
        if obj is tuple:
            return NotImplemented
        if _is_array(obj) and obj.dtype.kind in "biufc":
            return tuple, ([obj.dtype.str, obj.shape, obj.strides, pickle.PickleBuffer(obj)],)
        raise TypeError("not plain data")
