"""The options that say when a run has its turn: its priority, its delay and its deadline."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import NamedTuple

from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.outcome import to_datetime

When = Duration | datetime

HIGHEST_PRIORITY = 1_000_000
_TIMESTAMP = 1e9  # So many seconds are more likely to come from time.time() than to mean 31 years.


class Turn(NamedTuple):
    """The options as a run stores them. None is what was not given."""

    priority: int | None = None
    not_before: float | None = None
    deadline: float | None = None


class Queueing(NamedTuple):
    """The options as they were given. A duration counts from each call that uses them."""

    priority: int | None = None
    delay: When | None = None
    deadline: When | None = None

    def checked(self) -> Queueing:
        priority = self.priority
        is_whole = isinstance(priority, int) and not isinstance(priority, bool)
        if priority is not None and not (is_whole and abs(priority) <= HIGHEST_PRIORITY):
            raise UsageError(
                f"priority= takes a whole number from -{HIGHEST_PRIORITY:,} to "
                f"{HIGHEST_PRIORITY:,}, not {priority!r}. A higher one goes first."
            )
        _moment(self.delay, "delay=", 0)
        _moment(self.deadline, "deadline=", 0)
        return self

    def from_now(self) -> Turn:
        now = clock.current.now()
        start, end = _moment(self.delay, "delay=", now), _moment(self.deadline, "deadline=", now)
        if start is not None and end is not None and now < start and end <= start:
            raise UsageError(
                f"The run would never begin: it is delayed until {show_time(start)}, and its "
                f"deadline is {show_time(end)}. Both count from now, so give a later deadline=."
            )
        return Turn(None if self.priority is None else int(self.priority), start, end)


def _moment(given: When | None, option: str, now: float) -> float | None:
    if given is None:
        return None
    if isinstance(given, datetime):
        if given.utcoffset() is None:
            raise UsageError(
                f"{option} is given {given}, which has no time zone. Give it a tzinfo, or call "
                ".astimezone() on it to mean this machine's."
            )
        return given.timestamp()
    if isinstance(given, bool) or not isinstance(given, int | float | timedelta):
        raise UsageError(
            f"{option} takes seconds, a timedelta or a datetime with a time zone, not {given!r}."
        )
    if not isinstance(given, timedelta) and given >= _TIMESTAMP:
        raise UsageError(
            f"{option} takes seconds from now, and {given!r} is too many. If it is a timestamp, "
            "pass datetime.fromtimestamp(it, timezone.utc)."
        )
    return now + to_seconds(given, option)


def show_time(moment: float) -> str:
    return f"{to_datetime(moment):%Y-%m-%d %H:%M:%S} UTC"
