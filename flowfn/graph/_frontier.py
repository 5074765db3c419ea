"""Which nodes run next. That follows from the records alone, so an edit leaves the past alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

START, END = "__start__", "__end__"
NO_SEND = -1

NodeRecord = dict[str, Any]
"""What a node's step returns. It is plain data, and part of the storage format. All is optional.

update: A dict, or a list of them if a key is written twice.
input: Its update is the run's input, which is stored already.
aliased: That input may name its keys by their aliases.
defaults: In `START`'s, the values that keys with a reducer and a default begin with.
outline: In a subgraph's `START`'s, its keys and their reducers' names.
seed: What the ids of the update's new messages are made from.
next, later: The nodes that it leads to. Those in `later` are deferred.
sends: For each, a node, its input and perhaps the fields of a `TimeoutPolicy`.
joins: For each join that it is a source of: the target, all sources, and whether it is deferred.
unrouted: Its edges are yet to be followed, by a step of their own.
parent: The commands that it gave to the parent graph.
kept: The states of its subgraphs that have `checkpointer=True`, by their places.
"""

KEPT = "__subgraphs__"
"""The hidden key of the state into which each record's `kept` is merged."""

_FRONTIER = "__frontier__"


def updates_in(record: NodeRecord) -> Sequence[Mapping[str, Any]]:
    update = record.get("update", ())
    return (update,) if isinstance(update, dict) else update


def with_routes(record: NodeRecord, routes: NodeRecord) -> NodeRecord:
    whole = {**record, **routes}
    whole.pop("unrouted", None)
    for name in ("next", "later", "sends"):
        if name in record and name in routes:
            whole[name] = record[name] + routes[name]
    return whole


class Task(NamedTuple):
    """One call of a node in a superstep."""

    node: str
    send: int = NO_SEND
    """Its place among the superstep's sends."""


class Join(NamedTuple):
    target: str
    sources: tuple[str, ...]
    is_deferred: bool


@dataclass(slots=True)
class Frontier:
    """What is to run in the next superstep, and what still waits for a later one."""

    nodes: set[str] = field(default_factory=set)
    sends: list[Sequence[Any]] = field(default_factory=list)
    later: set[str] = field(default_factory=set)
    joins: dict[Join, frozenset[str]] = field(default_factory=dict)
    """The sources that have arrived. They count until the target runs, even in a later run."""
    last: Sequence[str] = ()
    """The nodes that ran last."""
    is_held: bool = False
    """The state was edited here, so the run waits as at a breakpoint."""

    def tasks(self) -> list[Task]:
        """The next tasks, in the order in which their updates merge."""
        tasks = [Task(node) for node in sorted(self.nodes)]
        if self.sends:
            tasks += [Task(send[0], place) for place, send in enumerate(self.sends)]
        return tasks

    def after(self, written: Iterable[tuple[str, NodeRecord]]) -> Frontier:
        """Where the superstep leads."""
        joins = self.joins and {
            join: seen
            for join, seen in self.joins.items()
            if join.target not in self.nodes or len(seen) < len(join.sources)
        }
        last = sorted(self.nodes) or self.last
        return Frontier(set(), [], self.later - self.nodes, dict(joins), last)._follow(written)

    def instead(self, written: Iterable[tuple[str, NodeRecord]]) -> Frontier:
        """Where it leads if just these nodes had run. Joins and deferred nodes go on waiting."""
        waiting = Frontier(set(), [], set(self.later), dict(self.joins), self.last)
        return waiting._follow(written)

    def besides(self, record: NodeRecord) -> Frontier:
        """The frontier with the `goto` of a command from outside."""
        nodes, later = self.nodes.union(record.get("next", ())), set(self.later)
        sends = [*self.sends, *record.get("sends", ())]
        later.update(record.get("later", ()))
        return replace(
            self, nodes=nodes if nodes or sends else set(later), sends=sends, later=later
        )

    def restarted(self) -> Frontier:
        """The frontier for new input, which drops what was to run next."""
        is_held = self.is_held and START in self.nodes  # The edit is the one that gave the input.
        return replace(self.after(()), nodes={START}, last=self.last, is_held=is_held)

    def _follow(self, written: Iterable[tuple[str, NodeRecord]]) -> Frontier:
        for node, record in written:
            self.nodes.update(record.get("next", ()))
            self.later.update(record.get("later", ()))
            self.sends += record.get("sends", ())
            for target, sources, is_deferred in record.get("joins", ()):
                join = Join(target, tuple(sources), is_deferred)
                self.joins[join] = self.joins.get(join, frozenset()) | {node}
        if self.joins or self.later:
            full = [join for join, seen in self.joins.items() if len(seen) == len(join.sources)]
            self.nodes.update(join.target for join in full if not join.is_deferred)
            if not self.nodes:  # As in LangGraph, a deferred node does not wait for sends.
                self.nodes = self.later.union(join.target for join in full)
        return self


def to_saved(values: dict[str, Any], frontier: Frontier) -> dict[str, Any]:
    """What the next run gets as `previous`. Mostly that is just the state."""
    if not (frontier.nodes or frontier.sends or frontier.joins):
        return values
    joins = [[*join, sorted(seen)] for join, seen in frontier.joins.items()]
    nodes, later = sorted(frontier.nodes), sorted(frontier.later)
    plain = [nodes, frontier.sends, later, joins, frontier.last, frontier.is_held]
    return {**values, _FRONTIER: plain}


def from_saved(saved: Mapping[str, Any] | None) -> tuple[dict[str, Any], Frontier]:
    values = dict(saved or {})
    if _FRONTIER not in values:
        return values, Frontier()
    nodes, sends, later, joins, last, is_held = values.pop(_FRONTIER)
    arrived = {Join(to, tuple(of), defer): frozenset(seen) for to, of, defer, seen in joins}
    return values, Frontier(set(nodes), list(sends), set(later), arrived, last, is_held)
