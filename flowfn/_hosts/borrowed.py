"""Async steps on a loop that a sync body runs itself, and may stop before they have ended."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from flowfn._concurrency.signal import Signal
from flowfn._hosts.asyncio_internals import running_asyncio

if TYPE_CHECKING:
    from flowfn._hosts.loops import LoopHost

unfinished: dict[tuple[object, int], dict[Signal, tuple[Any, Callable[[], None]]]] = {}
"""By the scope and the thread of their caller."""


def note_step(
    scope: object, host: LoopHost, then: Callable[[], None] | None, lost: Callable[[], None]
) -> Callable[[], None]:
    """Give what to call in place of `then`, on the loop, when the step has left it."""
    key, ended = (scope, get_ident()), Signal()
    steps = unfinished.setdefault(key, {})
    steps[ended] = host, lost

    def leave() -> None:
        steps.pop(ended, None)
        if not steps:
            unfinished.pop(key, None)
        ended.set()
        if then is not None:
            then()

    return leave


def finish_steps(scope: object) -> None:
    """The body has ended, and its scope would wait for good for a loop that nobody runs."""
    for ended, (host, lost) in list(unfinished.pop((scope, get_ident()), {}).items()):
        if ended.is_set or host.token.is_running():
            continue
        if host.token.is_closed() or running_asyncio() is not None:
            lost()
        else:
            host.token.run_until_complete(host.wait(ended))
