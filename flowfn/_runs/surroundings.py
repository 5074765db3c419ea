"""What lies around a run: its waits, messages, children and fellow runs. Each read is bounded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flowfn._model import records
from flowfn._model.records import Run, WaitKind
from flowfn._runs import family
from flowfn._savers.tables import Tables, placeholders

_OPEN = "flowfn_waits WHERE run = ? AND state = 'open'"


class OpenWait(NamedTuple):
    """A `Wait` without its stored values."""

    id: str
    kind: WaitKind
    key: str | None
    preview: str
    deadline: float | None


async def waits(tables: Tables, run: Run, limit: int) -> list[OpenWait]:
    """The first that are open, but for those on children."""
    sql = f"SELECT {', '.join(OpenWait._fields)} FROM {_OPEN} AND kind <> 'child' ORDER BY began"
    return list(map(OpenWait._make, await tables.rows(f"{sql} LIMIT ?", [run.id, limit])))


async def count_awaited_children(tables: Tables, run: Run) -> int:
    [(count,)] = await tables.rows(f"SELECT count(*) FROM {_OPEN} AND kind = 'child'", [run.id])
    return int(count)


async def limits_awaited(tables: Tables, steps: Sequence[str]) -> dict[str, str]:
    """By id, a limit that each of these steps waits for. One that waits in place has no wait."""
    sql = f"SELECT step, name FROM flowfn_tickets WHERE state <= {records.STANDING} AND step IN "
    return dict(await tables.rows(f"{sql}({placeholders(len(steps))})", steps)) if steps else {}


async def topics(tables: Tables, run: Run, limit: int) -> list[str]:
    """Those on which it waits for a message."""
    sql = f"SELECT DISTINCT key FROM {_OPEN} AND kind = 'receive' ORDER BY key LIMIT ?"
    return [topic for (topic,) in await tables.rows(sql, [run.id, limit])]


async def unread(tables: Tables, thread: str, limit: int) -> dict[str, int]:
    """By topic, how many messages are yet to be received."""
    sql = "SELECT topic, count(*) FROM flowfn_messages WHERE thread = ? AND received = ?"
    sql += " GROUP BY topic ORDER BY topic LIMIT ?"
    return dict(await tables.rows(sql, [thread, records.WAITING, limit]))


async def children(tables: Tables, run: Run, skip: int, limit: int) -> list[Run | None]:
    """In the order in which they were spawned, with None for one that was deleted."""
    if not run.has_children:
        return []
    sql = "SELECT id FROM flowfn_waits WHERE run = ? AND kind = 'child' ORDER BY began"
    threads = [id for (id,) in await tables.rows(f"{sql} LIMIT ? OFFSET ?", [run.id, limit, skip])]
    return list(map((await family.runs_of(tables, threads)).get, threads))


async def runs_of_thread(tables: Tables, thread: str, skip: int, limit: int) -> list[Run]:
    """Newest first."""
    where = "thread = ? ORDER BY id DESC LIMIT ? OFFSET ?"
    return await tables.select_runs(where, [thread, limit, skip])
