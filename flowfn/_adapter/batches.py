"""`batch`: several invocations at once."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from flowfn._adapter.background import in_background, wait_after_abort
from flowfn._adapter.invocation import Invocation
from flowfn._adapter.nested import InnerCall
from flowfn._concurrency.signal import Signal
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import THREADS, Ending, Host
from flowfn._lowlevel.positions import result_of


async def batch(
    host: Host,
    calls: Sequence[Invocation | InnerCall],
    output: Callable[..., Any],
    return_exceptions: bool,
) -> list[Any]:
    """What `output` makes of each call's reply. Every call is seen through, even if one fails."""
    futures = {n: each.start() for n, each in enumerate(calls) if isinstance(each, InnerCall)}
    own = {n: each for n, each in enumerate(calls) if isinstance(each, Invocation)}
    limit = calls[0].request.config.get("max_concurrency") if calls else None
    needs_threads = host.loop is None or not all(each.flow._awaits for each in own.values())
    endings = await _run_all(host, own, output, limit or (THREADS if needs_threads else len(own)))
    for number, future in futures.items():
        try:
            endings[number] = Ending(output(calls[number].request, await result_of(host, future)))
        except Exception as error:
            endings[number] = _failure(error)
    ordered = [endings[number] for number in range(len(calls))]
    for _, failure in ordered:
        if failure is not None and not return_exceptions:
            raise Raised(failure)
    return [value if failure is None else failure for value, failure in ordered]


def _all_of(signals: Sequence[Signal]) -> Signal:
    every, count = Signal(), itertools.count(1)
    for signal in signals:
        signal.on_set(lambda: every.set() if next(count) == len(signals) else None)
    return every


def _failure(error: Exception) -> Ending:
    return Ending(error=error.error if isinstance(error, Raised) else error)


async def _run_all(
    host: Host, invocations: dict[int, Invocation], output: Callable[..., Any], limit: int
) -> dict[int, Ending]:
    endings: dict[int, Ending] = {}
    queue = deque(invocations.items())

    async def serve(host: Host) -> None:
        while True:
            try:
                number, each = queue.popleft()
            except IndexError:
                return
            try:
                endings[number] = Ending(output(each.request, *await each.result(host)))
            except Exception as error:
                endings[number] = _failure(error)

    servers = [in_background(host, serve) for _ in range(min(limit, len(queue)))]
    try:
        for server in servers:
            await host.wait(server)
            server.result()
    except BaseException as error:
        queue.clear()
        for each in invocations.values():
            each.canceller.abort(error)
        await wait_after_abort(host, _all_of(servers))
        raise
    return endings
