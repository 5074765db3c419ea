"""What a running graph shows its caller. Nothing is sent of the supersteps that only replay."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from flowfn._adapter.chunks import GraphEvent, Path, Translator, plain_interrupts
from flowfn._adapter.inputs import INTERRUPT
from flowfn._adapter.state.checkpoints import checkpoint_id, metadata_of, origin_of
from flowfn._adapter.state.snapshots import config_in, to_snapshot
from flowfn._lowlevel import CalledStep, RunningStep
from flowfn._lowlevel.positions import next_ids
from flowfn._model.events import Event, Frame
from flowfn._model.records import Run
from flowfn.graph._checkpoints import (
    listed_task,
    questions_among,
    source_of,
    subgraph_checkpoint_id,
)
from flowfn.graph._copies import isolated
from flowfn.graph._frontier import NO_SEND, START, Frontier, NodeRecord, Task, updates_in
from flowfn.graph._node_kind import position_of, triggers_of
from flowfn.graph._nodes import NodeCall, input_of
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import Position
from flowfn.graph._schema import Values


@dataclass(slots=True)
class GraphProgress:
    """How far a graph has come. Its loop writes this, and its streams and `invoke` read it."""

    plan: GraphPlan
    values: Values
    frontier: Frontier
    position: int = 0
    """How many supersteps the run has finished."""
    resumed_at: int = 0
    """The position at which this attempt's replay caught up."""
    first_step: int = -1
    """The number of the run's first checkpoint. Those of a thread count on from run to run."""
    calls: Sequence[NodeCall] = ()
    """Those of the superstep that is under way."""

    def with_finished(self) -> Values:
        """The state with the updates of the nodes that have finished in this superstep."""
        done = [(call.task.node, call.record) for call in self.calls if call.record is not None]
        return self.plan.keys.preview(self.values, done)

    def so_far(self) -> Any:
        return self.plan.output.plain(self.with_finished())


class GraphEvents:
    """Sends a graph's events. Each is a function that makes the chunks for one stream."""

    def __init__(self, step: RunningStep, progress: GraphProgress) -> None:
        self._step, self._at, self._plan = step, progress, progress.plan
        self._paused: list[CalledStep] = []

    def _emit(self, send_chunks: Callable[[Translator, Path], None]) -> None:
        self._step.emit(GraphEvent(send_chunks))

    def state(self) -> None:
        self._emit(lambda to, path: self._send_values(to, path, self._at.values))

    def checkpoint(self, tasks: list[Task]) -> None:
        self._emit(partial(self._send_checkpoint, tasks))

    def starting(self, calls: list[NodeCall]) -> None:
        ids = self._ids([call.task for call in calls])
        for call in sorted(calls, key=lambda call: call.task.send == NO_SEND):
            if call.task.node in self._plan.nodes and call.task.node != START:
                self._emit(partial(self._send_start, call, ids[call.task]))

    def ended(self, call: NodeCall, step: CalledStep) -> None:
        if call.task.node == START:
            return
        if step.ending is None:
            self._paused.append(step)
        else:
            self._emit(partial(self._send_end, call, step))

    def stopped(self) -> None:
        self._emit(lambda to, path: to.send(to.namespace(path), "updates", {INTERRUPT: ()}))

    def _ids(self, tasks: list[Task]) -> dict[Task, str]:
        calls = [(task.node, Position(self._at.position, task.send).digest) for task in tasks]
        return dict(zip(tasks, next_ids(self._step, calls), strict=True))

    def _snapshot(self, values: Values) -> Any:
        """A copy of the state. The reader may look later, when a reducer has worked in place."""
        if self._step.attempt.stores:
            return self._plan.shown(isolated(values))
        reduced = (name for name, key in self._plan.keys.items() if key.reducer and name in values)
        return self._plan.shown({**values, **{name: copy.copy(values[name]) for name in reduced}})

    def _send_values(self, to: Translator, path: Path, values: Values) -> None:
        if "values" in to.wanted:
            to.send(to.namespace(path), "values", self._shown_values(to, values))

    def _shown_values(self, to: Translator, values: Values) -> Any:
        shown = self._snapshot(values)
        return self._plan.state.typed(shown) if to.request.is_v2 else shown

    def _send_checkpoint(self, tasks: list[Task], to: Translator, path: Path) -> None:
        at, run = self._at, self._step.attempt.held_run
        to.graph_steps[path[-1].id] = at.first_step + at.position + 1
        to.on_graph_pause[path[-1].id] = self._send_pause
        to.on_node_end[path[-1].id] = self._send_witnessed
        if run is None or not to.wants_checkpoints:
            return
        outer = (to.checkpoint_maps.get(frame.id) for frame in reversed(path[:-1]))
        if (callers := {} if self._step.is_root else next(filter(None, outer), None)) is None:
            return  # It lies in a flow, or is streamed from inside another run.
        namespace = "|".join(to.namespace(path))
        id, parent = self._checkpoint_ids(run, to)
        to.checkpoint_maps[path[-1].id] = {**callers, namespace: id}
        place = partial(config_in, run.thread, namespace, callers)
        origin = None if callers else origin_of(run)
        source = source_of(origin, at.position, START in at.frontier.nodes)
        metadata = {**metadata_of(run, source, at.first_step + at.position), "parents": callers}
        ids, ordered = self._ids(tasks), sorted(tasks, key=lambda task: task.send == NO_SEND)
        listed = tuple(listed_task(self._plan, run, namespace, t, ids[t]) for t in ordered)
        snapshot = to_snapshot(self._shown_values(to, at.values), listed, place(id), metadata)
        snapshot = snapshot._replace(parent_config=place(parent) if parent else None)
        to.on_checkpoint(snapshot, to.namespace(path))

    def _checkpoint_ids(self, run: Run, to: Translator) -> tuple[str, str | None]:
        """That of this checkpoint, and that of the one before it in the history."""
        at, id_at, first = self._at, partial(checkpoint_id, run), to.parent_checkpoint
        if not self._step.is_root:
            id_at, first = partial(subgraph_checkpoint_id, run, self._step.began), None
        before = at.position - 1
        return id_at(at.position), first if before < 0 else id_at(before)

    def _send_start(self, call: NodeCall, id: str, to: Translator, path: Path) -> None:
        node, triggers = self._plan.nodes[call.task.node], triggers_of(self._plan, call.task)
        if to.messages is not None:
            to.messages.pass_over(call.given[0] if call.given else call.values)
            to.messages.about[id] = {**(node.metadata or {}), **position_of(self._plan, call.task)}
        if to.wants_tasks:
            with suppress(Exception):  # A state that does not fit its model fails in the node.
                given = input_of(node, call, call.isolate(call.values))
                to.send_start((*path, Frame(node.name, id)), given, triggers)

    def _send_end(self, call: NodeCall, step: CalledStep, to: Translator, path: Path) -> None:
        path = (*path, Frame(call.task.node, step.id, step.spec.tag))
        if call.record is None:
            to.send_result(path, error=step.ending and step.ending.error)
        elif not to.is_witness:
            self._send_update(to, path, call.task.node, call.isolate(call.record), step.was_reused)

    def _send_witnessed(self, to: Translator, path: Path, event: Event) -> None:
        self._send_update(to, path, event.kwargs["call"].task.node, event.value, event.cached)

    def _send_update(
        self, to: Translator, path: Path, node: str, record: NodeRecord, is_reused: bool
    ) -> None:
        namespace, update = to.namespace(path[:-1]), {node: self._plan.shown_update(record)}
        if is_reused:
            to.send(namespace, "updates", {**update, "__metadata__": {"cached": True}})
            return
        if to.messages is not None:
            for each in updates_in(record) or [{}]:
                to.messages.settle(path, each)
        if "parent" not in record:
            to.send(namespace, "updates", update)
        to.send_result(path, result=self._plan.result(record))

    def _send_pause(self, to: Translator, path: Path) -> None:
        namespace, values = to.namespace(path), self._at.values
        is_top = len(path) == 1  # Only the graph that is streamed tells of a breakpoint.
        if is_top and not self._paused:
            to.send(namespace, "updates", {INTERRUPT: ()})
        for step in self._paused:
            own = questions_among(step.interrupts)
            if own or is_top:
                to.send(namespace, "updates", {INTERRUPT: own})
            if own and "values" in to.wanted:
                shown = self._shown_values(to, values)
                can_hold = to.request.is_v2 or isinstance(shown, dict)
                to.send(namespace, "values", shown if can_hold else {}, own)
            frame = Frame(step.spec.label, step.id)
            to.send_result((*path, frame), interrupts=list(plain_interrupts(own)))
        if "values" in to.wanted and any(
            "update" in (call.record or ()) for call in self._at.calls
        ):
            self._send_values(to, path, self._at.with_finished())
