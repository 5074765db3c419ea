"""The host under asyncio."""

from __future__ import annotations

import asyncio
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, copy_context
from typing import Any

from flowfn._concurrency import background
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine.host import Ending, Try
from flowfn._hosts.asyncio_internals import (
    has_nothing_ready,
    if_in_task_group,
    is_stuck,
    running_asyncio,
)
from flowfn._hosts.loops import LoopHost, running_host
from flowfn._model.typevars import T
from flowfn._savers.saver import Saver, Transaction

_LONGEST_CLOSE = 5.0
_RECHECK_SECONDS = 0.02

_tasks: dict[int, object] = {}
"""By the id of their work. A loop holds its tasks only weakly."""


class AsyncioHost(LoopHost):
    token: asyncio.AbstractEventLoop
    cancels_once = True

    def __init__(self, token: asyncio.AbstractEventLoop) -> None:
        super().__init__(token, token.call_soon)
        self._stoppers: dict[Signal, _Stopper] = {}  # By the `stop` of each body that runs.

    def soon(self, callback: Callable[[], object], context: Context | None = None) -> None:
        if running_asyncio() is self.token:
            self.token.call_soon(callback, context=context)
        else:
            with suppress(RuntimeError):  # The loop has closed, and its waiters with it.
                self.token.call_soon_threadsafe(callback, context=context)

    def is_quiet(self) -> bool:
        return has_nothing_ready(self.token)

    def spawn(
        self, work: Callable[[], Awaitable[None]], context: Context, too_late: Callable[[], object]
    ) -> None:
        if running_asyncio() is self.token:
            context.run(self._start, work)
        elif self.token.is_closed():
            too_late()
        else:
            self.soon(lambda: self._start(work), context)

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        coroutine = self._see_through(work)
        coroutine.send(None)  # Now even a loop that cancels all tasks lets the work begin.
        # Not the loop's own factory: an eager one would run the body under the engine's lock.
        _tasks[id(work)] = asyncio.Task(coroutine, loop=self.token)

    async def _see_through(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await _first_turn()
            await work()
        finally:
            _tasks.pop(id(work), None)

    async def wait(
        self, signal: Signal, timeout: float | None = None, *, shield: bool = False
    ) -> None:
        if signal.is_set:
            return
        try:
            await self._wait(signal, timeout)
        except asyncio.CancelledError:
            if shield:
                with _anyio_shield():
                    while not signal.is_set:
                        with suppress(asyncio.CancelledError):
                            await self._wait(signal, None)
            raise

    async def _wait(self, signal: Signal, timeout: float | None) -> None:
        woken = self.token.create_future()

        def resolve() -> None:
            if not woken.done():
                woken.set_result(None)

        def wake() -> None:
            if running_asyncio() is self.token:
                resolve()
            else:
                self.soon(resolve)

        timer = None if timeout is None else self.token.call_later(timeout, resolve)
        signal.on_set(wake)
        try:
            await woken
        finally:
            if not signal.is_set:
                signal.forget(wake)
            if timer is not None:
                timer.cancel()

    async def call(self, scope: Try, body: Callable[[], Any]) -> Ending:
        stopper = self._stoppers[scope.stop] = _Stopper(self)
        scope.stop.on_set(stopper)
        try:
            return Ending(await body())
        except GeneratorExit:
            raise
        except BaseException as error:
            return Ending(error=error)
        finally:
            self._stoppers.pop(scope.stop, None)
            stopper.leave_body()

    def if_in_task_group(self, callback: Callable[[], object]) -> None:
        if running_asyncio() is self.token:
            if_in_task_group(asyncio.current_task(), callback)

    def stop_when_stuck(self, stop: Signal, is_idle: Callable[[], bool]) -> None:
        if (stopper := self._stoppers.pop(stop, None)) is not None:
            self.soon(lambda: stopper.watch(stop, is_idle))

    async def read(self, saver: Saver, transaction: Transaction[T]) -> T:
        reading = saver.read_on_asyncio(transaction)
        if reading is None:
            return await super().read(saver, transaction)
        pending: Pending[T] = Pending()

        async def work() -> None:
            try:
                pending.value = await reading
            except BaseException as error:
                pending.error = error
            pending.set()

        self.spawn(work, copy_context(), pending.set)
        await self.wait(pending, shield=True)
        return pending.result()


class _Stopper:
    """Cancels the running task, from any thread, for as long as it is in a body."""

    __slots__ = ("_cancelled", "_host", "_task")

    def __init__(self, host: AsyncioHost) -> None:
        self._host, self._cancelled = host, False
        self._task: Any = asyncio.current_task(host.token)

    def __call__(self) -> None:
        self._host.soon(self._cancel)

    def _cancel(self) -> None:
        self._cancelled = self._task is not None and self._task.cancel()

    def watch(self, stop: Signal, is_idle: Callable[[], bool]) -> None:
        if self._task is None or stop.is_set:
            return
        if is_idle() and is_stuck(self._task):
            stop.set()
        else:
            self._host.token.call_later(_RECHECK_SECONDS, self.watch, stop, is_idle)

    def leave_body(self) -> None:
        if self._cancelled and sys.version_info >= (3, 11):
            self._task.uncancel()
        self._task = None  # Its context holds the scope, which holds this.


@types.coroutine
def _first_turn() -> Generator[None, None, None]:
    try:  # noqa: SIM105
        yield
    except asyncio.CancelledError:
        pass


def _anyio_shield() -> AbstractContextManager[object]:
    """An anyio cancel scope cancels again at every turn, unless it is shielded its own way."""
    if "anyio" not in sys.modules:
        return nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)


class SideLoop:
    """A loop on a thread of its own, for async bodies whose caller has none to offer."""

    def __init__(self) -> None:
        started: Pending[LoopHost] = Pending()
        self._stop, self._closed = Signal(), Signal()

        async def serve() -> None:
            started.value = running_host()
            started.set()
            await started.value.wait(self._stop)

        def run() -> None:
            try:
                asyncio.run(serve())
            except BaseException as error:
                started.error = error
            finally:
                started.set()
                self._closed.set()

        background.submit(run)
        started.block()
        self.host = started.result()

    def close(self) -> None:
        self._stop.set()
        self._closed.block(_LONGEST_CLOSE)
