"""Turn what has changed since a snapshot into plain data. This is part of the storage format.

A delta is `[nodes, edits, result]`. Where it speaks of an object, a list of one holds the object
itself, for the serializer to store, and a number is a place among the nodes. A node is one of:

    ["old", parent, step, class name]   it was there before; the parent of an argument is -1
    ["new", class, maxlen]              it is made empty, and filled by edits
    ["fixed", class, members]           a tuple or a frozenset
    ["given", path, copy]               it came from another argument; the copy serves if it changed

A new object is a node only if the serializer could not keep its identity: it leads to an old or a
given object, or it is plain data that is held twice. An edit is `[node, kind, how, values]`.
"""

from __future__ import annotations

import gc
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from flowfn._codec.changes import paths
from flowfn._codec.changes.holders import CONTAINERS
from flowfn._codec.changes.kind import Edit, Parts, UnrecordableError, is_hashed_by_value
from flowfn._codec.changes.snapshot import Change, Snapshot
from flowfn._codec.changes.table import holders_of, is_value, plain_base
from flowfn._codec.classes import MISSING, name_of
from flowfn._model.errors import SerializationError

_NOTHING = Parts([0], [], [])
_VALUES_SEARCHED = 2_000


Others = dict[str, Any] | None


class Delta(NamedTuple):
    data: bytes | None
    """None if there is nothing to put back."""
    has_result: bool
    """The result shares objects with the arguments, so it is stored in here."""
    changed: list[Any]
    """The objects that have changed."""
    lost: dict[str, str]
    """The places whose changes are left out, each with the reason."""


def make_delta(
    snapshot: Snapshot, result: Any, dump: Callable[[Any], bytes], others: Others = None
) -> Delta:
    """Encode the changes. The task may have put in objects of `others`, its other arguments."""

    def encode(
        changes: list[Change], result: Any, others: Others = None
    ) -> tuple[bytes | None, bool]:
        delta = _Encoder(snapshot, changes, result).delta(others)
        return dump(delta) if any(delta) else None, bool(delta[2])

    changes = list(snapshot.changes())
    changed = [change.node for change in changes]
    for searched in (others, None) if others else (None,):
        with suppress(SerializationError, UnrecordableError):
            return Delta(*encode(changes, result, searched), changed, {})
    kept, lost = [], {}
    for change in changes:
        try:
            encode([change], None)
            kept.append(change)
        except (SerializationError, UnrecordableError) as error:
            path = snapshot.path_to(change.node)
            if isinstance(change.edit, Edit) and change.edit.key is not MISSING:
                path.append([change.kind.name, "key", change.edit.key])
            if not paths.is_ignored(snapshot.arguments, path):
                lost[paths.show(path)] = str(error).replace(", inside the list,", "")
    try:
        encode([], result)
    except (SerializationError, UnrecordableError):
        result = None  # It is stored by itself, or fails as any other result would.
    try:
        return Delta(*encode(kept, result), changed, lost)
    except SerializationError as error:  # Together they are too large.
        return Delta(None, False, changed, {" and ".join(snapshot.arguments): str(error)})


class _Encoder:
    def __init__(self, snapshot: Snapshot, changes: list[Change], result: Any) -> None:
        self._snapshot, self._result = snapshot, result
        self._changes: list[tuple[Any, str, Edit]] = []
        for node, kind, edit in changes:
            if isinstance(edit, UnrecordableError):
                raise edit
            self._changes.append((node, kind.name, edit))
        self._nodes: list[Any] = []
        self._numbers: dict[int, int] = {id(snapshot.arguments): -1}
        self._new: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)  # Of each old or new object.
        self._needs_node: set[int] = set()
        self._given: dict[int, list[paths.Step]] = {}

    def delta(self, others: Others) -> list[Any]:
        self._survey(value for _, _, edit in self._changes for value in edit.values)
        has_result = self._survey([self._result])
        self._require_nodes([identity for identity in self._holders if identity not in self._new])
        if others and self._new:
            self._find_given(others)
        self._require_nodes([*self._given, *self._held_twice()])
        result = [self._refer(self._result)] if has_result else []
        edits = []
        for node, kind, edit in self._changes:  # It grows, by the edits that fill new nodes.
            number = self._number(node)
            edits.append([number, kind, edit.how, [self._refer(value) for value in edit.values]])
        return [self._nodes, edits, result]

    def _survey(self, values: Iterable[Any]) -> bool:
        """Find the new objects under these. True if they lead to an old or surveyed one."""
        earlier, is_shared = set(self._new), False
        stack = [(0, value) for value in values]
        while stack:
            holder, node = stack.pop()
            if is_value(node):
                continue
            self._holders[id(node)].append(holder)
            if node in self._snapshot or id(node) in earlier:
                is_shared = True
            elif id(node) not in self._new:
                self._new[id(node)] = node
                stack += [(id(node), member) for member in self._members(node)]
        return is_shared

    def _members(self, node: Any) -> list[Any]:
        if holders := holders_of(node):
            return [member for kind in holders for member in kind.members(node)]
        # A method, closure or iterator would be stored with a copy of the old object behind it.
        is_function = isinstance(node, types.FunctionType)
        held = gc.get_referents(*(node.__closure__ or ()) if is_function else [node])
        is_bound = is_function or isinstance(node, types.MethodType) or hasattr(node, "__next__")
        return [each for each in held if is_bound and each in self._snapshot]

    def _find_given(self, others: dict[str, Any]) -> None:
        """Find the new objects that came from other arguments, which the caller may change."""
        found = paths.search(others, _VALUES_SEARCHED + 2 * len(self._new), self._snapshot)
        self._given = {
            identity: path
            for identity, path in found.items()
            if identity in self._new
            and identity not in self._needs_node
            and not all(holder in found for holder in self._holders[identity])
        }

    def _held_twice(self) -> list[int]:
        # Pickle keeps shared objects shared. JSON does not, but stores only these containers.
        is_plain = all(type(node) in (*CONTAINERS, bytearray) for node in self._new.values())
        return [
            identity
            for identity, node in self._new.items()
            if is_plain and len(self._holders[identity]) > 1 and type(node) in CONTAINERS
        ]

    def _require_nodes(self, stack: list[int]) -> None:
        """Note that these objects need nodes, and so do all that hold them."""
        while stack:
            if (identity := stack.pop()) not in self._needs_node:
                self._needs_node.add(identity)
                stack += self._holders.get(identity, ())

    def _refer(self, value: Any) -> Any:
        if id(value) not in self._needs_node:
            return [value]
        try:
            return self._number(value)
        except UnrecordableError:
            if value in self._snapshot and is_hashed_by_value(value):
                return [value]  # An equal one finds it in its set.
            raise

    def _number(self, node: Any) -> int:
        if id(node) not in self._numbers:
            self._add_old(node) if node in self._snapshot else self._add_new(node)
        return self._numbers[id(node)]

    def _add(self, node: Any, form: list[Any]) -> None:
        self._numbers[id(node)] = len(self._nodes)
        self._nodes.append(form)

    def _add_old(self, node: Any) -> None:
        route = []
        while id(node) not in self._numbers:
            parent, step = self._snapshot.route_to(node)
            if step is None:
                raise UnrecordableError(
                    f"a {name_of(type(node))} that is only in a set cannot be found again; keep "
                    "it in a list or a dict"
                )
            route.append((node, parent, step))
            node = parent
        for node, parent, step in reversed(route):
            self._add(node, ["old", self._numbers[id(parent)], step, class_name(node)])

    def _add_new(self, node: Any) -> None:
        if id(node) in self._given:
            self._add(node, ["given", self._given[id(node)], node])
            return
        cls: Any = type(node)
        base, holders = plain_base(cls), holders_of(node)
        if base is None or not holders:
            raise UnrecordableError(
                f"a new {name_of(cls)} refers to an object that was there before, and would come "
                "back with a copy of it"
            )
        stored = cls.__name__ if cls in CONTAINERS else cls
        if base in (tuple, frozenset):
            members = [self._refer(member) for member in holders.pop(0).members(node)]
            self._add(node, ["fixed", stored, members])
        else:
            self._add(node, ["new", stored, node.maxlen if base.__name__ == "deque" else None])
        for kind in holders:
            edits = kind.edits(_NOTHING, kind.read([node]))
            self._changes += [(node, kind.name, edit) for edit in edits]


def class_name(node: object) -> str:
    """The name to check on replay. All iterators have one, as a task may have had a stand-in."""
    return "iterator" if hasattr(type(node), "__next__") else type(node).__name__
