"""`Thread`: a named series of runs of one flow."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, cast

from flowfn._api.operations import Operations
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, running_step
from flowfn._model.clock import Duration
from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING, check_text, to_thread_id
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.resources import FLOW
from flowfn._model.typevars import P, T

if TYPE_CHECKING:
    from flowfn._drawing.runs import RunGraph
    from flowfn._model.reports import Doubt, RunEvent, StepEvent, StepInfo
    from flowfn._runs.answers import Answer

    StepRef = StepInfo | str


To = Interrupt | str | None


class Thread(Generic[P, T]):
    """A handle on a thread, from `flow.thread(id)`. Making one reads and writes nothing.

    Each method has a twin for async callers, with an `a` before its name. Both work for sync and
    for async flows.
    """

    def __init__(self, operations: Operations) -> None:
        self._do = operations

    @property
    def id(self) -> str:
        return self._do.address.thread

    def __repr__(self) -> str:
        return f"<Thread {self.id!r} of {self._do.address.flow}>"

    def _change(self, name: str, *given: Any) -> Any:
        """Do an operation which, in a flow's body, is a recorded step."""
        if _is_step(self._do):
            from flowfn._api import recorded

            return recorded.call(self._do, name, given, is_async=False)
        return blocking(getattr(self._do, name), *given)

    async def _achange(self, name: str, *given: Any) -> Any:
        if _is_step(self._do):
            from flowfn._api import recorded

            return await recorded.call(self._do, name, given, is_async=True)
        return await awaiting(getattr(self._do, name), *given)

    def run(self, /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        """Make sure that this call has happened: start it, continue it, or return its outcome.

        Raises `ThreadConflict` if the thread's run has other arguments.
        """
        return blocking(self._do.run, (args, kwargs))

    async def arun(self, /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        return await awaiting(self._do.run, (args, kwargs))

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        """Begin a new run. If the last is unfinished, the thread's `if_unfinished` decides."""
        return blocking(self._do.start, (args, kwargs))

    async def astart(self, /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        return await awaiting(self._do.start, (args, kwargs))

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        """Store a new run for a worker, behind any that is unfinished. See `if_unfinished`."""
        return cast("Outcome[T]", self._change("enqueue", (args, kwargs)))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Outcome[T]:
        return cast("Outcome[T]", await self._achange("enqueue", (args, kwargs)))

    def answer(self, value: Any, *, to: To = None, by: str | None = None) -> Outcome[T]:
        """Check and commit an answer, and run nothing.

        Args:
            to: An interrupt, its id or its key. It is needed if several wait. The same answer
                `to` the same interrupt again does nothing, so callers that may retry pass it.
            by: Who answered, for `steps()` to show.
        """
        return cast("Outcome[T]", self._change("answer", _answers(value, to, by)))

    async def aanswer(self, value: Any, *, to: To = None, by: str | None = None) -> Outcome[T]:
        return cast("Outcome[T]", await self._achange("answer", _answers(value, to, by)))

    def resume(self, value: Any = NOTHING, *, to: To = None, by: str | None = None) -> Outcome[T]:
        """`answer`, if a value is given, and then continue the run.

        If another executor has the thread, a call with `to` commits its answer and waits for the
        outcome. One without raises `ThreadBusy`, and commits nothing.
        """
        return blocking(self._do.resume, _answers(value, to, by))

    async def aresume(
        self, value: Any = NOTHING, *, to: To = None, by: str | None = None
    ) -> Outcome[T]:
        return await awaiting(self._do.resume, _answers(value, to, by))

    def send(self, topic: str, value: Any, *, id: str | None = None) -> None:
        """Leave a message for `receive(topic)`, and run nothing. A repeated `id` does nothing."""
        self._change("send", topic, value, id)

    async def asend(self, topic: str, value: Any, *, id: str | None = None) -> None:
        await self._achange("send", topic, value, id)

    def wait(self, timeout: Duration | None = None) -> Outcome[T]:
        """Wait until the current run has ended, paused or gone to sleep. Another must execute it.

        Raises `TimeoutError` past the timeout.
        """
        return blocking(self._do.wait, timeout)

    async def await_(self, timeout: Duration | None = None) -> Outcome[T]:
        """`wait`, for async callers. Its name has an underscore, as `await` is a keyword."""
        return await awaiting(self._do.wait, timeout)

    def outcome(self) -> Outcome[T]:
        """Where the thread's current run stands."""
        return blocking(self._do.outcome)

    async def aoutcome(self) -> Outcome[T]:
        return await awaiting(self._do.outcome)

    def steps(self) -> list[StepInfo]:
        """The steps of the current run, at any depth, in the order in which they began."""
        return blocking(self._do.steps)

    async def asteps(self) -> list[StepInfo]:
        return await awaiting(self._do.steps)

    def doubts(self) -> list[Doubt]:
        """The warnings that the current run has recorded, in the order in which it raised them."""
        return blocking(self._do.doubts)

    async def adoubts(self) -> list[Doubt]:
        return await awaiting(self._do.doubts)

    def graph(self, *, fold: bool = True) -> RunGraph:
        """The current run as it happened, to print or draw. `fold=False` shows every step."""
        return blocking(self._do.graph, fold)

    async def agraph(self, *, fold: bool = True) -> RunGraph:
        return await awaiting(self._do.graph, fold)

    def watch(
        self, *, after: str | None = None, follow: bool = False, timeout: Duration | None = None
    ) -> Iterator[StepEvent | RunEvent]:
        """The current run's events, from its start until it ends, pauses or goes to sleep.

        Args:
            after: The `cursor` of the last event that was seen, to go on from there.
            follow: Go on through pauses and later runs, without end.
            timeout: Raise `TimeoutError` after so long with no event.
        """
        return self._do.watch(after, follow, timeout).events()

    def awatch(
        self, *, after: str | None = None, follow: bool = False, timeout: Duration | None = None
    ) -> AsyncIterator[StepEvent | RunEvent]:
        return self._do.watch(after, follow, timeout)

    def runs(self) -> list[Outcome[T]]:
        """All of the thread's runs, oldest first."""
        return blocking(self._do.runs)

    async def aruns(self) -> list[Outcome[T]]:
        return await awaiting(self._do.runs)

    def redo(self, step: StepRef | None = None, *, failed: bool = False) -> Outcome[T]:
        """Void a step, or every failed one, and all that began after it ended.

        They run again when the run is continued. `step` is one of `steps()`, its id, or the name
        of a task that was called once.
        """
        return blocking(self._do.redo, _target(step, failed))

    async def aredo(self, step: StepRef | None = None, *, failed: bool = False) -> Outcome[T]:
        return await awaiting(self._do.redo, _target(step, failed))

    def fork(self, new_id: str, *, before: StepRef | None = None) -> Thread[P, T]:
        """Copy the current run, or its history before a step, to a new thread. Then resume that."""
        return blocking(self._fork, new_id, before)

    async def afork(self, new_id: str, *, before: StepRef | None = None) -> Thread[P, T]:
        return await awaiting(self._fork, new_id, before)

    async def _fork(self, host: Host, new_id: str, before: StepRef | None) -> Thread[P, T]:
        address = self._do.address._replace(thread=to_thread_id(new_id))
        await self._do.fork(host, address.thread, None if before is None else _step_id(before))
        return type(self)(replace(self._do, address=address))

    def cancel(self, *, rollback: bool = True) -> Outcome[T]:
        """End the current run for good. Its executor, in any process, records nothing more.

        A run inside a `rollback()` block ends only when its executor, a worker or `resume()` has
        made the undo calls. With `rollback=False`, it ends now and they are not made.
        """
        return cast("Outcome[T]", self._change("cancel", rollback))

    async def acancel(self, *, rollback: bool = True) -> Outcome[T]:
        return cast("Outcome[T]", await self._achange("cancel", rollback))

    def retry(self) -> Outcome[T]:
        """Hand a failed run back to the workers, with any priority, delay or deadline given here.

        A run that is under way is left as it is. Any other raises `ThreadConflict`.
        """
        return blocking(self._do.retry)

    async def aretry(self) -> Outcome[T]:
        return await awaiting(self._do.retry)

    def delete(self) -> None:
        """Remove the thread and all of its runs, if it exists."""
        blocking(self._do.delete)

    async def adelete(self) -> None:
        await awaiting(self._do.delete)


def _is_step(do: object) -> bool:
    """Whether an operation is called in a flow's own body, and so is to be recorded."""
    step = running_step()
    if step is None or not step.records_calls or step.has_ended:
        return False
    # A run of format 1 must replay without such records. With `connection=`, the caller commits.
    is_exempt = step.attempt.format == 1 or not isinstance(do, Operations)
    return not is_exempt and (step.spec.tag == FLOW or step.spec.is_branch)


def _answers(value: Any, to: To, by: str | None) -> list[Answer]:
    from flowfn._runs.answers import Answer

    if value is NOTHING:
        if to is not None or by is not None:
            raise UsageError("to= and by= go with an answer. Pass the value too.")
        return []
    to = to.id if isinstance(to, Interrupt) else to
    for option, text in (("to=", to), ("by=", by)):
        if text is not None:
            check_text(option, text)
    return [Answer(value, to, by)]


def _target(step: StepRef | None, failed: bool) -> str | None:
    if (step is not None) == failed:
        raise UsageError("Write redo(step) or redo(failed=True).")
    return None if step is None else _step_id(step)


def _step_id(step: StepRef) -> str:
    from flowfn._model.reports import StepInfo

    if isinstance(step, StepInfo):
        return step.id
    if not isinstance(step, str):
        raise UsageError(f"A step is one of steps(), its id or its name, not {step!r}.")
    return step
