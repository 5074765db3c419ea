"""Cancel or retry all the runs that match a filter: first find them, and then act in batches.

The two are apart so that a person can be asked in between. What has changed by then is left alone.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Host
from flowfn._model.errors import ThreadConflict
from flowfn._model.queueing import Queueing
from flowfn._model.records import Run, Status
from flowfn._runs import runs, scratch
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

CANCELLABLE: tuple[Status, ...] = ("queued", "running", "paused", "sleeping", "failed", "crashed")
RETRIABLE: tuple[Status, ...] = ("failed",)

_PER_PAGE = 2000
# SQLite's writers poll for the lock, so a rest follows each batch, in which they find it free.
_BATCH_SECONDS, _REST_SECONDS = 0.05, 0.03
_PER_BATCH = 500  # PostgreSQL has room for only so many locks.


class Match(NamedTuple):
    """A thread's current run, with just enough of it to tell whether it has changed."""

    id: int
    thread: str
    uid: str
    status: Status
    updated: float

    @classmethod
    def of(cls, run: Run, now: float) -> Match:
        return cls(run.id, run.thread, run.uid, runs.status_of(run, now), run.updated)


@dataclass
class Report:
    """What became of the runs that matched."""

    done: int = 0
    changed: list[str] = field(default_factory=list)
    """The threads that were left alone, as their runs had changed."""
    refused: dict[str, str] = field(default_factory=dict)
    """Why it could not be done, by thread."""


async def find(
    host: Host,
    saver: Saver,
    statuses: Collection[Status],
    *,
    flow: str | None = None,
    labels: Mapping[str, str] | None = None,
    spawned_by: str | None = None,
    limit: int | None = None,
) -> list[Match]:
    """The matching runs, or the newest `limit` of them. The oldest is first, so parents lead."""

    async def page(tables: Tables, before: int | None) -> list[Match]:
        found = await tables.current_runs(
            flow=flow,
            statuses=runs.as_stored(statuses),
            labels=labels,
            spawned_by=spawned_by,
            limit=_PER_PAGE,
            newest_first=True,
            before=before,
        )
        now = await tables.now()
        return [Match.of(run, now) for run in found]

    matches: list[Match] = []
    before = None
    while statuses and (limit is None or len(matches) < limit):
        found = await runs.read_statuses(host, saver, partial(page, before=before))
        matches += (each for each in found if each.status in statuses)
        if len(found) < _PER_PAGE:
            break
        before = found[-1].id
    return matches[:limit][::-1]


async def cancel(host: Host, saver: Saver, matches: Sequence[Match], undo: bool = True) -> Report:
    return await _act(host, saver, matches, partial(runs.cancel_run, undo=undo), goal="cancelled")


async def retry(host: Host, saver: Saver, matches: Sequence[Match], queueing: Queueing) -> Report:
    return await _act(host, saver, matches, partial(runs.retry_run, turn=queueing.from_now()))


async def _act(
    host: Host,
    saver: Saver,
    matches: Sequence[Match],
    action: Callable[[Tables, Run], Awaitable[None]],
    goal: Status | None = None,
) -> Report:
    """A run that has reached `goal` by its turn counts as done, as a child goes with its parent."""

    async def batch(tables: Tables, start: int) -> Report:
        part, end = Report(), time.monotonic() + _BATCH_SECONDS
        for match in matches[start : start + _PER_BATCH]:
            run = await tables.lock(match.thread)
            now = await tables.now() if run is not None and run.status == "running" else 0
            if run is not None and Match.of(run, now) == match:
                try:
                    await action(tables, run)
                    part.done += 1
                except ThreadConflict as refusal:
                    part.refused[match.thread] = str(refusal)
            elif run is not None and (run.uid, run.status) == (match.uid, goal):
                part.done += 1
            else:
                part.changed.append(match.thread)
            if time.monotonic() >= end:
                break
        return part

    report = Report()
    while (start := report.done + len(report.changed) + len(report.refused)) < len(matches):
        if start:
            await host.wait(Signal(), _REST_SECONDS)
        part = await scratch.commit(host, saver, partial(batch, start=start))
        saver.announce()
        report.done += part.done
        report.changed += part.changed
        report.refused.update(part.refused)
    return report
