"""The flow that runs an agent's loop, and keeps its conversation from run to run."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._adapter.chaining import Side, count_as_runnable
from flowfn._adapter.flow import Flow
from flowfn._adapter.inputs import edits_state
from flowfn._adapter.request import Config, Request, RunOptions, request_of
from flowfn._adapter.state.checkpoints import Checkpoint
from flowfn._adapter.streams import AsyncStream
from flowfn._api.flow import FlowOptions
from flowfn._api.operations import Records
from flowfn._concurrency.signal import run_now
from flowfn._hosts.loops import running_asyncio
from flowfn._lowlevel import Host, step_in_flow
from flowfn._model.errors import UsageError
from flowfn._model.policies import Final
from flowfn._model.records import Run
from flowfn._savers.tables import Tables
from flowfn.agents import _history, _steps
from flowfn.agents._chunks import AgentKind
from flowfn.agents._loop import AgentLoop, AgentPlan
from flowfn.agents._state import State, Update, with_ids
from flowfn.graph._errors import ParentCommand
from flowfn.graph._outlines import note_outline, remember
from flowfn.graph._subgraphs import Memory, own_options, prepare_as_subgraph

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from flowfn._drawing.diagram import Graph


class Agent(Flow[..., dict[str, Any], dict[str, Any]]):
    """What `create_agent` returns: a flow from `{"messages": ...}` to the agent's state."""

    def __init__(self, plan: AgentPlan, options: FlowOptions) -> None:
        def agent(input: Any, *, previous: Any = None) -> Any:
            return run_now(self._converse(input, previous))

        async def on_loop(input: Any, *, previous: Any = None) -> Any:
            return await self._converse(input, previous)

        super().__init__(agent, partial(_remake, plan, options), own_options(options))
        prepare_as_subgraph(self._program, options)
        self.__name__ = self.name
        self._plan = plan
        remember(plan.schema)
        self._program.spec = replace(self._program.spec, tag=AgentKind.named(plan.name))
        spec = replace(self._program.spec, fn=on_loop, is_async=True)
        self._async_program = replace(self._program, spec=spec)
        count_as_runnable(Agent)

    async def _converse(self, input: Any, previous: Any) -> Any:
        memory = step_in_flow("An agent").local(Memory)
        state = State(self._plan.schema, memory.recalled or previous)
        if (request := request_of(step_in_flow("An agent"))) is not None:
            request.progress = state
        if (step := step_in_flow("An agent")).attempt.revision is not None:
            from flowfn.agents._backtest import AgentRecords

            step.local(AgentRecords).read(self._plan, state)
        work = partial(self._open, state, input)
        state.apply(*await _steps.run(_history.OPENING, None, work, state=state))
        try:
            await AgentLoop(self._plan, state).run()
        except ParentCommand:
            memory.keep(state.to_save())
            raise
        values = state.to_save()
        memory.keep(values)
        output = state.schema.to_output(values)
        return output if len(output) == len(values) else Final(value=output, save=values)

    async def _open(self, state: State, input: Any) -> list[Update]:
        step = step_in_flow("An agent")
        left_over: list[Update] = []
        if step.is_called_by_root and step.attempt.stores:
            note_outline(step.attempt, state.schema.outline())
            do = self._operations(step.attempt.thread_id)
            load = await do.read(step.host, lambda t, run: _history.left_over_for(t, do, run))
            left_over = load(state)
        return _history.opening(state, left_over, input)

    def _is_named(self) -> bool:
        return self.name != "agent" or self._plan.name is not None

    def _check(self, request: Request) -> None:
        refuse_breakpoints(*request.breakpoints)
        if edits_state(request.input):
            raise UsageError(
                "An agent takes Command(resume=...) alone. To change a call, answer with an "
                '"edit" decision. To change the state, use update_state, which ends the run.'
            )
        if request.has_new_input:
            self._plan.schema.to_input(request.input)

    def _type_of(self, side: Side) -> tuple[Any, Container[str]]:
        schema = self._plan.schema
        return schema.as_type(), schema.not_input if side == "Input" else schema.not_output

    @property
    def output_channels(self) -> list[str]:
        return list(self._plan.schema.to_output(self._plan.schema.keys))

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Graph:
        """Its model, its tools and its hooks."""
        from flowfn.agents._drawing import draw

        return draw(self._plan)

    # Async callers

    def _for_caller(self) -> Self:
        """The agent with an async body, if the caller has the asyncio that LangChain needs."""
        if running_asyncio() is None:
            return self
        twin = self.with_config()
        twin._program, twin._awaits = self._async_program, True
        return twin

    def astream(
        self, input: Any, config: Config | None = None, **options: Unpack[RunOptions]
    ) -> AsyncStream:
        return Flow.astream(self._for_caller(), input, config, **options)

    async def _invoke(self, host: Host, request: Request) -> Any:
        return await Flow._invoke(self._for_caller() if host.loop else self, host, request)

    # Its state, as LangGraph's methods show it

    async def _checkpoints(self, tables: Tables, do: Records, run: Run) -> list[Checkpoint]:
        *earlier, last = await super()._checkpoints(tables, do, run)
        schema = self._plan.schema
        values = await _history.values_of(tables, do, run, schema)
        return [*earlier, replace(last, load=lambda: (schema.to_output(values()), last.load()[1]))]

    async def _update_state(
        self, host: Host, config: Config, values: Any, as_node: str | None
    ) -> dict[str, Any]:
        do, schema = self._on_thread(config), self._plan.schema
        look = partial(_history.values_at, do=do, config=config, schema=schema)
        state = State(schema, (await host.read(do.checkpointer._saver, look))())
        new = with_ids(values or {})
        last = state.trying([new])[0].messages[-1:]
        says_more = any(each.type != "tool" and not state.has_message(each.id) for each in last)
        state.apply(*(_history.closing(state, new) if says_more else ()), new)
        whole = state.to_save()
        final = Final(value=schema.to_output(whole), save=whole)
        return await super()._update_state(host, config, final, None)


def refuse_breakpoints(before: object, after: object) -> None:
    if before or after:
        raise UsageError(
            "An agent has no interrupt_before or interrupt_after. To stop before a tool, pass "
            "middleware=[HumanInTheLoopMiddleware({'tool_name': True})]. To stop anywhere else, "
            "call interrupt() in a hook, such as @before_model."
        )


def _remake(
    plan: AgentPlan, options: FlowOptions, fn: Callable[..., Any], **changes: Unpack[FlowOptions]
) -> Agent:
    return Agent(plan, options | changes)
