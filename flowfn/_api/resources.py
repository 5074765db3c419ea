"""Give a flow's steps its context, store and cache."""

from __future__ import annotations

import inspect
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from flowfn._lowlevel import Ending, Proceed, RunningStep
from flowfn._model.errors import UsageError
from flowfn._model.structs import struct


@struct()
class Provider:
    """The wrapper that provides a flow's own resources. It gets the rest from its caller."""

    store: Any = None
    cache: Any = None
    context_schema: Any = None
    make_context: Any = None

    def __post_init__(self) -> None:
        if self.store is not None:
            from flowfn._store.recorded import recorded

            recorded(self.store)  # It refuses what is no store.
        if self.cache is not None:
            from flowfn._cache.kinds import check_cache

            check_cache(self.cache)
        maker = self.make_context
        if not (maker is None or callable(maker) or _is_manager(maker)):
            raise UsageError(
                f"context= on a flow takes a function or a context manager, not {maker!r}. Give a "
                "context itself to flow.thread(id, context=...)."
            )

    async def __call__(self, step: RunningStep, proceed: Proceed) -> Ending:
        given = step.resources
        ending = None
        try:
            if self.store is self.cache is self.context_schema is self.make_context is None:
                return await proceed()  # The step has its caller's already.
            # It is closed without the flow's exception: a pause is no reason to roll back.
            async with AsyncExitStack() as stack:
                context = given.context
                if context is None and self.make_context is not None:
                    context = await self._open_context(step, stack)
                if isinstance(context, dict) and self._builds_context():
                    context = self.context_schema(**context)
                store = given.store if self.store is None else self.store
                cache = given.cache if self.cache is None else self.cache
                step.provide(replace(given, context=context, store=store, cache=cache))
                ending = await proceed()
        except Exception as error:
            return ending if ending is not None and ending.error else Ending(error=error)
        return ending

    def _builds_context(self) -> bool:
        return isinstance(self.context_schema, type) and not issubclass(self.context_schema, dict)

    async def _open_context(self, step: RunningStep, stack: AsyncExitStack) -> Any:
        made = self.make_context if _is_manager(self.make_context) else self.make_context()
        on_loop = step.host.loop is not None
        if on_loop and inspect.isawaitable(made):
            made = await made
        if on_loop and hasattr(type(made), "__aenter__"):
            return await stack.enter_async_context(made)
        if hasattr(type(made), "__enter__"):
            return stack.enter_context(made)
        if inspect.isawaitable(made) or _is_manager(made):
            if inspect.iscoroutine(made):
                made.close()
            raise UsageError(f"{step.spec.label}() is sync, so its context= must be sync too.")
        return made


def _is_manager(thing: object) -> bool:
    return hasattr(type(thing), "__enter__") or hasattr(type(thing), "__aenter__")
