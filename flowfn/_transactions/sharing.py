"""How the transactions of one process share a SQLite file, which has one writer at a time."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from flowfn._concurrency import forks, locks
from flowfn._concurrency.signal import Signal
from flowfn._hosts.calling import in_background
from flowfn._hosts.loops import running_host
from flowfn._lowlevel import Host
from flowfn._model.typevars import T


class _Queues:
    """SQLite's own wait for its lock is a poll, which is unfair and gives up."""

    def __init__(self) -> None:
        self._lock = locks.Lock()
        self._waiting: dict[tuple[str, Host], deque[Signal]] = {}

    @asynccontextmanager
    async def turn(self, file: str, host: Host) -> AsyncIterator[None]:
        """Each host has its own queue, so that no thread waits here for a loop that it blocks."""
        mine = Signal()
        with self._lock:
            queue = self._waiting.setdefault((file, host), deque())
            queue.append(mine)
            is_first = len(queue) == 1
        try:
            if not is_first:
                await host.wait(mine)
            yield
        finally:
            with self._lock:
                queue.remove(mine)
                following = queue[0] if queue else None
                if following is None:
                    self._waiting.pop((file, host), None)
            if following is not None:
                following.set()


queues = _Queues()
forks.in_child(queues.__init__)  # type: ignore[misc]


async def on_own_loop(work: Callable[[], Awaitable[T]]) -> T:
    """Do async work that nothing on this loop can hold up. A cancellation is passed on.

    An inline step, such as `now()`, blocks its loop until the checkpointer has committed. So a
    transaction that has the checkpointer's file locked must not need that loop to end.
    """
    host, stop = running_host(), Signal()

    async def main() -> T:
        task, own = asyncio.current_task(), running_host()
        assert task is not None
        stop.on_set(lambda: own.soon(task.cancel))
        return await work()

    pending = in_background(lambda: asyncio.run(main()))
    try:
        await host.wait(pending)
    finally:
        stop.set()
        await host.wait(pending, shield=True)
    return pending.result()
