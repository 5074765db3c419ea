"""A value that would not load is refused when it is stored."""

import dataclasses
import datetime
import pickle
import re

import numpy
import pytest

from flowfn import InMemorySaver, SerializationError, entrypoint, interrupt, receive, task
from flowfn._codec import pickling
from flowfn._codec.codec import Codec


class Proxy:
    def __init__(self):
        self.inner = "text"

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Money(float):
    def __new__(cls, amount, currency):
        return super().__new__(cls, amount)


class BadState:
    def __getstate__(self):
        return {"a": 1}

    def __setstate__(self, state):
        self.b = state["b"]


@dataclasses.dataclass(unsafe_hash=True)
class Node:
    name: str
    peers: set = dataclasses.field(default_factory=set, compare=False)


def ring():
    node = Node("a")
    node.peers.add(node)
    return node


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Proxy, "type Proxy cannot.*RecursionError"),
        (lambda: [Box(Money(1, "EUR")), Node("a")], "type Money, inside the list.*currency"),
        (lambda: {"f": lambda: 1, "s": BadState()}, "type BadState, inside the dict.*KeyError"),
        (ring, "type Node cannot.*AttributeError"),
    ],
)
def test_a_result_is_refused_with_its_task_and_the_cause(make, cause):
    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        task(make, name="fetch")().result()

    with pytest.raises(SerializationError, match=rf"fetch\(\).*{cause}"):
        flow.thread("t").run()


def test_arguments_answers_and_messages_are_refused_and_the_run_goes_on():
    @entrypoint(checkpointer=InMemorySaver())
    def flow(first):
        return [first, interrupt("Second?"), receive("third")]

    thread = flow.thread("t")
    for give in thread.enqueue, thread.resume, lambda value: thread.send("third", value):
        with pytest.raises(SerializationError, match=r"type Money.*not loaded again"):
            give(Money(1, "EUR"))
        give(1)
        outcome = thread.resume()
    assert outcome.value == [1, 1, 1]


class Counting:
    loaded = 0
    dumps = staticmethod(pickle.dumps)

    def loads(self, data):
        self.loaded += 1
        return pickle.loads(data)


def test_a_custom_serializer_is_tried_on_all_but_plain_data():
    codec = Codec(serializer := Counting())
    codec.dump({"a": [1, (2.0, b"3", None)]})
    assert serializer.loaded == 0
    with pytest.raises(SerializationError, match=r"cannot load it again.*currency"):
        codec.dump([Money(1, "EUR")])


def test_plain_data_is_not_loaded(monkeypatch):
    monkeypatch.delattr(pickling, "loads")
    pickling.dumps([{"a": {1}}, b"x" * 999, numpy.ones(3), datetime.date.today(), Box(1)])


class OwnsAFile:
    def __init__(self, path):
        self.path = path
        path.touch()

    def __del__(self):
        self.path.unlink()


def test_no_copy_is_made_whose_finalizer_would_harm_the_original(tmp_path):
    owner = OwnsAFile(tmp_path / "file")
    Codec().dump(owner)
    assert owner.path.exists()


@pytest.mark.parametrize(
    "match",
    [
        re.search(r"(?P<year>\d{4})-(\d+)?", "in 2024-"),
        re.fullmatch("a|ab", "ab"),
        re.compile(rb"\w+").match(b"one two three", 4, 6),
        *re.finditer(r"(?<=,)|\w", "a,b"),
    ],
    ids=repr,
)
def test_a_match_comes_back(match):
    loaded = pickling.loads(pickling.dumps(match))
    for name in "re", "string", "regs", "lastgroup", "endpos":
        assert getattr(loaded, name) == getattr(match, name)
