"""Changing what a model or a tool gives, before anyone sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables.config import var_child_runnable_config


@contextmanager
def unstreamed() -> Iterator[None]:
    """The tokens of models that are called in here reach no stream."""
    config = var_child_runnable_config.get() or {}
    token = var_child_runnable_config.set({**config, "tags": [*config.get("tags", ()), "nostream"]})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def with_results_changed(result: Any, change: Callable[[ToolMessage], BaseMessage]) -> Any:
    """Change a tool's message, or those in its `Command`."""
    if isinstance(result, ToolMessage):
        return change(result)
    messages = result.update["messages"]
    changed = [change(each) if isinstance(each, ToolMessage) else each for each in messages]
    return replace(result, update={**result.update, "messages": changed})
