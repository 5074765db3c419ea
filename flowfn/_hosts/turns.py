"""Count an event loop's turns once for all who wait for some, however many runs it serves."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

Waiter = Callable[[bool], object]

# How many turns of a busy loop a scope gets to react to a result.
TURNS = 8


class Turns:
    def __init__(
        self, soon: Callable[[Callable[[], None]], None], is_quiet: Callable[[], bool]
    ) -> None:
        self._soon, self._is_quiet = soon, is_quiet
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, Waiter]] = deque()
        self._turn = 0
        self._is_counting = False

    def wait(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiting.append((self._turn + TURNS, waiter))
            if self._is_counting:
                return
            self._is_counting = True
        self._soon(self._count)

    def _count(self) -> None:
        waiting = self._waiting
        with self._lock:
            self._turn += 1
            count = len(waiting)  # Those who come from now on are not done in this turn.
        is_quiet = self._is_quiet()
        try:
            while count and (is_quiet or waiting[0][0] <= self._turn):
                count -= 1
                waiting.popleft()[1](is_quiet)
        finally:
            with self._lock:
                goes_on = self._is_counting = bool(waiting)
            if goes_on:
                self._soon(self._count)
