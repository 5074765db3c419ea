"""Reading the arguments that are not short scalars. A call that has none imports no encoder."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from flowfn._codec.calls import Reader
from flowfn._codec.checksum import checksum
from flowfn._codec.classes import Receiver
from flowfn._codec.format1.fingerprint import Resolver, Walk, fingerprint


class Watched:
    """A data argument, and how it was at the call."""

    __slots__ = ("_checksum", "_encoded", "_walk", "name", "value")

    def __init__(self, name: str, value: object, walk: Walk, encoded: bytes) -> None:
        self.name, self.value = name, value
        self._walk, self._encoded, self._checksum = walk.again(), encoded, checksum(value)

    def has_changed(self) -> bool:
        if self._checksum is not None and checksum(self.value) == self._checksum:
            return False
        return self._walk.again().encode(self.value) != self._encoded


class Format1Reader(Reader):
    def __init__(self, resolver: Resolver | None, unwatched: Container[str] = ()) -> None:
        super().__init__()
        self._resolver, self._unwatched = resolver, unwatched

    def encode(self, name: str, value: Any, *, watch: bool) -> bytes:
        walk = Walk(self._resolver)
        encoded = walk.encode(value)
        is_data = walk.found_mutable and type(value) is not Receiver
        if watch and is_data and name.lstrip("*") not in self._unwatched:
            self.watched.append(Watched(name, value, walk, encoded))
        return encoded


def is_mutable(value: object) -> bool:
    walk = Walk(lambda *_: b"")
    walk.encode(value)
    return walk.found_mutable


def is_same_data(one: object, other: object) -> bool:
    """Whether they hold the same. An object that is not data is the same only as itself."""
    return fingerprint(one, _by_identity) == fingerprint(other, _by_identity)


def _by_identity(obj: object, type_name: str, state: Callable[[], bytes]) -> bytes:
    return b"%d" % id(obj)
