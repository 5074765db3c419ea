"""The process's background threads. They start on demand, and end when the last user leaves."""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from flowfn._concurrency import forks, locks

Job = Callable[[], object]

# Each waking takes the GIL from the code that makes the offers, so naps grow while those are idle.
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.004
_NAPS_BEFORE_SLEEP = 20
_LONGEST_JOIN = 2.0

in_user_code: set[int] = set()
"""The threads that run a task's body. One that was abandoned there is not waited for."""


class Timer:
    __slots__ = ("job",)

    def __init__(self, job: Job) -> None:
        self.job: Job | None = job

    def cancel(self) -> None:
        self.job = None


class _Shift:
    """The threads of one unbroken stretch of use."""

    def __init__(self) -> None:
        self.lock = locks.Lock()
        self.over = False
        self.threads: list[threading.Thread] = []
        self.jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.idle = 0
        self.offers: list[Job] = []
        self.timers: list[tuple[float, int, Timer]] = []
        self.sweep_at = 64
        self.nudges: SimpleQueue[None] | None = None
        self.napping = False

    def submit(self, job: Job) -> None:
        with self.lock:
            if self.idle:
                self.idle -= 1
                self.jobs.put(job)
                return
        self._start(self._work, [job])

    def offer(self, job: Job) -> None:
        with self.lock:
            if self.over:
                return
            self.offers.append(job)
            if self.napping:
                return
            self.napping = True
        self._nudge()

    def after(self, seconds: float, job: Job) -> Timer:
        timer = Timer(job)
        with self.lock:
            if self.over:
                return timer
            if len(self.timers) > self.sweep_at:
                self.timers = sorted(entry for entry in self.timers if entry[2].job)
                self.sweep_at = 64 + 2 * len(self.timers)
            heapq.heappush(self.timers, (time.monotonic() + seconds, next(_order), timer))
            if self.napping or self.timers[0][2] is not timer:
                return timer
        self._nudge()
        return timer

    def end(self) -> None:
        with self.lock:
            self.over = True
            for _ in range(self.idle):
                self.jobs.put(None)
            self.idle = 0
            # Jobs that will never run would keep their attempts, and so users' values, in memory.
            dropped, self.offers, self.timers = (self.offers, self.timers), [], []
        del dropped  # Not under the lock, as this may run users' finalizers.
        if self.nudges is not None:
            self.nudges.put(None)
        threads, self.threads = self.threads, []
        for thread in threads:
            if thread is not threading.current_thread() and thread.ident not in in_user_code:
                thread.join(_LONGEST_JOIN)

    def _start(self, target: Callable[..., None], argument: object) -> None:
        thread = threading.Thread(target=target, args=[argument], name="flowfn", daemon=True)
        thread.start()
        if not self.over:
            self.threads.append(thread)

    def _nudge(self) -> None:
        with self.lock:
            if self.nudges is not None:
                self.nudges.put(None)
                return
            self.nudges = SimpleQueue()
        self._start(self._look_out, self.nudges)

    def _work(self, first: list[Job]) -> None:
        job: Job | None = first.pop()  # The thread's own arguments would keep it alive.
        while job is not None:
            _run(job)
            del job
            with self.lock:
                if self.over:
                    return
                self.idle += 1
            job = self.jobs.get()

    def _look_out(self, nudges: SimpleQueue[None]) -> None:
        naps, nap = 0, _SHORTEST_NAP
        while not self.over:
            with self.lock:
                offers, self.offers, due = self.offers, [], []
                naps = 0 if offers else naps + 1
                self.napping = self.napping and naps < _NAPS_BEFORE_SLEEP
                now = time.monotonic()
                while self.timers and self.timers[0][0] <= now:
                    if job := heapq.heappop(self.timers)[2].job:
                        due.append(job)
                pause = None if self.napping else self.timers[0][0] - now if self.timers else 60
            were_idle = bool(offers) and not any(list(map(_run, offers)))
            nap = min(2 * nap, _LONGEST_NAP) if were_idle else _SHORTEST_NAP
            while due:
                _run(due.pop(0))
            job, offers = None, []
            try:
                nudges.get(timeout=nap if pause is None else min(pause, 60))
                naps = 0
            except Empty:
                pass


def _run(job: Job) -> object:
    try:
        return job()
    except BaseException:
        logging.getLogger("flowfn").exception("A background job failed.")
        return None


def _reset() -> None:
    global _lock, _shift, _users
    _lock, _users, _shift = locks.Lock(), 0, _Shift()
    _shift.over = True


_order = itertools.count()
_lock: locks.Lock
_users: int
_shift: _Shift
_reset()
forks.in_child(_reset)


def hold() -> None:
    global _shift, _users
    with _lock:
        _users += 1
        if _users == 1:
            _shift = _Shift()


def release() -> None:
    global _users
    with _lock:
        _users = max(0, _users - 1)
        if _users:
            return
        shift = _shift
    shift.end()


def submit(job: Job) -> None:
    """Run a job that may block, at once, on a thread of its own."""
    _shift.submit(job)


def offer(job: Job) -> None:
    """Run a quick job, which returns whether it found work, in a millisecond or a few.

    Unlike `submit`, this seldom wakes a thread.
    """
    _shift.offer(job)


def after(seconds: float, job: Job) -> Timer:
    """Run a quick job later, if the crew is still held then."""
    return _shift.after(seconds, job)
