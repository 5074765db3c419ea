"""`create_react_agent`, its states, and names for the annotations of its arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

from langchain_core.messages import SystemMessage
from langchain_core.runnables import Runnable
from pydantic import BaseModel

from flowfn.agents._react.create import create_react_agent
from flowfn.agents._react.states import (
    AgentState,
    AgentStatePydantic,
    AgentStateWithStructuredResponse,
    AgentStateWithStructuredResponsePydantic,
)

__all__ = [
    "AgentState",
    "AgentStatePydantic",
    "AgentStateWithStructuredResponse",
    "AgentStateWithStructuredResponsePydantic",
    "Prompt",
    "StateSchema",
    "StateSchemaType",
    "StructuredResponse",
    "StructuredResponseSchema",
    "create_react_agent",
]

Prompt = str | SystemMessage | Callable[..., Any] | Runnable[Any, Any]
StateSchema = TypeVar("StateSchema")
StateSchemaType = type[Any]
StructuredResponse = dict[str, Any] | BaseModel
StructuredResponseSchema = dict[str, Any] | type[BaseModel]
