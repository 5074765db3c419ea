"""Delete old runs, and keep what the remaining ones need."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from flowfn._api.checkpointers import CheckpointerLike, to_checkpointer
from flowfn._api.operations import as_stored, to_statuses
from flowfn._engine import scratch
from flowfn._engine.host import Host
from flowfn._engine.runs import status_of
from flowfn._hosts.calling import awaiting, blocking
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.records import Run, Status
from flowfn._savers.pruning import has_message_since, threads_with_old_runs
from flowfn._savers.tables import Tables

FINISHED: tuple[Status, ...] = ("done", "cancelled")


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
    """Delete, in one transaction, the runs of these statuses that have not changed for so long.

    A thread goes when all of its runs do. Otherwise it keeps its current run, and each run that a
    remaining one has as its `previous`.
    """
    return blocking(_prune, checkpointer, older_than, status, flow, dry_run)


async def aprune(
    checkpointer: CheckpointerLike,
    *,
    older_than: Duration,
    status: Status | Iterable[Status] = FINISHED,
    flow: str | None = None,
    dry_run: bool = False,
) -> Pruned:
    """`prune`, for async callers."""
    return await awaiting(_prune, checkpointer, older_than, status, flow, dry_run)


async def _prune(
    host: Host,
    checkpointer: CheckpointerLike,
    older_than: Duration,
    status: Status | Iterable[Status],
    flow: str | None,
    dry_run: bool,
) -> Pruned:
    wanted = _prunable(status)
    if flow is not None and not isinstance(flow, str):
        raise UsageError(f"flow= takes a flow's name, such as order.name, not {flow!r}.")
    before = clock.current.now() - to_seconds(older_than, "older_than=")

    async def transaction(tables: Tables) -> Pruned:
        count, gone, shortened = 0, list[str](), list[str]()
        if not dry_run:
            await tables.lock_all()
        for thread in await threads_with_old_runs(tables, before, as_stored(wanted), flow):
            runs = await tables.runs(thread)
            doomed = await _doomed(tables, runs, before, wanted)
            is_whole = len(doomed) == len(runs)
            for run in doomed:
                scratch.release(run)
            if doomed:
                count += len(doomed)
                (gone if is_whole else shortened).append(thread)
            if is_whole and not dry_run:
                await tables.delete_thread(thread)
            elif not dry_run:
                for run in doomed:
                    await tables.delete_run(run.id)
        return Pruned(count, tuple(gone), tuple(shortened))

    saver = to_checkpointer(checkpointer)._saver
    return await (
        host.read(saver, transaction) if dry_run else scratch.commit(host, saver, transaction)
    )


def _prunable(given: Status | Iterable[Status]) -> set[Status]:
    wanted = to_statuses(given)
    if not wanted:
        raise UsageError("status= is empty. Name the statuses to prune, such as 'done'.")
    if "running" in wanted:
        raise UsageError("A run that is being executed cannot be pruned. Cancel it first.")
    return wanted


async def _doomed(tables: Tables, runs: list[Run], before: float, wanted: set[Status]) -> list[Run]:
    """Those of one thread's runs that go, oldest first."""
    now = await tables.now()
    old = {run.id for run in runs if run.updated <= before and status_of(run, now) in wanted}
    if len(old) == len(runs) and runs:
        is_expected = await has_message_since(tables, runs[0].thread, before)
        if not is_expected:
            return runs
    staying = [run for run in runs if run.current or run.id not in old]
    needed = {run.id for run in staying} | {run.parent for run in staying}
    return [run for run in runs if run.id not in needed]
