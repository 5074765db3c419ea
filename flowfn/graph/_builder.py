"""`StateGraph`."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any

from flowfn._api.flow import FlowOptions, StoreStream
from flowfn._api.places import TracePolicy
from flowfn._api.timeouts import Timeout
from flowfn._checkpointers.opening import CheckpointerLike
from flowfn._model.options import renamed
from flowfn._model.policies import OnMismatch, Retries
from flowfn.graph._actions import Action
from flowfn.graph._compiled import CompiledStateGraph
from flowfn.graph._errors import InvalidGraphError
from flowfn.graph._frontier import END, START
from flowfn.graph._generic import ContextT, InputT, OfSchemas, OutputT, StateT
from flowfn.graph._messages import add_messages
from flowfn.graph._plan import GraphPlan, Names, Node, Router
from flowfn.graph._schema import Key, Keys, Schema
from flowfn.graph._subgraphs import saver_option

if TYPE_CHECKING:
    from typing_extensions import Self

    from flowfn._cache.policy import CachePolicy


class StateGraph(OfSchemas[StateT, ContextT, InputT, OutputT]):
    """Nodes that read a shared state and return updates to it, and the edges between them.

    Args:
        state_schema: A TypedDict, a dataclass or a pydantic model. A key that is
            `Annotated[type, reducer]` merges its updates by `reducer(value, update)`.
        context_schema: The class to make a context into, if it is given as a dict.
        input_schema: The keys that the input may set. The default is the state's.
        output_schema: The keys that a run returns. The default is the state's.
    """

    _node_defaults: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        state_schema: Any,
        context_schema: type | None = None,
        *,
        input_schema: Any = None,
        output_schema: Any = None,
        **old: Any,
    ) -> None:
        context_schema, input_schema, output_schema = renamed(
            "StateGraph()",
            old,
            config_schema=("context_schema", context_schema),
            input=("input_schema", input_schema),
            output=("output_schema", output_schema),
        )
        if not (isinstance(state_schema, type) or hasattr(state_schema, "__origin__")):
            raise InvalidGraphError(
                f"StateGraph() takes the state's class, such as a TypedDict, not {state_schema!r}."
            )
        self.state_schema, self.context_schema = state_schema, context_schema
        self.input_schema = input_schema or state_schema
        self.output_schema = output_schema or state_schema
        keys, kinds = Keys(), (state_schema, self.input_schema, self.output_schema)
        state, input, output = (keys.include(Schema(kind)) for kind in kinds)
        self._plan = GraphPlan(keys, state, input, output, {START: Node(START, None, state)})

    @property
    def nodes(self) -> dict[str, Node]:
        return {name: node for name, node in self._plan.nodes.items() if name != START}

    @property
    def edges(self) -> set[tuple[str, str]]:
        """The plain edges, as pairs of a source and a target."""
        return {(source, end) for source, ends in self._plan.edges.items() for end in ends}

    @property
    def channels(self) -> dict[str, Key]:
        """The keys of all its schemas, each with its `reducer`."""
        return dict(self._plan.keys)

    @property
    def schemas(self) -> dict[Any, dict[str, Key]]:
        """The keys of each class that the state, a node or a router is given as."""
        plan = self._plan
        found = [plan.state, plan.input, plan.output, *(n.reads for n in plan.nodes.values())]
        found += [each.reads for routers in plan.routers.values() for each in routers if each.reads]
        return {schema.kind: dict(schema.keys) for schema in found}

    def set_node_defaults(
        self,
        *,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        timeout: Timeout = None,
        error_handler: Any = None,
    ) -> Self:
        """Give these options to each node that lacks its own, be it added earlier or later."""
        given: dict[str, Any] = {
            "retry_policy": retry_policy,
            "cache_policy": cache_policy,
            "timeout": timeout,
        }
        if error_handler is not None:
            given["error_handler"] = Action(error_handler, "handler")
        chosen = {option: value for option, value in given.items() if value is not None}
        self._node_defaults = {**self._node_defaults, **chosen}
        return self

    def add_node(
        self,
        node: Any,
        action: Any = None,
        *,
        defer: bool = False,
        metadata: dict[str, Any] | None = None,
        input_schema: Any = None,
        retry_policy: Retries = None,
        cache_policy: CachePolicy | None = None,
        timeout: Timeout = None,
        error_handler: Any = None,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        trace_policy: TracePolicy | None = None,
        **old: Any,
    ) -> Self:
        """Add a function, a flow or a graph, under a name or under its own.

        It gets the state, and returns a dict of the keys to change, a `Command` or None. Its
        parameters `config`, `runtime`, `store` and `writer` are injected.

        Args:
            defer: Run it only once no edge leads to any other node.
            input_schema: What it gets of the state. The default is its parameter's annotation.
            error_handler: What runs in its place once it has failed for good. It is like a node,
                and its parameter `error` gets a `NodeError`. The node's edges are not followed.
            destinations: Where its commands may lead, for drawings. A dict gives labels too.
            trace_policy: What LangChain's tracers record of its input and its output.
        """
        retry_policy, input_schema = renamed(
            "add_node()",
            old,
            retry=("retry_policy", retry_policy),
            input=("input_schema", input_schema),
        )
        if isinstance(node, str) == (action is None):
            raise InvalidGraphError("Write add_node(function) or add_node(name, function).")
        called = Action(node if action is None else action, "node")
        name = self._new_name(called.name if action is None else node)
        reads = self._schema(input_schema or called.schema()) or self._plan.state
        ends = called.gotos() if destinations is None else destinations
        labels = dict(ends) if isinstance(ends, Mapping) else dict.fromkeys(ends)
        self._plan.nodes[name] = Node(
            name,
            called,
            reads,
            is_deferred=defer,
            metadata=metadata,
            retry_policy=retry_policy,
            cache_policy=cache_policy,
            timeout=timeout,
            error_handler=None if error_handler is None else Action(error_handler, "handler"),
            destinations=labels,
            trace_policy=trace_policy,
            subgraph=called.find(CompiledStateGraph),
        )
        return self

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        """Add nodes, each a function or a `(name, function)`, with an edge to the next."""
        if not nodes:
            raise InvalidGraphError("add_sequence() needs at least one node.")
        for node in nodes:
            self.add_node(*(node if isinstance(node, tuple) else (node,)))
        for source, target in pairwise(list(self._plan.nodes)[-len(nodes) :]):
            self.add_edge(source, target)
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Run `end_key` after `start_key`. Given a list, it waits until all of them have run."""
        sources = [start_key] if isinstance(start_key, str) else start_key
        if not (isinstance(sources, list | tuple) and sources):
            raise InvalidGraphError(f"An edge begins at a node's name, not at {start_key!r}.")
        if not all(isinstance(name, str) for name in (*sources, end_key)):
            raise InvalidGraphError(f"An edge joins names, not {start_key!r} and {end_key!r}.")
        if END in sources or end_key == START:
            raise InvalidGraphError("No edge can leave END, or lead to START.")
        if isinstance(start_key, str):
            self._plan.edges.setdefault(_text(start_key), []).append(_text(end_key))
        else:
            self._plan.joins.append((tuple(dict.fromkeys(map(_text, sources))), _text(end_key)))
        return self

    def add_conditional_edges(
        self, source: str, path: Any, path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        """After `source`, call `path(state)` for the next: a name, `END`, a `Send`, or a list.

        Args:
            path_map: The node for each value that `path` returns, or a list of those it may name.
        """
        action = Action(path, "router")
        given = (action.choices() or None) if path_map is None else path_map
        paths: dict[Hashable, str] | None = None
        if given is not None:
            paths = dict(given) if isinstance(given, Mapping) else {name: name for name in given}
        router = Router(action, self._schema(action.schema()), paths)
        self._plan.routers.setdefault(_text(source), []).append(router)
        return self

    def set_entry_point(self, key: str) -> Self:
        return self.add_edge(START, key)

    def set_conditional_entry_point(
        self, path: Any, path_map: Mapping[Any, str] | Sequence[str] | None = None
    ) -> Self:
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        return self.add_edge(key, END)

    def compile(
        self,
        checkpointer: CheckpointerLike | bool | None = None,
        *,
        store: Any = None,
        cache: Any = None,
        interrupt_before: Names = None,
        interrupt_after: Names = None,
        debug: bool = False,
        name: str | None = None,
        context: Any = None,
        on_mismatch: OnMismatch | None = None,
        store_stream: StoreStream = False,
    ) -> CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        """Check the graph, and make a flow of it. The options are those of `@entrypoint`.

        Args:
            checkpointer: With True, a subgraph remembers its state from call to call.
            interrupt_before: The nodes to pause before, or "*" for all.
            interrupt_after: The nodes to pause after.
            debug: Print the updates and the states of each call.
            name: The name that its threads are stored under. The default is that of the state's
                class, so name each of the graphs that share both that and a database.
        """
        plan = self._checked_plan()
        options = FlowOptions(
            checkpointer=saver_option(checkpointer),
            name=getattr(self.state_schema, "__name__", "graph") if name is None else name,
            store=store,
            cache=cache,
            context_schema=self.context_schema,
            context=context,
            on_mismatch=on_mismatch,
            store_stream=store_stream,
        )
        graph: CompiledStateGraph[StateT, ContextT, InputT, OutputT]
        graph = CompiledStateGraph(self, plan, interrupt_before, interrupt_after, options)
        graph.debug = debug
        return graph

    def validate(self) -> Self:
        """Check the nodes and edges, as `compile` does."""
        self._checked_plan()
        return self

    def _checked_plan(self) -> GraphPlan:
        """A copy, which later changes to the builder do not reach."""
        plan = self._plan
        for what, name in _names_used(plan):
            if name not in plan.nodes:
                raise InvalidGraphError(f"{what} the unknown node {name!r}. {plan.hint()}")
        if START not in {*plan.edges, *plan.routers, *(s for of, _ in plan.joins for s in of)}:
            raise InvalidGraphError("The graph has no entrypoint. Add one: add_edge(START, node).")
        return replace(
            plan,
            keys=Keys(plan.keys),
            nodes={name: self._with_defaults(node) for name, node in plan.nodes.items()},
            edges=copy.deepcopy(plan.edges),
            joins=list(plan.joins),
            routers={name: list(routers) for name, routers in plan.routers.items()},
        )

    def _with_defaults(self, node: Node) -> Node:
        defaults = self._node_defaults
        if not defaults or node.name == START:
            return node
        lacking = {key: value for key, value in defaults.items() if getattr(node, key) is None}
        for_handler = {key: defaults.get(key) for key in ("retry_policy", "timeout")}
        return replace(node, **lacking, handler_options=for_handler)

    def _schema(self, kind: Any) -> Schema | None:
        return None if kind is None else self._plan.keys.include(Schema(kind))

    def _new_name(self, name: str) -> str:
        name = _text(name)
        if name in (START, END) or name.startswith("flowfn."):
            raise InvalidGraphError(f"The name {name!r} is reserved. Give the node another.")
        if not (name and name.isprintable()) or ":" in name or "|" in name:
            raise InvalidGraphError(
                f"A node's name is printable text with no : or |, not {name!r}."
            )
        if name in self._plan.nodes:
            raise InvalidGraphError(
                f"The graph already has a node {name!r}. Rename one of the two."
            )
        return name


class MessageGraph(StateGraph):
    """A graph whose whole state is a list of messages. `MessagesState` is the newer way."""

    def __init__(self) -> None:
        super().__init__(Annotated[list[Any], add_messages])


def _text(name: str) -> str:
    """A name may be a member of an enum of strings."""
    return str.__str__(name) if isinstance(name, str) else name


def _names_used(plan: GraphPlan) -> Iterator[tuple[str, str]]:
    targets = {name: list(node.destinations) for name, node in plan.nodes.items()}
    for source, ends in plan.edges.items():
        targets.setdefault(source, []).extend(ends)
    for sources, target in plan.joins:
        for source in sources:
            targets.setdefault(source, []).append(target)
    for source, routers in plan.routers.items():
        ends = [end for router in routers for end in (router.paths or {}).values()]
        targets.setdefault(source, []).extend(ends)
    for source, ends in targets.items():
        yield "An edge begins at", source
        yield from ((f"An edge from {source!r} leads to", end) for end in ends if end != END)
