"""Files that a task is given. What it wrote to them must outlast a crash, as its record does."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from flowfn._codec.classes import attributes_of
from flowfn._codec.identity.views import files

_MOST_ATTRIBUTES = 64
_CSV = ("_csv", "csv")


def among(obj: object) -> Iterator[Any]:
    """The stream that a handle writes to, or those that an object holds in its attributes."""
    if type(obj).__module__ in _CSV:  # A writer shows only its file's `write`, and only to `gc`.
        held = gc.get_referents(getattr(obj, "writer", obj))
        yield from (each.__self__ for each in held if getattr(each, "__name__", "") == "write")
    elif isinstance(obj, io.IOBase):
        yield obj
    else:
        for value in islice(attributes_of(obj).values(), _MOST_ATTRIBUTES):
            if type(value).__module__ in _CSV or issubclass(type(value), io.IOBase):
                yield from among(value)


def sizes(streams: list[Any]) -> dict[str, int]:
    """Hand what the streams have buffered to the system, and give each file's size by its name."""
    found = {}
    for stream in streams:
        if (written := files.written_file(stream)) is not None:
            if not files.is_compressed(stream):  # A flush would change the compressed bytes.
                stream.flush()
            found[os.fsdecode(written.name)] = os.fstat(written.fileno()).st_size
    return found
