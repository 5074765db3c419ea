"""Lists, dicts, sets and attributes. They are read and written past a subclass's own methods."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, product
from operator import is_not
from typing import Any
from zlib import crc32

from flowfn._codec.changes.kind import Edit, Holder, MisfitError, Parts
from flowfn._codec.classes import MISSING, all_slots_of, filled
from flowfn._codec.identity.views import tensors
from flowfn._codec.preview import preview

_ABSENT, _ANY_OBJECT = -1, -2


def _joined(each: Iterable[Iterable[Any]]) -> list[Any]:
    joined: list[Any] = []
    deque(map(joined.extend, each), maxlen=0)
    return joined


def differences(old: Iterable[Any], new: Iterable[Any]) -> Iterator[int]:
    return compress(count(), map(is_not, old, new))


class _Container(Holder):
    """The content of a built-in container, which is read through the methods of that `base`."""

    def __init__(self, base: Any, name: str = "") -> None:
        super().__init__(name or base.__name__)
        self.base = base


class Items(_Container):
    """A list, deque or tuple. Its edit is a row of pieces: runs of old items, and new ones."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        base = self.base
        items = nodes if type(nodes[0]) is base else map(base.__iter__, nodes)
        return Parts(list(map(base.__len__, nodes)), [], _joined(items))

    def item(self, node: Any, place: int) -> Any:
        return self.base.__getitem__(node, place)

    def edits(self, before: Parts, after: Parts) -> Iterable[Edit]:
        old, new = before.values, after.values
        pieces: list[Any] = []  # A start and a length in the old items, or a count of new ones.
        added: list[Any] = []
        places: dict[int, int] | None = None
        start = done = 0
        while done < len(new):
            length = _common_run(old, start, new, done)
            if not length and not (start == done == len(old) and pieces == [[0, done]]):
                if places is None:
                    places = dict(zip(map(id, reversed(old)), count(len(old) - 1, -1)))
                found = places.get(id(new[done]), len(old))
                if (run := _common_run(old, found, new, done)) > 1:
                    start, length = found, run
            if length:
                pieces.append([start, length])
            else:
                added.append(new[done])
                pieces.append(pieces.pop() + 1 if pieces and type(pieces[-1]) is int else 1)
            start, done = start + (length or 1), done + (length or 1)
        return [Edit([len(old), pieces], added)]

    def check(self, node: Any, edit: Edit) -> bool:
        if len(node) != edit.how[0]:
            raise MisfitError(f"has length {len(node)}, where it had {edit.how[0]}")
        return True

    def apply(self, node: Any, edit: Edit) -> None:
        size, pieces = edit.how
        if pieces == [[0, size], len(edit.values)]:
            self.base.extend(node, edit.values)
            return
        old, added = self.read([node]).values, iter(edit.values)
        new: list[Any] = []
        for piece in pieces:
            if type(piece) is int:
                new += [next(added) for _ in range(piece)]
            else:
                new += old[piece[0] : piece[0] + piece[1]]
        self.base.clear(node)
        self.base.extend(node, new)


def _common_run(old: list[Any], i: int, new: list[Any], j: int) -> int:
    """How many items are the same from these places on. A short run costs little."""
    most, length, stride = min(len(old) - i, len(new) - j), 0, 4
    while length < most:
        end = min(length + stride, most)
        for place in differences(old[i + length : i + end], new[j + length : j + end]):
            return length + place
        length, stride = end, stride * 4
    return length


class Cells(Items):
    """A numpy array of objects."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        return Parts([node.size for node in nodes], [], _joined(node.flat for node in nodes))

    def item(self, node: Any, place: int) -> Any:
        return node.flat[place]

    def check(self, node: Any, edit: Edit) -> bool:
        return super().check(range(node.size), edit)

    def apply(self, node: Any, edit: Edit) -> None:
        items = list(node.flat)
        LIST.apply(items, edit)
        for place, item in zip(product(*map(range, node.shape)), items, strict=True):
            node[place] = item


class Members(_Container):
    """A set. Its edit lists the members that went, and then those that came."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        base = self.base
        return Parts(list(map(base.__len__, nodes)), _joined(map(base.__iter__, nodes)), [])

    def edits(self, before: Parts, after: Parts) -> Iterable[Edit]:
        old, new = set(before.keys), set(after.keys)
        gone = old - new
        return [Edit(len(gone), [*gone, *(new - old)])] if old != new else []

    def check(self, node: Any, edit: Edit) -> bool:
        for member in edit.values[: edit.how]:
            if member not in node:
                raise MisfitError(f"lacks {preview(member)}")
        return set.isdisjoint(node, edit.values[edit.how :])

    def apply(self, node: Any, edit: Edit) -> None:
        set.difference_update(node, edit.values[: edit.how])
        set.update(node, edit.values[edit.how :])


class Keyed(Holder):
    """Values under keys. Each edit sets or drops one key, or sets it anew at the end."""

    def get(self, node: Any, key: Any) -> Any:
        """The value, or `MISSING`."""
        raise NotImplementedError

    def put(self, node: Any, key: Any, value: Any) -> None:
        raise NotImplementedError

    def drop(self, node: Any, key: Any) -> None:
        raise NotImplementedError

    def edits(self, before: Parts, after: Parts) -> Iterable[Edit]:
        keys, values = after.keys, after.values
        same = next(differences(before.keys, keys), min(len(before.keys), len(keys)))
        for at in differences(before.values[:same], values):
            yield Edit(["set", _mark(before.values[at])], (keys[at], values[at]), keys[at])
        old = dict(zip(before.keys[same:], enumerate(before.values[same:]), strict=True))
        last: float = -1
        for key, value in zip(keys[same:], values[same:], strict=True):
            place, was = old.pop(key, (-1, MISSING))
            if place > last and before.keys[same + place] is key:
                last = place
                if was is not value:
                    yield Edit(["set", _mark(was)], (key, value), key)
            else:  # It is new or has moved, so all that follow it came later too.
                last = float("inf")
                yield Edit(["append", _mark(was)], (key, value), key)
        for key, (_, was) in old.items():
            yield Edit(["drop", _mark(was)], (key,), key)

    def check(self, node: Any, edit: Edit) -> bool:
        (action, mark), found = edit.how, self.get(node, edit.values[0])
        if found is MISSING and action != "append":
            raise MisfitError(f"lacks {preview(edit.values[0])}")
        return bool(_mark(found) == mark)

    def apply(self, node: Any, edit: Edit) -> None:
        if edit.how[0] != "set":
            self.drop(node, edit.values[0])
        if edit.how[0] != "drop":
            self.put(node, *edit.values)


def _mark(value: Any) -> int:
    """Enough of a replaced value to notice that a counter, say, stands elsewhere on replay."""
    if value is MISSING:
        return _ABSENT
    if type(value) is int:
        return crc32(hex(value).encode())
    is_scalar = value is None or type(value) in (bool, float, str)
    return crc32(ascii(value).encode()) if is_scalar else _ANY_OBJECT


class Entries(_Container, Keyed):
    """A dict."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        keys, values = map(self.base.keys, nodes), map(self.base.values, nodes)
        return Parts(list(map(dict.__len__, nodes)), _joined(keys), _joined(values))

    def get(self, node: Any, key: Any) -> Any:
        return dict.get(node, key, MISSING)

    def put(self, node: Any, key: Any, value: Any) -> None:
        self.base.__setitem__(node, key, value)

    def drop(self, node: Any, key: Any) -> None:
        if dict.__contains__(node, key):
            self.base.__delitem__(node, key)


class Attributes(Keyed):
    """An object's `__dict__` and slots."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        """Read objects that are all of one class."""
        cls: Any = type(nodes[0])
        slots = all_slots_of(cls)
        if not slots and cls.__getattribute__ is object.__getattribute__:
            return DICT.read(list(map(vars, nodes)))
        return DICT.read([filled(slots, node) | _dict_of(node) for node in nodes])

    def get(self, node: Any, key: Any) -> Any:
        slots = all_slots_of(type(node))
        return (filled(slots, node) if key in slots else _dict_of(node)).get(key, MISSING)

    def put(self, node: Any, key: Any, value: Any) -> None:
        if slot := all_slots_of(type(node)).get(key):
            slot.__set__(node, value)
        else:
            _dict_of(node)[key] = value

    def drop(self, node: Any, key: Any) -> None:
        if key in filled(slots := all_slots_of(type(node)), node):
            slots[key].__delete__(node)
        else:
            _dict_of(node).pop(key, None)

    def check(self, node: Any, edit: Edit) -> bool:
        if not type(node).__dictoffset__ and edit.values[0] not in all_slots_of(type(node)):
            raise MisfitError(f"has no slot {edit.values[0]!r}")
        return super().check(node, edit)


class Variable(Keyed):
    """The cell in which a closure keeps a variable."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        held = [self.get(node, "value") for node in nodes]
        return DICT.read([{} if value is MISSING else {"value": value} for value in held])

    def get(self, node: Any, key: Any) -> Any:
        try:
            return node.cell_contents
        except ValueError:  # It has no value yet.
            return MISSING

    def put(self, node: Any, key: Any, value: Any) -> None:
        node.cell_contents = value

    def drop(self, node: Any, key: Any) -> None:
        del node.cell_contents


class Gradient(Keyed):
    """The gradient of a PyTorch tensor."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        return Parts([1] * len(nodes), ["grad"] * len(nodes), list(map(tensors.gradient, nodes)))

    def get(self, node: Any, key: Any) -> Any:
        return tensors.gradient(node)

    def put(self, node: Any, key: Any, value: Any) -> None:
        node.grad = value


def _dict_of(node: object) -> dict[str, Any]:
    return object.__getattribute__(node, "__dict__") if type(node).__dictoffset__ else {}


LIST, DICT, CELLS = Items(list), Entries(dict), Cells(list, "cells")
ATTRIBUTES, VARIABLE = Attributes("attributes"), Variable("variable")
CONTAINERS: dict[type, Holder] = {
    list: LIST,
    deque: Items(deque),
    tuple: Items(tuple),
    dict: DICT,
    OrderedDict: Entries(OrderedDict),
    set: Members(set),
    frozenset: Members(frozenset),
}
