import enum
import pickle
import uuid
from datetime import timedelta

import pytest

from flowfn import InMemorySaver, Limit, UsageError, entrypoint, task
from flowfn._limits import report
from tests.limits.support import read, rows


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", {"rate": 1}, "name is printable text"),
        ("a\n", {"rate": 1}, "name is printable text"),
        ("a", {}, "limits nothing"),
        ("a", {"concurrency": 0}, "from 1 up"),
        ("a", {"concurrency": 1.5}, "whole number"),
        ("a", {"concurrency": True}, "whole number"),
        ("a", {"concurrency": 10**400}, "at most"),
        ("a", {"rate": 0}, "above zero"),
        ("a", {"rate": "5"}, "above zero"),
        ("a", {"rate": float("nan")}, "finite"),
        ("a", {"rate": 0.5}, "rate=1, per=2"),
        ("a", {"rate": 1, "per": 0}, "above zero"),
        ("a", {"rate": 1, "per": "1m"}, "seconds or a timedelta"),
        ("a", {"concurrency": 1, "per": 60}, "no rate="),
        ("a", {"rate": 1, "key": "customer"}, "key= takes a plain function"),
        ("a", {"rate": 1, "cost": 2}, "cost= takes a plain function"),
    ],
)
def test_a_bad_limit_is_refused(name, options, message):
    with pytest.raises(UsageError, match=message):
        Limit(name, **options)


@pytest.mark.parametrize("decorator", [task, entrypoint])
@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (5, "takes a Limit"),
        ([Limit("a", rate=1), Limit("a", concurrency=1)], "two limits named 'a'"),
        (Limit("a", rate=1, key=lambda who: who), r"takes \(who\), .* \(customer, text\)"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(decorator, limit, message):
    with pytest.raises(UsageError, match=message):
        decorator(limit=limit)(lambda customer, text: None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 10, "cost": lambda: 11}, "costs 11 .* rate=10"),
        ({"rate": 10, "concurrency": 2, "cost": lambda: 3}, "each number its own Limit"),
        ({"rate": 10, "cost": lambda: -1}, "not negative"),
        ({"rate": 10, "cost": lambda: None}, "finite number"),
        ({"rate": 10, "key": object}, "of type object"),
    ],
)
def test_a_call_that_could_never_start_stores_nothing(options, message):
    saver, limit = InMemorySaver(), Limit("a", **options)
    flow = entrypoint(lambda: None, checkpointer=saver, limit=limit)
    for begin in (flow.thread("t").enqueue, flow.thread("t").run):
        with pytest.raises(UsageError, match=message):
            begin()
    assert flow.threads() == []
    with pytest.raises(UsageError, match=message):
        entrypoint(lambda: task(lambda: None, limit=limit)().result(), checkpointer=saver)()
    assert rows(saver, "limits") == rows(saver, "tickets") == []


def starts_by_key(saver):
    [limit] = read(saver, report.limits)
    return sorted(use.starts for use in limit.keys.values())


@pytest.mark.parametrize(
    "cost",
    [
        lambda size: size,
        lambda size, text: size,
        lambda text, n: n,
        lambda *args: args[1],
        lambda size, **others: size,
    ],
)
def test_a_function_takes_all_arguments_or_those_that_it_names(cost):
    saver = InMemorySaver()
    send = task(lambda text, size=7: None, limit=Limit("a", rate=100, per=60, cost=cost))

    @entrypoint(checkpointer=saver)
    def flow():
        send("a"), send("b", 10), send(size=20, text="c")

    flow()
    assert starts_by_key(saver) == [37]


def test_a_flow_gives_its_functions_self_but_nothing_injected():
    saver = InMemorySaver()

    class Shop:
        size = 3

        @entrypoint(
            checkpointer=saver, limit=Limit("a", rate=99, cost=lambda s, n: s.size * n, per=60)
        )
        def order(self, count, *, previous=None):
            return count

    Shop().order.thread("t").run(2)
    entrypoint(lambda: Shop().order(10), checkpointer=saver)()
    assert starts_by_key(saver) == [36]


def test_keys_count_by_their_text_and_are_stored_as_hashes():
    class Plan(enum.Enum):
        GOLD = "top secret"

    saver, id = InMemorySaver(), uuid.uuid4()
    send = task(lambda who: None, limit=Limit("a", rate=9, per=timedelta(hours=1), key=lambda w: w))
    keys = [7, "7", id, str(id), Plan.GOLD, "top secret", (7, 7), None]
    entrypoint(lambda: send.map(keys), checkpointer=saver)()
    assert starts_by_key(saver) == [1, 1, 2, 2, 2]
    assert "secret" not in str(rows(saver, "starts"))


def test_a_limit_can_be_pickled():
    limit = Limit("a", rate=5, cost=len)
    assert pickle.loads(pickle.dumps(limit)) == limit
