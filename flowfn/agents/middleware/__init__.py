"""Hooks into an agent's loop, and ready-made middleware."""

from flowfn.agents._state import AgentState, OmitFromInput, OmitFromOutput, PrivateStateAttr
from flowfn.agents.middleware._base import AgentMiddleware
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
    "ModelRequest",
    "ModelResponse",
    "OmitFromInput",
    "OmitFromOutput",
    "PrivateStateAttr",
    "ToolCallRequest",
    "after_agent",
    "after_model",
    "before_agent",
    "before_model",
    "dynamic_prompt",
    "hook_config",
    "wrap_model_call",
    "wrap_tool_call",
]
