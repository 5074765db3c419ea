"""Middleware whose hooks are written once, for sync and async callers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowfn._api.waits import asleep, sleep
from flowfn._concurrency.signal import run_now
from flowfn.agents import _steps
from flowfn.agents.middleware._base import NODE_HOOKS, WRAP_HOOKS, AgentMiddleware


class PortableMiddleware(AgentMiddleware):
    """Write only the `async` hooks, and the sync ones are made from them.

    For a sync caller there is no event loop, so they may await only their handler and the
    functions of this module.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in (*NODE_HOOKS, *WRAP_HOOKS):
            if "a" + name in vars(cls) and name not in vars(cls):
                setattr(cls, name, _sync_twin(vars(cls)["a" + name], wraps=name in WRAP_HOOKS))


def _sync_twin(hook: Callable[..., Any], *, wraps: bool) -> Callable[..., Any]:
    def twin(self: Any, first: Any, second: Any) -> Any:
        async def handler(request: Any) -> Any:
            return second(request)

        return run_now(hook(self, first, handler if wraps else second))

    return twin


async def invoke(runnable: Any, input: Any, config: Any = None) -> Any:
    """Call a model, a tool or an agent, in the way of the running step."""
    if _steps.on_loop():
        return await runnable.ainvoke(input, config)
    return runnable.invoke(input, config)


async def wait(seconds: float) -> None:
    """A durable sleep."""
    if _steps.on_loop():
        await asleep(seconds)
    else:
        sleep(seconds)
