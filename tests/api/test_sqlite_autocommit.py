"""Transactions on the connections that sqlite3's `autocommit=` makes."""

import sqlite3
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa

from flowfn import UsageError, current_transaction, entrypoint, task

pytestmark = [
    pytest.mark.only_if(sys.version_info >= (3, 12)),
    pytest.mark.parametrize("autocommit", [True, False]),
]


def test_a_task_gets_a_real_transaction(tmp_path, autocommit):
    path = tmp_path / "shop.db"
    engine = sa.create_engine(f"sqlite:///{path}", connect_args={"autocommit": autocommit})

    @task(transaction=engine, inline=True)
    def write(table):
        current_transaction().execute(sa.text(f"CREATE TABLE {table} (x)"))
        assert table == "kept"

    write("kept")
    with pytest.raises(AssertionError):
        write("undone")
    engine.dispose()
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT name FROM sqlite_master WHERE name IN ('kept', 'undone')"
        assert connection.execute(query).fetchall() == [("kept",)]


def test_only_a_connection_that_is_in_a_transaction_is_joined(tmp_path, autocommit):
    flow = entrypoint(checkpointer=tmp_path / "shop.db")(lambda: 1)
    with closing(sqlite3.connect(tmp_path / "shop.db", autocommit=autocommit)) as connection:
        thread = flow.thread("t", connection=connection)
        if autocommit:
            with pytest.raises(UsageError, match="no transaction to join"):
                thread.enqueue()
        else:
            thread.enqueue()
            connection.commit()
    assert len(flow.threads()) == (not autocommit)
