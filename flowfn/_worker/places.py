"""A worker's concurrency. A run that only waits for another thread does not count against it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice

from flowfn._concurrency import locks
from flowfn._concurrency.signal import Signal
from flowfn._model.records import Run
from flowfn._runs.polling import WorkersPlace
from flowfn._worker.assignment import Assignment

# A run that waits keeps its memory and perhaps a thread. Past so many of them, or past the
# worker's concurrency, their places go only to the runs that they wait for.
_MOST_LENDERS = 100


class Places:
    """Who has a place. Runs say from any thread what they do; only the dispatcher gives places."""

    def __init__(
        self, count: int, wake: Callable[[], object], is_served: Callable[[Run], bool]
    ) -> None:
        self._count, self._wake, self._is_served = count, wake, is_served
        self._lock = locks.Lock()
        self._open: set[Assignment] = set()
        self._working: set[Assignment] = set()
        self._lent: set[Assignment] = set()  # Some work again, without having been given room.
        self._returning: dict[Assignment, Signal] = {}
        self._awaited: dict[str, Run] = {}

    # For the dispatcher

    def open(self, holder: Assignment) -> WorkersPlace:
        with self._lock:
            self._open.add(holder)
            self._working.add(holder)
        return WorkersPlace(
            ask_for=self._ask_for,
            lend=partial(self._lend, holder),
            take_back=partial(self._take_back, holder),
            wait_for_room=partial(self._wait_for_room, holder),
        )

    def close(self, holder: Assignment) -> None:
        with self._lock:
            for group in (self._open, self._working, self._lent):
                group.discard(holder)
            signal = self._returning.pop(holder, None)
        if signal is not None:
            signal.set()

    def is_working(self, holder: Assignment) -> bool:
        return holder in self._working

    @property
    def are_all_free(self) -> bool:
        return not self._working

    def give_back(self) -> int:
        """Let in the runs whose wait is over, and return how many places are then free."""
        with self._lock:
            signals = []
            while self._returning and len(self._working) < self._count:
                holder = next(iter(self._returning))
                signals.append(self._returning.pop(holder))
                self._working.add(holder)
                self._lent.discard(holder)
            free = max(0, self._count - len(self._working))
        for signal in signals:
            signal.set()
        return free

    @property
    def room_for_others(self) -> int:
        """How many more runs that nobody here waits for the worker may have in its hands."""
        return max(0, self._count + max(self._count, _MOST_LENDERS) - len(self._open))

    def take_awaited(self, count: int) -> list[Run]:
        """Runs that are waited for, as they were last seen. A waiter asks again at each poll."""
        with self._lock:
            return [self._awaited.pop(uid) for uid in list(islice(self._awaited, count))]

    # For a run, through its `WorkersPlace`

    def _ask_for(self, run: Run) -> None:
        if self._is_served(run):
            with self._lock:
                is_news = run.uid not in self._awaited and len(self._working) < self._count
                self._awaited[run.uid] = run
            if is_news:
                self._wake()

    def _lend(self, holder: Assignment) -> None:
        with self._lock:
            if holder not in self._working:
                return
            self._working.remove(holder)
            self._lent.add(holder)
        self._wake()

    def _take_back(self, holder: Assignment) -> None:
        with self._lock:
            if holder in self._open:
                self._working.add(holder)
            signal = self._returning.pop(holder, None)
        if signal is not None:
            signal.set()

    def _wait_for_room(self, holder: Assignment) -> Signal:
        with self._lock:
            if holder not in self._lent:
                signal = Signal()
                signal.set()
                return signal
            self._working.discard(holder)
            signal = self._returning.setdefault(holder, Signal())
        self._wake()
        return signal
