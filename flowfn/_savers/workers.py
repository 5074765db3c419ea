"""The workers that are at work on a database, as each says of itself from time to time.

Nothing depends on this but what people are told. A row holds only names, so it is not encrypted.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from flowfn._savers.lease import is_held
from flowfn._savers.tables import Tables

HERE: set[str] = set()
"""The tokens of this process's workers."""


class StoredSchedule(NamedTuple):
    key: str
    """The same in every worker that has this schedule."""
    flow: str
    cron: str
    timezone: str
    thread: str | None
    next_tick: float | None


class LiveWorker(NamedTuple):
    token: str
    """Like a lease's, it ends in how many seconds a report lasts."""
    holder: str
    """Its process, as the runs that it executes name it."""
    began: float
    concurrency: int
    flows: list[tuple[str, str | None]]
    """The name and the module of each."""
    schedules: list[StoredSchedule]


async def report(tables: Tables, worker: LiveWorker, seconds: float) -> None:
    """Say that a worker is there for so long, and forget those that have stopped saying so."""
    now = await tables.now()
    await tables.change(
        "INSERT INTO flowfn_workers (token, until, about) VALUES (?, ?, ?) "
        "ON CONFLICT (token) DO UPDATE SET until = excluded.until, about = excluded.about",
        [worker.token, now + seconds, json.dumps(worker._asdict())],
    )
    silent = f"SELECT token FROM flowfn_workers WHERE until < ? {tables.dialect.skip_locked}"
    await tables.change(f"DELETE FROM flowfn_workers WHERE token IN ({silent})", [now])


async def leave(tables: Tables, token: str) -> None:
    await tables.change("DELETE FROM flowfn_workers WHERE token = ?", [token])


async def live(tables: Tables) -> list[LiveWorker]:
    """Oldest first. One that was killed on another machine is listed until its report runs out."""
    now, found = await tables.now(), []
    for until, about in await tables.rows("SELECT until, about FROM flowfn_workers"):
        stored = json.loads(about)
        worker = LiveWorker(*(stored[name] for name in LiveWorker._fields))
        if is_held(worker.token, worker.holder, until - now, HERE):
            flows = [(name, module) for name, module in worker.flows]
            schedules = [StoredSchedule(*each) for each in worker.schedules]
            found.append(worker._replace(flows=flows, schedules=schedules))
    return sorted(found, key=lambda worker: worker.began)


async def served_flows(tables: Tables) -> set[str]:
    """The names of the flows that a worker is there for."""
    return {name for worker in await live(tables) for name, _ in worker.flows}


async def has_worker(tables: Tables, flow: str) -> bool:
    return flow in await served_flows(tables)
