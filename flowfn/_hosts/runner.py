"""Where the steps of an attempt run."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Host
from flowfn._engine.lanes import Lanes, leave_thread
from flowfn._engine.perform import perform
from flowfn._engine.scope import Scope
from flowfn._engine.step import HELD, Step
from flowfn._hosts import borrowed
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import (
    LoopHost,
    is_on_loop_of,
    running_asyncio,
    running_host,
    running_token,
)
from flowfn._model.errors import UsageError

if TYPE_CHECKING:
    from flowfn._hosts.on_asyncio import SideLoop

_RECHECK_SECONDS = 0.02


class Runner:
    """Gives each async step a loop, and leaves each sync one to its lane or to its caller."""

    def __init__(self, attempt: Attempt) -> None:
        self._top = attempt.top
        self._lanes = Lanes(attempt, BLOCKING)
        # A sync caller may sit on a loop's thread, as in a notebook.
        is_blocking = attempt.in_flow and attempt.top.host.loop is None
        self._caller_blocks = running_token() if is_blocking else None
        self._side_loops: list[SideLoop] = []
        self._on_loops: set[Step] = set()  # Those that a loop is running, or is about to.

    def launch(self, step: Step) -> None:
        is_direct = step.spec.inline or step.is_root
        if step.spec.is_async:
            host = self._loop_for(step.scope)
            if is_direct or not self._lanes.has_users_limit:
                self._spawn(step, host, None)
            else:
                self._lanes.add(step, partial(self._spawn, step, host))
        elif is_direct:
            self._lanes.for_waiters.add(step)
        else:
            self._lanes.add(step)

    async def join(self, step: Step, host: Host) -> None:
        if host.loop is None:
            self.block(step)
            return
        step.note_awaited()
        if step in self._lanes.for_waiters:
            background.submit(partial(self._lanes.run_here, step, None))
        await host.wait(step)

    def block(self, step: Step, timeout: float | None = None) -> None:
        """Wait on this thread. A step that has not begun is run here, which saves a switch."""
        if step.is_set:
            return
        step.note_awaited()
        here = running_token()
        blocks_loop = here is not None and is_on_loop_of(step.scope)
        if blocks_loop or step.state is HELD:
            if blocks_loop and step.spec.is_async:
                raise _deadlock(step, step)
            step.scope.block_on(step, blocks_loop=blocks_loop)
        may_steal = timeout is None and not step.spec.is_async
        if may_steal and (not blocks_loop or step in self._lanes.for_waiters):
            self._lanes.run_here(step, here)
        if step.is_set:
            return
        if here is None and not (step.spec.inline and step.state is HELD):
            step.block(timeout)
            return
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not step.block(min(_RECHECK_SECONDS, end - time.monotonic())):
            if here is not None:
                for inner in step.with_inner_steps():
                    if inner.spec.is_async and inner.loop_token is here:
                        raise _deadlock(step, inner)
            if time.monotonic() >= end:
                return
            if may_steal:
                self._lanes.run_here(step, here, past_limit=blocks_loop)

    async def wait_aside(self, step: Step, host: Host, signal: Signal, seconds: float) -> None:
        # Under the user's limit, a step that comes back could be one too many.
        is_in_lane = host.loop is None and not (step.spec.inline or step.is_root)
        if is_in_lane and not self._lanes.has_users_limit:
            await leave_thread(signal, seconds)
        else:
            await host.wait(signal, seconds)

    def has_thread(self, step: Step) -> bool:
        return step in self._on_loops or self._lanes.has_thread(step)

    def room(self, threads: int) -> AbstractContextManager[None]:
        return self._lanes.room(threads)

    def close(self) -> None:
        while self._side_loops:
            self._side_loops.pop().close()

    def _spawn(self, step: Step, host: LoopHost, then: Callable[[], None] | None) -> None:
        step.meet_loop(host.token)
        self._on_loops.add(step)
        step.scope.count_cleanups(1)
        if step.scope.host.loop is None and host.token is running_asyncio() and not step.is_root:
            then = borrowed.note_step(
                step.scope, host, then, partial(self._lose_loop, step, "ended")
            )
        work = partial(self._perform_on_loop, step, host, then)
        host.spawn(work, step.context, partial(self._lose_loop, step))

    async def _perform_on_loop(
        self, step: Step, host: LoopHost, then: Callable[[], None] | None
    ) -> None:
        try:
            await perform(step, host)
        finally:
            self._on_loops.discard(step)
            step.scope.count_cleanups(-1)
            if then is not None:
                then()

    def _lose_loop(self, step: Step, event: str = "began") -> None:
        step.scope.attempt.abort(
            UsageError(f"The event loop ended before {step.describe()} {event}.")
        )
        step.scope.count_cleanups(-1)

    def _loop_for(self, scope: Scope) -> LoopHost:
        """The nearest loop that no sync body on the way to it is blocking."""
        here = running_token()
        if isinstance(scope.host, LoopHost) and scope.host.token is here:
            return scope.host
        blocked: list[object] = []
        nearest = [] if here is None else [running_host()]
        while True:
            if isinstance(scope.host, LoopHost):
                nearest.append(scope.host)
            elif scope is not self._top:
                blocked.append(scope.step.loop_token)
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


def _deadlock(step: Step, stuck: Step) -> UsageError:
    name = step.spec.label
    needs = "it" if stuck is step else f"{stuck.spec.label}() inside it"
    return UsageError(
        f"{name}(...).result() would block the event loop that {needs} runs on, for good. "
        f"Write `await {name}(...)` instead."
    )
