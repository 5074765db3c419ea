"""Limits on how often an agent calls its model and its tools.

The counts are in the agent's state, so a replay finds them as they were.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from langchain_core.messages import AIMessage
from typing_extensions import NotRequired

from flowfn import FlowError, UsageError
from flowfn._model.policies import check_choice
from flowfn.agents._state import AgentState, PrivateStateAttr, feedback, open_calls
from flowfn.agents.middleware._base import PortableMiddleware

ModelExit = Literal["end", "error"]
ToolExit = Literal["continue", "end", "error"]

_NOT_RUN = (
    "Execution stopped before this tool call could run because another tool call in the same "
    "batch exceeded the limit."
)


def _check_limits(thread_limit: int | None, run_limit: int | None) -> None:
    if thread_limit is None and run_limit is None:
        raise UsageError("Give thread_limit=, run_limit= or both.")
    for limit in (thread_limit, run_limit):
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise UsageError(f"A limit is a whole number of calls, 0 or more, not {limit!r}.")


def _passed(limits: Any, on_thread: int, in_run: int, more: int) -> list[tuple[str, int, int]]:
    """Each limit that so many more calls would pass, with its scope and its count."""
    both = ("thread", on_thread, limits.thread_limit), ("run", in_run, limits.run_limit)
    return [(s, n, limit) for s, n, limit in both if limit is not None and n + more > limit]


class ModelCallLimitExceededError(FlowError):
    def __init__(
        self, thread_count: int, run_count: int, thread_limit: int | None, run_limit: int | None
    ) -> None:
        self.thread_count, self.run_count = thread_count, run_count
        self.thread_limit, self.run_limit = thread_limit, run_limit
        reached = _passed(self, thread_count, run_count, more=1)
        listed = ", ".join(f"{scope} limit ({count}/{limit})" for scope, count, limit in reached)
        super().__init__(f"Model call limits exceeded: {listed}")


class ToolCallLimitExceededError(FlowError):
    def __init__(
        self,
        thread_count: int,
        run_count: int,
        thread_limit: int | None,
        run_limit: int | None,
        tool_name: str | None = None,
    ) -> None:
        self.thread_count, self.run_count = thread_count, run_count
        self.thread_limit, self.run_limit = thread_limit, run_limit
        self.tool_name = tool_name
        passed = _passed(self, thread_count, run_count, more=0)
        listed = " and ".join(f"{s} limit exceeded ({n}/{limit} calls)" for s, n, limit in passed)
        subject = f"'{tool_name}' tool" if tool_name else "Tool"
        super().__init__(f"{subject} call limit reached: {listed}.")


class _ModelCounts(AgentState):
    thread_model_call_count: NotRequired[Annotated[int, PrivateStateAttr]]
    run_model_call_count: NotRequired[Annotated[int, PrivateStateAttr]]


class ModelCallLimitMiddleware(PortableMiddleware):
    """Stop the agent once it has called its model so often in this run, or on this thread."""

    state_schema = _ModelCounts

    def __init__(
        self,
        *,
        thread_limit: int | None = None,
        run_limit: int | None = None,
        exit_behavior: ModelExit = "end",
    ) -> None:
        _check_limits(thread_limit, run_limit)
        check_choice("exit_behavior", exit_behavior, ModelExit)
        self.thread_limit, self.run_limit = thread_limit, run_limit
        self.exit_behavior = exit_behavior

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return {"run_model_call_count": 0} if state.get("run_model_call_count") else None

    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        counts = state.get("thread_model_call_count", 0), state.get("run_model_call_count", 0)
        if not _passed(self, *counts, more=1):
            return None
        error = ModelCallLimitExceededError(*counts, self.thread_limit, self.run_limit)
        if self.exit_behavior == "error":
            raise error
        return {"jump_to": "end", "messages": [AIMessage(str(error))]}

    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        keys = "thread_model_call_count", "run_model_call_count"
        return {key: state.get(key, 0) + 1 for key in keys}


class _ToolCounts(AgentState):
    thread_tool_call_count: NotRequired[Annotated[dict[str, int], PrivateStateAttr]]
    run_tool_call_count: NotRequired[Annotated[dict[str, int], PrivateStateAttr]]


class ToolCallLimitMiddleware(PortableMiddleware):
    """Refuse calls of one tool, or of all, past so many in this run or on this thread."""

    state_schema = _ToolCounts

    def __init__(
        self,
        *,
        tool_name: str | None = None,
        thread_limit: int | None = None,
        run_limit: int | None = None,
        exit_behavior: ToolExit = "continue",
    ) -> None:
        _check_limits(thread_limit, run_limit)
        check_choice("exit_behavior", exit_behavior, ToolExit)
        if thread_limit is not None and run_limit is not None and run_limit > thread_limit:
            raise UsageError(
                f"run_limit={run_limit} is above thread_limit={thread_limit}, so no run could "
                "reach it. Lower it, or leave it out."
            )
        self.tool_name = tool_name
        self.thread_limit, self.run_limit = thread_limit, run_limit
        self.exit_behavior = exit_behavior

    @property
    def name(self) -> str:
        return type(self).__name__ + (f"[{self.tool_name}]" if self.tool_name else "")

    async def abefore_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return {"run_tool_call_count": {}} if state.get("run_tool_call_count") else None

    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        pending = open_calls(state["messages"])
        counted = [call for call in pending if self.tool_name in (None, call["name"])]
        if not counted:
            return None
        key = self.tool_name or "__all__"
        on_thread = state.get("thread_tool_call_count", {})
        in_run = state.get("run_tool_call_count", {})
        thread_count, run_count = on_thread.get(key, 0), in_run.get(key, 0)
        numbered = enumerate(counted, 1)
        blocked = [call for more, call in numbered if _passed(self, thread_count, run_count, more)]
        advice = (
            f"call '{self.tool_name}' again" if self.tool_name else "make additional tool calls"
        )
        replies: list[Any] = [
            feedback(call, f"Tool call limit exceeded. Do not {advice}.") for call in blocked
        ]
        update: dict[str, Any] = {"messages": replies} if blocked else {}
        allowed = len(counted) - len(blocked)
        if blocked and self.exit_behavior != "continue":
            asked = thread_count + len(counted), run_count + len(counted)
            error = ToolCallLimitExceededError(
                *asked, self.thread_limit, self.run_limit, self.tool_name
            )
            if self.exit_behavior == "error":
                raise error
            replies += [feedback(call, _NOT_RUN) for call in pending if call not in blocked]
            replies.append(AIMessage(str(error)))
            update["jump_to"], allowed = "end", 0
        # A run counts what the model asked for, and the thread only what was let through.
        update["thread_tool_call_count"] = {**on_thread, key: thread_count + allowed}
        update["run_tool_call_count"] = {**in_run, key: run_count + len(counted)}
        return update
