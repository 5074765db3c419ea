"""Standbys, and names that move to another server."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import quote

import pytest

from flowfn import PostgresSaver, StorageError, entrypoint
from tests.savers.proxy import Proxy
from tests.savers.servers import PASSWORD, PATIENCE
from tests.savers.test_contract import Database
from tests.savers.test_postgres import check_works, working
from tests.trials.processes import wait_until

LISTENERS = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%' AND state = 'idle'"


def echo(checkpointer):
    return entrypoint(checkpointer=checkpointer, name="echo")(lambda value: value)


@pytest.fixture(scope="module")
def replicated(postgres):
    """A schema with one run, and a standby that has stopped following since."""
    with postgres.new_schema() as schema:
        with PostgresSaver(postgres.url(schema)) as saver:
            echo(saver).thread("old").run(1)
        with postgres.standby() as standby:
            standby.sql("SELECT pg_wal_replay_pause()")
            yield schema, standby


def test_a_standby_is_read_and_refuses_writes(replicated):
    schema, standby = replicated
    with PostgresSaver(standby.url(schema), timeout=0) as saver:
        assert echo(saver).thread("old").outcome().value == 1
        with pytest.raises(StorageError, match="read-only"):
            Database(saver._saver).holds(1, "a token that the standby has yet to see")


@pytest.mark.parametrize(("target", "kept"), [("any", 0), ("standby", 1)])
def test_a_standby_is_kept_only_if_it_was_asked_for(replicated, target, kept):
    schema, standby = replicated
    with PostgresSaver(f"{standby.url(schema)}&target_session_attrs={target}") as saver:
        echo(saver).threads()
        assert len(saver._saver._connections._opened) == kept


def test_reads_and_the_listener_leave_a_standby(postgres, replicated):
    schema, standby = replicated
    sent = echo(postgres.url(schema))
    sent.thread("new").run(2)
    with Proxy(standby) as proxy, PostgresSaver(proxy.url, schema=schema) as saver:
        served = echo(saver)
        with working(served, poll_interval=3600):
            assert [run.thread_id for run in served.threads()] == ["old"]
            proxy.lead_to(postgres)
            assert served.thread("new").outcome().value == 2
            wait_until(lambda: postgres.sql(LISTENERS), "it listens to the primary")
            sent.thread("queued").enqueue(3)
            assert sent.thread("queued").wait(PATIENCE).value == 3


def test_a_pools_connection_to_a_standby_is_replaced(postgres, replicated):
    from psycopg_pool import ConnectionPool

    schema, standby = replicated
    with Proxy(standby) as proxy, ConnectionPool(proxy.url, min_size=2) as pool:
        pool.wait()
        proxy.lead_to(postgres)
        check_works(PostgresSaver(pool, schema=schema, timeout=10), "pooled")


def test_the_primary_is_found_among_several_hosts(postgres, replicated):
    schema, standby = replicated
    hosts = ",".join(quote(str(each.folder), safe="") for each in (standby, postgres))
    url = f"postgresql://tester:{PASSWORD}@{hosts}/postgres"
    with PostgresSaver(url, schema=schema, timeout=0) as saver:
        check_works(saver, "several")


def test_a_write_waits_for_the_promotion(postgres, schema):
    with ExitStack() as stack:
        standby = stack.enter_context(postgres.standby())
        saver = stack.enter_context(PostgresSaver(standby.url(schema)))
        run = stack.enter_context(ThreadPoolExecutor(1)).submit(check_works, saver)
        sessions = "SELECT sum(sessions) FROM pg_stat_database"
        with standby.connect() as admin:
            [before] = admin.execute(sessions).fetchone()
            wait_until(lambda: admin.execute(sessions).fetchone()[0] > before + 4, "it retries")
            admin.execute("SELECT pg_promote()")
        run.result()


@pytest.mark.parametrize("own_address", [False, True])
def test_a_given_connections_name_is_looked_up_again(postgres, schema, monkeypatch, own_address):
    """Unless the user chose the address, and the name leads elsewhere."""
    import psycopg

    leads_to, look_up = ["127.0.0.2" if own_address else "127.0.0.1"], socket.getaddrinfo

    def resolve(host, *args, **kwargs):
        assert host == "db.test"
        if not leads_to:
            raise socket.gaierror("the name is gone")
        return look_up(leads_to[0], *args, **kwargs)

    with Proxy(postgres) as proxy:
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        more = {"hostaddr": "127.0.0.1"} if own_address else {}
        with psycopg.connect(proxy.url, host="db.test", **more) as given:
            saver = PostgresSaver(given, schema=schema, timeout=0)
        with saver:
            check_works(saver)
        leads_to.clear()
        with saver:
            if own_address:
                check_works(saver, "later")
            else:
                with pytest.raises(StorageError, match="the name is gone"):
                    check_works(saver, "later")
