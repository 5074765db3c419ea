"""`TodoListMiddleware`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from langchain_core.messages import SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool
from typing_extensions import NotRequired, TypedDict

from flowfn import Command
from flowfn.agents._injection import ToolRuntime
from flowfn.agents._state import AgentState, OmitFromInput, feedback, open_calls
from flowfn.agents.middleware._base import AgentMiddleware, not_a_step
from flowfn.agents.middleware._decorators import dynamic_prompt
from flowfn.agents.middleware._requests import ModelRequest

_DESCRIPTION = (
    "Keep a plan for work of several steps. Each call replaces the whole list. Mark an item "
    "in_progress as you begin it and completed as soon as it is done. A short job needs no list."
)
_ONE_CALL = "Error: each call replaces the list, so send it whole in one call."


class Todo(TypedDict):
    content: str
    status: Literal["pending", "in_progress", "completed"]


class _TodoState(AgentState):
    todos: NotRequired[Annotated[list[Todo], OmitFromInput]]


def _refusals(state: Any) -> dict[str, Any] | None:
    """An update that refuses the turn's writes, if it has several."""
    calls = [call for call in open_calls(state["messages"]) if call["name"] == "write_todos"]
    return {"messages": [feedback(call, _ONE_CALL) for call in calls]} if len(calls) > 1 else None


def write_todos(todos: list[Todo], runtime: ToolRuntime) -> Any:
    if _refusals(runtime.state):
        return feedback({"name": "write_todos", "id": runtime.tool_call_id}, _ONE_CALL)
    done = ToolMessage(f"Updated todo list to {todos}", tool_call_id=runtime.tool_call_id)
    return Command(update={"todos": todos, "messages": [done]})


class TodoListMiddleware(AgentMiddleware):
    """Give the model `write_todos`. The list is the state's `todos`.

    Args:
        system_prompt: Added to the agent's own, to say when to plan.
        tool_description: What the model is told of the tool.
    """

    state_schema = _TodoState

    def __init__(self, *, system_prompt: str = "", tool_description: str = _DESCRIPTION) -> None:
        self.system_prompt, self.tool_description = system_prompt, tool_description
        self.tools = [StructuredTool.from_function(write_todos, description=tool_description)]
        if system_prompt:  # Only then, as a wrapper makes each call of the model one more step.
            prompter = dynamic_prompt(self._prompt_for)
            for name in ("wrap_model_call", "awrap_model_call"):
                setattr(self, name, getattr(prompter, name))

    @not_a_step
    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """Refuse parallel writes. In an agent the tool does this itself."""
        return _refusals(state)

    @not_a_step
    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return _refusals(state)

    def _prompt_for(self, request: ModelRequest[Any]) -> SystemMessage:
        if (own := request.system_message) is None:
            return SystemMessage(self.system_prompt)
        text = f"\n\n{self.system_prompt}"
        more: Any = text if isinstance(own.content, str) else [{"type": "text", "text": text}]
        return own.model_copy(update={"content": own.content + more})
