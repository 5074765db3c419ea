"""The host under trio."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

import trio

from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Try
from flowfn._hosts.loops import LoopHost


class TrioHost(LoopHost):
    token: trio.lowlevel.TrioToken
    cancels_once = False

    def soon(self, callback: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self.token.run_sync_soon(callback)

    def unordered_task(self) -> object:
        try:
            return trio.lowlevel.current_task()
        except RuntimeError:  # The call comes from a worker thread.
            return None

    def is_quiet(self) -> bool:
        return False  # trio does not tell which tasks of the present batch have yet to run.

    def spawn(
        self, work: Callable[[], Awaitable[None]], context: Context, too_late: Callable[[], object]
    ) -> None:
        def start() -> None:
            try:
                trio.lowlevel.spawn_system_task(work, context=context)
            except RuntimeError:
                too_late()

        try:
            self.token.run_sync_soon(start)
        except trio.RunFinishedError:
            too_late()

    async def wait(
        self, signal: Signal, timeout: float | None = None, *, shield: bool = False
    ) -> None:
        if signal.is_set:
            return
        woken = trio.Event()

        def wake() -> None:
            self.soon(woken.set)

        signal.on_set(wake)
        try:
            with trio.move_on_after(math.inf if timeout is None else timeout) as limit:
                limit.shield = shield
                await woken.wait()
        finally:
            signal.forget(wake)

    async def call(self, scope: Try, body: Callable[[], Any]) -> Ending:
        with trio.CancelScope() as cancel_scope:
            scope.stop.on_set(lambda: self.soon(cancel_scope.cancel))
            try:
                ending = Ending(await body())
            except GeneratorExit:
                raise
            except BaseException as error:
                ending = Ending(error=error)
        return ending
