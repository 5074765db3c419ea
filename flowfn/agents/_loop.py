"""The agent's loop. Each hook, model turn and tool call is a step whose result is an update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage

from flowfn._adapter.command import Command
from flowfn._adapter.inputs import is_command
from flowfn._api.control import stop_if_drained
from flowfn._api.runtime import get_config, get_runtime
from flowfn._lowlevel import step_in_flow
from flowfn._model.errors import UsageError
from flowfn._model.policies import check_choice
from flowfn.agents import _steps
from flowfn.agents._approvals import Approvals
from flowfn.agents._model import MODEL, ModelCaller, setup_of_request
from flowfn.agents._recorded import RecordedSteps
from flowfn.agents._setup import SETUP
from flowfn.agents._state import (
    INVALID,
    JUMP,
    STRUCTURED,
    JumpTo,
    Schema,
    State,
    Update,
    last_turn,
    open_calls,
    with_ids,
)
from flowfn.agents._steps import NODE
from flowfn.agents._tools import Toolbox
from flowfn.agents.middleware._base import Chain, Hook
from flowfn.agents.middleware._requests import ModelRequest
from flowfn.graph import END, GraphRecursionError
from flowfn.graph._errors import ParentCommand
from flowfn.graph._plan import for_parent

_RECURSION_LIMIT = 9999
_MOST_INVALID_TURNS = 3
_GIVING_UP = "invalid_calls"

Result = Update | list[Update] | None


@dataclass(frozen=True)
class AgentPlan:
    """What `create_agent` was given, checked."""

    name: str | None
    schema: Schema
    request: ModelRequest[Any]
    """Each request to the model is made from this one."""
    toolbox: Toolbox
    model_wrappers: Chain
    hooks: Mapping[str, Mapping[str, Hook]]
    """By kind, and then by name in the order in which they run."""


class AgentLoop:
    """One attempt of an agent's run."""

    def __init__(self, plan: AgentPlan, state: State) -> None:
        self._plan, self._state = plan, state
        self._own_step = step_in_flow("An agent")
        self._caller = ModelCaller(
            plan.model_wrappers, plan.name, state.has_message, plan.toolbox.can_run
        )
        self._recorded = RecordedSteps()
        self._approvals = Approvals(plan.hooks["after_model"])
        self._round = self._stages = self._invalid_turns = 0
        self._limit = get_config().get("recursion_limit", _RECURSION_LIMIT)
        self._has_response = False
        self._setup: str | None = None
        if self._own_step.attempt.stores:
            self._setup = setup_of_request(plan.request, plan.model_wrappers)

    async def run(self) -> None:
        goto: str | None = await self._hooks("before_agent") or "model"
        while goto is not None:
            if goto == "model" and self._invalid_turns >= _MOST_INVALID_TURNS:
                goto = await self._give_up()
            elif goto == "model":
                self._round += 1
                goto = await self._hooks("before_model") or await self._model()
            elif goto == "tools":
                goto = await self._tools()
            elif (goto := await self._hooks("after_agent")) == "end":
                return

    async def _model(self) -> str:
        async def turn() -> Result:
            _steps.note(SETUP, self._setup)
            values, blank = self._state.read(), self._plan.request
            own = {"messages": list(values["messages"]), "tools": list(blank.tools)}
            request = blank.override(**own, state=values, runtime=get_runtime(), model_settings={})
            updates = await self._caller.turn(request)
            return updates if len(updates) > 1 else updates[0]

        self._recorded.enter_model()
        self._approvals.forget()
        result = await self._step(MODEL, turn, self._plan.model_wrappers.is_async())
        self._has_response = updates_in(result)[0].get(STRUCTURED) is not None
        jump = self._merge(result) or await self._hooks("after_model")
        if open_calls(self._state.messages):
            return jump or "tools"
        self._count_if_invalid()
        if jump:
            return jump
        # Results with no call left to run are from a hook, or about an invalid response.
        return "model" if last_turn(self._state.messages)[1] and not self._has_response else "end"

    async def _tools(self) -> str:
        self._count_stage()
        state, toolbox = self._state, self._plan.toolbox
        calls, (asked, _) = open_calls(state.messages), last_turn(state.messages)
        at, values = (self._round,), self._approvals.for_tools(state.read())
        guard = self._approvals.guard
        futures = toolbox.start(calls, at, values, _to_update, guard=guard, state=state, tag=NODE)
        state.unmerged = lambda: _steps.finished(futures)
        results = [await _steps.result_of(future) for future in futures]
        state.unmerged = tuple
        goes_on, jump = self._recorded.went_on(), self._merge(results)
        self._approvals.forget()
        if calls:
            self._count_if_invalid()
        if goes_on is None:
            goes_on = not (self._has_response or (calls and self._returns_directly(asked)))
        return jump or ("model" if goes_on else "end")

    def _returns_directly(self, asked: AIMessage | None) -> bool:
        """A result names the tool that ran, which after an edit is not the one asked for."""
        by_name, (_, results) = self._plan.toolbox.by_name, last_turn(self._state.messages)
        ran = {each.tool_call_id: each.name for each in results if each.name in by_name}
        calls = asked.tool_calls if asked else []
        tools = [by_name.get(ran.get(call["id"] or "") or call["name"]) for call in calls]
        return bool(tools) and all(tool and tool.return_direct for tool in tools)

    def _count_if_invalid(self) -> None:
        """Once a turn's calls have their results, count it if none of them made sense."""
        if not open_calls(self._state.messages):
            marks = [INVALID in r.response_metadata for r in last_turn(self._state.messages)[1]]
            self._invalid_turns = self._invalid_turns + 1 if marks and all(marks) else 0

    async def _give_up(self) -> str:
        async def say_why() -> Result:
            results = last_turn(self._state.messages)[1]
            text = (
                f"The agent stopped, as the model made invalid calls in {_MOST_INVALID_TURNS} "
                "turns in a row. It was last told:"
            )
            told = "\n".join([text, *(each.text for each in results)])
            mark = {"stop_reason": _GIVING_UP}
            message = AIMessage(told, name=self._plan.name, response_metadata=mark)
            return with_ids({"messages": [message]})

        self._merge(await self._step(_GIVING_UP, say_why, _steps.on_loop()))
        self._invalid_turns = 0
        return "end"

    async def _hooks(self, kind: str) -> str | None:
        """Run the hooks of one kind, until one of them jumps."""
        for name, hook in self._recorded.hooks(kind, self._plan.hooks[kind]):
            is_async = hook.is_async() if hook else _steps.on_loop()
            shown = self._approvals.shown_to(name, self._state)
            result = await self._step(name, partial(self._call, hook), is_async)
            jump = self._merge(result)
            self._approvals.note(name, shown, updates_in(result), self._state)
            if jump:
                return jump
        return None

    async def _call(self, hook: Hook | None) -> Result:
        if hook is None:
            return None
        result = await hook(self._state.read(), get_runtime())
        if not (isinstance(result, Mapping | None) or is_command(result)):
            raise UsageError(f"{hook.name} returned {result!r}. Return a dict of updates, or None.")
        return None if result is None else _to_update(result)

    async def _step(self, name: str, work: _steps.Work[Result], is_async: bool) -> Result:
        self._count_stage()
        at, state = self._round, self._state

        async def tidied() -> Result:
            result = await work()
            # A jump to the tools with no open call is no jump, or the model would be asked for
            # ever. It is dropped from the record, as older runs went on to the model with theirs.
            jumps = [each for each in updates_in(result) if each.get(JUMP) == "tools"]
            if jumps and not open_calls(state.trying(updates_in(result))[0].messages):
                for each in jumps:
                    del each[JUMP]
            return result

        options = {"state": state, "about": self._setup, "tag": NODE}
        return await _steps.run(name, at, tidied, is_async=is_async, **options)

    def _merge(self, result: Result) -> str | None:
        """Fold a result into the state, and return where it jumps."""
        updates = updates_in(result)
        self._state.apply(*updates)
        if commands := [each[Command.PARENT] for each in updates if Command.PARENT in each]:
            raise ParentCommand(*commands)
        return next((each[JUMP] for each in updates if each.get(JUMP)), None)

    def _count_stage(self) -> None:
        if (control := self._own_step.resources.control) is not None:
            stop_if_drained(self._own_step, control)
        self._stages += 1
        if self._stages > self._limit:
            raise GraphRecursionError(
                f"The agent has not ended after {self._limit} hooks, model turns and sets of tool "
                "calls. To let it go on, continue it with a higher config['recursion_limit']."
            )


def updates_in(result: Result) -> list[Update]:
    return [result] if isinstance(result, dict) else result or []


def _to_update(result: Any) -> Update:
    if isinstance(result, ToolMessage):
        result = {"messages": [result]}
    elif is_command(result):
        if result.graph is not None:
            return {Command.PARENT: for_parent(result)}
        jump = {JUMP: "end" if result.goto == END else result.goto} if result.goto else {}
        result = {**(result.update or {}), **jump}
    if result.get(JUMP) is not None:
        check_choice(JUMP, result[JUMP], JumpTo)
    return with_ids(result)
