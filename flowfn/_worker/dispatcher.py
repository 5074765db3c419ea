"""A worker's loop. It has a thread of its own, so that polling never holds up an event loop."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from flowfn._concurrency import background
from flowfn._concurrency.signal import Pending, Wakeup, run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import LoopHost
from flowfn._lowlevel import Host
from flowfn._lowlevel.stopping import Aborted
from flowfn._model import clock
from flowfn._model.errors import StorageError
from flowfn._model.log import log
from flowfn._model.records import Run
from flowfn._model.typevars import T
from flowfn._runs import scratch
from flowfn._runs.polling import current_place
from flowfn._savers import due
from flowfn._savers.lease import Lease
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.tables import Tables
from flowfn._worker import claiming
from flowfn._worker.alarms import Alarms
from flowfn._worker.assignment import Assignment, hand_back
from flowfn._worker.claiming import Source
from flowfn._worker.limit_watch import LimitWatch
from flowfn._worker.places import Places
from flowfn._worker.presence import Presence
from flowfn._worker.schedules import Ticker

if TYPE_CHECKING:
    from flowfn._hosts.on_asyncio import SideLoop


_LONGEST_BACKOFF = 10.0
# A poll spares an idle worker the write lock. While runs are left over, it seldom needs one.
_POLL_IN_BACKLOG = 0.1
# In a backlog, a claim gives way to so many commits that follow one another, unless one is slow.
_COMMITS_BEFORE_CLAIM, _LONGEST_COMMIT = 3, 0.05
# Whoever has the due runs locked may not take them all. The rests then double, up to the usual.
_FIRST_RETRY = 0.01
# How long cancelled async bodies get to clean up. A sync one cannot be stopped at all.
_UNWIND_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerOptions:
    """A worker's options, once they are checked."""

    sources: Sequence[Source]
    concurrency: int
    grace: float
    poll_interval: float


class _Backoff:
    """The time for which a database is left alone after a fault. It grows if faults recur."""

    def __init__(self, first: float) -> None:
        self._first = self._length = first
        self._end = -math.inf

    def left(self) -> float:
        return max(0, self._end - time.monotonic())

    def begin(self) -> float:
        if not self.left():
            is_relapse = time.monotonic() < self._end + _LONGEST_BACKOFF
            self._length = min(2 * self._length, _LONGEST_BACKOFF) if is_relapse else self._first
            self._end = time.monotonic() + self._length
        return self._length


class Dispatcher:
    """The loop that claims due runs, starts them and lets them go.

    Other threads and signal handlers may call `wake` and `stop`, and wait for `ended`.
    """

    def __init__(
        self,
        options: WorkerOptions,
        tickers: Sequence[Ticker],
        loop: LoopHost | None,
        until_idle: bool,
    ) -> None:
        self.ended: Pending[None] = Pending()
        self.ended.value = None
        self._deadlines: list[float] = []  # Only added to, as one stop() may interrupt another.
        self._options, self._tickers = options, tickers
        self._loop, self._until_idle = loop, until_idle
        self._context = copy_context()
        self._wakeup = Wakeup()
        self._active: dict[Assignment, Source] = {}
        self._alone: Assignment | None = None
        self._making_room_for: tuple[Source, int] | None = None
        self._side_loop: SideLoop | None = None
        self._backoffs: dict[Saver, _Backoff] = defaultdict(lambda: _Backoff(options.poll_interval))
        self._may_have_missed = self._has_backlog = self._is_locked_out = False
        self._next_poll = -math.inf
        self._places = Places(options.concurrency, self.wake, self._serves)
        self._alarms_of: dict[Source, Alarms] = {}
        self._alarms: list[Alarms | LimitWatch] = []
        for source in options.sources:
            saver, names = source.checkpointer._saver, {origin.name for origin in source.flows}
            self._alarms_of[source] = Alarms(saver, options.poll_interval)
            self._alarms.append(self._alarms_of[source])
            self._alarms.append(LimitWatch(saver, names, options.poll_interval))
        self._presences = [
            Presence(source, tickers, options.concurrency, options.poll_interval)
            for source in options.sources
        ]

    def wake(self) -> None:
        self._wakeup.set()

    def _serves(self, run: Run) -> bool:
        return any(source.serves(run) for source in self._options.sources)

    def stop(self, grace: float) -> None:
        self._deadlines.append(time.monotonic() + grace)
        self.wake()

    def serve(self) -> None:
        try:
            with ExitStack() as stack:
                for presence in self._presences:
                    stack.callback(presence.leave)
                stack.callback(self._shut_down)
                for source in self._options.sources:
                    saver = source.checkpointer._saver
                    saver.workers.append(self.wake)
                    stack.callback(saver.workers.remove, self.wake)
                    stack.enter_context(saver.listen(self.wake))
                self._dispatch()
        except BaseException as error:
            self.ended.error = error
            log.exception("The worker broke down.")
        finally:
            self.ended.set()

    def _dispatch(self) -> None:
        retry = _FIRST_RETRY
        while not self._deadlines:
            self._may_have_missed = self._is_locked_out = False
            if self._has_backlog:
                self._let_commits_pass()
            self._reap()
            for ticker in self._tickers:
                self._guarded(ticker.checkpointer._saver, ticker.advance)
            for presence in self._presences:
                presence.report()
            has_rung = self._ring(look=False)
            if self._fill() or has_rung:
                continue
            if self._until_idle and not self._active:
                if self._ring(look=True):
                    continue
                self._wake_parents()
                if not self._may_have_missed:
                    return
            times = [each.next_tick for each in self._tickers] + [a.first for a in self._alarms]
            lefts = (time - clock.current.now() for time in times)
            rest = min(retry if self._is_locked_out else math.inf, self._options.poll_interval)
            retry = 2 * rest if self._is_locked_out else _FIRST_RETRY
            self._wakeup.wait(min([rest, *(left for left in lefts if left > 0)]))

    def _ring(self, *, look: bool) -> bool:
        has_rung = False
        for alarms in self._alarms:
            has_rung |= bool(self._guarded(alarms.saver, partial(alarms.ring, look=look)))
            self._may_have_missed |= alarms.is_ringing
        return has_rung

    def _wake_parents(self) -> None:
        """No more results will gather here, so a parent that has some is work that is left."""
        for source in self._options.sources:
            if self._read(source, source.gathering):
                self._write(source, source.wake_gathering)
                self._may_have_missed = True

    # Faults

    def _guarded(self, saver: Saver, work: Callable[[], T]) -> T | None:
        """None if the database has a fault, or had one just now."""
        try:
            if not self._backoffs[saver].left():
                return work()
        except StorageError as error:
            log.error("The worker tries again in %.1f s. %s", self._backoffs[saver].begin(), error)
        self._may_have_missed = True
        return None

    def _read(self, source: Source, transaction: Transaction[T]) -> T | None:
        saver = source.checkpointer._saver
        return self._guarded(saver, lambda: run_now(BLOCKING.read(saver, transaction)))

    def _write(
        self, source: Source, transaction: Transaction[T], *, last: bool = False
    ) -> T | None:
        saver = source.checkpointer._saver
        return self._guarded(
            saver, lambda: run_now(scratch.commit(BLOCKING, saver, transaction, last=last))
        )

    # Taking runs

    def _let_commits_pass(self) -> None:
        """A claim costs little more for ten runs than for one, and these commits may end some."""
        saver = self._options.sources[0].checkpointer._saver
        for _ in range(_COMMITS_BEFORE_CLAIM):
            if all(each.is_over for each in self._active) or not (write := saver.newest_write()):
                return
            if not write.block(_LONGEST_COMMIT):
                return

    def _fill(self) -> bool:
        """Take what there is room for. True if there may be more at once."""
        room = self._places.give_back()
        if not room or self._is_reserved():
            return False
        if not self._is_making_room() and (awaited := self._places.take_awaited(room)):
            for source in self._options.sources:
                if own := list(filter(source.serves, awaited)):
                    self._claim(source, len(own), own)
            return True
        if not (room := min(room, self._places.room_for_others)):
            return False
        if self._has_backlog and time.monotonic() < self._next_poll:
            self._claim(self._options.sources[0], room, is_polled=False)
            return True
        self._next_poll = time.monotonic() + min(self._options.poll_interval, _POLL_IN_BACKLOG)
        found: list[tuple[Source, Run]] = []
        for source, alarms in self._alarms_of.items():
            was_ringing = alarms.is_ringing
            runs = self._read(source, partial(self._poll, source, room))
            if alarms.is_ringing and not was_ringing:  # Its run may be more urgent than these.
                return True
            found += [(source, run) for run in runs or ()]
        if self._is_making_room() and any((s, run.id) == self._making_room_for for s, run in found):
            return False
        found.sort(key=lambda each: claiming.urgency(each[1]))
        shares = Counter(source for source, _ in found[:room])
        return bool(shares) and all(self._claim(*share) for share in shares.items())

    async def _poll(self, source: Source, room: int, tables: Tables) -> list[Run]:
        await self._alarms_of[source].look_in_poll(tables)
        return await source.poll(tables, room, self._busy(source))

    def _is_making_room(self) -> bool:
        """It does not wait for runs that wait for others, as they might never end."""
        return self._making_room_for is not None and not self._places.are_all_free

    def _busy(self, source: Source) -> set[str]:
        return {each.taken.run.thread for each, its in self._active.items() if its is source}

    def _is_reserved(self) -> bool:
        """A run that is tried alone shares the worker again once it has done a step."""
        alone = self._alone
        if alone is None or not self._places.is_working(alone):
            return False
        if self._read(self._active[alone], partial(due.has_progressed, run=alone.lease.run)):
            self._alone = None
        return self._alone is not None

    def _claim(
        self, source: Source, count: int, awaited: Sequence[Run] = (), is_polled: bool = True
    ) -> bool:
        """False if nothing more should be taken for now."""
        storage, busy, is_idle = source.checkpointer, self._busy(source), self._places.are_all_free
        leases = [Lease(storage._saver, storage._lease_seconds).__enter__() for _ in range(count)]
        claim = self._write(
            source,
            lambda tables: source.claim(tables, leases, busy, is_idle, awaited, is_polled),
            last=True,
        )
        # With several sources, only a poll of each tells which has the most urgent runs.
        is_simple = len(self._options.sources) == 1 and not awaited
        self._has_backlog = bool(is_simple and claim and claim.has_more and not claim.suspect)
        for unused in leases[len(claim.taken) if claim else 0 :]:
            unused.__exit__()
        if claim is None or claim == claiming.Claim():  # Others have the due runs locked.
            self._is_locked_out = claim is not None
            self._may_have_missed = True
            return False
        for run, error in claim.refused:
            log.error("The worker does not take thread %r. %s", run.thread, error)
        for assignment in claim.taken:
            self._start(source, assignment)
        self._making_room_for = None
        if claim.suspect is not None and claim.taken:
            [self._alone] = claim.taken
        elif claim.suspect is not None:
            self._making_room_for = source, claim.suspect.id
            for assignment in self._active:
                assignment.drain()
        return claim.suspect is None

    def _start(self, source: Source, assignment: Assignment) -> None:
        run = assignment.taken.run
        if run.crashes:
            log.warning("The worker recovers thread %r after crash %d.", run.thread, run.crashes)
        self._active[assignment] = source

        def end() -> None:
            assignment.is_over = True
            self.wake()

        def loop_is_gone() -> None:
            assignment.abort(Aborted())
            self.stop(0)
            end()

        async def work(host: Host) -> None:
            try:
                await assignment.execute(host)
            finally:
                end()

        context = self._context.copy()
        context.run(current_place.set, self._places.open(assignment))
        if loop := self._loop_for(assignment):
            loop.spawn(partial(work, loop), context, loop_is_gone)
        else:
            background.submit(lambda: context.run(run_now, work(BLOCKING)))

    def _loop_for(self, assignment: Assignment) -> LoopHost | None:
        """Async flows share one loop, so that they can share clients and locks."""
        if self._loop is None and assignment.operations.program.spec.is_async:
            from flowfn._hosts.on_asyncio import SideLoop

            self._side_loop = self._side_loop or SideLoop()
            return self._side_loop.host
        return self._loop

    # Letting go

    def _reap(self) -> None:
        for assignment in [each for each in self._active if each.is_over]:
            self._release(assignment)

    def _release(self, assignment: Assignment) -> None:
        source = self._active.pop(assignment)
        self._places.close(assignment)
        if assignment.error is not None:
            self._write(source, partial(hand_back, lease=assignment.lease))
        assignment.lease.__exit__()
        if assignment.met_fault:
            self._backoffs[source.checkpointer._saver].begin()

    def _shut_down(self) -> None:
        self.stop(self._options.grace)
        self._reap()
        if self._active:
            log.info("The worker waits for the steps in flight of %d runs.", len(self._active))
        for assignment in self._active:
            assignment.drain()
        self._wait_for_runs(lambda: min(self._deadlines))
        for assignment in self._active:
            log.warning("The worker aborts thread %r.", assignment.taken.run.thread)
            assignment.abort(Aborted())
        unwound_at = time.monotonic() + _UNWIND_SECONDS
        self._wait_for_runs(lambda: unwound_at)
        for assignment in list(self._active):
            self._release(assignment)
        if self._side_loop is not None:
            self._side_loop.close()

    def _wait_for_runs(self, until: Callable[[], float]) -> None:
        while self._active and (left := until() - time.monotonic()) > 0:
            self._places.give_back()
            self._wakeup.wait(left)
            self._reap()
