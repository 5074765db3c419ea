"""Read a thread's checkpoints, newest first, and show them as snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowfn._adapter.state.checkpoints import (
    PULL,
    Checkpoint,
    Supplier,
    as_number,
    as_uuid,
    interrupts,
    locate,
    metadata_of,
    origin_of,
)
from flowfn._adapter.state.shapes import PregelTask, StateSnapshot
from flowfn._api.operations import Operations
from flowfn._lowlevel import Host
from flowfn._model.outcome import to_datetime
from flowfn._model.records import Record, Run
from flowfn._runs import runs
from flowfn._runs.history import Question
from flowfn._savers.tables import Tables

_RUNS_PER_PAGE = 8

flow_labels: dict[str | None, str] = {}
"""The flows of this process, by their names in journals, where they look like tasks."""


class Linked(NamedTuple):
    checkpoint: Checkpoint
    parent: str | None


def config_of(thread: str, checkpoint_id: str | None, namespace: str = "") -> dict[str, Any]:
    place = {} if checkpoint_id is None else {"checkpoint_id": checkpoint_id}
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, **place}}


async def linked(
    tables: Tables, operations: Operations, supply: Supplier, run: Run
) -> list[Linked]:
    """A run's checkpoints, oldest first."""
    own, parent = await supply(tables, operations, run), None
    if origin := origin_of(run):
        parent = origin.parent
    elif earlier := await tables.runs_before(run, 1):
        before = await supply(tables, operations, earlier[0])
        parent = before[-1].id if before else None
    return list(map(Linked, own, [parent, *(each.id for each in own)]))


@dataclass
class Pages:
    """Holds no transaction between two pages, so a reader may take its time or leave."""

    operations: Operations
    supply: Supplier
    only: str | None = None
    before: str | None = None
    filter: Mapping[str, Any] | None = None
    limit: int | None = None
    _last: Run | None = None

    async def next(self, host: Host) -> list[Linked]:
        """Empty at the end."""
        while self.limit != 0:
            self._last, page = await host.read(self.operations.checkpointer._saver, self._read)
            page = [each for each in page if self._wants(each.checkpoint)][: self.limit]
            if self._last is None or self.only is not None:
                self.limit = 0
            elif self.limit is not None:
                self.limit -= len(page)
            if page:
                return page
        return []

    async def _read(self, tables: Tables) -> tuple[Run | None, list[Linked]]:
        if self._last is None:
            found = await self._first(tables)
        else:
            size = min(self.limit or _RUNS_PER_PAGE, _RUNS_PER_PAGE)
            found = await tables.runs_before(self._last, size)
        page: list[Linked] = []
        for run in found:
            if run.current or run.status != "queued":  # One that waits its turn has not begun.
                page += reversed(await linked(tables, self.operations, self.supply, run))
        return found[-1] if found else None, page

    async def _first(self, tables: Tables) -> list[Run]:
        address = self.operations.address
        current = runs.check_flow(address, await tables.current_run(address.thread))
        named = None
        if self.before is not None:
            named, self.before = await locate(tables, address.thread, self.before)
        if self.only is not None:
            named, self.only = await locate(tables, address.thread, self.only)
        first = named or current
        return [] if first is None else [first]

    def _wants(self, checkpoint: Checkpoint) -> bool:
        metadata = metadata_of(checkpoint)
        return (
            self.only in (None, checkpoint.id)
            and (self.before is None or checkpoint.id < self.before)
            and all(metadata.get(key) == value for key, value in (self.filter or {}).items())
        )


def present(operations: Operations, found: Linked, *, subgraphs: bool = False) -> StateSnapshot:
    checkpoint, thread = found.checkpoint, found.checkpoint.run.thread
    values, tasks = checkpoint.load()
    inner = _InnerFlows(operations, checkpoint, subgraphs)
    return StateSnapshot(
        values,
        tuple(task.name for task in tasks),
        config_of(thread, checkpoint.id),
        metadata_of(checkpoint),
        to_datetime(checkpoint.at).isoformat(),
        None if found.parent is None else config_of(thread, found.parent),
        tuple(inner.add_to(task, {"": checkpoint.id}) for task in tasks),
        tuple(each for task in tasks for each in task.interrupts),
    )


@dataclass
class _InnerFlows:
    """An inner flow has no runs of its own, so it shows only while a question lies in it."""

    operations: Operations
    checkpoint: Checkpoint
    expand: bool

    def add_to(self, task: PregelTask, parents: dict[str, str]) -> PregelTask:
        depth, ids = len(parents) - 1, {each.id for each in task.interrupts}
        asked = [each for each in self.checkpoint.questions if each.wait.id in ids]
        calls = [call for each in asked for call in _flow_calls(each)[depth : depth + 1]]
        if not calls or task.state is not None:
            return task
        namespace = f"{[*parents][-1]}|{task.name}:{task.id}".removeprefix("|")
        thread = self.checkpoint.run.thread
        if not self.expand:
            return task._replace(state=config_of(thread, None, namespace))
        call, name = calls[0], flow_labels[calls[0].name]
        within = tuple(each for each in asked if call in each.within)
        waiting = interrupts(self.operations, self.checkpoint.run, within)
        own_id = as_uuid(f"{as_number(self.checkpoint.id) ^ int(call.step.hex()[:14], 16):032x}")
        config, path = config_of(thread, own_id, namespace), {**parents, namespace: own_id}
        config["configurable"]["checkpoint_map"] = path
        own = PregelTask(as_uuid(call.step.hex()), name, (PULL, name), None, waiting)
        metadata = {"source": "input", "step": -1, "parents": parents}
        at, tasks = to_datetime(call.at).isoformat(), (self.add_to(own, path),)
        state = StateSnapshot(None, (name,), config, metadata, at, None, tasks, waiting)
        return task._replace(state=state)


def _flow_calls(question: Question) -> list[Record]:
    return [record for record in question.within if record.name in flow_labels]


def inner_state(state: StateSnapshot, namespace: str) -> StateSnapshot | None:
    if state.config["configurable"]["checkpoint_ns"] == namespace:
        return state
    inner = (task.state for task in state.tasks if isinstance(task.state, StateSnapshot))
    return next(filter(None, (inner_state(each, namespace) for each in inner)), None)
