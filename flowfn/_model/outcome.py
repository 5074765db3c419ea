"""What users are told about a run, its questions and the step that is running."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from flowfn._model.errors import RunCancelled, RunPaused, ThreadConflict
from flowfn._model.records import Run, Status

T_co = TypeVar("T_co", covariant=True)


_ROLLS_BACK = "cancelled, and yet to roll back"

# Deadlines that mean "never" would overflow a datetime.
_LAST_DAY = datetime(9999, 12, 30, tzinfo=timezone.utc).timestamp()


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(max(timestamp, 0), _LAST_DAY), timezone.utc)


def iso(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat()


@dataclass(frozen=True)
class Interrupt:
    """A question that a run waits on. Pass it, its `id` or its `key` as `to=` to answer it."""

    value: Any
    id: str = ""
    response_schema: dict[str, Any] | None = None
    """The JSON Schema that an answer must fit."""
    key: str | None = None
    deadline: datetime | None = None


@dataclass(frozen=True)
class CurrentStep:
    """The step that is running."""

    id: str
    """The same at every try and attempt: the idempotency key to give outside services."""
    name: str
    attempt: int
    """Which try this is, from 1. It counts failures, not crashes or pauses."""
    thread_id: str | None
    run_id: str


class Outcome(Generic[T_co]):
    """Where a run stands. Stored values are loaded only when they are asked for."""

    parent: str | None = None
    """The id of the thread that spawned it."""
    _load_children: Callable[[], tuple[Outcome[Any], ...]] = tuple
    _load_details: Callable[[], dict[str, Any]] = dict

    def __init__(
        self,
        run: Run,
        status: Status,
        load_result: Callable[[], Any],
        load_interrupts: Callable[[], tuple[Interrupt, ...]],
        load_children: Callable[[], tuple[Outcome[Any], ...]] = tuple,
        load_details: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.thread_id: str = run.thread
        self.run_id: str = run.uid
        self.flow: str = run.flow
        self.status: Status = status
        self.labels: Mapping[str, str] = run.labels
        self.summary: str | None = run.summary or (_ROLLS_BACK if run.is_cancelling else None)
        """A preview of the value, the error or the first question."""
        self.created_at: datetime = to_datetime(run.created)
        self.updated_at: datetime = to_datetime(run.updated)
        self.wake_at: datetime | None = None if run.wake_at is None else to_datetime(run.wake_at)
        self.priority: int = run.priority
        self.deadline: datetime | None = None if run.deadline is None else to_datetime(run.deadline)
        self._load_result = load_result
        self._load_interrupts = load_interrupts
        self.parent, self._load_children = run.spawned_by, load_children
        self._load_details = load_details

    @property
    def value(self) -> T_co:
        """What the flow returned. Unless the run is done, this raises an error that says why."""
        if self.status == "done":
            return cast("T_co", self._result)
        if self.error is not None:
            raise self.error
        about = f"Thread {self.thread_id!r} has no value"
        if self.status == "cancelled":
            why = f" ({self.summary})" if self.summary else ""
            raise RunCancelled(f"{about}: its run was cancelled{why}. Begin another with start().")
        if self.status == "paused":
            advice = "Answer with resume(value)" if self.interrupts else "Send it a message"
            if not self.interrupts and self.children:
                advice = "The outcome's `children` say what they wait for"
            raise RunPaused(f"{about} yet: it waits for {self.summary}. {advice}.", self)
        if self.status == "sleeping":
            raise RunPaused(f"{about} yet: it sleeps until {self.wake_at}. Then resume() it.", self)
        if self.status == "queued" and self.summary:
            raise ThreadConflict(f"{about} yet: it is {self.summary}. wait() for it.")
        advice = "wait() for it" if self.status == "running" else "resume() it"
        raise ThreadConflict(f"{about} yet: its status is {self.status!r}, so {advice}.")

    @property
    def error(self) -> BaseException | None:
        """The exception that the run failed with."""
        return cast(BaseException, self._result) if self.status == "failed" else None

    @cached_property
    def interrupts(self) -> tuple[Interrupt, ...]:
        """The questions that wait for an answer, in the order in which they were asked."""
        return self._load_interrupts()

    @cached_property
    def children(self) -> tuple[Outcome[Any], ...]:
        """The runs that it has spawned, in that order, as they stand when this is first read."""
        return self._load_children()

    def to_json(self, *, details: bool = True) -> dict[str, Any]:
        """The outcome as JSON values, as the command line and the JSON API give it.

        `details` adds its `args` and `waits`, and if it is done a bounded view of its `value`.
        """
        return {
            "thread_id": self.thread_id,
            "run_id": self.run_id,
            "flow": self.flow,
            "status": self.status,
            "summary": self.summary,
            "labels": dict(self.labels),
            "created_at": iso(self.created_at),
            "updated_at": iso(self.updated_at),
            "wake_at": iso(self.wake_at),
            "parent": self.parent,
            "priority": self.priority,
            "deadline": iso(self.deadline),
            **({"args": "", "waits": [], **self._details} if details else {}),
        }

    @cached_property
    def _details(self) -> dict[str, Any]:
        return self._load_details()

    @cached_property
    def _result(self) -> Any:
        return self._load_result()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_load")}
        state["interrupts"], state["children"] = self.interrupts, self.children
        state["_details"] = self._details
        if self.status in ("done", "failed"):
            state["_result"] = self._result
        return state

    def __repr__(self) -> str:
        summary = f": {self.summary}" if self.summary else ""
        return f"<Outcome of thread {self.thread_id!r}, {self.status}{summary}>"
