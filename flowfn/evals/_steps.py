"""A run's steps with their values, as a scorer gets them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flowfn._codec.preview import preview_error
from flowfn._lowlevel import BUILT_IN, Entry, Journal, Values
from flowfn._model import records
from flowfn._model.outcome import StepStatus


@dataclass(frozen=True)
class Step:
    """One call of a task, a node, a model or a tool in a run."""

    name: str
    call: str
    """The call as it is shown, as in `price('tea', 2)`. Long arguments are cut short."""
    status: StepStatus = "done"
    result: Any = None
    error: str | None = None
    depth: int = 0
    """How many steps it lies in. It is 0 if the flow itself called it."""


def steps_in(journal: Journal, codec: Values) -> list[Step]:
    """The steps of a journal that was read with its values, in the order in which they began."""
    depths = {records.ROOT: -1}
    entries = list(journal.under(records.ROOT))
    for entry in entries:
        depths[entry.first.step] = depths[entry.first.scope] + 1
    entries.sort(key=lambda entry: entry.began)
    return [_step(entry, codec, depths[entry.first.step]) for entry in entries]


def _step(entry: Entry, codec: Values, depth: int) -> Step:
    name = (entry.first.name or "").rpartition("<locals>.")[2].removeprefix(BUILT_IN)
    call, last = entry.describe(), entry.last
    if last is None or last.kind == records.CANCELLED:
        return Step(name, call, "started" if last is None else "cancelled", depth=depth)
    if last.kind == records.FAILED:
        error = codec.load_error(last.value or b"", entry.first.step)
        return Step(name, call, "failed", error=preview_error(error), depth=depth)
    result = None if last.value is None else codec.load(last.value, entry.first.step)
    return Step(name, call, result=result, depth=depth)
