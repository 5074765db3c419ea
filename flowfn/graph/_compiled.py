"""A compiled graph: a flow whose body is the superstep loop."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._adapter.chaining import Side, count_as_runnable
from flowfn._adapter.chunks import GRAPH
from flowfn._adapter.flow import Flow
from flowfn._adapter.invocation import is_nested
from flowfn._adapter.request import Config, Request, RunOptions, StreamMode, merged
from flowfn._adapter.state.checkpoints import Checkpoint, namespace_of
from flowfn._adapter.state.methods import Supersteps
from flowfn._api.flow import FlowOptions
from flowfn._api.operations import Records
from flowfn._api.task import clear_cache
from flowfn._concurrency.signal import run_now
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, step_in_flow
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.outcome import Interrupt
from flowfn._model.records import Run
from flowfn._savers.tables import Tables
from flowfn.graph._branches import BranchPoint
from flowfn.graph._checkpoints import of_graph, questions_among
from flowfn.graph._drawing import draw
from flowfn.graph._fields import fields_of
from flowfn.graph._frontier import START
from flowfn.graph._generic import ContextT, InputT, OfSchemas, OutputT, StateT
from flowfn.graph._invocation import GraphInvocation
from flowfn.graph._jumps import SubgraphPoint
from flowfn.graph._loop import SuperstepLoop
from flowfn.graph._nodes import NodeSteps
from flowfn.graph._outlines import remember
from flowfn.graph._plan import GraphPlan, Names, Node
from flowfn.graph._schema import WHOLE, Key
from flowfn.graph._subgraphs import own_options, prepare_as_subgraph
from flowfn.graph._updates import Editor

if TYPE_CHECKING:
    from pydantic import BaseModel

    from flowfn._drawing.diagram import Graph
    from flowfn.graph._builder import StateGraph

_SETTABLE = ("name", "checkpointer", "store", "cache", "config", "debug", "step_timeout")


class CompiledStateGraph(Flow[[Any], Any, Any], OfSchemas[StateT, ContextT, InputT, OutputT]):
    """What `StateGraph.compile` returns: a flow that takes an update, and returns the state.

    On a thread, each run goes on from the state of the last. A breakpoint pauses the run with an
    interrupt, which `invoke(None, config)` or any answer passes.
    """

    debug = False
    """Whether each call prints its updates and states, unless it says otherwise."""

    _invocation = GraphInvocation
    _has_subgraphs = True

    if not TYPE_CHECKING:  # The parameters are the graph's four, and not a flow's three.
        __class_getitem__ = vars(OfSchemas)["__class_getitem__"]

    def __init__(
        self,
        builder: StateGraph,
        plan: GraphPlan,
        before: Names,
        after: Names,
        options: FlowOptions,
    ) -> None:
        breakpoints = plan.named(before), plan.named(after)
        plan = replace(
            plan, name=options["name"] or "", breakpoints=breakpoints, tuning=replace(plan.tuning)
        )
        self.builder, self._plan = builder, plan
        self._steps = {name: NodeSteps(plan, node) for name, node in plan.nodes.items()}
        body = _body(plan, self._steps)
        body.__name__ = body.__qualname__ = plan.name
        remake = partial(_recompiled, builder, plan, before, after, options)
        super().__init__(body, remake, own_options(options))
        prepare_as_subgraph(self._program, options)
        self._program.spec = replace(self._program.spec, tag=GRAPH)
        remember(plan)
        count_as_runnable(CompiledStateGraph)

    @property
    def step_timeout(self) -> float | None:
        """The seconds that the nodes of one superstep may take. It can be set."""
        return self._plan.tuning.step_timeout

    @step_timeout.setter
    def step_timeout(self, given: Duration | None) -> None:
        self._plan.tuning.step_timeout = (
            None if given is None else to_seconds(given, "step_timeout")
        )

    @property
    def nodes(self) -> dict[str, Node]:
        return dict(self._plan.nodes)

    @property
    def channels(self) -> dict[str, Key]:
        """The keys of its state, each with its `reducer`."""
        return dict(self._plan.keys)

    @property
    def output_channels(self) -> str | list[str]:
        return WHOLE if self._plan.output.is_whole else list(self._plan.output.keys)

    @property
    def input_schema(self) -> type[BaseModel]:
        return self.get_input_schema()

    @property
    def output_schema(self) -> type[BaseModel]:
        return self.get_output_schema()

    def copy(self, update: Mapping[str, Any] | None = None) -> CompiledStateGraph:
        """Another graph like it, with some attributes set, as in `{"checkpointer": saver}`."""
        twin = self.with_config()
        twin._change()  # It gets a plan of its own, which holds `step_timeout`.
        for name, value in (update or {}).items():
            if name not in _SETTABLE:
                raise UsageError(f"copy() cannot set {name!r}. It can set {', '.join(_SETTABLE)}.")
            setattr(twin, name, value)
        return twin

    def get_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> Iterator[tuple[str, CompiledStateGraph]]:
        """The graphs that its nodes are or call, each with its node's path, such as "a|b"."""
        for name, node in self._plan.nodes.items():
            if isinstance(graph := node.subgraph, CompiledStateGraph):
                inner = graph.get_subgraphs(recurse=True) if recurse else ()
                found = [(name, graph), *((f"{name}|{path}", each) for path, each in inner)]
                yield from (pair for pair in found if namespace in (None, pair[0]))

    async def aget_subgraphs(
        self, *, namespace: str | None = None, recurse: bool = False
    ) -> AsyncIterator[tuple[str, CompiledStateGraph]]:
        for pair in self.get_subgraphs(namespace=namespace, recurse=recurse):
            yield pair

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Graph:
        """Its nodes and edges. `xray` opens subgraphs: all of them, or so many levels."""
        return draw(self._plan, xray)

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forget the cached results of these nodes, or of all."""
        blocking(self._clear_cache, nodes)

    async def aclear_cache(self, nodes: Sequence[str] | None = None) -> None:
        await awaiting(self._clear_cache, nodes)

    async def _clear_cache(self, host: Host, nodes: Sequence[str] | None) -> None:
        for name in self._plan.named("*" if nodes is None else nodes):
            await clear_cache(host, self.cache, self._steps[name].spec(routes=False))

    def __get__(self, instance: object, owner: type | None = None, /) -> CompiledStateGraph:  # type: ignore[override]
        """A graph in a class's body is no method."""
        return self

    def _is_named(self) -> bool:
        return self.name != getattr(self.builder.state_schema, "__name__", "graph")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """A notebook draws it from Mermaid's text, with no web service."""
        return {**self.get_graph()._repr_mimebundle_(), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<graph {self.name}>"

    # Inputs and outputs

    def _type_of(self, side: Side) -> tuple[Any, Container[str]]:
        schema = self._plan.input if side == "Input" else self._plan.output
        return schema.kind, fields_of(schema.kind).keys() - schema.keys.keys()

    def _request(
        self, taker: str, input: Any, config: Config | None, options: RunOptions, mode: StreamMode
    ) -> Request:
        if self.debug and options.get("debug") is None:
            options = {**options, "debug": True}
        return super()._request(taker, input, config, options, mode)

    def _check(self, request: Request) -> None:
        if request.has_new_input:
            self._plan.record(START, request.input)
        if any(request.breakpoints) and is_nested(self, request):
            raise UsageError("Give a subgraph its breakpoints in compile(), not in the call.")
        self._plan.breakpoints_with(request.breakpoints)

    def _output(
        self, request: Request, value: Any, interrupts: Sequence[Interrupt] | None = None
    ) -> Any:
        output = self._plan.output
        if interrupts is not None and request.progress is None:
            value = output.plain({})
        value = output.typed(value) if request.is_v2 else value
        return super()._output(request, value, questions_among(interrupts or ()) or None)

    # State

    async def _checkpoints(self, tables: Tables, do: Records, run: Run) -> list[Checkpoint]:
        return await of_graph(self._plan, tables, do, run)

    async def _edit(self, host: Host, config: Config, supersteps: Supersteps) -> dict[str, Any]:
        do, plan, config = self._on_thread(config), self._plan, merged(self.config, config)
        base: BranchPoint | SubgraphPoint
        if namespace_of(config):
            base = await SubgraphPoint.read(host, plan, do, config)
            plan = base.checkpoint.view.recorded.plan
        else:
            base = await BranchPoint(plan, do, config).read(host)
        drafts = await Editor(plan, self.store, config).drafts(host, base.checkpoint, supersteps)
        return await base.update(host, drafts)


def _body(plan: GraphPlan, nodes: dict[str, NodeSteps]) -> Callable[[Any], Any]:
    async def on_loop(input: Any) -> Any:
        step = step_in_flow("A graph")
        if step.attempt.revision is None:
            return await SuperstepLoop(plan, nodes, step).run(input)
        from flowfn.graph._backtest import BacktestLoop

        return await BacktestLoop(plan, nodes, step).run(input)

    def on_thread(input: Any) -> Any:
        return run_now(on_loop(input))

    return on_loop if plan.is_async else on_thread


def _recompiled(*arguments: Any, **changes: Any) -> CompiledStateGraph:
    """Unpickles one, or makes it with other options. The last argument is the old body."""
    builder, plan, before, after, options, _ = arguments
    return CompiledStateGraph(builder, plan, before, after, options | changes)
