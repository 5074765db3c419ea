"""Run an operation, written once as a coroutine, for a sync or an async caller."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate

from flowfn._concurrency import background
from flowfn._concurrency.signal import Pending, Signal, run_now
from flowfn._engine.host import Host
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import running_host
from flowfn._model.tracebacks import trim
from flowfn._model.typevars import P, T

Operation = Callable[Concatenate[Host, P], Coroutine[Any, Any, T]]


class Raised(Exception):
    """Carries a flow's own exception through our coroutines, which `StopIteration` would break."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def blocking(operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    background.hold()
    try:
        return run_now(operation(BLOCKING, *args, **kwargs))
    except BaseException as caught:
        error = _for_user(caught)
    finally:
        background.release()
    raise error


async def awaiting(operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    background.hold()
    is_stopped = False  # A coroutine that is cancelled or closed cannot wait on its loop.
    try:
        return await operation(running_host(), *args, **kwargs)
    except BaseException as caught:
        error, is_stopped = _for_user(caught), not isinstance(caught, Exception)
    finally:
        if is_stopped:
            background.release()
        elif threads := background.leave():
            await _join_on_loop(threads)
    raise error


async def _join_on_loop(threads: list[threading.Thread]) -> None:
    """Let the loop turn meanwhile. This sets no timer, as the loop's clock may be a fake one."""
    give_up = time.monotonic() + background.LONGEST_JOIN
    while any(thread.is_alive() for thread in threads) and time.monotonic() < give_up:
        await running_host().wait(Signal(), 0)


def in_background(job: Callable[[], T]) -> Pending[T]:
    """Run slow code on a background thread, so that a loop or a timeout need not wait for it."""
    pending: Pending[T] = Pending()
    context = contextvars.copy_context()

    def work() -> None:
        background.in_user_code.add(thread := threading.get_ident())
        try:
            pending.value = context.run(job)
        except BaseException as error:
            pending.error = error
        background.in_user_code.discard(thread)
        pending.set()

    background.submit(work)
    return pending


def _for_user(caught: BaseException) -> BaseException:
    return trim(caught.error if isinstance(caught, Raised) else caught)
