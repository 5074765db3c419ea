"""Every use of asyncio's private names, for the questions that it has no public call for.

`tests/hosts/test_asyncio_internals.py` fails when a new Python changes one. This does not import
asyncio, which a sync program never needs.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from flowfn._codec.exceptions import is_group


def running_asyncio() -> Any:
    """This thread's loop, or None. The public call raises instead, which is slow."""
    events = sys.modules.get("asyncio.events")
    return None if events is None else events._get_running_loop()


def has_nothing_ready(loop: Any) -> bool:
    """False for a loop that does not tell, such as uvloop's."""
    return not getattr(loop, "_ready", True)


class FutureProtocol:
    """What asyncio asks of a future that is not its own, beyond the public methods."""

    _asyncio_future_blocking = False
    _message: Any = None
    _cancel_message = property(lambda self: self._message)

    def get_loop(self) -> Any:
        return sys.modules["asyncio"].get_running_loop()

    def _as_awaited(self) -> Any:
        """What `__await__` yields to the task."""
        self._asyncio_future_blocking = True
        return self

    def _as_cancelled(self) -> BaseException:
        message = () if self._message is None else (self._message,)
        error: BaseException = sys.modules["asyncio"].CancelledError(*message)
        return error

    _make_cancelled_error = _as_cancelled


def if_in_task_group(future: Any, callback: Callable[[], object]) -> None:
    """Call back if this task's error reaches a task group, asyncio's or anyio's."""

    def check(task: Any) -> None:  # For a group whose block the task itself is in.
        if not task.cancelled() and is_group(task.exception()):
            callback()

    pending, seen = [future], {None}
    while pending:
        if (future := pending.pop()) in seen:
            continue
        seen.add(future)
        for waiter, _ in getattr(future, "_callbacks", None) or ():
            name = getattr(waiter, "__qualname__", "")
            if name.startswith("TaskGroup."):
                callback()
                return
            if name.startswith("gather."):
                held = [*gc.get_referents(*waiter.__closure__), *(waiter.__defaults__ or ())]
            else:  # A task that awaits it.
                held = [getattr(waiter, "__self__", None)]
            pending += (each for each in held if isinstance(each, sys.modules["asyncio"].Future))
        if hasattr(future, "get_coro"):
            future.add_done_callback(check)


def is_stuck(task: Any) -> bool:
    """Whether it waits for a queue or an event, and no pause is still on its way through a task.

    The garbage collector lists what a suspended coroutine holds: its variables, what it awaits,
    and the exception that its `except` or `finally` block is handling.
    """
    return _waits(task) and not any(map(_is_unwinding, sys.modules["asyncio"].all_tasks()))


def _waits(future: Any) -> bool:
    """Also true if it waits only for tasks that do."""
    asyncio = sys.modules["asyncio"]
    if not isinstance(future, asyncio.Task):
        branches = [each for each in getattr(future, "_children", ()) if not each.done()]
        return bool(branches) and all(map(_waits, branches))  # It is a `gather`.
    methods = asyncio.Queue.get, asyncio.Queue.put, asyncio.Queue.join, asyncio.Event.wait
    codes = {method.__code__ for method in methods}
    if any(getattr(link, "cr_code", None) in codes for link in _awaiting(future)):
        return True
    return _waits(getattr(future, "_fut_waiter", None))


def _is_unwinding(task: Any) -> bool:
    held = (type(each) for link in _awaiting(task) for each in gc.get_referents(link))
    return any(issubclass(cls, BaseException) and not issubclass(cls, Exception) for cls in held)


def _awaiting(task: Any) -> Iterator[Any]:
    """Its coroutine, what that awaits, and so on."""
    link: Any = task.get_coro()
    while link is not None:
        yield link
        if type(link) is CoroutineType:
            link = link.cr_await
        elif type(link) is AsyncGeneratorType:
            link = link.ag_await
        else:  # What `async for` awaits leads to its generator only in this way.
            link = next((x for x in gc.get_referents(link) if type(x) is AsyncGeneratorType), None)
