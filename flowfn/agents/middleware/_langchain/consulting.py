"""Those of LangChain's wrappers that ask a model of their own before they call their handler.

A wrapper's code runs again after a crash or a pause. These would then pay again, and might decide
otherwise. They do nothing after their handler, so all of their work can be one recorded step.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from flowfn.agents import _steps
from flowfn.agents.middleware._base import Handler
from flowfn.agents.middleware._requests import ModelRequest

Wrapper = Callable[[Any, Handler], Coroutine[Any, Any, Any]]

_MODULES = {
    f"langchain.agents.middleware.{name}"
    for name in ("auto_mode", "tool_emulator", "tool_selection")
}


def asks_a_model(hook: Callable[..., Any]) -> bool:
    """A subclass's own hook may do anything, so it does not count."""
    return getattr(hook, "__module__", None) in _MODULES


async def recorded(name: str, wrapper: Wrapper, request: Any, handler: Handler) -> Any:
    async def choice(passed: Any) -> list[str]:
        tools = passed.tools if isinstance(passed, ModelRequest) else ()
        return [tool.name for tool in tools if not isinstance(tool, dict)]

    # It gives its own result, or a list: the go-ahead, with the tools that the model is to have.
    work = partial(wrapper, request, choice)
    decided = await _steps.run(f"{name}.consult", None, work, has_effects=False)
    if not isinstance(decided, list):
        return decided
    if isinstance(request, ModelRequest):
        named = {tool.name: tool for tool in request.tools if not isinstance(tool, dict)}
        providers = [tool for tool in request.tools if isinstance(tool, dict)]
        chosen = [named[each] for each in decided if each in named]
        request = request.override(tools=[*chosen, *providers])
    return await handler(request)
