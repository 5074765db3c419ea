"""One call of a task, from the call to the moment when its scope has the result."""

from __future__ import annotations

import contextvars
import enum
from typing import TYPE_CHECKING, Any

from flowfn._codec.calls import Call
from flowfn._concurrency.signal import Signal
from flowfn._engine.host import Ending, Pause
from flowfn._engine.journal import Entry, describe_call
from flowfn._engine.spec import Spec
from flowfn._model import clock
from flowfn._model.events import Event, EventKind, Frame
from flowfn._model.policies import OnMismatch
from flowfn._model.tracebacks import call_site

if TYPE_CHECKING:
    from flowfn._engine.changes import Changes
    from flowfn._engine.scope import Scope
    from flowfn._engine.tracking.module_state import Watch
    from flowfn._engine.tracking.reading import Reading
    from flowfn._engine.waits import Ask


class State(enum.IntEnum):
    HELD = enum.auto()  # It has no record, and another call may still claim a similar one.
    AWAITING_CANCEL = enum.auto()  # Its record says that it was cancelled.
    RUNNING = enum.auto()  # Or about to.
    ENDED = enum.auto()  # Its record is on the way to the disk.
    READY = enum.auto()  # At the gate.
    PAUSED = enum.auto()
    SETTLED = enum.auto()
    CANCELLED = enum.auto()


# Looking these up on the class costs a noticeable part of a step.
HELD, AWAITING_CANCEL, RUNNING, ENDED, READY, PAUSED, SETTLED, CANCELLED = State


class Step(Signal):
    """As a signal, it is set when there is nothing more to wait for in this attempt."""

    __slots__ = (
        "args",
        "armed",
        "asks",
        "batch",
        "began",
        "call",
        "changes",
        "context",
        "detail",
        "ending",
        "entry",
        "gated",
        "globals",
        "inner",
        "kept",
        "key",
        "kwargs",
        "moment",
        "number",
        "place",
        "preview",
        "reading",
        "scope",
        "seen_at",
        "seq",
        "site",
        "spec",
        "started",
        "state",
        "timed_from",
        "tries",
    )

    def __init__(
        self, scope: Scope, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.is_set = False
        self._callbacks = []
        self.scope = scope
        self.spec = spec
        self.args = args
        self.kwargs = kwargs
        self.context = contextvars.copy_context()
        self.state = HELD
        self.started = clock.current.now()
        self.timed_from = clock.current.monotonic()
        self.gated = not spec.inline or spec.is_async
        # A scope that can be retried replays its records within the attempt, so they are kept.
        self.kept: bool = scope.keeps_records or bool(spec.retries)
        self.key = b""
        self.call: Call | None = None
        self.changes: Changes | None = None  # While it has a claim on arguments that it changes.
        self.reading: Reading | None = None  # Of its arguments, unless all are short scalars.
        self.globals: Watch | None = None  # Those that its task may change.
        self.preview = ""
        self.entry: Entry | None = None
        self.detail: dict[str, Any] | None = None
        self.batch: int | None = None
        self.site: tuple[str, int] | None = None
        self.number = self.began = self.seq = self.tries = 0
        self.moment = 0.0  # When the latest answer, message or timer that it has had came.
        self.armed: int | None = None  # Its ARMED record, while the fate of its body is unknown.
        self.ending: Ending | None = None
        self.seen_at: int | None = None  # How many calls its scope had made on seeing it end.
        self.inner: Scope | None = None
        self.asks: list[Ask] | None = None
        self.place: Any = None  # The runner's note of where it runs.

    @property
    def id(self) -> str:
        return self.scope.attempt.journal.step_id(self.key)

    @property
    def is_root(self) -> bool:
        return self.scope is self.scope.attempt.top

    @property
    def on_mismatch(self) -> OnMismatch | None:
        scope = self.scope
        return self.spec.on_mismatch or scope.attempt.settings.on_mismatch or scope.on_mismatch

    def invoke(self) -> Any:
        return self.spec.fn(*self.args, **self.kwargs)

    def describe(self) -> str:
        shown = self.preview or (self.call.preview() if self.call else "")
        return describe_call(self.spec.name, shown)

    def about(self) -> str:
        """How a message about it begins."""
        return f"{self.scope.attempt.about}, step {self.describe()}"

    def user_site(self) -> tuple[str, int] | None:
        """The user's line that called it, or else the nearest that is known."""
        code = getattr(self.spec.fn, "__code__", None)
        return self.site or call_site() or (code and (code.co_filename, code.co_firstlineno))

    def note(self, name: str, value: Any) -> None:
        """Add to the detail of its next record."""
        self.detail = {**(self.detail or {}), name: value}

    def path(self) -> tuple[Frame, ...]:
        frames, step = [], self
        while not step.is_root:
            frames.append(Frame(step.spec.label, step.id, step.spec.tag))
            step = step.scope.step
        return tuple(reversed(frames))

    def emit(self, kind: EventKind, ending: Ending | None = None) -> None:
        if listeners := self.scope.attempt.listeners:
            value, error = ending or (None, None)
            asked = tuple(ask.interrupt for ask in self.asks or () if ask.interrupt)
            call = self.path(), self.tries + 1, self.args, self.kwargs
            cached = "cached" in (self.detail or ())
            event = Event(kind, *call, value, error, asked, self.site, cached)
            for listener in listeners:
                listener(event)

    def take(self) -> Ending | None:
        """Show the scope how the step ended, once the signal is set. None: it was cancelled."""
        scope, ending = self.scope, self.ending
        if self.state is SETTLED and ending is not None:
            if self.seen_at is None:
                self.seen_at = scope.calls
            if self.moment and not self.is_root:
                scope.step.moment = max(scope.step.moment, self.moment)
            return ending
        if self.state is PAUSED:
            scope.pause()
        elif isinstance(scope.attempt.error, KeyboardInterrupt | SystemExit):
            return Ending(error=scope.attempt.error)
        return Ending(error=Pause()) if scope.paused else None
