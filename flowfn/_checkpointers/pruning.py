"""Delete old runs, and keep what the remaining ones need."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._concurrency.signal import Signal
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.records import Run, Status
from flowfn._runs import family, scratch
from flowfn._runs.runs import as_stored, status_of, to_statuses
from flowfn._savers.tables import Tables

FINISHED: tuple[Status, ...] = ("done", "cancelled")

_THREADS_PER_PLAN = 200
# SQLite's writers poll for the lock, and less often the longer they have waited. So each batch is
# followed by a rest of its own length, up to a little more than their longest interval.
_BATCH_SECONDS, _LONGEST_REST = 0.025, 0.3


@dataclass(frozen=True)
class Pruned:
    """What `prune` deleted, or in a dry run would delete."""

    runs: int
    threads: tuple[str, ...]
    """The threads that are gone altogether."""
    shortened: tuple[str, ...]
    """The threads that lost only some of their runs."""


def prune(
    checkpointer: CheckpointerLike,
    *,
    older_than: Duration,
    status: Status | Iterable[Status] = FINISHED,
    flow: str | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Delete, in short transactions, the runs of these statuses that have not changed for so long.

    A thread goes when all of its runs do. Otherwise it keeps its current run, and each run that a
    remaining one has as its `previous`. A child stays for as long as its parent is unfinished.
    """
    return blocking(_prune, checkpointer, _Rule(older_than, status, flow), dry_run)


async def aprune(
    checkpointer: CheckpointerLike,
    *,
    older_than: Duration,
    status: Status | Iterable[Status] = FINISHED,
    flow: str | None = None,
    dry_run: bool = False,
) -> Pruned:
    """`prune`, for async callers."""
    return await awaiting(_prune, checkpointer, _Rule(older_than, status, flow), dry_run)


async def _prune(host: Host, checkpointer: CheckpointerLike, rule: _Rule, dry_run: bool) -> Pruned:
    saver = to_checkpointer(checkpointer)._saver
    threads = await host.read(saver, rule.threads)
    counts, gone, rest = Counter[str](), list[str](), 0.0
    for start in range(0, len(threads), _THREADS_PER_PLAN):
        page = threads[start : start + _THREADS_PER_PLAN]
        left = deque(await host.read(saver, partial(rule.plan, threads=page)))
        while left:
            if dry_run:
                results = [(each, len(each.runs)) for each in left]
            else:
                await host.wait(Signal(), rest)
                began = time.monotonic()
                results = await scratch.commit(host, saver, partial(rule.delete, planned=left))
                rest = min(max(time.monotonic() - began, _BATCH_SECONDS), _LONGEST_REST)
            for deletion, count in results:
                left.popleft()
                if count:
                    counts[deletion.thread] += count
                    gone += [deletion.thread] * deletion.ends_thread
    whole = set(gone)
    return Pruned(counts.total(), tuple(gone), tuple(each for each in counts if each not in whole))


class _Deletion(NamedTuple):
    """One earlier run, or else the last runs of a thread, which need each other."""

    thread: str
    runs: list[Run]
    ends_thread: bool
    newest: int
    """The id of the thread's newest run, when this was planned."""


class _Rule:
    """Which runs go."""

    def __init__(
        self, older_than: Duration, status: Status | Iterable[Status], flow: str | None
    ) -> None:
        self.statuses, self.flow = to_statuses(status), flow
        if not self.statuses:
            raise UsageError("status= is empty. Name the statuses to prune, such as 'done'.")
        if "running" in self.statuses:
            raise UsageError("A run that is being executed cannot be pruned. Cancel it first.")
        if flow is not None and not isinstance(flow, str):
            raise UsageError(f"flow= takes a flow's name, such as order.name, not {flow!r}.")
        self.before = clock.current.now() - to_seconds(older_than, "older_than=")

    async def threads(self, tables: Tables) -> list[str]:
        return await tables.threads_with_old_runs(self.before, as_stored(self.statuses), self.flow)

    async def plan(self, tables: Tables, threads: list[str]) -> list[_Deletion]:
        """Oldest first. A thread is sound after each deletion, so pruning may stop at any."""
        planned = []
        for thread in threads:
            runs = await tables.runs(thread)
            old = await self._old(tables, runs)
            staying = [run for run in runs if run.current or run.id not in old]
            needed = {run.id for run in staying} | {run.parent for run in staying}
            spare = (run for run in runs if run.id not in needed)
            planned += [_Deletion(thread, [run], False, runs[-1].id) for run in spare]
            if await self._is_over(tables, runs):
                last = [run for run in runs if run.id in needed]
                planned.append(_Deletion(thread, last, True, runs[-1].id))
        return planned

    async def delete(
        self, tables: Tables, planned: Iterable[_Deletion]
    ) -> list[tuple[_Deletion, int]]:
        """Make as many as fit in a batch, and say how many runs each took."""
        await tables.lock_all()
        end, results = time.monotonic() + _BATCH_SECONDS, []
        for deletion in planned:
            results.append((deletion, await self._delete(tables, deletion)))
            if time.monotonic() >= end:
                break
        return results

    async def _delete(self, tables: Tables, deletion: _Deletion) -> int:
        """The thread may have gone on since the plan was made."""
        if deletion.ends_thread:
            runs = await tables.runs(deletion.thread)
            if not await self._is_over(tables, runs):
                return 0
            for parent in [run for run in runs if run.has_children and not run.finished]:
                children = await family.threads_under(tables, parent)
                await family.cancel(tables, children, spares_failed=True)
            await tables.delete_thread(deletion.thread)
        else:
            [run] = runs = deletion.runs
            if await tables.run(run.id) != run or await tables.is_previous(run, deletion.newest):
                return 0
            await tables.delete_run(run.id)
        for run in runs:
            scratch.release(run)
        return len(runs)

    async def _old(self, tables: Tables, runs: list[Run]) -> set[int]:
        now = await tables.now() if any(run.status == "running" for run in runs) else 0
        aged = (run for run in runs if run.updated <= self.before)
        child = next((run for run in runs if run.spawned_by is not None), None)
        if child is not None and await family.is_needed(tables, child):
            aged = (run for run in aged if run.spawned_by is None or run.was_continued)
        return {run.id for run in aged if status_of(run, now) in self.statuses}

    async def _is_over(self, tables: Tables, runs: list[Run]) -> bool:
        """Whether the thread that has these runs goes altogether."""
        if not runs or len(await self._old(tables, runs)) < len(runs):
            return False
        return not await tables.has_message_since(runs[0].thread, self.before)
