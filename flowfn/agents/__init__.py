"""Durable agents: each call of the model and each tool call is a step. See docs/agents.md."""

try:
    import langchain_core as _langchain_core  # noqa: F401
except ImportError as _missing:
    from flowfn._model.extras import how_to_install

    raise ImportError(f"flowfn.agents needs LangChain. {how_to_install('agents')}") from _missing

from flowfn.agents import middleware
from flowfn.agents._agent import Agent
from flowfn.agents._callable import RunnableCallable
from flowfn.agents._create import create_agent
from flowfn.agents._deep.backends import FilesystemBackend, StateBackend
from flowfn.agents._deep.create import CompiledSubAgent, SubAgent, create_deep_agent
from flowfn.agents._deep.filesystem import FilesystemMiddleware
from flowfn.agents._injection import InjectedState, InjectedStore, ToolRuntime
from flowfn.agents._react.create import create_react_agent
from flowfn.agents._scripted import ScriptedModel
from flowfn.agents._state import AgentState
from flowfn.agents._structured import ProviderStrategy, ToolStrategy
from flowfn.agents._tool_node import ToolNode, tools_condition
from flowfn.agents._validation import ValidationNode

__all__ = [
    "Agent",
    "AgentState",
    "CompiledSubAgent",
    "FilesystemBackend",
    "FilesystemMiddleware",
    "InjectedState",
    "InjectedStore",
    "ProviderStrategy",
    "RunnableCallable",
    "ScriptedModel",
    "StateBackend",
    "SubAgent",
    "ToolNode",
    "ToolRuntime",
    "ToolStrategy",
    "ValidationNode",
    "create_agent",
    "create_deep_agent",
    "create_react_agent",
    "middleware",
    "tools_condition",
]
