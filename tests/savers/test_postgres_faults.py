"""Lost commits, restarts, and writers that meet."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from flowfn import (
    LimitExceeded,
    PostgresSaver,
    StorageError,
    Worker,
    entrypoint,
    interrupt,
    receive,
    task,
)
from flowfn._concurrency.signal import run_now
from flowfn._savers.postgres.statements import Statements
from flowfn._savers.tables import Tables
from tests.savers import servers
from tests.savers.proxy import Proxy
from tests.savers.servers import PATIENCE
from tests.savers.test_contract import Database, adding, record
from tests.trials.processes import wait_until


def wait_for_a_waiter(postgres):
    wait_until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"), "one waits")


@pytest.mark.parametrize("loses", ["reply", "request"])
def test_a_broken_commit_is_neither_dropped_nor_doubled(postgres, schema, loses):
    ran = []
    note = task(lambda value: ran.append(value) or value)

    def body(first):
        values = note(first).result(), note(interrupt("?")).result(), receive("news")
        return *values, receive("news", timeout=0, default="no more")

    with Proxy(postgres, loses) as proxy, PostgresSaver(proxy.url, schema=schema) as saver:
        flow = entrypoint(checkpointer=saver)(body)
        for point in itertools.count(1):
            ran.clear()
            proxy.break_at(point)
            thread = flow.thread(f"t{point}")
            thread.enqueue("first")
            assert thread.resume().status == "paused"
            thread.answer("answer")
            thread.send("news", "message")
            assert thread.resume().value == ("first", "answer", "message", "no more")
            assert (ran, len(thread.runs())) == (["first", "answer"], 1)
            if proxy.commits < point:
                break
    assert point > 8


def test_a_commit_that_is_still_on_its_way_is_waited_for(postgres, schema):
    proxy = Proxy(postgres, "time", lambda: wait_for_a_waiter(postgres))
    with proxy, PostgresSaver(proxy.url, schema=schema) as saver:
        db = Database(saver._saver)
        saver.setup()
        proxy.break_at(1)
        db.new()
        assert len(db.runs("t")) == 1


def test_a_commit_lost_in_a_crash_is_not_taken_for_a_later_one(postgres, schema):
    def crash_and_reuse_its_id():
        postgres.crash_and_recover()
        for _ in range(5):
            postgres.sql("SELECT pg_current_xact_id()")

    proxy = Proxy(postgres, "request", crash_and_reuse_its_id)
    with proxy, PostgresSaver(proxy.url, schema=schema) as saver:
        db = Database(saver._saver)
        saver.setup()
        proxy.break_at(1)
        db.new()
        assert len(db.runs("t")) == 1


def test_a_commit_that_cannot_be_asked_about_says_so(postgres, schema):
    proxy = Proxy(postgres, "request")
    with proxy, postgres.connect() as admin:
        saver = PostgresSaver(proxy.url, schema=schema, timeout=0.1)
        saver.setup()
        proxy.break_at(1)
        admin.execute("ALTER ROLE tester PASSWORD 'other'")  # No new connection gets in.
        try:
            with pytest.raises(StorageError, match="may have taken effect"):
                Database(saver._saver).new()
        finally:
            admin.execute(f"ALTER ROLE tester PASSWORD '{servers.PASSWORD}'")


def test_a_run_goes_on_through_a_restart(postgres, postgres_url):
    restart = task(lambda: postgres.crash_and_recover() or "restarted")
    flow = entrypoint(checkpointer=postgres_url)(lambda: restart().result())
    assert flow.thread("t").run().value == flow.thread("t").outcome().value == "restarted"


@pytest.fixture
def two(postgres_url):
    """Two savers, as two processes would have."""
    with PostgresSaver(postgres_url) as one, PostgresSaver(postgres_url) as other:
        yield Database(one._saver), Database(other._saver)


@contextmanager
def uncommitted(db):
    connections = db.saver._connections
    with connections.open() as raw:
        tables = Tables(Statements(raw, connections.schema, may_prepare=True))
        run_now(tables.change("BEGIN"))
        yield tables
        run_now(tables.change("COMMIT"))


def test_a_takeover_reads_an_append_that_was_under_way(postgres, two):
    stalled, taker = two
    run = stalled.new()

    async def take(tables):
        await tables.lock("t")
        return await tables.records(run.id)

    with ThreadPoolExecutor(1) as pool:
        with uncommitted(stalled) as tables:
            run_now(tables.append(run.id, "mine", [record(1)]))
            seen = pool.submit(taker.write, take)
            wait_for_a_waiter(postgres)
        assert seen.result() == [record(1)]


def test_an_append_during_a_takeover_is_barred(postgres, two):
    stalled, taker = two
    run = stalled.new()
    with ThreadPoolExecutor(1) as pool:
        with uncommitted(taker) as tables:
            run_now(tables.update_run(replace(run_now(tables.lock("t")), token="theirs")))
            appended = pool.submit(stalled.append, run.id, "mine", [record(1)])
            wait_for_a_waiter(postgres)
        assert (appended.result(), taker.records(run.id)) == (False, [])


def test_a_read_has_one_snapshot(two):
    reader, writer = two

    async def read(tables):
        before = await tables.runs("t")
        writer.new()
        return before, await tables.runs("t")

    assert reader.saver.read(read, may_block=True).result() == ([], [])


def test_a_deadlock_is_retried(two):
    both_hold_one = threading.Barrier(2, timeout=PATIENCE)
    tries = []

    def crossing(first, second):
        async def transaction(tables):
            await tables.change("SET LOCAL deadlock_timeout = 20")
            await tables.lock(first)
            tries.append(first)
            if len(tries) <= 2:
                both_hold_one.wait()
            await tables.lock(second)
            await adding(first)(tables)

        return transaction

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Database.write, two, [crossing("a", "b"), crossing("b", "a")]))
    assert (len(tries), len(two[0].current_runs())) == (3, 2)


def test_a_session_frozen_in_a_transaction_loses_its_locks(postgres_url, two, monkeypatch):
    monkeypatch.setattr("flowfn._savers.postgres.driver.SHORTEST_STALL", 0.2)
    other, locked = two[0], []

    async def freeze(tables):
        await tables.lock("t")
        if not locked:
            locked.append(other.lock("t"))
        await adding("t")(tables)

    with PostgresSaver(postgres_url, lease=0.1) as frozen:
        Database(frozen._saver).write(freeze)
    assert (locked, len(other.runs("t"))) == ([None], 1)


@pytest.mark.parametrize("hold", ["lock", "row"])
def test_a_worker_passes_over_a_run_that_is_locked(postgres_url, two, hold):
    flow = entrypoint(checkpointer=postgres_url)(lambda: "done")
    flow.thread("held").enqueue()
    flow.thread("free").enqueue()
    with ExitStack() as stack:
        worker, pool = Worker(flow, concurrency=1), stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(worker.stop)
        with uncommitted(two[0]) as tables:
            row = tables.current_run("held", "FOR SHARE") if hold == "row" else tables.lock("held")
            run_now(row)
            pool.submit(worker.run)
            assert flow.thread("free").wait(PATIENCE).value == "done"
            assert flow.thread("held").outcome().status == "queued"
        assert flow.thread("held").wait(PATIENCE).value == "done"


def test_a_key_too_long_for_an_index_fails_no_other_writer(two):
    db, queued = two[0], []
    name = "".join(str(hash(str(n))) for n in range(1000))

    async def queue_behind(tables):
        for each in (adding("a"), lambda t: t.add_message("t", "topic", name, b"", 0), adding("b")):
            queued.append(db.saver.write(each, may_block=False))

    db.write(queue_behind)
    assert all(write.block(PATIENCE) for write in queued)
    assert [type(write.error) for write in queued] == [type(None), LimitExceeded, type(None)]
    assert [run.thread for run in db.current_runs()] == ["a", "b"]


def test_an_append_too_large_for_one_message_is_split_and_stays_whole(two, monkeypatch):
    monkeypatch.setattr("flowfn._savers.tables._BYTES_PER_INSERT", 2000)
    monkeypatch.setattr("flowfn._savers.postgres.statements._MOST_BYTES", 3000)
    db, run = two[0], two[0].new()

    def append(sizes):
        halves = [(seq, bytes(size // 2)) for seq, size in sizes.items()]
        records = [record(seq)._replace(value=half, changes=half) for seq, half in halves]
        written = []
        db.saver.append(run.id, "mine", records, written.append, may_block=True)
        return written[0].result() and records

    stored = append(dict.fromkeys(range(1, 41), 900))
    with pytest.raises(LimitExceeded, match="4,000 bytes in one row"):
        append({41: 900, 42: 4000})
    assert db.records(run.id) == stored
