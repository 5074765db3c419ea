"""Wait for whichever task ends first, in an order that every attempt repeats."""

from __future__ import annotations

import heapq
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, Generic

from flowfn._concurrency import locks
from flowfn._concurrency.signal import Signal
from flowfn._engine.step import HELD, PAUSED, SETTLED
from flowfn._hosts.future import Future
from flowfn._hosts.loops import is_on_loop_of, running_host
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T


class Completed(Generic[T]):
    """Futures in the order in which their tasks ended. Use `for` or `async for`."""

    def __init__(self, futures: Iterable[Future[T]] = ()) -> None:
        self._lock = locks.Lock()
        self._left: dict[Future[T], None] = {}
        self._ended: list[tuple[float, int, Future[T]]] = []
        self._reserved: list[tuple[int, int]] = []  # Of the steps that must end in their old turn.
        self._noted: set[int] = set()
        self._news = Signal()
        self._added = 0
        for future in futures:
            self._add(future)

    def _add(self, future: Future[T]) -> None:
        if not isinstance(future, Future):
            raise UsageError(
                f"as_completed() and race() take the futures that tasks return, not {future!r}. "
                "An inline task returns none."
            )
        if future not in self._left:
            self._left[future] = None
            self._added += 1
            if future._step.place:
                heapq.heappush(self._reserved, (future._step.place, self._added))
            future._step.note_awaited()
            future._step.on_set(partial(self._note, future, self._added))

    def _note(self, future: Future[T], place: int) -> None:
        step = future._step
        # One that is paused or cancelled has no place in the journal's order, and comes last.
        order = step.seq if step.state is SETTLED else float("inf")
        with self._lock:
            heapq.heappush(self._ended, (order, place, future))
            if step.place:
                self._noted.add(place)
            news = self._news
        news.set()

    def _next_or_signal(self) -> Future[T] | Signal:
        with self._lock:
            reserved = self._reserved
            while reserved and reserved[0][1] in self._noted:
                self._noted.remove(heapq.heappop(reserved)[1])
            if self._ended and not (reserved and reserved[0][0] < self._ended[0][0]):
                future = self._ended[0][2]
                is_placed = future._step.state is SETTLED
                if is_placed or len(self._ended) == len(self._left):
                    heapq.heappop(self._ended)
                    del self._left[future]
                    return future
            self._news = Signal()
            return self._news

    def __iter__(self) -> Completed[T]:
        return self

    def __next__(self) -> Future[T]:
        if not self._left:
            raise StopIteration
        while isinstance(found := self._next_or_signal(), Signal):
            self._prepare_to_block()
            found.block()
        if found._step.state is PAUSED:
            found.result()
        return found

    def __aiter__(self) -> Completed[T]:
        return self

    async def __anext__(self) -> Future[T]:
        if not self._left:
            raise StopAsyncIteration
        while isinstance(found := self._next_or_signal(), Signal):
            await running_host().wait(found)
        if found._step.state is PAUSED:
            await found
        return found

    def _prepare_to_block(self) -> None:
        scope = next(iter(self._left))._step.scope
        if is_on_loop_of(scope):
            raise UsageError(
                "This would block the event loop for good. In async code, write "
                "`async for future in as_completed(...)` or `await race(...)`."
            )
        if scope.held:
            for step in [future._step for future in self._left if future._step.state is HELD]:
                scope.block_on(step, blocks_loop=False)


class Race(Generic[T]):
    """The first of several tasks to end. Like a future, it is awaited or asked for `result()`."""

    def __init__(self, futures: tuple[Future[T], ...]) -> None:
        if not futures:
            raise UsageError("race() needs at least one future.")
        self._futures = futures
        self._completed = Completed(futures)
        self._winner: Future[T] | None = None

    def result(self) -> T:
        """What the first task to end returned or raised."""
        return self._declare(self._winner or next(self._completed))

    def __await__(self) -> Generator[Any, None, T]:
        try:
            winner = self._winner or (yield from anext(self._completed).__await__())
        except BaseException:
            for future in self._futures:
                future.cancel()
            raise
        return self._declare(winner)

    def _declare(self, winner: Future[T]) -> T:
        self._winner = winner
        for future in self._futures:
            # One that the body has waited for in another way must end in replay too.
            if future is not winner and future._signal is None:
                future._step.scope.cancel(future._step, has_lost=True)
            elif future is not winner:
                future._step.scope.note_loser(future._step)
            future.cancel()
        scope = winner._step.scope
        # A branch that has outlived its scope unwinds as it does at any other future.
        if winner.cancelled() and not (scope.paused or scope.closed):
            raise CancelledError("Every task in the race was cancelled.")
        return winner.result()
