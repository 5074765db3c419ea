"""The process's background threads. They start on demand, and end when the last user leaves.

Starting and joining a thread costs as much as the rest of a short run. So while users come in quick
succession, the threads wait a moment for the next.
"""

from __future__ import annotations

import heapq
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from flowfn._concurrency import forks, locks
from flowfn._concurrency.signal import Wakeup
from flowfn._model.log import log

Work = Callable[[], object]

# Each poll takes the GIL from the code that makes the offers, so polls slow down while in vain.
_FASTEST_POLL, _SLOWEST_POLL = 0.001, 0.004
_POLLS_BEFORE_SLEEP = 20
LONGEST_JOIN = 2.0
# After so many users in a row, each of whom came so soon after the last, the threads linger.
_STREAK, _SOON = 8, 0.005
_LINGER = 0.02
_BRIEF = 0.02  # After a user who stayed longer, such as a worker, they end at once.

in_user_code: set[int] = set()
"""The threads that run a task's body. One that was abandoned there is not waited for."""


class Timer:
    __slots__ = ("job",)

    def __init__(self, job: Work) -> None:
        self.job: Work | None = job

    def cancel(self) -> None:
        self.job = None


class _ThreadPool:
    """The workers and the timer thread, from the first `hold` to the last `release`."""

    def __init__(self) -> None:
        self.lock = locks.Lock()
        self.over = False
        self.threads: list[threading.Thread] = []
        self.jobs: SimpleQueue[Work | None] = SimpleQueue()
        self.idle = 0
        self.offers: list[Work] = []
        self.timers: list[tuple[float, int, Timer]] = []
        self.sweep_at = 64
        self.wakeup: Wakeup | None = None
        self.is_polling = False
        self.next_look = math.inf  # When the timer thread will wake by itself.

    def submit(self, job: Work) -> None:
        with self.lock:
            if self.idle:
                self.idle -= 1
                self.jobs.put(job)
                return
        self._start(self._work, [job])

    def offer(self, job: Work) -> None:
        with self.lock:
            if self.over:
                return
            self.offers.append(job)
            if self.is_polling:
                return
            self.is_polling = True
        self._wake_timer_thread()

    def after(self, seconds: float, job: Work) -> Timer:
        timer = Timer(job)
        with self.lock:
            if self.over:
                return timer
            if len(self.timers) > self.sweep_at:
                self.timers = sorted(entry for entry in self.timers if entry[2].job)
                self.sweep_at = 64 + 2 * len(self.timers)
            at = time.monotonic() + seconds
            heapq.heappush(self.timers, (at, next(_order), timer))
            if self.is_polling or (self.next_look <= at and self.wakeup is not None):
                return timer
            self.next_look = at
        self._wake_timer_thread()
        return timer

    def is_at_rest(self) -> bool:
        """Whether it has a timer thread, and no worker that is busy."""
        return self.wakeup is not None and self.idle == len(self.threads) - 1

    def take_jobs(self) -> object:
        """Jobs that will never run would keep their attempts, and so users' values, in memory.

        The caller lets go of them under no lock, as that may run users' finalizers.
        """
        with self.lock:
            dropped, self.offers, self.timers = (self.offers, self.timers), [], []
        return dropped

    def end(self) -> list[threading.Thread]:
        """This gives the threads to wait for."""
        with self.lock:
            self.over = True
            for _ in range(self.idle):
                self.jobs.put(None)
            self.idle = 0
        self.take_jobs()
        if self.wakeup is not None:
            self.wakeup.set()
        threads, self.threads, here = self.threads, [], threading.current_thread()
        return [each for each in threads if each is not here and each.ident not in in_user_code]

    def _start(self, target: Callable[..., None], argument: object) -> None:
        thread = threading.Thread(target=target, args=[argument], name="flowfn", daemon=True)
        thread.start()
        if not self.over:
            self.threads.append(thread)

    def _wake_timer_thread(self) -> None:
        with self.lock:
            if self.wakeup is not None:
                self.wakeup.set()
                return
            self.wakeup = Wakeup()
        self._start(self._run_timers, self.wakeup)

    def _work(self, first: list[Work]) -> None:
        job: Work | None = first.pop()  # The thread's own arguments would keep it alive.
        while job is not None:
            _run(job)
            del job
            with self.lock:
                if self.over:
                    return
                self.idle += 1
            job = self.jobs.get()

    def _run_timers(self, wakeup: Wakeup) -> None:
        empty_polls, interval = 0, _FASTEST_POLL
        while not self.over:
            with self.lock:
                offers, self.offers, due = self.offers, [], []
                empty_polls = 0 if offers else empty_polls + 1
                self.is_polling = self.is_polling and empty_polls < _POLLS_BEFORE_SLEEP
                now = time.monotonic()
                while self.timers and self.timers[0][0] <= now:
                    if job := heapq.heappop(self.timers)[2].job:
                        due.append(job)
                pause = None if self.is_polling else self.timers[0][0] - now if self.timers else 60
                self.next_look = now + (pause or 0)
            if offers:
                were_idle = not any(list(map(_run, offers)))
                interval = min(2 * interval, _SLOWEST_POLL) if were_idle else _FASTEST_POLL
            while due:
                _run(due.pop(0))
            job, offers = None, []
            if wakeup.wait(interval if pause is None else min(pause, 60)):
                empty_polls, interval = 0, _FASTEST_POLL


def _run(job: Work) -> object:
    try:
        return job()
    except BaseException:
        log.exception("A background job failed.")
        return None


def _reset() -> None:
    global _came, _is_lingering, _left, _lock, _pool, _streak, _users
    _lock, _users, _pool = locks.Lock(), 0, _ThreadPool()
    _pool.over = True
    _is_lingering, _came, _left, _streak = False, -math.inf, -math.inf, 0


_order = itertools.count()
_lock: locks.Lock
_users: int
_pool: _ThreadPool
_is_lingering: bool
_came: float  # When the first of the present users came.
_left: float  # When the last user left.
_streak: int
_reset()
forks.in_child(_reset)


def hold() -> None:
    global _came, _is_lingering, _pool, _streak, _users
    with _lock:
        _users += 1
        if _users == 1:
            _came = time.monotonic()
            _streak = _streak + 1 if _came - _left < _SOON else 0
            if not _is_lingering:
                _pool = _ThreadPool()
            _is_lingering = False


def release() -> None:
    join(leave())


def leave() -> list[threading.Thread]:
    """`release`, for a caller who will wait in its own way for the threads that now end."""
    global _is_lingering, _left, _users
    with _lock:
        _users = max(0, _users - 1)
        if _users:
            return []
        pool, _left = _pool, time.monotonic()
        if _streak >= _STREAK and _left - _came < _BRIEF and pool.is_at_rest():
            _dropped = pool.take_jobs()
            pool.after(_LINGER, _stop_lingering)
            _is_lingering = True
            return []
    return pool.end()


def join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.join(LONGEST_JOIN)


def _stop_lingering() -> None:
    global _is_lingering
    with _lock:
        if not _is_lingering:
            return
        pool, _is_lingering = _pool, False
    join(pool.end())


if hasattr(os, "register_at_fork"):  # Python warns of a fork in a process that has threads.
    os.register_at_fork(before=_stop_lingering)


def submit(job: Work) -> None:
    """Run a job that may block, at once, on a thread of its own."""
    _pool.submit(job)


def offer(job: Work) -> None:
    """Run a quick job, which returns whether it found work, in a millisecond or a few.

    Unlike `submit`, this seldom wakes a thread.
    """
    _pool.offer(job)


def after(seconds: float, job: Work) -> Timer:
    """Run a quick job later, if anything still holds the pool then."""
    return _pool.after(seconds, job)
