"""Statements that share a round trip, those that are prepared, and writes that share a commit."""

import time
from types import SimpleNamespace

import pytest

from flowfn import PostgresSaver, SqliteSaver, StorageError, UsageError
from flowfn._savers import saver as saver_module
from flowfn._savers.postgres import pipeline
from tests.savers.servers import PATIENCE
from tests.savers.test_contract import Database, adding
from tests.savers.test_postgres import check_works

PREPARED = "SELECT statement FROM pg_prepared_statements"


@pytest.fixture
def db(postgres_url):
    with PostgresSaver(postgres_url) as saver:
        yield Database(saver._saver)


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


def test_statements_that_a_pools_user_deallocated_are_prepared_again(postgres, schema):
    from psycopg_pool import ConnectionPool

    with ConnectionPool(postgres.url(), min_size=1, max_size=1) as pool:
        saver = PostgresSaver(pool, schema=schema)
        for name in "ab":
            check_works(saver, name)
            with pool.connection() as connection:
                assert "flowfn_journal" in str(connection.execute(PREPARED).fetchall())
                connection.execute("DEALLOCATE ALL")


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
