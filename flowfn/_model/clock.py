"""The time that flows see. `flowfn.testing` swaps it for a fake."""

from __future__ import annotations

import math
import time
from datetime import timedelta

from flowfn._model.errors import UsageError

Duration = float | timedelta

_ORIGIN = time.time() - time.monotonic()  # Near `now`, as a fake clock may take over at any time.


class Clock:
    def now(self) -> float:
        """For a moment that is stored or shown. It jumps when the system's clock is set."""
        return time.time()

    def monotonic(self) -> float:
        """For an interval within this process."""
        return _ORIGIN + time.monotonic()

    def real_wait(self, seconds: float) -> float:
        """How long to wait in earnest for `seconds` to pass on this clock."""
        return seconds


current = Clock()


def to_seconds(duration: Duration, what: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise UsageError(f"{what} takes seconds or a timedelta, not {duration!r}.")
    if not math.isfinite(seconds) or seconds < 0:
        raise UsageError(f"{what} must be finite and not negative, but is {duration!r}.")
    return float(seconds)
