"""A graph's checkpoints: one before each superstep, and one at the end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from flowfn._adapter.state.checkpoints import (
    Checkpoint,
    as_uuid,
    interrupts,
    origin_of,
    result_before,
    saved_in,
    step_of,
)
from flowfn._adapter.state.configs import Origin
from flowfn._adapter.state.shapes import PregelTask, StateSnapshot
from flowfn._adapter.state.snapshots import config_of, present
from flowfn._api.operations import Records
from flowfn._lowlevel import Entry, detail_of
from flowfn._model import records
from flowfn._model.errors import SerializationError
from flowfn._model.outcome import Interrupt
from flowfn._model.records import Record, Result, Run, Wait
from flowfn._model.structs import struct
from flowfn._runs.execution import INPUT, Arguments
from flowfn._runs.history import History, Question
from flowfn._runs.runs import NO_CALL
from flowfn._savers.tables import Tables
from flowfn.graph._frontier import (
    NO_SEND,
    START,
    Frontier,
    Task,
    from_saved,
)
from flowfn.graph._node_kind import path_of
from flowfn.graph._outlines import OUTLINE, defined
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import BREAKPOINT, key_at
from flowfn.graph._recorded import RecordedGraph, Superstep
from flowfn.graph._schema import Values

if TYPE_CHECKING:
    from typing_extensions import Self

# The notes that a run's loop leaves in its journal.
LAST_STEP = "last_step"
STUCK = "stuck"  # The position of a superstep whose updates could not be merged.


def questions_among(asked: Iterable[Interrupt]) -> tuple[Interrupt, ...]:
    """The interrupts without the breakpoints, which LangGraph does not list."""
    return tuple(each for each in asked if each.key != BREAKPOINT)


def input_among(arguments: Arguments) -> Any:
    args, kwargs = arguments
    return args[0] if args else kwargs["input"]


def source_of(origin: Origin | None, position: int, takes_input: bool) -> str:
    if origin is not None and position == origin.position:
        return origin.source
    return "input" if takes_input else "loop"


async def first_step(tables: Tables, run: Run) -> int:
    if origin_of(run) is None and run.parent is not None:
        after = max(await tables.last_seq(run.parent) - 1, 0)
        for record in await tables.records(run.parent, after=after, values=False):
            if record.kind == records.NOTED and LAST_STEP in (notes := detail_of(record)):
                return int(notes[LAST_STEP]) + 1
    return step_of(run, 0)


@struct(frozen=False, kw_only=True)
class GraphCheckpoint(Checkpoint):
    view: RunView
    superstep: Superstep

    @classmethod
    def of(cls, view: RunView, superstep: Superstep, **fields: Any) -> Self:
        asked = [each for task in superstep.entries for each in view.asked(superstep, task)]
        return cls(
            run=view.recorded.history.run,
            position=superstep.position,
            at=superstep.at,
            cut=0,
            load=partial(view.load, superstep),
            questions=_latest(asked),
            view=view,
            superstep=superstep,
            **fields,
        )

    @property
    def is_head(self) -> bool:
        """Whether the thread goes on from here."""
        return self.run.current and self.superstep is self.view.recorded.supersteps[-1]

    def amended(self, shown: StateSnapshot, *, subgraphs: bool, is_newest: bool) -> StateSnapshot:
        shown = self.view.as_it_stands(self.superstep, shown) if is_newest else shown
        if not subgraphs:
            return shown
        pairs = zip(self.view.listed(self.superstep), shown.tasks, strict=True)
        return shown._replace(tasks=tuple(self._with_subgraph(*pair) for pair in pairs))

    def _with_subgraph(self, task: Task, shown: PregelTask) -> PregelTask:
        for newest in self.of_subgraph(task)[-1:]:
            state = present(self.view.do, newest, subgraphs=True)
            return shown._replace(state=newest.amended(state, subgraphs=True, is_newest=True))
        return shown

    def within(self, namespace: str) -> Sequence[Checkpoint]:
        """Each level of the namespace is a node's name, with or without the id of its task."""
        level, _, below = namespace.partition("|")
        node, _, id = level.partition(":")
        step_id = self.view.recorded.history.journal.step_id
        found = [
            checkpoint
            for task, key in self.superstep.keys.items()
            if task.node == node and id in ("", step_id(key))
            for checkpoint in self.of_subgraph(task)
        ]
        return [inner for each in found for inner in each.within(below)] if below else found

    def of_subgraph(self, task: Task) -> list[SubgraphCheckpoint]:
        """The checkpoints of the subgraph that a task has called, oldest first."""
        if (called := self.view.inner(self.superstep, task)) is None:
            return []
        (call, view), found = called, list[SubgraphCheckpoint]()
        for superstep in view.recorded.supersteps:
            checkpoint = SubgraphCheckpoint.of(
                view,
                superstep,
                step=superstep.position - 1,
                source=superstep.source or ("loop" if superstep.position else "input"),
                parent=found[-1].id if found else None,
                namespace=view.namespace,
                callers={**self.callers, self.namespace: self.id},
                caller=self,
                task=task,
                call=call,
            )
            found.append(checkpoint)
        return found


@dataclass(kw_only=True)
class SubgraphCheckpoint(GraphCheckpoint):
    """A checkpoint within one task of another."""

    caller: GraphCheckpoint
    task: Task
    call: Entry
    """The step that the subgraph is."""

    @property
    def id(self) -> str:
        return subgraph_checkpoint_id(self.run, self.call.began, self.position)

    @property
    def is_head(self) -> bool:
        is_open = self.call.last is None and not self.run.finished
        return is_open and super().is_head and self.caller.is_head

    def path(self) -> list[SubgraphCheckpoint]:
        """The subgraphs' checkpoints that it lies in, outermost first, and then itself."""
        outer = self.caller.path() if isinstance(self.caller, SubgraphCheckpoint) else []
        return [*outer, self]


def subgraph_checkpoint_id(run: Run, began: int, position: int) -> str:
    """A UUID. Those of one subgraph sort from old to new, over all of its calls."""
    return as_uuid(f"{int(run.created * 1000):012x}{run.uid[:4]}{began:08x}{position:08x}")


async def of_graph(plan: GraphPlan, tables: Tables, do: Records, run: Run) -> list[Checkpoint]:
    """A run's checkpoints. One that only hands a state on to a branch has none."""
    if run.call == NO_CALL:
        return []
    view = await RunView.of(plan, tables, do, run)
    origin, first, found = origin_of(run), await first_step(tables, run), list[Checkpoint]()
    supersteps, notes = view.recorded.supersteps, view.recorded.history.journal.notes
    if view.result is not None:
        first = notes.get(LAST_STEP, first + supersteps[-1].position) - supersteps[-1].position
    start = supersteps[-1].position if view.has_only_end else origin.position if origin else 0
    for superstep in supersteps[start:]:
        source = source_of(origin, superstep.position, START in superstep.frontier.nodes)
        step = first + superstep.position
        found.append(GraphCheckpoint.of(view, superstep, step=step, source=source))
    return found


@dataclass
class RunView:
    """A recorded graph, in the shapes of snapshots."""

    do: Records
    recorded: RecordedGraph
    waits: Sequence[Wait]
    input: Any = None
    result: Result | None = None
    has_only_end: bool = False
    """Its journal or the run before it is gone, so only its result tells of a state."""
    namespace: str = ""

    @classmethod
    async def of(cls, plan: GraphPlan, tables: Tables, do: Records, run: Run) -> RunView:
        codec = do.checkpointer._codec

        def load(record: Record) -> Any:
            try:
                loaded = codec.load(record.value or b"", record.step)
            except SerializationError as error:
                raise SerializationError(f"Thread {run.thread!r}, an update: {error}.") from error
            is_input = record.scope == records.ROOT and "input" in loaded
            return plan.with_input(loaded, input) if is_input else loaded

        before = await result_before(tables, run)
        values, frontier = from_saved(saved_in(do, before))
        stored = await tables.input(run.id)
        input = {} if stored is None else input_among(codec.load(stored, INPUT))
        first = Superstep(0, frontier if input is None else frontier.restarted(), run.created)
        history = History(run, await tables.records(run.id, after=0))
        recorded = RecordedGraph(plan, history, records.ROOT, load, values, first)
        result = await tables.result(run.id) if run.status == "done" else None
        last = recorded.supersteps[-1]
        is_untouched = not (last.entries or last.has_stopped or last.commands)
        lacks_journal = result is not None and bool(last.keys)
        if lacks_journal:
            recorded.supersteps.append(Superstep(last.position + 1, Frontier(), run.updated))
        elif not result and is_untouched and history.journal.notes.get(STUCK) == last.position - 1:
            recorded.supersteps.pop()
        has_only_end = lacks_journal or (run.parent is not None and before is None)
        waits = await tables.waits(run.id)
        return cls(do, recorded, waits, input, result, has_only_end)

    def state(self, superstep: Superstep) -> tuple[Values, Frontier]:
        if self.result is None or superstep is not self.recorded.supersteps[-1]:
            return self.recorded.values_at(superstep.position), superstep.frontier
        saved, _ = from_saved(saved_in(self.do, self.result))
        return self.recorded.plan.keys.initial(saved), superstep.frontier

    def load(self, superstep: Superstep) -> tuple[Any, tuple[PregelTask, ...]]:
        tasks = tuple(self._task(superstep, task) for task in self.listed(superstep))
        return self.recorded.plan.shown(self.state(superstep)[0]), tasks

    def listed(self, superstep: Superstep) -> list[Task]:
        places = {name: place for place, name in enumerate(self.recorded.plan.nodes)}
        return sorted(
            superstep.keys, key=lambda t: places.get(t.node, 0) if t.send == NO_SEND else -1
        )

    def asked(self, superstep: Superstep, task: Task) -> tuple[Question, ...]:
        """What a task waits for. If the run has gone on: what it last waited for."""
        history, found = self.recorded.history, []
        is_waiting = history.run.current and superstep is self.recorded.supersteps[-1]
        keys = {entry.first.step for entry in superstep.entries.get(task, ())}
        for wait in self.waits if keys else ():
            entry = history.entries.get(wait.step)
            is_question = wait.kind == "interrupt" and wait.key != BREAKPOINT
            if entry and is_question and wait.id == history.journal.step_id(wait.step):
                within = tuple(outer.first for outer in history.ancestors(entry))[::-1]
                own = next((at for at, outer in enumerate(within) if outer.step in keys), None)
                if own is not None and (wait.state == "open" or not is_waiting):
                    inside = within[own + 1 :]  # A node may well have the name of a flow.
                    found.append(Question(wait, inside, entry.end.seq if entry.end else inf))
        return _latest(found)

    def _task(self, superstep: Superstep, task: Task) -> PregelTask:
        plan, history = self.recorded.plan, self.recorded.history
        id, record = history.journal.step_id(superstep.keys[task]), superstep.records.get(task)
        result = None if record is None else plan.shown_result(record)
        asked = interrupts(self.do, history.run, self.asked(superstep, task))
        error = next(filter(None, map(self._error, superstep.entries.get(task, ()))), None)
        listed = listed_task(plan, history.run, self.namespace, task, id)
        return listed._replace(error=error, interrupts=asked, result=result)

    def _error(self, entry: Entry) -> str | None:
        last = self.recorded.history.ending(entry)
        if last is None or last.kind != records.FAILED:
            return None
        try:
            return repr(self.do.checkpointer._codec.load_error(last.value or b"", last.step))
        except SerializationError:
            return last.preview

    def as_it_stands(self, superstep: Superstep, snapshot: StateSnapshot) -> StateSnapshot:
        """The snapshot with the updates of the finished tasks, which are then no longer next."""
        left = tuple(task.node for task in self.listed(superstep) if task not in superstep.records)
        if not (superstep.records and left):
            return snapshot
        values = self.recorded.plan.keys.preview(self.state(superstep)[0], superstep.written)
        return snapshot._replace(values=self.recorded.plan.shown(values), next=left)

    def inner(self, superstep: Superstep, task: Task) -> tuple[Entry, RunView] | None:
        """A task's last call of its subgraph, if it has made one."""
        node, history = self.recorded.plan.nodes.get(task.node), self.recorded.history
        key = superstep.keys[task]
        called = history.journal.scopes.get(key, {}).values()
        graph = None if node is None or node.subgraph is None else node.subgraph._plan
        calls = [entry for entry in called if graph and entry.first.name == graph.name]
        if not calls:
            calls = [entry for entry in called if _start_of(history, entry)]
            graph = self._outlined(calls[-1]) if calls else None
        if graph is None:
            return None
        call = calls[-1].first
        first = Superstep(0, Frontier().restarted(), call.at)
        recorded = RecordedGraph(graph, history, call.step, self.recorded.load, {}, first)
        namespace = _below(self.namespace, task.node, history.journal.step_id(key))
        return calls[-1], RunView(self.do, recorded, self.waits, namespace=namespace)

    def _outlined(self, call: Entry) -> GraphPlan | None:
        """What reads a subgraph that its node does not name. It has no nodes, so cannot edit."""
        start = _start_of(self.recorded.history, call)
        outline = self.recorded.load(start.done).get(OUTLINE) if start and start.done else None
        if outline is None:  # An older version's record has none.
            return None
        return replace(defined(GraphPlan, outline) or GraphPlan.from_outline(outline), nodes={})


def _start_of(history: History, call: Entry) -> Entry | None:
    """The first step of a graph, if this is a call of one."""
    key = call.first.step
    return history.journal.scopes.get(key, {}).get(key_at(key, START, 0))


def listed_task(plan: GraphPlan, run: Run, namespace: str, task: Task, id: str) -> PregelTask:
    """A task as it is before it runs."""
    node, state = plan.nodes.get(task.node), None
    if node is not None and node.subgraph is not None:
        state = config_of(run.thread, None, _below(namespace, task.node, id))
    return PregelTask(id, task.node, path_of(task), state=state)


def _below(namespace: str, node: str, id: str) -> str:
    return f"{namespace}|{node}:{id}".removeprefix("|")


def _latest(asked: Sequence[Question]) -> tuple[Question, ...]:
    """Those that were open together with the last one."""
    last = max((each.wait.began for each in asked), default=0)
    return tuple(each for each in asked if each.answered_at > last)
