"""Views of the engine's objects. They show what the layers above may read, and what they may do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

from flowfn._engine import calls, once, waits
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.journal import Entry, Journal
from flowfn._engine.scope import Scope
from flowfn._engine.step import SETTLED, Around, Body, Spec, Step
from flowfn._hosts.blocking import call_here
from flowfn._hosts.future import Future
from flowfn._hosts.loops import is_on_loop_of, keep_pause_quiet, running_host
from flowfn._model.errors import SerializationError
from flowfn._model.events import Frame, Listener
from flowfn._model.outcome import CurrentStep, Interrupt
from flowfn._model.policies import OnMismatch
from flowfn._model.records import Run
from flowfn._model.resources import Resources
from flowfn._runs import scratch
from flowfn._runs.execution import RESULT, Arguments, stored_arguments
from flowfn._savers.saver import Transaction

T = TypeVar("T")

Proceed = Callable[[], Awaitable[Ending]]
"""What a wrapper calls to run the try that it wraps."""


class AttemptHandle:
    """One attempt of a run: what it knows of the run, and the ways to watch it and to stop it."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AttemptHandle) and other._attempt is self._attempt

    @property
    def run_id(self) -> str:
        return self._attempt.run_id

    @property
    def thread_id(self) -> str | None:
        return self._attempt.thread_id

    @property
    def about(self) -> str:
        """How a message about it begins."""
        return self._attempt.about

    @property
    def in_flow(self) -> bool:
        """False for a task that was called outside any flow."""
        return self._attempt.in_flow

    @property
    def stores(self) -> bool:
        """Whether the run has a checkpointer."""
        return self._attempt.stores

    @property
    def is_dry(self) -> bool:
        """Whether it only checks that the run replays. It then runs no task and writes nothing."""
        return self._attempt.is_dry

    @property
    def held_run(self) -> Run | None:
        """The stored run, if this attempt holds its lease. One that only replays does not."""
        lease = self._attempt.lease
        return None if lease is None else lease.run

    @property
    def has_stored_input(self) -> bool:
        return self._attempt.input is not None

    @property
    def has_listeners(self) -> bool:
        return bool(self._attempt.listeners)

    @property
    def on_loop(self) -> bool:
        """Whether its caller awaits it."""
        return self._attempt.top.host.loop is not None

    @property
    def journal(self) -> Journal:
        return self._attempt.journal

    @property
    def run_notes(self) -> str | None:
        """The JSON that its run was stored with."""
        return self._attempt.run.notes if self._attempt.run else None

    @property
    def stored_previous(self) -> bytes | None:
        """The last run's saved value, as it is stored."""
        return self._attempt.previous

    @property
    def messages_taken(self) -> int:
        return self._attempt.mail.count_taken

    @property
    def left_unclaimed(self) -> list[Entry]:
        """The recorded steps that the bodies which have ended did not call again."""
        return list(self._attempt.unclaimed)

    def stored_arguments(self) -> Arguments:
        """A new copy of the flow's arguments, if it `has_stored_input`."""
        return stored_arguments(self._attempt)

    def scratch_folder(self) -> str:
        """The path of the run's scratch folder, which is made when it is first asked for."""
        return scratch.folder_of(self._attempt)

    def result_of(self, ending: Ending) -> tuple[str, BaseException | None]:
        """The status that this ending of the root step leads to, and the failure if it is one."""
        attempt = self._attempt
        failure = attempt.error or (None if isinstance(ending.error, Pause) else ending.error)
        if ending.error is None:
            return "done", failure
        if attempt.draining:
            return "queued", failure
        kinds = {ask.wait.kind for ask in attempt.root.asks or ()}
        if not kinds and attempt.next_arguments is not None:
            return "continued", failure
        return "sleeping" if kinds == {"sleep"} else "paused", failure

    def recorded_under(self, key: bytes) -> list[Entry]:
        """The recorded steps inside a step, at any depth."""
        return self._attempt.recorded_under(key)

    def note(self, name: str, value: Any) -> None:
        """Keep a JSON value in `journal.notes`, for this attempt and later ones."""
        self._attempt.note(name, value)

    def doubt(self, place: str, message: str, site: tuple[str, int] | None) -> None:
        """Issue a `FlowWarning` at the user's line and record it, once for a run and a `place`."""
        self._attempt.doubt(place, message, site)

    def listen(self, listener: Listener) -> None:
        """Hear its events from now until it ends."""
        self._attempt.listen(listener)

    def listening(self, listener: Listener) -> AbstractContextManager[None]:
        return self._attempt.listening(listener)

    def drain(self) -> None:
        """Let the steps in flight finish and be recorded, and start no other."""
        self._attempt.drain()

    def abort(self, error: BaseException) -> None:
        """Stop now. Async bodies are cancelled, and sync ones are left to end unrecorded."""
        self._attempt.abort(error)

    def pause_async_bodies(self) -> None:
        """Cancel the async bodies that may run again, so that their steps pause."""
        self._attempt.pause_bodies(
            where=lambda scope: scope.step.spec.is_async and RunningStep(scope).may_run_again
        )


class _RootTries:
    """Whether the flow's body has had its arguments in this attempt."""

    has_begun = False


class _StepView:
    __slots__ = ("_step",)
    _step: Step

    @property
    def id(self) -> str:
        return self._step.id

    @property
    def key(self) -> bytes:
        """Its key in the journal, which is also the scope of the steps that it calls."""
        return self._step.key

    @property
    def spec(self) -> Spec:
        return self._step.spec

    @property
    def entry(self) -> Entry | None:
        """What earlier attempts recorded of it."""
        return self._step.entry

    def describe(self) -> str:
        return self._step.describe()


class CalledStep(_StepView):
    """A step as its caller sees it. Nothing here waits for it, or counts as reading its result."""

    __slots__ = ()

    def __init__(self, step: Step) -> None:
        self._step = step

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
    def was_replayed(self) -> bool:
        entry = self._step.entry
        return entry is not None and entry.end is not None

    @property
    def was_cached(self) -> bool:
        return "cached" in (self._step.detail or ())

    @property
    def interrupts(self) -> list[Interrupt]:
        """The questions that it has paused for."""
        return [ask.interrupt for ask in self._step.asks or () if ask.interrupt]

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back once it has ended, paused or been cancelled. The callback must not wait."""
        self._step.on_set(callback)

    def poll(self) -> None:
        """Say that this thread waits for it: to start it if it is held, or to report a deadlock."""
        self._step.scope.attempt.runner.block(self._step, 0)


class RunningStep(_StepView):
    """One try of a step, as the code inside it sees it. A flow's own body is the root step."""

    __slots__ = ("_scope",)

    def __init__(self, scope: Scope) -> None:
        self._scope, self._step = scope, scope.step

    # Where it is

    @property
    def attempt(self) -> AttemptHandle:
        return AttemptHandle(self._scope.attempt)

    @property
    def is_root(self) -> bool:
        return self._step.is_root

    @property
    def caller(self) -> RunningStep | None:
        """The step whose body called this one. The root has none."""
        return None if self._step.is_root else RunningStep(self._step.scope)

    @property
    def is_called_by_root(self) -> bool:
        return not self._step.is_root and self._step.scope.step.is_root

    @property
    def host(self) -> Host:
        return self._scope.host

    @property
    def on_loop(self) -> bool:
        """Whether its body runs on an event loop."""
        return self._scope.host.loop is not None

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
    def may_run_again(self) -> bool:
        """False if it is `at_most_once`, or lies in a step that is."""
        caller = self.caller
        return not self.spec.at_most_once and (caller is None or caller.may_run_again)

    @property
    def is_going_on(self) -> bool:
        """False once it has ended, is pausing or was abandoned."""
        return not (self._scope.closed or self._scope.paused)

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

    def provide(self, resources: Resources) -> None:
        self._scope.provide(resources)

    @property
    def on_mismatch(self) -> OnMismatch | None:
        """The setting for those of its calls that have none of their own."""
        return self._scope.attempt.settings.on_mismatch or self._scope.on_mismatch

    def set_on_mismatch(self, choice: OnMismatch) -> None:
        """Give it, and the steps inside it, a flow's setting."""
        self._scope.choose_on_mismatch(choice)

    def local(self, kind: Callable[[RunningStep], T]) -> T:
        """This try's own `kind(step)`, which is made when it is first asked for."""
        return self._scope.local(kind, self)

    # What is recorded

    @property
    def records_calls(self) -> bool:
        """Whether its calls are fingerprinted and recorded: for the checkpointer, or a retry."""
        return self._scope.attempt.stores or self._scope.keeps_records

    def unclaimed(self) -> Mapping[bytes, Entry]:
        """The recorded steps that it has not called again, by key. To loop, use `yet_to_replay`."""
        return self._scope.claims.unclaimed

    def yet_to_replay(self) -> list[Entry]:
        return self._scope.unclaimed_records()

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

    def flow_arguments(self) -> Arguments:
        """The root step's arguments. A retry gets the stored ones, as a try may change them."""
        attempt = self._scope.attempt
        tries = attempt.top.local(_RootTries)
        is_retry, tries.has_begun = tries.has_begun, True
        if is_retry and attempt.input is not None:
            return stored_arguments(attempt)
        return self.args, self.kwargs

    def has_changed_arguments(self, result: Any) -> bool:
        """Whether its body is seen to have changed an argument in place."""
        call = self._step.call
        return call is not None and call.watches and bool(call.changed(result))

    def mark_cached(self) -> None:
        """Note in its record that its result came from a cache."""
        self._step.note("cached", True)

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

    def interrupt(
        self,
        spec: Spec,
        identity: Any,
        value: Any,
        *,
        schema: Any = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Return the answer to `value`, or pause. The step is recorded as `spec(identity)`."""
        return waits.interrupt(
            self._scope, spec, identity, value, schema=schema, key=key, timeout=timeout
        )

    def receive(self, spec: Spec, topic: str, timeout: float | None) -> Any:
        """Return the next message on a topic, or pause."""
        return waits.receive(self._scope, spec, topic, timeout)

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

    def time_out(self) -> None:
        """Fail this try with `TaskTimeout`, if it is still going on."""
        self._scope.time_out()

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
        return call_here(self._scope, self._step.invoke)

    async def run_on_this_loop(self) -> Ending:
        """Run its async function on this thread's loop, which is not the one that it began on."""
        self._scope.adopt_thread()
        return await running_host().call(self._scope, self._step.invoke)

    def lose_sight(self) -> None:
        """No word of its body's fate came back, so an `at_most_once` step stays in doubt."""
        once.lose_sight(self._scope)


def as_body(body: Callable[[RunningStep], Awaitable[Ending]]) -> Body:
    """Make a `Spec.body`, which does one try in place of the plain call of the function."""
    return lambda scope, host: body(RunningStep(scope))


def as_wrapper(wrapper: Callable[[RunningStep, Proceed], Awaitable[Ending]]) -> Around:
    """Make an item of `Spec.around`, which wraps each try and the wait for its inner steps."""
    return lambda scope, proceed: wrapper(RunningStep(scope), proceed)


def as_hook(hook: Callable[[AttemptHandle], object]) -> Callable[[Attempt], object]:
    """Make a `FlowCall.on_attempt`, which gets each attempt before it starts."""
    return lambda attempt: hook(AttemptHandle(attempt))
