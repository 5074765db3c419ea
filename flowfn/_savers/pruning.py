"""The queries that look over all of a database's runs, to prune them or to check them."""

from __future__ import annotations

from collections.abc import Collection

from flowfn._model.records import Run
from flowfn._savers.schema import stored_flows
from flowfn._savers.tables import Tables, placeholders


async def threads_with_old_runs(
    tables: Tables, before: float, statuses: Collection[str], flow: str | None
) -> list[str]:
    test, flows = ("", ()) if flow is None else ("AND flow IN (?, ?)", stored_flows(flow))
    sql = (
        f"SELECT DISTINCT thread FROM flowfn_runs WHERE updated <= ? {test} "
        f"AND status IN ({placeholders(len(statuses))}) ORDER BY thread"
    )
    return [thread for (thread,) in await tables.rows(sql, [before, *flows, *statuses])]


async def has_message_since(tables: Tables, thread: str, since: float) -> bool:
    """Whether one that is still to be received came after that time."""
    sql = "SELECT 1 FROM flowfn_messages WHERE thread = ? AND received = 0 AND at > ? LIMIT 1"
    return bool(await tables.rows(sql, [thread, since]))


async def is_previous(tables: Tables, run: Run, after: int) -> bool:
    """Whether a run with an id past `after` goes on from this one."""
    where = "thread = ? AND is_current IN (0, 1) AND id > ? AND parent = ? LIMIT 1"
    return bool(await tables.select_runs(where, [run.thread, after, run.id]))


async def unfinished_runs(tables: Tables, after: int, limit: int) -> list[Run]:
    where = "id > ? AND status NOT IN ('done', 'cancelled') ORDER BY id LIMIT ?"
    return await tables.select_runs(where, [after, limit])
