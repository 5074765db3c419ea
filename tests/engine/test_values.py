import enum
import sqlite3
import sys
import threading
from collections import OrderedDict, namedtuple
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import PurePosixPath
from types import ModuleType
from uuid import UUID

import pytest
from pydantic import BaseModel

from flowfn import (
    InMemorySaver,
    JsonSerializer,
    LimitExceeded,
    SerializationError,
    SqliteSaver,
    interrupt,
    task,
)


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Point:
    at: tuple


class Item(BaseModel):
    tags: set[str]


Pair = namedtuple("Pair", "left right")

PLAIN = [None, True, 2**80, -0.0, "\ud800", b"\0", (1, [2]), {1: "a"}, {"a"}, Decimal("1.10")]
RICH = [Colour.RED, Point((1,)), Item(tags={"a"}), Pair(1, 2), OrderedDict(b=1, a=2)]
RICH += [datetime(2026, 1, 1, tzinfo=timezone.utc), UUID(int=1), PurePosixPath("a/b")]


@pytest.fixture
def keeps(flow, ran):
    """Makes a thread whose flow gets a value from a task, pauses, and returns it."""

    def make(make_value, **options):
        @task(retry_policy=3)
        def produce():
            ran.append("produce")
            return make_value()

        @flow(**options)
        def main():
            value = produce().result()
            interrupt("go?")
            return value

        return main.thread("t")

    return make


@pytest.fixture
def shop(monkeypatch):
    """A module that a test can edit."""
    monkeypatch.setitem(sys.modules, "shop", module := ModuleType("shop"))
    exec("from dataclasses import dataclass\n@dataclass\nclass Cart:\n total: int", vars(module))
    return module


@pytest.mark.parametrize("value", PLAIN + RICH, ids=ascii)
def test_a_result_replays_as_it_was(keeps, ran, value):
    thread = keeps(lambda: value)
    thread.run()
    for got in (thread.resume(1).value, thread.outcome().value):
        assert (type(got), repr(got)) == (type(value), repr(value))
    assert ran == ["produce"]


@pytest.mark.parametrize("value", PLAIN, ids=ascii)
def test_json_gives_back_what_it_took(keeps, value):
    with InMemorySaver(serializer=JsonSerializer()) as saver:
        thread = keeps(lambda: value, checkpointer=saver)
        thread.run()
        assert repr(thread.resume(1).value) == repr(value)


def test_json_refuses_code(keeps):
    with (
        InMemorySaver(serializer=JsonSerializer()) as saver,
        pytest.raises(SerializationError, match="produce"),
    ):
        keeps(lambda: lambda: 1, checkpointer=saver).run()


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_later_changes_to_a_result_do_not_reach_the_journal(flow, durability):
    empty = task(lambda: ["first"])

    @flow
    def main():
        (items := empty().result()).append("once")
        return items, interrupt("go?")

    main.thread("t", durability=durability).run()
    assert main.thread("t").resume(1).value == (["first", "once"], 1)


def test_a_class_defined_in_the_flow_is_the_same_class_in_replay(flow):
    @flow
    def main():
        @dataclass
        class Local:
            n: int

        value = task(lambda: Local(1))().result()
        interrupt("go?")
        return isinstance(value, Local), value == Local(1)

    main.thread("t").run()
    assert main.thread("t").resume(1).value == (True, True)


def test_a_result_that_cannot_be_stored_fails_its_step_with_no_retry(keeps, ran):
    with pytest.raises(SerializationError, match=r"produce\(\).*lock"):
        keeps(threading.Lock).run()
    assert ran == ["produce"]


def test_a_field_added_since_gets_its_default(keeps, shop):
    thread = keeps(lambda: shop.Cart(5))
    thread.run()
    exec("@dataclass\nclass Cart:\n total: int\n currency: str = 'EUR'", vars(shop))
    assert thread.resume(1).value == shop.Cart(5, "EUR")


def test_a_renamed_class_is_an_error_until_its_old_name_is_back(keeps, shop, ran):
    thread = keeps(lambda: shop.Cart(5))
    thread.run()
    cart = vars(shop).pop("Cart")
    assert thread.steps()[0].result == "Cart(total=5)"
    with pytest.raises(SerializationError, match=r"produce\(\).*Cart.*redo\("):
        thread.resume(1)
    shop.Cart = cart
    assert thread.resume().value == cart(5)
    assert ran == ["produce"]


def test_the_steps_inside_a_finished_task_are_not_loaded(keeps, shop):
    inner = task(lambda: shop.Cart(5))
    thread = keeps(lambda: inner().result().total)
    thread.run()
    del shop.Cart
    assert thread.resume(1).value == 5


@pytest.mark.parametrize("secret", [None, "s3cret"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-3], lambda data: data.replace(b"100", b"900"), lambda data: None],
    ids=["truncated", "altered", "gone"],
)
def test_a_damaged_value_names_its_step(keeps, tmp_path, secret, damage):
    with SqliteSaver(tmp_path / "runs.db", fsync=False, secret=secret) as saver:
        thread = keeps(lambda: "pay 100", checkpointer=saver)
        thread.run()
        with closing(sqlite3.connect(saver.path)) as database, database:
            database.create_function("damage", 1, damage)
            database.execute(
                "UPDATE flowfn_journal SET value = damage(value) WHERE preview LIKE '%pay%'"
            )
        with pytest.raises(SerializationError, match=r"thread 't', step produce\(\)"):
            thread.resume(1)
        thread.redo("produce")
        thread.resume()
        assert thread.resume(1).value == "pay 100"


@pytest.mark.parametrize(("wrote", "reads"), [("one", "two"), (None, "one")])
def test_a_value_with_the_wrong_signature_is_not_loaded(keeps, tmp_path, wrote, reads):
    with SqliteSaver(tmp_path / "runs.db", fsync=False, secret=wrote) as saver:
        keeps(list, checkpointer=saver).run()
    with (
        SqliteSaver(saver.path, fsync=False, secret=reads) as other,
        pytest.raises(SerializationError, match=r"sign|secret"),
    ):
        keeps(list, checkpointer=other).resume()
    with saver:
        assert keeps(list, checkpointer=saver).resume(1).value == []


def test_an_answer_signed_with_the_wrong_secret_does_not_ruin_the_run(keeps, tmp_path):
    with SqliteSaver(tmp_path / "runs.db", fsync=False, secret="right") as saver:
        thread = keeps(list, checkpointer=saver)
        thread.run()
        with (
            SqliteSaver(saver.path, fsync=False, secret="typo") as other,
            pytest.raises(SerializationError),
        ):
            keeps(list, checkpointer=other).resume(1)
        assert thread.resume(1).value == []


def test_previews_are_short_and_printable(keeps):
    thread = keeps(lambda: ["\x1b[2J" * 10_000])
    thread.run()
    for text in (thread.steps()[0].result, thread.resume(1).summary):
        assert len(text) < 500
        assert text.isprintable()


def test_a_value_over_the_limit_is_refused(keeps):
    with (
        InMemorySaver(max_value_bytes=2000) as saver,
        pytest.raises(SerializationError, match=r"produce\(\).*max_value_bytes"),
    ):
        keeps(lambda: bytes(5000), checkpointer=saver).run()


def test_a_thread_id_over_the_limit_is_refused(flow):
    main = flow(lambda: "done")
    assert main.thread("é" * 512).run().value == "done"
    with pytest.raises(LimitExceeded, match="1,024"):
        main.thread("é" * 513)


def test_nesting_over_the_limit_is_refused(flow):
    @task
    def nest(depth):
        return nest(depth - 1).result() if depth > 1 else interrupt("bottom?")

    main = flow(lambda depth: nest(depth).result())
    main.thread("deep").run(199)
    assert main.thread("deep").resume("reached").value == "reached"
    with pytest.raises(LimitExceeded, match="200"):
        main.thread("deeper").run(201)
