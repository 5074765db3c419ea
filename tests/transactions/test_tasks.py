"""`@task(transaction=...)`, on each driver."""

import asyncio
import os
import signal
import sqlite3
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field

import psycopg
import pytest
import sqlalchemy as sa
from psycopg_pool import ConnectionPool
from sqlalchemy import orm

import flowfn
from flowfn import (
    CachePolicy,
    InMemorySaver,
    ReplayMismatch,
    RetryPolicy,
    SerializationError,
    SqliteSaver,
    StorageError,
    TaskTimeout,
    UsageError,
    aprune_transactions,
    current_step,
    current_transaction,
    entrypoint,
    interrupt,
    prune_transactions,
    task,
)
from flowfn._transactions import ledger
from flowfn._transactions.links import done
from tests.savers.proxy import Proxy
from tests.savers.servers import PASSWORD
from tests.transactions.shops import AUTOCOMMIT, KINDS, execute, note
from tests.trials.processes import PATIENCE, Child, wait_until, write_lock

AT_ONCE = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=Exception)


def on(*kinds):
    return pytest.mark.parametrize("kind", kinds)


@pytest.fixture
def runs(tmp_path):
    with SqliteSaver(tmp_path / "runs.db", fsync=False) as saver:
        yield saver


def lose_results(saver):
    """Leave the journal as a crash does that comes just after the last step's own commit."""
    with closing(sqlite3.connect(saver.path)) as connection, connection:
        last = "SELECT max(place) FROM flowfn_journal WHERE kind = 2"
        connection.execute(f"DELETE FROM flowfn_journal WHERE place >= ({last})")


def flow_of(step, saver, *, asks=False):
    @entrypoint(checkpointer=saver)
    async def flow(*args):
        value = await step(*args)
        if asks:
            interrupt("Go on?")
        return value

    return flow


@on(*KINDS, *AUTOCOMMIT)
async def test_failed_tries_roll_back_and_a_committed_one_is_not_run_again(shop, runs):
    tries = []

    @shop.task(retry_policy=AT_ONCE)
    async def write(text):
        tries.append(current_step().attempt)
        await note(text)
        if len(tries) == 1:
            raise ConnectionError
        return {"try": len(tries)}

    thread = flow_of(write, runs, asks=True).thread("t")
    await thread.arun("a")
    lose_results(runs)
    assert (await thread.asteps())[0].status == "started"
    assert (await thread.aresume("yes")).value == {"try": 2}
    assert (tries, shop.notes()) == ([1, 2], ["a"])


@on(*KINDS, *AUTOCOMMIT[:4])
async def test_a_body_that_misbehaves_is_told_and_writes_nothing(shop, runs):
    plain = task(lambda: 1)

    async def end(verb):
        await done(getattr(current_transaction(), verb)())

    async def commit_quietly():
        with suppress(Exception):
            await end("commit")
        raise KeyError

    async def swallow():
        with suppress(Exception):
            await execute("SELECT * FROM missing")

    async def call(function, *args):
        return function(*args)

    cases = [
        (lambda: end("commit"), UsageError, "its own transaction"),
        (lambda: end("rollback"), UsageError, "its own transaction"),
        (commit_quietly, (UsageError, KeyError), None),
        (lambda: call(plain), UsageError, "neither pause nor call steps"),
        (lambda: call(interrupt, "?"), UsageError, r"interrupt\(\) was called in"),
        (lambda: call(threading.Lock), SerializationError, "was rolled back"),
        *[(swallow, UsageError, "savepoint")] * bool(shop.postgres),
    ]

    @shop.task()
    async def write(number):
        await note("a")
        return await cases[number][0]() if number < len(cases) else None

    flow = flow_of(write, runs)
    for number, (_, error, text) in enumerate(cases):
        with pytest.raises(error, match=text):
            await flow(number)
        assert shop.notes() == []
    await flow(len(cases))
    assert shop.notes() == ["a"]


@on("postgres-raw", "sqlite-engine")
async def test_a_commit_in_sql_is_never_repeated(shop, runs):
    @shop.task(retry_policy=AT_ONCE)
    async def write():
        await note("a")
        await execute("COMMIT")

    with pytest.raises(UsageError, match="COMMIT of its own"):
        await flow_of(write, runs)()
    assert shop.notes() == ["a"]


@on("sqlite-raw", "sqlite-raw-async", "sqlite-session-async", "postgres-engine-async-asyncpg")
async def test_a_map_in_the_checkpointers_database_while_inline_steps_block_the_loop(shop):
    @shop.task()
    async def write(number):
        await note(number)
        return number

    with shop.saver(timeout=5) as saver:

        @entrypoint(checkpointer=saver)
        async def flow():
            writing = asyncio.ensure_future(write.amap(range(24)))
            while not writing.done():
                flowfn.now()
                await asyncio.sleep(0.001)
            return await writing

        assert await flow() == list(range(24))
    assert shop.notes() == sorted(map(str, range(24)))


@on("sqlite-raw", "sqlite-raw-async", "postgres-session-psycopg2")
async def test_a_task_enqueues_in_its_own_transaction(shop):
    with shop.saver(timeout=5) as saver:
        other = entrypoint(checkpointer=saver, name="other")(lambda: 1)

        @shop.task(retry_policy=AT_ONCE)
        async def write():
            thread = other.thread("next", connection=current_transaction())
            await done(thread.aenqueue() if shop.is_async else thread.enqueue())
            if not shop.postgres:
                with pytest.raises(UsageError, match="would wait for good"):
                    other.thread("apart").enqueue()
            assert current_step().attempt == 2

        await flow_of(write, saver)()
        assert len(await other.thread("next").aruns()) == 1


@dataclass
class Basket:
    rows: list = field(default_factory=list)


@on("sqlite-raw")
async def test_changes_come_back_with_the_result(shop):
    @task(transaction=shop.db, changes="basket", retry_policy=AT_ONCE)
    def write(basket):
        current_transaction().execute("INSERT INTO notes VALUES ('a')")
        basket.rows.append(["marker", current_step().attempt])
        assert current_step().attempt == 2
        return basket.rows[-1]

    with SqliteSaver(shop.path.with_name("runs.db"), encrypt=os.urandom(32), fsync=False) as saver:

        @entrypoint(checkpointer=saver)
        def flow():
            row = write(basket := Basket()).result()
            interrupt("Go on?")
            return basket.rows, row is basket.rows[-1]

        flow.thread("t").run()
        lose_results(saver)
        assert flow.thread("t").resume("yes").value == ([["marker", 1], ["marker", 2]], True)
    assert shop.notes() == ["a"]
    assert b"marker" not in shop.path.read_bytes()


@on("sqlite-raw")
async def test_other_arguments_after_a_crash_are_a_mismatch(shop, runs):
    texts, write = iter("ab"), shop.task(name="write")(note)

    @entrypoint(checkpointer=runs)
    def flow():
        write(next(texts)).result()
        interrupt("Go on?")

    flow.thread("t").run()
    lose_results(runs)
    with pytest.raises(ReplayMismatch):
        flow.thread("t").resume("yes")
    assert shop.notes() == ["a"]


@on("sqlite-raw")
async def test_redo_writes_again_and_a_fork_does_not(shop, runs):
    thread = flow_of(shop.task()(note), runs).thread("t")
    await thread.arun("a")
    await (await thread.afork("copy")).aresume()
    assert shop.notes() == ["a"]
    await thread.aredo("note")
    await thread.aresume()
    assert shop.notes() == ["a", "a"]


@on("sqlite-raw", "postgres-raw")
async def test_a_sync_body_that_has_timed_out_cannot_commit(shop, runs):
    timed_out = threading.Event()

    def retry_on(error):
        timed_out.set()
        return isinstance(error, TaskTimeout)

    policy = RetryPolicy(max_attempts=100, initial_interval=0, retry_on=retry_on)

    @shop.task(timeout=0.2, retry_policy=policy)
    async def write():
        await note(current_step().attempt)
        timed_out.wait(PATIENCE)
        return str(current_step().attempt)

    value = await flow_of(write, runs)()
    assert value != "1"
    assert shop.notes() == [value]


@on("sqlite-raw-async", "sqlite-session-async", "postgres-raw-async")
async def test_an_async_body_that_is_cancelled_rolls_back(shop):
    has_written = threading.Event()

    @shop.task()
    async def write(text):
        await note(text)
        has_written.set()
        if text == "stuck":
            await asyncio.Event().wait()

    with shop.saver() as saver:

        @entrypoint(checkpointer=saver)
        async def flow():
            stuck = write("stuck")
            await asyncio.to_thread(has_written.wait, PATIENCE)
            stuck.cancel()
            await write("next")

        await flow()
    assert shop.notes() == ["next"]


@on("sqlite-engine")
async def test_a_timeout_during_the_commit_is_no_failure(shop, runs):
    steps = []

    def wait_for_timeout(_):
        if steps:
            steps[-1].time_out()  # As its timer would.
            wait_until(lambda: steps[-1].is_abandoned, "it has timed out")

    sa.event.listen(shop.db, "commit", wait_for_timeout)

    @shop.task(timeout=3600)
    async def write():
        await note("a")
        steps.append(flowfn._lowlevel.running_step())
        return 7

    assert await flow_of(write, runs)() == 7
    assert shop.notes() == ["a"]


@on("postgres-raw")
@pytest.mark.parametrize("loses", ["reply", "request"])
async def test_a_commit_that_is_cut_off(shop, runs, loses):
    tries = []
    with Proxy(shop.postgres, loses) as proxy:
        url = f"{proxy.url}&options=-csearch_path%3D{shop.schema}"
        with ConnectionPool(url, min_size=1, open=True) as shop.db:

            @shop.task(retry_policy=AT_ONCE)
            async def write():
                await note("a")
                tries.append(current_step().attempt)
                if len(tries) == 1:
                    proxy.break_at(1)
                return len(tries)

            thread, expected = flow_of(write, runs).thread("t"), 1 if loses == "reply" else 2
            assert (await thread.arun()).value == (await thread.asteps())[0].attempts == expected
    assert shop.notes() == ["a"]


@on("sqlite-raw")
async def test_a_doubt_that_cannot_be_settled_is_no_failure_of_the_task(shop, runs, monkeypatch):
    write = shop.task()(note)

    @entrypoint(checkpointer=runs)
    def flow():
        with flowfn.rollback() as undo:  # It too marks the steps that are in flight.
            undo(write, "undone")
            try:
                write("a").result()
            except Exception:
                return "it failed"
            return interrupt("Go on?")

    flow.thread("t").run()
    lose_results(runs)
    monkeypatch.setattr(ledger, "PATIENCE", 0)
    away = shop.path.rename(shop.path.with_name("away"))
    shop.path.mkdir()
    with pytest.raises(StorageError, match="may have committed"):
        flow.thread("t").resume("yes")
    shop.path.rmdir()
    away.rename(shop.path)
    assert (flow.thread("t").resume().value, shop.notes()) == ("yes", ["a"])


def _execute_in_child(parent, where, checkpointer, durability, stop):
    """Its process stalls in the step's transaction or just before, or dies just after."""

    def stall(at):
        if stop == at:
            parent.send("stalling")
            os.kill(os.getpid(), signal.SIGSTOP)

    def connect():
        stall("before")
        return psycopg.connect(where) if "://" in where else sqlite3.connect(where)

    dialect = "postgresql+psycopg://" if "://" in where else "sqlite:///shop.db"
    engine = sa.create_engine(dialect, creator=connect)
    if stop == "before":
        sa.event.listen(engine, "checkin", lambda *_: parent.send("has ended its transaction"))

    @task(transaction=engine, name="write")
    def write(text):
        if stop == "fails":
            raise KeyError
        current_transaction().execute(sa.text(f"INSERT INTO notes VALUES ('{text}')"))
        stall("inside")
        return text

    @entrypoint(checkpointer=SqliteSaver(checkpointer, lease=0.5), name="flow")
    def flow():
        try:
            text = write(str(flowfn.uuid())).result()
        except KeyError:
            return None
        if stop == "after":
            os.kill(os.getpid(), signal.SIGKILL)
        return text

    while True:
        try:
            return flow.thread("t", durability=durability).run().value
        except flowfn.LeaseLost:
            return "lost"
        except flowfn.ThreadBusy:
            threading.Event().wait(0.02)


def _in_child(shop, runs, stop=None, durability="sync"):
    return Child(_execute_in_child, shop.url or str(shop.path), runs.path, durability, stop)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "durability"), [("sqlite-raw", "exit"), ("postgres-raw", "async")]
)
async def test_a_kill_before_the_journal_has_the_result(shop, runs, durability):
    with _in_child(shop, runs, "after", durability) as first, pytest.raises(EOFError):
        first.receive()
    with _in_child(shop, runs, None, durability) as second:
        assert [second.receive()] == shop.notes()


@pytest.mark.slow
@on("postgres-raw")
async def test_a_successor_waits_for_a_stalled_transaction(shop, runs):
    with _in_child(shop, runs, "inside") as stale:
        stale.receive()
        with _in_child(shop, runs) as successor:
            waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
            wait_until(lambda: shop.sql(waiting), "the successor waits")
            stale.thaw()
            assert stale.receive() == "lost"
            assert [successor.receive()] == shop.notes()


@pytest.mark.slow
@on("sqlite-raw")
async def test_a_stale_executor_does_not_write_after_the_step_has_failed(shop, runs):
    with _in_child(shop, runs, "before") as stale:
        stale.receive()
        with _in_child(shop, runs, "fails") as successor:
            assert successor.receive() is None
        with write_lock(runs.path):  # So that no renewal tells it first.
            stale.thaw()
            assert stale.receive() == "has ended its transaction"
        assert stale.receive() == "lost"
    assert shop.notes() == []


@on("postgres-raw")
async def test_a_role_that_may_not_create_the_table_is_given_the_statements(shop, runs):
    role = shop.schema
    shop.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    shop.sql(f"GRANT USAGE ON SCHEMA {shop.schema} TO {role}; GRANT ALL ON notes TO {role}")
    with ConnectionPool(shop.url.replace("tester", role), min_size=1, open=True) as shop.db:
        thread = flow_of(shop.task()(note), runs).thread("t")
        with pytest.raises(StorageError, match="may not create") as raised:
            await thread.arun("a")
        shop.sql(str(raised.value).partition("that may: ")[2].replace("<this role>", role))
        await thread.aresume()
    assert shop.notes() == ["a"]


@on("sqlite-session")
async def test_rows_of_a_session_have_their_keys_and_stay_readable(shop):
    shop.sql("CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT)")

    @task(transaction=shop.db)
    def add():
        current_transaction().add(item := Item(name="tea"))
        return item

    thread = flow_of(add, InMemorySaver()).thread("t")
    for item in (add().result(), (await thread.arun()).value):
        assert (item.name, bool(item.id)) == ("tea", True)
    assert shop.sql("SELECT count(*) FROM items") == [(2,)]


class Item(orm.declarative_base()):
    __tablename__ = "items"
    id = sa.Column(sa.Integer, primary_key=True)
    name = sa.Column(sa.Text)


@on("sqlite-raw", "postgres-raw-async")
async def test_pruning_keeps_the_rows_of_unfinished_runs(shop, runs):
    assert await aprune_transactions(shop.db, runs, older_than=0) == 0
    flow = flow_of(shop.task()(note), runs, asks=True)
    for name in ("done", "deleted", "waiting"):
        await flow.thread(name).arun(name)
    await flow.thread("done").aresume("yes")
    await flow.thread("deleted").adelete()
    assert await aprune_transactions(shop.db, runs, older_than=3600) == 0
    prune = aprune_transactions if shop.is_async else prune_transactions
    assert await done(prune(shop.db, runs, older_than=0)) == 2
    assert shop.sql("SELECT thread FROM flowfn_transactions") == [("waiting",)]


def test_bad_options_are_refused():
    async def body(): ...

    for options, text in [
        ({"transaction": "postgresql://host/db"}, "For a URL"),
        ({"transaction": ":memory:"}, "path of a SQLite file"),
        ({"transaction": orm.Session()}, "makes connections"),
        ({"transaction": sa.create_engine("sqlite://")}, "is async, but the Engine"),
        ({"transaction": "a.db", "at_most_once": True}, "at_most_once="),
        ({"transaction": "a.db", "cache_policy": CachePolicy()}, "cache_policy="),
    ]:
        with pytest.raises(UsageError, match=text):
            task(**options)(body)
    with pytest.raises(UsageError, match="bound to one engine"):
        task(transaction=orm.sessionmaker(), inline=True)(lambda: None)()
    for call in (current_transaction, task(inline=True)(lambda: current_transaction())):
        with pytest.raises(UsageError, match="outside the body"):
            call()
