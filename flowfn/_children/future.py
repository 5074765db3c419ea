"""The future of a child run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flowfn._hosts.future import Future
from flowfn._model.typevars import T

if TYPE_CHECKING:
    from flowfn._api.thread import Thread


class ChildFuture(Future[T]):
    """What `flow.spawn()` returns. It works as a task's does. To cancel it cancels the child."""

    def __init__(self, future: Future[Any], open_thread: Callable[[], Thread[..., T]]) -> None:
        super().__init__(future._step)
        self._open_thread = open_thread

    @property
    def thread(self) -> Thread[..., T]:
        """The child's thread, which is the same in every attempt."""
        return self._open_thread()
