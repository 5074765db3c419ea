"""The messages that say how a replay differs from its records, and what to do about it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable
from itertools import islice
from typing import Protocol

from flowfn._codec.calls import Call
from flowfn._engine.journal import Entry
from flowfn._engine.spec import Declaration
from flowfn._model.errors import ReplayMismatch

_MOST_COMPARED = 100
_MOST_NAMED = 4
_WAYS_OUT = (
    'To run this as a new call, resume with on_mismatch="run"; to give it what was recorded, '
    'with on_mismatch="reuse".'
)


class Described(Protocol):
    """A step, as far as a message needs it."""

    call: Call | None

    @property
    def spec(self) -> Declaration: ...
    @property
    def id(self) -> str: ...
    def describe(self) -> str: ...
    def about(self) -> str: ...
    def where(self) -> str: ...


def _listed(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def changed_call(run: str, step: Described, similar: Iterable[Entry]) -> ReplayMismatch:
    differing = step.call.differing if step.call else lambda hints: []
    nearest = min(islice(similar, _MOST_COMPARED), key=lambda entry: len(differing(entry.hints)))
    parts = step.call.differing_parts(nearest.hints) if step.call else []
    if step.spec.name == "flowfn.interrupt":
        parts = [part for part in parts if part not in ("value", "key")]
    what = f"What differs is {_listed(parts[:_MOST_NAMED])}. " if parts else ""
    if nearest.first.name != step.spec.name:
        advice = (
            f"If the task was renamed, keep its old name with @task(name={nearest.first.name!r}). "
            'To run this as a new call, resume with on_mismatch="run".'
        )
    elif step.spec.name == "flowfn.interrupt":
        advice = (
            "The answer was given to the recorded question. If the wording may vary, name the "
            'question with key= in new runs. To ask anew, resume with on_mismatch="run"; to use '
            'the answer all the same, with on_mismatch="reuse".'
        )
    else:
        advice = f"{_cause(step, nearest, differing(nearest.hints), parts)} {_WAYS_OUT}"
    return ReplayMismatch(
        f"{run} recorded {nearest.describe()}, but {step.where()} now calls "
        f"{step.describe()}. The run is unharmed. {what}{advice}"
    )


def _cause(step: Described, nearest: Entry, names: list[str], parts: list[str]) -> str:
    """The likeliest reason why an argument differs, and its cure."""
    import tempfile

    values = [step.call.counted.get(name) for name in names if step.call]
    paths = [os.fsdecode(value) for value in values if isinstance(value, str | os.PathLike)]
    temporary = re.escape(os.path.join(tempfile.gettempdir(), "")) + r"[^/\\]*[a-z0-9_]{8}"
    folders = {found[0] for path in paths if (found := re.match(temporary, path))}
    if any(folder not in (nearest.first.args or "") for folder in folders):
        return (
            "A temporary path is another in each attempt, and what finished tasks put there is "
            "gone. Use flowfn.scratch_dir(), which stays until the run is done."
        )
    is_file = any(isinstance(value, io.IOBase | os.PathLike) for value in values)
    if is_file and parts and all(part.endswith(".content") for part in parts):
        return "The file has been edited since. Put back what it held, or begin a new run."
    return (
        "If this is a loop over work that shrinks or grows between attempts, such as pending rows "
        f"or an inbox folder, use {step.spec.label}.map(items) or give the task "
        'on_mismatch="run"; if the flow needs the results of the items that are gone, list the '
        "items in a task. If the value comes from the clock or from chance, take it from "
        "flowfn.now(), uuid() or random(); if it does not matter, ignore= it."
    )


def moved(run: str, name: str, first: str, module: str) -> str:
    return (
        f"{run} recorded `{name}` from the module {first}, and now meets one from "
        f"{module}. It is taken as the same one, moved, though {first} still defines that name. If "
        f"they are two, import {first} before the flow runs, and redo the steps that used it."
    )


def changed_in_place(step: Described, names: Iterable[str]) -> str:
    return (
        f"{step.about()} changed {_listed(names)} in place, which replay cannot repeat. Have the "
        "task return the new value, work on a copy, or name the parameter in @task(changes=...)."
    )


def unrepeatable_change(step: Described, names: Iterable[str]) -> ReplayMismatch:
    return ReplayMismatch(
        f"{changed_in_place(step, names)} It is called at {step.where()}. The run is unharmed. To "
        'go on without the change, resume with on_mismatch="reuse"; to run the task again, with '
        'on_mismatch="run".'
    )


def not_cancelled(step: Described) -> ReplayMismatch:
    return ReplayMismatch(
        f"{step.about()} was cancelled when it first ran, but {step.where()} now waits for it. The "
        'run is unharmed. To run the step, resume with on_mismatch="run".'
    )


def unfit_answer(step: Described, problem: Exception) -> ReplayMismatch:
    return ReplayMismatch(
        f"{step.about()} has an answer that no longer fits the response_schema at {step.where()}: "
        f"{problem}. The run is unharmed. Restore the schema, or ask anew with redo({step.id!r})."
    )
