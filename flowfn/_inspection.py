"""A saver's `get`, `get_tuple` and `list`: the checkpoints of any thread, without its flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from flowfn._adapter.request import Config, thread_of
from flowfn._adapter.state import checkpoints
from flowfn._adapter.state.checkpoints import Checkpoint, result_before, saved_in
from flowfn._adapter.state.configs import configurable
from flowfn._adapter.state.shapes import CheckpointTuple, PregelTask
from flowfn._adapter.state.snapshots import Pages, present
from flowfn._api.operations import Records
from flowfn._checkpointers.base import Checkpointer
from flowfn._lowlevel import Host, Journal
from flowfn._model.errors import UsageError
from flowfn._model.options import to_thread_id
from flowfn._model.records import Run
from flowfn._runs.runs import Address
from flowfn._savers.journal_reader import JournalReader
from flowfn._savers.tables import Tables
from flowfn.graph._checkpoints import GraphCheckpoint, of_graph
from flowfn.graph._outlines import OUTLINE, Outline, Unknown, defined, keys_from
from flowfn.graph._plan import GraphPlan

_THREADS_PER_PAGE = 100
_OPENING_RECORDS = range(1, 5)
"""The places in a journal where its outline may be."""
_RUNS_TO_ASK = 4


class Listing:
    """A reader of one thread's checkpoints, or of those of one thread after another."""

    def __init__(
        self, checkpointer: Checkpointer, config: Config | None, limit: int | None, **narrowing: Any
    ) -> None:
        self._checkpointer, self._config = checkpointer, config or {}
        self._limit, self._narrowing = limit, narrowing
        if checkpoints.namespace_of(self._config):
            raise UsageError(
                "A saver shows only the outermost graph. For a subgraph, pass this config to that "
                "graph's get_state() or get_state_history()."
            )
        thread = thread_of(self._config)
        self._pages = None if thread is None else self._pages_of(to_thread_id(thread))
        self._has_more_threads = thread is None
        self._threads: list[Run] = []
        self._last: int | None = None

    async def next(self, host: Host) -> Iterator[CheckpointTuple] | None:
        """The next page, or None at the end."""
        while self._limit != 0:
            if self._pages is not None and (page := await self._pages.next(host)):
                self._limit = None if self._limit is None else self._limit - len(page)
                return map(partial(_to_tuple, self._pages.operations), page)
            if (thread := await self._next_thread(host)) is None:
                break
            self._pages = self._pages_of(thread)
        return None

    def _pages_of(self, thread: str) -> Pages:
        do = Records(self._checkpointer, Address(thread))
        return Pages.at(do, _Reader().of_run, self._config, limit=self._limit, **self._narrowing)

    async def _next_thread(self, host: Host) -> str | None:
        if self._has_more_threads and not self._threads:
            page = partial(Tables.current_runs, limit=_THREADS_PER_PAGE, newest_first=True)
            found = await host.read(self._checkpointer._saver, partial(page, before=self._last))
            self._threads, self._has_more_threads = found[::-1], len(found) == _THREADS_PER_PAGE
        if not self._threads:
            return None
        run = self._threads.pop()
        self._last = run.id
        return run.thread


async def newest(host: Host, checkpointer: Checkpointer, config: Config) -> CheckpointTuple | None:
    if configurable(config).get("thread_id") is None:
        raise UsageError("Name a thread: pass {'configurable': {'thread_id': ...}}.")
    return next(await Listing(checkpointer, config, 1).next(host) or iter(()), None)


@dataclass
class _Reader:
    """Gives the checkpoints of one thread's runs, whose values are their channels."""

    outline: Outline | None = None
    """The last that was seen. An edit has none of its own."""

    async def of_run(self, tables: Tables, do: Records, run: Run) -> list[Checkpoint]:
        outline = self.outline = await self._outline_near(tables, run)
        if "graph" in outline:
            return await _graphs_checkpoints(tables, do, run, outline)
        found, result = await checkpoints.of_flow(tables, do, run), await tables.result(run.id)
        before = await result_before(tables, run)
        saved: list[Callable[[], Any]] = [
            partial(saved_in, do, result if each.cut is None else before) for each in found
        ]
        if "agent" in outline:
            saved[-1] = await _agents_state(tables, do, run, outline)
        show = _of_agent if "agent" in outline else _of_flow
        pairs = zip(found, saved, strict=True)
        return [replace(each, load=partial(show, state, each.load)) for each, state in pairs]

    async def _outline_near(self, tables: Tables, run: Run) -> Outline:
        earlier = await tables.runs_before(run, _RUNS_TO_ASK) if self.outline is None else []
        for each in [run, *earlier]:
            opening = await JournalReader(tables, each.id).at(_OPENING_RECORDS)
            if outline := Journal(each.uid, opening).notes.get(OUTLINE):
                return dict(outline)
        return self.outline or {}


async def _graphs_checkpoints(
    tables: Tables, do: Records, run: Run, outline: Outline
) -> list[Checkpoint]:
    plan = defined(GraphPlan, outline) or GraphPlan.from_outline(outline)
    found = await of_graph(plan, tables, do, run)
    for last in found[-1:]:
        assert isinstance(last, GraphCheckpoint)
        latest = last.view.recorded.history.journal.notes.get(OUTLINE, outline)
        if latest != outline:  # The graph was changed while the run waited.
            return await _graphs_checkpoints(tables, do, run, latest)
    return [replace(each, load=partial(_of_graph, plan, each.load)) for each in found]


async def _agents_state(
    tables: Tables, do: Records, run: Run, outline: Outline
) -> Callable[[], Any]:
    from flowfn.agents._history import values_of
    from flowfn.agents._state import Schema

    if (schema := defined(Schema, outline)) is None:
        schema = Schema([])
        schema.keys = keys_from(outline["agent"])
    return await values_of(tables, do, run, schema)


Loaded = tuple[Any, tuple[PregelTask, ...]]


def _of_graph(plan: GraphPlan, load: Callable[[], Loaded]) -> Loaded:
    values, tasks = load()
    if not plan.state.is_whole:
        return values, tasks
    keyed = partial(dict.fromkeys, plan.keys)
    return keyed(values), tuple(
        task if task.result is None else task._replace(result=keyed(task.result)) for task in tasks
    )


def _of_agent(saved: Callable[[], Any], load: Callable[[], Loaded]) -> Loaded:
    return saved() or {}, load()[1]


def _of_flow(saved: Callable[[], Any], load: Callable[[], Loaded]) -> Loaded:
    """A graph or an agent that has left no outline looks like a flow. So a dict's keys show too."""
    (value, tasks), previous = load(), saved()
    channels = dict(previous) if type(previous) is dict else {}
    channels |= {} if previous is None else {"__previous__": previous}
    return channels if tasks else {**channels, "__end__": value}, tasks


def _to_tuple(do: Records, checkpoint: Checkpoint) -> CheckpointTuple:
    shown = present(do, checkpoint)
    values, is_partial = shown.values, any(isinstance(v, Unknown) for v in shown.values.values())
    stored: dict[str, Any] = {
        "v": 4,
        "id": checkpoint.id,
        "ts": shown.created_at,
        "channel_values": _PartlyKnown(checkpoint.run, values) if is_partial else values,
        "channel_versions": {},
        "versions_seen": {},
        "updated_channels": None,
    }
    writes = [(task.id, *write) for task in shown.tasks for write in _writes_of(task)]
    return CheckpointTuple(shown.config, stored, checkpoint.metadata, shown.parent_config, writes)


def _writes_of(task: PregelTask) -> Iterator[tuple[str, Any]]:
    if task.interrupts:
        yield "__interrupt__", list(task.interrupts)
    if task.error is not None:
        yield "__error__", task.error
    if isinstance(task.result, dict):
        yield from task.result.items()


@dataclass(eq=False)
class _PartlyKnown(Mapping[str, Any]):
    """A state of which some keys cannot be folded here. Only reading one of those fails."""

    _run: Run = field(repr=False)
    _values: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._values[key], Unknown):
            raise UsageError(
                f"Thread {self._run.thread!r} has only updates of the key {key!r} here, and this "
                "process lacks their reducer, or has several of its name. Compile the graph or "
                "create the agent first, or call its get_state()."
            )
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
