"""A run's steps with their values, as a scorer gets them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from flowfn._codec.classes import is_a
from flowfn._codec.preview import preview, preview_error
from flowfn._lowlevel import BUILT_IN, Entry, Journal, Values, describe_call
from flowfn._model import records
from flowfn._model.reports import StepStatus

# An agent records each tool call as "tools", at a position that ends with its name and its id.
_TOOL_CALL = re.compile(r"tools\(at=\((?:\d+, )*'([^']+)'(?:, '([^']*)')?")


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
    """The steps of a journal that was read with its values, each followed by those inside it.

    Steps inside parallel steps begin in any order, which a score must not depend on.
    """
    paths: dict[bytes, tuple[int, ...]] = {records.ROOT: ()}
    entries = list(journal.under(records.ROOT))
    for entry in entries:
        paths[entry.first.step] = (*paths[entry.first.scope], entry.began)
    entries.sort(key=lambda entry: paths[entry.first.step])
    steps = [_step(entry, codec, len(paths[entry.first.step]) - 1) for entry in entries]
    return list(_with_tools(steps)) if any(each.name == "tools" for each in steps) else steps


def _with_tools(steps: list[Step]) -> Iterator[Step]:
    """Name each tool call after its tool, and show the arguments that the model gave it."""
    asked: dict[tuple[str, str | None], Any] = {}
    for step in steps:
        if found := _TOOL_CALL.match(step.call):
            args = asked.get((found[1], found[2]))
            shown = (
                "..." if args is None else ", ".join(f"{k}={preview(args[k], 60)}" for k in args)
            )
            yield replace(step, name=found[1], call=describe_call(found[1], shown))
        else:
            asked |= {(x["name"], x["id"]): x["args"] for x in _tool_calls_in(step.result)}
            yield step


def _tool_calls_in(result: Any, depth: int = 4) -> Iterator[Any]:
    """A step's messages lie in its update, which a graph's node records inside a list."""
    if isinstance(result, dict | list | tuple):
        for part in (result.values() if isinstance(result, dict) else result) if depth else ():
            yield from _tool_calls_in(part, depth - 1)
    elif is_a(result, "langchain_core.AIMessage"):
        yield from result.tool_calls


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
