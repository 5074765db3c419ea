"""`timeout=`: a limit on a try's whole time, on its time without progress, or both."""

from __future__ import annotations

import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import Any, Literal

from flowfn._concurrency import background
from flowfn._lowlevel import Ending, Proceed, RunningStep, Spec, as_wrapper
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


def plain_timeout(given: Timeout) -> list[Any]:
    """The fields of its `TimeoutPolicy`, checked, with the durations in seconds."""
    policy: TimeoutPolicy = given if hasattr(given, "run_timeout") else TimeoutPolicy(given)  # type: ignore[assignment]
    check_choice("refresh_on", policy.refresh_on, RefreshOn)
    if policy.run_timeout is None and policy.idle_timeout is None:
        raise UsageError("A TimeoutPolicy needs a run_timeout, an idle_timeout or both.")
    run, idle = policy.run_timeout, policy.idle_timeout
    return [
        None if run is None else to_seconds(run, "timeout="),
        None if idle is None else to_seconds(idle, "idle_timeout="),
        policy.refresh_on,
    ]


def with_timeout(spec: Spec, given: Timeout) -> Spec:
    if given is None:
        return spec
    limit, seconds, refresh_on = plain_timeout(given)
    limit = _NEVER if limit is None else limit
    if seconds is None:
        return replace(spec, timeout=limit)

    def watch(step: RunningStep, proceed: Proceed) -> Awaitable[Ending]:
        return step.local(IdleWatch).over(proceed, seconds, refresh_on)

    return replace(spec, timeout=limit, around=(*spec.around, as_wrapper(watch)))


def idle_watches(step: RunningStep | None) -> list[IdleWatch]:
    """Those that a step's progress counts for: its own, and those of the steps that it lies in."""
    found = []
    while step is not None:
        if step.spec.timeout is not None:
            found.append(step.local(IdleWatch))
        step = step.caller
    return found


def heartbeat(step: RunningStep) -> None:
    for watch in idle_watches(step):
        watch.note_progress(is_heartbeat=True)


class IdleWatch:
    """Times out a try that makes no progress."""

    def __init__(self, step: RunningStep) -> None:
        self._step = step
        self._progressed = time.monotonic()
        self._needs_heartbeat = self._fired = False

    def note_progress(self, *, is_heartbeat: bool) -> None:
        if is_heartbeat or not self._needs_heartbeat:
            self._progressed = time.monotonic()

    async def over(self, proceed: Proceed, seconds: float, refresh_on: RefreshOn) -> Ending:
        self._seconds, self._needs_heartbeat = seconds, refresh_on == "heartbeat"
        self._timer = background.after(seconds, self._check)
        ending = await proceed()
        self._timer.cancel()
        if self._fired and isinstance(ending.error, TaskTimeout):
            ending.error.args = (f"{self._step.about()} made no progress for {seconds} s.",)
        return ending

    def _check(self) -> None:
        if not self._step.is_going_on:
            return
        if (left := self._progressed + self._seconds - time.monotonic()) > 0:
            self._timer = background.after(left, self._check)
        else:
            self._fired = True
            self._step.time_out()
