"""Starting a run by its flow's name, and reading its value, with no code on the client's side."""

import enum
from dataclasses import dataclass
from datetime import date, timedelta

import pytest

from flowfn import InMemorySaver, Limit, SqliteSaver, Worker, entrypoint, interrupt, task


class Speed(enum.Enum):
    SLOW = "slow"


@dataclass
class Order:
    day: date
    count: int = 1


def drain(*flows):
    Worker(*flows).run(until_idle=True)


@pytest.fixture
def api(connect, saver):
    return connect(saver)


def start(api, flow, thread="t", status=201, **body):
    reply = api.post("/api/runs", json={"flow": flow, "thread": thread, **body})
    assert reply.status_code == status, reply.text
    return reply.json()


def run_of(api, thread="t", **query):
    return api.get("/api/run", params={"thread": thread, **query}).json()


def test_arguments_are_converted_and_the_run_is_then_like_any_other(api, saver):
    @entrypoint(checkpointer=saver, name="ship")
    def ship(order: Order, speed: Speed, *, within: timedelta, previous=None):
        interrupt("Go?")
        return [order, speed, within.total_seconds()]

    arguments = {"args": [{"day": "2030-01-31"}], "kwargs": {"speed": "slow", "within": "2m"}}
    reply = start(api, "ship", labels={"team": "a"}, priority=3, deadline="1h", **arguments)
    assert (reply["is_new"], reply["has_worker"], reply["run"]["status"]) == (True, False, "queued")
    drain(ship)
    thread, call = ship.thread("t"), (Order(date(2030, 1, 31)), Speed.SLOW)
    assert thread.run(*call, within=timedelta(minutes=2)).status == "paused"
    outcome = thread.resume(True)
    assert outcome.value == [*call, 120]
    assert (outcome.labels, outcome.priority) == ({"team": "a"}, 3)
    shown = run_of(api)
    assert shown["value"] == [{"day": "2030-01-31", "count": 1}, "slow", 120]
    assert shown["value_is_whole"]
    assert outcome.to_json() == thread.outcome().to_json()
    assert outcome.to_json().items() <= shown.items()


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"args": [{"day": "soon"}]}, "`order`.day must be"),
        ({"kwargs": {"ordre": 1}}, "no parameter `ordre`"),
        ({"args": [{"day": "2030-01-31"}, 2]}, "no parameter left for 2"),
        ({"args": [{"day": "2030-01-31"}], "kwargs": {"previous": 1}}, "given by flowfn"),
        ({}, "order"),
    ],
)
def test_arguments_that_do_not_fit_fail_the_run_before_its_body(client, db, body, told):
    calls, failures = [], []
    limit = Limit("days", concurrency=1, key=lambda order: str(order.day))

    @entrypoint(checkpointer=db, name="ship", limit=limit, on_failure=failures.append)
    def ship(order: Order, previous=None):
        calls.append(order)

    start(client, "ship", **body)
    drain(ship)
    run = run_of(client)
    assert (run["status"], calls, len(failures)) == ("failed", [], 1)
    assert "The arguments do not fit" in run["summary"]
    assert told in run["summary"]


def test_a_repeat_starts_nothing(api, saver):
    seen = []
    flow = entrypoint(lambda n: seen.append(n), checkpointer=saver, name="note")
    first = start(api, "note", args=[1])["run"]["run_id"]
    assert start(api, "note", args=[1], status=200)["run"]["run_id"] == first
    keyed = start(api, "note", args=[1], key="k")["run"]["run_id"]
    start(api, "note", args=[2])
    unnamed = start(api, "note", None, args=[3], key="k")["run"]["thread_id"]
    drain(flow)
    again = start(api, "note", args=[1], key="k", status=200)
    assert (again["run"]["run_id"], again["is_new"]) == (keyed, False)
    assert start(api, "note", None, args=[3], key="k", status=200)["run"]["thread_id"] == unnamed
    refused = start(api, "note", args=[9], key="k", status=409)
    assert "other arguments" in refused["error"]["message"]
    drain(flow)
    assert sorted(seen) == [1, 1, 2, 3]
    assert run_of(api, run_id=first)["status"] == "done"


def test_delay_and_if_unfinished(client, db):
    start(client, "sync", args=[1], delay=60)
    replaced = start(client, "sync", args=[2], delay="2m", if_unfinished="replace")["run"]
    skipped = start(client, "sync", args=[3], if_unfinished="skip", status=200)["run"]
    assert skipped == replaced
    assert (skipped["args"], skipped["summary"][:13]) == ("2", "delayed until")
    error = start(client, "sync", deadline="2030-01-31T09:00", status=422)["error"]
    assert "time zone" in error["fields"]["deadline"]
    assert start(client, "other", status=409)["error"]["type"] == "ThreadConflict"


def test_a_flow_named_main_needs_its_module(client, db):
    flow = entrypoint(lambda: "mine", checkpointer=db, name="main")
    assert '"module"' in start(client, "main", status=400)["error"]["message"]
    start(client, "main", "theirs", module="another_script")
    start(client, "main", module=flow._program.origin.module)
    drain(flow)
    assert (run_of(client)["value"], run_of(client, "theirs")["status"]) == ("mine", "queued")


def test_a_signed_database_takes_the_run(connect):
    saver = InMemorySaver(secret="s3cret")
    api = connect(saver)
    start(api, "twice", args=[2])
    drain(entrypoint(lambda n: 2 * n, checkpointer=saver, name="twice"))
    assert run_of(api)["value"] == 4


def test_the_reply_says_that_a_worker_serves_the_flow(client, db, work):
    flow = entrypoint(lambda n: task(abs)(n).result(), checkpointer=db, name="size")
    work(flow)
    start(client, "size", args=[-2])
    assert run_of(client, wait=30)["value"] == 2
    assert start(client, "size", "next", args=[-3])["has_worker"]


def test_a_large_value_is_cut_and_says_so(client, db):
    entrypoint(lambda: list(range(10**5)), checkpointer=db).thread("t").run()
    run = run_of(client)
    assert (run["value"][:3], run["value_is_whole"]) == ([0, 1, 2], False)


def test_a_chat_does_not_store_its_whole_state_at_each_turn(tmp_path, connect):
    import hashlib

    def line(n):
        return hashlib.sha512(b"%d" % n).hexdigest()

    with SqliteSaver(tmp_path / "chat.db", fsync=False) as saver:

        @entrypoint(checkpointer=saver)
        def chat(n, *, previous=None):
            return [*(previous or []), line(n)]

        ids = [chat.thread("t").start(n).run_id for n in range(100)]
        sql = "SELECT sum(length(value) + coalesce(length(saved), 0)) FROM flowfn_results"
        [(size,)] = saver._saver.read(lambda t: t.rows(sql), may_block=True).result()
        assert size < 10 * 100 * len(line(0))  # Whole states would take 50 times the last.
        assert run_of(connect(saver), run_id=ids[49])["value"] == list(map(line, range(50)))
