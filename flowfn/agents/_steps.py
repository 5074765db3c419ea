"""Steps that are known by their position, for logic that is written once as a coroutine.

Such a coroutine suspends only under an event loop. In a sync step it just runs to its end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from flowfn._codec.calls import Binder
from flowfn._concurrency.signal import run_now
from flowfn._engine.scope import current_scope
from flowfn._engine.spec import BUILT_IN, Spec
from flowfn._hosts.future import Future
from flowfn._lowlevel import steps

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

NODE = "agent node"
"""The tag of a step of the loop: the model, a tool call or a hook. Streams leave out the rest."""


def on_loop() -> bool:
    """Whether the running step is async."""
    scope = current_scope.get()
    return scope is not None and scope.host.loop is not None


def start(
    name: str,
    at: Any,
    work: Work[T],
    *,
    is_async: bool,
    alone: bool = True,
    state: object = None,
    **options: Any,
) -> Future[T]:
    """Start a step that only `name` and `at` identify.

    Args:
        alone: The caller waits for it next, so it may run on the caller's thread.
        state: The agent's state, for whoever streams the run.
        options: Fields of its `Spec`.
    """
    inline = alone and is_async == on_loop()
    return steps.start(_spec(name, is_async, inline, **options), (at, work, state), {})


async def result_of(future: Future[T]) -> T:
    return await future if on_loop() else future.result()


async def run(name: str, at: Any, work: Work[T], *, is_async: bool, **options: Any) -> T:
    return await result_of(start(name, at, work, is_async=is_async, **options))


def _do(at: Any, work: Work[T], state: object) -> T:
    return run_now(work())


async def _ado(at: Any, work: Work[T], state: object) -> T:
    return await work()


_BINDER = Binder(_do, ignore=["work", "state"])


@functools.lru_cache(maxsize=1024)
def _spec(name: str, is_async: bool, inline: bool, **options: Any) -> Spec:
    # Positions never change their meaning, so a step with no record is simply new.
    spec = Spec(_ado if is_async else _do, name, name, _BINDER, is_async, inline, on_mismatch="run")
    return replace(spec, **{"tag": BUILT_IN, **options})


def unclaimed_names() -> set[str]:
    """The names of the running step's recorded inner steps that have yet to replay."""
    scope = steps.flow_scope("An agent")
    if not scope.claims.unclaimed:
        return set()
    with scope.attempt.lock:
        return {entry.first.name or "" for entry in scope.claims.unclaimed.values()}


def finished(futures: list[Future[T]]) -> list[T]:
    """The results that there are, with no wait and no pause."""
    endings = (future._step.ending for future in futures)
    return [ending.value for ending in endings if ending is not None and ending.error is None]
