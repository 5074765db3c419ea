"""Make a middleware from one function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar, overload

from flowfn._lowlevel.decorated import is_async, names_of
from flowfn._model.policies import check_choice
from flowfn.agents._state import AgentState, JumpTo
from flowfn.agents.middleware._base import AgentMiddleware, PortableMiddleware
from flowfn.agents.middleware._requests import ModelRequest, to_system_message

F = TypeVar("F", bound=Callable[..., Any])


class _HookDecorator(Protocol):
    @overload
    def __call__(self, func: Callable[..., Any], /) -> AgentMiddleware: ...
    @overload
    def __call__(
        self,
        *,
        state_schema: type | None = None,
        tools: Sequence[Any] | None = None,
        can_jump_to: Sequence[JumpTo] | None = None,
        name: str | None = None,
    ) -> Callable[[Callable[..., Any]], AgentMiddleware]: ...


def hook_config(*, can_jump_to: Sequence[JumpTo] | None = None) -> Callable[[F], F]:
    """Tell readers where a hook may jump. A hook can jump without it."""
    for target in can_jump_to or ():
        check_choice("can_jump_to", target, JumpTo)
    return lambda hook: hook


def _decorator(hook: str) -> _HookDecorator:
    def decorate(
        func: Callable[..., Any] | None = None,
        /,
        *,
        state_schema: type | None = None,
        tools: Sequence[Any] | None = None,
        can_jump_to: Sequence[JumpTo] | None = None,
        name: str | None = None,
    ) -> Any:
        hook_config(can_jump_to=can_jump_to)
        if func is None:
            return partial(decorate, state_schema=state_schema, tools=tools, name=name)
        members = {
            "a" + hook if is_async(func) else hook: staticmethod(func),
            "state_schema": state_schema or AgentState,
            "tools": tools or [],
        }
        return type(name or names_of(func)[1], (AgentMiddleware,), members)()

    decorate.__name__ = decorate.__qualname__ = hook
    decorate.__doc__ = f"Make a function, sync or async, a middleware with only `{hook}`."
    return decorate


before_agent = _decorator("before_agent")
before_model = _decorator("before_model")
after_model = _decorator("after_model")
after_agent = _decorator("after_agent")
wrap_model_call = _decorator("wrap_model_call")
wrap_tool_call = _decorator("wrap_tool_call")


def dynamic_prompt(func: Callable[[ModelRequest[Any]], Any] | None = None, /) -> Any:
    """Make a function of the request give the system prompt for each call of the model."""
    if func is None:
        return dynamic_prompt

    async def with_prompt(self: Any, request: ModelRequest[Any], handler: Any) -> Any:
        prompt = func(request)
        prompt = await prompt if inspect.isawaitable(prompt) else prompt
        return await handler(request.override(system_message=to_system_message(prompt)))

    base = AgentMiddleware if is_async(func) else PortableMiddleware
    return type(names_of(func)[1], (base,), {"awrap_model_call": with_prompt, "tools": []})()
