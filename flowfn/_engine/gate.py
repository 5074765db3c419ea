"""The gate, through which results reach a scope under an event loop.

They pass one at a time and in the journal's order, live and in replay. So `wait(FIRST_COMPLETED)`
and branches that share a list do the same in every attempt.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

from flowfn._concurrency import background
from flowfn._engine.host import EventLoop
from flowfn._engine.journal import Entry
from flowfn._model import clock

# How many rounds of turns a scope gets to make the call whose record is next, before that record
# is passed over.
_ROUNDS_TO_CLAIM = 8


class Queued(Protocol):
    """A step, as the gate sees it."""

    seq: int
    place: int
    number: int
    entry: Entry | None
    timed_from: float

    @property
    def is_ready(self) -> bool: ...
    @property
    def is_under_way(self) -> bool: ...
    @property
    def awaits_cancel(self) -> bool: ...
    def on_set(self, callback: Callable[[], object]) -> None: ...


S = TypeVar("S", bound=Queued)


class Gate(Generic[S]):
    """Calls `settle` with each result in its turn, and `review` when it has none to give."""

    def __init__(
        self,
        loop: EventLoop,
        lock: AbstractContextManager[object],
        unclaimed: Mapping[bytes, Entry],
        *,
        settle: Callable[[S], None],
        review: Callable[[], None],
    ) -> None:
        self.loop, self._lock, self._unclaimed = loop, lock, unclaimed
        self._settle, self._review = settle, review
        self._results: list[tuple[int, int, S]] = []
        self._cancels: list[tuple[int, int, S]] = []
        self._reserved: list[tuple[int, int, S]] = []
        self._rounds = 0
        self.is_turning = False
        self.passed = 0
        ended = ((entry.last, key) for key, entry in unclaimed.items())
        self._expected = sorted(((last.seq, key) for last, key in ended if last), reverse=True)

    def add(self, step: S) -> None:
        """Queue a result, or a step whose cancellation the later results must wait for."""
        queue = self._results if step.is_ready else self._cancels
        heapq.heappush(queue, (step.seq, step.number, step))
        self.nudge()

    def reserve(self, step: S) -> None:
        """Have the results that come after a step's `place` wait for it."""
        heapq.heappush(self._reserved, (step.place, step.number, step))

    def nudge(self) -> None:
        """Give the scope's branches their turns, and then have the scope reviewed."""
        if not self.is_turning:
            self.is_turning = True
            self._rounds = 0
            self.loop.after_turns(self._end_round)

    def _end_round(self, is_quiet: bool) -> None:
        with self._lock:
            self._rounds += 1
            results = self._results
            while results and not results[0][2].is_ready:
                heapq.heappop(results)
            step = results[0][2] if results else None
            early = step is not None and self._expected and self._expects_before(step.seq)
            if is_quiet or not early or self._rounds >= _ROUNDS_TO_CLAIM:
                if step is None or ((self._reserved or self._cancels) and self._must_wait(step)):
                    self.is_turning = False
                    self._review()
                    return
                while early and self._expects_before(step.seq):
                    self._expected.pop()
                self._rounds = 0
                self.passed += 1
                self._settle(heapq.heappop(results)[2])
            self.loop.after_turns(self._end_round)

    def _must_wait(self, step: S) -> bool:
        reserved = self._reserved
        while reserved and not reserved[0][2].is_under_way:
            heapq.heappop(reserved)
        if reserved and reserved[0][0] < step.seq:
            return True
        return bool(self._cancels) and self._waits_for_cancel(step)

    def _waits_for_cancel(self, step: S) -> bool:
        """A recorded result comes after an earlier timeout again, unless that would take longer
        than the step took live: it may be under a timeout of its own.
        """
        cancels = self._cancels
        while cancels and not cancels[0][2].awaits_cancel:
            heapq.heappop(cancels)
        record = step.entry.end if step.entry else None
        if not cancels or record is None or cancels[0][2].seq > step.seq:
            return False
        left = step.timed_from + 0.95 * (record.took or 0) - clock.current.monotonic()
        if (left := clock.current.real_wait(max(left, 0))) > 0:
            step.on_set(background.after(left, self._nudge_later).cancel)
        return left > 0

    def _nudge_later(self) -> None:
        with self._lock:
            self.nudge()

    def _expects_before(self, seq: int) -> bool:
        expected = self._expected
        while expected and expected[-1][1] not in self._unclaimed:
            expected.pop()
        return bool(expected) and expected[-1][0] < seq
