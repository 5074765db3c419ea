"""Hand work to a user's executor, and wait for it under any host."""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, Protocol, TypeVar

from flowfn._concurrency import crew
from flowfn._concurrency.forks import ForkAware
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.scope import Scope
from flowfn._hosts.loops import running_asyncio
from flowfn._model.errors import UsageError

T = TypeVar("T")


class Client(Protocol):
    """Dask's client, as far as we need it."""

    def get_executor(self, **kwargs: Any) -> Any: ...

    def nthreads(self) -> Any: ...


ExecutorOption = Executor | Client | Callable[[], Executor | Client]

_TAKES = "a concurrent.futures.Executor or a Dask Client"


def _is_ready_made(given: object) -> bool:
    is_client = hasattr(given, "get_executor") and not isinstance(given, type)
    return is_client or isinstance(given, Executor)


class Pool(ForkAware):
    """What `executor=` names. One that comes from a function is made at its first use."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._given = given
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._source: Any = None
        self._executor: Executor | None = None

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # The executor's threads did not come along.
            self._forget()

    def get(self) -> Executor:
        with self._lock:
            if self._executor is None:
                source = self._given if _is_ready_made(self._given) else self._given()
                if not _is_ready_made(source):
                    raise UsageError(f"executor='s function must return {_TAKES}, not {source!r}.")
                self._source = source
                is_client = not isinstance(source, Executor)
                self._executor = source.get_executor(pure=False) if is_client else source
            return self._executor

    def size(self) -> int:
        """How many jobs it runs at once, or 0 if it does not tell."""
        executor = self.get()
        if hasattr(self._source, "nthreads"):
            return sum(self._source.nthreads().values())
        return getattr(executor, "_max_workers", 0)

    def submit(self, prepare: Callable[[Executor], Callable[[], T]]) -> Future[T]:
        """One at a time, so that no fork copies a lock that another `prepare` holds."""
        with self._lock:
            job = prepare(self.get())
            try:
                return self.get().submit(job)
            except Exception:  # It is broken, or was shut down.
                self._executor = None
            try:
                return self.get().submit(job)
            except BrokenExecutor as error:
                raise UsageError(
                    "The executor is broken for good, as a pool is once a worker has died. Give "
                    "executor= a function that makes a new one at each call, such as "
                    "`lambda: ProcessPoolExecutor()`, and a broken one is replaced."
                ) from error


_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


def pool_of(given: object) -> Pool:
    """Tasks that name the same function share what it makes."""
    if not (_is_ready_made(given) or callable(given)):
        raise UsageError(
            f"executor= takes {_TAKES}, or a function that returns one, not {given!r}."
        )
    return _pools.setdefault(given if isinstance(given, Hashable) else id(given), Pool(given))


def in_background(job: Callable[[], T]) -> Pending[T]:
    """Starting an executor and pickling take time, which a loop or a timeout cannot spare."""
    pending: Pending[T] = Pending()
    context = contextvars.copy_context()

    def work() -> None:
        crew.in_user_code.add(thread := threading.get_ident())
        try:
            pending.value = context.run(job)
        except BaseException as error:
            pending.error = error
        crew.in_user_code.discard(thread)
        pending.set()

    crew.submit(work)
    return pending


async def see_through(scope: Scope, host: Host, submit: Callable[[], Future[Any]]) -> Ending:
    """End with the future once it is done. If the scope is abandoned first, cancel it.

    Nothing may keep the future, not even a cycle. As long as it lives, Dask computes it again
    when it loses the worker that holds its result.
    """
    submitted, ended = in_background(submit), Signal()

    def follow() -> None:
        if submitted.error is None:
            submitted.value.add_done_callback(lambda _: ended.set())
        else:
            ended.set()

    def stop() -> None:
        if scope.abandoned:  # At a mere pause, the body unwinds by itself.
            ended.set()

    submitted.on_set(follow)
    scope.stop.on_set(stop)
    try:
        await host.wait(ended)
        if scope.abandoned:
            raise Pause
    except GeneratorExit:
        raise
    except BaseException as error:  # Also Ctrl-C, or a loop that shuts down.
        submitted.on_set(lambda: submitted.error or submitted.value.cancel())
        return Ending(error=error)
    return Ending(submitted.value) if submitted.error is None else Ending(error=submitted.error)


def is_under_trio(host: Host) -> bool:
    return host.loop is not None and running_asyncio() is None


def on_new_loop(main: Callable[[], Coroutine[Any, Any, T]], use_trio: bool) -> T:
    if use_trio:
        import trio

        return trio.run(main)
    import asyncio

    return asyncio.run(main())
