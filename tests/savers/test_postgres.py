"""Connecting to PostgreSQL: URLs, pools, roles, poolers, forks and notifications."""

import asyncio
import logging
import random
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from flowfn import (
    AsyncPostgresSaver,
    PostgresSaver,
    PostgresStore,
    SqliteSaver,
    StorageError,
    UsageError,
    Worker,
    entrypoint,
    interrupt,
    prune,
    task,
)
from flowfn._model.extras import how_to_install
from tests.hosts.support import output_of
from tests.savers import servers
from tests.savers.servers import PASSWORD, PATIENCE, quoted
from tests.savers.test_contract import Database
from tests.trials.processes import Child, wait_until


def count_and_ask(size):
    total = 0
    for number in range(size):  # Often enough for a statement to be prepared.
        total += task(abs)(-number).result()
    return total, interrupt("?")


def check_works(checkpointer, thread_id="t"):
    thread = entrypoint(checkpointer=checkpointer)(count_and_ask).thread(thread_id)
    assert thread.run(20).status == "paused"
    assert thread.resume("yes").value == thread.outcome().value == (190, "yes")


@contextmanager
def working(flow, **options):
    worker = Worker(flow, **options)
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(worker.run)
        try:
            yield
        finally:
            worker.stop()
        ended.result()


def test_each_way_to_name_a_database(postgres, schema, postgres_url):
    from psycopg_pool import AsyncConnectionPool

    words = f"host={postgres.folder} port=5432 user=tester password={PASSWORD} dbname=postgres"
    unopened = AsyncConnectionPool(postgres.url(), kwargs={"autocommit": True}, open=False)
    with postgres.connect() as connection:
        ways = [postgres_url, postgres_url.replace("postgresql:", "postgres:")]
        ways += [PostgresSaver(each, schema=schema) for each in (words, connection, unopened)]
        for number, way in enumerate(ways):
            check_works(way, number)
    assert postgres.sql(f"SELECT count(*) FROM {quoted(schema)}.flowfn_runs") == [(5,)]


async def test_langgraphs_way_to_open_one(postgres_url):
    async with AsyncPostgresSaver.from_conn_string(postgres_url) as saver:
        await saver.setup()
        assert saver._postgres.has_tables()
        await asyncio.to_thread(check_works, saver)
    with PostgresStore.from_conn_string(postgres_url) as store:
        store.setup()
        await store.aput(("a",), "k", {"v": 1})
        assert store.get(("a",), "k").value == {"v": 1}


@pytest.mark.parametrize("schema", ["", "x" * 64, "a\0", 5])
def test_a_bad_schema_is_refused(schema):
    pytest.importorskip("psycopg")
    with pytest.raises(UsageError, match="schema= takes"):
        PostgresSaver("postgresql:///unused", schema=schema)


@pytest.mark.slow
def test_without_psycopg_the_error_says_what_to_install(tmp_path):
    source = """
        import sys
        sys.modules["psycopg"] = None
        import flowfn
        try:
            flowfn.entrypoint(lambda: 1, checkpointer="postgresql:///unused").thread("t")
        except flowfn.UsageError as error:
            print(error)
    """
    assert how_to_install("postgres") in output_of(tmp_path, source)


def test_the_applications_pool_is_left_as_it_was(postgres, schema):
    from psycopg import ClientCursor
    from psycopg.rows import dict_row
    from psycopg_pool import ConnectionPool

    settings = {"row_factory": dict_row, "cursor_factory": ClientCursor, "prepare_threshold": None}
    query = (
        "SELECT name, setting FROM pg_settings UNION SELECT name, '' FROM pg_prepared_statements"
    )
    with ConnectionPool(postgres.url(), min_size=1, max_size=1, kwargs=settings) as pool:
        with pool.connection() as connection:
            connection.execute("DO $$ BEGIN END $$")  # The triggers' language lists settings too.
            before = connection.execute(f"{query} ORDER BY 1").fetchall()
        with PostgresSaver(pool, schema=schema) as saver:
            flow = entrypoint(checkpointer=saver)(lambda: "done")
            with working(flow):
                check_works(saver)
                flow.thread("queued").enqueue()
                assert flow.thread("queued").wait(PATIENCE).value == "done"
        with pool.connection() as again:
            assert (again, again.autocommit) == (connection, False)
            assert again.execute(f"{query} ORDER BY 1").fetchall() == before
        postgres.sql("SELECT pg_terminate_backend(%s)", [connection.info.backend_pid])
        check_works(saver, "after a lost connection")
    with pytest.raises(StorageError, match="pool is closed"):
        check_works(saver, "closed")


def test_through_pgbouncer_in_transaction_mode(postgres, schema):
    if reason := servers.why_missing("pgbouncer", "pgbouncer"):
        pytest.skip(reason)
    with servers.PgBouncer(postgres) as bouncer, ExitStack() as stack:
        savers = [stack.enter_context(PostgresSaver(bouncer.url(schema))) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check_works, savers, "abcd"))
        served, sent = (entrypoint(checkpointer=each)(lambda: "done") for each in savers[:2])
        with working(served, poll_interval=0.02):
            sent.thread("queued").enqueue()
            assert sent.thread("queued").wait(PATIENCE).value == "done"
        left = "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"
        assert [bouncer.sql(left) for _ in range(6)] == [[]] * 6


def test_a_direct_connection_prepares_its_statements(postgres_url):
    with PostgresSaver(postgres_url) as saver:
        check_works(saver)
        query = "SELECT statement FROM pg_prepared_statements"
        assert "flowfn_journal" in str(Database(saver._saver).write(lambda t: t.rows(query)))


def test_prepared_statements_work_after_a_rollback(postgres_url):
    async def refuse(tables):
        raise UsageError("Refused.")

    with PostgresSaver(postgres_url) as saver:
        check_works(saver)
        with pytest.raises(UsageError, match="Refused"):
            Database(saver._saver).write(refuse)
        check_works(saver, "afterwards")


def test_a_large_value_leaves_a_pools_connection_as_it_came(postgres, schema):
    from psycopg_pool import ConnectionPool

    data = bytes(5_000_000)
    with ConnectionPool(postgres.url(), min_size=1, max_size=1) as pool:
        thread = entrypoint(checkpointer=PostgresSaver(pool, schema=schema))(lambda: data).thread(1)
        thread.run()
        assert thread.outcome().value == data
        with pool.connection() as connection:
            assert connection.pgconn.nonblocking


def test_a_result_larger_than_the_sockets_buffer(postgres_url):
    data = random.Random(0).randbytes(8_000_000)
    flow = entrypoint(checkpointer=postgres_url)(
        lambda: (task(lambda: data)().result() == data, interrupt("?"))
    )
    assert flow.thread("t").run().status == "paused"
    assert flow.thread("t").resume("yes").value == (True, "yes")


def start_with_the_others(parent, url, number):
    saver = PostgresSaver(url)
    parent.send("ready")
    parent.recv()
    check_works(saver, number)
    return "worked"


def test_many_processes_make_the_tables_at_once(postgres_url):
    with ExitStack() as stack:
        children = [
            stack.enter_context(Child(start_with_the_others, postgres_url, n)) for n in range(4)
        ]
        for act in (Child.receive, Child.send):
            list(map(act, children))
        assert [child.receive() for child in children] == ["worked"] * 4


def test_a_role_that_may_not_create_tables_works_once_they_exist(postgres, schema, postgres_url):
    postgres.sql("CREATE ROLE limited LOGIN PASSWORD 'limited'")
    with PostgresSaver(postgres.url(schema, "limited", "limited")) as saver:
        with pytest.raises(StorageError, match="may not create them"):
            check_works(saver)
        PostgresSaver(postgres_url).setup()
        postgres.sql(
            f"GRANT USAGE ON SCHEMA {quoted(schema)} TO limited; GRANT SELECT, INSERT, UPDATE, "
            f"DELETE ON ALL TABLES IN SCHEMA {quoted(schema)} TO limited"
        )
        check_works(saver)


def test_a_newer_format_and_a_narrow_encoding_are_refused(postgres, schema, postgres_url):
    PostgresSaver(postgres_url).setup()
    postgres.sql(f"UPDATE {quoted(schema)}.flowfn_meta SET format = 3")
    with pytest.raises(StorageError, match="storage format 3"):
        PostgresSaver(postgres_url).setup()
    postgres.sql("CREATE DATABASE narrow ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(StorageError, match="ENCODING 'UTF8'"):
        PostgresSaver(postgres.url(database="narrow")).setup()


def all_that_shows(error):
    shown = "".join(traceback.format_exception(error))
    while error is not None:
        shown += f"{error!r} {vars(error)} {getattr(getattr(error, 'pgconn', 0), 'password', '')}"
        error = error.__cause__ or error.__context__
    return shown


@pytest.mark.parametrize(
    "wrong",
    [
        {"user": "nobody"},
        {"database": "missing"},
        *({"password": f"hunter2{odd}hunter2"} for odd in ["", "@", "/", "%zz", "%00", "%ff"]),
    ],
)
def test_no_password_shows_in_an_error(postgres, wrong, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises((StorageError, UsageError)) as raised:
        check_works(postgres.url(**wrong))
    assert "hunter2" not in all_that_shows(raised.value) + caplog.text


def test_no_password_shows_in_a_repr_or_a_refusal(postgres):
    url = postgres.url()
    shown = repr([PostgresSaver(url), PostgresStore(f"{url}?password={PASSWORD}")])
    for make, given in [
        (SqliteSaver, url),
        (PostgresSaver, url.encode()),
        (PostgresSaver, url[1:]),
        (PostgresSaver, "postgresql://unused?password=hunter2@x"),
        (PostgresSaver, "postgresql://unused:5432?user=u&password=x@hunter2"),
        (PostgresSaver, f"dbname={url}"),
    ]:
        with pytest.raises(UsageError) as raised:
            make(given)
        shown += all_that_shows(raised.value)
    assert "tester@" in shown
    assert "hunter2" not in shown


def test_an_unknown_option_and_a_closed_connection_are_named(postgres):
    with pytest.raises(UsageError, match="an option after its"):
        PostgresSaver(f"{postgres.url()}?pgbouncer=true")
    (connection := postgres.connect()).close()
    with pytest.raises(UsageError, match="connection that is closed"):
        PostgresSaver(connection)


def test_timeout_bounds_the_wait_for_the_applications_pool(postgres, schema, monkeypatch):
    from psycopg_pool import ConnectionPool

    from flowfn._savers.postgres import connections

    with ConnectionPool(postgres.url(), min_size=1, max_size=1, timeout=PATIENCE) as pool:
        with pool.connection(), pytest.raises(StorageError, match=r"connection after 0\.10 sec"):
            PostgresSaver(pool, schema=schema, timeout=0).setup()
        # A stall must not use up the time in which an idle connection is lent.
        monkeypatch.setattr(connections, "_SHORTEST_WAIT", 300 * connections._SHORTEST_WAIT)
        PostgresSaver(pool, schema=schema, timeout=0).setup()


def test_timeout_bounds_the_wait_of_a_read_and_of_an_append(postgres, schema, postgres_url):
    def lock():
        other.execute("SET idle_in_transaction_session_timeout = '10s'")
        other.execute(f"BEGIN; LOCK {quoted(schema)}.flowfn_journal")

    with PostgresSaver(postgres_url, timeout=0.05) as saver, postgres.connect() as other:
        thread = entrypoint(lambda: task(lock)().result(), checkpointer=saver).thread("t")
        for act in (thread.run, thread.steps):
            with pytest.raises(StorageError, match=r"lock timeout\. What was committed"):
                act()
        other.execute("ROLLBACK")


def test_a_server_that_was_never_there_is_not_waited_for(postgres):
    with pytest.raises(StorageError, match="could not be read"):
        PostgresSaver(postgres.url().replace(":5432", ":5433"), timeout=3600).setup()


def test_odd_text_and_the_longest_thread_id(postgres_url):
    class Odd:
        def __repr__(self):
            return "\0 %s $1 ?"

    def body():
        task(lambda odd: None)(Odd()).result()
        raise ValueError("\0 100%")

    thread_id = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 256)))
    thread = entrypoint(checkpointer=postgres_url)(body).thread(thread_id)
    thread.enqueue()
    thread.send("topic", 1, id=thread_id)
    with pytest.raises(ValueError, match="\0 100%"):
        thread.resume()
    assert thread.outcome().status == "failed"


def test_leases_go_by_the_databases_clock(postgres_url, monkeypatch):
    with PostgresSaver(postgres_url) as saver:
        before = time.time()
        monkeypatch.setattr(time, "time", lambda: 0.0)
        assert Database(saver._saver).now() > before - 1


def test_a_worker_is_woken_by_another_saver_even_after_a_lost_connection(postgres, postgres_url):
    served, sent = (
        entrypoint(checkpointer=PostgresSaver(postgres_url))(lambda: interrupt("?")) for _ in "ab"
    )
    listeners = "FROM pg_stat_activity WHERE query LIKE 'LISTEN%' AND state = 'idle'"
    with working(served, poll_interval=3600):
        for thread in map(sent.thread, "ab"):
            wait_until(lambda: postgres.sql(f"SELECT 1 {listeners}"), "it listens")
            thread.enqueue()
            assert thread.wait(PATIENCE).status == "paused"
            thread.answer("yes")
            assert thread.wait(PATIENCE).value == "yes"
            postgres.sql(f"SELECT pg_terminate_backend(pid, 10000) {listeners}")


def test_pruning_takes_no_lock_for_each_thread(postgres_url):
    with PostgresSaver(postgres_url) as saver:
        db, counts = Database(saver._saver), []
        for thread in "abc":
            db.new(thread, status="done")
        begin = saver._saver._run_each

        async def counting(tables, batch):
            await begin(tables, batch)
            own = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
            counts.append(len(await tables.rows(own)))

        saver._saver._run_each = counting
        assert (prune(saver, older_than=0).runs, max(counts)) == (3, 1)


def test_connections_do_not_cross_a_fork_and_no_thread_is_left(tmp_path, postgres_url):
    source = f"""
        import os, sys, threading
        from flowfn import PostgresSaver, entrypoint, task

        saver = PostgresSaver({postgres_url!r})
        flow = entrypoint(checkpointer=saver)(lambda n: task(abs)(n).result())

        def backend():
            ask = lambda tables: tables.rows("SELECT pg_backend_pid()")
            return saver._saver.read(ask, may_block=True).result()

        flow.thread("before").run(-1)
        ours = backend()
        if not os.fork():
            print(backend() != ours, flow.thread("child").run(-2).value)
            sys.exit()
        print(os.wait()[1], backend() == ours, flow.thread("after").run(-3).value)
        print(threading.active_count())
    """
    assert output_of(tmp_path, source) == "True 2\n0 True 3\n1\n"
