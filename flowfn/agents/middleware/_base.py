"""`AgentMiddleware`, and how its hooks are found and chained."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from typing_extensions import TypeVar

from flowfn._concurrency.signal import run_now
from flowfn._model.errors import UsageError
from flowfn.agents._state import AgentState
from flowfn.agents._steps import on_loop, run_blocking
from flowfn.agents.middleware._requests import (
    ContextT,
    ModelCallResult,
    ModelRequest,
    ModelResponse,
    ResponseT,
    ToolCallRequest,
)

StateT = TypeVar("StateT", default=Any)
F = TypeVar("F", bound=Callable[..., Any])

ModelHandler = Callable[[ModelRequest[Any]], ModelResponse[Any]]
AsyncModelHandler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
ToolHandler = Callable[[ToolCallRequest], Any]
AsyncToolHandler = Callable[[ToolCallRequest], Awaitable[Any]]
Handler = Callable[[Any], Coroutine[Any, Any, Any]]

NODE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
WRAP_HOOKS = ("wrap_model_call", "wrap_tool_call")
_PARAMETERS = ("state", "request", "first", "runtime", "handler", "second")
"""The names that a sync twin takes its two arguments by. The first release had the ordinals."""


class AgentMiddleware(Generic[StateT, ContextT, ResponseT]):
    """Override the hooks that you need, sync or async: either kind serves any caller.

    `before_` hooks run in the order of the agent's list and `after_` hooks in reverse. Each is a
    step, and returns None or an update of the state, in which `"jump_to"` may name "model",
    "tools" or "end". Of the `wrap_` hooks the first is the outermost.
    """

    state_schema: type = AgentState
    tools: Sequence[Any] = ()

    @property
    def name(self) -> str:
        """Its name in the journal and in streams. No two of an agent may share one."""
        return type(self).__name__

    def before_agent(self, state: StateT, runtime: Any) -> dict[str, Any] | None:
        """Once, when a run begins."""

    def before_model(self, state: StateT, runtime: Any) -> dict[str, Any] | None:
        """Before each call of the model."""

    def after_model(self, state: StateT, runtime: Any) -> dict[str, Any] | None:
        """After each call of the model, before its tool calls run."""

    def after_agent(self, state: StateT, runtime: Any) -> dict[str, Any] | None:
        """Once, when a run ends."""

    def wrap_model_call(
        self, request: ModelRequest[ContextT], handler: ModelHandler
    ) -> ModelCallResult:
        """Call `handler` any number of times. Each call is a step, so none is paid for twice."""
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Any:
        """Return a `ToolMessage` or a `Command`. Each call of `handler` is a step."""
        return handler(request)

    async def abefore_agent(self, state: StateT, runtime: Any) -> dict[str, Any] | None: ...

    async def abefore_model(self, state: StateT, runtime: Any) -> dict[str, Any] | None: ...

    async def aafter_model(self, state: StateT, runtime: Any) -> dict[str, Any] | None: ...

    async def aafter_agent(self, state: StateT, runtime: Any) -> dict[str, Any] | None: ...

    async def awrap_model_call(
        self, request: ModelRequest[ContextT], handler: AsyncModelHandler
    ) -> ModelCallResult:
        return await handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Any:
        return await handler(request)


class PortableMiddleware(AgentMiddleware):
    """Middleware that has only `async` hooks written, from which the sync ones are made.

    For a sync caller there is no event loop, so they may await only their handler and what
    suspends only `on_loop()`, as the functions of `_steps` do.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in (*NODE_HOOKS, *WRAP_HOOKS):
            if "a" + name in vars(cls) and name not in vars(cls):
                setattr(cls, name, sync_twin(vars(cls)["a" + name], wraps=name in WRAP_HOOKS))


def sync_twin(hook: Callable[..., Any], *, wraps: bool) -> Callable[..., Any]:
    """The sync method for an async one that suspends only `on_loop()`."""

    def twin(self: Any, *args: Any, **named: Any) -> Any:
        args += tuple(named.pop(name) for name in _PARAMETERS if name in named)
        if named or len(args) != 2:
            raise TypeError(f"This hook takes {'request, handler' if wraps else 'state, runtime'}.")
        first, second = args

        async def handler(request: Any) -> Any:
            return second(request)

        return run_blocking(hook(self, first, handler if wraps else second))

    return twin


def not_a_step(hook: F) -> F:
    """Mark a hook that only subclasses and tests call, as the agent has its work done elsewhere."""
    vars(hook)["is_step"] = False
    return hook


@dataclass(frozen=True)
class Hook:
    """One hook of one middleware, in whichever kinds it has."""

    name: str
    sync: Callable[..., Any] | None
    awaitable: Callable[..., Any] | None

    def is_async(self) -> bool:
        """Whether a step for it, started from here, is async."""
        return self.sync is None or (self.awaitable is not None and on_loop())

    async def __call__(self, *args: Any) -> Any:
        if self.awaitable is not None and on_loop():
            return await self.awaitable(*args)
        assert self.sync is not None
        return self.sync(*args)


def hooks_of(middleware: Sequence[Any], hook: str) -> list[Hook]:
    def own(each: Any, name: str) -> Any:
        method = getattr(each, name)
        is_default = getattr(method, "__func__", None) is getattr(AgentMiddleware, name)
        return None if is_default or getattr(method, "is_step", True) is False else method

    found = [Hook(f"{m.name}.{hook}", own(m, hook), own(m, "a" + hook)) for m in middleware]
    return [each for each in found if each.sync or each.awaitable]


class Chain:
    """Wrapping hooks, one inside another. They all run in one step, so they are of one kind."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks
        self._async_only = [hook.name for hook in hooks if hook.sync is None]
        self._sync_only = [hook.name for hook in hooks if hook.awaitable is None]
        if self._async_only and self._sync_only:
            raise UsageError(
                f"{self._sync_only[0]} is only sync and {self._async_only[0]} only async, so one "
                "cannot wrap the other. Write both in the same way."
            )

    def is_async(self) -> bool:
        return bool(self._async_only) or (on_loop() and not self._sync_only)

    async def __call__(
        self, request: Any, innermost: Handler, tidy: Callable[[Hook, Any], Any]
    ) -> Any:
        """`tidy` gets what each hook returns, before the next one out does."""

        async def call(depth: int, request: Any) -> Any:
            if depth == len(self.hooks):
                return await innermost(request)
            hook, inner = self.hooks[depth], partial(call, depth + 1)
            handler = inner if on_loop() else lambda request: run_now(inner(request))
            return tidy(hook, await hook(request, handler))

        return await call(0, request)
