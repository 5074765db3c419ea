"""Find the event loop that runs this thread, without importing a library that is not in use."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any
from weakref import WeakValueDictionary

from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Try
from flowfn._engine.scope import Scope, current_scope
from flowfn._hosts.asyncio_internals import running_asyncio as running_asyncio
from flowfn._hosts.turns import Soon, Turns
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T
from flowfn._savers.saver import Saver, Transaction


class LoopHost:
    """A host for one event loop, and that loop's face to the gate.

    It is no `ABC`, as that would slow the `isinstance` of every step.
    """

    cancels_once: bool

    def __init__(self, token: Any, soon_from_loop: Soon | None = None) -> None:
        self.token = token
        self.loop = self
        self.after_turns = Turns(self.soon, soon_from_loop or self.soon, self.is_quiet).wait

    @abstractmethod
    def soon(self, callback: Callable[[], object]) -> None: ...

    def unordered_task(self) -> object:
        return None

    def if_in_task_group(self, callback: Callable[[], object]) -> None:
        return None

    def stop_when_stuck(self, stop: Signal, is_idle: Callable[[], bool]) -> None:
        return None

    @abstractmethod
    def is_quiet(self) -> bool:
        """True only if nothing else is ready to run."""

    @abstractmethod
    def spawn(
        self, work: Callable[[], Awaitable[None]], context: Context, too_late: Callable[[], object]
    ) -> None:
        """Start a task that no caller's cancellation reaches, unless the loop is shutting down.

        Any thread may ask.
        """

    @abstractmethod
    async def wait(
        self, signal: Signal, timeout: float | None = None, *, shield: bool = False
    ) -> None: ...

    @abstractmethod
    async def call(self, scope: Try, body: Callable[[], Any]) -> Ending: ...

    async def read(self, saver: Saver, transaction: Transaction[T]) -> T:
        pending = saver.read(transaction, may_block=False)
        await self.wait(pending, shield=True)
        return pending.result()


def running_token() -> Any:
    """What identifies this thread's running loop, or None."""
    if (loop := running_asyncio()) is not None:
        return loop
    if "trio.lowlevel" in sys.modules:
        try:
            return sys.modules["trio.lowlevel"].current_trio_token()
        except RuntimeError:
            pass
    return None


def is_on_loop_of(scope: Scope) -> bool:
    return isinstance(scope.host, LoopHost) and scope.host.token is running_token()


_hosts: WeakValueDictionary[int, LoopHost] = WeakValueDictionary()
"""By the id of its token, which a host keeps alive."""


def running_host() -> LoopHost:
    token = running_token()
    if token is None:
        raise UsageError("This must be awaited under asyncio or trio.")
    host = _hosts.get(id(token))
    if host is None:
        if token is running_asyncio():
            from flowfn._hosts.on_asyncio import AsyncioHost

            host = _hosts[id(token)] = AsyncioHost(token)
        else:
            from flowfn._hosts.on_trio import TrioHost

            host = _hosts[id(token)] = TrioHost(token)
    return host


def keep_pause_quiet() -> None:
    """A pause is about to end this asyncio task, which nothing may be waiting for any more."""
    if running_asyncio() is None or not (task := sys.modules["asyncio"].current_task()):
        return
    scope = current_scope.get()
    if scope is not None and scope.closed and scope.host.loop is not None:
        # The branch has outlived its scope, and asyncio reports any other end of such a task.
        raise sys.modules["asyncio"].CancelledError from None
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
