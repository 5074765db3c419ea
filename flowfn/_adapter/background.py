"""Run operations beside their caller, alone or as a batch: on threads, or as tasks of its loop."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import copy_context
from typing import Any

from flowfn._adapter.invocation import Invocation
from flowfn._adapter.nested import InnerCall
from flowfn._concurrency.signal import Pending, Signal, run_now
from flowfn._hosts.calling import Raised, awaiting, blocking
from flowfn._hosts.loops import LoopHost
from flowfn._lowlevel import THREADS, Ending, Host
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


async def batch(
    host: Host,
    calls: Sequence[Invocation | InnerCall],
    output: Callable[..., Any],
    return_exceptions: bool,
) -> list[Any]:
    """What `output` makes of each call's reply. Every call is seen through, even if one fails."""
    endings: dict[Invocation | InnerCall, Ending] = {}

    async def finish(host: Host, call: Invocation | InnerCall) -> None:
        try:
            endings[call] = Ending(output(call.request, *await call.result(host)))
        except Exception as error:
            endings[call] = Ending(error=error.error if isinstance(error, Raised) else error)

    inner = [call for call in calls if isinstance(call, InnerCall)]
    own = [call for call in calls if isinstance(call, Invocation)]
    for call in inner:
        call.start()
    limit = calls[0].request.config.get("max_concurrency") if calls else None
    needs_threads = host.loop is None or not all(each.flow._awaits for each in own)
    await _run_all(host, own, finish, limit or (THREADS if needs_threads else len(own)))
    for call in inner:
        await finish(host, call)
    ordered = [endings[call] for call in calls]
    for _, failure in ordered:
        if failure is not None and not return_exceptions:
            raise Raised(failure)
    return [value if failure is None else failure for value, failure in ordered]


def _all_of(signals: Sequence[Signal]) -> Signal:
    every, count = Signal(), itertools.count(1)
    for signal in signals:
        signal.on_set(lambda: every.set() if next(count) == len(signals) else None)
    return every


async def _run_all(
    host: Host, invocations: list[Invocation], finish: Callable[..., Awaitable[None]], limit: int
) -> None:
    queue = deque(invocations)

    async def serve(host: Host) -> None:
        while True:
            try:
                each = queue.popleft()
            except IndexError:
                return
            await finish(host, each)

    servers = [in_background(host, serve) for _ in range(min(limit, len(queue)))]
    try:
        for server in servers:
            await host.wait(server)
            server.result()
    except BaseException as error:
        queue.clear()
        for each in invocations:
            each.canceller.abort(error)
        await wait_after_abort(host, _all_of(servers))
        raise
