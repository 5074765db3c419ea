"""The items of one `map`. They are steps of the scope that calls it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._engine import calls
from flowfn._engine.host import Ending
from flowfn._engine.identity import identity_of
from flowfn._engine.scope import Scope, feeding
from flowfn._engine.step import HELD, PAUSED, RUNNING, Spec, Step
from flowfn._model import records

_PLAIN = (str, int, float, bytes)


class _Maps:
    """The maps that a scope has called."""

    def __init__(self) -> None:
        self.count = 0
        self.failed: set[int] = set()
        self.going: WeakValueDictionary[int, MapCall] = WeakValueDictionary()


def failed_maps(scope: Scope) -> set[int]:
    """The numbers of those that have raised, and so may have left items out."""
    return scope.local(_Maps).failed


def stepping_aside(step: Step) -> AbstractContextManager[None]:
    """Goes around a wait of a step. If that is a map's item, further items may start meanwhile."""
    batch = None if step.batch is None else step.scope.local(_Maps).going.get(step.batch)
    return nullcontext() if batch is None else batch.setting_aside(step)


class MapCall:
    """One call of `map`, and its items that are under way.

    Items do not pass the scope's gate. A stand-in for all of them does, in the last one's place.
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
        self._dropped: list[Step] = []
        self._last_item: Any = None
        self.in_flight: dict[int, Step] = {}
        self.aside: set[Step] = set()
        self._last_seq = 0
        self.stand_in = Step(scope, replace(spec, inline=False) if spec.inline else spec, (), {})
        with scope.attempt.lock:
            scope.admit(self.stand_in)
            self.stand_in.identify(b"", None)
            maps = scope.local(_Maps)
            self._number = maps.count = maps.count + 1
            maps.going[self._number] = self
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

    @contextmanager
    def setting_aside(self, step: Step) -> Iterator[None]:
        self.aside.add(step)
        self._news.set()
        try:
            yield
        finally:
            self.aside.discard(step)

    def _step_back_in(self) -> None:
        if self.stand_in not in self._scope.active:
            self._scope.readmit(self.stand_in)

    def add(
        self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Spec | None = None
    ) -> Step | None:
        """Start an item, of this task or another. It comes back at once if it was replayed."""
        scope, spec = self._scope, spec or self._spec
        self._step_back_in()
        if type(args[-1]) not in _PLAIN and scope.attempt.stores and not spec.binder.has_key:
            identity_of(scope).expect_item(args[-1], is_repeat=args[-1] is self._last_item)
            self._last_item = args[-1]
        step = calls.call(scope, spec, args, kwargs, self._number)
        if step.is_set:
            return self._note(step)
        self.in_flight[index] = step
        step.on_set(partial(self._tell, index, step))
        return None

    def _tell(self, index: int, step: Step) -> None:
        self._ended.append((index, step))
        self._news.set()

    def _note(self, step: Step) -> Step:
        self._last_seq = max(self._last_seq, step.seq)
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

    def drop_running(self) -> None:
        """Leave behind the items that still run. Any thread may call this."""
        with self._scope.attempt.lock:
            self._dropped += filter(_drop, list(self.in_flight.values()))

    def first_dropped(self) -> Step | None:
        with self._scope.attempt.lock:
            return next(iter(self._dropped), None)

    def stop_when_safe(self) -> None:
        """Stop the async items. The others cannot be stopped, and are seen through."""
        for step in list(self.in_flight.values()):
            if step.spec.is_async:
                _stop_when_safe(step)

    def finish(self, *, failed: bool) -> None:
        """Let the stand-in through: as paused if an item is, unless the map fails anyway."""
        scope, stand_in = self._scope, self.stand_in
        with scope.attempt.lock:
            if stand_in.state is not RUNNING:
                return
            if failed:
                failed_maps(scope).add(self._number)
            # Only now: a step that is called while the map goes on is no reaction to a failure.
            for step in self._failed:
                step.take()
            if self._has_paused and not failed:
                scope.move(stand_in, PAUSED)
                scope.nudge()
            else:
                stand_in.end(Ending(), self._last_seq)
                scope.release(stand_in)

    def give_up(self, *, cancel: bool) -> None:
        scope = self._scope
        with scope.attempt.lock:
            for step in list(self.in_flight.values()) if cancel else ():
                scope.cancel(step)
            if not self.stand_in.is_set:
                scope.drop(self.stand_in)
                scope.nudge()


def _drop(step: Step) -> bool:
    """Cancel a step that still runs. Nothing is recorded, so the next attempt runs it again."""
    if step.state is not RUNNING:
        return False
    step.emit("cancelled")
    step.scope.drop(step)
    step.scope.nudge()
    return True


def _stop_when_safe(step: Step) -> None:
    """Drop a step, once nothing runs in it that would go on unrecorded or be in doubt."""
    with step.scope.attempt.lock:
        for inner in step.with_inner_steps():
            if not inner.is_set and (inner.spec.at_most_once or not inner.spec.is_async):
                inner.on_set(partial(background.submit, partial(_stop_when_safe, step)))
                return
        _drop(step)
