"""The flow that runs an agent's loop, and keeps its conversation from run to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._adapter.chunks import Namespace, Outlet, Path, Translator
from flowfn._adapter.command import edits_state
from flowfn._adapter.flow import Flow
from flowfn._adapter.request import Config, Request, RunOptions, request_of
from flowfn._adapter.state.checkpoints import Checkpoint
from flowfn._adapter.streams import AsyncStream
from flowfn._api.flow import FlowOptions
from flowfn._api.operations import Operations
from flowfn._concurrency import locks
from flowfn._concurrency.signal import run_now
from flowfn._hosts.loops import running_asyncio
from flowfn._lowlevel import Host, Spec, step_in_flow
from flowfn._model.errors import UsageError
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt
from flowfn._model.policies import Final
from flowfn._model.records import Run
from flowfn._model.resources import FLOW
from flowfn._savers.tables import Tables
from flowfn.agents import _history, _steps
from flowfn.agents._loop import AgentLoop, AgentPlan
from flowfn.agents._state import State, Update, with_ids
from flowfn.agents._steps import NODE

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AgentTranslator(Translator):
    """An agent's chunks. A step sends the state if it finds it changed, so replay sends none."""

    def __init__(self, flow: Spec, request: Request, channel: Outlet | None) -> None:
        super().__init__(flow, request, channel)
        self._lock = locks.Lock()
        self._states: dict[Namespace, tuple[State, int]] = {}
        self._has_resumed = False

    def __call__(self, event: Event) -> None:
        if event.kind == "ended" and event.error is not None and self.messages is not None:
            self.messages.take_back((self.root, *event.path))  # A fallback or a retry may follow.
        super().__call__(event)

    def on_resume(self, values: Any) -> None:
        self._has_resumed = True
        super().on_resume(values)

    def on_start(self, path: Path, event: Event) -> None:
        if path[-1].tag == NODE:
            state = event.args[-1]
            self._show(self.flow_namespace(path), state)
            if self.messages is not None:
                self.messages.pass_over({"messages": state.messages})
            if self.wants_tasks:
                task = {"id": path[-1].id, "name": path[-1].name, "input": state.read()}
                self.send_task(path, "task", {**task, "triggers": (f"branch:to:{task['name']}",)})
        elif path[-1].tag != FLOW:
            super().on_start(path, event)

    def on_replay(self, path: Path, event: Event) -> None:
        pass

    def on_end(self, path: Path, value: Any, error: BaseException | None) -> None:
        tag, namespace = path[-1].tag, self.flow_namespace(path)
        if tag == FLOW and namespace in self._states:
            self._show(namespace, self._states.pop(namespace)[0])
        elif tag == NODE and error is None:
            self.send_update(path, value, value or {})
        elif len(path) > 1:
            super().on_end(path, value, error)

    def on_pause(self, path: Path, interrupts: tuple[Interrupt, ...]) -> None:
        state, _ = self._states.pop(self.flow_namespace(path), (None, 0))
        self.send_pause(path, {} if state is None else state.so_far(), interrupts)

    def namespace(self, path: Path) -> Namespace:
        """An agent is no level of its own: a subagent's namespace is the tool call's."""
        owners = [path[i - 1] for i in range(1, len(path)) if path[i].tag == FLOW]
        return tuple(f"{owner.name}:{owner.id}" for owner in owners)

    def _show(self, namespace: Namespace, state: State) -> None:
        with self._lock:  # Parallel tool calls start on threads of their own.
            _, shown = self._states.get(namespace, (state, -1))
            self._states[namespace] = state, state.version
            is_known, self._has_resumed = self._has_resumed or shown == state.version, False
            if not is_known and "values" in self.wanted:
                self.send(namespace, "values", state.schema.to_output(state.read()))


class Agent(Flow[..., dict[str, Any], dict[str, Any]]):
    """What `create_agent` returns: a flow from `{"messages": ...}` to the agent's state."""

    _translator = AgentTranslator

    def __init__(self, plan: AgentPlan, options: FlowOptions) -> None:
        def agent(input: Any, *, previous: Any = None) -> Any:
            return run_now(self._converse(input, previous))

        async def on_loop(input: Any, *, previous: Any = None) -> Any:
            return await self._converse(input, previous)

        super().__init__(agent, partial(_remake, plan, options), options)
        self.__name__ = self.name
        self._plan = plan
        spec = replace(self._program.spec, fn=on_loop, is_async=True)
        self._async_program = replace(self._program, spec=spec)

    async def _converse(self, input: Any, previous: Any) -> Any:
        state = State(self._plan.schema, previous)
        if (request := request_of(step_in_flow("An agent"))) is not None:
            request.progress = state
        work = partial(self._open, state, input)
        state.apply(*await _steps.run(_history.OPENING, None, work, state=state))
        await AgentLoop(self._plan, state).run()
        values = state.read()
        output = state.schema.to_output(values)
        return output if len(output) == len(values) else Final(value=output, save=values)

    async def _open(self, state: State, input: Any) -> list[Update]:
        step = step_in_flow("An agent")
        left_over: list[Update] = []
        if step.is_called_by_root and step.attempt.stores:
            do = self._operations(step.attempt.thread_id)
            load = await do.read(step.host, lambda t, run: _history.left_over_for(t, do, run))
            left_over = load(state)
        return _history.opening(state, left_over, input)

    def _check(self, request: Request) -> None:
        refuse_breakpoints(*request.breakpoints)
        if edits_state(request.input):
            raise UsageError(
                "An agent takes Command(resume=...) alone. To change a call, answer with an "
                '"edit" decision. To change the state, use update_state, which ends the run.'
            )
        if request.has_new_input:
            self._plan.schema.to_input(request.input)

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

    async def _checkpoints(self, tables: Tables, do: Operations, run: Run) -> list[Checkpoint]:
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
        whole = state.read()
        final = Final(value=schema.to_output(whole), save=whole)
        return await super()._update_state(host, config, final, None)


def refuse_breakpoints(before: object, after: object) -> None:
    if before or after:
        raise UsageError(
            "An agent has no interrupt_before or interrupt_after. To stop before a tool, pass "
            "middleware=[HumanInTheLoopMiddleware({'tool_name': True})]. To stop anywhere else, "
            "call interrupt() in a hook, such as @before_model."
        )


def _remake(plan: AgentPlan, options: FlowOptions, fn: Callable[..., Any]) -> Agent:
    return Agent(plan, options)
