"""A worker's reports that it is there, which the web page shows. It works even if they fail."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from functools import partial

from flowfn._concurrency.signal import Pending, run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._model import clock
from flowfn._savers import workers
from flowfn._savers.lease import this_process
from flowfn._savers.saver import Transaction
from flowfn._worker.claiming import Source
from flowfn._worker.schedules import Ticker

_INTERVAL = 10.0
_LONGEST_WAIT = 1.0  # A database that is locked must not hold up the worker's loop, or its end.


class Presence:
    """One worker's row in one database."""

    def __init__(
        self, source: Source, tickers: Sequence[Ticker], concurrency: int, poll_interval: float
    ) -> None:
        self._saver = source.checkpointer._saver
        self._tickers = [each for each in tickers if each.checkpointer is source.checkpointer]
        self._seconds = 3 * _INTERVAL + poll_interval  # The loop may sleep for a whole poll.
        token = f"{os.urandom(12).hex()}/{self._seconds}"
        flows = [(origin.name, origin.module) for origin in source.flows]
        began = clock.current.now()
        self._worker = workers.LiveWorker(token, this_process(), began, concurrency, flows, [])
        self._next_report = -math.inf
        self._last: Pending[None] | None = None

    def report(self) -> None:
        """Write the row, if that is due and the last write is over."""
        if time.monotonic() < self._next_report or not (self._last is None or self._last.is_set):
            return
        self._next_report = time.monotonic() + _INTERVAL
        workers.HERE.add(self._worker.token)
        worker = self._worker._replace(schedules=list(map(_describe, self._tickers)))
        self._write(partial(workers.report, worker=worker, seconds=self._seconds))

    def leave(self) -> None:
        workers.HERE.discard(self._worker.token)
        if self._last is not None and self._last.error is None:
            self._write(partial(workers.leave, token=self._worker.token))

    def _write(self, transaction: Transaction[None]) -> None:
        self._last = self._saver.write(transaction, may_block=False)
        run_now(BLOCKING.wait(self._last, _LONGEST_WAIT))


def _describe(ticker: Ticker) -> workers.StoredSchedule:
    schedule, tick = ticker.schedule, ticker.next_tick
    when = schedule.cron, str(schedule.timezone), schedule.thread_id
    return workers.StoredSchedule(
        schedule._key, schedule.flow.name, *when, tick if math.isfinite(tick) else None
    )
