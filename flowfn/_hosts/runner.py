"""Where the steps of an attempt run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._concurrency import crew
from flowfn._concurrency.signal import run_now
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Host
from flowfn._engine.perform import perform
from flowfn._engine.scope import Scope
from flowfn._engine.step import HELD, RUNNING, Step
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import LoopHost, is_on_loop_of, running_host, running_token
from flowfn._model.errors import UsageError

if TYPE_CHECKING:
    from flowfn._hosts.on_asyncio import SideLoop

THREADS = 32
_RECHECK_SECONDS = 0.02

# A step's `place` is one of these until it begins. Then it is the token of the loop that it runs
# on, if it is async, or that it blocks, if it is sync.
_IN_LANE, _FOR_WAITER = object(), object()


class _Lane:
    """A scope's steps that wait for their turn. One may always run, so nesting cannot deadlock."""

    __slots__ = ("is_summoning", "queue", "running")

    def __init__(self) -> None:
        self.queue: deque[tuple[Step, LoopHost | None]] = deque()
        self.running = 0
        self.is_summoning = False

    def has_work(self) -> bool:
        queue = self.queue
        while queue and queue[0][0].place is not _IN_LANE:
            queue.popleft()
        return bool(queue)

    def give_up(self, step: Step) -> bool:
        """Let go of a step that is in the queue, if it is the next."""
        is_next = self.queue[0][0] is step or (self.has_work() and self.queue[0][0] is step)
        if is_next:
            self.queue.popleft()
        return is_next


class Runner:
    def __init__(self, attempt: Attempt) -> None:
        self._lock = attempt.lock
        self._top = attempt.top
        self._limits_async = attempt.settings.max_concurrency is not None
        self._limit = attempt.settings.max_concurrency or THREADS
        # A sync caller may sit on a loop's thread, as in a notebook.
        is_blocking = attempt.in_flow and attempt.top.host.loop is None
        self._caller_blocks = running_token() if is_blocking else None
        self._running = 0
        self._starved: dict[_Lane, None] = {}
        self._side_loops: list[SideLoop] = []

    def launch(self, step: Step) -> None:
        scope, spec = step.scope, step.spec
        is_direct = spec.inline or scope is self._top
        host = None
        if spec.is_async:
            host = self._loop_for(scope)
            if is_direct or not self._limits_async:
                self._spawn(step, host, None)
                return
        elif is_direct:
            step.place = _FOR_WAITER
            return
        if scope.lane is None:
            scope.lane = _Lane()
        lane: _Lane = scope.lane
        step.place = _IN_LANE
        lane.queue.append((step, host))
        if scope.gate is not None:
            self._summon(lane)
        elif not lane.is_summoning:
            # The caller will most likely wait for it next, and then run it itself.
            lane.is_summoning = True
            crew.offer(partial(self._summon_later, lane))

    async def join(self, step: Step, host: Host) -> None:
        if host.loop is None:
            self.block(step)
            return
        if step.place is _FOR_WAITER:
            crew.submit(partial(self._steal, step, None))
        await host.wait(step)

    def block(self, step: Step, timeout: float | None = None) -> None:
        """Wait on this thread. A step that has not begun is run here, which saves a switch."""
        if step.is_set:
            return
        scope, here = step.scope, running_token()
        blocks_loop = here is not None and is_on_loop_of(scope)
        if blocks_loop and step.spec.is_async:
            raise _deadlock(step, step)
        if blocks_loop or step.state is HELD:
            scope.block_on(step, blocks_loop=blocks_loop)
        may_steal = timeout is None and not step.spec.is_async
        if may_steal and (not blocks_loop or step.place is _FOR_WAITER):
            self._steal(step, here)
        if step.is_set:
            return
        if here is None and not (step.spec.inline and step.state is HELD):
            step.block(timeout)
            return
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not step.block(min(_RECHECK_SECONDS, end - time.monotonic())):
            if here is not None and (stuck := self._find_on_loop(step, here)):
                raise _deadlock(step, stuck)
            if time.monotonic() >= end:
                return
            if may_steal:
                self._steal(step, here, past_limit=blocks_loop)

    @contextmanager
    def room(self, threads: int) -> Iterator[None]:
        more = 0 if self._limits_async or threads <= THREADS else threads
        with self._lock:
            self._limit += more
        try:
            yield
        finally:
            with self._lock:
                self._limit -= more

    def close(self) -> None:
        while self._side_loops:
            self._side_loops.pop().close()

    # Threads

    def _steal(self, step: Step, here: Any, *, past_limit: bool = False) -> None:
        with self._lock:
            lane = step.scope.lane if step.place is _IN_LANE else None
            # Only in its turn: a step may wait for an earlier one, which must have begun by then.
            if lane is not None and (past_limit or (self._has_room(lane) and lane.give_up(step))):
                self._count(lane, 1)
                step.place = here
            elif step.place is _FOR_WAITER:
                step.place = here
            else:
                return
        try:
            step.context.run(run_now, perform(step, BLOCKING))
        finally:
            if lane is not None:
                self._leave(lane)

    def _has_room(self, lane: _Lane) -> bool:
        return self._running < self._limit or not lane.running

    def _count(self, lane: _Lane, change: int) -> None:
        lane.running += change
        self._running += change

    def _leave(self, lane: _Lane) -> None:
        with self._lock:
            self._count(lane, -1)
            if lane.queue:
                self._summon(lane)
            if self._starved:
                self._feed_starved()

    def _feed_starved(self) -> None:
        if self._starved and self._running < self._limit:
            self._summon(self._starved.popitem()[0])

    def _summon_later(self, lane: _Lane) -> bool:
        with self._lock:
            lane.is_summoning = False
            self._summon(lane)
            return lane.has_work()

    def _summon(self, lane: _Lane) -> None:
        """Call one more thread. It calls the next, if there is more to do by then."""
        if lane.is_summoning or not lane.has_work():
            return
        if self._has_room(lane):
            lane.is_summoning = True
            crew.submit(partial(self._serve, lane))
        else:
            self._starved[lane] = None

    def _serve(self, lane: _Lane) -> None:
        with self._lock:
            lane.is_summoning = False
            step = self._next(lane)
        while step is not None:
            step.context.run(run_now, perform(step, BLOCKING))
            with self._lock:
                self._count(lane, -1)
                step = self._next(lane)

    def _next(self, lane: _Lane) -> Step | None:
        while lane.has_work() and self._has_room(lane):
            step, host = lane.queue.popleft()
            step.place = None
            if step.state is not RUNNING:
                continue
            self._count(lane, 1)
            if host is not None:
                self._spawn(step, host, lane)
                continue
            self._summon(lane)
            return step
        if lane.queue:
            self._starved[lane] = None
        self._feed_starved()
        return None

    # Loops

    def _spawn(self, step: Step, host: LoopHost, lane: _Lane | None) -> None:
        step.place = host.token
        step.scope.count_loose_end(1)
        work = partial(self._perform_on_loop, step, host, lane)
        host.spawn(work, step.context, partial(self._lose_loop, step))

    async def _perform_on_loop(self, step: Step, host: LoopHost, lane: _Lane | None) -> None:
        try:
            await perform(step, host)
        finally:
            step.scope.count_loose_end(-1)
            if lane is not None:
                self._leave(lane)

    def _lose_loop(self, step: Step) -> None:
        step.scope.attempt.abort(
            UsageError(f"The event loop ended before {step.describe()} began.")
        )
        step.scope.count_loose_end(-1)

    def _loop_for(self, scope: Scope) -> LoopHost:
        """The nearest loop that no sync body on the way to it is blocking."""
        here = running_token()
        if isinstance(scope.host, LoopHost) and scope.host.token is here:
            return scope.host
        blocked = []
        nearest = [] if here is None else [running_host()]
        while True:
            if isinstance(scope.host, LoopHost):
                nearest.append(scope.host)
            elif scope is not self._top:
                blocked.append(scope.step.place)
            else:
                blocked.append(self._caller_blocks)
            if scope is self._top:
                break
            scope = scope.step.scope
        for host in (*nearest, *(side.host for side in self._side_loops)):
            if host.token not in blocked:
                return host
        from flowfn._hosts.on_asyncio import SideLoop

        self._side_loops.append(SideLoop())
        return self._side_loops[-1].host

    def _find_on_loop(self, step: Step, token: Any) -> Step | None:
        with self._lock:
            pending = [step]
            while pending:
                step = pending.pop()
                if step.spec.is_async and step.place is token:
                    return step
                pending += step.inner.active if step.inner else ()
        return None


def _deadlock(step: Step, stuck: Step) -> UsageError:
    name = step.spec.label
    needs = "it" if stuck is step else f"{stuck.spec.label}() inside it"
    return UsageError(
        f"{name}(...).result() would block the event loop that {needs} runs on, for good. "
        f"Write `await {name}(...)` instead."
    )
