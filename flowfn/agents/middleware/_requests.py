"""What the wrapping hooks are given, and what they return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage, ToolCall
from langchain_core.tools import BaseTool
from typing_extensions import Self, TypeVar

from flowfn._model.errors import UsageError

ContextT = TypeVar("ContextT", default=Any)
ResponseT = TypeVar("ResponseT", default=Any)


def to_system_message(prompt: str | SystemMessage | None) -> SystemMessage | None:
    if not isinstance(prompt, str | SystemMessage | None):
        raise UsageError(f"A system prompt is text or a SystemMessage, not {prompt!r}.")
    return SystemMessage(prompt) if isinstance(prompt, str) else prompt


@dataclass(init=False)
class ModelRequest(Generic[ContextT]):
    """One call of the model. `messages` are without the system message."""

    model: BaseChatModel
    messages: list[AnyMessage]
    system_message: SystemMessage | None
    tool_choice: Any
    tools: list[Any]
    response_format: Any
    state: Any
    runtime: Any
    model_settings: dict[str, Any]

    def __init__(
        self,
        *,
        model: BaseChatModel,
        messages: list[AnyMessage],
        system_message: SystemMessage | None = None,
        tool_choice: Any = None,
        tools: list[Any] | None = None,
        response_format: Any = None,
        state: Any = None,
        runtime: Any = None,
        model_settings: dict[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        if system_prompt is not None and system_message is not None:
            raise UsageError("Give a request system_prompt= or system_message=, not both.")
        self.model, self.messages = model, messages
        self.system_message = system_message or to_system_message(system_prompt)
        self.tool_choice, self.response_format = tool_choice, response_format
        self.tools = [] if tools is None else tools
        self.state, self.runtime = {"messages": []} if state is None else state, runtime
        self.model_settings = {} if model_settings is None else model_settings

    @property
    def system_prompt(self) -> str | None:
        """The system message's text."""
        return None if self.system_message is None else str(self.system_message.text)

    @system_prompt.setter
    def system_prompt(self, text: str | None) -> None:
        self.system_message = to_system_message(text)

    def override(self, **changes: Any) -> Self:
        """A copy with other fields. `system_prompt=` sets the system message from text."""
        if "system_prompt" in changes:
            if "system_message" in changes:
                raise UsageError("Give override() system_prompt= or system_message=, not both.")
            changes["system_message"] = to_system_message(changes.pop("system_prompt"))
        return replace(self, **changes)


@dataclass
class ModelResponse(Generic[ResponseT]):
    """The model's message, and any tool results that structured output adds to it."""

    result: list[BaseMessage]
    structured_response: ResponseT | None = None


@dataclass
class ExtendedModelResponse(Generic[ResponseT]):
    """Return it from `wrap_model_call` to update the state too, with `Command(update=...)`."""

    model_response: ModelResponse[ResponseT]
    command: Any = None


ModelCallResult = ModelResponse[Any] | AIMessage | ExtendedModelResponse[Any]


@dataclass
class ToolCallRequest:
    """One call of a tool. `tool` is None if the agent has none of that name."""

    tool_call: ToolCall
    tool: BaseTool | None
    state: Any
    runtime: Any
    at_most_once: bool = False
    """If a crash leaves the call's fate unknown, ask before running it again."""

    def override(self, **changes: Any) -> Self:
        return replace(self, **changes)
