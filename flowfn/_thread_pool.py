"""`ThreadPoolExecutor`, whose work stays inside the flow.

Each submission is a step with a scope of its own, so the tasks that it calls are found again
whatever the order of the threads. The submitted function is no task, though. It is part of the
body that submits it, and runs again in every attempt.
"""

from __future__ import annotations

import concurrent.futures
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from flowfn._api.task import Task
from flowfn._codec.classes import name_of
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._concurrency import locks
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.identity import Identity
from flowfn._engine.scope import Scope, current_scope, feeding
from flowfn._engine.step import Step
from flowfn._engine.tracking.tracker import Leniency
from flowfn._hosts.future import Future
from flowfn._hosts.loops import keep_pause_quiet, running_asyncio
from flowfn._lowlevel import built_in, steps
from flowfn._lowlevel.decorated import Decorated, names_of
from flowfn._model.tracebacks import call_site

P = ParamSpec("P")
T = TypeVar("T")

# Like the items of a map, submissions may come and go between attempts.
_SUBMIT = built_in(
    "submit",
    lambda function, arguments, repeat: None,
    on_mismatch="run",
    has_effects=False,
    is_branch=True,
)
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
        work, scope = partial(_value_of, fn, args, kwargs), current_scope.get()
        if scope is None or not scope.attempt.in_flow or scope.closed:
            return super().submit(work)
        with scope.attempt.lock:
            submissions = scope.memo.setdefault(_Submissions, _Submissions(scope))
        branch = _Branch(submissions, submissions.identify(fn, args, kwargs), work)
        future: Any = super().submit(copy_context().run, branch.run)
        future.__class__, future._branch = _BranchFuture, branch
        scope.has_called = True
        future.add_done_callback(lambda _: None)  # The scope then waits for it.
        return future  # type: ignore[no-any-return]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Free the threads. If some of the work has paused, whoever waited for it pauses too."""
        super().shutdown(wait, cancel_futures=cancel_futures)
        scope = current_scope.get()
        if wait and scope is not None and (submissions := scope.memo.get(_Submissions)):
            if submissions.has_paused and scope.paused:
                keep_pause_quiet()
                raise Pause
            submissions.doubt_changes()


def _value_of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    spec = fn._definition.spec if isinstance(fn, Task) else None
    if spec is not None and not spec.is_async and spec.timeout is None:
        # On this very thread, which the pool's initializer has set up.
        return steps.call(replace(spec, inline=True), fn._receiver + args, kwargs)  # type: ignore[attr-defined]
    value = fn(*args, **kwargs)
    return value.result() if isinstance(value, Future) else value


class _Submissions:
    """What one scope has submitted, to any pool. It names each in a way that no thread can sway."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.has_paused = self.has_new = False
        self._lock = locks.RLock()
        self._repeats: Counter[tuple[str, str]] = Counter()
        self._first_seen: dict[int, tuple[object, bytes]] = {}
        self._kept = 0

    def identify(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        while isinstance(fn, partial):
            fn, args, kwargs = fn.func, fn.args + args, {**fn.keywords, **kwargs}
        with self._lock:
            if not (self.scope.attempt.stores or self.scope.keeps_records):
                digest = b""
            elif isinstance(fn, Task):
                digest = self._as_the_task_says(fn, args, kwargs)
            else:
                digest = fingerprint(self._stand_in((args, tuple(sorted(kwargs.items())))))
            call = names_of(fn)[0], digest.hex() + (self._owner(fn) if digest else "")
            self._repeats[call] += 1
            return *call, self._repeats[call]

    def _owner(self, fn: Any) -> str:
        """A method's `self`. The only one of its type stays the recorded one, as in a call."""
        if isinstance(fn, Task):
            bound = fn._receiver if fn._definition.spec.binder.counts_self else ()
        else:
            bound = (fn.__self__,) if inspect.ismethod(fn) else ()
        identity = self.scope.identity
        if not bound or not isinstance(identity, Identity):
            return ""
        kind = f"submitted {name_of(type(bound[0]))}"
        state = {"self": fingerprint(self._stand_in(bound[0])).hex()}
        # The tasks that it calls raise the doubt, as they can name the attribute.
        return identity.tracker.match(
            kind, state, Leniency(if_only=True), lambda *_: None, may_be_only=True
        )["self"]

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

    def doubt_changes(self) -> None:
        """New submissions in the place of recorded ones may be the same work, done twice."""
        scope = self.scope
        if not self.has_new or scope.paused:
            return
        with scope.attempt.lock:
            left = filter(scope.claims.holds_something, scope.claims.unclaimed.values())
            missed = next((each for each in left if each.first.name == _SUBMIT.name), None)
        if missed is not None:
            scope.attempt.doubt(
                f"submit:{scope.key.hex()}",
                f"{scope.step.about()} has submitted new work to a pool, but not the recorded "
                f"{missed.describe()}. If they are the same work, its tasks have run twice. Submit "
                "the same arguments in each attempt: take the time from flowfn.now(), say.",
                call_site(),
            )


class _Branch:
    """One submission. Its step records only that it has ended, and never fails."""

    def __init__(
        self, submissions: _Submissions, identity: tuple[Any, ...], work: Callable[[], Any]
    ) -> None:
        self.scope = submissions.scope
        self.failed_steps: list[Step] = []
        self._submissions, self._identity, self._work = submissions, identity, work
        self._ending = Ending()

    def run(self) -> Any:
        feeding.set(None)
        try:
            steps.call(replace(_SUBMIT, body=self._body), self._identity, {})
        except Pause:
            self._submissions.has_paused = True
            raise
        finally:
            del self._work  # Its future outlives its arguments.
        if self._ending.error is not None:
            raise self._ending.error
        return self._ending.value

    async def _body(self, inner: Scope, host: Host) -> Ending:
        self._submissions.has_new |= inner.step.entry is None
        self._ending = ending = await host.call(inner, self._work)
        if isinstance(ending.error, Pause):
            return ending
        if ending.error is not None:
            # The submitter gets the error, so what it does next decides if a resume tries again.
            with inner.attempt.lock:
                self.failed_steps = [each for each in inner.setbacks if each.seen_at == inner.calls]
                for step in self.failed_steps:
                    inner.setbacks.remove(step)
                    step.seen_at = None
                self.scope.setbacks += self.failed_steps
        return Ending()


class _BranchFuture(concurrent.futures.Future[T]):
    """A plain future that tells its scope when a failure is seen, and takes no pause for one."""

    _branch: _Branch

    def result(self, timeout: float | None = None) -> T:
        if isinstance(self.exception(timeout), Pause):
            keep_pause_quiet()
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        # asyncio asks in a callback of its loop, and hands the answer to whoever awaits.
        if isinstance(error, Pause) and running_asyncio() is None:
            raise error
        for step in self._branch.failed_steps:
            if step.seen_at is None:
                step.seen_at = self._branch.scope.calls
        return error

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        scope, context = self._branch.scope, copy_context()

        def call_back(future: concurrent.futures.Future[T]) -> None:
            try:
                with suppress(Pause):
                    context.run(fn, future)
            finally:
                scope.count_loose_end(-1)

        scope.count_loose_end(1)
        super().add_done_callback(call_back)
