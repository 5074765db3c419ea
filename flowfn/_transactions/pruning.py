"""Delete the rows of flowfn_transactions that no run can need any more."""

from __future__ import annotations

from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._savers.tables import Tables, placeholders
from flowfn._transactions.databases import Database, to_database
from flowfn._transactions.ledger import NO_TABLE, Row
from flowfn._transactions.links import Reply, code_of

_PAGE = (
    "SELECT step, thread, run FROM flowfn_transactions WHERE step > ? AND at <= ? "
    "ORDER BY step LIMIT 500"
)


def prune_transactions(db: Any, checkpointer: CheckpointerLike, *, older_than: Duration) -> int:
    """Delete the old rows that tasks with `transaction=db` have left, and return how many.

    The rows of runs that are unfinished in the checkpointer stay, however old.
    """
    return blocking(_prune, db, checkpointer, older_than)


async def aprune_transactions(
    db: Any, checkpointer: CheckpointerLike, *, older_than: Duration
) -> int:
    """`prune_transactions`, for async callers."""
    return await awaiting(_prune, db, checkpointer, older_than)


async def _prune(host: Host, db: Any, checkpointer: CheckpointerLike, older_than: Duration) -> int:
    database = to_database(db, is_async=host.loop is not None)
    if database.is_async and host.loop is None:
        raise UsageError(f"This {type(db).__name__} is async. Await aprune_transactions().")
    saver = to_checkpointer(checkpointer)._saver
    before, after, count = clock.current.now() - to_seconds(older_than, "older_than="), "", 0
    while page := [Row(*row) for row in (await _commit(database, _PAGE, [after, before]))[0]]:
        after = page[-1].step
        if spent := await host.read(saver, partial(_spent, page)):
            sql = f"DELETE FROM flowfn_transactions WHERE step IN ({placeholders(len(spent))})"
            count += (await _commit(database, sql, spent))[1]
    return count


async def _spent(rows: list[Row], tables: Tables) -> list[str]:
    needed = set()
    for thread, uid in {(row.thread, row.run) for row in rows}:
        run = None if thread is None else await tables.run_by_uid(thread, uid)
        if run is not None and not run.finished:
            needed.add(uid)
    return [row.step for row in rows if row.run not in needed]


async def _commit(database: Database, sql: str, parameters: list[Any]) -> Reply:
    async with AsyncExitStack() as stack:
        opened = await database.begin(stack)
        try:
            reply = await opened.link.run(sql, parameters)
        except Exception as fault:
            if not code_of(fault).startswith(NO_TABLE):
                raise
            return [], 0
        await opened.commit()
        return reply
