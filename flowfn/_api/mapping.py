"""`task.map`: one step for each item, a bounded number at a time."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from flowfn._api.progress import Progress
from flowfn._codec.preview import preview_error
from flowfn._concurrency import locks
from flowfn._concurrency.signal import run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.future import Future
from flowfn._hosts.loops import running_host
from flowfn._lowlevel import Host, RunningStep, Spec, built_in, steps
from flowfn._lowlevel.window import Window
from flowfn._model import clock
from flowfn._model.errors import TooManyFailures, UsageError
from flowfn._model.options import check_at_least
from flowfn._model.policies import MapOptions


class _RateLimiter:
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
        if (number := options.get(name)) is not None:
            check_at_least(name, number, least)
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


class Map:
    """One call of `map`: its options, and what its failures come to."""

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
        self._concurrency = size = 1 if self._is_serial else concurrency
        # An inline task may need its caller's thread, so it leaves that only if it is told to.
        inline = spec.inline and not spec.is_async and (size == 1 or not (size or spec.width))
        self._spec = replace(spec, inline=inline, pace=_RateLimiter(rate) if rate else None)
        self._progress = Progress(options.get("progress"), spec.label, items)
        self._receiver = receiver
        self._items = items
        self._shared = options.get("shared") or {}
        self._returns_exceptions = return_exceptions
        self._max_failures = options.get("max_failures")
        self._results: list[Any] = []
        self._failures: dict[int, BaseException] = {}

    def blocking(self) -> list[Any]:
        caller = steps.open_step()
        if caller is None:
            return cast("list[Any]", steps.call(_ALONE, (self,), {}))
        if isinstance(self._items, AsyncIterable) or caller.is_on_own_loop:
            label = self._spec.label
            raise UsageError(f"{label}.map() cannot wait here. Write `await {label}.amap(...)`.")
        run_now(self._run(caller, BLOCKING)).result()
        return self._outcome()

    async def awaiting(self) -> list[Any]:
        caller = steps.open_step()
        if caller is None:
            return cast("list[Any]", await steps.call(_ALONE_ASYNC, (self,), {}))
        await (await self._run(caller, running_host()))
        return self._outcome()

    def _outcome(self) -> list[Any]:
        if (error := self._error()) is not None:
            raise error
        return self._results

    async def _run(self, caller: RunningStep, host: Host) -> Future[None]:
        window = Window(
            caller, self._spec, self._note_end, size=self._concurrency, is_serial=self._is_serial
        )
        with window, self._progress.shown(window.count_recorded):
            await window.feed(host, self._items, self._receiver, dict(self._shared))
        self._results = window.results
        return window.finish(failed=self._error() is not None)

    def _note_end(self, index: int, error: BaseException | None, was_replayed: bool) -> bool:
        """True if this item is one failure too many."""
        self._progress.advance(replayed=was_replayed, failed=error is not None)
        if error is None:
            return False
        self._failures[index] = error
        limit = self._max_failures
        return not self._returns_exceptions if limit is None else len(self._failures) > limit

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


# Outside any flow, the items still need a step to be called in.
_ALONE = built_in("map", Map.blocking)
_ALONE_ASYNC = built_in("map", Map.awaiting, is_async=True)
