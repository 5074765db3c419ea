"""The table flowfn_transactions, in the application's database: a row for each committed step.

A transaction first inserts its step's row, with no result. Whoever else runs that step waits there
for it to end, and then either finds the row or inserts its own.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from flowfn._concurrency.signal import Signal
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import running_host
from flowfn._lowlevel import Host
from flowfn._lowlevel.effects import Sealed
from flowfn._model import clock
from flowfn._model.errors import StorageError
from flowfn._transactions.databases import Database, Open
from flowfn._transactions.links import Link, code_of

PATIENCE = 60.0
"""The seconds for which a database that is locked or out of reach is tried again."""
_REST = 0.01

_CREATE = (
    "CREATE TABLE IF NOT EXISTS flowfn_transactions (step TEXT PRIMARY KEY, thread TEXT, "
    "run TEXT NOT NULL, at DOUBLE PRECISION NOT NULL, value {blob}, changes {blob})"
)
_CLAIM = (
    "INSERT INTO flowfn_transactions (step, thread, run, at) VALUES (?, ?, ?, ?) "
    "ON CONFLICT DO NOTHING"
)
NO_TABLE = "42P01", "no such table"
_NOT_ALLOWED = "42501"
# Above READ COMMITTED, a row that another has just committed is a serialization failure.
_PASSING = "40001", "database is locked"


class Row(NamedTuple):
    """Whose row it is."""

    step: str
    thread: str | None
    run: str


class Committed(NamedTuple):
    sealed: Sealed | None
    """None if the body committed by itself, before it had a result."""


def host_for(database: Database) -> Host:
    return running_host() if database.is_async else BLOCKING


@asynccontextmanager
async def claimed(
    database: Database, row: Row, *, longest_wait_ms: int | None = None
) -> AsyncIterator[Open | Committed]:
    """A transaction that holds the step's row, or else the row that is there already."""
    give_up, must_create = time.monotonic() + PATIENCE, False
    while True:
        async with AsyncExitStack() as stack:
            try:
                opened = await database.begin(stack)
                if must_create:
                    await _create(opened)
                    must_create = False
                    continue
                if longest_wait_ms is not None and not opened.link.is_sqlite:
                    await opened.link.run(f"SET LOCAL lock_timeout = {longest_wait_ms}")
                found = await _claim(opened.link, row)
            except Exception as fault:
                code = code_of(fault)
                if not code.startswith(NO_TABLE + _PASSING) or time.monotonic() > give_up:
                    raise
                must_create |= code.startswith(NO_TABLE)
            else:
                yield found or opened
                return
        await host_for(database).wait(Signal(), _REST)


async def _create(opened: Open) -> None:
    link = opened.link
    statement = _CREATE.format(blob="BLOB" if link.is_sqlite else "BYTEA")
    if not link.is_sqlite:  # IF NOT EXISTS does not see a table that is yet to be committed.
        await link.run("SELECT 1 FROM pg_advisory_xact_lock(hashtext('flowfn_transactions'))")
    try:
        await link.run(statement)
    except Exception as fault:
        if code_of(fault) != _NOT_ALLOWED:
            raise
        raise StorageError(
            "The database of transaction= has no table flowfn_transactions, and this role may not "
            f"create it. Run this once as a role that may: {statement}; GRANT SELECT, INSERT, "
            "UPDATE, DELETE ON flowfn_transactions TO <this role>;"
        ) from fault
    await opened.commit()


async def _claim(link: Link, row: Row) -> Committed | None:
    # It lasts as long as the transaction, so it shows whether the body has ended that.
    await link.run("SAVEPOINT flowfn_step")
    while not await link.change(_CLAIM, [*row, clock.current.now()]):
        sql = "SELECT value, changes FROM flowfn_transactions WHERE step = ?"
        for value, changes in await link.rows(sql, [row.step]):
            return Committed(None if value is None else Sealed(value, changes))
    return None


async def complete(link: Link, row: Row, sealed: Sealed) -> None:
    await link.run("RELEASE SAVEPOINT flowfn_step")
    sql = "UPDATE flowfn_transactions SET value = ?, changes = ? WHERE step = ?"
    await link.run(sql, [*sealed, row.step])
