"""A pair of functions as one node, which libraries make so that they serve any caller."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs

from flowfn._api.program import INJECTED
from flowfn._codec.annotations import signature
from flowfn._lowlevel import running_step
from flowfn._lowlevel.decorated import names_of
from flowfn._model.errors import UsageError


class RunnableCallable(Runnable[Any, Any]):
    """Calls `func` for `invoke` and `afunc` for `ainvoke`, and injects what a node's are given.

    Args:
        trace: Whether LangChain's callbacks hear of each call as a run of its own.
        kwargs: Further arguments for each call.
    """

    def __init__(
        self,
        func: Callable[..., Any] | None,
        afunc: Callable[..., Awaitable[Any]] | None = None,
        *,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        trace: bool = True,
        **kwargs: Any,
    ) -> None:
        if not callable(func or afunc):
            raise UsageError("RunnableCallable takes a function, an async function, or both.")
        self.func, self.afunc = func, afunc
        self.name = name or names_of(func or afunc)[1]
        self.tags, self.trace, self.kwargs = tags, trace, kwargs

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (func := self.func) is None:
            raise UsageError(f"{self.name} has only an async function. Use ainvoke or astream.")

        def call(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            return func(input, **self._arguments(func, config, kwargs))

        if self.trace:
            return self._call_with_config(call, input, self._tagged(config))
        return call(input, None, ensure_config(config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (afunc := self.afunc) is None:
            return await super().ainvoke(input, config, **kwargs)

        async def call(input: Any, run_manager: object, config: RunnableConfig) -> Any:
            return await afunc(input, **self._arguments(afunc, config, kwargs))

        if self.trace:
            return await self._acall_with_config(call, input, self._tagged(config))
        return await call(input, None, ensure_config(config))

    def _tagged(self, config: RunnableConfig | None) -> RunnableConfig:
        return merge_configs(ensure_config(config), {"tags": list(self.tags or ())})

    def _arguments(
        self, fn: Callable[..., Any], config: RunnableConfig, given: dict[str, Any]
    ) -> dict[str, Any]:
        arguments, step = self.kwargs | given, running_step()
        for name, parameter in list(signature(fn).parameters.items())[1:]:
            if name == "config":
                arguments[name] = config
            elif name in INJECTED and name not in arguments and step is not None:
                has_default = parameter.default is not inspect.Parameter.empty
                arguments[name] = INJECTED[name](step, parameter.default if has_default else None)
        return arguments
