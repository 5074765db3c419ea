"""The shapes of the questions that LangChain's Agent Inbox shows, and of its answers."""

from typing import Any, Literal

from typing_extensions import TypedDict

__all__ = ["ActionRequest", "HumanInterrupt", "HumanInterruptConfig", "HumanResponse"]


class ActionRequest(TypedDict):
    """What the agent wants to do."""

    action: str
    args: dict[str, Any]


class HumanInterruptConfig(TypedDict):
    """The kinds of answer that are allowed."""

    allow_ignore: bool
    allow_respond: bool
    allow_edit: bool
    allow_accept: bool


class HumanInterrupt(TypedDict):
    """A question, to give to `interrupt()`."""

    action_request: ActionRequest
    config: HumanInterruptConfig
    description: str | None


class HumanResponse(TypedDict):
    """An answer. `args` is the text of a "response", or the action of an "edit"."""

    type: Literal["accept", "ignore", "response", "edit"]
    args: str | ActionRequest | None
