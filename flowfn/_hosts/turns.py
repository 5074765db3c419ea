"""Count an event loop's turns once for all who wait for some, however many runs it serves."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from flowfn._concurrency import locks

Waiter = Callable[[bool], object]
Soon = Callable[[Callable[[], None]], object]

# How many turns of a busy loop a scope gets to react to a result.
TURNS = 8
# A Ctrl-C may make the loop drop the count's callback, so a count this stale is begun anew.
_STALE_SECONDS = 0.25


class Turns:
    def __init__(self, soon: Soon, soon_from_loop: Soon, is_quiet: Callable[[], bool]) -> None:
        self._soon, self._soon_from_loop, self._is_quiet = soon, soon_from_loop, is_quiet
        self._lock = locks.Lock()
        self._waiting: deque[tuple[int, Waiter]] = deque()
        self._turn = 0
        self._counter: object = None
        self._counted_at = 0.0

    def wait(self, waiter: Waiter) -> None:
        now = time.monotonic()
        with self._lock:
            self._waiting.append((self._turn + TURNS, waiter))
            if self._counter is not None and now - self._counted_at < _STALE_SECONDS:
                return
            counter = self._counter = object()
            self._counted_at = now
        self._soon(partial(self._count, counter))

    def _count(self, counter: object) -> None:
        if counter is not self._counter:
            return
        self._turn += 1
        self._counted_at = time.monotonic()
        waiting = self._waiting
        count = len(waiting)  # Those who come from now on are not done in this turn.
        is_quiet = self._is_quiet()
        try:
            while count and (is_quiet or waiting[0][0] <= self._turn):
                count -= 1
                waiting.popleft()[1](is_quiet)
        finally:
            if waiting or not self._rest():
                self._soon_from_loop(partial(self._count, counter))

    def _rest(self) -> bool:
        """Stop counting, unless another thread has just begun to wait."""
        with self._lock:
            if not self._waiting:
                self._counter = None
            return self._counter is None
