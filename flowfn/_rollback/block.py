"""`rollback()`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

from flowfn._api.task import Task
from flowfn._concurrency.signal import run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import keep_pause_quiet, running_host
from flowfn._lowlevel import Pause, RunningStep, running_step, step_in_flow
from flowfn._lowlevel.undoing import BlockHandle
from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING
from flowfn._model.tracebacks import call_site
from flowfn._model.typevars import P


class rollback:
    """A block whose steps are undone if an exception leaves it, or the run is cancelled in it.

    Write `with rollback() as undo:`, or `async with`, and after each step `undo(task, *args)`.
    Those calls are then made in reverse order, as durable steps. A pause or a crash undoes nothing.

    Args:
        key: Tells it from the blocks of other branches, if those run in no fixed order.
    """

    def __init__(self, key: object = NOTHING) -> None:
        self._key = () if key is NOTHING else (key,)
        self._block: BlockHandle | None = None

    def __call__(self, task: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have `task(*args, **kwargs)` called if the block is rolled back."""
        if not isinstance(task, Task):
            raise UsageError(
                f"undo() takes a function under @task and then its arguments, as in "
                f"undo(release, seat), not {task!r}."
            )
        spec, step = task._definition.spec, _running_step("undo()")
        _check_arguments(task, args, kwargs)
        if self._block is None or self._block.is_over:
            raise UsageError("undo() was called outside its `with rollback() as undo:` block.")
        if not self._block.is_replayed_with(step):
            raise UsageError(
                f"undo() was called in {step.describe()}, whose body does not run in a replay. "
                "Call it where the block is, with the task's result."
            )
        self._block.add(spec, task._receiver + args, kwargs)
        if self._block.has_only_restarted:
            step.attempt.doubt(
                f"undo {spec.name}",
                f"{step.about()}: a rollback block starts over, and undo({spec.label}, ...) comes "
                "before any step in it. What was made before the block is not made again, though "
                "it was undone. Call the task that makes it, or the uuid() that names it, inside.",
                call_site(),
            )

    def __enter__(self) -> rollback:
        step = _running_step("rollback()")
        if step.is_on_own_loop:
            raise UsageError(
                f"`with rollback()` would block the event loop that {step.spec.label}() runs on. "
                "Write `async with rollback()`."
            )
        return self._enter(step)

    async def __aenter__(self) -> rollback:
        return self._enter(_running_step("rollback()"))

    def _enter(self, step: RunningStep) -> rollback:
        if self._block is not None:
            raise UsageError("This rollback() was used already. Call rollback() for each block.")
        self._block = BlockHandle(step, self._key)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._block is not None
        run_now(self._block.leave(error, BLOCKING))

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._block is not None
        if isinstance(error, GeneratorExit):  # Its loop may be gone.
            return
        try:
            await self._block.leave(error, running_host())
        except Pause:
            keep_pause_quiet()
            raise


def _running_step(caller: str) -> RunningStep:
    """A task that is called outside any flow may have a block too."""
    return running_step() or step_in_flow(caller)


def _check_arguments(task: Task[..., Any, Any], args: Any, kwargs: dict[str, Any]) -> None:
    """A mistake must not wait to be found until something has to be undone."""
    try:
        with suppress(ValueError):  # It has no signature to be had.
            inspect.signature(task.fn, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"undo({task.__name__}, ...) has the wrong arguments: {error}.") from None
