"""`batch`: several invocations at once."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flowfn._adapter.background import in_background, wait_after_abort
from flowfn._adapter.invocation import Invocation
from flowfn._adapter.nested import InnerCall, is_nested, result_of
from flowfn._adapter.request import Request
from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Host
from flowfn._hosts.calling import Raised
from flowfn._hosts.runner import THREADS

if TYPE_CHECKING:
    from flowfn._adapter.flow import Flow


async def batch(
    host: Host, flow: Flow[..., Any, Any], requests: Sequence[Request], return_exceptions: bool
) -> list[Any]:
    """Every input is seen through, even if another fails."""
    futures = {n: InnerCall(flow, r).start() for n, r in enumerate(requests) if is_nested(flow, r)}
    own = {n: Invocation(flow, r) for n, r in enumerate(requests) if n not in futures}
    limit = requests[0].config.get("max_concurrency") if requests else None
    needs_threads = host.loop is None or not flow._awaits
    endings = await _run_all(host, own, limit or (THREADS if needs_threads else len(own)))
    for number, future in futures.items():
        try:
            endings[number] = Ending(flow._output(requests[number], await result_of(host, future)))
        except Exception as error:
            endings[number] = _failure(error)
    ordered = [endings[number] for number in range(len(requests))]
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


async def _run_all(host: Host, invocations: dict[int, Invocation], limit: int) -> dict[int, Ending]:
    endings: dict[int, Ending] = {}
    queue = deque(invocations.items())

    async def serve(host: Host) -> None:
        while True:
            try:
                number, each = queue.popleft()
            except IndexError:
                return
            try:
                endings[number] = Ending(each.flow._result(each.request, await each.run(host)))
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
            each.brake.abort(error)
        await wait_after_abort(host, _all_of(servers))
        raise
    return endings
