"""What the engine asks of the world it runs in: how to wait, and how to run a body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from flowfn._concurrency.signal import Signal
from flowfn._model.errors import GraphBubbleUp
from flowfn._model.outcome import Interrupt
from flowfn._model.typevars import T
from flowfn._savers.saver import Saver, Transaction

only_replaying: ContextVar[bool] = ContextVar("flowfn_only_replaying", default=False)
before_commit: ContextVar[Callable[[Saver], None] | None] = ContextVar("flowfn_guard", default=None)
"""Raises for a saver that this code must not write to."""


class Pause(GraphBubbleUp):
    """Unwinds a scope that cannot go on in this attempt. `except Exception` lets it pass.

    Its one argument is the interrupts that it is known to be for.
    """

    def __init__(self, interrupts: Sequence[Interrupt] = ()) -> None:
        super().__init__(interrupts)


class Ending:
    """How a body ended. As an exception, a `StopIteration` could not cross a coroutine."""

    __slots__ = ("error", "value")  # A named tuple takes three times as long to make and read.

    def __init__(self, value: Any = None, error: BaseException | None = None) -> None:
        self.value = value
        self.error = error

    def __iter__(self) -> Iterator[Any]:
        return iter((self.value, self.error))


class Try(Protocol):
    """A scope, as the host that runs its body sees it."""

    stop: Signal
    timeout: float | None

    @property
    def label(self) -> str: ...

    def adopt_thread(self) -> None: ...

    def outlived_by(self, ended: Signal) -> None: ...


class EventLoop(Protocol):
    """An asyncio or trio loop, as a scope and its gate see it."""

    cancels_once: bool
    """False if every later wait of a cancelled body is cancelled too."""

    def soon(self, callback: Callable[[], object]) -> None:
        """Call back in the loop's next turn. Any thread may ask."""

    def unordered_task(self) -> object:
        """The running task, if the loop runs those that are ready in no fixed order."""

    def after_turns(self, callback: Callable[[bool], object], /) -> None:
        """Call back after a round of a few turns, or with True once more would change nothing."""

    def if_in_task_group(self, callback: Callable[[], object]) -> None:
        """Call back if what the running task now raises makes a task group cancel its branches.

        The body itself may never see that group's error: `gather` passes on only the first.
        """

    def stop_when_stuck(self, stop: Signal, is_idle: Callable[[], bool]) -> None:
        """Set a paused scope's `stop` once it is idle and its body is seen to wait in vain."""


class Host(Protocol):
    """A way to wait: by blocking a thread, under asyncio or under trio."""

    @property
    def loop(self) -> EventLoop | None:
        """None for the blocking host, whose coroutines never suspend."""

    async def wait(
        self, signal: Signal, timeout: float | None = None, *, shield: bool = False
    ) -> None:
        """Under `shield`, a cancellation takes effect only after the wait."""

    async def call(self, scope: Try, body: Callable[[], Any]) -> Ending:
        """Run a scope's body, and cancel it if `scope.stop` is set, as far as that can be done."""

    async def read(self, saver: Saver, transaction: Transaction[T]) -> T: ...


def stop_if_only_replaying() -> None:
    """Goes before a write. A flow's own code may write too: to a store, or to another thread."""
    if only_replaying.get():
        raise Pause


async def commit(host: Host, saver: Saver, transaction: Transaction[T], *, last: bool = False) -> T:
    stop_if_only_replaying()
    if (check := before_commit.get()) is not None:
        check(saver)
    pending = saver.write(transaction, may_block=host.loop is None, last=last)
    await host.wait(pending, shield=True)
    return pending.result()
