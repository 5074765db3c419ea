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
from itertools import accumulate, chain, compress, count, islice, repeat
from operator import is_
from typing import Any, NamedTuple

from flowfn._codec.changes import paths
from flowfn._codec.changes.holders import ATTRIBUTES, Members, differences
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
        self._referents: list[Any] | None = None

    def changes(self) -> Iterator[Change]:
        for node, old, new in self._differing(self._read_again()):
            for edit in self.kind.edits(old, new):
                yield Change(node, self.kind, edit)

    def catch_up(self) -> Parts | None:
        """Take the present state, and give what is new. None if an object has left its place."""
        now, added = self._read_again(), Parts([], [], [])
        if now is self.parts:
            return added
        for _, old, new in self._differing(now):
            replaced = list(differences(old.values, new.values))
            if (
                new.sizes < old.sizes
                or not all(map(is_, old.keys, new.keys))
                or not all(is_atom(type(old.values[at])) for at in replaced)
            ):
                return None
            added.keys.extend(new.keys[len(old.keys) :])
            added.values.extend([new.values[at] for at in replaced] + new.values[len(old.values) :])
        self.parts, self._referents = now, None
        for name in ("_starts", "_value_places", "_key_places"):
            vars(self).pop(name, None)
        return added

    def _read_again(self) -> Parts:
        """What the objects hold now: the very same `Parts`, if nothing has changed."""
        nodes, parts, known = self.nodes, self.parts, self._referents
        # The collector lists the values of many small dicts much faster than their iterators do.
        found = gc.get_referents(*nodes) if len(nodes) > 1 and type(nodes[0]) is dict else None
        if (
            found is not None
            and known is not None
            and len(found) == len(known) >= len(parts.values)
            and all(map(is_, found, known))
            and list(map(len, nodes)) == parts.sizes
            and list(chain.from_iterable(nodes)) == parts.keys
        ):
            return parts
        if not _is_same(parts, now := self.kind.read(nodes)):
            return now
        self._referents = found
        return parts

    def _differing(self, now: Parts) -> Iterator[tuple[Any, Parts, Parts]]:
        if now is not self.parts:
            for node, old, new in zip(self.nodes, _split(self.parts), _split(now), strict=True):
                if not _is_same(old, new):
                    yield node, old, new

    def route_to(self, child: object) -> tuple[Any, paths.Step | None]:
        """The object that held it, and the step from there. No step leads into a set."""
        at = self._value_places.get(id(child))
        is_key = at is None
        at = self._key_places[id(child)] if at is None else at
        owner = bisect_right(self._starts, at) - 1
        node, place = self.nodes[owner], at - self._starts[owner]
        if is_key:
            return node, None if isinstance(self.kind, Members) else [self.kind.name, "name", place]
        key = self.parts.keys[at] if self.parts.keys else MISSING
        return node, paths.step_to(self.kind, key, place)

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
    """The state of a task's arguments. It keeps their objects alive, so that no id is reused."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self._groups: list[_Group] = []
        self._contents: list[tuple[Any, Content, Any]] = []
        self._held_by: dict[int, _Group | None] = {id(arguments): None}
        self._unread: deque[tuple[_Group, Parts]] = deque()
        self._add([arguments])
        self._read_on()
        self._most_groups = len(self._groups) * 1.25 + _GROUP_SIZE / 4

    def catch_up(self) -> bool:
        """Become a snapshot of the present, which is quicker than taking a new one.

        That works while the objects only grow. If this gives False, the snapshot is of no use.
        """
        if len(self._groups) > self._most_groups:  # Each addition has made a small one.
            return False
        for group in self._groups:
            if (added := group.catch_up()) is None:
                return False
            if added.keys or added.values:
                self._unread.append((group, added))
        self._contents = [(node, kind, kind.save(node)) for node, kind, _ in self._contents]
        self._read_on()
        return True

    def _read_on(self) -> None:
        # Keys come last: an object that is also held as a value has a surer path that way.
        keys: deque[tuple[_Group, list[Any]]] = deque()
        while self._unread or keys:
            if self._unread:
                group, parts = self._unread.popleft()
                self._enter(group, parts.values)
                if parts.keys and group.kind is not ATTRIBUTES:
                    keys.append((group, parts.keys))
            else:
                self._enter(*keys.popleft())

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
        """The path to an object, for messages. It ends at a set, if the object was only in that."""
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
                self._unread.append((group, group.parts))
            elif isinstance(kind, Content):
                self._contents += [(node, kind, kind.save(node)) for node in nodes]
