"""The supersteps that a journal has of a graph, and the states that they fold into."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from flowfn._lowlevel import Entry
from flowfn._model.records import Record
from flowfn._runs.history import History
from flowfn.graph._copies import isolated
from flowfn.graph._frontier import (
    Frontier,
    NodeRecord,
    Task,
    from_saved,
    with_routes,
)
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import EDIT, JUMP, RECALL, STOP, handler_name, key_at, routing_name
from flowfn.graph._schema import Values


@dataclass
class Superstep:
    """The moment before a superstep, and what the journal has of that superstep."""

    position: int
    frontier: Frontier
    at: float
    commands: list[NodeRecord] = field(default_factory=list)
    keys: dict[Task, bytes] = field(default_factory=dict)
    entries: dict[Task, list[Entry]] = field(default_factory=dict)
    """A task's own step, and that of its edges or its error handler if there is one."""
    records: dict[Task, NodeRecord] = field(default_factory=dict)
    """Those of the tasks that have finished."""
    has_stopped: bool = False
    jump: NodeRecord | None = None
    """The edit that has taken its place, in a subgraph."""
    source: str | None = None
    """That of the jump which led to it."""

    @property
    def written(self) -> list[tuple[str, NodeRecord]]:
        if self.jump is not None:
            return [(node, record) for node, record in self.jump["written"]]
        return [(task.node, record) for task, record in self.records.items()]

    @property
    def is_complete(self) -> bool:
        is_left = any("parent" in record for record in self.records.values())
        return bool(self.keys) and len(self.records) == len(self.keys) and not is_left


class RecordedGraph:
    """The supersteps that a journal has of one graph, to fold its states. No node runs."""

    def __init__(
        self,
        plan: GraphPlan,
        history: History,
        scope: bytes,
        load: Callable[[Record], NodeRecord],
        values: Values,
        first: Superstep,
    ) -> None:
        self.plan, self.history, self.load = plan, history, load
        self._scope, self.start = scope, values
        self._entries = history.journal.scopes.get(scope, {})
        recall = self._entry(RECALL.name, first)
        self.remembers = recall is not None
        if (recalled := self._value(recall)) is not None:
            self.start, frontier = from_saved(recalled)
            first.frontier = frontier.restarted()
        self._states: list[Values] | None = None
        self._was_asked = False
        self.supersteps = [self._filled(first)]
        while (following := self._after(self.supersteps[-1])) is not None:
            self.supersteps.append(self._filled(following))

    def _after(self, last: Superstep) -> Superstep | None:
        if last.jump is not None and (entry := self._entry(JUMP.name, last)):
            frontier, source = from_saved(last.jump["then"])[1], last.jump["source"]
            return Superstep(last.position + 1, frontier, entry.first.at, source=source)
        if not last.is_complete:
            return None
        ends = (e.end for entries in last.entries.values() for e in entries if e.end)
        at = max(last.at, *(end.at + (end.took or 0) for end in ends))
        return Superstep(last.position + 1, last.frontier.after(last.written), at)

    def begun(self, superstep: Superstep) -> list[Entry]:
        """The steps that a superstep has in the journal."""
        own = filter(None, (self._entry(each.name, superstep) for each in (STOP, JUMP)))
        return [*own, *(entry for entries in superstep.entries.values() for entry in entries)]

    def _entry(self, name: str, superstep: Superstep, *send: int) -> Entry | None:
        return self._entries.get(key_at(self._scope, name, superstep.position, *send))

    def _value(self, entry: Entry | None) -> NodeRecord | None:
        return self.load(entry.done) if entry and entry.done else None

    def _filled(self, superstep: Superstep) -> Superstep:
        for number in count():
            if (command := self._value(self._entry(EDIT.name, superstep, number))) is None:
                break
            superstep.commands.append(command)
            superstep.frontier = superstep.frontier.besides(command)
        superstep.jump = self._value(self._entry(JUMP.name, superstep))
        superstep.has_stopped = self._entry(STOP.name, superstep) is not None
        for task in superstep.frontier.tasks():
            key = key_at(self._scope, task.node, superstep.position, task.send)
            superstep.keys[task] = key
            if (entry := self._entries.get(key)) is None:
                continue
            superstep.entries[task], record = [entry], self._value(entry)
            if record is None and (
                handler := self._entry(handler_name(task.node), superstep, task.send)
            ):
                superstep.entries[task].append(handler)
                record = self._value(handler)
            if record is not None and "unrouted" in record:
                edges = self._entry(routing_name(task.node), superstep, task.send)
                superstep.entries[task] += [edges] if edges else []
                routes = self._value(edges)
                record = None if routes is None else with_routes(record, routes)
            if record is not None:
                superstep.records[task] = record
        return superstep

    def values_at(self, position: int) -> Values:
        """The state before a superstep. All are kept only once a second is asked for."""
        if self._was_asked and self._states is None:
            self._states = self._fold(len(self.supersteps) - 1, keeps_all=True)
        self._was_asked = True
        if self._states is None:
            return self._fold(position, keeps_all=False)[-1]
        return dict(self._states[position])

    def _fold(self, last: int, *, keeps_all: bool) -> list[Values]:
        keys, states = self.plan.keys, []
        values = keys.initial(isolated(self.start))
        for superstep in self.supersteps[: last + 1]:
            for command in superstep.commands:
                values = keys.merged(values, [(EDIT.label, isolated(command))])
            if keeps_all or superstep.position == last:
                states.append(isolated(values))
            if superstep.position < last:
                values = keys.merged(values, isolated(superstep.written))
        return states
