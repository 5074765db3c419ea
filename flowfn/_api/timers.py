"""Waiting for a time or a message, and starting over."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from flowfn._api.inside import await_reply
from flowfn._engine import sleeping, waits
from flowfn._engine.host import Pause
from flowfn._hosts.loops import is_on_loop_of, keep_pause_quiet
from flowfn._lowlevel import built_in, steps
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING, check_text

_SLEEP = built_in("sleep", lambda seconds: None, body=sleeping.sleep)
_SLEEP_ON_LOOP = replace(_SLEEP, body=partial(sleeping.sleep, blocks_loop=True))
_ASLEEP = replace(_SLEEP, is_async=True)
_RECEIVE = built_in("receive", lambda topic: None, on_mismatch="run")


def sleep(duration: Duration) -> None:
    """Wait until a recorded time. For over 30 seconds, the run is parked and holds nothing."""
    scope = steps.open_scope()
    spec = _SLEEP_ON_LOOP if scope is not None and is_on_loop_of(scope) else _SLEEP
    steps.call(spec, (to_seconds(duration, "sleep()"),), {})


async def asleep(duration: Duration) -> None:
    """`sleep`, for async code."""
    await steps.call(_ASLEEP, (to_seconds(duration, "asleep()"),), {})


def receive(topic: str, *, timeout: Duration | None = None, default: Any = NOTHING) -> Any:
    """The next message sent to this thread on `topic`, even one sent earlier. It pauses for one.

    It is not awaited in async code. `timeout` and `default` are as for `interrupt`.
    """
    scope = steps.flow_scope("receive()")
    check_text("receive()", topic)
    return await_reply(lambda limit: waits.receive(scope, _RECEIVE, topic, limit), timeout, default)


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """End this run, and begin the thread's next with these arguments and an empty journal."""
    scope = steps.flow_scope("continue_as_new()")
    if not scope.step.is_root:
        raise UsageError(
            f"continue_as_new() was called in {scope.step.describe()}. Call it in the body of the "
            "thread's own flow."
        )
    attempt = scope.attempt
    with attempt.lock:
        if not scope.paused:
            attempt.next_arguments = args, kwargs
            scope.pause()
    keep_pause_quiet()
    raise Pause
