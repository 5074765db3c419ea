"""When the steps of an attempt get a thread, or their place under `max_concurrency`."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Host
from flowfn._engine.perform import perform
from flowfn._engine.step import RUNNING, Step

THREADS = 32

Spawn = Callable[[Callable[[], None]], None]
"""Starts an async step, and is given what to call when that has ended."""


class _Lane:
    """A scope's steps that wait for their turn. One may always run, so nesting cannot deadlock."""

    __slots__ = ("awaits_worker", "queue", "running")

    def __init__(self) -> None:
        self.queue: deque[tuple[Step, Spawn | None]] = deque()
        self.running = 0
        self.awaits_worker = False


class _ReturnLane(_Lane):
    """For the steps that had left their threads. Later ones may fill the lane, waiting for them."""

    __slots__ = ()


@types.coroutine
def leave_thread(signal: Signal, seconds: float) -> Generator[Signal, None, None]:
    """Suspend a step that a lane runs, until the signal or for so long."""
    over = Signal()
    timer = background.after(seconds, over.set)
    signal.on_set(over.set)
    yield over
    timer.cancel()
    signal.forget(over.set)


class Lanes:
    """The lanes of an attempt's scopes, which share one limit. A worker is a background thread."""

    def __init__(self, attempt: Attempt, blocking: Host) -> None:
        self._lock, self._blocking = attempt.lock, blocking
        self.has_users_limit = attempt.settings.max_concurrency is not None
        self._limit = attempt.settings.max_concurrency or THREADS
        self._running = 0
        self._waiting: dict[Step, _Lane] = {}  # A queue may still have steps that have left this.
        self._blocked: dict[_Lane, None] = {}  # The lanes that have work and no room.
        self._taken: set[Step] = set()  # Those that a thread is running, or is about to.
        self._suspended: dict[Step, Iterator[Signal]] = {}
        self.for_waiters: set[Step] = set()  # Inline steps, which only their callers run.

    def add(self, step: Step, spawn: Spawn | None = None) -> None:
        """Queue a step. This is called under the lock."""
        scope = step.scope
        lane = self._waiting[step] = scope.local_if_made(_Lane) or scope.local(_Lane)
        lane.queue.append((step, spawn))
        if scope.gate is not None:
            self._start_worker(lane)
        elif not lane.awaits_worker:
            # The caller will most likely wait for it next, and then run it itself.
            lane.awaits_worker = True
            background.offer(partial(self._start_worker_later, lane))

    def run_here(self, step: Step, loop_token: object, *, past_limit: bool = False) -> None:
        """Run a sync step on this thread, if it has not begun and may begin now."""
        with self._lock:
            if (lane := self._waiting.get(step)) is not None:
                if not past_limit:
                    # Only in its turn: it may wait for an earlier one, which must have begun.
                    is_first = lane.queue[0][0] is step or self._first(lane) is step
                    if not is_first or (lane.running and not self._has_room(lane)):
                        return
                    lane.queue.popleft()
                del self._waiting[step]
                lane.running += 1
                self._running += 1
            elif step in self.for_waiters:
                self.for_waiters.remove(step)
            else:
                return
            self._taken.add(step)
            if loop_token is not None:
                step.meet_loop(loop_token)
        try:
            self._advance(step)
        finally:
            if lane is not None:
                self._leave(lane)

    def has_thread(self, step: Step) -> bool:
        if (lane := self._waiting.get(step)) is not None:
            return lane.awaits_worker
        return step in self._taken or step in self.for_waiters

    @contextmanager
    def room(self, threads: int) -> Iterator[None]:
        more = 0 if self.has_users_limit or threads <= THREADS else threads
        with self._lock:
            self._limit += more
        try:
            yield
        finally:
            with self._lock:
                self._limit -= more

    def _advance(self, step: Step) -> None:
        """Run a step until it is over, or leaves its thread."""
        work = self._suspended.pop(step, None) or perform(step, self._blocking).__await__()
        over = step.context.run(next, work, None)
        self._taken.discard(step)
        if over is not None:
            self._suspended[step] = work
            over.on_set(partial(self._bring_back, step))

    def _bring_back(self, step: Step) -> None:
        with self._lock:
            lane = self._waiting[step] = step.scope.local(_ReturnLane)
            lane.queue.append((step, None))
            self._start_worker(lane)

    def _first(self, lane: _Lane) -> Step | None:
        queue = lane.queue
        while queue:
            if (step := queue[0][0]) in self._waiting:
                return step
            queue.popleft()
        return None

    def _has_room(self, lane: _Lane) -> bool:
        return self._running < self._limit or not lane.running

    def _leave(self, lane: _Lane) -> None:
        with self._lock:
            lane.running -= 1
            self._running -= 1
            if lane.queue:
                self._start_worker(lane)
            if self._blocked:
                self._start_blocked_lane()

    def _start_blocked_lane(self) -> None:
        if self._blocked and self._running < self._limit:
            self._start_worker(self._blocked.popitem()[0])

    def _start_worker_later(self, lane: _Lane) -> bool:
        with self._lock:
            lane.awaits_worker = False
            self._start_worker(lane)
            return self._first(lane) is not None

    def _start_worker(self, lane: _Lane) -> None:
        """Start one more. It starts the next, if there is more to do by then."""
        if lane.awaits_worker or self._first(lane) is None:
            return
        if self._has_room(lane):
            lane.awaits_worker = True
            background.submit(partial(self._work, lane))
        else:
            self._blocked[lane] = None

    def _work(self, lane: _Lane) -> None:
        with self._lock:
            lane.awaits_worker = False
            step = self._take_next(lane)
        while step is not None:
            self._advance(step)
            with self._lock:
                lane.running -= 1
                self._running -= 1
                step = self._take_next(lane)

    def _take_next(self, lane: _Lane) -> Step | None:
        while self._first(lane) is not None and self._has_room(lane):
            step, spawn = lane.queue.popleft()
            del self._waiting[step]
            if step.state is not RUNNING and step not in self._suspended:
                continue
            lane.running += 1
            self._running += 1
            if spawn is not None:
                spawn(partial(self._leave, lane))
                continue
            self._taken.add(step)
            self._start_worker(lane)
            return step
        if lane.queue:
            self._blocked[lane] = None
        self._start_blocked_lane()
        return None
