"""Views of the lazy frames of polars."""

from __future__ import annotations

import hashlib
import io
import re
import weakref
from typing import Any

from flowfn._codec.identity.entries import Data

# A plan is MessagePack, in which a short text follows a byte that holds its length.
_READS_ELSEWHERE = re.compile(rb"\xa4Scan|\xaaPythonScan|\xacOpaquePython|PLPYFN")
_RANDOM_CACHE_ID = re.compile(rb"\xa2id\xc4\x10.{16}", re.DOTALL)
_FUNCTION = re.compile(rb"(\xc4.|\xc5..|\xc6....)PLPYFN", re.DOTALL)
_PICKLE_BEGINS = re.compile(rb"\x80[\x04\x05]\x95")

# By the id of a frame, which never changes, and whose plan is slow to write.
_known: dict[int, Data] = {}


def lazy_frame(frame: Any) -> Data:
    """A polars lazy frame counts by its plan, which holds the frames that it starts from."""
    if id(frame) not in _known:
        _known[id(frame)] = _read_plan(frame)
        weakref.finalize(frame, _known.pop, id(frame), None)
    return _known[id(frame)]


def _read_plan(frame: Any) -> Data:
    plan = frame.serialize()
    is_whole = not _READS_ELSEWHERE.search(plan)
    if is_whole:  # Loading it once lays out its frames as a replayed copy has them.
        plan = frame.deserialize(io.BytesIO(plan)).serialize()
    rest, functions = _without_functions(_RANDOM_CACHE_ID.sub(b"", plan))
    # The functions are private, since a pickled one also holds the line that it is on.
    view = {"plan": _digest(rest), "_functions": [_digest(each) for each in functions]}
    return Data(lambda _: view, is_cacheable=is_whole)


def _without_functions(plan: bytes) -> tuple[bytes, list[bytes]]:
    """Take out the Python functions, each without the schema that running it puts before it."""
    rest, functions, done = [], [], 0
    while found := _FUNCTION.search(plan, done):
        rest.append(plan[done : found.start()])
        done = found.end(1) + int.from_bytes(found[1][1:], "big")
        functions.append(_PICKLE_BEGINS.split(plan[found.end() : done], maxsplit=1)[-1])
    return b"".join([*rest, plan[done:]]), functions


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
