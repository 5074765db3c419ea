"""The views of a step that the layers above get: from inside it, and from its caller."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Concatenate, Final, NoReturn

from flowfn._engine import calls, once, sleeping, waits
from flowfn._engine.host import Ending, Pause
from flowfn._engine.journal import Entry
from flowfn._engine.scope import Scope
from flowfn._engine.step import SETTLED, Around, Body, Spec, Step
from flowfn._hosts.blocking import call_here
from flowfn._hosts.future import Future
from flowfn._hosts.loops import is_on_loop_of, keep_pause_quiet, running_host
from flowfn._lowlevel.attempts import AttemptHandle, handle_of, may_run_again
from flowfn._model.errors import SerializationError
from flowfn._model.events import Frame
from flowfn._model.outcome import CurrentStep, Interrupt
from flowfn._model.policies import OnMismatch
from flowfn._model.resources import Resources
from flowfn._model.typevars import P, T
from flowfn._runs.execution import RESULT, Arguments
from flowfn._savers.saver import Transaction

Proceed = Callable[[], Awaitable[Ending]]
"""What a wrapper calls to run the try that it wraps."""


def _on_scope(
    function: Callable[Concatenate[Scope, P], T],
) -> Callable[Concatenate[RunningStep, P], T]:
    """Make a method of `RunningStep` from one of the engine's functions of a scope."""
    return lambda step, /, *args, **kwargs: function(step._scope, *args, **kwargs)


class _StepView:
    def __init__(self, step: Step) -> None:
        self._step = step
        self.spec: Final = step.spec
        self.key: Final = step.key  # In the journal, it is also the scope of the steps it calls.
        self.entry: Final = step.entry  # What earlier attempts recorded of it.

    @property
    def id(self) -> str:
        return self._step.id

    def describe(self) -> str:
        return self._step.describe()


class CalledStep(_StepView):
    """A step as its caller sees it. Nothing here waits for it, or counts as reading its result."""

    @classmethod
    def of(cls, future: Future[Any]) -> CalledStep:
        return cls(future._step)

    @property
    def ending(self) -> Ending | None:
        """How its body ended, even if the record of that is not yet committed."""
        return self._step.ending

    @property
    def is_settled(self) -> bool:
        """Whether its caller may have its ending."""
        return self._step.state is SETTLED

    @property
    def was_reused(self) -> bool:
        """Whether its ending came from the journal or from a cache."""
        entry, detail = self._step.entry, self._step.detail
        return (entry is not None and entry.end is not None) or "cached" in (detail or ())

    @property
    def interrupts(self) -> list[Interrupt]:
        """The questions that it has paused for."""
        return [ask.interrupt for ask in self._step.asks or () if ask.interrupt]

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back once it has ended, paused or been cancelled. The callback must not wait."""
        self._step.note_awaited()
        self._step.on_set(callback)

    def poll(self) -> None:
        """Say that this thread waits for it: to start it if it is held, or to report a deadlock."""
        self._step.scope.attempt.runner.block(self._step, 0)


class RunningStep(_StepView):
    """One try of a step, as the code inside it sees it. A flow's own body is the root step."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.step)
        self._scope = scope
        self.host: Final = scope.host
        self.is_root: Final = scope.step.is_root

    # Where it is

    @property
    def attempt(self) -> AttemptHandle:
        return handle_of(self._scope.attempt)

    @property
    def caller(self) -> RunningStep | None:
        """The step whose body called this one. The root has none."""
        return None if self.is_root else RunningStep(self._step.scope)

    @property
    def is_called_by_root(self) -> bool:
        return not self.is_root and self._step.scope.step.is_root

    @property
    def is_on_own_loop(self) -> bool:
        """Whether this thread runs its loop, which a blocking wait would therefore stop."""
        return is_on_loop_of(self._scope)

    @property
    def args(self) -> tuple[Any, ...]:
        return self._step.args

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._step.kwargs

    @property
    def try_number(self) -> int:
        """The first try is 1."""
        return self._step.tries + 1

    @property
    def began(self) -> int:
        """The place of its start in the journal."""
        return self._step.began

    @property
    def called_at(self) -> float:
        return self._step.started

    @property
    def may_run_again(self) -> bool:
        """False if it is `at_most_once`, or lies in a step that is."""
        return may_run_again(self._step)

    @property
    def is_going_on(self) -> bool:
        """False once it has ended, is pausing or was abandoned."""
        return not (self._scope.closed or self._scope.paused)

    @property
    def has_ended(self) -> bool:
        """Whether it is over, though code that it started may still run."""
        return self._scope.closed

    @property
    def is_pausing(self) -> bool:
        return self._scope.paused and not self._scope.abandoned

    @property
    def is_abandoned(self) -> bool:
        """Whether it was cancelled, has timed out or has lost its attempt."""
        return self._scope.abandoned

    def info(self) -> CurrentStep:
        attempt = self._scope.attempt
        return CurrentStep(
            self.id, self.spec.label, self.try_number, attempt.thread_id, attempt.run_id
        )

    def path(self) -> tuple[Frame, ...]:
        return self._step.path()

    def about(self) -> str:
        """How a message about it begins."""
        return self._step.about()

    # What it keeps

    @property
    def resources(self) -> Resources:
        """What it, or the nearest step around it, was given with `provide`."""
        return self._scope.resources or Resources()

    @property
    def on_mismatch(self) -> OnMismatch | None:
        """The setting for those of its calls that have none of their own."""
        return self._scope.attempt.settings.on_mismatch or self._scope.on_mismatch

    provide = _on_scope(Scope.provide)
    set_on_mismatch = _on_scope(Scope.choose_on_mismatch)  # For the steps inside it too.

    def local(self, kind: Callable[[RunningStep], T]) -> T:
        """This try's own `kind(step)`, which is made when it is first asked for."""
        return self._scope.local(kind, self)

    def has_local(self, kind: Callable[[RunningStep], object]) -> bool:
        return self._scope.local_if_made(kind) is not None

    # What is recorded

    @property
    def records_calls(self) -> bool:
        """Whether its calls are fingerprinted and recorded: for the checkpointer, or a retry."""
        return self._scope.attempt.stores or self._scope.keeps_records

    def unclaimed(self) -> Mapping[bytes, Entry]:
        """The recorded steps that it has not called again, by key. To loop, use `yet_to_replay`."""
        return self._scope.claims.unclaimed

    yet_to_replay = _on_scope(Scope.unclaimed_records)

    def previous(self, default: Any = None) -> Any:
        """The last run's saved value. A flow that runs as a step has no last run."""
        has_one = self._scope.attempt.previous is not None and self.is_root
        return self.local(RunningStep._load_previous) if has_one else default

    def _load_previous(self) -> Any:
        attempt = self._scope.attempt
        try:
            return attempt.codec.load(attempt.previous or b"", RESULT)
        except SerializationError as error:
            self.halt(SerializationError(f"{attempt.about}, the last run's saved value: {error}."))

    def has_changed_arguments(self, result: Any) -> bool:
        """Whether its body is seen to have changed an argument in place."""
        call = self._step.call
        return call is not None and call.watches and bool(call.changed(result))

    def mark_cached(self) -> None:
        """Note in its record that its result came from a cache."""
        self.note("cached", True)

    def note(self, name: str, value: Any) -> None:
        """Add a JSON value to the detail of the record of its ending."""
        self._step.note(name, value)

    def make_durable(self) -> Awaitable[None]:
        """Commit what the attempt has recorded so far, if its durability is "sync"."""
        return self._scope.attempt.make_durable(self._scope.host)

    async def read(self, transaction: Transaction[T]) -> T:
        """Read the database of `attempt.held_run`."""
        lease = self._scope.attempt.lease
        assert lease is not None
        return await self._scope.host.read(lease.saver, transaction)

    # What it does

    def run(self, body: Callable[[], Any] | None = None) -> Awaitable[Ending]:
        """Run its function, or another in its place, so that the step can be cancelled."""
        return self._scope.host.call(self._scope, body or self._step.invoke)

    def start(self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        """Call a step inside this one."""
        return Future(calls.call(self._scope, spec, args, kwargs))

    interrupt = _on_scope(waits.interrupt)  # Return the answer to a question, or pause.
    receive = _on_scope(waits.receive)  # Return the next message on a topic, or pause.
    wait_for = _on_scope(sleeping.wait_for)  # Wait in place for a signal, unless it is to park.
    park = _on_scope(waits.park)  # The `Ending` that then sets it aside.
    time_out = _on_scope(Scope.time_out)  # Fail this try with `TaskTimeout`, if it still goes on.

    def emit(self, value: object) -> None:
        """Send a "custom" event to the attempt's listeners."""
        self._step.emit("custom", Ending(value))

    def pause(self) -> NoReturn:
        """Unwind its body, which runs again in the next attempt."""
        self._scope.pause()
        raise Pause

    def halt(self, error: Exception) -> NoReturn:
        """Stop the attempt with an error that the flow cannot catch."""
        self._scope.halt(error)

    def continue_as_new(self, arguments: Arguments) -> NoReturn:
        """End the run, whose root step this is, and begin the next."""
        self._scope.attempt.continue_as_new(self._scope, *arguments)
        keep_pause_quiet()
        raise Pause

    # For a body that runs somewhere else

    def on_stop(self, callback: Callable[[], None]) -> None:
        """Call back when its body is to be cancelled. The callback must not wait."""
        self._scope.stop.on_set(callback)

    def run_here(self) -> Ending:
        """Run its sync function on this thread, which is not the one that it began on."""
        self._scope.adopt_thread()
        self._scope.note_begun()
        return call_here(self._scope, self._step.invoke)

    async def run_on_this_loop(self) -> Ending:
        """Run its async function on this thread's loop, which is not the one that it began on."""
        self._scope.adopt_thread()
        self._scope.note_begun()
        return await running_host().call(self._scope, self._step.invoke)

    outlived_by = _on_scope(Scope.outlived_by)  # Its body may run on until this signal.
    # No word of its body's fate came back, so an `at_most_once` step stays in doubt.
    lose_sight = _on_scope(once.lose_sight)


def as_body(body: Callable[[RunningStep], Awaitable[Ending]]) -> Body:
    """Make a `Spec.body`, which does one try in place of the plain call of the function."""
    return lambda scope, host: body(RunningStep(scope))


def as_wrapper(wrapper: Callable[[RunningStep, Proceed], Awaitable[Ending]]) -> Around:
    """Make an item of `Spec.around`, which wraps each try and the wait for its inner steps."""
    return lambda scope, proceed: wrapper(RunningStep(scope), proceed)
