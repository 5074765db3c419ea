"""Checkpoints, derived from runs. Nothing is stored for one: its id names a run and a position."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import field
from typing import Any

from flowfn._adapter.request import Config
from flowfn._adapter.state.configs import Origin, configurable, flow_labels
from flowfn._adapter.state.shapes import PregelTask, StateSnapshot
from flowfn._api import outcomes
from flowfn._api.operations import Records
from flowfn._model.outcome import Interrupt
from flowfn._model.records import Result, Run, Status
from flowfn._model.structs import struct
from flowfn._runs import history
from flowfn._runs.execution import RESULT
from flowfn._runs.history import Question
from flowfn._runs.runs import NO_CALL, Snapshot
from flowfn._savers.tables import Tables

START, END = 0, 1
"""The positions of a flow's two checkpoints."""
PULL = "__pregel_pull"

CHECKPOINT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@struct(frozen=False)
class Checkpoint:
    """A place in a run that can be shown as a snapshot, or gone on from."""

    run: Run
    position: int
    step: int
    source: str
    at: float
    cut: int | None
    """The records before this place lead up to it. None if it is the end of its run."""
    load: Callable[[], tuple[Any, tuple[PregelTask, ...]]]
    """Its values and its tasks. This runs users' code, so it is called outside the transaction."""
    questions: tuple[Question, ...] = ()
    """What its run last waited for here."""
    parent: str | None = None
    """The id of the checkpoint before it, once `linked` has looked that up."""
    namespace: str = ""
    """Which subgraph it is of."""
    callers: dict[str, str] = field(default_factory=dict)
    """The ids of the checkpoints that it lies in, by their namespaces."""

    @property
    def id(self) -> str:
        return checkpoint_id(self.run, self.position)

    @property
    def metadata(self) -> dict[str, Any]:
        return {**metadata_of(self.run, self.source, self.step), "parents": dict(self.callers)}

    def within(self, namespace: str) -> Sequence[Checkpoint]:
        """The checkpoints of the subgraph that its tasks have called there, oldest first."""
        return ()

    def amended(self, shown: StateSnapshot, *, subgraphs: bool, is_newest: bool) -> StateSnapshot:
        """Its snapshot, with what `get_state` shows and the history does not."""
        return shown


Supplier = Callable[[Tables, Records, Run], Awaitable[list[Checkpoint]]]
"""Gives a run's checkpoints, oldest first. A thread's current run has at least one."""


def checkpoint_id(run: Run, position: int) -> str:
    """A UUID. Those of one thread sort from old to new."""
    return as_uuid(f"{run.id:010x}{position:08x}{run.uid[:14]}")


def step_of(run: Run, position: int) -> int:
    return run.depth + position - 1


def task_id(run: Run) -> str:
    """The id of the flow's own call."""
    return as_uuid(run.uid)


def origin_of(run: Run) -> Origin | None:
    found = json.loads(run.notes or "{}").get("origin")
    return Origin(*found) if found and found[0] == run.uid else None


def metadata_of(run: Run, source: str, step: int) -> dict[str, Any]:
    own = {"source": source, "step": step, "parents": {}}
    return {**own, **json.loads(run.notes or "{}").get("metadata", {}), **own}


def namespace_of(config: Config) -> str:
    return str(configurable(config).get("checkpoint_ns") or "")


async def find(
    tables: Tables, operations: Records, supply: Supplier, current: Run, wanted: str | None
) -> Checkpoint | None:
    """The checkpoint with that id, or without one, the thread's newest."""
    if wanted is None:
        return (await supply(tables, operations, current))[-1]
    run, wanted = await locate(tables, current.thread, wanted)
    found = [] if run is None else await supply(tables, operations, run)
    return next((checkpoint for checkpoint in found if checkpoint.id == wanted), None)


async def locate(tables: Tables, thread: str, wanted: str) -> tuple[Run | None, str]:
    """A checkpoint's run, and its id here: a copy to this database may have renumbered the run."""
    if not CHECKPOINT_ID.fullmatch(wanted):
        return None, wanted
    digits = wanted.replace("-", "")
    number, position, uid = int(digits[:10], 16), int(digits[10:18], 16), digits[18:]
    run = await tables.run(number)
    if run is None or run.thread != thread or not run.uid.startswith(uid):
        run = next((run for run in await tables.runs(thread) if run.uid.startswith(uid)), None)
    return run, wanted if run is None else checkpoint_id(run, position)


async def of_flow(tables: Tables, operations: Records, run: Run) -> list[Checkpoint]:
    """A flow's checkpoints: one before it is called, and one once it has returned."""
    origin, result = origin_of(run), await tables.result(run.id)
    has_value = run.status == "done" and result is not None  # Not after `continue_as_new`.
    is_edit = has_value and run.call == NO_CALL
    source = origin.source if origin else "update" if is_edit else "input"

    def outcome(stored: Result | None, status: Status) -> Any:
        loaded = outcomes.from_snapshot(operations.checkpointer, Snapshot(run, status, [], stored))
        return stored and (loaded.value if status == "done" else loaded.error)

    def load_start() -> tuple[Any, tuple[PregelTask, ...]]:
        name, waiting = flow_labels.get(run.flow, run.flow), interrupts(operations, run, asked)
        task = PregelTask(task_id(run), name, (PULL, name), interrupts=waiting)
        if has_value:
            task = task._replace(result=outcome(result, "done"))
        elif result is not None:
            task = task._replace(error=repr(outcome(result, "failed")))
        return outcome(before, "done"), (task,)

    def load_end() -> tuple[Any, tuple[PregelTask, ...]]:
        return outcome(result, "done"), ()

    ended_by = source if is_edit else "loop"
    end = Checkpoint(run, END, step_of(run, END), ended_by, run.updated, None, load_end)
    if is_edit:
        return [end]
    before = await result_before(tables, run)
    asked = tuple(await history.last_questions(tables, run))
    start = Checkpoint(run, START, step_of(run, START), source, run.created, 0, load_start, asked)
    return [start, end] if has_value else [start]


async def result_before(tables: Tables, run: Run) -> Result | None:
    """The result that a run gets as `previous`."""
    return None if run.parent is None else await tables.result(run.parent)


def saved_in(operations: Records, result: Result | None) -> Any:
    """What a run has handed on to the next: for a graph or an agent, its whole state."""
    return result and operations.checkpointer._codec.load(result.saved or result.value, RESULT)


def interrupts(operations: Records, run: Run, asked: tuple[Question, ...]) -> tuple[Interrupt, ...]:
    found = (outcomes.to_interrupt(operations.checkpointer, run, each.wait) for each in asked)
    return tuple(filter(None, found))


def as_uuid(digits: str) -> str:
    """32 hex digits in the form of a UUID. Importing `uuid` for this would slow every start."""
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def inner_id(outer: str, salt: int) -> str:
    """The id of a checkpoint that has no run of its own, made from that of its caller."""
    return as_uuid(f"{int(outer.replace('-', ''), 16) ^ salt:032x}")
