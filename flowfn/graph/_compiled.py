"""A compiled graph: a flow whose body is the superstep loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._adapter.chunks import GRAPH
from flowfn._adapter.command import Command, EmptyInputError, answers_in, edits_state
from flowfn._adapter.flow import Flow
from flowfn._adapter.invocation import Invocation
from flowfn._adapter.nested import is_nested
from flowfn._adapter.request import Config, Request
from flowfn._adapter.state.checkpoints import Checkpoint, configurable, task_id, wanted_checkpoint
from flowfn._adapter.state.snapshots import config_of
from flowfn._api.flow import FlowOptions
from flowfn._api.operations import Operations
from flowfn._api.task import clear_cache
from flowfn._concurrency.signal import run_now
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, step_in_flow
from flowfn._model.errors import UsageError
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Run
from flowfn._runs.answers import Answer
from flowfn._runs.runs import Taken
from flowfn._savers.tables import Tables
from flowfn.graph._branches import BranchPoint
from flowfn.graph._checkpoints import of_graph, questions_among
from flowfn.graph._copies import isolated
from flowfn.graph._drawing import draw
from flowfn.graph._frontier import START, NodeRecord
from flowfn.graph._loop import SuperstepLoop
from flowfn.graph._nodes import NodeSteps
from flowfn.graph._plan import GraphPlan, Names, Node
from flowfn.graph._positions import BREAKPOINT, EDIT
from flowfn.graph._streaming import GraphProgress

if TYPE_CHECKING:
    from flowfn._drawing.diagram import Graph
    from flowfn.graph._builder import StateGraph


class GraphInvocation(Invocation):
    """`invoke` and `stream` on a graph's thread: what each kind of input means there."""

    flow: CompiledStateGraph

    async def _run_stored(self, host: Host, do: Operations) -> Outcome[Any]:
        given, config = self.request.input, self.request.config
        is_input = self.request.has_new_input
        is_plain = not (wanted_checkpoint(config) or configurable(config).get("checkpoint_ns"))
        if is_plain and is_input and await self._has_ended(host, do):
            return await do.start(host, self.flow._arguments(given))
        if is_plain and not is_input and not edits_state(given):
            return await self._go_on(host, do)
        base = await BranchPoint(self.flow._plan, do, config).read(host)
        if is_input:
            await base.branch(host, "input", *base.state(), given)
        elif edits_state(given):
            await self._edit(host, do, base)
        elif base.is_newest or base.checkpoint is None:
            return await self._go_on(host, do)
        elif given is not None and answers_in(given):
            await base.answer_again(host, answers_in(given))
        else:
            values, frontier = base.state()
            input = base.checkpoint.view.input if START in frontier.nodes else None
            await base.branch(host, "fork", values, replace(frontier, is_held=False), input)
        return await do.resume(host, [])

    async def _has_ended(self, host: Host, do: Operations) -> bool:
        """Whether a result holds the thread's state. None holds that of an unfinished run."""
        saver, thread = do.checkpointer._saver, do.address.thread
        run = await host.read(saver, lambda tables: tables.current_run(thread))
        return run is None or run.status == "done"

    async def _go_on(self, host: Host, do: Operations) -> Outcome[Any]:
        given = [] if self.request.input is None else answers_in(self.request.input)
        outcome = await self._current(host, do)
        if outcome.status in ("done", "cancelled") and not given:
            if self._translator is not None and outcome.status == "done":
                snapshot = await self.flow._get_state(host, self.request.config, subgraphs=False)
                self._translator.on_resume(snapshot.values)
                self._translator.on_checkpoint(snapshot)
            return outcome
        passes, is_bare = _passes(outcome), len(given) == 1 and given[0].to is None
        if not (passes and is_bare) or questions_among(outcome.interrupts):
            return await do.resume(host, passes + given)
        # An edit or a breakpoint came before the question, which the node has yet to ask.
        outcome, at = await do.resume(host, passes), self.request.progress
        is_same_superstep = isinstance(at, GraphProgress) and at.position == at.resumed_at
        if questions_among(outcome.interrupts) and is_same_superstep:
            return await do.resume(host, given)
        return outcome

    async def _edit(self, host: Host, do: Operations, base: BranchPoint) -> None:
        command, plan, checkpoint = self.request.input, self.flow._plan, base.checkpoint
        record: NodeRecord = plan.record(EDIT.label, command)
        if "parent" in record:
            raise UsageError("This graph has no parent, so leave graph= out of the Command.")
        record |= plan.fixed_routes(EDIT.label, record)
        values, frontier = base.state()
        values = plan.keys.merged(values, [(EDIT.label, isolated(record))])
        given = answers_in(command)
        if checkpoint is not None and base.is_newest and not checkpoint.run.finished:
            outcome = await do.outcome(host)
            await base.command(host, record, _passes(outcome) + given)
        elif given:
            error = UsageError if checkpoint else EmptyInputError
            raise error(
                f"Thread {do.address.thread!r} does not wait at this checkpoint, so a Command "
                "cannot both answer and edit. Call update_state() first, and then answer."
            )
        elif checkpoint is None:  # The graph is entered too.
            entry: Any = Command(goto=command.goto, resume=None) if command.goto else {}
            await base.branch(host, "input", values, frontier, entry)
        else:
            frontier = replace(frontier.besides(record), is_held=False)
            await base.branch(host, "fork", values, frontier)

    async def _announce(self, host: Host, do: Operations, taken: Taken) -> None:
        """Open the stream. The loop sends the rest itself."""
        assert self._translator is not None
        self._translator.open(task_id(taken.run))
        if self._translator.wants_checkpoints:
            checkpoints = await self._checkpoints_of(host, do, taken.run)
            self._translator.parent_checkpoint = checkpoints[0].parent


def _passes(outcome: Outcome[Any]) -> list[Answer]:
    return [Answer(True, each.id) for each in outcome.interrupts if each.key == BREAKPOINT]


class CompiledStateGraph(Flow[[Any], Any, Any]):
    """What `StateGraph.compile` returns: a flow that takes an update, and returns the state.

    On a thread, each run goes on from the state of the last. A breakpoint pauses the run with an
    interrupt, which `invoke(None, config)` or any answer passes.
    """

    _invocation = GraphInvocation

    def __init__(
        self,
        builder: StateGraph,
        plan: GraphPlan,
        before: Names,
        after: Names,
        options: FlowOptions,
    ) -> None:
        breakpoints = plan.named(before), plan.named(after)
        plan = replace(plan, name=options["name"] or "", breakpoints=breakpoints)
        self.builder, self._plan = builder, plan
        self._steps = {name: NodeSteps(plan, node) for name, node in plan.nodes.items()}
        body = _body(plan, self._steps)
        body.__name__ = body.__qualname__ = plan.name
        super().__init__(body, partial(_recompiled, builder, plan, before, after, options), options)
        self._program.spec = replace(self._program.spec, tag=GRAPH)

    @property
    def nodes(self) -> dict[str, Node]:
        return dict(self._plan.nodes)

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

    def __repr__(self) -> str:
        return f"<graph {self.name}>"

    # Inputs and outputs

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

    async def _checkpoints(self, tables: Tables, do: Operations, run: Run) -> list[Checkpoint]:
        return await of_graph(self._plan, tables, do, run)

    async def _update_state(
        self, host: Host, config: Config, values: Any, as_node: str | None
    ) -> dict[str, Any]:
        do = self._on_thread(config)
        base = await BranchPoint(self._plan, do, config).read(host)
        id = await base.update(host, self._steps, self.store, values, as_node)
        return config_of(do.address.thread, id)


def _body(plan: GraphPlan, nodes: dict[str, NodeSteps]) -> Callable[[Any], Any]:
    async def on_loop(input: Any) -> Any:
        return await SuperstepLoop(plan, nodes, step_in_flow("A graph")).run(input)

    def on_thread(input: Any) -> Any:
        return run_now(on_loop(input))

    return on_loop if plan.is_async else on_thread


def _recompiled(*arguments: Any) -> CompiledStateGraph:
    """Unpickles one. The last argument is the old body."""
    return CompiledStateGraph(*arguments[:-1])
