"""The host of sync code. Nothing suspends, so its coroutines need no event loop."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from threading import get_ident
from types import CoroutineType
from typing import Any

from flowfn._concurrency import background
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine.host import Ending, Pause, Try
from flowfn._hosts import borrowed
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T
from flowfn._savers.saver import Saver, Transaction


class BlockingHost:
    loop = None

    async def wait(
        self, signal: Signal, timeout: float | None = None, *, shield: bool = False
    ) -> None:
        signal.block(timeout)

    async def call(self, scope: Try, body: Callable[[], Any]) -> Ending:
        return call_here(scope, body) if scope.timeout is None else _call_aside(scope, body)

    async def read(self, saver: Saver, transaction: Transaction[T]) -> T:
        return saver.read(transaction, may_block=True).result()


def _call_aside(scope: Try, body: Callable[[], Any]) -> Ending:
    """A thread cannot be stopped, so a body with a timeout gets one that can be left behind."""
    ended: Pending[Ending] = Pending()
    ended.value = Ending(error=Pause())
    context, returned = contextvars.copy_context(), Signal()

    def work() -> None:
        scope.adopt_thread()
        ended.value = context.run(call_here, scope, body)
        returned.set()
        ended.set()

    scope.stop.on_set(ended.set)
    background.submit(work)
    try:
        ended.block()
    finally:
        scope.outlived_by(returned)
    return ended.value


def call_here(scope: Try, body: Callable[[], Any]) -> Ending:
    thread = get_ident()
    is_outermost = thread not in background.in_user_code
    background.in_user_code.add(thread)
    try:
        value = body()
    except BaseException as error:
        return Ending(error=error)
    finally:
        if is_outermost:
            background.in_user_code.discard(thread)
        if borrowed.unfinished:
            borrowed.finish_steps(scope)
    if type(value) is CoroutineType:
        value.close()
        return Ending(
            error=UsageError(
                f"{scope.label}() returned a coroutine, but is not async itself. Write "
                "it, and any decorator under flowfn's, with `async def`, and await that there."
            )
        )
    return Ending(value)


BLOCKING = BlockingHost()
