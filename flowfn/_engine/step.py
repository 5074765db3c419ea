"""A step: one call of a task, from the call to the moment when its scope has the result.

Theory of operation. A call makes a `Step`, which starts as HELD. A step with a finished record gets
its ending from there. Any other is launched, and ends when its body does. Either way the ending
passes the scope's gate, if there is one, and then the step is SETTLED and its caller wakes:

    HELD -> RUNNING -> ENDED -> READY -> SETTLED

A step that cannot go on in this attempt is PAUSED, and one whose result nobody will get is
CANCELLED. `TRANSITIONS` has every move. A scope sorts its steps by their states, so all moves but
that to ENDED go through `Scope.move`.

Only a step's own methods assign to its fields. Those that change its state or write a record are
called under the attempt's lock. The others are called by the one thread that is calling the step
or running it.
"""

from __future__ import annotations

import contextvars
import enum
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from flowfn._codec.calls import Call
from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.journal import Entry, describe_call
from flowfn._engine.spec import Declaration
from flowfn._model import clock, records
from flowfn._model.errors import InvalidAnswer
from flowfn._model.events import Event, EventKind, Frame, Listener
from flowfn._model.outcome import Interrupt
from flowfn._model.policies import OnMismatch
from flowfn._model.records import Record, Wait
from flowfn._model.structs import struct
from flowfn._model.tracebacks import call_site, show_site

if TYPE_CHECKING:
    from flowfn._engine.scope import Scope


class State(enum.IntEnum):
    HELD = enum.auto()  # It is new, or has no record while another call may claim a similar one.
    AWAITING_CANCEL = enum.auto()  # Its record says that it was cancelled.
    RUNNING = enum.auto()  # Or about to.
    ENDED = enum.auto()  # Its record is on the way to the disk.
    READY = enum.auto()  # At the gate.
    PAUSED = enum.auto()
    SETTLED = enum.auto()
    CANCELLED = enum.auto()


# Looking these up on the class costs a noticeable part of a step.
HELD, AWAITING_CANCEL, RUNNING, ENDED, READY, PAUSED, SETTLED, CANCELLED = State

TRANSITIONS = {
    HELD: {RUNNING, AWAITING_CANCEL, READY, SETTLED, PAUSED, CANCELLED},
    # If no cancellation comes, the record may be reopened, and the step goes on like a new one.
    AWAITING_CANCEL: {RUNNING, READY, SETTLED, PAUSED, CANCELLED},
    RUNNING: {ENDED, PAUSED, CANCELLED},
    ENDED: {READY, SETTLED, CANCELLED},
    # It runs or pauses if its recorded changes turn out not to fit its arguments.
    READY: {SETTLED, RUNNING, PAUSED, CANCELLED},
    # To park or drop one step may park or drop its neighbours, before their own turn comes.
    PAUSED: {PAUSED, CANCELLED},
    SETTLED: {CANCELLED},  # It has lost a race, and must give its message back.
    CANCELLED: {CANCELLED},
}

_ENDS = records.DONE, records.FAILED
_SPENT = contextvars.Context()

Body = Callable[["Scope", Host], Awaitable[Ending]]
Around = Callable[["Scope", Callable[[], Awaitable[Ending]]], Awaitable[Ending]]


def call_function(scope: Scope, host: Host) -> Awaitable[Ending]:
    return host.call(scope, scope.step.invoke)


@struct(slots=True)
class Spec(Declaration):
    """A task's declaration, with the hooks through which features act on its steps."""

    claim: Callable[[Step], ArgumentChanges] | None = None
    """Claims for a step the arguments that `changes` names."""
    body: Body = call_function
    """Runs the function, for one try. An executor goes here."""
    around: tuple[Around, ...] = ()
    """These wrap each try, the wait for its inner steps included. The first is the outermost."""
    revisit: Any = None
    """The `Match` that a graph or an agent has chosen in a backtest. Only the reviser reads it."""


class Fingerprints(Protocol):
    """How a scope tells its calls apart. Each storage format has its own rules."""

    def identify(self, step: Step) -> Call: ...
    def expect_item(self, item: object, *, is_repeat: bool) -> None: ...
    def annotate(self, step: Step) -> None: ...
    def review(self, step: Step, ending: Ending) -> None: ...


class ArgumentReading(Protocol):
    """What was seen of a step's arguments at its call. See `tracking/reading.py`."""

    def conclude(self) -> None: ...
    def compare(self, entry: Entry) -> None: ...
    def restore(self, entry: Entry, ending: Ending) -> Ending: ...
    def review(self, ending: Ending) -> None: ...
    def close(self) -> None: ...


class ArgumentChanges(Protocol):
    """What a step does to the arguments that it has claimed. See `changes.py`."""

    recorded: Record | None

    def begin(self) -> None: ...
    def record_try(self) -> None: ...
    def record(self, ending: Ending) -> bytes | None: ...
    def note_unrecorded(self) -> None: ...
    def add_to(self, record: Record) -> Record: ...
    def put_back(self) -> bool: ...


@struct()
class Ask:
    """A wait that this attempt reached, and that has no reply."""

    step: Step
    wait: Wait
    interrupt: Interrupt | None = None
    refused: InvalidAnswer | None = None

    def similar_records(self) -> list[Entry]:
        """If the question is new: the answers in its scope that no call has claimed."""
        step = self.step
        if self.interrupt is None or step.on_mismatch in ("run", "reuse"):
            return []
        if step.entry is not None and step.scope.attempt.mail.state(step.key) is not None:
            return []
        return list(step.similar_records().values())


class Asked(tuple[Interrupt, ...]):
    """Interrupts that the attempt has reached, as against those that a body makes up."""


def interrupts_of(asks: list[Ask] | None) -> Asked:
    return Asked(ask.interrupt for ask in asks or () if ask.interrupt)


class Step(Signal):
    """One call of a task within one attempt.

    Callers wait on it until it has a result, has paused or is cancelled.
    """

    __slots__ = (
        "args", "armed", "asks", "batch", "began", "call", "changes", "check_globals", "context",
        "detail", "ending", "entry", "gated", "inner", "is_awaited", "is_root", "kept", "key",
        "kwargs", "loop_token", "moment", "number", "place", "preview", "reading", "scope",
        "seen_at", "seq", "site", "spec", "started", "state", "timed_from", "tries",
    )  # fmt: skip

    def __init__(
        self,
        scope: Scope,
        spec: Spec,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        batch: int | None = None,
    ) -> None:
        self.is_set = self.is_root = False
        self._callbacks = []
        self.state = HELD

        # The call
        self.scope = scope
        self.spec = spec
        self.args = args
        self.kwargs = kwargs
        self.batch = batch  # The number of the map whose item it is.
        self.context = contextvars.copy_context()
        self.site: tuple[str, int] | None = None  # The user's line, if anything may need it.
        self.started = clock.current.now()
        self.timed_from = clock.current.monotonic()
        self.number = 0  # Its place among the calls of the attempt.
        self.gated = batch is None and (not spec.inline or spec.is_async)
        self.is_awaited = batch is not None  # Whether any code has begun to wait for it.

        # Its arguments
        self.call: Call | None = None  # Their fingerprint, unless nothing is recorded.
        self.preview = ""
        self.reading: ArgumentReading | None = None  # Unless all are short scalars.
        self.changes: ArgumentChanges | None = None  # While it has a claim on some.
        self.check_globals: Callable[[Step], None] | None = None  # If its task may change any.

        # Its records
        self.key = b""
        self.entry: Entry | None = None
        # A scope that can be retried replays its records within the attempt, so they are kept.
        self.kept: bool = scope.keeps_records or bool(spec.retries)
        self.began = self.seq = 0  # The places of its start and its end in the journal.
        self.place = 0  # That of its recorded end, if it runs anew but must end in its old turn.
        self.detail: dict[str, Any] | None = None
        self.armed: int | None = None  # Its ARMED record, while the fate of its body is unknown.

        # Its body
        self.tries = 0
        self.inner: Scope | None = None
        self.loop_token: object = None  # Of the loop that it runs on or, if it is sync, blocks.
        self.moment = 0.0  # When the latest answer, message or timer that it has had came.
        self.asks: list[Ask] | None = None  # What it has paused for.
        self.ending: Ending | None = None
        self.seen_at: int | None = None  # How many calls its scope had made on seeing it end.

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise AssertionError(f"{self.about()} cannot go from {self.state!r} to {state!r}.")
        self.state = state
        if state is SETTLED and self.reading is not None:
            self.reading.close()

    # What it is

    @property
    def id(self) -> str:
        return self.scope.attempt.journal.step_id(self.key)

    @property
    def on_mismatch(self) -> OnMismatch | None:
        scope = self.scope
        return self.spec.on_mismatch or scope.attempt.settings.on_mismatch or scope.on_mismatch

    @property
    def is_ready(self) -> bool:
        return self.state is READY

    @property
    def is_under_way(self) -> bool:
        return self.state < READY

    @property
    def awaits_cancel(self) -> bool:
        return self.state is AWAITING_CANCEL

    def describe(self) -> str:
        shown = self.preview or (self.call.preview() if self.call else "")
        return describe_call(self.spec.name, shown)

    def about(self) -> str:
        """How a message about it begins."""
        return f"{self.scope.attempt.about}, step {self.describe()}"

    def user_site(self) -> tuple[str, int] | None:
        """The user's line that called it, or else the nearest that is known."""
        return self.site or call_site() or self.spec.site

    def doubt(self, place: str, message: str) -> None:
        self.scope.attempt.doubt(place, f"{self.about()}: {message}", self.user_site())

    def where(self) -> str:
        """Where it was called, for a message that any thread may write."""
        site = self.site or self.scope.step.spec.site
        return show_site(site) if site else "the flow"

    def path(self) -> tuple[Frame, ...]:
        frames, step = [], self
        while not step.is_root:
            frames.append(Frame(step.spec.label, step.id, step.spec.tag))
            step = step.scope.step
        return tuple(reversed(frames))

    def similar_records(self) -> dict[bytes, Entry]:
        in_map = self.batch is not None
        return self.scope.claims.similar_records(self.spec.name, self.call, in_map=in_map)

    def with_inner_steps(self) -> list[Step]:
        """It and the steps inside it that can advance, at any depth."""
        steps = [self]
        with self.scope.attempt.lock:
            for step in steps:
                steps += step.inner.active if step.inner else ()
        return steps

    def emit(
        self, kind: EventKind, ending: Ending | None = None, to: tuple[Listener, ...] = ()
    ) -> None:
        if listeners := to or self.scope.attempt.listeners:
            value, error = ending or (None, None)
            asked = tuple(interrupts_of(self.asks))
            call = self.path(), self.tries + 1, self.args, self.kwargs
            cached = "cached" in (self.detail or ())
            event = Event(kind, *call, value, error, asked, self.site, cached)
            for listener in listeners:
                listener(event)

    # While it is called

    def become_root(self, entry: Entry | None) -> None:
        """The call of the flow is the run's, and so has no start in the journal."""
        self.is_root, self.began = True, -1
        self.entry, self.tries = entry, entry.tries if entry else 0

    def note_site(self) -> None:
        """Call this on the caller's thread. It is slow, so only some steps have it done."""
        self.site = self.site or call_site()

    def replace_spec(self, spec: Spec) -> None:
        self.spec = spec

    def take_fingerprint(self, rules: Fingerprints) -> None:
        self.call = rules.identify(self)
        if self.reading is not None:
            self.reading.conclude()

    def watch_arguments(self, reading: ArgumentReading) -> None:
        self.reading = reading

    def watch_globals(self, check: Callable[[Step], None]) -> None:
        self.check_globals = check
        self.note_site()

    def track_changes(self, changes: ArgumentChanges | None) -> None:
        self.changes = changes

    def identify(self, key: bytes, entry: Entry | None) -> None:
        """Take its key, and what the journal says of it."""
        self.key, self.number = key, self.scope.attempt.next_number()
        if entry is not None:
            self.entry, self.began, self.preview = entry, entry.began, entry.first.args or ""
            self.scope.attempt.note_replaying(self.timed_from)

    @property
    def runs_again(self) -> bool:
        """A branch does so despite its record, unless it is a coroutine that was cancelled."""
        was_cancelled = self.entry is not None and self.entry.cancel is not None
        return self.spec.is_branch and not (self.spec.is_async and was_cancelled)

    def resume_from(self, entry: Entry) -> None:
        self.tries, self.armed = entry.tries, entry.armed
        if (last := entry.last) is not None and not self.runs_again:
            self.seq = last.seq

    def keep_place(self, place: int) -> None:
        """Its scope gets no result from after this place in the journal before it has ended."""
        self.place = place
        if self.scope.gate is not None:
            self.scope.gate.reserve(self)

    def leave_unrecorded(self) -> None:
        self.call = None

    def keep_records(self) -> None:
        """Have the journal in memory take all that is recorded inside it."""
        self.kept = True

    def replay(self, ending: Ending) -> None:
        """Take an ending from the journal."""
        self.ending = ending
        self.emit("replayed", ending)

    def bypass_gate(self) -> None:
        """Its caller blocks the loop that the gate needs."""
        self.gated = False

    # Its records

    def note(self, name: str, value: Any) -> None:
        """Add to the detail of its next record."""
        self.detail = {**(self.detail or {}), name: value}

    def record_start(self) -> None:
        """Put a new step in the journal. Its body has not yet changed any argument."""
        scope = self.scope
        self.preview = "" if self.call is None else self.call.preview()
        if scope.identity is not None:
            scope.identity.annotate(self)
        self.began = scope.attempt.writer.add_start(self.key, self._first_record)
        if scope.keeps_records:
            scope.attempt.journal.apply(self._first_record(self.began))

    def record(
        self,
        kind: int,
        value: bytes | None = None,
        preview: str | None = None,
        at: float | None = None,
        detail: dict[str, Any] | None = None,
    ) -> Record:
        """Add a record of it to the journal."""
        scope, writer = self.scope, self.scope.attempt.writer
        seq, took = writer.next_seq(), (at or clock.current.monotonic()) - self.timed_from
        ends = kind in _ENDS
        if ends and self.place:  # A retry of its caller replays it in that turn too.
            seq = self.place
        if self.moment:
            self.note("moment", self.moment)
        if ends and writer.take_back_start(self.key):
            record = self._first_record(seq, kind, value, preview, took)
        else:
            detail = self.detail if ends else detail
            record = Record(
                seq=seq,
                kind=kind,
                step=self.key,
                scope=scope.key,
                at=self.started,
                value=value,
                preview=preview,
                took=took,
                tries=self.tries or None,
                detail=json.dumps(detail) if detail else None,
            )
        if self.changes is not None and (ends or kind == records.RETRIED):
            record = self.changes.add_to(record)
        if scope.keeps_records:
            scope.attempt.journal.apply(record)
        writer.add(record)
        if self.armed is not None and kind in (records.FAILED, records.RETRIED):
            self.arm()  # The try timed out, so its body may yet have taken effect.
        return record

    def _first_record(
        self,
        seq: int,
        kind: int = records.STARTED,
        value: bytes | None = None,
        preview: str | None = None,
        took: float | None = None,
    ) -> Record:
        call = self.call.digest + self.call.hints if self.call else b""
        detail = json.dumps(self.detail) if self.detail else None
        return records.as_record((
            seq, kind, self.key, self.scope.key, self.started, self.spec.name, call, self.preview,
            self.began, self.batch, value, preview, took, self.tries or None, detail, None,
        ))  # fmt: skip

    def arm(self) -> None:
        """Record that its body, which is `at_most_once`, may be running."""
        self.armed = self.record(records.ARMED).seq

    def disarm(self) -> None:
        self.armed = None

    # While it runs

    def meet_loop(self, token: object) -> None:
        self.loop_token = token

    def blocks_loop(self, host: Host) -> bool:
        """Whether this host runs it on the thread of an event loop, which stands still for it."""
        return host.loop is None and self.loop_token is not None

    def substitute(self, stand_ins: Mapping[int, object]) -> None:
        """Give its body other objects in the place of the arguments that have these ids."""
        self.args = tuple(stand_ins.get(id(arg), arg) for arg in self.args)
        self.kwargs = {name: stand_ins.get(id(arg), arg) for name, arg in self.kwargs.items()}

    def begin_try(self, inner: Scope) -> None:
        self.inner, self.asks = inner, None

    def invoke(self) -> Any:
        return self.spec.fn(*self.args, **self.kwargs)

    def note_moment(self, moment: float) -> None:
        self.moment = max(self.moment, moment)

    def count_failed_try(self) -> None:
        self.tries += 1

    def pause_for(self, asks: list[Ask]) -> None:
        self.asks = asks

    def leave_body(self) -> Scope | None:
        """Its last try is over. This gives that try's scope."""
        # Its context holds that scope, which holds it: only the garbage collector could free that.
        inner, self.inner, self.context = self.inner, None, _SPENT
        if self.state is CANCELLED and inner is not None:
            inner.note_try_over()
        return inner

    def end(self, ending: Ending, seq: int) -> None:
        self.move(ENDED)
        self.ending, self.seq = ending, self.place or seq

    def release(self) -> None:
        """Its ending is as durable as it has to be."""
        if self.state is ENDED:
            if self.scope.attempt.listeners:
                self.emit("ended", self.ending)
            self.scope.release(self)

    # For its caller

    def note_awaited(self) -> None:
        self.is_awaited = True

    def note_seen(self, calls: int | None) -> None:
        """Its scope saw how it ended after so many calls. With None, that has yet to happen."""
        self.seen_at = calls

    def take(self) -> Ending | None:
        """Show the scope how the step ended, once the signal is set. None: it was cancelled."""
        scope, ending = self.scope, self.ending
        if self.state is SETTLED and ending is not None:
            if self.seen_at is None:
                self.seen_at = scope.calls
            if self.moment and not self.is_root:
                scope.step.note_moment(self.moment)
            return ending
        if self.state is PAUSED:
            scope.pause()
        elif isinstance(scope.attempt.error, KeyboardInterrupt | SystemExit):
            return Ending(error=scope.attempt.error)
        return Ending(error=Pause(interrupts_of(self.asks))) if scope.paused else None
