"""Call one task for each of a series of items, a bounded number at a time."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import ExitStack, aclosing, nullcontext
from typing import Any

from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.lanes import THREADS
from flowfn._engine.maps import MapCall
from flowfn._engine.retrying import awaits_retry
from flowfn._engine.step import CANCELLED, SETTLED, Spec, Step
from flowfn._hosts.future import Future
from flowfn._hosts.loops import keep_pause_quiet
from flowfn._lowlevel.handles import RunningStep

_REPLAYS_PER_TURN = 256
_MOST_ASIDE = 1000

OnEnd = Callable[[int, BaseException | None, bool], bool]
"""Gets an item's index, its error and whether it was replayed. It returns True to start no more."""


class Window:
    """The items of one map that are in flight. Use it in a `with` block, and then call `finish`.

    Args:
        size: How many items run at once. With None, the spec's `width` says.
        is_serial: An item that pauses keeps an object which the next one needs.
    """

    def __init__(
        self, caller: RunningStep, spec: Spec, on_end: OnEnd, *, size: int | None, is_serial: bool
    ) -> None:
        self.results: list[Any] = []  # The value or the error of each item.
        self._scope, self._spec, self._on_end = caller._scope, spec, on_end
        self._batch = MapCall(self._scope, spec)
        self.count_recorded = self._batch.count_recorded
        self._size, self._is_serial = size or THREADS, is_serial
        self._width = None if size else spec.width
        self._most_aside = 0 if size or spec.width else _MOST_ASIDE  # Others may pass so many.
        self._room = ExitStack()
        self._is_stopped = False
        self._retrying = 0  # Parked items that keep their places, to spare a service in trouble.

    def __enter__(self) -> None:
        self._make_room()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._room.close()
        if error is not None:
            # If only the iterable failed, the items in flight are worth finishing.
            self._batch.give_up(cancel=not isinstance(error, Exception | Pause))
            if isinstance(error, Pause):
                keep_pause_quiet()

    async def feed(
        self, host: Host, items: Any, receiver: tuple[Any, ...], shared: dict[str, Any]
    ) -> None:
        """Start a step for each item, and wait until all have ended or paused."""
        source = nullcontext(items) if isinstance(items, AsyncIterable) else aclosing(_each(items))
        with self._batch.reading():
            async with source as each:
                await self._start_all(host, each, receiver, shared)
        self._batch.stop_holding()
        await self._wait(host, running=0)

    def finish(self, *, failed: bool) -> Future[None]:
        """The future of the whole map. It pauses the caller if an item has paused."""
        self._batch.finish(failed=failed)
        return Future(self._batch.stand_in)

    def _make_room(self) -> None:
        self._room.enter_context(self._scope.attempt.runner.room(self._size))

    async def _start_all(
        self, host: Host, items: Any, receiver: tuple[Any, ...], shared: dict[str, Any]
    ) -> None:
        batch = self._batch
        async for item in items:
            index = len(self.results)
            self.results.append(None)
            if step := batch.add(index, (*receiver, item), shared):
                self._collect(index, step)
                if host.loop is not None and not index % _REPLAYS_PER_TURN:
                    await host.wait(Signal(), 0)
            elif self._spec.inline:
                self._scope.attempt.runner.block(batch.in_flight[index])
            if batch.in_flight:
                if self._width is not None:  # Only now, so that a replay starts no executor.
                    self._size, self._width = await self._width(host), None
                    self._make_room()
                await self._wait(host, running=self._size - 1)
            if self._is_stopped:
                break

    async def _wait(self, host: Host, running: int) -> None:
        """Take what has ended, until no more than so many items run."""
        while True:
            found = self._batch.next_ended()
            if isinstance(found, tuple):
                self._collect(*found)
            elif self._batch.count_running() > self._most_running(running):
                await host.wait(found)
            else:
                return

    def _most_running(self, running: int) -> int:
        aside = min(len(self._batch.aside), self._most_aside) if running else 0
        return max(0, running + aside - self._retrying)

    def _collect(self, index: int, step: Step) -> None:
        if step.state is SETTLED:
            value, error = step.ending or Ending()
            self.results[index] = value if error is None else error
            was_replayed = step.entry is not None and step.entry.end is not None
            self._is_stopped |= self._on_end(index, error, was_replayed)
            return
        # It has paused. Other items may still go on, unless the whole attempt is stopping.
        self._is_stopped |= step.state is CANCELLED or self._scope.attempt.draining
        self._retrying += awaits_retry(step)
        self._is_stopped |= self._is_serial or self._retrying >= self._size


async def _each(items: Any) -> AsyncGenerator[Any, None]:
    for item in items:
        yield item
