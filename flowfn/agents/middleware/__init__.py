"""Hooks into an agent's loop, and ready-made middleware."""

from typing import Any

from flowfn.agents._state import AgentState, OmitFromInput, OmitFromOutput, PrivateStateAttr
from flowfn.agents.middleware import _borrowed
from flowfn.agents.middleware._base import AgentMiddleware
from flowfn.agents.middleware._builtin.detectors import PIIMatch
from flowfn.agents.middleware._builtin.limits import (
    ModelCallLimitExceededError,
    ModelCallLimitMiddleware,
    ToolCallLimitExceededError,
    ToolCallLimitMiddleware,
)
from flowfn.agents.middleware._builtin.pii import PIIDetectionError, PIIMiddleware
from flowfn.agents.middleware._builtin.retries import ModelFallbackMiddleware, ToolRetryMiddleware
from flowfn.agents.middleware._builtin.summarization import SummarizationMiddleware
from flowfn.agents.middleware._builtin.todos import TodoListMiddleware
from flowfn.agents.middleware._decorators import (
    after_agent,
    after_model,
    before_agent,
    before_model,
    dynamic_prompt,
    hook_config,
    wrap_model_call,
    wrap_tool_call,
)
from flowfn.agents.middleware._requests import (
    ExtendedModelResponse,
    ModelCallResult,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from flowfn.agents.middleware._review import HumanInTheLoopMiddleware, InterruptOnConfig

__all__ = [
    "AgentMiddleware",
    "AgentState",
    "ExtendedModelResponse",
    "HumanInTheLoopMiddleware",
    "InterruptOnConfig",
    "ModelCallLimitExceededError",
    "ModelCallLimitMiddleware",
    "ModelCallResult",
    "ModelFallbackMiddleware",
    "ModelRequest",
    "ModelResponse",
    "OmitFromInput",
    "OmitFromOutput",
    "PIIDetectionError",
    "PIIMatch",
    "PIIMiddleware",
    "PrivateStateAttr",
    "SummarizationMiddleware",
    "TodoListMiddleware",
    "ToolCallLimitExceededError",
    "ToolCallLimitMiddleware",
    "ToolCallRequest",
    "ToolRetryMiddleware",
    "after_agent",
    "after_model",
    "before_agent",
    "before_model",
    "dynamic_prompt",
    "hook_config",
    "wrap_model_call",
    "wrap_tool_call",
]


def __getattr__(name: str) -> Any:
    return _borrowed.borrow(name)
