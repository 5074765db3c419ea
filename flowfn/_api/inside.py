"""What a flow or a task can call about its own run."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, cast, overload

from flowfn._hosts.loops import keep_pause_quiet
from flowfn._lowlevel import Pause, RunningStep, built_in, running_step, step_in_flow, steps
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import InterruptTimeout, UsageError
from flowfn._model.options import NOTHING, check_text
from flowfn._model.outcome import CurrentStep, to_datetime
from flowfn._model.policies import system_random
from flowfn._model.typevars import T

if TYPE_CHECKING:
    from pathlib import Path
    from uuid import UUID


def await_reply(wait: Callable[..., T], timeout: Duration | None, default: T) -> T:
    try:
        return wait(timeout=None if timeout is None else to_seconds(timeout, "timeout="))
    except InterruptTimeout:
        if default is NOTHING:
            raise
        return default
    except Pause:
        keep_pause_quiet()
        raise


_INTERRUPT = built_in("interrupt", lambda value: None)
_KEYED_INTERRUPT = built_in("interrupt", lambda key: None)


@overload
def interrupt(
    value: Any,
    *,
    response_schema: type[T],
    key: str | None = None,
    timeout: Duration | None = None,
) -> T: ...
@overload
def interrupt(
    value: Any,
    *,
    response_schema: Any = None,
    key: str | None = None,
    timeout: Duration | None = None,
    default: Any = ...,
) -> Any: ...
def interrupt(
    value: Any,
    *,
    response_schema: Any = None,
    key: str | None = None,
    timeout: Duration | None = None,
    default: Any = NOTHING,
) -> Any:
    """Pause the run until someone answers, and return the answer. It is not awaited in async code.

    Args:
        value: The question. It identifies the interrupt, so it must be the same in each attempt.
        response_schema: A type or JSON Schema. An answer that does not fit it is refused.
        key: A name for the question, which identifies it in place of `value`.
        timeout: How long to wait, from the first asking. Then `InterruptTimeout` is raised.
        default: What to return past the timeout, instead of raising.
    """
    step = step_in_flow("interrupt()")
    if key is not None:
        check_text("key=", key)
    spec, identity = (_INTERRUPT, value) if key is None else (_KEYED_INTERRUPT, key)
    wait = partial(step.interrupt, spec, identity, value, schema=response_schema, key=key)
    return await_reply(wait, timeout, default)


def is_pausing() -> bool:
    """Whether the stack is unwinding for a pause. `finally` blocks run then too, and can ask."""
    step = running_step()
    return step is not None and step.is_pausing


def current_step() -> CurrentStep:
    """The task that is running, or the flow if this is called in its own body."""
    step = running_step()
    if step is None:
        if (remote := steps.remote_step.get()) is not None:
            return remote
        raise UsageError("current_step() was called outside any task or flow. Call it inside one.")
    return step.info()


def get_stream_writer() -> Callable[[Any], None]:
    """A function that sends a value to whoever streams this run. With no reader it does nothing."""
    steps.refuse_if_remote("get_stream_writer()")
    return writer_of(running_step())


def writer_of(step: RunningStep | None) -> Callable[[Any], None]:
    from flowfn._api.timeouts import idle_watches

    watches = idle_watches(step)

    def write(chunk: Any) -> None:
        for watch in watches:
            watch.note_progress(is_heartbeat=False)
        if step is not None:
            step.emit(chunk)

    return write


def _new_uuid() -> UUID:
    from uuid import UUID

    return UUID(bytes=os.urandom(16), version=4)


_recorded_value = partial(built_in, on_mismatch="run", has_effects=False)
_NOW = _recorded_value("now", lambda: to_datetime(clock.current.now()))
_UUID = _recorded_value("uuid", _new_uuid)
_RANDOM = _recorded_value("random", lambda: system_random())
_PATCHED = _recorded_value("patched", lambda name, is_new: is_new, ignore=["is_new"])


def now() -> datetime:
    """The time, in UTC. It is recorded, so every attempt gets the same."""
    return cast(datetime, steps.call(_NOW, (), {}))


def uuid() -> UUID:
    """A random UUID. It is recorded, so every attempt gets the same."""
    return cast("UUID", steps.call(_UUID, (), {}))


def random() -> float:
    """A random number from 0 up to 1. It is recorded, so every attempt gets the same."""
    return cast(float, steps.call(_RANDOM, (), {}))


def patched(name: str) -> bool:
    """False in runs that passed this point before this call was added to the code, else True.

    Put an edit that waiting runs must not see under `if patched("its-name"):`.
    """
    check_text("patched()", name)
    step = running_step()
    if step is None:
        steps.refuse_if_remote("patched()")
        return True
    seen = step.local(_patches_seen)
    if name not in seen:
        seen[name] = bool(steps.call(_PATCHED, (name, not step.unclaimed()), {}))
    return seen[name]


def _patches_seen(step: RunningStep) -> dict[str, bool]:
    return {}


def scratch_dir() -> Path:
    """A folder for this run's files, which only this user can open.

    It has the same path in each attempt, in the flow's body and in its tasks. It is kept while the
    run is paused or has failed, and removed when the run is done, cancelled or deleted.
    """
    from pathlib import Path

    return Path(step_in_flow("scratch_dir()").attempt.scratch_folder())
