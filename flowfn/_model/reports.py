"""What a run's history tells those who read or watch it. A run itself needs none of this."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from flowfn._model.outcome import iso
from flowfn._model.records import Status
from flowfn._model.tracebacks import show_site

StepStatus = Literal["started", "waiting", "done", "failed", "cancelled"]
StepEventKind = Literal["started", "retried", "waiting", "ended", "reopened", "voided"]


@dataclass(frozen=True)
class StepInfo:
    """A step as the journal has it. It holds previews, so reading it runs no stored code."""

    id: str
    name: str
    args: str
    status: StepStatus
    result: str | None
    """A preview of its value or its error."""
    parent_id: str | None
    """The task that called it, or None if the flow did."""
    started_at: datetime
    duration: float | None
    attempts: int
    answered_by: str | None = None
    span: tuple[int, int | None] = field(default=(0, None), repr=False)
    """Its start's and its end's place in the journal. Steps ran in parallel if these overlap."""


def step_json(step: StepInfo) -> dict[str, Any]:
    fields = {name: value for name, value in vars(step).items() if name != "span"}
    return {**fields, "started_at": iso(step.started_at)}


@dataclass(frozen=True)
class Doubt:
    """A `FlowWarning` that a run has recorded: it went on, but its result may not be right."""

    message: str
    file: str | None
    """The file of the code that it is about, if that is known."""
    line: int | None

    def __str__(self) -> str:
        if self.file is None or self.line is None:
            return self.message
        return f"{show_site((self.file, self.line))}: {self.message}"


@dataclass(frozen=True)
class StepEvent:
    """What `Thread.watch` tells of a step."""

    kind: StepEventKind
    step: StepInfo
    """The step as it then stood. For "retried", its `result` is the error of the last try."""
    run_id: str
    cursor: str
    """Pass it as `after=` to go on with the next event."""


@dataclass(frozen=True)
class RunEvent:
    """What `Thread.watch` tells when a run's status has changed."""

    status: Status
    summary: str | None
    """A preview of the value, the error or the first question."""
    run_id: str
    cursor: str
    """Pass it as `after=` to go on with the next event."""
    kind: Literal["status"] = "status"
