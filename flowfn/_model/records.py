"""What a checkpointer holds: runs, the records of their journals, waits and messages."""

# No `from __future__ import annotations`: a named tuple would compile each of them at import.
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, Literal, NamedTuple

Status = Literal[
    "queued", "running", "paused", "sleeping", "done", "failed", "cancelled", "crashed"
]

FORMAT: Final = 2
"""The storage format that this version writes."""

ROOT: Final = b""
"""The key of the step that is the flow itself."""
TOP: Final = b"\0"
"""The key of the scope that calls the flow."""
CONTINUED: Final = "continued as new"
UNDO_PENDING: Final = "pending"
CANCELLING: Final = "cancelled:"
MESSAGES: Final = "messages"
"""In the detail of a step of an agent or a graph, the view of the messages that it wrote."""
FOR_UNDO: Final = "undo"
"""The key in the row of a child that an undo call has spawned."""
EVALUATION: Final = "flowfn.evaluate"
"""The flow whose runs are evaluations."""
IN_EVALUATION: Final = " (evaluation)"
"""Ends the flow's name in the run of a case and in its children, so none passes for a real run."""

# The kinds of record. The numbers are part of the storage format.
STARTED: Final = 1
DONE: Final = 2
FAILED: Final = 3
CANCELLED: Final = 4  # Outranks a result that the scope never saw.
RETRIED: Final = 5  # Its detail says until when the next try waits.
REOPENED: Final = 6  # Takes back a failure or a cancellation, and the retries that were spent.
VOIDED: Final = 7  # Takes back the whole step.
ARMED: Final = 8  # The body of an `at_most_once` step may be running.
DISARMED: Final = 9
UNFINISHED: Final = 10  # Takes back any ending, as a step inside it was voided.
ACCEPTED: Final = 11  # The user let a mismatch with it pass. The detail may give it a second key.
NOTED: Final = 12  # Its detail is about the run as a whole.


class Record(NamedTuple):
    """One row of a journal. Only a step's first record has `name`, `call`, `args` and `began`."""

    seq: int
    kind: int
    step: bytes
    scope: bytes
    at: float
    name: str | None = None
    call: bytes | None = None  # The fingerprint of the arguments, then a hint for each.
    args: str | None = None
    began: int | None = None  # Its start's place in the journal, even if that has no row.
    batch: int | None = None  # Which `map` of its scope it is an item of.
    value: bytes | None = None
    preview: str | None = None
    took: float | None = None
    tries: int | None = None
    detail: str | None = None  # JSON, for what few steps have.
    changes: bytes | None = None  # What the step changed in its arguments.


as_record: Callable[[Iterable[Any]], Record] = partial(tuple.__new__, Record)
"""From all of its fields. Three times as fast as calling the class."""


@dataclass(slots=True)
class Run:
    """One execution of a flow on a thread, over all of its attempts."""

    uid: str
    thread: str
    flow: str
    call: bytes
    args: str
    created: float
    updated: float
    status: Status = "queued"
    current: bool = True  # The thread's first unfinished run, or else its last.
    labels: dict[str, str] = field(default_factory=dict)
    summary: str | None = None  # A preview of its result, error or question.
    token: str | None = None  # The lease's fencing token.
    holder: str | None = None
    due: float | None = None  # When a worker should take it. While it runs: the lease's end.
    wake_at: float | None = None  # When its sleep, its timeout or its delay ends.
    crashes: int = 0
    parent: int | None = None  # The run whose saved value is this one's `previous`.
    is_continuation: bool = False  # It was begun by `continue_as_new`, and has its origin's call.
    notes: str | None = None  # JSON that belongs to whoever started the run.
    depth: int = 0  # How many starts and ends of runs lead up to it, on its branch.
    format: int = FORMAT  # The format that it began under, whose rules it keeps to its end.
    module: str | None = None  # The module of the flow's function.
    defaults: str | None = None  # JSON about the defaults of the flow's parameters.
    scratch: str | None = None  # The path of its scratch folder, once it has one.
    priority: int = 0
    deadline: float | None = None  # When it is cancelled, unless it has ended or failed.
    rollback: str | None = None  # `UNDO_PENDING`; once cancelled there, `CANCELLING` and why.
    spawned_by: str | None = None  # The thread of its parent, if it is a child.
    has_children: bool = False
    id: int = 0

    @property
    def is_cancelling(self) -> bool:
        """Whether it was cancelled inside a rollback block, and goes on only to undo."""
        return self.rollback not in (None, UNDO_PENDING)

    @property
    def is_in_family(self) -> bool:
        return bool(self.has_children) or self.spawned_by is not None

    @property
    def is_of_evaluation(self) -> bool:
        return self.flow == EVALUATION or self.flow.endswith(IN_EVALUATION)

    @property
    def was_continued(self) -> bool:
        """Whether it ended by `continue_as_new`, and so has no value."""
        return self.status == "done" and self.summary == CONTINUED

    @property
    def finished(self) -> bool:
        """Whether it is over for good. A failed run is not, as it can be continued."""
        return self.status in ("done", "cancelled")

    @property
    def is_delayed(self) -> bool:
        return self.status == "queued" and self.wake_at is not None

    @property
    def is_parked(self) -> bool:
        """Whether it waits to be woken. One that waits only for limits and timers is "queued"."""
        is_held_back = self.status == "queued" and self.current and self.due is None
        return is_held_back or self.status in ("paused", "sleeping")

    @property
    def alarm(self) -> float | None:
        """When a worker must see to it, even one with no room: to cancel it, or to queue it."""
        if self.finished or self.status == "failed":
            return None
        is_queued_then = self.current and (self.is_delayed or self.priority != 0)
        times = self.deadline, self.wake_at if is_queued_then else None
        return min((time for time in times if time is not None), default=None)

    def place_in_queue(self, since: float) -> float:
        """Its `due` if it is queued at that time. A step of priority is a lead of 136 years."""
        return since - self.priority * 2.0**32


class Result(NamedTuple):
    value: bytes  # What the run returned, or the error that it failed with.
    saved: bytes | None = None  # What the next run gets as `previous`, if that is not `value`.
    view: str | None = None  # What it returned as a stored `View`, for those who load no value.


WaitKind = Literal["interrupt", "sleep", "receive", "child", "limit"]
WaitState = Literal["open", "answered", "expired", "withdrawn"]


@dataclass(slots=True)
class Wait:
    """What a step waits for, and the mailbox in which it arrives without a lease."""

    id: str
    step: bytes
    began: int
    kind: WaitKind
    key: str | None  # An interrupt's key, or a topic.
    path: str  # JSON: the name and id of each task that it lies in, outermost first.
    deadline: float | None
    preview: str
    question: bytes | None = None
    schema: str | None = None  # JSON Schema, for those who lack the user's code.
    schema_type: bytes | None = None
    state: WaitState = "open"
    answer: bytes | None = None
    answer_print: bytes | None = None
    answered_by: str | None = None
    answered_at: float | None = None
    continued: int = 0
    """After how many of its step's failures a child was last continued. -1: its parent failed."""
    asked_at: float | None = None
    shown: str | None = None  # The question as a stored `View`.
    refusal: str | None = None  # JSON: the last `answer` that the flow refused, `by` and `why`.


STANDING: Final = 2
"""The highest state in which a ticket of a limit waits."""

# The states of a message. A spent one has only its name left, which so stays taken.
WAITING: Final = 0
SPENT: Final = 1
HELD: Final = 2  # The thread's current run has received it.


class Message(NamedTuple):
    id: int
    topic: str
    value: bytes
    at: float
    received: int = WAITING
    receipt: str | None = None  # JSON: which step has it, or has given it back.
