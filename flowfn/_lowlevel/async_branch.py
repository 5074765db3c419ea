"""An async branch: a scope of its own for a coroutine that runs again in every attempt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, cast

from flowfn._codec.calls import Binder
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.scope import Scope
from flowfn._engine.step import Spec, Step
from flowfn._lowlevel import steps
from flowfn._model.typevars import T


def _identified(**identity: Any) -> None:
    """Stands for a branch's work, of which only the keywords count."""


_BINDER = Binder(_identified).unwatched


async def call_as_branch(name: str, work: Callable[[], Awaitable[T]], /, **identity: Any) -> T:
    """Its steps are found again under `identity`. Its value or error is passed on, never stored."""
    ending, failed = Ending(), list[Step]()

    async def body(inner: Scope, host: Host) -> Ending:
        nonlocal ending, failed
        ending = await host.call(inner, work)
        if isinstance(ending.error, Pause) or not isinstance(ending.error, Exception | None):
            return ending
        if ending.error is not None:
            # The caller gets the error, so what it does next decides if a resume tries again.
            failed = inner.pass_on_failures()
        return Ending()

    spec = Spec(_identified, name, name, _BINDER, True, True, is_branch=True, body=body)
    future = steps.start(spec, (), identity)
    await future
    for step in failed:
        step.note_seen(future._step.scope.calls)
    if ending.error is not None:
        raise ending.error
    return cast(T, ending.value)
