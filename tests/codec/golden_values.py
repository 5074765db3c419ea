"""Prints the fingerprints of sample values. Stored runs depend on them, so they must not change.

It needs only the standard library, so any Python can run it and compare with golden.json.
"""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import json
import random
import re
import threading
import typing
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID

from flowfn._codec.calls import Binder
from flowfn._codec.format1.fingerprint import fingerprint


class Colour(enum.Enum):
    RED = 1


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    name: str
    qty: int = 1


class Point(typing.NamedTuple):
    x: int
    y: int = 0


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        return self


class Slotted:
    __slots__ = ("set", "unset")

    def __init__(self):
        self.set = 1


class Keyed:
    def __flowfn_key__(self):
        return "key"


def upload(day, n=1, *more, **options):
    return [lambda scale=n: day * scale for _ in range(1)]


def clique():
    nodes = [Plain(name=name) for name in "abcde"]
    for node in nodes:
        node.peers = set(nodes)
    return nodes[0]


VALUES = {
    "scalars": [None, True, 1, -(2**70), 1.5, float("nan"), 1j, "é\ud800", b"\0", bytearray(b"a")],
    "long text": "x" * 1000,
    "packed": [list(range(20)), [0.5] * 20, ["a", "bc"] * 10],
    "table": {f"k{n}": {"id": n, "cost": n / 7, "tags": ("a", "é\ud800")} for n in range(20)},
    "ragged": [{"role": "user", f"k{n % 3}": [None, True, n, Item("a")]} for n in range(70)],
    "odd columns": [[float("nan"), -0.0] * 8, [2**70] * 16, ["\0"] * 300, ["x" * 20_000] * 16],
    "long sets": [set(map(str, range(20))), frozenset(range(20))],
    "too large to unfold": functools.reduce(lambda inner, _: [inner] * 16, range(5), 1),
    "unordered": [{"a", "b", "c"}, frozenset({("x", 1), ("y", 2)}), {"b": [1], "a": 2, 3: None}],
    "collections": [collections.deque([1]), collections.Counter("aab"), range(3), slice(1)],
    "ordered dict": collections.OrderedDict(b=1, a=2),
    "dates": [dt.datetime(2026, 3, 1, 12, tzinfo=dt.timezone.utc), dt.date(2026, 3, 1), dt.time(1)],
    "duration": dt.timedelta(1, 2, 3),
    "numbers": [Decimal("1.10"), Fraction(1, 3), UUID(int=5)],
    "path": PurePosixPath("/a/b"),
    "pattern": re.compile("a+"),
    "enums": [Colour.RED, Mode.READ | Mode.WRITE],
    "records": [Item("book"), Item("pen", 2), Point(1), Point(1, 2)],
    "types": [Item, list[int], int | None, json],
    "functions": [upload, len, str.upper, functools.partial(upload, 1, n=2), Plain(a=1).method],
    "lambda": upload("monday", 2),
    "objects": [Plain(), Plain(a=1, lock=threading.Lock()), Slotted(), Keyed(), object()],
    "random": random.Random(1),
    "error": OSError(2, "missing", "a.txt"),
    "cycle": clique(),
}

if __name__ == "__main__":
    found = {name: fingerprint(value).hex() for name, value in VALUES.items()}
    call = Binder(upload).call(("monday", 2, 3), {"force": True})
    print(json.dumps({**found, "call": call.digest.hex(), "hints": call.hints.hex()}, indent=2))
