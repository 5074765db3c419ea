"""`ThreadPoolExecutor`, whose work stays inside the flow. Each submission is a branch."""

from __future__ import annotations

import concurrent.futures
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, overload

from flowfn._api.task import Task
from flowfn._codec.classes import name_of
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._concurrency import locks
from flowfn._hosts.future import Future
from flowfn._lowlevel import RunningStep, running_step, steps
from flowfn._lowlevel.branches import Branches
from flowfn._lowlevel.decorated import Decorated, names_of
from flowfn._model.tracebacks import call_site
from flowfn._model.typevars import P, T

_SCALARS = (type(None), bool, int, float, str, bytes)


class ThreadPoolExecutor(concurrent.futures.ThreadPoolExecutor):
    """The standard thread pool, except that what a flow submits to it stays inside the flow.

    The tasks that a submitted function calls are recorded and replayed. The function itself runs
    again in each attempt, as the flow's body does. A task may be submitted too, and its future then
    holds the task's value. Outside a flow nothing is recorded.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        **options: Any,
    ) -> None:
        super().__init__(max_workers, thread_name_prefix, initializer, initargs, **options)

    @overload
    def submit(
        self, fn: Callable[P, Future[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]: ...
    @overload
    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]: ...
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Have a thread of the pool call `fn`, and return the future of its value."""
        work, step = partial(_value_of, fn, args, kwargs), running_step()
        if step is None or not (branches := step.local(Branches)).are_allowed:
            return super().submit(work)
        identity = step.local(_Submissions).identify(fn, args, kwargs)
        return branches.start(identity, work, super().submit)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Free the threads. If some of the work has paused, whoever waited for it pauses too."""
        super().shutdown(wait, cancel_futures=cancel_futures)
        if not wait or (step := running_step()) is None:
            return
        branches = step.local(Branches)
        branches.pass_on_pause()
        if (missed := branches.replaced()) is not None:
            step.attempt.doubt(
                f"submit:{step.key.hex()}",
                f"{step.about()} has submitted new work to a pool, but not the recorded "
                f"{missed.describe()}. If they are the same work, its tasks have run twice. Submit "
                "the same arguments in each attempt: take the time from flowfn.now(), say.",
                call_site(),
            )


def _value_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    spec = fn._definition.spec if isinstance(fn, Task) else None
    if spec is not None and not spec.is_async and spec.timeout is None:
        # On this very thread, which the pool's initializer has set up.
        return steps.call(replace(spec, inline=True), fn._receiver + args, kwargs)  # type: ignore[attr-defined]
    value = fn(*args, **kwargs)
    return value.result() if isinstance(value, Future) else value


class _Submissions:
    """What one step has submitted, to any pool. It names each in a way that no thread can sway."""

    def __init__(self, step: RunningStep) -> None:
        self._step = step
        self._lock = locks.RLock()
        self._repeats: Counter[tuple[str, str]] = Counter()
        self._first_seen: dict[int, tuple[object, bytes]] = {}
        self._kept = 0

    def identify(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, str, int]:
        while isinstance(fn, partial):
            fn, args, kwargs = fn.func, fn.args + args, {**fn.keywords, **kwargs}
        with self._lock:
            if not self._step.records_calls:
                digest = b""
            elif isinstance(fn, Task):
                digest = self._as_the_task_says(fn, args, kwargs)
            else:
                digest = fingerprint(self._stand_in((args, tuple(sorted(kwargs.items())))))
            call = names_of(fn)[0], digest.hex() + (self._owner(fn) if digest else "")
            self._repeats[call] += 1
            return *call, self._repeats[call]

    def _owner(self, fn: Any) -> str:
        """What a method's `self` counts as."""
        if isinstance(fn, Task):
            bound = fn._receiver if fn._definition.spec.binder.counts_self else ()
        else:
            bound = (fn.__self__,) if inspect.ismethod(fn) else ()
        if not bound:
            return ""
        kind, branches = f"submitted {name_of(type(bound[0]))}", self._step.local(Branches)
        return branches.match_owner(kind, lambda: fingerprint(self._stand_in(bound[0])).hex())

    def _as_the_task_says(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """Its `key=` and `ignore=` hold here too."""
        binder, receiver = task._definition.spec.binder, task._receiver
        if not binder.has_key:
            receiver, args = (None,) * len(receiver), self._stand_in(args)
            kwargs = {name: self._stand_in(value) for name, value in kwargs.items()}
        try:
            digest: bytes = binder.call(receiver + args, kwargs).digest
        except TypeError:  # The call will fail in the same way, and its future will have that.
            return b""
        return digest

    def _stand_in(self, value: Any) -> Any:
        """An object counts as it was when it was first submitted, before a thread changed it."""
        if type(value) in _SCALARS:
            return value
        if type(value) is tuple:
            return tuple(map(self._stand_in, value))
        if inspect.isroutine(value) or isinstance(value, Decorated | partial):
            return names_of(value)[0]
        if isinstance(value, concurrent.futures.Future | concurrent.futures.Executor):
            return None
        if id(value) not in self._first_seen:
            self._forget_the_dead()
            self._first_seen[id(value)] = value, fingerprint(value)
        return self._first_seen[id(value)][1]

    def _forget_the_dead(self) -> None:
        """What only this table still holds cannot be submitted again. Lists have no weak refs."""
        if len(self._first_seen) > 2 * self._kept:
            unheld = object(), b""
            alone = sys.getrefcount(unheld[0])
            self._first_seen = {
                key: seen
                for key, seen in self._first_seen.items()
                if sys.getrefcount(seen[0]) > alone
            }
            self._kept = len(self._first_seen)
