"""A sleep waits in place while that is cheap or of use, and otherwise parks the run."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Container
from functools import partial

from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._engine import waits
from flowfn._engine.attempt import Attempt
from flowfn._engine.catching_up import has_just_ended
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.scope import OPEN, BodyWatch, Scope
from flowfn._engine.step import RUNNING, Step
from flowfn._model import clock

LONGEST_IN_PLACE = 30.0
_FIRST_LOOK, _LAST_LOOK = 0.01, 0.5
_TIME_TO_BEGIN = 0.03  # A step that has not begun would seem to have nothing to do.


async def sleep(scope: Scope, host: Host, *, blocks_loop: bool = False) -> Ending:
    """The body of a sleep's step."""
    step, attempt = scope.step, scope.attempt
    wake_at = waits.first_called(step) + step.args[0]
    if step.entry is not None:
        step.note_moment(wake_at)
    if await wait_until(step, host, wake_at, attempt.stores, blocks_loop):
        return Ending()
    scope.ask(waits.timer(step, wake_at))
    return Ending(error=Pause())


async def wait_until(
    step: Step, host: Host, wake_at: float, may_park: bool, blocks_loop: bool
) -> bool:
    """False if the step is to park. If it blocks their loop, other steps gain nothing by a wait."""
    attempt = step.scope.attempt
    if step.entry is not None and wake_at <= step.started:
        step.note_moment(wake_at)
        await give_way(step, host, wake_at - attempt.backlog.first)
    left = wake_at - clock.current.now()
    is_long = left > LONGEST_IN_PLACE and may_park
    if left <= 0:
        return True
    if is_long and (blocks_loop or _is_alone(step)):
        return False
    await attempt.make_durable(host)
    left = max(0, wake_at - clock.current.now())
    seconds = left if is_long else clock.current.real_wait(left)
    return await wait_in_place(step, host, seconds, is_long=is_long)


async def wait_in_place(step: Step, host: Host, seconds: float, *, is_long: bool = False) -> bool:
    """True if the time has passed. False if the step was dropped, or is to park."""
    attempt = step.scope.attempt
    return await attempt.top.local(_Sleepers, attempt).wait(step, host.wait, seconds, is_long)


async def wait_for(
    scope: Scope, signal: Signal, seconds: float, *, may_park: bool, aside: bool = False
) -> bool:
    """Wait in place for the signal, or for so long. False if the step was dropped, or is to park.

    With `may_park`, that is so once all else in the attempt only waits. With `aside`, it waits
    for room under a limit, and a sync step may give up its thread and go on in another.
    """
    step, host, attempt = scope.step, scope.host, scope.attempt
    if may_park and not signal.is_set and (step.blocks_loop(host) or _is_alone(step)):
        return False
    wait = partial(attempt.runner.wait_aside, step, host) if aside else host.wait
    sleepers = attempt.top.local(_Sleepers, attempt)
    return await sleepers.wait(step, wait, seconds, may_park, signal, wants_room=aside)


async def give_way(step: Step, host: Host, lateness: float) -> None:
    """Let an earlier event act: until the step is cancelled, or the others have nothing to do."""
    backlog = step.scope.attempt.backlog
    if backlog.time_to_give(lateness) <= 0 or step.blocks_loop(host) or _is_timed(step):
        return
    # Twice, as a body seems to have nothing to do between the end of a step and its next move.
    for _ in range(2):
        await wait_in_place(step, host, _TIME_TO_BEGIN)
        await wait_in_place(step, host, max(0, backlog.time_to_give(lateness)), is_long=True)
    if step.state is RUNNING:
        backlog.clear()


def only_waits(attempt: Attempt, waiting: Container[Step]) -> bool:
    """Whether each step is one of these, sleeps, or waits for its inner steps or for a thread."""
    sleepers = attempt.top.local(_Sleepers, attempt)

    def is_idle(step: Step) -> bool:
        if step.state is not RUNNING or step.inner is None or step in sleepers:
            return True
        return (step in waiting or bool(step.inner.active)) and all(map(is_idle, step.inner.active))

    with attempt.lock:
        return is_idle(attempt.root)


def _is_timed(step: Step) -> bool:
    """Whether a wait of this step would count against the `timeout` of one around it."""
    return not step.is_root and (step.scope.timeout is not None or _is_timed(step.scope.step))


def _holds_room(step: Step) -> bool:
    """Whether it lies in a step with a limit, which would give up its place if it paused."""
    while not step.is_root and not step.scope.step.is_root:
        if step.scope.local_if_made(BodyWatch) is not None:
            return True
        step = step.scope.step
    return False


def _is_alone(step: Step) -> bool:
    with step.scope.attempt.lock:
        while not step.is_root:
            if not (step.spec.inline and step.is_awaited) or len(step.scope.active) > 1:
                return False
            step = step.scope.step
    return True


class _Lulls(dict[int, float]):
    """When a scope's steps were first seen to do no work, by the number of its calls so far."""


def _may_call_more(scope: Scope) -> bool:
    """Whether its body has yet to wait, and so may start a step that races those which would park.

    There is a limit, as the body may be waiting for them in a way that we cannot see.
    """
    if scope.phase is not OPEN or scope.paused:
        return False
    if any(step.is_awaited for step in (*scope.active, *scope.parked, *scope.held)):
        return False
    now = time.monotonic()
    return now - scope.local(_Lulls).setdefault(scope.calls, now) < LONGEST_IN_PLACE


class _Sleepers:
    """The steps of an attempt that wait in place: to sleep, to be retried or to keep to a rate.

    A long wait is among them while other steps work, so that it can win a race with them. But
    it keeps no place from steps that only wait for room, as its child may be in line with them.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._wakes: dict[Step, Signal] = {}
        self._long: set[Step] = set()
        self._wanting_room: set[Step] = set()
        self._look: background.Timer | None = None
        attempt.drained.on_set(self._wake_all)

    def __contains__(self, step: Step) -> bool:
        return step in self._wakes

    async def wait(
        self,
        step: Step,
        wait: Callable[[Signal, float], Awaitable[None]],
        seconds: float,
        is_long: bool,
        signal: Signal | None = None,
        wants_room: bool = False,
    ) -> bool:
        wake, signal = Signal(), signal or Signal()
        with self._attempt.lock:
            if self._attempt.draining:
                return False
            self._wakes[step] = wake
            if wants_room:
                self._wanting_room.add(step)
            if is_long:
                self._long.add(step)
                self._look = self._look or self._look_after(_FIRST_LOOK)
        step.on_set(wake.set)
        signal.on_set(wake.set)
        try:
            await wait(wake, seconds)
        finally:
            step.forget(wake.set)
            signal.forget(wake.set)
            with self._attempt.lock:
                del self._wakes[step]
                self._long.discard(step)
                self._wanting_room.discard(step)
        return not wake.is_set or (signal.is_set and step.state is RUNNING)

    def _wake_all(self) -> None:
        for wake in list(self._wakes.values()):
            wake.set()

    def _look_after(self, delay: float) -> background.Timer:
        def look() -> None:
            root = self._attempt.root
            with self._attempt.lock:
                self._look = None
                if not self._long:
                    return
                loops = _stopped_loops(root)
                if self._does_no_work(root, self._long, loops):
                    self._wake_all()
                    return
                self._look = self._look_after(min(2 * delay, _LAST_LOOK))
                waiting = self._long | self._wanting_room
                if self._wanting_room and self._does_no_work(root, waiting, loops):
                    for wake in [self._wakes[step] for step in self._long if _holds_room(step)]:
                        wake.set()

        return background.after(delay, look)

    def _does_no_work(self, step: Step, idle: set[Step], stopped_loops: list[object]) -> bool:
        if step in idle:
            return True
        is_stopped = step.spec.is_async and step.loop_token in stopped_loops
        if not is_stopped and (step.state is not RUNNING or step in self._wakes):
            return False
        inner = step.inner
        if inner is None:  # It waits for a thread or for its turn, which a sleeper may be holding.
            is_taken = not is_stopped and self._attempt.runner.has_thread(step)
            return not (is_taken or has_just_ended(step))
        able = [each for each in inner.active if each.state is RUNNING or not is_stopped]
        if not all(self._does_no_work(each, idle, stopped_loops) for each in able):
            inner.local(_Lulls).clear()
            return False
        return is_stopped or (bool(able) and not _may_call_more(inner))


def _stopped_loops(root: Step) -> list[object]:
    """The event loops that stand still until a sync step ends or pauses."""
    return [
        step.scope.step.loop_token
        for step in root.with_inner_steps()
        if step.state is RUNNING and step.scope.gate is not None and not step.is_root
        if not (step.spec.is_async or step.gated) and step.batch is None
    ]
