"""Read a thread's checkpoints, newest first, and show them as snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowfn._adapter.request import Config
from flowfn._adapter.state import checkpoints
from flowfn._adapter.state.checkpoints import PULL, Checkpoint, Supplier, origin_of
from flowfn._adapter.state.configs import configurable, flow_labels, wanted_checkpoint
from flowfn._adapter.state.shapes import PregelTask, StateSnapshot
from flowfn._api.operations import Records
from flowfn._lowlevel import Host
from flowfn._model.errors import UsageError
from flowfn._model.outcome import to_datetime
from flowfn._model.records import Run
from flowfn._model.structs import struct
from flowfn._runs import runs
from flowfn._savers.tables import Tables

_RUNS_PER_PAGE = 8


def config_of(thread: str, checkpoint_id: str | None, namespace: str = "") -> dict[str, Any]:
    place = {} if checkpoint_id is None else {"checkpoint_id": checkpoint_id}
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, **place}}


def config_in(thread: str, namespace: str, callers: dict[str, str], id: str) -> dict[str, Any]:
    """The config of a checkpoint, which in an inner flow or a subgraph names those of `callers`."""
    config = config_of(thread, id, namespace)
    if namespace:
        config["configurable"]["checkpoint_map"] = {**callers, namespace: id}
    return config


def config_at(checkpoint: Checkpoint, id: str) -> dict[str, Any]:
    """The config of a checkpoint, or of another in its graph."""
    return config_in(checkpoint.run.thread, checkpoint.namespace, checkpoint.callers, id)


def to_snapshot(
    values: Any,
    tasks: tuple[PregelTask, ...],
    config: dict[str, Any],
    metadata: dict[str, Any],
    *,
    at: float | None = None,
) -> StateSnapshot:
    return StateSnapshot(
        values=values,
        next=tuple(task.name for task in tasks),
        config=config,
        metadata=metadata,
        created_at=None if at is None else to_datetime(at).isoformat(),
        parent_config=None,
        tasks=tasks,
        interrupts=tuple(each for task in tasks for each in task.interrupts),
    )


async def linked(tables: Tables, do: Records, supply: Supplier, run: Run) -> list[Checkpoint]:
    """A run's checkpoints, oldest first, each with its `parent`."""
    own, parent = await supply(tables, do, run), None
    if origin := origin_of(run):
        parent = origin.parent
    elif earlier := await tables.runs_before(run, 1):
        before = await supply(tables, do, earlier[0])
        parent = before[-1].id if before else None
    for checkpoint in own:
        checkpoint.parent, parent = parent, checkpoint.id
    return own


@struct(frozen=False)
class Pages:
    """A reader of a thread's history. It holds no transaction between two pages."""

    operations: Records
    supply: Supplier
    only: str | None = None
    before: str | None = None
    filter: Mapping[str, Any] | None = None
    limit: int | None = None
    namespace: str = ""
    """Read the checkpoints of this subgraph instead. `only` and `before` then name its own."""
    caller: str | None = None
    """The outermost checkpoint that the subgraph lies in, if that is known."""
    _last: Run | None = None

    @classmethod
    def at(
        cls,
        do: Records,
        supply: Supplier,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Pages:
        """Those of the graph or subgraph that a config names, or just its one checkpoint."""
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise UsageError(f"limit= takes a whole number that is not negative, not {limit!r}.")
        if filter is not None and not isinstance(filter, Mapping):
            raise UsageError(f"filter= takes a dict such as {{'source': 'loop'}}, not {filter!r}.")
        bound = None if before is None else wanted_checkpoint(before)
        if bound is not None and not checkpoints.CHECKPOINT_ID.fullmatch(bound):
            raise UsageError(f"before= takes a snapshot's config, and {bound!r} is no checkpoint.")
        only, namespace = wanted_checkpoint(config), checkpoints.namespace_of(config)
        callers = (only and configurable(config).get("checkpoint_map")) or {}
        return cls(do, supply, only, bound, filter, limit, namespace, callers.get(""))

    async def next(self, host: Host) -> list[Checkpoint]:
        """The next page, which is empty at the end."""
        while self.limit != 0:
            self._last, page = await host.read(self.operations.checkpointer._saver, self._read)
            is_all = self.only is not None
            if self.namespace:
                page = [inner for each in page for inner in each.within(self.namespace)[::-1]]
                is_all = bool(page) and ":" in self.namespace.partition("|")[0]  # It names a task.
            page = [each for each in page if self._wants(each)][: self.limit]
            if self._last is None or is_all:
                self.limit = 0
            elif self.limit is not None:
                self.limit -= len(page)
            if page:
                return page
        return []

    async def _read(self, tables: Tables) -> tuple[Run | None, list[Checkpoint]]:
        if self._last is None:
            found = await self._first(tables)
        else:
            size = min(self.limit or _RUNS_PER_PAGE, _RUNS_PER_PAGE)
            found = await tables.runs_before(self._last, size)
        page: list[Checkpoint] = []
        for run in found:
            if run.current or run.status != "queued":  # One that waits its turn has not begun.
                page += reversed(await linked(tables, self.operations, self.supply, run))
        return found[-1] if found else None, page

    async def _first(self, tables: Tables) -> list[Run]:
        address = self.operations.address
        current = runs.check_flow(address, await tables.current_run(address.thread))
        named = None
        if self.namespace and self.caller is not None:
            named, _ = await checkpoints.locate(tables, address.thread, self.caller)
        if not self.namespace and self.before is not None:
            named, self.before = await checkpoints.locate(tables, address.thread, self.before)
        if not self.namespace and self.only is not None:
            named, self.only = await checkpoints.locate(tables, address.thread, self.only)
        first = named or current
        return [] if first is None else [first]

    def _wants(self, checkpoint: Checkpoint) -> bool:
        metadata = checkpoint.metadata
        return (
            self.only in (None, checkpoint.id)
            and (self.before is None or checkpoint.id < self.before)
            and all(metadata.get(key) == value for key, value in (self.filter or {}).items())
        )


def present(do: Records, checkpoint: Checkpoint, *, subgraphs: bool = False) -> StateSnapshot:
    thread = checkpoint.run.thread

    def with_inner_flow(task: PregelTask, parents: dict[str, str], depth: int = 0) -> PregelTask:
        """An inner flow has no runs, so a task shows one only while that has a question."""
        ids = {each.id for each in task.interrupts}
        asked = [each for each in checkpoint.questions if each.wait.id in ids]
        flow_calls = ([call for call in each.within if call.name in flow_labels] for each in asked)
        call = next((calls[depth] for calls in flow_calls if len(calls) > depth), None)
        if call is None or task.state is not None:
            return task
        namespace = f"{[*parents][-1]}|{task.name}:{task.id}".removeprefix("|")
        if not subgraphs:
            return task._replace(state=config_of(thread, None, namespace))
        name = flow_labels[call.name]
        within = tuple(each for each in asked if call in each.within)
        waiting = checkpoints.interrupts(do, checkpoint.run, within)
        own_id = checkpoints.inner_id(checkpoint.id, int(call.step.hex()[:14], 16))
        config = config_in(thread, namespace, parents, own_id)
        own = PregelTask(checkpoints.as_uuid(call.step.hex()), name, (PULL, name), None, waiting)
        metadata = {"source": "input", "step": -1, "parents": parents}
        tasks = (with_inner_flow(own, config["configurable"]["checkpoint_map"], depth + 1),)
        return task._replace(state=to_snapshot(None, tasks, config, metadata, at=call.at))

    values, tasks = checkpoint.load()
    callers = {**checkpoint.callers, checkpoint.namespace: checkpoint.id}
    tasks = tuple(with_inner_flow(task, callers) for task in tasks)
    config, parent = config_at(checkpoint, checkpoint.id), checkpoint.parent
    snapshot = to_snapshot(values, tasks, config, checkpoint.metadata, at=checkpoint.at)
    return snapshot._replace(parent_config=config_at(checkpoint, parent) if parent else None)


def inner_state(state: StateSnapshot, namespace: str) -> StateSnapshot | None:
    if state.config["configurable"]["checkpoint_ns"] == namespace:
        return state
    inner = (task.state for task in state.tasks if isinstance(task.state, StateSnapshot))
    return next(filter(None, (inner_state(each, namespace) for each in inner)), None)
