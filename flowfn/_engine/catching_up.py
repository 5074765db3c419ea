"""Of the answers, messages and timers that came while a run was away, the first goes first.

Each step has the `moment` of the latest of these that it has had. The tasks that were waiting all
run at once, but end in the order of their moments, which decides any race between them.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from flowfn._concurrency import background
from flowfn._engine.mail import NEVER, head_start
from flowfn._engine.scope import CUT_SHORT, OPEN, Scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import HELD, RUNNING, Step

_REPLIES = {BUILT_IN + "interrupt", BUILT_IN + "receive"}
_WAITS = {*_REPLIES, BUILT_IN + "sleep"}
_FIRST_LOOK, _LAST_LOOK = 0.001, 0.05


def end_in_turn(step: Step, end: Callable[[], bool]) -> bool:
    """Take over the ending of a step, if another may have to go first. Call this under the lock."""
    if step.entry is None or step.moment > step.started or not step.gated:
        return False
    if step.spec.is_branch and step.place:  # It had its turn in an earlier attempt.
        return False
    return step.scope.local(_Line, step.scope).add(step, end)


def has_just_ended(step: Step) -> bool:
    """Whether its ending is in line, and it is not yet known if another must go first."""
    line = step.scope.local_if_made(_Line)
    return line is not None and step in line.unseen


class _Line:
    """The endings in a scope that wait for those of the tasks whose events came earlier."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._ended: dict[Step, Callable[[], bool]] = {}
        self.unseen: set[Step] = set()
        self._is_looking = False
        self._since = time.monotonic()
        journal, waits = scope.attempt.journal, scope.attempt.mail.waits
        self._waiters = {
            key
            for key, entry in scope.claims.recorded.items()
            if entry.last is None and entry.first.batch is None and entry.first.name not in _REPLIES
            for inner in (entry, *journal.under(key))
            if inner.first.name in _WAITS or inner.first.step in waits
        }

    def add(self, step: Step, end: Callable[[], bool]) -> bool:
        self._waiters.discard(step.key)
        if not (self._waiters or self._is_looking):
            return False
        self._ended[step] = end
        self.unseen.add(step)
        if not self._is_looking:
            self._is_looking = True
            background.submit(self._look)
        return True

    def _look(self) -> None:
        scope = self._scope
        with scope.attempt.lock:
            self.unseen.clear()
            waited = time.monotonic() - self._since
            first = self._first_to_come(waited)
            due = [
                step
                for step in sorted(self._ended, key=lambda step: (step.moment, step.number))
                if step.moment <= first or waited >= head_start(step.moment - first)
            ]
            ends = [(step, self._ended.pop(step)) for step in due]
            needs_flush = [end() for step, end in ends if step.state is RUNNING]
            self._is_looking = bool(self._ended)
            if self._is_looking:
                background.after(min(max(waited / 4, _FIRST_LOOK), _LAST_LOOK), self._look)
        if any(needs_flush):
            scope.attempt.writer.flush()

    def _first_to_come(self, waited: float) -> float:
        """The earliest moment at which a step that has not yet ended or paused still may end."""
        scope = self._scope
        is_over = scope.phase is not OPEN or scope.course is CUT_SHORT
        # The other branches of a scope that has paused still make their recorded calls.
        time_to_call = head_start(0) if scope.paused else scope.attempt.settings.quiet_seconds
        may_call = not is_over and waited < time_to_call
        if may_call and not self._waiters.isdisjoint(scope.claims.unclaimed):
            return 0
        going = (step for step in (*scope.active, *scope.held) if step.state in (HELD, RUNNING))
        return min((_moment(s) for s in going if s.key in self._waiters), default=NEVER)


def _moment(step: Step) -> float:
    """With that of a sleep which it is in."""
    active = step.inner.active if step.inner else ()
    inner = min((_moment(each) if each.spec.inline else 0 for each in active), default=0)
    return max(step.moment, inner)
