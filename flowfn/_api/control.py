"""`control=`: ask a graph or an agent to stop at the next point from which it can go on."""

from __future__ import annotations

from flowfn._lowlevel import AttemptHandle, RunningStep
from flowfn._model.errors import FlowError, GraphBubbleUp
from flowfn._model.events import Event


class GraphDrained(FlowError, GraphBubbleUp):
    """The run stopped as its `RunControl` asked. `invoke(None, config)` continues it."""

    def __init__(self, reason: str = "shutdown") -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The run was drained ({self.reason}). To continue it, invoke it with None."


class RunControl:
    """Give it to `invoke` or `stream` as `control=`. Any thread or signal handler may use it."""

    drain_reason: str | None = None

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None

    def request_drain(self, reason: str = "shutdown") -> None:
        """Let the nodes in flight finish, and begin no further superstep."""
        self.drain_reason = reason


def stop_if_drained(step: RunningStep, control: RunControl) -> None:
    """Pause this step. The run is queued, unless a step beside it has a question to show."""
    if control.drain_reason is not None and step.may_run_again:
        step.attempt.local(_queue_when_paused)
        step.pause()


def _queue_when_paused(attempt: AttemptHandle) -> bool:
    def hear(event: Event) -> None:
        if event.kind == "paused" and not event.path and not event.interrupts:
            attempt.drain()

    attempt.listen(hear)
    return True
