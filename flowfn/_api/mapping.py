"""`task.map`: one step for each item, a bounded number at a time."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypedDict, cast

from flowfn._api.progress import Progress
from flowfn._codec.preview import preview_error
from flowfn._concurrency import locks
from flowfn._concurrency.signal import Signal, run_now
from flowfn._engine.batch import Batch
from flowfn._engine.retrying import awaits_retry
from flowfn._engine.scope import Scope
from flowfn._engine.step import CANCELLED, SETTLED, Step
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.future import Future
from flowfn._hosts.loops import is_on_loop_of, keep_pause_quiet, running_host
from flowfn._hosts.runner import THREADS
from flowfn._lowlevel import Ending, Host, Pause, Spec, built_in, steps
from flowfn._model import clock
from flowfn._model.errors import TooManyFailures, UsageError

_REPLAYS_PER_TURN = 256


class MapOptions(TypedDict, total=False):
    shared: Mapping[str, Any] | None
    concurrency: int | None
    rate: float | None
    max_failures: int | None
    progress: bool | str


class _Pace:
    """Spaces the starts of tries evenly."""

    def __init__(self, rate: float) -> None:
        self._gap = 1 / rate
        self._next = 0.0
        self._lock = locks.Lock()

    def __call__(self) -> float:
        with self._lock:
            now = clock.current.monotonic()
            start = max(now, self._next)
            self._next = start + self._gap
            return clock.current.real_wait(start - now)


def _check(items: object, options: MapOptions) -> None:
    if not isinstance(items, Iterable | AsyncIterable) and not hasattr(items, "__getitem__"):
        raise UsageError(f"map() takes an iterable of items, not {items!r}.")
    for name, least in (("concurrency", 1), ("max_failures", 0)):
        number = options.get(name)
        if number is not None and (type(number) is not int or number < least):
            raise UsageError(f"{name}= takes a whole number from {least} up, not {number!r}.")
    rate = options.get("rate")
    if rate is not None and (rate is True or not (isinstance(rate, int | float) and rate > 0)):
        raise UsageError(f"rate= takes a number of starts per second above zero, not {rate!r}.")
    if not isinstance(shared := options.get("shared"), Mapping | None):
        raise UsageError(f"shared= takes a dict of keyword arguments, not {shared!r}.")


def _must_take_turns(spec: Spec, receiver: tuple[Any, ...], options: MapOptions) -> bool:
    from flowfn._lowlevel.changes import shares_changed

    name = shares_changed(spec, receiver, dict(options.get("shared") or {}))
    if name is not None and (options.get("concurrency") or 1) > 1:
        raise UsageError(
            f"Each item of {spec.label}.map() changes `{name}`, so they cannot run at once. Drop "
            "concurrency=, or have the task return values that the caller collects."
        )
    return name is not None


async def _each(items: Any) -> AsyncGenerator[Any, None]:
    for item in items:
        yield item


class Map:
    def __init__(
        self,
        spec: Spec,
        receiver: tuple[Any, ...],
        items: Iterable[Any] | AsyncIterable[Any],
        return_exceptions: bool,
        options: MapOptions,
    ) -> None:
        _check(items, options)
        concurrency, rate = options.get("concurrency"), options.get("rate")
        self._is_serial = bool(spec.changes) and _must_take_turns(spec, receiver, options)
        if self._is_serial:
            concurrency = 1
        self._width = None if concurrency else spec.width
        # An inline task may need its caller's thread, so it leaves that only if it is told to.
        inline = spec.inline and not spec.is_async and concurrency in (None, 1) and not self._width
        self._spec = replace(spec, inline=inline, pace=_Pace(rate) if rate else None)
        self._concurrency = concurrency or THREADS
        self._room = ExitStack()
        self._receiver = receiver
        self._items = items
        self._options = options
        self._returns_exceptions = return_exceptions
        self._max_failures = options.get("max_failures")
        self._results: list[Any] = []
        self._failures: dict[int, BaseException] = {}
        self._is_stopped = False
        self._retrying = 0  # Parked items that keep their places, to spare a service in trouble.

    def blocking(self) -> list[Any]:
        scope = steps.open_scope()
        if scope is None:
            return cast("list[Any]", steps.call(_ALONE, (self,), {}))
        if isinstance(self._items, AsyncIterable) or is_on_loop_of(scope):
            label = self._spec.label
            raise UsageError(f"{label}.map() cannot wait here. Write `await {label}.amap(...)`.")
        run_now(self._run(scope, BLOCKING)).result()
        return self._outcome()

    async def awaiting(self) -> list[Any]:
        scope = steps.open_scope()
        if scope is None:
            return cast("list[Any]", await steps.call(_ALONE_ASYNC, (self,), {}))
        await (await self._run(scope, running_host()))
        return self._outcome()

    def _outcome(self) -> list[Any]:
        if (error := self._error()) is not None:
            raise error
        return self._results

    async def _run(self, scope: Scope, host: Host) -> Future[None]:
        """See the items through. The future pauses the scope if one of them has paused."""
        batch = Batch(scope, self._spec)
        progress = Progress(self._options.get("progress"), self._spec.label, self._items)
        try:
            with progress.shown(batch.count_recorded), self._room:
                self._room.enter_context(scope.attempt.runner.room(self._concurrency))
                await self._feed(scope, host, batch, progress)
        except BaseException as error:
            # If only the iterable failed, the items in flight are worth finishing.
            batch.give_up(cancel=not isinstance(error, Exception | Pause))
            if isinstance(error, Pause):
                keep_pause_quiet()
            raise
        batch.finish(failed=self._error() is not None)
        return Future(batch.stand_in)

    async def _feed(self, scope: Scope, host: Host, batch: Batch, progress: Progress) -> None:
        with batch.reading():
            await self._start_items(scope, host, batch, progress)
        batch.stop_holding()
        await self._wait(host, batch, progress, 0)

    async def _start_items(
        self, scope: Scope, host: Host, batch: Batch, progress: Progress
    ) -> None:
        shared = dict(self._options.get("shared") or {})
        is_async = isinstance(self._items, AsyncIterable)
        items: Any = self._items if is_async else _each(self._items)
        try:
            async for item in items:
                index = len(self._results)
                self._results.append(None)
                if step := batch.add(index, (*self._receiver, item), shared):
                    self._collect(index, step, progress)
                    if host.loop is not None and not index % _REPLAYS_PER_TURN:
                        await host.wait(Signal(), 0)
                elif self._spec.inline:
                    scope.attempt.runner.block(batch.in_flight[index])
                if batch.in_flight:
                    if self._width is not None:  # Only now, so that a replay starts no executor.
                        self._concurrency, self._width = await self._width(host), None
                        self._room.enter_context(scope.attempt.runner.room(self._concurrency))
                    await self._wait(host, batch, progress, self._concurrency - 1)
                if self._is_stopped:
                    break
        finally:
            if not is_async:
                await items.aclose()

    async def _wait(self, host: Host, batch: Batch, progress: Progress, running: int) -> None:
        """Take what has ended, until no more than so many items run."""
        while True:
            found = batch.next_ended()
            if isinstance(found, tuple):
                self._collect(*found, progress)
            elif batch.count_running() > max(0, running - self._retrying):
                await host.wait(found)
            else:
                return

    def _collect(self, index: int, step: Step, progress: Progress) -> None:
        if step.state is not SETTLED:
            # It has paused. Other items may still go on, unless the whole attempt is stopping.
            self._is_stopped |= step.state is CANCELLED or step.scope.attempt.draining
            self._is_stopped |= self._is_serial  # It keeps the object that the next one needs.
            self._retrying += awaits_retry(step)
            self._is_stopped |= self._retrying >= self._concurrency
            return
        value, error = step.ending or Ending()
        self._results[index] = value if error is None else error
        progress.advance(replayed=step.entry is not None and step.entry.end is not None)
        if error is not None:
            self._failures[index] = error
            progress.count_failure()
            limit = self._max_failures
            self._is_stopped |= (
                not self._returns_exceptions if limit is None else len(self._failures) > limit
            )

    def _error(self) -> BaseException | None:
        """Failures go by the items' order, which is the same in every attempt."""
        if not self._failures:
            return None
        failures = [self._failures[index] for index in sorted(self._failures)]
        limit = self._max_failures
        if limit is not None and len(failures) > limit:
            # The first may be one bad item. The one over the limit more likely shows an outage.
            error = TooManyFailures(
                f"{self._spec.label}.map() stopped, as more than max_failures={limit} items "
                f"failed. The one too many raised {preview_error(failures[limit])}. What has "
                "finished is kept: run it again to retry the failed items and go on."
            )
            error.__cause__ = failures[limit]
            return error
        return None if self._returns_exceptions else failures[0]


# Outside any flow, the items still need a scope to be steps of.
_ALONE = built_in("map", Map.blocking)
_ALONE_ASYNC = built_in("map", Map.awaiting, is_async=True)
