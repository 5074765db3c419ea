"""Keep a try waiting until something outside the run lets it in, and tell when it is out again."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext

from flowfn._concurrency.signal import Signal
from flowfn._engine import maps, retrying, sleeping
from flowfn._engine.host import Ending
from flowfn._engine.scope import BodyWatch
from flowfn._engine.step import Step
from flowfn._lowlevel.handles import Proceed, RunningStep
from flowfn._model.resources import FLOW
from flowfn._runs.polling import Polling

# A parked run must be replayed, so the more steps it has, the longer it first waits in place.
_IN_PLACE, _IN_PLACE_PER_STEP = 1.0, 0.005
_CROWD = (
    50  # A worker keeps only so many waiting runs in its hands, so in a crowd they park sooner.
)
_FIRST_LOOK, _LAST_LOOK = 0.01, 0.5
_UNKNOWN = 1e6  # Seconds.


class Admission:
    """One try's way in: `wait`, and then `enter`."""

    def __init__(self, step: RunningStep) -> None:
        self._scope = step._scope
        self.lease = step._scope.attempt.lease
        self.has_entered = False
        self.is_outlived = False  # Whether code of it still runs, though `enter` has returned.

    async def wait(
        self, signal: Signal, *, may_park: bool, is_costly: bool, lets_others_pass: bool, crowd: int
    ) -> bool:
        """False if the step was dropped or is to park. It holds no thread of its scope's meanwhile,
        and no place in its worker.

        Args:
            is_costly: To park would lose something, so only a long wait does.
            lets_others_pass: Later items of its map may not have to wait for what it waits for.
            crowd: How many steps of this process wait in the same way.
        """
        scope, attempt = self._scope, self._scope.attempt
        if not signal.is_set:
            step = scope.step
            park_at = time.monotonic() + _time_in_place(step, is_costly, crowd)
            may_park = may_park and retrying.may_park(step, _UNKNOWN)
            passed = maps.stepping_aside(step) if lets_others_pass else nullcontext()
            with Polling(scope.host, None) as polling, passed:
                if not await self._wait(signal, polling, park_at if may_park else None):
                    return False
                await polling.finish()
            if self.lease is not None and self.lease.is_stale():
                await scope.host.wait(attempt.tend_lease(), shield=True)
        return not (scope.abandoned or attempt.draining)

    async def _wait(self, signal: Signal, polling: Polling, park_at: float | None) -> bool:
        look = _FIRST_LOOK
        while not signal.is_set:
            left = _UNKNOWN if park_at is None else park_at - time.monotonic()
            is_long = left <= 0
            seconds = _UNKNOWN if is_long else min(left, look) if polling.is_latest else left
            if not await sleeping.wait_for(
                self._scope, signal, seconds, may_park=is_long, aside=True
            ):
                return False
            if not signal.is_set:
                polling.lend_if_idle()
            look = min(2 * look, _LAST_LOOK)
        return True

    async def enter(
        self, proceed: Proceed, on_begun: Callable[[], None], on_over: Callable[[], None]
    ) -> Ending:
        """Run the try. Neither callback may wait.

        Args:
            on_begun: The body begins now. Of one in another process, that is never known.
            on_over: None of its code runs any more, not even a sync body that was left behind.
        """
        watch = self._scope.local(BodyWatch)
        watch.begun.on_set(on_begun)
        self.has_entered = True
        try:
            return await proceed()
        finally:
            self.is_outlived = watch.when_over(on_over)


def _time_in_place(step: Step, is_costly: bool, crowd: int) -> float:
    outer = step
    while not outer.is_root and not is_costly:
        outer = outer.scope.step
        is_costly = outer.spec.tag != FLOW and not outer.spec.is_branch  # It would run again.
    patient = _IN_PLACE / (5 if crowd > _CROWD else 1) + _IN_PLACE_PER_STEP * step.number
    return sleeping.LONGEST_IN_PLACE if is_costly else min(patient, sleeping.LONGEST_IN_PLACE)
