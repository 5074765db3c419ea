"""A page of steps as the rows of a timeline: nested, named in plain words, and with their bars."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from flowfn._codec import tracebacks
from flowfn._lowlevel import BUILT_IN
from flowfn._model import clock
from flowfn._model.records import Status
from flowfn._runs.timeline import Step

_OURS = {
    "interrupt": "Question",
    "at_most_once": "Question",
    "receive": "Message",
    "sleep": "Sleep",
    "rollback": "Rollback block begins",
    "undo": "Roll back",
}
_TONES = {"waiting": "paused", "unfinished": "queued"}
_THINNEST = 1.5


@dataclass
class Row:
    step: Step
    depth: int
    state: str
    """Its status, where one that has started is "running" or "unfinished"."""
    start: float
    seconds: float | None
    is_undo: bool
    left: float = 0
    width: float = 0
    """The bar, in hundredths of the time that the page's steps span."""

    @property
    def title(self) -> str:
        return title_of(self.step.name)

    @property
    def args(self) -> str:
        return _brief(self.step.name, self.step.info.args)

    @property
    def tone(self) -> str:
        return _TONES.get(self.state, self.state)

    @property
    def traceback(self) -> str | None:
        errors = self.step.detail.get(tracebacks.TRACEBACK)
        return tracebacks.to_text(errors) if errors else None


def title_of(name: str) -> str:
    """What to call a step that is stored under this name."""
    short = name.removeprefix(BUILT_IN)
    return _OURS.get(short, short) if short != name else name.rpartition("<locals>.")[2]


def _brief(name: str, args: str) -> str:
    """The arguments, without what only tells our own steps apart."""
    if name == BUILT_IN + "undo" or args == "at=None":
        return ""
    return args.removeprefix("value=") if name.startswith(BUILT_IN) else args


def describe(name: str, args: str) -> str:
    return f"{title_of(name)} {_brief(name, args)}"


def rows(steps: Sequence[Step], status: Status) -> list[Row]:
    """Each step comes right before those that it called."""
    inner: dict[str | None, list[Step]] = defaultdict(list)
    for step in reversed(steps):
        inner[step.info.parent_id].append(step)
    found: list[Row] = []
    stack = [(step, 0, False) for step in inner[None]]
    while stack:
        step, depth, is_undo = stack.pop()
        state, start = _state(step, status), step.info.started_at.timestamp()
        found.append(Row(step, depth, state, start, _seconds(step, state, start), is_undo))
        undoes = step.name == BUILT_IN + "undo"
        stack += ((each, depth + 1, undoes) for each in inner[step.info.id])
    _lay_bars([row for row in found if not row.step.is_context])
    return found


def _state(step: Step, status: Status) -> str:
    if step.info.status != "started":
        return step.info.status
    return "running" if status == "running" else "unfinished"


def _seconds(step: Step, state: str, start: float) -> float | None:
    if state in ("running", "waiting"):
        return max(clock.current.now() - start, 0)
    if step.info.duration is None:
        return None
    # A duration is that of the last attempt. A step that paused lasted until its reply came.
    return float(max(step.info.duration, step.detail.get("moment", 0) - start))


def _lay_bars(shown: list[Row]) -> None:
    first = min((row.start for row in shown), default=0)
    span = max((row.start + (row.seconds or 0) - first for row in shown), default=0) or 1
    for row in shown:
        row.width = round(max(100 * (row.seconds or 0) / span, _THINNEST), 2)
        row.left = round(min(100 * (row.start - first) / span, 100 - row.width), 2)
