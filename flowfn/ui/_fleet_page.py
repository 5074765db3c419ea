"""The page of workers, schedules, queues and limits."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from starlette.responses import Response

from flowfn._limits import report
from flowfn._model.records import Run
from flowfn._savers import workers
from flowfn._savers.tables import Tables, placeholders
from flowfn.ui import _finding
from flowfn.ui._finding import Filters
from flowfn.ui._visit import Visit, get

_MOST_WAITERS = 200


class Queue(NamedTuple):
    flow: str
    ready: int
    """Those that wait only for a worker."""
    held_back: int
    """Those that wait for their delay, or for a limit."""
    running: int
    crashed: int
    workers: int


class Limit(NamedTuple):
    use: report.LimitUse
    busiest: report.KeyUse
    """The most places and the most starts that any one key has."""
    waiting: int
    is_whole: bool
    first: list[str]
    """The threads that wait, in their turn."""


class Fleet(NamedTuple):
    workers: list[workers.LiveWorker]
    busy: dict[str, int]
    """How many runs each worker's process executes, by the worker's token."""
    schedules: list[workers.StoredSchedule]
    queues: list[Queue]
    is_whole: bool
    """Whether the queues' counts are."""
    limits: list[Limit]


async def survey(visit: Visit) -> Fleet:
    """What there is. Only the runs that the user may see are named or counted."""
    await visit.allow("view_workers")
    live = await visit.read(workers.live)
    executing = await visit.visible(await visit.read(_finding.executing))
    held = Counter((run.holder, run.flow) for run in executing)
    busy = {w.token: sum(held[w.holder, flow] for flow in dict(w.flows)) for w in live}
    under_way = await _finding.count(visit, Filters(statuses=("queued", "running", "crashed")))
    serving = Counter(flow for worker in live for flow in dict(worker.flows))
    queues = []
    for flow in sorted({*serving, *under_way.by_flow}):
        counts, due = under_way.of(flow), under_way.ready[flow]
        later = counts["queued"] - due
        queues.append(Queue(flow, due, later, counts["running"], counts["crashed"], serving[flow]))
    limits = [await _limit(visit, use) for use in await visit.read(report.limits)]
    return Fleet(live, busy, await _schedules(visit, live), queues, under_way.is_whole, limits)


async def _schedules(visit: Visit, live: list[workers.LiveWorker]) -> list[workers.StoredSchedule]:
    # Of the workers that share one, the last to report knows its next tick.
    everyones = sorted((x for worker in live for x in worker.schedules), key=_next_tick)
    latest = sorted({each.key: each for each in everyones}.values(), key=_next_tick)
    return [x for x in latest if x.thread is None or await visit.may("view", x.thread)]


def _next_tick(schedule: workers.StoredSchedule) -> float:
    return schedule.next_tick or 0


async def _limit(visit: Visit, use: report.LimitUse) -> Limit:
    keys = [report.KeyUse(), *use.keys.values()]
    busiest = report.KeyUse(max(key.places for key in keys), max(key.starts for key in keys))
    waiting = sum(key.waiting for key in keys)

    async def first_waiters(tables: Tables) -> list[Run]:
        threads = [each.thread for each in await report.waiters(tables, use.name, _MOST_WAITERS)]
        where = f"thread IN ({placeholders(len(threads))}) AND is_current = 1"
        runs: dict[str, Run] = {}
        if threads:
            runs = {run.thread: run for run in await tables.select_runs(where, threads)}
        return [runs[thread] for thread in threads if thread in runs]

    seen = await visit.visible(await visit.read(first_waiters)) if waiting else []
    first = list(dict.fromkeys(run.thread for run in seen))
    if visit.sees_all:
        return Limit(use, busiest, waiting, True, first)
    return Limit(use, busiest, len(seen), waiting <= _MOST_WAITERS, first)


async def _show(visit: Visit) -> Response:
    return visit.render("fleet.html", fleet=await survey(visit))


ROUTES = [get("/workers", _show)]
