"""A shallow copy of every object that can be reached from a task's arguments.

Any of them may change, so all must be read before the task and after it. To make that cheap,
objects of one class are taken in groups, and a group is read and compared without a Python loop.
"""

from __future__ import annotations

import gc
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, compress, count, islice, repeat
from operator import is_
from typing import Any, NamedTuple

from flowfn._codec.changes import paths
from flowfn._codec.changes.holders import ATTRIBUTES, Members
from flowfn._codec.changes.kind import Content, Edit, Holder, Kind, Parts, UnrecordableError
from flowfn._codec.changes.table import is_atom, kinds_of, varies
from flowfn._codec.classes import MISSING

_GROUP_SIZE = 256


class Change(NamedTuple):
    node: Any
    kind: Kind
    edit: Edit | UnrecordableError


class _Group:
    """Objects of one class, and what they held."""

    def __init__(self, kind: Holder, nodes: list[Any]) -> None:
        self.kind, self.nodes, self.parts = kind, nodes, kind.read(nodes)

    def changes(self) -> Iterator[Change]:
        before, after = self.parts, self.kind.read(self.nodes)
        if _is_same(before, after):
            return
        for node, old, new in zip(self.nodes, _split(before), _split(after), strict=True):
            if not _is_same(old, new):
                for edit in self.kind.edits(old, new):
                    yield Change(node, self.kind, edit)

    def route_to(self, child: object) -> tuple[Any, paths.Step | None]:
        """The object that held it, and the step from there. No step leads into a set."""
        at = self._value_places.get(id(child))
        is_key = at is None
        at = self._key_places[id(child)] if at is None else at
        owner = bisect_right(self._starts, at) - 1
        node, place = self.nodes[owner], at - self._starts[owner]
        if is_key:
            return node, None if isinstance(self.kind, Members) else [self.kind.name, "name", place]
        return node, paths.step_to(
            self.kind, self.parts.keys[at] if self.parts.keys else MISSING, place
        )

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.parts.sizes)]

    @cached_property
    def _value_places(self) -> dict[int, int]:
        return dict(zip(map(id, self.parts.values), count()))

    @cached_property
    def _key_places(self) -> dict[int, int]:
        return dict(zip(map(id, self.parts.keys), count()))


def _is_same(old: Parts, new: Parts) -> bool:
    return (
        old.sizes == new.sizes
        and all(map(is_, old.values, new.values))
        and all(map(is_, old.keys, new.keys))
    )


def _split(parts: Parts) -> Iterator[Parts]:
    if len(parts.sizes) == 1:
        yield parts
        return
    for size, end in zip(parts.sizes, accumulate(parts.sizes), strict=True):
        yield Parts([size], parts.keys[end - size : end], parts.values[end - size : end])


def outline(node: object) -> int:
    """A hash of which objects an object holds. Of a large one, only the size and the ends count."""
    if isinstance(node, list | dict):
        held = node.values() if isinstance(node, dict) else node
        return hash((len(held), *map(id, islice(held, 4)), *map(id, islice(reversed(held), 4))))
    return hash(bytes(node) if isinstance(node, bytearray) else (*map(id, gc.get_referents(node)),))


class Snapshot:
    """It keeps every object that it has seen alive, so that their ids stay theirs."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self._groups: list[_Group] = []
        self._contents: list[tuple[Any, Content, Any]] = []
        self._held_by: dict[int, _Group | None] = {id(arguments): None}
        self._unread: deque[_Group] = deque()
        self._add([arguments])
        # Keys come last: an object that is also held as a value has a surer path that way.
        with_keys: deque[_Group] = deque()
        while self._unread or with_keys:
            if self._unread:
                group = self._unread.popleft()
                self._enter(group, group.parts.values)
                if group.parts.keys and group.kind is not ATTRIBUTES:
                    with_keys.append(group)
            else:
                group = with_keys.popleft()
                self._enter(group, group.parts.keys)

    def __contains__(self, node: object) -> bool:
        return id(node) in self._held_by

    def changes(self) -> Iterator[Change]:
        for group in self._groups:
            yield from group.changes()
        for node, kind, saved in self._contents:
            try:
                if edit := kind.edit(saved, node):
                    yield Change(node, kind, edit)
            except UnrecordableError as error:
                yield Change(node, kind, error)

    def route_to(self, node: object) -> tuple[Any, paths.Step | None]:
        group = self._held_by[id(node)]
        assert group is not None
        return group.route_to(node)

    def path_to(self, node: object) -> list[paths.Step]:
        """For messages. It ends at a set, if the object was only in that."""
        path: list[paths.Step] = []
        while node is not self.arguments:
            node, step = self.route_to(node)
            path = [] if step is None else [step, *path]
        return path

    def place_of(self, node: object) -> str:
        return paths.show(self.path_to(node))

    def _enter(self, group: _Group, held: list[Any]) -> None:
        classes = dict.fromkeys(map(type, held))
        for cls in classes:
            if is_atom(cls):
                continue
            alike = held
            if len(classes) > 1:
                alike = list(compress(held, map(is_, map(type, held), repeat(cls))))
            found = dict(zip(map(id, alike), alike, strict=True))
            for seen in found.keys() & self._held_by.keys():
                del found[seen]
            self._held_by.update(zip(found, repeat(group)))
            nodes, size = list(found.values()), 1 if varies(cls) else _GROUP_SIZE
            for start in range(0, len(nodes), size):
                self._add(nodes[start : start + size])

    def _add(self, nodes: list[Any]) -> None:
        for kind in kinds_of(nodes[0]):
            if isinstance(kind, Holder):
                self._groups.append(group := _Group(kind, nodes))
                self._unread.append(group)
            elif isinstance(kind, Content):
                self._contents += [(node, kind, kind.save(node)) for node in nodes]
