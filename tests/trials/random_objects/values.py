"""Seeded plans of values, the changes that must count, and the values that plans stand for."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import logging
import queue
import random
import sqlite3
import threading
import types
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pydantic


class Plain:
    def method(self):
        return self


class Other:
    pass


class Slotted:
    __slots__ = ("_p", "a", "b", "c", "d")


class Guarded:
    """Pickle refuses it, as it does many a service."""

    def __getstate__(self):
        raise TypeError("not to be pickled")


@dataclasses.dataclass
class Record:
    a: Any = None
    b: Any = 0
    c: Any = dataclasses.field(default_factory=list)
    d: Any = ""
    _p: Any = None


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Frozen:
    a: Any = None
    b: Any = None
    c: Any = None
    d: Any = None
    _p: Any = None


class Model(pydantic.BaseModel):
    a: Any = None
    b: Any = None
    c: Any = None
    d: Any = None


class Named(NamedTuple):
    a: Any = None
    b: Any = None
    c: Any = None
    d: Any = None


class Listing(list):
    pass


Level = enum.Enum("Level", [f"L{n}" for n in range(7)], module=__name__)
Access = enum.Flag("Access", "READ WRITE RUN", module=__name__)


def closure(a=None, b=None, c=None, d=None):
    def inner(d=d):
        return a, b, c, d

    return inner


def with_attributes(cls, **attributes):
    vars(made := cls()).update(attributes)
    return made


# Each of these gives another value for each number.
UNIQUE = {
    "int": lambda n: n,
    "float": lambda n: n / 7,
    "str": lambda n: f"é{n}",
    "long text": lambda n: f"{'x' * 700}{n}{'y' * 700}",
    "bytes": lambda n: b"%d" % n,
    "decimal": Decimal,
    "date": lambda n: datetime.date(2000, 1, 1) + datetime.timedelta(n),
    "path": lambda n: PurePosixPath(f"in/{n}"),
}
HASHABLE = {
    **UNIQUE,
    "constant": lambda n: (None, True, False, (), "", 0.0, -0.0)[n % 7],
    "enum": lambda n: Level[f"L{n % 7}"],
    "flag": lambda n: Access(n % 7),
    "definition": lambda n: (Plain, Other, closure, len, sorted, int, int | None)[n % 7],
}
ARRAYS = {
    "array": lambda n: np.array([[1, 2], [n, 4]]),
    "strided array": lambda n: np.insert(np.zeros(4999), 2020, n)[::2],
    "bytearray": lambda n: bytearray(b"%d" % n),
}
LEAVES = {**HASHABLE, **ARRAYS}
HANDLES = {"lock": threading.Lock, "queue": queue.Queue, "logger": logging.getLogger}

# These are made empty and then filled, so that a part may lead back to them.
SEQUENCES = {"list": list, "deque": collections.deque, "list subclass": Listing}
MAPPINGS = {"dict": dict, "defaultdict": lambda: collections.defaultdict(list)}
OBJECTS = {
    **{cls.__name__: cls for cls in (Plain, Other, Slotted, Guarded, Record, Model)},
    "namespace": types.SimpleNamespace,
    "options": argparse.Namespace,
}
OPEN = {**SEQUENCES, **MAPPINGS, **OBJECTS}
CLOSED = {
    "tuple": lambda parts: tuple(parts.values()),
    "set": lambda parts: set(parts.values()),
    "frozenset": lambda parts: frozenset(parts.values()),
    "keys": lambda parts: dict.fromkeys(parts.values()),
    "Frozen": lambda parts: Frozen(**parts),
    "Named": lambda parts: Named(**parts),
    "closure": lambda parts: closure(**parts),
    "partial": lambda parts: functools.partial(closure, **parts),
    "method": lambda parts: with_attributes(Plain, **parts).method,
}
HASHING = ("set", "frozenset", "keys")
BY_ADDRESS = ("Plain", "Slotted", "Frozen", "closure")
WITH_PRIVATE = ("Plain", "Other", "Slotted", "Guarded", "Record", "Frozen", "namespace")
UNSTORABLE = {*HANDLES, "connection", "Guarded"}
UNREADABLE = {"lock", "queue", "connection"}
ALIKE = [("list", "deque", "list subclass"), ("Plain", "Slotted"), ("set", "frozenset")]


@dataclasses.dataclass
class Node:
    kind: str
    number: int
    """What a leaf holds, which node a link leads to, or else the node's own name."""
    parts: dict[str, "Node"] = dataclasses.field(default_factory=dict)

    def nodes(self):
        yield self
        for part in self.parts.values():
            yield from part.nodes()

    def __repr__(self):
        return f"{self.kind} {self.number}" + (f" {self.parts}" if self.parts else "")


class Planner:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0
        self.targets = []  # What a link may lead to: all that is finished, or is being filled.
        self.has_handles = self.random.random() < 0.4

    def node(self, depth, *, is_hashed=False):
        draw = self.random.random()
        if depth and (draw < 0.6 or is_hashed or not self.count) and self.count < 80:
            return self.whole(
                self.random.choice(BY_ADDRESS if is_hashed else [*OPEN, *CLOSED]), depth
            )
        if draw > 0.8 and self.targets and not is_hashed:
            return Node("link", self.random.choice(self.targets))
        if draw > 0.7 and self.has_handles and not is_hashed:
            return self.leaf([*HANDLES, "connection"])
        return self.leaf(UNIQUE if is_hashed else LEAVES)

    def leaf(self, kinds):
        self.count += 1
        return Node(self.random.choice(list(kinds)), 10 * self.count)

    def whole(self, kind, depth):
        node = self.leaf([kind])
        if kind in OPEN:
            self.targets.append(node.number)
        node.parts["a"] = self.leaf(UNIQUE)  # So no two are equal.
        names = ["b", "c", "_p"] if kind in WITH_PRIVATE else ["b", "c"]
        for name in self.random.sample(names, self.random.randint(1, len(names))):
            node.parts[name] = self.node(depth - 1, is_hashed=kind in HASHING)
        if kind in ("list", "tuple", "dict", "set") and self.random.random() < 0.2:
            kinds = self.random.sample(sorted(UNIQUE), self.random.randint(1, 2))
            for index in range(self.random.choice([16, 70])):  # Long ones are read as columns.
                node.parts[f"k{index}"] = self.leaf(kinds)
        if kind in CLOSED:
            self.targets.append(node.number)
        return node


def plan(seed):
    planner = Planner(seed)
    return planner.node(planner.random.choice([1, 2, 2, 2, 3, 3, 4, 5]))


def changed(original, seed):
    """A copy of a plan with one change that counts, and what that is."""
    chance, root = random.Random(seed), copy.deepcopy(original)
    while True:
        node = chance.choice(list(root.nodes()))
        name = chance.choice([*node.parts, "d"])
        part, how = node.parts.get(name), chance.choice(["value", "type", "size", "name", "link"])
        if how == "value" and (node.kind in LEAVES or node.kind == "connection"):
            node.number += 1
        elif how == "type" and (kinds := next((k for k in ALIKE if node.kind in k), None)):
            node.kind = chance.choice([kind for kind in kinds if kind != node.kind])
        elif how == "size" and node.parts and part is None:
            node.parts[name] = Node("int", 1)
        elif how == "size" and part and part.kind in UNIQUE:
            del node.parts[name]
        elif how == "name" and name == "a" and node.kind in {*MAPPINGS, *OBJECTS, "closure"}:
            node.parts["d"] = node.parts.pop(name)
        elif how == "link" and node.kind == "link" and root.kind in OPEN:
            if node.number == root.number:
                continue
            node.number = root.number
        else:
            continue
        return root, f"the {how} of {node.kind} {node.number}"


class Built:
    """The value of a plan. `backwards` fills dicts and objects in the other order."""

    def __init__(self, root, folder, *, backwards=False):
        self.folder, self.backwards = folder, backwards
        self.made = {}
        self.connections = []
        self.value = self.build(root)

    def build(self, node):
        kind, number = node.kind, node.number
        if kind == "link":
            return self.made[number]
        if kind == "connection":
            path = self.folder / f"{number % 2}.db"
            self.connections.append(sqlite3.connect(path, check_same_thread=False))
            return self.connections[-1]
        if kind in OPEN:
            self.made[number] = OPEN[kind]()
        parts = {name: self.build(part) for name, part in node.parts.items()}
        if self.backwards and kind not in (*SEQUENCES, "tuple"):
            parts = dict(reversed(parts.items()))
        if kind in OPEN:
            for name, part in parts.items():
                self.put(node, name, part)
        elif kind in CLOSED:
            self.made[number] = CLOSED[kind](parts)
        else:
            self.made[number] = HANDLES[kind]() if kind in HANDLES else LEAVES[kind](number)
        return self.made[number]

    def put(self, node, name, part):
        whole = self.made[node.number]
        if node.kind in SEQUENCES:
            whole.append(part)
        elif node.kind in MAPPINGS:
            whole[name] = part
        else:
            setattr(whole, name, part)

    def edit(self, node, number):
        """Change one of `editable` in place."""
        whole = self.made[node.number]
        if node.kind == "set":
            whole.add(number)
        elif node.kind in ARRAYS:
            whole[-1] = number
        else:
            self.put(node, "a", number)

    def use_handles(self):
        for connection in self.connections:
            connection.execute("SELECT 1")
        for made in self.made.values():
            if isinstance(made, queue.Queue):
                made.put(1)

    def close(self):
        for connection in self.connections:
            connection.close()


def editable(root):
    return [node for node in root.nodes() if node.kind in {*OPEN, *ARRAYS, "set"}]
