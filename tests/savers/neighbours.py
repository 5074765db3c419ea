"""What other processes do to a SQLite file. It is apart from the tests, so they start fast."""

import sqlite3
from contextlib import closing

from flowfn import SqliteSaver, StorageError, entrypoint


def absolute(checkpointer):
    return entrypoint(abs, checkpointer=checkpointer)


def stored(parent, path):
    with SqliteSaver(path) as saver:
        return {outcome.thread_id for outcome in absolute(saver).threads()}


def sql(parent, path, statement):
    with closing(sqlite3.connect(path, isolation_level=None, timeout=0)) as connection:
        try:
            return connection.execute(statement).fetchall()
        except sqlite3.OperationalError as error:
            return str(error)


def try_to_run(parent, path):
    try:
        with SqliteSaver(path, timeout=0) as saver:
            return absolute(saver).thread("other").run(-1).status
    except StorageError as error:
        return str(error)


def keep_open(parent, path):
    with SqliteSaver(path) as saver:
        absolute(saver).threads()
        parent.send("open")
        parent.recv()
