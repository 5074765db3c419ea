"""Look after all the children that an attempt waits for in place, with one thread and one poll."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from flowfn._concurrency import background, locks
from flowfn._concurrency.signal import Signal, Wakeup, run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._lowlevel import AttemptHandle
from flowfn._model.records import Result, Run
from flowfn._runs import family
from flowfn._runs.polling import Polling
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_FIRST_POLL, _LAST_POLL = 0.005, 0.25
_LONGEST_GATHERING = 0.1
_REST_PER_POLL = 5  # How many times as long as a poll took.


class Pace:
    """When to poll next. Polls slow down while they find nothing, and when each takes long."""

    def __init__(self) -> None:
        self._delay, self._ended, self._took = _FIRST_POLL, 0.0, 0.0

    @property
    def left(self) -> float:
        return self._ended + max(self._delay, _REST_PER_POLL * self._took) - time.monotonic()

    def hurry(self) -> None:
        self._delay = 0

    @contextmanager
    def poll(self) -> Iterator[None]:
        self._delay = min(max(1.5 * self._delay, _FIRST_POLL), _LAST_POLL)
        began = time.monotonic()
        yield
        self._ended = time.monotonic()
        self._took = self._ended - began


class Sighting:
    """What is known of one child."""

    __slots__ = ("ended", "looked", "polling", "result", "run")

    def __init__(self) -> None:
        self.looked, self.ended = Signal(), Signal()
        self.run: Run | None = None  # Once it has ended, unless it was deleted.
        self.result: Result | None = None
        self.polling: Polling | None = None  # While its step would park if the run could.


class Lookout:
    def __init__(self, attempt: AttemptHandle, saver: Saver) -> None:
        self._attempt, self._saver = attempt, saver
        self._lock, self._wakeup = locks.Lock(), Wakeup()
        self._watched: dict[str, Sighting] = {}
        self._urgent: set[str] = set()
        self._is_serving = False
        self._pace = Pace()

    @property
    def count(self) -> int:
        """How many children are watched."""
        return len(self._watched)

    @contextmanager
    def watch(self, thread: str) -> Iterator[Sighting]:
        sighting = Sighting()
        with self._lock:
            self._watched[thread] = sighting
            was_serving, self._is_serving = self._is_serving, True
        self.look_at(thread)
        if not was_serving:
            self._pace.hurry()
            background.submit(self._serve)
        try:
            yield sighting
        finally:
            with self._lock:
                if self._watched.get(thread) is sighting:  # A retry may be watching by now.
                    del self._watched[thread]
                if not self._watched:
                    self._wakeup.set()

    def look_at(self, thread: str) -> None:
        """Do so at once, if it is watched."""
        with self._lock:
            if thread in self._watched:
                self._urgent.add(thread)
                self._wakeup.set()

    def _serve(self) -> None:
        while True:
            is_full = self._pace.left <= 0
            with self._lock:
                if not self._watched:
                    self._is_serving = False
                    return
                threads = self._watched.keys() if is_full else self._urgent & self._watched.keys()
                batch, self._urgent = {thread: self._watched[thread] for thread in threads}, set()
            if is_full:
                with self._pace.poll():
                    self._look(batch)
                if polling := next((s.polling for s in batch.values() if s.polling), None):
                    polling.lend_if_idle()
            elif batch:
                began = time.monotonic()
                self._look(batch)
                # Of a burst of spawns, the next look then has many.
                time.sleep(min(_REST_PER_POLL * (time.monotonic() - began), _LONGEST_GATHERING))
            self._wakeup.wait(self._pace.left)

    def _look(self, batch: dict[str, Sighting]) -> None:
        threads = [thread for thread, sighting in batch.items() if not sighting.ended.is_set]
        try:
            if not all(sighting.looked.is_set for sighting in batch.values()):
                run_now(self._attempt.commit_all(BLOCKING))  # They may not be stored yet.
            ended = run_now(BLOCKING.read(self._saver, partial(_ended, threads=threads)))
        except Exception as error:
            self._attempt.abort(error)
        else:
            for thread, run, result in ended:
                batch[thread].run, batch[thread].result = run, result
                batch[thread].ended.set()
        for sighting in batch.values():
            sighting.looked.set()


async def _ended(tables: Tables, threads: list[str]) -> list[tuple[str, Run | None, Result | None]]:
    """Those of these children that have ended or are gone, in the order in which they ended."""
    found = await family.runs_of(tables, threads)
    ended = sorted((r for r in found.values() if r.status in family.ENDED), key=lambda r: r.updated)
    return [
        *[
            (run.thread, run, None if run.status == "cancelled" else await tables.result(run.id))
            for run in ended
        ],
        *((thread, None, None) for thread in threads if thread not in found),
    ]
