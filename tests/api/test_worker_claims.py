"""Claims of many runs at once, and how a worker hears of other processes' runs."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from flowfn import PostgresSaver, SqliteSaver, entrypoint, interrupt, receive
from flowfn._concurrency.signal import Signal, run_now
from flowfn._savers import due, sqlite_listener
from flowfn._savers.postgres.dialect import channel
from flowfn._savers.postgres.statements import Statements
from tests.api.test_worker import NEVER, double, doubling, work, working
from tests.savers.test_contract import Database, adding
from tests.savers.test_postgres_faults import uncommitted
from tests.trials.processes import PATIENCE, wait_until


def test_each_run_of_a_batch_gets_its_own_input_journal_and_mail(saver):
    @entrypoint(checkpointer=saver)
    def flow(number):
        doubled = double(number).result()
        answer = interrupt("?") if number % 3 == 1 else None
        return doubled, answer, receive("news", timeout=0, default=None)

    threads = [flow.thread(number) for number in range(20)]
    for number, thread in enumerate(threads):
        if number % 3 == 1:
            thread.run(number)
            thread.answer(-number)
        else:
            thread.enqueue(number)
        if number % 4 == 2:
            thread.send("news", str(number))
    work(flow, concurrency=20)
    assert [thread.outcome().value for thread in threads] == [
        (2 * n, -n if n % 3 == 1 else None, str(n) if n % 4 == 2 else None) for n in range(20)
    ]


def test_a_short_run_takes_few_round_trips(postgres_url, monkeypatch):
    flow, sent, execute = doubling(postgres_url), [], Statements._execute
    for number in range(60):
        flow.thread(number).enqueue(number)

    def counting(self, sql, *args, **kwargs):
        sent.append(sql)
        return execute(self, sql, *args, **kwargs)

    monkeypatch.setattr(Statements, "_execute", counting)
    work(flow, concurrency=60)
    assert 60 < len(sent) < 60 * 15
    assert flow.thread(59).outcome().value == 118


def test_claims_at_the_same_time_find_different_runs(postgres_url):
    def first_two(tables):
        return due.candidates(tables, ["doubling"], 0, 2, locks=True)

    with PostgresSaver(postgres_url) as saver:
        db, flow = Database(saver._saver), doubling(saver)
        for name in "abcde":
            flow.thread(name).enqueue(1)
        with uncommitted(db) as tables:
            found = run_now(first_two(tables)), db.write(first_two)
    assert [{run.thread for run in runs} for runs in found] == [{"a", "b"}, {"c", "d"}]


def test_a_worker_that_found_its_run_locked_does_not_wait_for_its_next_poll(
    postgres_url, monkeypatch
):
    claims, candidates = [], due.candidates

    async def noting(*args, locks, **kwargs):
        found = await candidates(*args, locks=locks, **kwargs)
        claims.extend([found] * locks)
        return found

    monkeypatch.setattr(due, "candidates", noting)
    with PostgresSaver(postgres_url) as saver, ThreadPoolExecutor(1) as pool:
        flow, is_over = doubling(saver), Signal()
        flow.thread("t").enqueue(2)

        def serve():
            with working(flow, poll_interval=NEVER):
                is_over.block(PATIENCE)

        try:
            with uncommitted(Database(saver._saver)) as tables:
                run_now(tables.lock("t"))
                pool.submit(serve)
                wait_until(lambda: len(claims) > 3, "it has tried again by itself")
            assert flow.thread("t").wait(PATIENCE).value == 4
        finally:
            is_over.set()


def test_only_a_commit_notifies_and_only_after_it(postgres, schema, postgres_url):
    async def refused(tables):
        await tables.change(tables.dialect.notify)
        raise KeyError

    with PostgresSaver(postgres_url) as saver, postgres.connect() as listener:
        listener.execute(f"LISTEN {channel(schema)}")
        db = Database(saver._saver)
        with pytest.raises(KeyError):
            db.write(refused)
        db.write(lambda tables: tables.now())
        doubling(saver).thread("t").enqueue(1)
        last = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'COMMIT; NOTIFY%'"
        assert postgres.sql(last)
        postgres.sql(f"NOTIFY {channel(schema)}, 'end'")
        heard = []
        for notice in listener.notifies(timeout=PATIENCE):
            if notice.payload:
                break
            heard.append(notice)
        assert len(heard) == 1


def test_a_worker_on_sqlite_is_woken_by_another_connection(tmp_path):
    ours, theirs = (SqliteSaver(tmp_path / "runs.db") for _ in "ab")
    with ours, theirs, working(doubling(ours), poll_interval=NEVER):
        for number in range(3):
            thread = doubling(theirs).thread(number)
            thread.enqueue(number)
            assert thread.wait(PATIENCE).value == 2 * number


def test_its_own_commits_do_not_wake_it(tmp_path):
    with SqliteSaver(tmp_path / "runs.db") as saver:
        db, writer = Database(saver._saver), saver._saver._writer
        db.write(adding("a"))
        before = sqlite_listener._version(writer)
        db.write(adding("b"))
        assert sqlite_listener._version(writer) == before
        with closing(sqlite3.connect(tmp_path / "runs.db")) as other, other:
            other.execute("CREATE TABLE theirs (x)")
        assert sqlite_listener._version(writer) != before
