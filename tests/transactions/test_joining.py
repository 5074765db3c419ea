"""`flow.thread(id, connection=...)`, on each driver."""

import os
import sqlite3
from contextlib import closing

import psycopg
import pytest

from flowfn import (
    InMemorySaver,
    InvalidAnswer,
    PostgresSaver,
    SqliteSaver,
    ThreadConflict,
    UsageError,
    entrypoint,
    interrupt,
    receive,
)
from flowfn._transactions.links import done
from tests.transactions.shops import AUTOCOMMIT, KINDS, execute, note
from tests.trials.processes import call_in_child


def order(item):
    return item, interrupt("How many?", response_schema=int), receive("address")


def call(shop, thread, method, *args):
    return done(getattr(thread, "a" * shop.is_async + method)(*args))


@pytest.mark.parametrize("kind", KINDS)
async def test_operations_happen_only_with_the_commit(shop, request):
    schema = request.getfixturevalue("schema") if shop.postgres else None
    with shop.saver(schema) as saver:
        flow = entrypoint(checkpointer=saver)(order)
        async with shop.connect() as connection:
            thread = flow.thread("t", connection=connection)
            for end in ("rollback", "commit"):  # The database has no tables yet.
                await call(shop, thread, "enqueue", end)
                await done(getattr(connection, end)())
            assert len(await flow.thread("t").aruns()) == 1
            await flow.thread("t").aresume()
            for number, end in enumerate(("rollback", "commit")):
                await note(f"before {end}", connection)
                with pytest.raises(InvalidAnswer):
                    await call(shop, thread, "answer", "some")
                await call(shop, thread, "send", "address", end)
                assert (await call(shop, thread, "answer", number)).status == "queued"
                assert flow.thread("t").outcome().status == "paused"
                await done(getattr(connection, end)())
        assert (await flow.thread("t").aresume()).value == ("commit", 1, "commit")
        assert shop.notes() == ["before commit"]


@pytest.mark.parametrize("kind", ["sqlite-raw-autocommit", *AUTOCOMMIT])
async def test_autocommit_mode_has_no_transaction_to_join(shop):
    with shop.saver() as saver:
        flow = entrypoint(checkpointer=saver)(order)
        async with shop.connect() as connection:
            thread = flow.thread("t", connection=connection)
            with pytest.raises(UsageError, match="no transaction to join"):
                await call(shop, thread, "enqueue", "tea")
            assert await flow.athreads() == []
            if "raw" in shop.words:
                await execute("BEGIN", connection)
                await call(shop, thread, "enqueue", "tea")
                await execute("COMMIT", connection)
                assert len(await flow.athreads()) == 1


@pytest.mark.parametrize("kind", ["sqlite-raw", "postgres-raw"])
async def test_another_database_is_refused(shop, tmp_path):
    savers = [InMemorySaver(), SqliteSaver(tmp_path / "other.db")]
    if shop.postgres:
        shop.postgres.sql(f"CREATE DATABASE {shop.schema}")
        savers.append(PostgresSaver(shop.postgres.url(database=shop.schema)))
    async with shop.connect() as connection:
        await note("kept", connection)
        for saver in savers:
            with saver, pytest.raises(UsageError, match="is not the database"):
                entrypoint(checkpointer=saver)(order).thread("t", connection=connection).enqueue(1)
        connection.commit()
    assert shop.notes() == ["kept"]


@pytest.mark.parametrize("kind", ["postgres-raw"])
async def test_an_old_snapshot_cannot_give_a_thread_two_current_runs(shop):
    with shop.saver() as saver:
        flow = entrypoint(checkpointer=saver)(order)
        async with shop.connect() as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            await note("a", connection)
            flow.thread("t").enqueue("first")
            with pytest.raises(ThreadConflict, match="cannot see"):
                flow.thread("t", connection=connection).enqueue("second")
            connection.rollback()
            for item in ("second", "third"):
                flow.thread("t", connection=connection).enqueue(item)
            connection.commit()
        assert (len(flow.threads()), len(flow.thread("t").runs())) == (1, 3)


@pytest.mark.parametrize("kind", ["sqlite-raw-async"])
async def test_misuse(shop):
    flow = entrypoint(checkpointer=shop.saver())(order)
    with pytest.raises(UsageError, match="not this str"):
        flow.thread("t", connection="shop.db")
    async with shop.connect() as connection:
        thread = flow.thread("t", connection=connection)
        with pytest.raises(UsageError, match="Await aenqueue"):
            thread.enqueue("tea")
        for method in (thread.run, thread.resume, thread.cancel, thread.outcome, thread.wait):
            with pytest.raises(UsageError, match="can only enqueue"):
                method()
    with closing(sqlite3.connect(shop.path)) as connection:
        outside = flow.thread("t", connection=connection)
        for body in (lambda: flow.thread("t", connection=connection), lambda: outside.enqueue(1)):
            with pytest.raises(UsageError, match="flow's own body"):
                entrypoint()(body)()
    assert flow.threads() == []


def _enqueue_in_django(parent, path):
    from django.conf import settings
    from django.db import connection, transaction

    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path}}
    )
    flow = entrypoint(checkpointer=path)(order)
    thread = flow.thread("t", connection=connection)
    with pytest.raises(UsageError, match="no transaction to join"):
        thread.enqueue("tea")
    for rolls_back in (True, False):
        with transaction.atomic():
            thread.enqueue("tea")
            transaction.set_rollback(rolls_back)
    return len(flow.thread("t").runs())


@pytest.mark.slow
def test_djangos_connection(tmp_path):
    assert call_in_child(_enqueue_in_django, tmp_path / "shop.db") == 1


@pytest.mark.parametrize("kind", ["sqlite-raw", "postgres-session-async-asyncpg"])
async def test_what_is_stored_there_is_encrypted(shop):
    with shop.saver(encrypt=os.urandom(32)) as saver:
        flow = entrypoint(checkpointer=saver, name="echo")(lambda text: text)
        async with shop.connect() as connection:
            await call(shop, flow.thread("t", connection=connection), "enqueue", "marker")
            await done(connection.commit())
        assert "marker" not in repr(
            [shop.sql(f"SELECT * FROM flowfn_{t}") for t in ("runs", "journal")]
        )
        assert (await flow.thread("t").aresume()).value == "marker"
