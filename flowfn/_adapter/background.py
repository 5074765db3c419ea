"""Run an operation beside its caller: on a thread, or as a task of the caller's loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any

from flowfn._concurrency.signal import Pending, Signal, run_now
from flowfn._hosts.calling import awaiting, blocking
from flowfn._hosts.loops import LoopHost
from flowfn._lowlevel import Host
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T

_ABORT_TIMEOUT = 0.5


async def wait_after_abort(host: Host, ended: Signal) -> None:
    """Wait for it to end, but only briefly on a thread: Ctrl-C must not wait for a sync body."""
    await host.wait(ended, None if host.loop else _ABORT_TIMEOUT, shield=True)


def in_background(host: Host, operation: Callable[[Host], Coroutine[Any, Any, T]]) -> Pending[T]:
    """Start an operation that no cancellation of the caller reaches."""
    ended: Pending[T] = Pending()

    async def run() -> None:
        try:
            ended.value = await awaiting(operation) if host.loop else blocking(operation)
        except BaseException as error:
            ended.error = error
        ended.set()

    def too_late() -> None:
        ended.error = UsageError("The caller's event loop has closed.")
        ended.set()

    context = copy_context()
    if isinstance(host, LoopHost):
        host.spawn(run, context, too_late)
    else:
        args = run_now, run()
        threading.Thread(target=context.run, args=args, name="flowfn", daemon=True).start()
    return ended
