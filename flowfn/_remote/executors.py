"""Hand work to a user's executor, and wait for it under any host."""

from __future__ import annotations

import os
import signal
import weakref
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
)
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from flowfn._concurrency import background, locks
from flowfn._concurrency.forks import ForkAware
from flowfn._concurrency.signal import Signal
from flowfn._hosts.asyncio_internals import running_asyncio
from flowfn._hosts.calling import in_background
from flowfn._lowlevel import Ending, Host, Pause, RunningStep
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T


class Client(Protocol):
    """Dask's client, as far as we need it."""

    def get_executor(self, **kwargs: Any) -> Any: ...

    def nthreads(self) -> Any: ...


ExecutorOption = Executor | Client | Callable[[], Executor | Client]

_TAKES = "a concurrent.futures.Executor or a Dask Client"
_REMEDY = (
    "Give executor= a function that makes a new one at each call, such as "
    "`lambda: ProcessPoolExecutor()` or `lambda: Client(address)`."
)
_WATCH_SECONDS = 0.5


def _is_ready_made(given: object) -> bool:
    is_client = hasattr(given, "get_executor") and not isinstance(given, type)
    return is_client or isinstance(given, Executor)


def is_dask(executor: Executor) -> bool:
    return type(executor).__module__.startswith("distributed.") and hasattr(executor, "_client")


def _is_closed_client(executor: Any) -> bool:
    """One that closes, as when its scheduler is gone, still takes jobs, and never ends them."""
    return is_dask(executor) and executor._client.status in ("closing", "closed")


def _watch_client(executor: Executor, weak: weakref.ref[Future[Any]]) -> None:
    if (future := weak()) is None or future.done():
        return
    if _is_closed_client(executor):
        with suppress(InvalidStateError):
            future.set_exception(BrokenExecutor("the Dask client was closed"))
    else:
        background.after(_WATCH_SECONDS, partial(_watch_client, executor, weak))


class ExecutorSource(ForkAware):
    """What `executor=` names. One that comes from a function is made at its first use."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._given, self._inherited = given, None
        self._forget()

    def _forget(self) -> None:
        self._lock = locks.RLock()
        self._source: Any = None
        self._executor: Executor | None = None

    def after_fork(self, *, in_child: bool) -> None:
        if not in_child:
            return
        # Its threads did not come along, and its pipes would mix this process's jobs with others'.
        if self._source is not None:
            self._inherited = self._source
        elif _is_ready_made(self._given) and not isinstance(self._given, ThreadPoolExecutor):
            self._inherited = self._given
        self._forget()

    def get(self) -> Executor:
        with self._lock:
            if self._executor is None or _is_closed_client(self._executor):
                self._executor = self._make()
            return self._executor

    def _make(self) -> Executor:
        source = self._given if _is_ready_made(self._given) else self._given()
        if not _is_ready_made(source):
            raise UsageError(f"executor='s function must return {_TAKES}, not {source!r}.")
        if source is self._inherited:
            raise UsageError(f"The executor was made before this process forked. {_REMEDY}")
        is_client = not isinstance(source, Executor)
        executor: Executor = source.get_executor(pure=False) if is_client else source
        if _is_closed_client(executor):
            raise UsageError(f"The Dask client is closed, or has lost its scheduler. {_REMEDY}")
        self._source = source
        return executor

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
                return self._submit(job)
            except Exception:  # It is broken, or was shut down.
                self._executor = None
            try:
                return self._submit(job)
            except BrokenExecutor as error:
                raise UsageError(
                    "The executor is broken for good, as a pool is once a worker has died. "
                    + _REMEDY
                ) from error

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        executor = self.get()
        future = executor.submit(job)
        if is_dask(executor):
            _watch_client(executor, weakref.ref(future))
        return future


_sources: weakref.WeakValueDictionary[Hashable, ExecutorSource] = weakref.WeakValueDictionary()


def source_of(given: object) -> ExecutorSource:
    """Tasks that name the same function share what it makes."""
    if not (_is_ready_made(given) or callable(given)):
        raise UsageError(
            f"executor= takes {_TAKES}, or a function that returns one, not {given!r}."
        )
    return _sources.setdefault(
        given if isinstance(given, Hashable) else id(given), ExecutorSource(given)
    )


class CancelFile:
    """Keeps a job from beginning. A process pool cannot cancel those that it has sent ahead."""

    _path: str | None = None

    def path(self) -> str | None:
        """The job looks for this file before it begins."""
        import tempfile

        with suppress(OSError):  # No folder may be written to.
            self._path = os.path.join(tempfile.gettempdir(), f"flowfn-{os.urandom(16).hex()}")
        return self._path

    def cancel(self, future: Future[Any]) -> None:
        def tidy(_: object) -> None:
            with suppress(OSError):
                os.remove(path)

        if not future.cancel() and (path := self._path or ""):
            with suppress(OSError), open(path, "x"):
                pass
            future.add_done_callback(tidy)


async def submit_and_wait(
    step: RunningStep, submit: Callable[[], Future[Any]], cancel_file: CancelFile
) -> Ending:
    """End with the future once it is done. If the step is abandoned first, cancel it.

    Nothing may keep the future, not even a cycle. As long as it lives, Dask computes it again
    when it loses the worker that holds its result.
    """
    submitted, returned, ended = in_background(submit), Signal(), Signal()

    def follow() -> None:
        if submitted.error is None:
            submitted.value.add_done_callback(lambda _: returned.set())
        else:
            returned.set()

    def stop() -> None:
        if step.is_abandoned:  # At a mere pause, the body unwinds by itself.
            ended.set()

    returned.on_set(ended.set)
    submitted.on_set(follow)
    step.on_stop(stop)
    try:
        await step.host.wait(ended)
        if step.is_abandoned:
            raise Pause
    except GeneratorExit:
        raise
    except BaseException as error:  # Also Ctrl-C, or a loop that shuts down.
        submitted.on_set(lambda: None if submitted.error else cancel_file.cancel(submitted.value))
        step.outlived_by(returned)
        return Ending(error=error)
    return Ending(submitted.value) if submitted.error is None else Ending(error=submitted.error)


def is_under_trio(host: Host) -> bool:
    return host.loop is not None and running_asyncio() is None


def on_new_loop(main: Callable[[], Coroutine[Any, Any, T]], use_trio: bool) -> T:
    if use_trio:
        import trio

        with suppress(ValueError):  # Only a main thread has one.
            signal.set_wakeup_fd(-1)  # A process that was forked under trio has its parent's.
        return trio.run(main)
    import asyncio

    return asyncio.run(main())
