"""The errors and warnings that flowfn raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowfn._model.outcome import Outcome


class FlowError(Exception):
    """The base of flowfn's own errors."""


class UsageError(FlowError, RuntimeError):
    """flowfn was called in a way that cannot work."""


class MissingThread(UsageError, ValueError):
    """A flow that has a checkpointer was invoked with no `thread_id`."""


class LimitExceeded(FlowError, ValueError):
    """A thread id, or the nesting of scopes, is over its limit."""


class UnknownThread(FlowError, LookupError):
    """The checkpointer has no such thread."""


class ThreadConflict(FlowError):
    """The request does not fit what the thread holds: its flow, its arguments or its status."""


class ThreadBusy(FlowError):
    """Another executor has the thread."""


class LeaseLost(ThreadBusy):
    """This executor lost the thread in the middle of an attempt, and recorded nothing more."""


class RunCancelled(FlowError):
    """The run was cancelled, so it has no value."""


class RunPaused(FlowError):
    """The run has no value yet, because it waits. `outcome` says for what."""

    def __init__(self, message: str, outcome: Outcome[Any]) -> None:
        super().__init__(message)
        self.outcome = outcome

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.outcome)


class ReplayMismatch(FlowError):
    """The code no longer makes the calls that the journal recorded. The run is unharmed."""


class InvalidAnswer(FlowError, ValueError):
    """An answer was refused, and the interrupt still waits."""


class AmbiguousAnswer(InvalidAnswer, RuntimeError):
    """Several interrupts wait, and an answer does not say which it is for."""


class InterruptClosed(FlowError):
    """The interrupt no longer waits: it has another answer, timed out or was withdrawn."""


class InterruptTimeout(FlowError, TimeoutError):
    """No answer or message came in time, and there is no default."""


class TaskTimeout(FlowError, TimeoutError):
    """A try of a task or flow took longer than its `timeout`."""


class NodeCancelledError(FlowError):
    """A node raised `asyncio.CancelledError`, though nobody had cancelled it."""

    node: str


class WorkerDied(FlowError):
    """A task's `executor` lost the try, which may or may not have taken effect."""


class TooManyFailures(FlowError):
    """A map stopped at its `max_failures`. The first item's failure is the `__cause__`."""


class StorageError(FlowError):
    """The checkpointer could not be opened, read or written."""


class SerializationError(FlowError):
    """A value cannot be stored, or a stored one cannot be loaded."""


class GraphBubbleUp(BaseException):
    """The base of the exceptions that steer a run and are no failures. Always re-raise one."""


class FlowWarning(UserWarning):
    """The flow runs now, but may not replay."""
