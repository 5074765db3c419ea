"""Wait for another thread. A run that does so lends its place in the worker meanwhile."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from flowfn._concurrency.signal import Signal
from flowfn._engine import sleeping
from flowfn._engine.host import Host
from flowfn._engine.scope import Scope, current_scope
from flowfn._engine.step import Step
from flowfn._hosts.loops import running_token
from flowfn._model.records import Run, Status

_FIRST_POLL, _LAST_POLL = 0.005, 0.25
_BETWEEN_LOOKS = 0.02  # A look at an attempt visits each of its steps, and all of them may poll.


class WorkersPlace(NamedTuple):
    """What a run may do with its share of its worker's concurrency."""

    ask_for: Callable[[Run], None]
    """Have the worker take this run before others."""
    lend: Callable[[], None]
    take_back: Callable[[], None]
    """Be counted again, even if the worker is full."""
    wait_for_room: Callable[[], Signal]
    """Get a signal for when it has its place within the worker's concurrency again."""


current_place: ContextVar[WorkersPlace | None] = ContextVar("flowfn_place", default=None)


class _Waiters:
    """The steps of one attempt that wait for other threads."""

    def __init__(self) -> None:
        self.steps: dict[_Lender, Step] = {}
        self.next_look = 0.0
        self.latest: _Lender | None = None
        self.returning: set[_Lender] = set()  # Their waits are over, and they wait for room.


class _Lender:
    """A wait inside a run that a worker executes."""

    def __init__(self, scope: Scope, place: WorkersPlace, host: Host) -> None:
        self.place = place
        # The other steps on that loop stand still, and so may the runs that hold the places.
        self.blocks_loop = host.loop is None and running_token() is not None
        self._step, self._attempt = scope.step, scope.attempt
        self._waiters = scope.attempt.top.local(_Waiters)

    def begin(self) -> None:
        self._waiters.steps[self] = self._step
        self._waiters.latest = self

    @property
    def is_latest(self) -> bool:
        return self._waiters.latest is self or self._waiters.latest not in self._waiters.steps

    def lend_if_idle(self) -> None:
        waiters = self._waiters
        if time.monotonic() < waiters.next_look or waiters.returning:
            return
        waiters.next_look = time.monotonic() + _BETWEEN_LOOKS
        steps = set(waiters.steps.copy().values())
        if self.blocks_loop or sleeping.only_waits(self._attempt, steps):
            self.place.lend()
        else:
            self.place.take_back()

    def wait_for_room(self) -> Signal:
        self._waiters.returning.add(self)
        return self.place.wait_for_room()

    def end(self) -> None:
        del self._waiters.steps[self]
        self._waiters.returning.discard(self)
        self.place.take_back()


class Polling:
    """One wait: `rest` between the reads, and `finish` once what was waited for has come.

    A wait that is left in another way, as at its timeout, goes on without waiting for room.
    """

    def __init__(self, host: Host, timeout: float | None) -> None:
        self._host = host
        self._end = time.monotonic() + (math.inf if timeout is None else timeout)
        self._delay = _FIRST_POLL
        scope, place = current_scope.get(), current_place.get()
        self._lender = None if scope is None or place is None else _Lender(scope, place, host)

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def __enter__(self) -> Polling:
        if self._lender is not None:
            self._lender.begin()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lender is not None:
            self._lender.end()

    @property
    def is_latest(self) -> bool:
        """Whether it has a place to lend, and no later wait of the attempt sees to that."""
        return self._lender is not None and self._lender.is_latest

    def lend_if_idle(self) -> None:
        if self._lender is not None:
            self._lender.lend_if_idle()

    async def rest(self, run: Run, status: Status) -> None:
        if self._lender is not None:
            if status in ("queued", "crashed") and run.due is not None:
                self._lender.place.ask_for(run)
            if self._delay > _FIRST_POLL:  # At first, the caller may be about to start more steps.
                self._lender.lend_if_idle()
        await self._host.wait(Signal(), min(self._delay, self.left))
        self._delay = min(1.5 * self._delay, _LAST_POLL)

    async def finish(self) -> None:
        if self._lender is not None and not self._lender.blocks_loop:
            timeout = None if self._end == math.inf else max(0, self.left)
            await self._host.wait(self._lender.wait_for_room(), timeout)
