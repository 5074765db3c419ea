"""Waiting for a time, for a message or for the first of several tasks, and starting over."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from flowfn._api.inside import await_reply
from flowfn._hosts.future import Future
from flowfn._lowlevel import built_in, sleep_body, step_in_flow, steps
from flowfn._lowlevel.order import Completed, Race
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING, check_text
from flowfn._model.typevars import T

_SLEEP = built_in("sleep", lambda seconds: None, body=sleep_body)
_SLEEP_ON_LOOP = replace(_SLEEP, body=partial(sleep_body, blocks_loop=True))
_ASLEEP = replace(_SLEEP, is_async=True)
_RECEIVE = built_in("receive", lambda topic: None, on_mismatch="run")


def sleep(duration: Duration) -> None:
    """Wait until a recorded time. For over 30 seconds, the run is parked and holds nothing."""
    step = steps.open_step()
    spec = _SLEEP_ON_LOOP if step is not None and step.is_on_own_loop else _SLEEP
    steps.call(spec, (to_seconds(duration, "sleep()"),), {})


async def asleep(duration: Duration) -> None:
    """`sleep`, for async code."""
    await steps.call(_ASLEEP, (to_seconds(duration, "asleep()"),), {})


def receive(topic: str, *, timeout: Duration | None = None, default: Any = NOTHING) -> Any:
    """The next message sent to this thread on `topic`, even one sent earlier. It pauses for one.

    It is not awaited in async code. `timeout` and `default` are as for `interrupt`.
    """
    step = step_in_flow("receive()")
    check_text("receive()", topic)
    return await_reply(lambda timeout: step.receive(_RECEIVE, topic, timeout), timeout, default)


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """End this run, and begin the thread's next with these arguments and an empty journal."""
    step = step_in_flow("continue_as_new()")
    if not step.is_root:
        raise UsageError(
            f"continue_as_new() was called in {step.describe()}. Call it in the body of the "
            "thread's own flow."
        )
    step.continue_as_new((args, kwargs))


def as_completed(futures: Iterable[Future[T]]) -> Completed[T]:
    """Give each future when its task has ended, with `for` or `async for`.

    The order is the same in every attempt. The run pauses only when all that remain are paused.
    """
    return Completed(futures)


def race(*futures: Future[T]) -> Race[T]:
    """Take the result of the first task to end, and cancel the others.

    Write `race(a, b).result()` or `await race(a, b)`. The same task wins in every attempt, and the
    run pauses only when all of them are paused.
    """
    return Race(futures)
