"""What the engine asks of the world it runs in: how to wait, and where a body runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from flowfn._concurrency.signal import Signal
    from flowfn._engine.scope import Scope
    from flowfn._engine.step import Step
    from flowfn._savers.saver import Saver, Transaction

T = TypeVar("T")

only_replaying: ContextVar[bool] = ContextVar("flowfn_only_replaying", default=False)


class Pause(BaseException):
    """Unwinds a scope that cannot go on in this attempt. `except Exception` lets it pass."""


class Ending(NamedTuple):
    """How a body ended. As an exception, a `StopIteration` could not cross a coroutine."""

    value: Any = None
    error: BaseException | None = None


class Loop(Protocol):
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

    def stop_when_stuck(self, scope: Scope) -> None:
        """Stop a paused scope as soon as its body is seen to wait in vain, if that can be seen."""


class Host(Protocol):
    @property
    def loop(self) -> Loop | None:
        """None for the blocking host, whose coroutines never suspend."""

    async def wait(
        self, signal: Signal, timeout: float | None = None, *, shield: bool = False
    ) -> None:
        """Under `shield`, a cancellation takes effect only after the wait."""

    async def call(self, scope: Scope, body: Callable[[], Any]) -> Ending:
        """Run a scope's body, and cancel it if `scope.stop` is set, as far as that can be done."""

    async def read(self, saver: Saver, transaction: Transaction[T]) -> T: ...


class Runner(Protocol):
    """Places the steps of one attempt on threads and loops."""

    def launch(self, step: Step) -> None:
        """Have `perform(step, host)` run. This is called under the lock, so it must not block."""

    async def join(self, step: Step, host: Host) -> None:
        """Wait for a step's signal. A blocking caller may run the step itself."""

    def block(self, step: Step, timeout: float | None = None) -> None:
        """`join`, for code that is no coroutine."""

    def room(self, threads: int) -> AbstractContextManager[None]:
        """Let so many more sync steps run at once, unless the user has set a limit."""

    def close(self) -> None: ...


async def commit(host: Host, saver: Saver, transaction: Transaction[T]) -> T:
    if only_replaying.get():  # A flow's own code may write too: to a store, or another thread.
        raise Pause
    pending = saver.write(transaction, may_block=host.loop is None)
    await host.wait(pending, shield=True)
    return pending.result()
