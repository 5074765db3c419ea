"""Make a call a step of the scope that makes it, or just run it if there is none."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flowfn._codec.calls import Binder
from flowfn._concurrency import background, forks, locks
from flowfn._concurrency.signal import run_now
from flowfn._engine import calls
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Host, Pause
from flowfn._engine.journal import Journal
from flowfn._engine.lanes import THREADS
from flowfn._engine.scope import Scope, current_scope
from flowfn._engine.spec import BUILT_IN, Settings
from flowfn._engine.step import Spec, Step
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.calling import Raised, awaiting, blocking
from flowfn._hosts.future import Future
from flowfn._hosts.loops import keep_pause_quiet
from flowfn._hosts.runner import Runner
from flowfn._lowlevel.handles import RunningStep
from flowfn._model.errors import UsageError
from flowfn._model.log import log
from flowfn._model.outcome import CurrentStep
from flowfn._runs.runs import new_uid
from flowfn._savers.lease import is_any_held_here

_SETTINGS = Settings()
_reported: set[str] = set()

remote_step: ContextVar[CurrentStep | None] = ContextVar("flowfn_remote_step", default=None)
"""The step whose body this is, in a worker of its `executor`. No scope is there."""


def built_in(name: str, fn: Callable[..., Any], **options: Any) -> Spec:
    """One of our own steps. They are inline, and streams leave them out by their tag."""
    binder = Binder(fn, ignore=options.pop("ignore", ()))
    return Spec(fn, BUILT_IN + name, name, binder, inline=True, tag=BUILT_IN, **options)


def refuse_if_remote(caller: str) -> None:
    if (step := remote_step.get()) is not None:
        raise UsageError(
            f"{caller} was called in {step.name}(), which runs in a worker of its executor=, out "
            "of reach of the run and its journal. Call it in the flow, and pass on what "
            f"{step.name}() needs. To run another task unrecorded, call its .fn."
        )


def step_in_flow(caller: str) -> RunningStep:
    """The running step, for the calls that mean nothing outside a flow."""
    scope = current_scope.get()
    if scope is None or not scope.attempt.in_flow:
        refuse_if_remote(caller)
        raise UsageError(
            f"{caller} was called outside a flow. Call it in a function under @entrypoint, or in a "
            "task that one calls. For threads, use flowfn.ThreadPoolExecutor, or go through "
            "contextvars.copy_context().run."
        )
    return RunningStep(scope)


def running_step() -> RunningStep | None:
    """The step that this code runs in, if there is one."""
    scope = current_scope.get()
    return None if scope is None else RunningStep(scope)


def _open_scope() -> Scope | None:
    """The scope for a new call. Outside a flow, a branch may outlive the task that began it."""
    scope = current_scope.get()
    return None if scope is None or (not scope.attempt.in_flow and scope.closed) else scope


def open_step() -> RunningStep | None:
    """The step that a call from here would be inside of."""
    scope = _open_scope()
    return None if scope is None else RunningStep(scope)


def enter_worker(step: CurrentStep) -> None:
    """Mark this context as a body that runs in a worker of its `executor`."""
    current_scope.set(None)
    remote_step.set(step)


def start(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
    scope = _open_scope()
    if scope is None:
        return Future(_start_alone(spec, args, kwargs))
    try:
        return Future(calls.call(scope, spec, args, kwargs))
    except Pause:
        keep_pause_quiet()
        raise


def call(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an inline step: this returns its value, or a coroutine if it is async."""
    if spec.is_async:
        return named(_call_async(spec, args, kwargs), spec)
    if _open_scope() is None:
        return blocking(_run_alone, spec, args, kwargs)
    return start(spec, args, kwargs).result()


def named(coroutine: Any, spec: Spec) -> Any:
    """So that "never awaited" and asyncio's task dumps show the user's name."""
    coroutine.__name__, coroutine.__qualname__ = spec.label, spec.name
    return coroutine


async def _call_async(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _open_scope() is None:
        return await awaiting(_run_alone, spec, args, kwargs)
    return await start(spec, args, kwargs)


def _attempt_alone(host: Host, spec: Spec) -> Attempt:
    refuse_if_remote(f"{spec.label}()")
    in_own_thread = threading.current_thread() is not threading.main_thread()
    if in_own_thread and is_any_held_here() and spec.name not in _reported:
        _reported.add(spec.name)
        log.warning(
            "%s() was called on a thread that is outside any flow, so it is not recorded. If a "
            "flow started that thread, use flowfn.ThreadPoolExecutor or %s.map(), or go through "
            "contextvars.copy_context().run.",
            spec.label,
            spec.label,
        )
    uid = new_uid()
    return Attempt(host, Runner, _SETTINGS, Journal(uid), run_id=uid, in_flow=False)


async def _run_alone(host: Host, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attempt = _attempt_alone(host, spec)
    attempt.start(spec, args, kwargs)
    (value, error), _ = await attempt.finish()
    if error is not None:
        raise Raised(error)
    return value


def _start_alone(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    attempt = _attempt_alone(BLOCKING, spec)
    background.hold()
    step = attempt.start(spec, args, kwargs)
    if spec.is_async:
        step.on_set(lambda: _finishers.add(attempt))
    else:
        _finishers.add(attempt)
    return step


class _Finishers:
    """A bounded set of threads that see through the tasks which were called outside any flow."""

    def __init__(self) -> None:
        self._lock = locks.Lock()
        self._queue: deque[Attempt] = deque()
        self._threads = 0

    def add(self, attempt: Attempt) -> None:
        with self._lock:
            self._queue.append(attempt)
            if self._threads >= THREADS:
                return
            self._threads += 1
        background.submit(self._serve)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                attempt = self._queue.popleft()
            try:
                run_now(attempt.finish())
            finally:
                background.release()


_finishers = _Finishers()
forks.in_child(_finishers.__init__)  # type: ignore[misc]
