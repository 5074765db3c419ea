"""A clock that moves only when it is told to."""

from __future__ import annotations

import time
from datetime import datetime

from flowfn._concurrency import locks
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.outcome import to_datetime


class _Stopped(clock.Clock):
    def __init__(self, time: float) -> None:
        self.time = time
        self._lock = locks.Lock()

    def now(self) -> float:
        return self.time

    monotonic = now

    def real_wait(self, seconds: float) -> float:
        with self._lock:
            self.time += seconds
        return 0


class FakeClock:
    """Inside `with FakeClock() as clock:`, all flows of this process go by a stopped clock.

    `now()` and deadlines read it. A wait in place, as between retries, moves it on and takes no
    time. Leases and a task's `timeout` keep to the real clock.
    """

    def __init__(self, start: datetime | None = None) -> None:
        if not isinstance(start, datetime | None):
            raise UsageError(f"FakeClock takes a datetime to start from, not {start!r}.")
        self._clock = _Stopped(time.time() if start is None else start.timestamp())
        self._replaced: list[clock.Clock] = []

    def now(self) -> datetime:
        return to_datetime(self._clock.now())

    def advance(self, duration: Duration) -> None:
        self._clock.real_wait(to_seconds(duration, "advance()"))

    def __enter__(self) -> FakeClock:
        self._replaced.append(clock.current)
        clock.current = self._clock
        return self

    def __exit__(self, *_: object) -> None:
        clock.current = self._replaced.pop()


def skip_to(moment: datetime) -> bool:
    """Move the fake clock on. False if there is none."""
    fake = clock.current
    if isinstance(fake, _Stopped):
        # A datetime is rounded to the microsecond, and may fall just short of its deadline.
        fake.real_wait(max(0, moment.timestamp() + 1e-6 - fake.now()))
    return isinstance(fake, _Stopped)
