"""A worker wakes the runs that are parked for a limit when only the clock can bring them room."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Collection

from flowfn._concurrency.signal import run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._model import clock
from flowfn._savers import due
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_LOOK_IF_UNUSED = 5.0
_LOOK_IF_LOCKED = 0.02


class LimitWatch:
    """One worker's view of a database's limits. The dispatcher treats it as it does `Alarms`."""

    def __init__(self, saver: Saver, flows: Collection[str], interval: float) -> None:
        self.saver = saver
        self.first = math.inf
        self.is_ringing = False  # Whether a run of these flows may soon be woken.
        self._flows, self._interval = flows, interval
        self._next_look = -math.inf

    def ring(self, *, look: bool) -> bool:
        """See to the tickets whose time has come, and say whether a run may have become due."""
        self.is_ringing = False
        is_used = "flowfn._limits" in sys.modules
        if not (look or self.first < math.inf or time.monotonic() >= self._next_look):
            return False
        self._next_look = time.monotonic() + (self._interval if is_used else _LOOK_IF_UNUSED)
        left = run_now(BLOCKING.read(self.saver, _time_left))
        self.first = clock.current.now() + left
        if left == math.inf:
            return False
        from flowfn._limits import workers

        if left > 0:
            self.is_ringing = look and workers.expects_room(self.saver, self._flows)
        elif workers.settle(self.saver):
            return True
        else:
            self.first, self.is_ringing = clock.current.now() + _LOOK_IF_LOCKED, True
        return False


async def _time_left(tables: Tables) -> float:
    at = await due.first_ticket_look(tables)
    return at if at == math.inf else at - await tables.now()
