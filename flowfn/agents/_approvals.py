"""The last check before a tool runs: its reviewers have seen the call that is about to be made.

A reviewer asks in its `after_model` hook. But another hook may jump past that or change the calls
afterwards, and a wrapper or an edit may turn a call into one of another tool. Such a call is put
to the reviewer here. What each has seen follows from the loop's steps, so none of it is stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from flowfn._api.runtime import get_runtime
from flowfn._model.errors import UsageError
from flowfn.agents import _steps
from flowfn.agents._recorded import has_begun
from flowfn.agents._state import State, Update, open_calls
from flowfn.agents.middleware._base import AsyncToolHandler, Hook
from flowfn.agents.middleware._requests import ToolCallRequest
from flowfn.agents.middleware._review import APPROVED, HumanInTheLoopMiddleware, ask

Action = dict[str, Any]
"""A call's `name` and `args`."""

LANGCHAIN_EDITS = "hitl_edited_tool_calls"
"""The key of the state where LangChain's reviewers keep their edits, all of them in one."""

_CHECK = "approval.check"

_let_through: ContextVar[Mapping[object, Action]] = ContextVar("flowfn_let_through")


@contextmanager
def let_through(reviewer: HumanInTheLoopMiddleware, call: Mapping[str, Any]) -> Iterator[None]:
    """For a reviewer that asks in its `wrap_tool_call`: this is the call that it has seen."""
    # A copy, as a later wrapper may change the call in place.
    token = _let_through.set({**_let_through.get({}), reviewer: deepcopy(_action_of(call))})
    try:
        yield
    finally:
        _let_through.reset(token)


def reviewer_of(middleware: object) -> HumanInTheLoopMiddleware | None:
    """Who says which calls need this middleware's approval, and asks about those that it missed.

    Middleware that reviews calls in its own `after_model` gets the check by having a `_reviewer`.
    """
    if isinstance(middleware, HumanInTheLoopMiddleware):
        return middleware
    return getattr(middleware, "_reviewer", None)


class Approvals:
    """What each reviewer has let through of the model's last turn, in one attempt."""

    def __init__(self, after_model: Mapping[str, Hook]) -> None:
        found = {
            name: reviewer_of(getattr(hook.sync or hook.awaitable, "__self__", None))
            for name, hook in after_model.items()
        }
        self._reviewers = {name: reviewer for name, reviewer in found.items() if reviewer}
        self.forget()

    def forget(self) -> None:
        """A decision is for one turn, though a model may use its call's id again."""
        self._passed: dict[tuple[str, str], Action] = {}
        self._edits: dict[str, Action | None] = {}
        self._late: list[tuple[Any, Any]] = []

    def shown_to(self, hook: str, state: State) -> dict[str, str]:
        """The tool of each call that a hook is about to review, by the call's id."""
        calls = open_calls(state.messages) if hook in self._reviewers else ()
        return {call["id"]: call["name"] for call in calls}

    def note(
        self, hook: str, shown: Mapping[str, str], updates: Iterable[Update], state: State
    ) -> None:
        """Take in a hook's review. An edit approves new arguments, and never another tool."""
        if not shown:
            return
        edits = {id: edit for each in updates for id, edit in each.get(APPROVED, {}).items()}
        self._edits |= {id: edit or self._edits.get(id) for id, edit in edits.items()}
        for call in open_calls(state.messages):
            action = _action_of(edits.get(call["id"]) or call)
            if action["name"] == shown.get(call["id"]):
                self._passed[hook, call["id"]] = deepcopy(action)

    def for_tools(self, values: Update) -> Update:
        """The state with this turn's approvals alone, and with those of every reviewer."""
        edits = {id: edit for id, edit in self._edits.items() if edit}
        own = {APPROVED: self._edits, LANGCHAIN_EDITS: edits}
        return {**values, **{key: value for key, value in own.items() if key in values}}

    async def guard(self, call: Any, request: ToolCallRequest, run: AsyncToolHandler) -> Any:
        """The innermost wrapper of a tool. `call` is the one in the conversation."""
        if not self._reviewers and _CHECK in _steps.unclaimed_names():
            raise UsageError(
                f"A call of {call['name']} was put to a reviewer, and the agent no longer has "
                "that middleware, so the answer would be ignored. Put it back and continue the "
                "run with invoke(None, config), or send a new message."
            )
        meant = _action_of(self._edits.get(call["id"]) or call)
        aware = [name for name in self._reviewers if self._passed.get((name, call["id"])) == meant]
        seen, wrapping = dict.fromkeys(aware, meant), _let_through.get({})
        seen |= {name: wrapping[each] for name, each in self._reviewers.items() if each in wrapping}
        return await self._check(seen, run, request, is_wrapped=True)

    async def _check(
        self,
        seen: dict[str, Action],
        run: AsyncToolHandler,
        request: ToolCallRequest,
        *,
        is_wrapped: bool = False,
    ) -> Any:
        """Run the request once every reviewer has seen it. An edit starts the others over."""
        action = _action_in(request)
        name = next((name for name in self._reviewers if seen.get(name) != action), None)
        if name is None or (_CHECK not in _steps.unclaimed_names() and has_begun(action["name"])):
            return await run(request)  # A call that is under way is past asking about.
        reviewer, before = self._reviewers[name], seen.get(name)

        def question_for(action: Action) -> Any:
            call = {**request.tool_call, **action}
            return reviewer._review_of(call, request.state, get_runtime(), request.tool)

        async def choose() -> Any:
            # A wrapper is the program's own code, so it may fill in a call that was approved.
            if is_wrapped and before and before["name"] == action["name"] and question_for(before):
                return None
            return question_for(action)

        async def decided(request: ToolCallRequest) -> Any:
            now = _action_in(request)
            passed = now if now["name"] == action["name"] else action
            still = is_wrapped and now == action
            return await self._check({**seen, name: passed}, run, request, is_wrapped=still)

        # It is recorded, so that an answer is to what was asked, whatever is edited meanwhile.
        question = await _steps.run(_CHECK, name, choose)
        if not question:
            return await decided(request)
        about = name, request.tool_call["id"], action
        decision = next((known for each, known in self._late if each == about), None)
        if decision is None:  # Otherwise a wrapper is trying the call again.
            (decision,) = ask([question])
            self._late.append((deepcopy(about), decision))
        return await reviewer._carry_out(decision, request, decided)


def _action_of(call: Mapping[str, Any]) -> Action:
    return {"name": call["name"], "args": call["args"]}


def _action_in(request: ToolCallRequest) -> Action:
    """What will run is the request's tool, whatever its call is named."""
    action = _action_of(request.tool_call)
    return {**action, "name": request.tool.name} if request.tool else action
