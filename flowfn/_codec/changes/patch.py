"""Put a delta back, in place. All of it is checked before any argument is touched."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from functools import reduce
from typing import Any

from flowfn._codec.changes import paths
from flowfn._codec.changes.delta import Others, class_name
from flowfn._codec.changes.holders import ATTRIBUTES, CONTAINERS, Keyed
from flowfn._codec.changes.iterators import ITERATOR
from flowfn._codec.changes.kind import BY_NAME, Edit, Kind, MisfitError
from flowfn._codec.changes.table import kinds_of, plain_base
from flowfn._codec.classes import MISSING
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._codec.preview import preview_error

_CLASSES = {cls.__name__: cls for cls in CONTAINERS}


class Patch:
    """A delta that fits these arguments. Making one that does not raises `MisfitError`."""

    def __init__(self, delta: list[Any], arguments: dict[str, Any], others: Others = None) -> None:
        self._forms, edits, result = delta
        self._arguments, self._others = arguments, others or {}
        self._nodes: dict[int, Any] = {-1: arguments}
        self._writes: list[tuple[int, Kind, Edit]] = []
        self.is_exact = True
        """Whether every edit found what it first replaced."""
        self.differing: list[str] = []
        """The attributes and keys that held something else."""
        self._at = -1  # The node that an error is about.
        try:
            self._prepare(edits)
            self.result = self._get(result[0]) if result else MISSING
        except Exception as error:
            raise self._misfit(error) from error

    def apply(self) -> None:
        # Only an iterator can still fail, by ending early. So those go first.
        for number, kind, edit in sorted(self._writes, key=lambda each: each[1] is not ITERATOR):
            try:
                kind.apply(self._nodes[number], edit)
            except Exception as error:
                self._at = number
                raise self._misfit(error) from error

    def _prepare(self, edits: list[Any]) -> None:
        for number, form in enumerate(self._forms):
            if form[0] == "old":
                self._nodes[number] = self._find(number, *form[1:])
            elif form[0] == "new":
                self._nodes[number] = _empty(*form[1:])
            elif form[0] == "given":
                self._nodes[number] = self._given(*form[1:])
        fills = [edit for edit in edits if self._forms[edit[0]][0] != "old"]
        # A new object needs its attributes before it can be hashed.
        fills.sort(key=lambda edit: (edit[1] != ATTRIBUTES.name, edit[1] not in ("list", "deque")))
        for number, name, how, values in fills:
            BY_NAME[name].apply(self._get(number), Edit(how, list(map(self._get, values))))
        for number, name, how, values in edits:
            if self._forms[number][0] == "old":
                self._check(number, BY_NAME[name], Edit(how, list(map(self._get, values))))

    def _find(self, number: int, parent: int, step: paths.Step, name: str) -> Any:
        self._at = parent
        node = paths.follow(self._nodes[parent], step)
        self._at = number
        if class_name(node) != name:
            raise MisfitError(f"is a {class_name(node)}, where it was a {name}")
        return node

    def _given(self, path: list[paths.Step], copy: Any) -> Any:
        """The caller's own object, if that is as the task left it."""
        with suppress(MisfitError):
            own = reduce(paths.follow, path, self._others)
            if fingerprint(own) == fingerprint(copy):
                return own
        return copy

    def _check(self, number: int, kind: Kind, edit: Edit) -> None:
        self._at, node = number, self._nodes[number]
        if kind not in kinds_of(node):
            raise MisfitError("is not the kind of object that it was")
        if not kind.check(node, edit):
            self.is_exact = False
            if isinstance(kind, Keyed):
                path = [*self._path(number), [kind.name, "key", edit.values[0]]]
                if not paths.is_ignored(self._arguments, path):
                    self.differing.append(paths.show(path))
        self._writes.append((number, kind, edit))

    def _get(self, reference: Any) -> Any:
        if type(reference) is not int:
            return reference[0]
        if reference not in self._nodes:
            _, stored, members = self._forms[reference]
            cls = _CLASSES.get(stored, stored)
            self._nodes[reference] = plain_base(cls).__new__(cls, list(map(self._get, members)))
        return self._nodes[reference]

    def _path(self, number: int) -> list[paths.Step]:
        path = []
        while number >= 0:
            _, number, step, _ = self._forms[number]
            path.append(step)
        return path[::-1]

    def _misfit(self, error: Exception) -> MisfitError:
        place = f"`{paths.show(self._path(self._at))}`" if self._at >= 0 else "changes="
        if isinstance(error, MisfitError):
            return MisfitError(f"{place} {error}")
        return MisfitError(f"{place} raised {preview_error(error)}")


def _empty(stored: Any, maxlen: int | None) -> Any:
    cls = _CLASSES.get(stored, stored)
    base = plain_base(cls)
    node = base.__new__(cls)
    if base is deque:
        deque.__init__(node, (), maxlen)
    return node
