"""Iterators and open files. Replay advances them, where it can be known how far they went."""

from __future__ import annotations

import gc
import io
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from operator import length_hint
from typing import Any

from flowfn._codec.changes.kind import Content, Edit, MisfitError, UnrecordableError
from flowfn._codec.classes import name_of

_DEPTH = 6


class Counted:
    """A stand-in for an iterator that a task is given, which counts the items that it takes."""

    __slots__ = ("_iterator", "_taken")

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._taken: int | None = 0

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> Any:
        item = next(self._iterator)
        if self._taken is not None:
            self._taken += 1
        return item

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "throw", "close"):
            self._taken = None  # Replay could not do the same with `next`.
        return getattr(object.__getattribute__(self, "_iterator"), name)


class IteratorPosition(Content):
    """An iterator. One that does not tell its position can only be seen to have moved."""

    def save(self, node: Any) -> Any:
        return _position(node), _trace(node, _DEPTH)

    def edit(self, saved: Any, node: Any) -> Edit | None:
        before, (after, trace) = saved[0], self.save(node)
        if before is not None and after is not None and after >= before:
            return Edit(after - before) if after > before else None
        if (after, trace) == saved:
            return None
        raise UnrecordableError(
            f"how far this {name_of(type(node))} went cannot be told; pass it as an argument of "
            "its own that changes= names, and take its items with next() or a loop"
        )

    def check(self, node: Any, edit: Edit) -> bool:
        left = length_hint(node, edit.how)
        if left < edit.how:
            raise MisfitError(f"has {left} items left, where {edit.how} were taken")
        return False  # Where it stood before is not known.

    def apply(self, node: Any, edit: Edit) -> None:
        last = deque(enumerate(islice(node, edit.how), 1), maxlen=1)
        if (taken := last[0][0] if last else 0) < edit.how:
            raise MisfitError(f"ends after {taken} items, where {edit.how} were taken")


def _position(node: Any) -> int | None:
    """A number that grows by one with each item."""
    if type(node) is Counted:
        return node._taken
    if type(node) is count:
        start = repr(node).removeprefix("count(").removesuffix(")")
        return int(start) if start.lstrip("-").isdigit() else None
    return -length_hint(node) if hasattr(node, "__length_hint__") else None


def _trace(node: Any, depth: int) -> Any:
    """What can be seen of where an iterator stands: its frame, and the iterators under it."""
    if isinstance(node, io.IOBase):
        return FILE.save(node)
    if type(node) in (int, float, str, bytes):
        return repr(node)
    if not depth or not (
        hasattr(node, "__next__") or hasattr(node, "__anext__") or type(node) is tuple
    ):
        return id(node)
    if (position := _position(node)) is not None:
        return position
    frame = getattr(node, "gi_frame", None) or getattr(node, "ag_frame", None)
    held = [*frame.f_locals.values()] if frame else []
    held += [each for each in gc.get_referents(node) if not isinstance(each, dict)]
    own = frame.f_lasti if frame else repr(node) if type(node) is count else None
    return own, getattr(node, "line_num", None), [_trace(each, depth - 1) for each in held]


class FilePosition(Content):
    """A file that is open for reading. One that is written is a handle."""

    def save(self, node: Any) -> Any:
        try:
            return node.tell() if node.readable() and not node.writable() else "unread"
        except OSError:  # A pipe, or a text file that a loop has begun to read.
            return object()
        except ValueError:
            return "closed"

    def edit(self, saved: Any, node: Any) -> Edit | None:
        position = self.save(node)
        if position in (saved, "closed"):
            return None
        if type(position) is not int:
            raise UnrecordableError(
                "the file does not tell its position; read it with readline(), not in a loop"
            )
        return Edit([saved if type(saved) is int else None, position])

    def check(self, node: Any, edit: Edit) -> bool:
        if node.closed or not node.seekable():
            raise MisfitError("is closed, or cannot seek")
        return bool(self.save(node) == edit.how[0])

    def apply(self, node: Any, edit: Edit) -> None:
        node.seek(edit.how[1])


ITERATOR, FILE = IteratorPosition("iterator"), FilePosition("file")
