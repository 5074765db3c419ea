"""What a worker does on time even when it has no room: end delays, and enforce deadlines.

A run with a priority also has an alarm for the end of its sleep, which puts it in its place in the
queue. None of this needs a flow's code, so a worker does it for all the runs of its database.
"""

from __future__ import annotations

import math
import time

from flowfn._concurrency.signal import run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._model import clock
from flowfn._model.records import Run
from flowfn._runs import runs, scratch
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_PER_COMMIT = 200
_LONGEST_BURST = 1.0  # Seconds. However many ring at once, the worker then takes runs again.


class Alarms:
    """One worker's view of a database's alarms. It looks once for each poll, not for each run."""

    def __init__(self, saver: Saver, interval: float) -> None:
        self.saver = saver
        self.first = math.inf
        self._interval = interval
        self._last_look = self._next_look = -math.inf

    @property
    def is_ringing(self) -> bool:
        return self.first <= clock.current.now()

    async def look_in_poll(self, tables: Tables) -> None:
        """Look in the transaction that polls for runs, which spares `ring` one of its own."""
        if (now := time.monotonic()) >= self._last_look + self._interval:
            self.first = await _first(tables)
            # The next poll comes sooner than this, unless the worker is full by then.
            self._last_look, self._next_look = now, now + 1.5 * self._interval

    def ring(self, *, look: bool) -> bool:
        """See to the runs whose time has come, and say whether there were any."""
        if look or time.monotonic() >= self._next_look:
            self.first = run_now(BLOCKING.read(self.saver, _first))
            self._next_look = time.monotonic() + self._interval
        end, has_rung = time.monotonic() + _LONGEST_BURST, False
        while self.is_ringing and time.monotonic() < end:
            count, self.first = run_now(scratch.commit(BLOCKING, self.saver, _ring))
            if not count:  # Others have these threads locked.
                break
            has_rung = True
            self.saver.announce()
        return has_rung


async def _first(tables: Tables) -> float:
    [(at,)] = await tables.rows("SELECT min(at) FROM flowfn_alarms")
    return math.inf if at is None else float(at)


async def _ring(tables: Tables) -> tuple[int, float]:
    """Returns how many alarms it has dealt with, and the time of the first that is left."""
    sql = "SELECT run FROM flowfn_alarms WHERE at <= ? ORDER BY at LIMIT ?"
    count = 0
    for (run_id,) in await tables.rows(sql, [clock.current.now(), _PER_COMMIT]):
        if (run := await tables.run(run_id)) is not None:
            if (current := await tables.try_lock(run.thread)) is None:
                continue
            run = current if current.id == run_id else await tables.run(run_id)
        alarm = None if run is None else run.alarm
        await tables.set_alarm(run_id, None)
        if run is not None and alarm is not None:
            await _see_to(tables, run, alarm)
        count += 1
    return count, await _first(tables)


async def _see_to(tables: Tables, run: Run, alarm: float) -> None:
    if runs.is_past_deadline(run):
        await runs.enforce_deadline(tables, run)
    elif alarm > clock.current.now():
        await tables.set_alarm(run.id, alarm)
    else:
        runs.set_status(run, "queued")
        run.due = run.place_in_queue(alarm)
        await tables.update_run(run)
