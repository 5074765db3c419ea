"""What a worker does for the runs that are parked for a limit, which have no desk."""

from __future__ import annotations

from collections.abc import Collection

from flowfn._concurrency.signal import run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._limits.ledger import Ledger
from flowfn._limits.tickets import LimitTables, State
from flowfn._lowlevel import commit
from flowfn._savers.saver import Saver
from flowfn._savers.schema import stored_flows
from flowfn._savers.tables import Tables, placeholders

_SOON = 30.0


def settle(saver: Saver) -> bool:
    """False if another has the lock, who will most likely see to the same tickets."""

    async def transaction(tables: Tables) -> bool:
        if is_locked := await LimitTables(tables).try_lock():
            await (await Ledger.open(tables, None)).settle()
        return is_locked

    return run_now(commit(BLOCKING, saver, transaction))


def expects_room(saver: Saver, flows: Collection[str]) -> bool:
    """Whether a run of these flows waits in a line that may soon move, or was just woken."""
    names = [name for flow in flows for name in stored_flows(flow)]
    sql = (
        "SELECT 1 FROM flowfn_tickets AS t JOIN flowfn_runs AS r ON r.id = t.run "
        f"WHERE r.flow IN ({placeholders(len(names))}) AND r.status = 'queued' AND t.line IN "
        f"(SELECT line FROM flowfn_tickets WHERE look_at < ? AND state <> {State.HELD:d}) LIMIT 1"
    )

    async def look(tables: Tables) -> bool:
        return bool(await tables.rows(sql, [*names, await tables.now() + _SOON]))

    return run_now(BLOCKING.read(saver, look))
