"""The step that starts a child run, waits for it, and ends as the child did."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from flowfn._api.flow import AnyFlow
from flowfn._api.operations import Execution, Operations
from flowfn._api.thread import Thread
from flowfn._checkpointers.base import Checkpointer
from flowfn._children.driver import driver_for
from flowfn._children.future import ChildFuture
from flowfn._children.lookout import Lookout, Sighting
from flowfn._concurrency import locks
from flowfn._concurrency.signal import run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.future import Future
from flowfn._lowlevel import (
    BUILT_IN,
    AttemptHandle,
    CalledStep,
    Ending,
    Pause,
    RunningStep,
    Settings,
    Spec,
    as_body,
    call_function,
    describe_call,
    step_in_flow,
    steps,
)
from flowfn._lowlevel.children import SpawnStep
from flowfn._model import clock
from flowfn._model.errors import RunCancelled, SerializationError, UnknownThread, UsageError
from flowfn._model.records import IN_EVALUATION
from flowfn._model.tracebacks import add_note
from flowfn._runs import family
from flowfn._runs.execution import INPUT, RESULT, Arguments
from flowfn._runs.polling import Polling
from flowfn._runs.runs import Address, NewRun
from flowfn._savers.memory import SqliteMemory

_STARTS_PER_COMMIT = 500
# To park costs a replay. So a step first waits in place for about as long as that would take, and
# a parent that waits for one quick child after another is not replayed for each. Calls that still
# wait do not count: a burst of them has a long wait ahead, and a crash meanwhile costs an attempt.
_LINGER_PER_CALL = 0.0002


def spawn(flow: AnyFlow, arguments: Arguments) -> ChildFuture[Any]:
    about = f"{flow.__name__}.spawn()"
    attempt = step_in_flow(about).attempt
    if not attempt.stores:
        raise UsageError(
            f"{about} was called in a run that has no checkpointer to keep the child in. Give the "
            "calling flow a checkpointer=, or run it with .thread(id).run(...)."
        )
    if flow._lacks_self:
        raise UsageError(f"{flow.name} is a method. Write instance.{about}.")
    if attempt.is_dry:  # The step replays or pauses, and has no use for a body.
        future = _call(flow, arguments, call_function)
        thread = SpawnStep(CalledStep.of(future)).thread
        return ChildFuture(future, lambda: Thread(flow._operations(thread, is_child=True)))
    parent = attempt.local(_Parent)
    parent.check_storage(flow, about)
    child = _Child(parent, flow, arguments, parent.dump(arguments, about))
    future = _call(flow, arguments, as_body(child.see_through))
    step = SpawnStep(CalledStep.of(future))
    if step.row is None and not step.was_replayed:
        child.new_run()  # Now, as the step may be held until its arguments have changed.
    if step.is_to_run and parent.start(child, step) >= _STARTS_PER_COMMIT:
        parent.commit_starts()
    return ChildFuture(future, lambda: child.open_thread(step.thread))


def _call(flow: AnyFlow, arguments: Arguments, body: Any) -> Future[Any]:
    program = flow._program
    binder, args, kwargs = program.bound(flow._receiver, arguments)
    spec = Spec(
        program.spec.fn,
        name=f"{BUILT_IN}{flow.name}.spawn",
        label=f"{program.spec.label}.spawn",
        binder=binder.unwatched,
        is_async=True,  # So that it waits without a thread.
        inline=True,
        tag=BUILT_IN,
        body=body,
    )
    return steps.start(spec, args, kwargs)


class _Parent:
    """An attempt that spawns children."""

    def __init__(self, attempt: AttemptHandle) -> None:
        assert isinstance(attempt.execution, Execution)
        self.attempt, self._execution = attempt, attempt.execution
        self.checkpointer = self._execution.operations.checkpointer
        self.lookout = Lookout(attempt, self.checkpointer._saver)
        self.driver = driver_for(self._execution)
        self._lock = locks.Lock()
        self._continued: dict[str, int] = {}
        self._uncommitted = 0
        is_case = self._execution.lease.run.flow.endswith(IN_EVALUATION)
        self.mark = IN_EVALUATION if is_case else ""
        """What it adds to the names of its children's flows."""

    def check_storage(self, flow: AnyFlow, about: str) -> None:
        if flow.checkpointer is None or flow.checkpointer is self.checkpointer or self.mark:
            return
        # A test keeps in memory a whole family whose flows name another checkpointer.
        root = self._execution if self.driver is None else self.driver.root
        fitting = self.checkpointer, root.operations.program.checkpointer or self.checkpointer
        if not any(_is_same(flow.checkpointer, each) for each in fitting):
            raise UsageError(
                f"{about} cannot start a child on another checkpointer: {flow.__name__} has "
                f"{flow.checkpointer!r}, and {self.attempt.about} is in {self.checkpointer!r}. "
                f"Give both flows the same one, or use {flow.__name__}.thread(id).enqueue(...)."
            )

    def dump(self, arguments: Arguments, about: str) -> bytes:
        """The arguments are stored as they are now, whatever the parent does to them later."""
        try:
            return self.checkpointer._codec.dump(arguments, INPUT)
        except SerializationError as error:
            raise SerializationError(
                f"The arguments of {about}: {error}. A child may run in any process, so pass it "
                "data that can be stored."
            ) from error

    def start(self, child: _Child, step: SpawnStep) -> int:
        """Start the child, or continue it if it has failed and that is wanted, but only once.

        This returns how many have been started since the last `commit_starts`.
        """
        attempt, run, thread = self.attempt, self.attempt.held_run, step.thread
        assert run is not None
        with self._lock:
            if (row := step.row) is None:
                if child.refusal is not None:
                    return 0
                if not run.has_children:
                    run.has_children = True
                    attempt.commit_with(lambda tables: family.mark_as_parent(tables, run))
                flow, new = child.flow.name + self.mark, child.new_run()
                wait = step.add_row(_shown(flow, new.args, thread))
                attempt.commit_with(lambda tables: family.start(tables, run, wait, flow, new))
            elif self._continued.get(thread, row.continued) < (failures := step.failures):
                self._continued[thread] = failures
                attempt.commit_with(lambda t: family.continue_child(t, run, thread, failures))
            else:
                return 0
            self._uncommitted += 1
            return self._uncommitted

    def commit_starts(self) -> None:
        if count := self._uncommitted:
            run_now(self.attempt.commit_all(BLOCKING))
            with self._lock:
                self._uncommitted = max(0, self._uncommitted - count)


def _is_same(one: Checkpointer, other: Checkpointer) -> bool:
    if isinstance(one._saver, SqliteMemory):
        return one._saver is other._saver
    return one._saver.description == other._saver.description


async def _wait(running: RunningStep, sighting: Sighting, linger: float) -> None:
    """Wait in place until the child has ended, or the step is to park."""
    ended = sighting.ended
    is_waiting = linger <= 0 or await running.wait_for(ended, linger, may_park=False)
    if is_waiting and not ended.is_set:
        # A short sleep beside it keeps the run from parking, and the child may need its place.
        with Polling(running.host, None) as sighting.polling:
            while is_waiting and not ended.is_set:
                is_waiting = await running.wait_for(ended, 3600, may_park=True)
            sighting.polling = None


def _shown(flow: str, args: str, thread: str) -> str:
    return f"the child {describe_call(flow, args)} on thread {thread}"


class _Child:
    """One call of `spawn`."""

    def __init__(self, parent: _Parent, flow: AnyFlow, arguments: Arguments, stored: bytes) -> None:
        self._parent, self.flow, self._arguments, self._stored = parent, flow, arguments, stored
        self._new: NewRun | None = None
        self.refusal: Exception | None = None  # It is raised only if the child is yet to start.
        try:
            flow._program.check_limits(flow._receiver, arguments)
        except Exception as error:
            self.refusal = error

    def new_run(self) -> NewRun:
        """A replay does not need it, and would spend a third of its time on it."""
        if self._new is None:
            program = self.flow._program
            call = program.run_call(self.flow._receiver, self._arguments)
            self._new = program.with_input(call, self._stored)
        return self._new

    def operations(self, thread: str, settings: Settings) -> Operations:
        flow, mark = self.flow, self._parent.mark
        return Operations(
            self._parent.checkpointer,
            Address(thread, flow.name + mark),
            is_child=True,
            program=replace(flow._program, on_failure=None) if mark else flow._program,
            receiver=flow._receiver,
            settings=settings,
        )

    def open_thread(self, thread: str) -> Thread[..., Any]:
        self._parent.commit_starts()
        return Thread(self.operations(thread, Settings()))

    async def see_through(self, running: RunningStep) -> Ending:
        """The step's body."""
        parent, step = self._parent, SpawnStep(running)
        parent.start(self, step)
        if step.row is None:
            return Ending(error=self.refusal)
        with parent.lookout.watch(step.thread) as sighting:
            await running.host.wait(sighting.looked)
            if not sighting.ended.is_set:
                step.note_child(clock.current.now())
                if parent.driver is not None:
                    parent.driver.adopt(step.thread, self.operations, parent.lookout.look_at)
                others = step.number - parent.lookout.count
                await _wait(running, sighting, _LINGER_PER_CALL * others)
        if not sighting.ended.is_set:
            return running.park("child", step.thread, step.row.preview if step.row else "", None)
        step.note_child(clock.current.now() if sighting.run is None else sighting.run.updated)
        return self._ending(running, sighting)

    def _ending(self, running: RunningStep, sighting: Sighting) -> Ending:
        run, result, codec = sighting.run, sighting.result, self._parent.checkpointer._codec
        about = f"{running.about()}: its child, on thread {running.id!r},"
        advice = f"To start another in its place, call redo({running.id!r}) on the parent's thread."
        if run is None:
            return Ending(error=UnknownThread(f"{about} was deleted. {advice}"))
        if result is None:
            return Ending(error=RunCancelled(f"{about} was cancelled. {advice}"))
        try:
            if run.status == "done":
                return Ending(codec.load(result.value, RESULT))
            error = codec.load_error(result.value, RESULT)
        except SerializationError as problem:
            unloadable = f"{about} has ended, but {problem}. The run is unharmed. Put that right."
            running.attempt.drain(SerializationError(unloadable))
            return Ending(error=Pause())
        add_note(error, f"flowfn: raised in {_shown(run.flow, run.args, run.thread)}.")
        return Ending(error=error)
