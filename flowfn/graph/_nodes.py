"""A node as a step: it calls the user's function, follows the edges, and returns one record."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._adapter.command import Command
from flowfn._adapter.inputs import is_command, is_send
from flowfn._api.task import with_cache
from flowfn._api.timeouts import Timeout, with_timeout
from flowfn._hosts.future import Future
from flowfn._lowlevel import RunningStep, Spec
from flowfn._lowlevel.positions import offer_name
from flowfn._model.errors import UsageError
from flowfn._model.policies import retry_policies
from flowfn.graph._copies import isolated, warn_of_lost_changes, warn_of_lost_items
from flowfn.graph._errors import (
    GraphInterrupt,
    InvalidGraphError,
    NodeError,
    NodeInterrupt,
    ParentCommand,
    is_bare,
)
from flowfn.graph._frontier import KEPT, START, NodeRecord, Task, updates_in, with_routes
from flowfn.graph._messages import add_messages
from flowfn.graph._node_kind import NodeKind, path_of
from flowfn.graph._outlines import OUTLINE
from flowfn.graph._plan import GraphPlan, Node, Router, listed, parts_of, send_from
from flowfn.graph._positions import graph_step, handler_name, routing_name
from flowfn.graph._schema import Schema, Values
from flowfn.graph._subgraphs import kept_in
from flowfn.graph._transcript import note_messages

if TYPE_CHECKING:
    from flowfn._cache.policy import CachePolicy

ROUTES = "next", "later", "sends"
GOTOS = "gotos"
"""The note of how many of each kind of a record's routes came from the node's own `Command`."""


@dataclass(slots=True)
class NodeCall:
    """What one call of a node works on. None of it identifies the step."""

    task: Task
    values: Values
    given: Sequence[Any]
    """Holds the input of a send or of `START`. Empty for a node that reads the state."""
    step: int
    remaining: int
    is_stored: bool
    record: NodeRecord | None = None
    routing_error: Exception | None = None
    failure: NodeError | None = None
    """How the node has failed. The call of its error handler begins with this."""
    timeout: Timeout = None
    """That of its send."""
    is_cached: bool = False
    pushed: tuple[Command[Any], ...] = ()
    """The writes of `push_message` in its latest try."""
    reads: Schema | None = None
    """What its node sees of the state, once it runs."""
    is_routed_apart: bool = False
    """Its edges get a step of their own in any case, as in a backtest."""

    def kept(self) -> tuple[Values, int] | None:
        """A cached record would carry what a subgraph remembers to other threads."""
        return None if self.is_cached else (self.values.get(KEPT, {}), self.step)

    def isolate(self, value: Any) -> Any:
        """A copy for the user's code, if replay will need the original."""
        return isolated(value) if self.is_stored else value


class NodeSteps:
    """The specs of one node's steps."""

    def __init__(self, plan: GraphPlan, node: Node) -> None:
        self._plan, self._node, self._action = plan, node, node.action
        self._who = f"The node {node.name!r}"
        self._routers = plan.routers.get(node.name, [])
        self._router_kinds = {router.action.is_async for router in self._routers}
        for action in filter(None, (node.action, *(router.action for router in self._routers))):
            offer_name(action.given, node.name if action is node.action else "")
        self._on_loop = plan.is_async
        self._retries = retry_policies(node.retry_policy)
        routes_async = any(self._router_kinds) if self._routers else self._on_loop
        is_async = routes_async if node.action is None else node.action.is_async
        twins = (is_async, is_async or bool(node.action and node.action.has_twin))
        self._specs = [self._variants(self._node_spec(each, node.timeout)) for each in twins]
        name = routing_name(node.name)
        routing = graph_step(name, self._route_alone, is_async=routes_async, retries=self._retries)
        self._routing = self._variants(routing)
        self.handler: NodeSteps | None = None
        if node.error_handler is not None:  # It is a node of its own, with no edges.
            handler = Node(handler_name(node.name), node.error_handler, node.reads)
            self.handler = NodeSteps(plan, replace(handler, **(node.handler_options or {})))

    def spec(self, routes: bool, *, is_alone: bool = False, has_async_caller: bool = False) -> Spec:
        return (self._routing if routes else self._specs[has_async_caller])[is_alone]

    def spec_with(self, timeout: Timeout, *, has_async_caller: bool) -> Spec:
        """For a send that has a timeout of its own."""
        return self._node_spec(self._specs[has_async_caller][0].is_async, timeout)

    def _variants(self, spec: Spec) -> tuple[Spec, Spec]:
        """The spec among others, and alone. Alone it needs no thread, unless it blocks a loop."""
        return spec, replace(spec, inline=spec.is_async or not self._on_loop)

    def _node_spec(self, is_async: bool, timeout: Timeout) -> Spec:
        node = self._node
        kind = NodeKind.of(self._plan, node, partial(input_of, node))
        options = {} if node.action is None else {"fn": node.action.fn, "tag": kind}
        spec = graph_step(node.name, self._run, is_async=is_async, retries=self._retries, **options)
        return with_cache(with_timeout(spec, timeout), self._cache_policy())

    def _cache_policy(self) -> CachePolicy | None:
        policy = self._node.cache_policy
        if policy is None or not hasattr(policy, "key_func"):
            return policy
        from flowfn._cache.policy import CachePolicy

        key_func = policy.key_func or (lambda state: state)

        def key(*position: int, call: NodeCall) -> object:
            return key_func(input_of(self._node, call, call.values))

        return CachePolicy(key_func=key, ttl=policy.ttl)

    async def _run(self, step: RunningStep) -> NodeRecord:
        node, call = self._node, step.kwargs["call"]
        call.pushed = ()
        call.reads, call.is_cached = node.reads, node.cache_policy is not None
        copies = {} if call.given else call.isolate(node.reads.pick(call.values))
        returned = input_of(node, call, copies)
        if self._action is not None:
            try:
                told = {"error": call.failure} if call.failure and self._action.takes_error else {}
                returned = self._action.call(step, returned, partial(self._metadata, call), **told)
                if type(returned) is not dict:
                    returned = await _resolved(step, returned)
            except ParentCommand as raised:
                returned = _commands(raised)
            except GraphInterrupt as raised:
                if is_bare(raised):
                    raise NodeInterrupt(None) from None
                raise
        if call.pushed:
            returned = [*call.pushed, *parts_of(returned)]
        record: NodeRecord = call.isolate(self._plan.record(node.name, returned))
        if copies and call.is_stored:
            warn_of_lost_changes(self._who, call.values, copies, written := _keys_in(record))
            for key in written:
                if key in copies and self._plan.keys[key].reducer:
                    warn_of_lost_items(self._who, key, call.values[key], copies[key], returned)
        if "parent" in record and step.is_called_by_root:
            raise InvalidGraphError(
                f"{self._who} returned a Command for the parent graph, but this graph has no "
                "parent. Leave out graph=."
            )
        if call.is_stored and _is_chat(self._plan):
            note_messages(step, updates_in(record), call.values.get("messages", ()))
        record["unrouted"] = True
        if call.is_stored and type(returned) is not dict and not record.keys().isdisjoint(ROUTES):
            step.note(GOTOS, [len(record.get(key, ())) for key in ROUTES])
        if self._follows_edges(step.spec) and not call.is_routed_apart:
            try:
                record = with_routes(record, await self._route(step, call, record))
            except Exception as error:  # The node has finished all the same.
                call.routing_error = error
        if kept := kept_in(step):
            record["kept"] = kept
        is_input = node.name == START and step.is_called_by_root
        if node.name == START and not is_input and call.is_stored:
            record[OUTLINE] = self._plan.outline()
        if is_input and step.attempt.has_stored_input and record.pop("update", None):
            record["input"] = True
            if self._plan.has_aliases:
                record["aliased"] = True
        return record

    def _follows_edges(self, spec: Spec) -> bool:
        """Whether the node's own step routes. Routes are never cached, and are retried alone."""
        if self._node.cache_policy is not None:
            return False
        return not self._routers or (self._router_kinds == {spec.is_async} and not self._retries)

    async def _route_alone(self, step: RunningStep) -> NodeRecord:
        call = step.kwargs["call"]
        return await self._route(step, call, call.record or {})

    async def _route(self, step: RunningStep, call: NodeCall, record: NodeRecord) -> NodeRecord:
        plan, name = self._plan, self._node.name
        routes = plan.fixed_routes(name, record)
        if name == START and (defaults := plan.keys.defaults(call.values, *call.given)):
            routes["defaults"] = call.isolate(defaults)
        if not self._routers or "parent" in record:
            return routes
        # Routers see the node's own update. A reducer may work in place, so it gets copies.
        written = _keys_in(record)
        copies = call.isolate(call.values)
        own = {**routes, "update": call.isolate(record.get("update", ()))}
        if not call.is_stored:
            reduced = (key for key in written if key in copies and plan.keys[key].reducer)
            copies = {**copies, **{key: copy.copy(copies[key]) for key in reduced}}
        values, who = plan.keys.merged(copies, [(name, own)]), f"The router after {name!r}"
        for router in self._routers:
            state = (router.reads or self._node.reads).instance(values, call.remaining)
            chosen = router.action.call(step, state, partial(self._metadata, call))
            if type(chosen) is not str:
                chosen = await _resolved(step, chosen)
            plan.lead_to(who, [_target(who, router, each) for each in listed(chosen)], routes)
        if call.is_stored:
            warn_of_lost_changes(who, call.values, copies, written)
        return routes

    def _metadata(self, call: NodeCall) -> dict[str, Any]:
        place = {"langgraph_step": call.step, "langgraph_node": call.task.node}
        return {**place, "langgraph_path": path_of(call.task), **(self._node.metadata or {})}


def _is_chat(plan: GraphPlan) -> bool:
    reducer = plan.keys["messages"].reducer if "messages" in plan.keys else None
    return getattr(reducer, "func", reducer) is add_messages


def input_of(node: Node, call: NodeCall, values: Values) -> Any:
    if not call.given:
        return node.reads.instance(values, call.remaining)
    return call.given[0] if node.name == START else call.isolate(call.given[0])


def state_around(step: RunningStep | None, *, for_user: bool) -> Any:
    """The state of the graph in whose node the step runs, even if a send gave that its input.

    It is a copy if the user's code will see it, as the state's own class does.
    """
    while step is not None:
        if isinstance(call := step.kwargs.get("call"), NodeCall) and call.reads is not None:
            values = call.reads.pick(call.values)
            if for_user or not call.reads.is_dict:
                values = call.isolate(values)
            return call.reads.instance(values, call.remaining)
        step = step.caller
    return None


async def _resolved(step: RunningStep, value: Any) -> Any:
    if step.spec.is_async:
        return await value if inspect.isawaitable(value) else value
    if inspect.iscoroutine(value):
        value.close()
        raise UsageError(
            f"{step.spec.label!r} returned a coroutine, but is not async itself. Write it "
            "with `async def`, and await that there."
        )
    return value.result() if isinstance(value, Future) else value


def _target(who: str, router: Router, chosen: Any) -> Any:
    if router.paths is None or is_send(chosen):
        return chosen
    try:
        return router.paths[chosen]
    except (KeyError, TypeError):
        known = ", ".join(map(repr, router.paths))
        raise InvalidGraphError(f"{who} returned {chosen!r}, but its paths are {known}.") from None


def _commands(raised: ParentCommand) -> list[Command[Any]]:
    """A subgraph's commands are plain data by now. One that the node raised is as if returned."""
    return [each if is_command(each) else _command(*each) for each in raised.args]


def _command(update: Any, gotos: list[Any]) -> Command[Any]:
    return Command(
        update=update, goto=[to if isinstance(to, str) else send_from(*to) for to in gotos]
    )


def _keys_in(record: NodeRecord) -> set[str]:
    return {key for update in updates_in(record) for key in update}
