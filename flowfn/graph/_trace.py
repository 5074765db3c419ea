"""A graph's supersteps, read from a journal. No node or router runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from flowfn._lowlevel import Entry, History
from flowfn._model.records import Record
from flowfn.graph._copies import isolated
from flowfn.graph._frontier import Frontier, NodeRecord, Task, with_routes
from flowfn.graph._plan import Plan
from flowfn.graph._positions import EDIT, STOP, key_at, routing_name
from flowfn.graph._schema import Values


@dataclass
class Stage:
    """The moment before a superstep, and what the journal has of that superstep."""

    position: int
    frontier: Frontier
    at: float
    commands: list[NodeRecord] = field(default_factory=list)
    keys: dict[Task, bytes] = field(default_factory=dict)
    entries: dict[Task, list[Entry]] = field(default_factory=dict)
    """A task's own step, and that of its edges if they have one."""
    records: dict[Task, NodeRecord] = field(default_factory=dict)
    """Those of the tasks that have finished."""
    has_stopped: bool = False

    @property
    def written(self) -> list[tuple[str, NodeRecord]]:
        return [(task.node, record) for task, record in self.records.items()]

    @property
    def is_complete(self) -> bool:
        is_left = any("parent" in record for record in self.records.values())
        return bool(self.keys) and len(self.records) == len(self.keys) and not is_left


class Trace:
    """The supersteps that a journal has of one graph, from which its states are folded."""

    def __init__(
        self,
        plan: Plan,
        history: History,
        scope: bytes,
        load: Callable[[Record], NodeRecord],
        values: Values,
        first: Stage,
    ) -> None:
        self.plan, self.history, self.load = plan, history, load
        self._scope, self._start = scope, values
        self._entries = history.journal.scopes.get(scope, {})
        self._states: list[Values] | None = None
        self._was_asked = False
        self.stages = [stage := self._filled(first)]
        while stage.is_complete:
            ends = (e.end for entries in stage.entries.values() for e in entries if e.end)
            at = max(stage.at, *(end.at + (end.took or 0) for end in ends))
            stage = self._filled(Stage(stage.position + 1, stage.frontier.after(stage.written), at))
            self.stages.append(stage)

    def _entry(self, name: str, stage: Stage, *send: int) -> Entry | None:
        return self._entries.get(key_at(self._scope, name, stage.position, *send))

    def _value(self, entry: Entry | None) -> NodeRecord | None:
        return self.load(entry.done) if entry and entry.done else None

    def _filled(self, stage: Stage) -> Stage:
        for number in count():
            if (command := self._value(self._entry(EDIT.name, stage, number))) is None:
                break
            stage.commands.append(command)
            stage.frontier = stage.frontier.besides(command)
        stage.has_stopped = self._entry(STOP.name, stage) is not None
        for task in stage.frontier.tasks():
            stage.keys[task] = key = key_at(self._scope, task.node, stage.position, task.send)
            if (entry := self._entries.get(key)) is None:
                continue
            stage.entries[task], record = [entry], self._value(entry)
            if record is not None and "unrouted" in record:
                edges = self._entry(routing_name(task.node), stage, task.send)
                stage.entries[task] += [edges] if edges else []
                routes = self._value(edges)
                record = None if routes is None else with_routes(record, routes)
            if record is not None:
                stage.records[task] = record
        return stage

    def values_at(self, position: int) -> Values:
        """The state before a superstep. All are kept only once a second is asked for."""
        if self._was_asked and self._states is None:
            self._states = self._fold(len(self.stages) - 1, keeps_all=True)
        self._was_asked = True
        if self._states is None:
            return self._fold(position, keeps_all=False)[-1]
        return dict(self._states[position])

    def _fold(self, last: int, *, keeps_all: bool) -> list[Values]:
        keys, states = self.plan.keys, []
        values = {**keys.initial(), **isolated(self._start)}
        for stage in self.stages[: last + 1]:
            for command in stage.commands:
                values = keys.merged(values, [(EDIT.label, isolated(command))])
            if keeps_all or stage.position == last:
                states.append(isolated(values))
            if stage.position < last:
                values = keys.merged(values, isolated(stage.written))
        return states
