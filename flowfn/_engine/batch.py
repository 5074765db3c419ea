"""The items of one `map`. They are steps of the scope that calls it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Pause
from flowfn._engine.scope import Scope, feeding
from flowfn._engine.spec import Spec
from flowfn._engine.step import HELD, PAUSED, RUNNING, Step
from flowfn._model import records

_PLAIN = (str, int, float, bytes)


class Batch:
    """Items do not pass the scope's gate. A stand-in for all of them does, in the last one's place.

    Until then the stand-in also keeps the scope from being unwound between two items. It steps
    aside while the iterable waits for a step of its own, which may pause.
    """

    def __init__(self, scope: Scope, spec: Spec) -> None:
        self._scope = scope
        self._spec = spec
        self._ended: deque[tuple[int, Step]] = deque()
        self._news = Signal()
        self._has_paused = False
        self._failed: list[Step] = []
        self._last_item: Any = None
        self.in_flight: dict[int, Step] = {}
        self.stand_in = Step(scope, spec, (), {})
        self.stand_in.gated = True
        with scope.attempt.lock:
            scope.admit(self.stand_in)
            self._number = scope.memo[Batch] = scope.memo.get(Batch, 0) + 1
            scope.move(self.stand_in, RUNNING)

    def count_recorded(self) -> int:
        with self._scope.attempt.lock:
            return sum(
                entry.first.batch == self._number and entry.end.kind == records.DONE
                for entry in self._scope.claims.unclaimed.values()
                if entry.end is not None
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Goes around the reading of the iterable."""
        outer = feeding.get()
        feeding.set(self.stand_in)
        try:
            yield
        finally:
            feeding.set(outer)
        self._step_back_in()

    def _step_back_in(self) -> None:
        scope = self._scope
        if self.stand_in not in scope.active:
            with scope.attempt.lock:
                if scope.abandoned or self.stand_in.state is not RUNNING:
                    raise Pause
                scope.move(self.stand_in, RUNNING)

    def add(
        self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Spec | None = None
    ) -> Step | None:
        """Start an item, of this task or another. It comes back at once if it was replayed."""
        scope, spec = self._scope, spec or self._spec
        self._step_back_in()
        if type(args[-1]) not in _PLAIN and scope.attempt.stores and not spec.binder.has_key:
            scope.identity.expect_item(args[-1], is_repeat=args[-1] is self._last_item)
            self._last_item = args[-1]
        step = scope.call(spec, args, kwargs, self._number)
        if step.is_set:
            return self._note(step)
        self.in_flight[index] = step
        step.on_set(partial(self._tell, index, step))
        return None

    def _tell(self, index: int, step: Step) -> None:
        self._ended.append((index, step))
        self._news.set()

    def _note(self, step: Step) -> Step:
        self.stand_in.seq = max(self.stand_in.seq, step.seq)
        if step.state is PAUSED:
            self._has_paused = True
        elif step.ending is not None and step.ending.error is not None:
            self._failed.append(step)
        return step

    def count_running(self) -> int:
        """A held item takes no room, as it waits for later ones to claim their records."""
        return len(self.in_flight) - len(self._scope.held)

    def next_ended(self) -> tuple[int, Step] | Signal:
        """An item that has ended or paused, or else a signal for when one has."""
        self._news = news = Signal()
        if not self._ended:
            return news
        index, step = self._ended.popleft()
        del self.in_flight[index]
        return index, self._note(step)

    def stop_holding(self) -> None:
        with self._scope.attempt.lock:
            for step in [step for step in self.in_flight.values() if step.state is HELD]:
                self._scope.give_up_holding(step)

    def finish(self, *, failed: bool) -> None:
        """Let the stand-in through: as paused if an item is, unless the map fails anyway."""
        scope, stand_in = self._scope, self.stand_in
        with scope.attempt.lock:
            if stand_in.state is not RUNNING:
                return
            # Only now: a step that is called while the map goes on is no reaction to a failure.
            for step in self._failed:
                step.take()
            if self._has_paused and not failed:
                scope.move(stand_in, PAUSED)
                scope.nudge()
            else:
                stand_in.ending = Ending()
                scope.release(stand_in)

    def give_up(self, *, cancel: bool) -> None:
        scope = self._scope
        with scope.attempt.lock:
            for step in list(self.in_flight.values()) if cancel else ():
                scope.cancel(step)
            if not self.stand_in.is_set:
                scope.drop(self.stand_in)
                scope.nudge()
