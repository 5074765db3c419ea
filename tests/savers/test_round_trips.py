"""Statements that share a round trip, those that are prepared, and writes that share a commit."""

import time
from types import SimpleNamespace

import psycopg
import pytest
from psycopg_pool import ConnectionPool

from flowfn import PostgresSaver, SqliteSaver, StorageError, UsageError
from flowfn._concurrency.signal import run_now
from flowfn._savers import copying
from flowfn._savers import saver as saver_module
from flowfn._savers.postgres import pipeline
from flowfn._savers.postgres.statements import Statements
from tests.savers.servers import PATIENCE, quoted
from tests.savers.test_contract import Database, adding
from tests.savers.test_postgres import check_works

PREPARED = "SELECT statement FROM pg_prepared_statements"
NAMES = "SELECT name FROM pg_prepared_statements"


@pytest.fixture
def db(postgres_url):
    with PostgresSaver(postgres_url) as saver:
        yield Database(saver._saver)


@pytest.fixture
def pool(postgres):
    with ConnectionPool(postgres.url(), min_size=1, max_size=1, timeout=PATIENCE) as pool:
        pool.wait(PATIENCE)
        with pool.connection() as connection:
            connection.prepare_threshold = 0
        yield pool


def roll_back_in(pool):
    """psycopg then deallocates every prepared statement, flowfn's too."""
    with pool.connection() as connection:
        assert "flowfn_runs" in str(connection.execute(PREPARED).fetchall())
        connection.rollback()
        assert "flowfn_runs" not in str(connection.execute(PREPARED).fetchall())


async def rename(tables, summary="new"):
    run = await tables.lock("t")
    run.summary = summary
    await tables.update_run(run)


def test_a_lock_and_an_update_take_no_round_trip_of_their_own(db, monkeypatch):
    trips, exchange = [], pipeline._exchange

    async def rename_and_read(tables):
        trips.clear()
        await rename(tables)
        return (await tables.current_run("t")).summary, len(trips)

    db.new()
    monkeypatch.setattr(pipeline, "_exchange", lambda *args: trips.append(1) or exchange(*args))
    for _ in range(2):  # Preparing takes round trips too.
        db.write(rename_and_read)
    assert db.write(rename_and_read) == ("new", 2)


def test_any_number_of_held_statements_run_in_order(db):
    async def count_up(tables):
        sql = "UPDATE flowfn_runs SET depth = depth + 1, revision = revision + 1 WHERE depth = ?"
        for number in range(300):  # Each query comes twice, and so is prepared.
            await tables.send(f"{sql} AND {number // 2} >= 0", [first + number])

    first = db.new().depth
    db.write(count_up)
    assert db.current_run("t").depth == first + 300
    assert len(db.write(lambda tables: tables.rows(PREPARED))) == pipeline._MOST_PREPARED


@pytest.mark.parametrize("reads_on", [False, True])
def test_a_held_statement_that_fails_undoes_its_transaction(db, reads_on):
    async def fail(tables):
        await rename(tables)
        await tables.send("UPDATE flowfn_runs SET depth = depth / ?", [0])
        if reads_on:
            await tables.now()

    db.new()
    with pytest.raises(StorageError, match="division by zero"):
        db.write(fail)
    db.write(adding("u"))
    assert [run.summary for run in db.current_runs()] == [None, None]


def test_what_a_refused_transaction_held_back_is_never_run(db):
    queued = []

    async def refuse(tables):
        await rename(tables)
        raise UsageError("Refused.")

    async def queue_behind(tables):
        for each in (adding("u"), refuse, adding("v")):
            queued.append(db.saver.write(each, may_block=False))

    db.new()
    with pytest.raises(UsageError, match="Refused"):
        db.write(refuse)
    db.write(queue_behind)
    assert all(write.block(PATIENCE) for write in queued)
    assert [type(write.error) for write in queued] == [type(None), UsageError, type(None)]
    assert [run.summary for run in db.current_runs()] == [None] * 3


def test_a_libpq_without_pipelines_sends_each_statement_alone(postgres_url, monkeypatch):
    modes, exchange = set(), pipeline._exchange

    def note_mode(pgconn, replies):
        modes.add(pgconn.pipeline_status)
        return exchange(pgconn, replies)

    monkeypatch.setattr(psycopg.capabilities, "has_pipeline", lambda: False)
    monkeypatch.setattr(pipeline, "_exchange", note_mode)
    with PostgresSaver(postgres_url) as saver:
        check_works(saver)
    assert modes == {psycopg.pq.PipelineStatus.OFF}


def test_a_reply_is_not_kept_once_its_rows_are_read(postgres):
    with postgres.connect() as connection:
        statements = Statements(connection, "public", may_prepare=False)
        assert run_now(statements.rows("SELECT ?", [b"large"])) == [(b"large",)]
        assert statements._adapter.pgresult is None


def test_statements_that_a_pools_user_deallocated_are_prepared_again_at_once(pool, schema):
    saver = PostgresSaver(pool, schema=schema, timeout=0)
    for name in "ab":
        check_works(saver, name)
        roll_back_in(pool)


def test_a_copy_outlives_the_loss_of_its_sources_statements(pool, schema, tmp_path):
    source = PostgresSaver(pool, schema=schema)
    check_works(source)
    for name in "ab":
        with SqliteSaver(tmp_path / name) as target:
            assert copying.copy(source._saver, target._saver).runs == 1
        if name == "a":
            roll_back_in(pool)


def test_statements_are_prepared_again_after_a_column_has_changed(postgres, pool, schema):
    db = Database(PostgresSaver(pool, schema=schema)._saver)
    db.new()
    db.write(rename)
    before = {name for (name,) in db.write(lambda tables: tables.rows(NAMES))}
    postgres.sql(f"ALTER TABLE {quoted(schema)}.flowfn_runs ALTER summary TYPE varchar(999)")
    db.write(lambda tables: rename(tables, "newer"))
    assert db.current_run("t").summary == "newer"
    assert before
    assert not before & {name for (name,) in db.write(lambda tables: tables.rows(NAMES))}


def test_a_statement_whose_parameter_has_changed_its_type_fails_only_once(postgres, pool, schema):
    db, table = Database(PostgresSaver(pool, schema=schema)._saver), f"{quoted(schema)}.flowfn_own"

    async def look(tables):
        return await tables.rows("SELECT 1 FROM flowfn_own WHERE x = ?", ["1"])

    db.new()
    postgres.sql(f"CREATE TABLE {table} AS SELECT 1 AS x")
    assert db.write(look) == [(1,)]
    postgres.sql(f"ALTER TABLE {table} ALTER x TYPE text")
    with pytest.raises(StorageError, match="operator does not exist"):
        db.write(look)
    assert db.write(look) == [(1,)]


def test_a_ctrl_c_as_a_loan_ends_costs_the_pool_no_connection(pool, schema, monkeypatch):
    saver, set_autocommit = PostgresSaver(pool, schema=schema), psycopg.Connection.set_autocommit

    def interrupted(connection, value):
        if not value:
            monkeypatch.undo()
            raise KeyboardInterrupt
        set_autocommit(connection, value)

    monkeypatch.setattr(psycopg.Connection, "set_autocommit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        saver.setup()
    assert pool.get_stats().get("returns_bad") == 1
    with pool.connection() as connection:
        assert not connection.autocommit


def test_only_after_a_shared_commit_does_a_writer_wait_for_others(tmp_path, monkeypatch):
    ready, order, yields = [], [], []

    def give_way(seconds):
        yields.append(seconds)
        if ready:
            db.saver.write(ready.pop(), may_block=False)

    def commit(batch):
        order.append(len(batch))
        commit_batch(batch)

    with SqliteSaver(tmp_path / "runs.db") as saver:
        db = Database(saver._saver)
        db.new()
        commit_batch, db.saver._commit = db.saver._commit, commit
        monkeypatch.setattr(
            saver_module, "time", SimpleNamespace(sleep=give_way, monotonic=time.monotonic)
        )
        db.write(adding("alone"))
        assert yields == []
        db.saver._crowded_for = 1
        ready += adding("a"), adding("b")
        db.write(adding("c"))
        ready.append(adding("d"))
        for name in "efghi":
            yields.clear()
            db.write(adding(name))
    assert (order, yields) == ([1, 3, 2, 1, 1, 1, 1], [])
