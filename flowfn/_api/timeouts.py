"""`timeout=`: a limit on a try's whole time, on its time without progress, or both."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal

from flowfn._concurrency import crew
from flowfn._engine.host import Ending
from flowfn._engine.scope import Scope
from flowfn._engine.spec import Spec
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import TaskTimeout, UsageError
from flowfn._model.policies import check_choice

RefreshOn = Literal["auto", "heartbeat"]

_NEVER = 1e9  # Seconds. Only a step with a timeout runs where it can be left behind.


@dataclass(frozen=True)
class TimeoutPolicy:
    """How long one try may take: in all, and without progress.

    Progress is a call of `get_runtime().heartbeat()`. Under `refresh_on="auto"` it is also a write
    to the stream, or a token from a chat model that is streamed.
    """

    run_timeout: Duration | None = None
    idle_timeout: Duration | None = None
    refresh_on: RefreshOn = "auto"


Timeout = TimeoutPolicy | Duration | None


def with_timeout(spec: Spec, given: Timeout) -> Spec:
    if given is None:
        return spec
    policy: TimeoutPolicy = given if hasattr(given, "run_timeout") else TimeoutPolicy(given)  # type: ignore[assignment]
    check_choice("refresh_on", policy.refresh_on, RefreshOn)
    if policy.run_timeout is None and policy.idle_timeout is None:
        raise UsageError("A TimeoutPolicy needs a run_timeout, an idle_timeout or both.")
    limit = _NEVER if policy.run_timeout is None else to_seconds(policy.run_timeout, "timeout=")
    if policy.idle_timeout is None:
        return replace(spec, timeout=limit)
    seconds = to_seconds(policy.idle_timeout, "idle_timeout=")

    def watch(scope: Scope, proceed: Callable[[], Awaitable[Ending]]) -> Awaitable[Ending]:
        return _IdleWatch(scope, seconds, policy.refresh_on).over(proceed)

    return replace(spec, timeout=limit, around=(*spec.around, watch))


def note_progress(scope: Scope, *, is_heartbeat: bool = False) -> None:
    """A step's progress is also that of the steps that it lies in."""
    while scope is not scope.attempt.top:
        watch = None if scope.step.spec.timeout is None else scope.memo.get(_IdleWatch)
        if watch is not None and (is_heartbeat or watch.refresh_on == "auto"):
            watch.progressed = time.monotonic()
        scope = scope.step.scope


class _IdleWatch:
    def __init__(self, scope: Scope, seconds: float, refresh_on: RefreshOn) -> None:
        self.refresh_on = refresh_on
        self.progressed = time.monotonic()
        self._scope = scope
        self._seconds = seconds
        self._fired = False

    async def over(self, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        self._scope.memo[_IdleWatch] = self
        self._timer = crew.after(self._seconds, self._check)
        ending = await proceed()
        self._timer.cancel()
        if self._fired and isinstance(ending.error, TaskTimeout):
            about = self._scope.step.about()
            ending.error.args = (f"{about} made no progress for {self._seconds} s.",)
        return ending

    def _check(self) -> None:
        scope = self._scope
        with scope.attempt.lock:
            if scope.closed or scope.paused:
                return
            if (left := self.progressed + self._seconds - time.monotonic()) > 0:
                self._timer = crew.after(left, self._check)
            else:
                self._fired = True
                scope.abandon()
