"""The future of a task: one class for `concurrent.futures`, asyncio and trio."""

from __future__ import annotations

import concurrent.futures
import contextvars
from collections.abc import Callable, Generator
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._concurrency import background, locks
from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Pause
from flowfn._engine.step import CANCELLED, PAUSED, RUNNING, SETTLED, Step
from flowfn._hosts.asyncio_internals import FutureProtocol, running_asyncio
from flowfn._hosts.loops import is_on_loop_of, keep_pause_quiet, running_host
from flowfn._model.errors import UsageError
from flowfn._model.log import log
from flowfn._model.typevars import T

if TYPE_CHECKING:
    import asyncio

    # asyncio accepts any object that has its protocol, but its annotations do not say so.
    class _Base(concurrent.futures.Future[T], asyncio.Future[T]): ...  # type: ignore[misc]

else:
    _Base = concurrent.futures.Future


class Future(FutureProtocol, _Base[T]):
    """What a task's call returns. Await it, or call `result()`.

    It works in `concurrent.futures.wait` and `as_completed`, and in asyncio's `gather`, `wait`,
    `wait_for` and `as_completed`. Unlike a plain future, it can be cancelled while it runs.
    """

    # It is a view of a step. What the two libraries need besides is made only if they ask.
    _condition: Any = locks.RLock()
    _signal: Signal | None = None
    _published = PENDING

    def __init__(self, step: Step) -> None:
        self._step = step
        self._gave_up = False

    def result(self, timeout: float | None = None) -> T:
        ending = self._wait(timeout) or self._take()
        if ending.error is not None:
            raise ending.error
        value: T = ending.value
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        timed_out = self._wait(timeout)
        error = (timed_out or self._take()).error
        if isinstance(error, Pause) and self._signal is not None and running_asyncio() is not None:
            return error  # `gather` asks in a callback, and would never end if that raised.
        if error is not None and (timed_out or self._step.state is not SETTLED or self._gave_up):
            raise error
        return error

    def _wait(self, timeout: float | None) -> Ending | None:
        step = self._step
        if self._gave_up:
            return None
        if timeout is not None:
            from flowfn._engine.result_timeout import wait_at_most

            return wait_at_most(step, timeout)
        if not step.is_set:
            step.scope.attempt.runner.block(step)
        return None

    def _take(self) -> Ending:
        step = self._step
        if step.state is SETTLED and not self._gave_up:
            return step.take() or Ending()
        in_sync_pause = step.scope.paused and step.scope.gate is None
        if self.cancelled() and not in_sync_pause and running_asyncio() is not None:
            return Ending(error=self._as_cancelled())
        ending = Ending(error=Pause()) if step.scope.paused and self._gave_up else step.take()
        keep_pause_quiet()
        return ending or Ending(error=concurrent.futures.CancelledError())

    def done(self) -> bool:
        self._step.note_awaited()  # The caller may be polling.
        return self._step.is_set or self._gave_up

    def running(self) -> bool:
        self._step.note_awaited()
        return self._step.state is RUNNING and not self._gave_up

    def cancelled(self) -> bool:
        step = self._step
        if step.state is PAUSED and step.is_set and step.gated and step.scope.gate is not None:
            return True  # Under a loop, branches never see a pause: they are just unwound.
        return self._gave_up or step.state is CANCELLED

    def cancel(self, msg: Any = None) -> bool:
        """Cancel the task, unless it has ended. A sync body that has begun runs on, unrecorded."""
        if self._gave_up or not self._step.scope.cancel(self._step):
            return self._gave_up
        self._message, self._gave_up = msg, True
        if self._signal is not None:
            self._signal.set()
        return True

    def add_done_callback(
        self, fn: Callable[[Future[T]], object], *, context: contextvars.Context | None = None
    ) -> None:
        """Call `fn` when it is done: on the loop, if one runs here, or else on any thread."""
        context = contextvars.copy_context() if context is None else context
        loop = running_asyncio()
        if loop is None and self.done():
            _call_back(fn, self)
        else:
            self._when_done().on_set(partial(self._schedule, fn, context, loop))

    def remove_done_callback(self, fn: Callable[[Future[T]], object]) -> int:
        signal = self._when_done()
        found = [each for each in signal._callbacks if type(each) is partial and each.args[0] == fn]
        return sum(map(signal.forget, found))

    def _schedule(self, fn: Callable[..., object], context: contextvars.Context, loop: Any) -> None:
        """Users' callbacks must not run under the engine's lock."""
        if loop is None:
            self._step.scope.count_cleanups(1)
            background.submit(partial(self._call_back_on_thread, fn, context))
        elif loop is running_asyncio():
            loop.call_soon(fn, self, context=context)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(fn, self, context=context)

    def _call_back_on_thread(self, fn: Callable[..., object], context: contextvars.Context) -> None:
        try:
            context.copy().run(_call_back, fn, self)
        finally:
            self._step.scope.count_cleanups(-1)

    def set_result(self, result: T) -> None:
        raise UsageError("A task's future gets its result from the task.")

    def set_exception(self, exception: object) -> None:
        raise UsageError("A task's future gets its exception from the task.")

    def _when_done(self) -> Signal:
        with self._condition:
            if self._signal is None:
                self._signal = Signal()
                self._step.note_awaited()
                self._step.on_set(self._signal.set)
                if self._gave_up:
                    self._signal.set()
            return self._signal

    # What `concurrent.futures.wait` and `as_completed` use, under `_condition`

    def _published_state(self) -> str:
        if "_waiters" not in vars(self):
            step = self._step
            if not step.is_set and is_on_loop_of(step.scope):  # The caller is about to block it.
                if step.spec.is_async:
                    raise UsageError(
                        f"This wait would block the event loop that {step.spec.label}() runs "
                        "on, for good. Use `await asyncio.wait(...)` instead."
                    )
                # From another thread, as the engine's lock must never be taken under this one.
                background.submit(lambda: step.scope.block_on(step, blocks_loop=True))
            self._waiters = []
            self._when_done().on_set(self._publish)
        return self._published

    if not TYPE_CHECKING:
        _state = property(_published_state)

    def _publish(self) -> None:
        with self._condition:
            step, cancelled = self._step, self.cancelled()
            self._published = CANCELLED_AND_NOTIFIED if cancelled else FINISHED
            failed = step.state is not SETTLED or (step.ending and step.ending.error is not None)
            for waiter in self._waiters:
                if cancelled:
                    waiter.add_cancelled(self)
                else:
                    (waiter.add_exception if failed else waiter.add_result)(self)

    # What asyncio uses

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            if running_asyncio() is not None:
                yield self._as_awaited()
            else:
                try:
                    yield from running_host().wait(self._when_done()).__await__()
                except BaseException:
                    self.cancel()
                    raise
        ending = self._take()
        if ending.error is not None:
            raise ending.error
        value: T = ending.value
        return value

    __iter__: Any = None

    def __hash__(self) -> int:
        # asyncio keeps futures in sets, whose order must be the same in every attempt.
        return self._step.number or id(self) >> 4

    def __repr__(self) -> str:
        return f"<Future of {self._step.describe()}, {self._step.state.name.lower()}>"

    def __reduce__(self) -> Any:
        raise TypeError("write .result() or await, to get the task's value")


def _call_back(fn: Callable[..., object], future: Future[Any]) -> None:
    try:
        fn(future)
    except Pause:
        pass
    except Exception:
        log.exception("A callback of %r failed.", future)
