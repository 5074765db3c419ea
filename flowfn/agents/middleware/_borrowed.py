"""The names that `flowfn.agents.middleware` takes from LangChain when they are first asked for."""

from __future__ import annotations

import importlib
from typing import Any

from flowfn._model.extras import how_to_install

NAMES = frozenset(
    {
        "AutoModeMiddleware",
        "BM25ToolRetriever",
        "ClearToolUsesEdit",
        "CodexSandboxExecutionPolicy",
        "ContextEditingMiddleware",
        "DockerExecutionPolicy",
        "EmbeddingToolRetriever",
        "FilesystemFileSearchMiddleware",
        "HostExecutionPolicy",
        "InputAgentState",
        "LLMToolEmulator",
        "LLMToolSelectorMiddleware",
        "ModelChoice",
        "ModelRefusalMiddleware",
        "ModelRetryMiddleware",
        "ModelRouterMiddleware",
        "OutputAgentState",
        "ProviderToolSearchMiddleware",
        "RedactionRule",
        "ShellToolMiddleware",
        "ToolErrorMiddleware",
        "ToolSearchMiddleware",
        "TriggerClause",
    }
)


def borrow(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module 'flowfn.agents.middleware' has no attribute {name!r}")
    return from_langchain(name)


def from_langchain(name: str) -> Any:
    try:
        module = importlib.import_module("langchain.agents.middleware")
    except ImportError as missing:
        raise ImportError(
            f"{name} is LangChain's own, and needs the package langchain. "
            + how_to_install("agents")
        ) from missing
    if not hasattr(module, name):
        raise ImportError(f"This version of langchain has no {name}. Run: pip install -U langchain")
    return getattr(module, name)
