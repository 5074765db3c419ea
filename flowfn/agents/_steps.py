"""An agent's steps. Each is known by its name and a position, and never by the state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

from flowfn._api.places import StepKind
from flowfn._codec.calls import Binder
from flowfn._concurrency.signal import run_now
from flowfn._hosts.future import Future
from flowfn._hosts.loops import running_asyncio
from flowfn._lowlevel import CalledStep, RunningStep, Spec, positions, step_in_flow, steps
from flowfn._model.typevars import T
from flowfn.graph._frontier import KEPT
from flowfn.graph._subgraphs import kept_in
from flowfn.graph._transcript import note_messages

Work = Callable[[], Coroutine[Any, Any, T]]


class _NodeKind(StepKind):
    def position(self, step: RunningStep) -> dict[str, Any]:
        return self.position_in(step.spec.label, step.args[-1])

    def position_in(self, name: str, state: Any) -> dict[str, Any]:
        return {"langgraph_step": state.version, "langgraph_triggers": (f"branch:to:{name}",)}

    def input(self, step: RunningStep) -> Any:
        return step.args[-1].read()


NODE = _NodeKind("agent node")
"""The tag of a step of the loop: the model, a tool call or a hook. Streams leave out the rest."""
_RECENT = 8


class ToolCall(NamedTuple):
    """What the step of one of the model's calls is about."""

    toolbox: Any
    call: Any
    values: Any


class ToolRun(NamedTuple):
    """What the step of a tool inside its wrappers is about."""

    tool: Any
    call: Any
    rewritten: str | None
    """A digest of the call, unless it is as the model made it."""


class ModelCall(NamedTuple):
    """What the step of the model inside its wrappers is about."""

    model: Any
    setup: str
    is_altered: bool
    """Whether it gets other messages than the state has."""


_blocked_at: ContextVar[object] = ContextVar("flowfn_blocked_at", default=False)
"""The place where a sync hook is running. The steps that it starts are other places."""


def _place(step: RunningStep) -> object:
    return object()


def _here() -> object:
    return (step := steps.running_step()) and step.local(_place)


def on_loop() -> bool:
    """Whether this code may await: it is in no sync hook, and its step or caller is async."""
    has_loop = positions.on_loop() if steps.running_step() else running_asyncio() is not None
    return has_loop and ((place := _blocked_at.get()) is False or place is not _here())


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run it for a sync caller, though that caller's thread may have an event loop."""
    token = _blocked_at.set(_here())
    try:
        return run_now(work)
    finally:
        _blocked_at.reset(token)


def start(
    name: str,
    at: Any,
    work: Work[T],
    *,
    is_async: bool | None = None,
    alone: bool = True,
    state: object = None,
    about: object = None,
    **options: Any,
) -> Future[T]:
    """Start a step that only `name` and `at` identify.

    Args:
        is_async: The default is the caller's kind.
        alone: The caller waits for it next, so it may run on the caller's thread.
        state: The agent's state, for a step whose result updates it. Streams show it.
        about: What a backtest needs to choose its record.
        options: Fields of its `Spec`.
    """
    is_async = on_loop() if is_async is None else is_async
    spec = _spec(name, is_async=is_async, inline=alone and is_async == on_loop(), **options)
    if (caller := steps.running_step()) is not None and caller.attempt.revision is not None:
        from flowfn.agents._backtest import matched

        spec = matched(caller, spec, state, about)
    return steps.start(spec, (at, work, state), {})


async def result_of(future: Future[T]) -> T:
    return await future if on_loop() else future.result()


async def run(name: str, at: Any, work: Work[T], **options: Any) -> T:
    return await result_of(start(name, at, work, **options))


def _arguments(at: Any, work: Work[Any], state: object) -> None:
    """The arguments of each step."""


_BINDER = Binder(_arguments, ignore=["work", "state"])


@functools.lru_cache(maxsize=1024)
def _spec(name: str, **options: Any) -> Spec:
    return positions.positional(name, _BINDER, _work, fn=_arguments, **options)


async def _work(step: RunningStep) -> Any:
    _, work, state = step.args
    result = await work()
    if state is not None:
        if state.schema.untracked:
            result = state.withhold(result)
        # A hook may have changed one of the last messages in place, so those count as new.
        known = islice(state.messages, max(len(state.messages) - _RECENT, 0))
        note_messages(step, [result] if isinstance(result, dict) else result or [], known)
        if kept := kept_in(step):
            is_list = isinstance(result, list)
            result = [*result, {KEPT: kept}] if is_list else {**(result or {}), KEPT: kept}
    return result


def unclaimed_names() -> set[str]:
    """The names of the running step's recorded inner steps that have yet to replay."""
    return {entry.first.name or "" for entry in step_in_flow("An agent").yet_to_replay()}


def note(name: str, value: Any) -> None:
    """Add to the detail of the running step's record."""
    if value and (step := steps.running_step()) is not None and step.attempt.stores:
        step.note(name, value)


def finished(futures: list[Future[T]]) -> list[T]:
    """The results that there are, with no wait and no pause."""
    endings = (CalledStep.of(future).ending for future in futures)
    return [ending.value for ending in endings if ending is not None and ending.error is None]


async def invoke(runnable: Any, input: Any, config: Any = None) -> Any:
    """Call a model, a tool or an agent, in the way of the running step."""
    if on_loop():
        return await runnable.ainvoke(input, config)
    return runnable.invoke(input, config)
