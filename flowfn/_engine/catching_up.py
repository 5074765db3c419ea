"""Of the answers, messages and timers that came while a run was away, the first goes first.

Each step has the `moment` of the latest of these that it has had. The tasks that were waiting all
run at once, but end in the order of their moments, which decides any race between them.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from flowfn._concurrency import crew
from flowfn._engine.host import Host
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import HELD, RUNNING, Step
from flowfn._model import records

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt
    from flowfn._engine.scope import Scope

_REPLIES = {BUILT_IN + "interrupt", BUILT_IN + "receive"}
_WAITS = {*_REPLIES, BUILT_IN + "sleep"}
_FIRST_LOOK, _LAST_LOOK = 0.001, 0.05
_TIME_TO_BEGIN = 0.03  # A step that has not begun would seem to have nothing to do.
_NEVER = float("inf")


def _head_start(seconds: float) -> float:
    """How long what came first may take to act. There is a limit, as it may need what came next."""
    return min(max(seconds, 1), 60)


class Backlog:
    """What follows a later event waits for the first, which may have it cancelled."""

    def __init__(self, attempt: Attempt) -> None:
        self._since = time.monotonic()
        self.first_timer = self.first = _NEVER
        mail = attempt.mail
        if not any(wait.state == "expired" for wait in mail.waits.values()):
            return
        unfinished: set[bytes] = set()
        for entry in attempt.journal.under(records.ROOT):
            key, scope = entry.first.step, entry.first.scope
            if scope != records.ROOT and scope not in unfinished:
                continue
            if entry.last is None:
                unfinished.add(key)
            wait = mail.waits.get(key)
            if wait is None or entry.cancel or (entry.end and scope == records.ROOT):
                continue
            queue = mail.messages[wait.key] if wait.kind == "receive" else None
            reply = queue[0].at if queue else wait.answered_at or _NEVER
            timer = (wait.state == "expired" and wait.deadline) or _NEVER
            self.first = min(self.first, reply, timer)
            if timer < reply:
                self.first_timer = min(self.first_timer, timer)

    async def give_way(self, step: Step, host: Host, lateness: float) -> None:
        """Wait until the step is cancelled, or the others have nothing more to do."""
        left = self._since + _head_start(lateness) - time.monotonic()
        blocks_loop = host.loop is None and step.place is not None
        if lateness <= 0 or left <= 0 or blocks_loop or _is_timed(step):
            return
        naps = step.scope.attempt.naps
        await naps.take(host, step, _TIME_TO_BEGIN)
        await naps.take(host, step, left, is_long=True)
        if step.state is RUNNING:
            self.first_timer = self.first = _NEVER


def _is_timed(step: Step) -> bool:
    """Whether a wait of this step would count against the `timeout` of one around it."""
    outer = None if step.is_root else step.scope.step
    return outer is not None and (outer.spec.timeout is not None or _is_timed(outer))


def end_in_turn(step: Step, end: Callable[[], bool]) -> bool:
    """Take over the ending of a step, if another may have to go first. Call this under the lock."""
    scope = step.scope
    if step.entry is None or step.moment > step.started or not step.gated:
        return False
    line: _Line = scope.memo.get(_Line) or scope.memo.setdefault(_Line, _Line(scope))
    return line.add(step, end)


class _Line:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._ended: dict[Step, Callable[[], bool]] = {}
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
        if not self._is_looking:
            self._is_looking = True
            crew.submit(self._look)
        return True

    def _look(self) -> None:
        scope = self._scope
        with scope.attempt.lock:
            waited = time.monotonic() - self._since
            first = self._first_to_come(waited)
            due = [
                step
                for step in sorted(self._ended, key=lambda step: (step.moment, step.number))
                if step.moment <= first or waited >= _head_start(step.moment - first)
            ]
            ends = [(step, self._ended.pop(step)) for step in due]
            needs_flush = [end() for step, end in ends if step.state is RUNNING]
            self._is_looking = bool(self._ended)
            if self._is_looking:
                crew.after(min(max(waited / 4, _FIRST_LOOK), _LAST_LOOK), self._look)
        if any(needs_flush):
            scope.attempt.writer.flush()

    def _first_to_come(self, waited: float) -> float:
        """The earliest moment at which a step that has not yet ended or paused still may end."""
        scope = self._scope
        is_over = scope.returned or scope.closed or scope.cut_short
        # The other branches of a scope that has paused still make their recorded calls.
        time_to_call = _head_start(0) if scope.paused else scope.attempt.settings.quiet_seconds
        may_call = not is_over and waited < time_to_call
        if may_call and not self._waiters.isdisjoint(scope.claims.unclaimed):
            return 0
        going = (step for step in (*scope.active, *scope.held) if step.state in (HELD, RUNNING))
        return min((_moment(s) for s in going if s.key in self._waiters), default=_NEVER)


def _moment(step: Step) -> float:
    """With that of a sleep which it is in."""
    active = step.inner.active if step.inner else ()
    inner = min((_moment(each) if each.spec.inline else 0 for each in active), default=0)
    return max(step.moment, inner)
