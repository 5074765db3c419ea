"""A graph's nodes and edges, and the records that they make of what a node returns."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from flowfn._adapter.command import Command, Send
from flowfn._adapter.inputs import is_command, is_langgraphs, is_send
from flowfn._api.places import TracePolicy
from flowfn._api.timeouts import Timeout, TimeoutPolicy, plain_timeout
from flowfn._codec.preview import preview
from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING
from flowfn._model.policies import Retries
from flowfn.graph._actions import Action
from flowfn.graph._errors import InvalidGraphError, InvalidUpdateError
from flowfn.graph._fields import found_by_alias, items_of
from flowfn.graph._frontier import END, START, NodeRecord, updates_in
from flowfn.graph._messages import give_ids
from flowfn.graph._outlines import Outline, keys_from, outline_of
from flowfn.graph._schema import OVERWRITE, WHOLE, Keys, Overwrite, Schema

if TYPE_CHECKING:
    from flowfn._cache.policy import CachePolicy

Names = str | Sequence[str] | None
Breakpoints = Sequence[Sequence[str]]
"""The nodes to stop before, and those to stop after."""

_MAKE_NO_IDS = (None, operator.add, operator.or_)


class Subgraph(Protocol):
    """A compiled graph that a node calls."""

    _plan: GraphPlan


@dataclass(frozen=True)
class Node:
    name: str
    action: Action | None
    """None for `START`, whose update is the input."""
    reads: Schema
    is_deferred: bool = False
    metadata: dict[str, Any] | None = None
    retry_policy: Retries = None
    cache_policy: CachePolicy | None = None
    timeout: Timeout = None
    destinations: Mapping[str, str | None] = field(default_factory=dict)
    """Where its commands may lead, each with a label for drawings."""
    subgraph: Subgraph | None = None
    error_handler: Action | None = None
    handler_options: Mapping[str, Any] | None = None
    """The graph's default `retry_policy` and `timeout`, which hold for its error handler too."""
    trace_policy: TracePolicy | None = None

    @property
    def bound(self) -> Any:
        """What `add_node` was given."""
        return self.action and self.action.given

    def invoke(self, input: Any, config: Any = None) -> Any:
        """Call it alone, as a test does."""
        if hasattr(self.bound, "invoke"):
            return self.bound.invoke(input, config)
        return self.bound(input)


@dataclass
class Tuning:
    """What may be set on a graph after it is compiled."""

    step_timeout: float | None = None


@dataclass(frozen=True)
class Router:
    """A conditional edge."""

    action: Action
    reads: Schema | None
    paths: Mapping[Any, str] | None


@dataclass(frozen=True)
class GraphPlan:
    """What a builder has been told: the state's schemas, the nodes and the edges."""

    keys: Keys
    state: Schema
    input: Schema
    output: Schema
    nodes: dict[str, Node] = field(default_factory=dict)
    edges: dict[str, list[str]] = field(default_factory=dict)
    joins: list[tuple[tuple[str, ...], str]] = field(default_factory=list)
    routers: dict[str, list[Router]] = field(default_factory=dict)
    name: str = ""
    breakpoints: Breakpoints = ((), ())
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def is_async(self) -> bool:
        actions = [node.action for node in self.nodes.values() if node.action]
        actions += [node.error_handler for node in self.nodes.values() if node.error_handler]
        actions += [router.action for routers in self.routers.values() for router in routers]
        return any(action.is_async for action in actions)

    @property
    def has_aliases(self) -> bool:
        return bool(self.input.aliases or self.state.aliases or self.output.aliases)

    def outline(self) -> Outline:
        """What it takes to fold a run's records into states."""
        outline: Outline = {"graph": outline_of(self.keys)}
        if self.input.keys.keys() != self.keys.keys():
            outline["input"] = list(self.input.keys)
        if aliases := {**self.state.aliases, **self.input.aliases}:
            outline["aliases"] = {name: list(map(list, paths)) for name, paths in aliases.items()}
        return outline

    @classmethod
    def from_outline(cls, outline: Outline) -> GraphPlan:
        """A plan with no nodes, which can only read."""
        keys = keys_from(outline["graph"])
        state, input = _schema_of(keys), _schema_of(outline.get("input", keys))
        input.aliases = outline.get("aliases", {})
        return cls(keys, state, input, state, {START: Node(START, None, input)})

    def shown(self, values: Mapping[str, Any]) -> Any:
        """The whole state, as snapshots and streams have it."""
        if self.state.is_whole:
            return values.get(WHOLE)
        return {name: values[name] for name in self.keys if name in values}

    def shown_update(self, record: NodeRecord) -> Any:
        update = record.get("update")
        shown = [each.get(WHOLE, each) for each in updates_in(record)]
        return shown[0] if isinstance(update, dict) else shown or None

    def result(self, record: NodeRecord) -> dict[str, Any]:
        """A node's update, as a task's result has it."""
        writes: dict[str, list[Any]] = {}
        for update in updates_in(record):
            for key, value in update.items():
                writes.setdefault(key, []).append(value)
        return {key: all[0] if len(all) == 1 else {"$writes": all} for key, all in writes.items()}

    def shown_result(self, record: NodeRecord) -> Any:
        """The same, as snapshots have it."""
        result = self.result(record)
        return result.get(WHOLE) if self.state.is_whole else result

    def record(self, node: str, returned: Any) -> NodeRecord:
        """What a node's return value says: its update, and where its commands lead."""
        record: NodeRecord = {}
        if type(returned) is dict:
            updates = [self._update(node, returned)]
        else:
            parts = parts_of(returned)
            updates = [self._update(node, u) for p in parts for u in self._obey(node, p, record)]
        update = {key: value for each in updates for key, value in each.items()}
        if len(update) < sum(map(len, updates)):
            record["update"] = [{key: value} for each in updates for key, value in each.items()]
        elif update:
            record["update"] = update
        return record

    def with_input(self, record: NodeRecord, input: Any) -> NodeRecord:
        """`START`'s record, with the update that it leaves to the run's arguments."""
        if "aliased" not in record and self.has_aliases and isinstance(input, Mapping):
            # The run began when an alias in its input was ignored, and its nodes have seen that.
            input = {key: value for key, value in input.items() if key in self.keys}
        return {**record, "update": self.record(START, input).get("update", {})}

    def _obey(self, node: str, part: Any, record: NodeRecord) -> list[Any]:
        """Note where one part leads, and return its updates."""
        if is_send(part):
            part = Command(goto=part)
        if not is_command(part):
            return [part]
        if node == START and part.resume is not NOTHING and part.resume is not None:
            raise UsageError("This begins a new run. To answer, call the thread's resume(value).")
        update = part.update
        is_pairs = isinstance(update, list | tuple) and not self.state.is_whole
        updates = [dict([pair]) for pair in update] if is_pairs else [update]
        if part.graph is None:
            self.lead_to(f"The Command of {node!r}", listed(part.goto), record)
            return updates
        if part.graph != Command.PARENT:
            raise InvalidUpdateError(f"The Command of {node!r} has a graph= that is not PARENT.")
        record.setdefault("parent", []).append(for_parent(part))
        return []

    def _update(self, node: str, given: Any) -> dict[str, Any]:
        if given is None:
            return {}
        items = given if type(given) is dict else items_of(given)
        if self.state.is_whole:
            items = {WHOLE: given}
        known = self.input.keys if node == START else self.keys
        if items is None or _is_stranger(given, known):
            who = "The input is" if node == START else f"The node {node!r} returned"
            raise InvalidUpdateError(
                f"{who} {preview(given)}, but an update is a dict with some of the state's keys: "
                f"{', '.join(known)}."
            )
        if not items.keys() <= known.keys():
            items = self._by_names(node, items)
        update = {}
        for key, value in items.items():
            if key in known:
                if (reducer := self.keys[key].reducer) is not None and node != START:
                    give_ids(reducer, value)
                overwrites = type(value) is Overwrite or is_langgraphs(value, "Overwrite")
                update[key] = {OVERWRITE: value.value} if overwrites else value
        return update

    def _by_names(self, node: str, items: Mapping[str, Any]) -> Mapping[str, Any]:
        """An update, with what it gives under the aliases of pydantic fields."""
        others = {key: value for key, value in items.items() if key not in self.keys}
        own = self.nodes.get(node, self.nodes[START]).reads
        for schema in (self.input if node == START else own, self.state, self.output):
            items = {**found_by_alias(schema.aliases, others), **items}
        return items

    def fixed_routes(self, node: str, record: NodeRecord) -> NodeRecord:
        """Where a node's plain edges lead."""
        routes: NodeRecord = {}
        if node in self.edges:
            self.lead_to("An edge", self.edges[node], routes)
        for sources, target in self.joins:
            if node in sources and target != END:
                join = [target, list(sources), self.nodes[target].is_deferred]
                routes.setdefault("joins", []).append(join)
        for update in updates_in(record):
            for key in update:
                if key in self.keys and self.keys[key].reducer not in _MAKE_NO_IDS:
                    routes["seed"] = os.urandom(12).hex()
        return routes

    def lead_to(self, who: str, targets: Iterable[Any], routes: NodeRecord) -> None:
        for target in targets:
            sends = type(target) is not str and is_send(target)
            name = target.node if sends else target
            if name == END and not sends:
                continue
            node = self.nodes.get(name) if isinstance(name, str) and name != START else None
            if node is None:
                raise InvalidGraphError(f"{who} leads to {name!r}, which is no node. {self.hint()}")
            if sends:
                routes.setdefault("sends", []).append([node.name, *_carried(target)])
            else:
                routes.setdefault("later" if node.is_deferred else "next", []).append(node.name)

    def named(self, names: Names) -> list[str]:
        """The nodes that an option names, checked."""
        if names == "*":
            return [name for name in self.nodes if name != START]
        found = [names] if isinstance(names, str) else list(names or ())
        for name in found:
            if name not in self.nodes:
                raise InvalidGraphError(f"There is no node {name!r}. {self.hint()}")
        return found

    def breakpoints_with(self, given: Sequence[Names]) -> Breakpoints | None:
        """The breakpoints of a call, if it gives any of its own."""
        pairs = zip(given, self.breakpoints, strict=True)
        return [self.named(names) or own for names, own in pairs] if any(given) else None

    def hint(self) -> str:
        names = ", ".join(repr(name) for name in self.nodes if name != START)
        return f"The graph has {names or 'no nodes'}."


def _schema_of(keys: Iterable[str]) -> Schema:
    return Schema(type("State", (dict,), {"__annotations__": dict.fromkeys(keys, object)}))


def listed(targets: Any) -> list[Any]:
    return list(targets) if isinstance(targets, list | tuple) else [targets]


def for_parent(command: Command[Any]) -> list[Any]:
    """A command for the parent graph, as the plain data that is recorded."""
    gotos = [
        [each.node, *_carried(each)] if is_send(each) else each for each in listed(command.goto)
    ]
    return [command.update, gotos]


def parts_of(returned: Any) -> Any:
    """A list with a command in it is several results. Any other value is one."""
    has_commands = isinstance(returned, list | tuple) and any(map(_steers, returned))
    return returned if has_commands else [returned]


def _carried(send: Any) -> list[Any]:
    timeout = getattr(send, "timeout", None)
    return [send.arg] if timeout is None else [send.arg, plain_timeout(timeout)]


def send_from(node: str, arg: Any, timeout: Sequence[Any] | None = None) -> Send:
    """A send that was recorded."""
    return Send(node, arg, TimeoutPolicy(*timeout) if timeout else None)


def _steers(part: Any) -> bool:
    return is_command(part) or is_send(part)


def _is_stranger(value: Any, keys: Mapping[str, Any]) -> bool:
    """An object that has nothing of the state, such as a bare message."""
    if isinstance(value, Mapping) or WHOLE in keys:
        return False
    return not any(hasattr(value, key) for key in keys)
