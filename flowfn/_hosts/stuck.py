"""Tell an asyncio task that waits in vain for a paused branch from one that is cleaning up.

asyncio has no call for either. The garbage collector lists what a suspended coroutine holds: its
variables, what it awaits, and the exception that its `except` or `finally` block is handling.
"""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType
from typing import Any

_WAITS = {
    method.__code__
    for method in (asyncio.Queue.get, asyncio.Queue.put, asyncio.Queue.join, asyncio.Event.wait)
}


def is_stuck(task: asyncio.Task[Any]) -> bool:
    """Whether it waits for a queue or an event, and no pause is still on its way through a task."""
    return _waits(task) and not any(map(_is_unwinding, asyncio.all_tasks()))


def _waits(future: Any) -> bool:
    """Also true if it waits only for tasks that do."""
    if not isinstance(future, asyncio.Task):
        branches = [each for each in getattr(future, "_children", ()) if not each.done()]
        return bool(branches) and all(map(_waits, branches))  # It is a `gather`.
    if any(getattr(link, "cr_code", None) in _WAITS for link in _awaiting(future)):
        return True
    return _waits(getattr(future, "_fut_waiter", None))


def _is_unwinding(task: asyncio.Task[Any]) -> bool:
    held = (type(each) for link in _awaiting(task) for each in gc.get_referents(link))
    return any(issubclass(cls, BaseException) and not issubclass(cls, Exception) for cls in held)


def _awaiting(task: asyncio.Task[Any]) -> Iterator[Any]:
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
