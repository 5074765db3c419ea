"""Under an event loop, results reach a scope one at a time and in the journal's order.

The same holds live and in replay, so `wait(FIRST_COMPLETED)` and branches that share a list do the
same in every attempt.
"""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

from flowfn._concurrency import crew
from flowfn._engine.host import Loop
from flowfn._engine.step import AWAITING_CANCEL, READY, State, Step
from flowfn._model import clock

if TYPE_CHECKING:
    from flowfn._engine.scope import Scope

# How many rounds of turns a scope gets to make the call whose record is next, before that record
# is passed over.
_ROUNDS_TO_CLAIM = 8


class Gate:
    def __init__(self, scope: Scope, loop: Loop) -> None:
        self._scope = scope
        self.loop = loop
        self._results: list[tuple[int, int, Step]] = []
        self._cancels: list[tuple[int, int, Step]] = []
        self._rounds = 0
        self.is_turning = False
        self.passed = 0
        ended = ((entry.last, key) for key, entry in scope.claims.unclaimed.items())
        self._expected = sorted(((last.seq, key) for last, key in ended if last), reverse=True)

    def add(self, step: Step) -> None:
        """Queue a result, or a step whose cancellation the later results must wait for."""
        queue = self._results if step.state is READY else self._cancels
        heapq.heappush(queue, (step.seq, step.number, step))
        self.nudge()

    def nudge(self) -> None:
        """Give the scope's branches their turns, and then have the scope reviewed."""
        if not self.is_turning:
            self.is_turning = True
            self._rounds = 0
            self.loop.after_turns(self._end_round)

    def _end_round(self, is_quiet: bool) -> None:
        scope = self._scope
        with scope.attempt.lock:
            self._rounds += 1
            step = _first(self._results, READY)
            early = step is not None and self._expects_before(step.seq)
            if is_quiet or not early or self._rounds >= _ROUNDS_TO_CLAIM:
                if step is None or (self._cancels and self._waits_for_cancel(step)):
                    self.is_turning = False
                    scope.review()
                    return
                while early and self._expects_before(step.seq):
                    self._expected.pop()
                self._rounds = 0
                self.passed += 1
                scope.settle(step)
            self.loop.after_turns(self._end_round)

    def _waits_for_cancel(self, step: Step) -> bool:
        """A recorded result comes after an earlier timeout again, unless that would take longer
        than the step took live: it may be under a timeout of its own.
        """
        earlier = _first(self._cancels, AWAITING_CANCEL)
        record = step.entry.end if step.entry else None
        if earlier is None or record is None or earlier.seq > step.seq:
            return False
        left = step.timed_from + 0.95 * (record.took or 0) - clock.current.monotonic()
        if (left := clock.current.real_wait(max(left, 0))) > 0:
            step.on_set(crew.after(left, self._nudge_later).cancel)
        return left > 0

    def _nudge_later(self) -> None:
        with self._scope.attempt.lock:
            self.nudge()

    def _expects_before(self, seq: int) -> bool:
        expected = self._expected
        while expected and expected[-1][1] not in self._scope.claims.unclaimed:
            expected.pop()
        return bool(expected) and expected[-1][0] < seq


def _first(queue: list[tuple[int, int, Step]], state: State) -> Step | None:
    while queue and queue[0][2].state is not state:
        heapq.heappop(queue)
    return queue[0][2] if queue else None
