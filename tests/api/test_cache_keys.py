"""What tells cached calls apart: all that a task could read of its arguments."""

import dataclasses
import io
import logging
import sqlite3
import threading
from collections import Counter, defaultdict, deque
from contextlib import closing
from types import MappingProxyType, SimpleNamespace

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest
from langchain_core.messages import HumanMessage

from flowfn import CachePolicy, InMemoryCache, entrypoint, identify, task


class Patch(pydantic.BaseModel, extra="allow"):
    name: str | None = None
    _tenant: str = ""


@dataclasses.dataclass
class Record:
    held: object = None


@attrs.define
class Attributed:
    _held: object = None


class Plain:
    pass


class Pickled:
    def __getstate__(self):
        return {}


class Tagged(dict):
    pass


class Text(str):
    pass


def having(obj, **attributes):
    for name, value in attributes.items():
        setattr(obj, name, value)
    return obj


def ordered(is_reversed):
    return {"b": 2, "a": 1} if is_reversed else {"a": 1, "b": 2}


# Each makes two values that a task could tell apart, of False and of True.
DIFFERENCES = {
    "order": ordered,
    "order in a long list": lambda flag: [ordered(False)] * 99 + [ordered(flag)],
    "order in a long deque": lambda flag: deque([ordered(flag)] * 99),
    "order in a long dict": lambda flag: {n: ordered(flag) for n in range(99)},
    "order in a record": lambda flag: Record(ordered(flag)),
    "order in an array": lambda flag: np.array([ordered(flag)] * 20),
    "order of a defaultdict": lambda flag: defaultdict(int, ordered(flag)),
    "order of a counter": lambda flag: Counter(ordered(flag)),
    "order of a proxy": lambda flag: MappingProxyType(ordered(flag)),
    "order of items": lambda flag: ordered(flag).items(),
    "order of attributes": lambda flag: having(Plain(), **ordered(flag)),
    "order of a namespace": lambda flag: SimpleNamespace(**ordered(flag)),
    "order of extra fields": lambda flag: Patch(**ordered(flag)),
    "a default factory": lambda flag: defaultdict(list if flag else int),
    "an unset field": lambda flag: Patch(name=None) if flag else Patch(),
    "a nested unset field": lambda flag: [Record(Patch(name=None) if flag else Patch())],
    "a model's private attribute": lambda flag: having(Patch(), _tenant=flag),
    "a record's private attribute": lambda flag: having(Record(), _tenant=flag),
    "a private field": Attributed,
    "a private attribute": lambda flag: having(Plain(), name="a", _tenant=flag),
    "what pickle leaves out": lambda flag: having(Pickled(), tenant=flag),
    "an attribute of a dict": lambda flag: having(Tagged(a=1), _tenant=flag),
    "an attribute of a text": lambda flag: having(Text("a"), _tenant=flag),
    "an attribute of an error": lambda flag: having(ValueError("a"), rows=[flag]),
    "an attribute of a function": lambda flag: having(lambda: 0, tenant=flag),
    "a message's id": lambda flag: [HumanMessage("hi", id=f"{flag}")],
    "a frame's dtype": lambda flag: pd.DataFrame({"a": ["x"]}, dtype="string" if flag else object),
    "a frame's attrs": lambda flag: having(pd.DataFrame({"a": [1]}), attrs={"unit": flag}),
    "a large buffer": lambda flag: bytes(50_000) + bytes([flag]) + bytes(50_000),
}


@pytest.fixture
def hits():
    """Call one cached task with each value, and say which calls were answered from the cache."""
    cache = InMemoryCache()

    def hits(*values, **options):
        @task(cache_policy=CachePolicy(**options), ignore=["number"])
        def numbered(value, number):
            return number

        flow = entrypoint(cache=cache)(lambda n: numbered(values[n], n).result())
        return [flow(n) != n for n in range(len(values))]

    return hits


@pytest.mark.parametrize("make", DIFFERENCES.values(), ids=DIFFERENCES)
def test_only_an_equal_value_hits(hits, make):
    assert hits(*map(make, [False, True, False, True])) == [False, False, True, True]


def test_the_order_of_keywords_counts_only_where_a_task_sees_it():
    ran = []

    @task(cache_policy=CachePolicy(), ignore=["log"])
    def header(log, x, y, **columns):
        log.append(1)
        return list(columns)

    flow = entrypoint(cache=InMemoryCache())(lambda given: header(ran, **given).result())
    assert flow({"x": 1, "y": 2, **ordered(False)}) == ["a", "b"]
    assert flow({"y": 2, "x": 1, **ordered(False)}) == ["a", "b"] and len(ran) == 1
    assert flow({"x": 1, "y": 2, **ordered(True)}) == ["b", "a"]


@pytest.fixture(params=["connection", "generator", "iterator", "lock", "written file"])
def unreadable(request, tmp_path):
    with closing(sqlite3.connect(":memory:")) as connection, open(tmp_path / "a", "w") as file:
        yield {
            "connection": connection,
            "generator": (n for n in range(3)),
            "iterator": iter([1]),
            "lock": threading.Lock(),
            "written file": file,
        }[request.param]


@pytest.mark.parametrize(
    "hold",
    [
        lambda part: part,
        lambda part: {"deep": [(Record(part),)] * 20},
        lambda part: having(Plain(), _source=part),
        lambda part: having(Pickled(), source=part),
        lambda part: having(Patch(), _tenant=part),
        lambda part: lambda: part,
    ],
)
def test_a_call_with_an_unreadable_part_runs_uncached_and_says_so_once(
    hits, unreadable, hold, caplog
):
    assert hits(*[hold(unreadable)] * 3) == [False] * 3
    (said,) = caplog.messages
    assert type(unreadable).__name__ in said and "key_func=" in said


def test_the_advice_for_an_unreadable_part_works(hits, caplog):
    class Service:
        def __init__(self, name):
            self.name, self.source = name, io.StringIO()

    services = [*map(Service, "aba")]
    assert hits(*services, key_func=lambda value, number: value.name) == [False, False, True]
    identify(Service, ignore=["source"])
    assert hits(*services) == [False, False, True]
    assert not caplog.messages


def test_a_set_with_a_cycle_hits_whatever_the_order_of_its_members(hits):
    class Member:
        def __hash__(self):
            return 0  # So a set keeps the order in which they were added.

    one, other = (having(Member(), name=[name]) for name in "ab")
    one.peer, other.peer = other, one
    assert hits({one, other}, {other, one}) == [False, True]


def test_a_logger_is_no_bar(hits):
    value = having(Plain(), log=logging.getLogger("job"))
    assert hits(value, value) == [False, True]
