"""Which runs a worker takes, and what becomes of those that crash. Each is one transaction."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from flowfn._api.operations import Operations
from flowfn._checkpointers.base import Checkpointer
from flowfn._codec.preview import preview_error
from flowfn._model import clock
from flowfn._model.errors import FlowError, ThreadConflict
from flowfn._model.log import log
from flowfn._model.records import Result, Run
from flowfn._runs import runs
from flowfn._runs.execution import RESULT
from flowfn._runs.namesakes import FlowOrigin, flow_for_run
from flowfn._savers import due, taking
from flowfn._savers.lease import Lease, not_executing
from flowfn._savers.tables import Tables
from flowfn._savers.taking import Survey
from flowfn._worker.assignment import Assignment

_SPARE_RUNS = 4  # To fall back on, if another is at the thread of a more urgent one.
# To find the runs that have crashed, it reads all that are running. After a look at so many that
# all were well, a busy worker claims without another for so many seconds.
_MANY_RUNNING, _TRUST_RUNNING = 20, 0.2


@dataclass
class Claim:
    """What one claiming transaction came to."""

    taken: list[Assignment] = field(default_factory=list)
    """One for each of the first leases."""
    suspect: Run | None = None
    """A run that must have the worker to itself. If any run was taken, it is this one."""
    refused: list[tuple[Run, Exception]] = field(default_factory=list)
    cancelled: int = 0
    """How many were past their deadline."""
    has_more: bool = field(default=False, compare=False)
    """Whether more were due than it had leases for."""


def urgency(run: Run) -> tuple[float, ...]:
    """Crashed runs come first, as they have had their turn in the queue."""
    if run.status == "running":
        return 0, -run.crashes, run.updated, run.id
    at = run.due or 0
    return 1, 0, at if run.status == "queued" else run.place_in_queue(at), run.id


@dataclass(eq=False)
class Source:
    """A checkpointer, and the flows that a worker serves from it."""

    checkpointer: Checkpointer
    flows: Mapping[FlowOrigin, Operations]
    """The operations are for no thread yet."""
    max_crashes: int
    _others: set[tuple[str, str]] = field(default_factory=set)
    """The name and the module of each namesake whose runs it has met, and must leave alone."""
    _trusts_until: float = 0.0

    def serves(self, run: Run) -> bool:
        return flow_for_run(run, self.flows) is not None

    async def gathering(self, tables: Tables) -> list[Run]:
        """Its parents that have results to read, and wait a little for more."""
        if not (found := await due.timed_parents(tables, {each.name for each in self.flows})):
            return []
        from flowfn._runs.family import has_news

        return [run for run in found if has_news(run) and self.serves(run)]

    async def wake_gathering(self, tables: Tables) -> None:
        for run in await self.gathering(tables):
            if await tables.try_lock(run.thread) == run:
                await runs.wake(tables, run)

    async def _candidates(
        self, tables: Tables, limit: int, running: bool, locks: bool
    ) -> list[Run]:
        names, now = {origin.name for origin in self.flows}, clock.current.now()
        while True:
            found = await due.candidates(
                tables, names, now, limit, self._others, running=running, locks=locks
            )
            met = {(r.flow, r.module or "") for r in found if flow_for_run(r, self.flows) is None}
            if not met:
                return found
            for name, module in met:
                origin = f"the module {module}" if module else "an unknown module"
                log.info("The worker leaves the runs of the flow %r of %s alone.", name, origin)
            self._others.update(met)

    async def poll(self, tables: Tables, limit: int, busy: Collection[str]) -> list[Run]:
        """What a claim would take. Trust ends here, so that a claim's lock is not held to look."""
        if time.monotonic() >= self._trusts_until:
            self._trusts_until = 0.0
        return await self._due(tables, limit, busy, looks=True, locks=False)

    async def _due(
        self, tables: Tables, limit: int, busy: Collection[str], *, looks: bool, locks: bool
    ) -> list[Run]:
        """The most urgent runs, but for those of the threads that this worker is `busy` with."""
        looks = looks and not (busy and self._trusts_until)
        found = await self._candidates(tables, limit, looks, locks)
        if any(run.thread in busy and run.status != "running" for run in found):
            found = await self._candidates(tables, limit + len(busy), looks, locks)
        now = await tables.now() if any(run.token for run in found) else 0
        free = not_executing((run for run in found if run.thread not in busy), now)
        if looks:
            are_many = len(found) - len(free) >= _MANY_RUNNING
            trusts = are_many and all(run.status != "running" for run in free)
            self._trusts_until = time.monotonic() + _TRUST_RUNNING if trusts else 0.0
        return sorted(free, key=urgency)[:limit]

    async def claim(
        self,
        tables: Tables,
        leases: Sequence[Lease],
        busy: Collection[str],
        is_idle: bool,
        awaited: Sequence[Run] = (),
        is_polled: bool = True,
    ) -> Claim:
        """Take the most urgent runs, or if any are `awaited`, those.

        Only a claim that follows a poll looks for crashed runs. A claim locks rows before their
        threads, so it must go last in its commit: a later wait for a thread could deadlock.
        """
        claim, wanted = Claim(), [run for run in awaited if run.thread not in busy]
        if not awaited:
            limit = len(leases) + _SPARE_RUNS
            wanted = await self._due(tables, limit, busy, looks=is_polled, locks=True)
        claim.has_more = len(wanted) > len(leases)
        locked: dict[int, Survey | None] = {}
        for place, run in enumerate(wanted):
            if run.id not in locked:
                count = min(len(leases) - len(claim.taken), taking.BATCH)
                locked = await _lock(tables, wanted[place : place + count])
            flow, found = flow_for_run(run, self.flows), locked[run.id]
            if flow is None or found is None:  # Another came between.
                continue
            if runs.is_past_deadline(run):
                await runs.enforce_deadline(tables, run)
                claim.cancelled += 1
                locked.clear()  # A run's end may change its relatives.
                continue
            crashes = await _count_crashes(tables, run)
            if crashes >= self.max_crashes:
                claim.refused.append((run, await self._set_aside(tables, flow, run, crashes)))
                locked.clear()
                continue
            # Nobody can tell which run killed a worker, so the later tries are made alone.
            if 2 * crashes >= self.max_crashes:
                if claim.taken:
                    break
                claim.suspect = run
                if not is_idle:
                    break
            lease = leases[len(claim.taken)]
            try:
                taken = await runs.take(tables, run, lease, {}, found=found)
                claim.taken.append(Assignment(self.flows[flow], lease, taken))
            except ThreadConflict as error:
                run.due = None  # It stays as it is, for the caller who has its arguments.
                await tables.update_run(run)
                claim.refused.append((run, error))
                claim.suspect = None
            if claim.suspect is not None or len(claim.taken) == len(leases):
                break
        return claim

    async def _set_aside(
        self, tables: Tables, flow: FlowOrigin, run: Run, crashes: int
    ) -> FlowError:
        error = FlowError(
            f"Thread {run.thread!r} was set aside: it killed its worker, or exited, {crashes} "
            "times in a row without finishing a step. steps() shows where it was. Put the cause "
            "right, such as sys.exit() or a lack of memory, and resume() it."
        )
        runs.set_status(run, "failed", preview_error(error))
        await tables.update_run(run)
        codec = self.checkpointer._codec
        await tables.set_result(run, result := Result(codec.dump_error(error, RESULT)))
        await runs.tell_family(tables, run)
        if (handler := self.flows[flow].program.on_failure) is not None:
            await handler.queue_call(codec, tables, run, result)
        return error


async def _lock(tables: Tables, wanted: Sequence[Run]) -> dict[int, Survey | None]:
    """None for each run that another has locked or changed."""
    ours = await taking.lock_unchanged(tables, wanted)
    found = await taking.survey(tables, ours) if ours else {}
    return {run.id: found.get(run.id) for run in wanted}


async def _count_crashes(tables: Tables, run: Run) -> int:
    """How many attempts have crashed since it last did a step. Taking the run stores that."""
    if run.status != "running":
        return 0
    if await due.has_progressed(tables, run):
        run.crashes = 0
    return run.crashes + (run.token is not None)
