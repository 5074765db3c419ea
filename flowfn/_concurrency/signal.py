"""One-shot events that any thread may set, and that any host can wait for."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic

from flowfn._model.typevars import T

# A wait for a lock overlooks a Ctrl-C that comes just before it, and on Windows any Ctrl-C.
_LONGEST_BLOCK = 0.5


class Signal:
    __slots__ = ("_callbacks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        # Popping is atomic, so each callback runs once however many threads get here.
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()

    def on_set(self, callback: Callable[[], object]) -> None:
        """Call back on the thread that sets it, or now. The callback must not block."""
        self._callbacks.append(callback)
        if self.is_set and self.forget(callback):
            callback()

    def forget(self, callback: Callable[[], object]) -> bool:
        """False if the callback has been taken to run already."""
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return False
        return True

    def block(self, timeout: float | None = None) -> bool:
        if self.is_set:
            return True
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        lock = threading.Lock()
        lock.acquire()
        wake = lock.release
        self.on_set(wake)
        try:
            while not self.is_set and (left := end - time.monotonic()) > 0:
                lock.acquire(timeout=min(left, _LONGEST_BLOCK))
        finally:
            self.forget(wake)
        return self.is_set


class Pending(Signal, Generic[T]):
    """A signal that brings a value or an error."""

    __slots__ = ("error", "value")
    value: T

    def __init__(self) -> None:
        super().__init__()
        self.error: BaseException | None = None

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value


class Wakeup:
    """Wakes one thread that waits with a timeout, again and again. A signal handler may use it.

    A `SimpleQueue` would not do: on Python 3.11, its `get` waits for good if the timeout runs out
    just as the call begins.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # It is set already.
            self._lock.release()

    def wait(self, seconds: float) -> bool:
        """Whether it was set since the last wait."""
        return self._lock.acquire(timeout=max(seconds, 0))


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, as all do under the blocking host."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise AssertionError("A coroutine suspended with no event loop to resume it.")
