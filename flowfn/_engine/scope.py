"""One try of the body of a flow or task, and the steps that it calls.

A scope owns its steps' states. All of it runs under the attempt's lock, and none of it waits.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

from flowfn._concurrency import crew, forks
from flowfn._concurrency.signal import Signal
from flowfn._engine import mismatch, replay, skips
from flowfn._engine.claims import Claims
from flowfn._engine.gate import Gate
from flowfn._engine.host import Host, Pause
from flowfn._engine.identity import Identity
from flowfn._engine.objects import Objects
from flowfn._engine.spec import Spec
from flowfn._engine.step import (
    AWAITING_CANCEL,
    CANCELLED,
    HELD,
    PAUSED,
    READY,
    RUNNING,
    SETTLED,
    State,
    Step,
)
from flowfn._model import clock, records
from flowfn._model.errors import LimitExceeded, UsageError
from flowfn._model.policies import OnMismatch
from flowfn._model.tracebacks import call_site

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt
    from flowfn._engine.waits import Ask

_log = logging.getLogger("flowfn")

P = ParamSpec("P")
T = TypeVar("T")

MAX_DEPTH = 200
_HELD_UP, _HOLDUPS_SHOWN = "held up", 5

current_scope: ContextVar[Scope | None] = ContextVar("flowfn_scope", default=None)
feeding: ContextVar[Step | None] = ContextVar("flowfn_feeding", default=None)
"""The stand-in of the map whose iterable this code belongs to."""
# A forked child has none of the attempt's threads, and must not write under its lease.
forks.in_child(lambda: current_scope.set(None))


class Scope:
    step: Step
    """Whose body this is. The attempt's top scope, which calls the flow, has none."""

    __slots__ = (
        "_claims",
        "_identity",
        "_quiet",
        "_was_quiet",
        "abandoned",
        "active",
        "asks",
        "attempt",
        "calls",
        "closed",
        "cut_short",
        "depth",
        "gate",
        "has_called",
        "held",
        "host",
        "idle",
        "keeps_records",
        "key",
        "lane",
        "loose_ends",
        "memo",
        "on_mismatch",
        "parked",
        "paused",
        "resources",
        "returned",
        "seconds_saved",
        "setbacks",
        "step",
        "stop",
        "thread",
        "unrecorded_cancels",
    )  # fmt: skip

    def __init__(self, attempt: Attempt, step: Step | None, host: Host) -> None:
        self.attempt = attempt
        self.host = host
        self.resources: Any  # The nearest flow's, as `on_mismatch` is.
        self.on_mismatch: OnMismatch | None
        self.depth: int
        if step is None:
            self.key, self.keeps_records, self.depth = records.TOP, False, 0
            self.resources, self.on_mismatch = attempt.settings.resources, None
        else:
            outer, self.step = step.scope, step
            self.key, self.keeps_records, self.depth = step.key, step.kept, outer.depth + 1
            self.resources, self.on_mismatch = outer.resources, outer.on_mismatch
        self.thread: int | None = threading.get_ident()  # None once several threads have called.
        self.calls = 0
        self.loose_ends = 0  # Cancelled bodies and callbacks that must end before the scope does.
        self.seconds_saved = 0.0  # How long the steps that it replayed took live.
        self.paused = False  # It starts no new task, and its result is ignored.
        self.abandoned = False  # It was cancelled, timed out or lost its attempt.
        self.cut_short = False  # A pause made a task group cancel its other branches.
        self.has_called = self.returned = self.closed = self._was_quiet = False
        self.active: dict[Step, None] = {}  # The steps that can advance.
        self.held: dict[Step, None] = {}
        self.parked: dict[Step, None] = {}  # The steps that have paused.
        self.setbacks: list[Step] = []  # The steps that failed or were cancelled.
        self.asks: list[Ask] = []
        self.memo: dict[Any, Any] = {}  # Use `local`.
        self.stop = Signal()  # Set to cancel the body.
        self.idle: Signal | None = None
        self.gate: Gate | None = None
        self.lane: Any = None  # The runner's queue for it.
        self._claims: Claims | None = None
        self._identity: Identity | Objects | None = None
        self._quiet: crew.Timer | None = None
        self.unrecorded_cancels: list[tuple[Step, float]] = []

    @property
    def claims(self) -> Claims:
        """Most bodies call no step, so this and `identity` are made on demand."""
        if self._claims is None:
            with self.attempt.lock:
                self._claims = self._claims or Claims(self.attempt, self.key)
        return self._claims

    @property
    def identity(self) -> Identity | Objects:
        if self._identity is None:
            with self.attempt.lock:
                rules = Objects if self.attempt.format == 1 else Identity
                self._identity = self._identity or rules(self)
        return self._identity

    def local(self, kind: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """A feature's state for this scope: its one `kind(*args)`, made when first asked for."""
        found: T | None = self.memo.get(kind)
        return self.memo.setdefault(kind, kind(*args, **kwargs)) if found is None else found

    def local_if_made(self, kind: Callable[..., T]) -> T | None:
        return self.memo.get(kind)

    # Calls

    def call(
        self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], batch: int | None = None
    ) -> Step:
        """Start a step: replay it, hold it or have it run."""
        step = self.prepare(spec, args, kwargs, batch)
        with self.attempt.lock:
            self.admit(step)
            if spec.claim is not None:
                step.changes = spec.claim(step)
            claims = self._claims or self.claims
            claims.identify(step)
            if step.entry is not None:
                replay.resume(step, step.entry)
            elif self.paused:
                self.unwind()
            elif claims.unclaimed and self._must_hold(step):
                step.site = call_site()
                self.held[step] = None
            else:
                if claims.unclaimed and spec.has_effects:
                    skips.before_new_call(step)
                self.launch(step)
            if self.held or self.parked:
                self._go_on()
        return step

    def prepare(
        self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], batch: int | None = None
    ) -> Step:
        """Take the fingerprint. That may be slow, so it is done outside the lock."""
        if self.depth > MAX_DEPTH:  # The flow itself is at depth 1.
            raise LimitExceeded(
                f"{self.step.about()}: tasks are nested more than {MAX_DEPTH} deep. Turn the "
                "recursion into a loop."
            )
        step = Step(self, spec, args, kwargs)
        if batch is not None:
            step.batch, step.gated = batch, False
        if self.attempt.listeners:
            step.site = call_site()
        if self.keeps_records or self.attempt.stores:
            step.call = (self._identity or self.identity).identify(step)
            if step.reading is not None:
                step.reading.conclude()
        return step

    def admit(self, step: Step) -> None:
        if self.closed or self.abandoned:
            if self.returned and not self.paused:
                raise UsageError(
                    f"{step.describe()} was called after {self.step.describe()}, in which its "
                    "branch was started, had ended. Wait for the branch before returning."
                )
            raise Pause
        if self.gate is None and self.host.loop is not None:
            self.gate = Gate(self, self.host.loop)
        if self.thread != threading.get_ident():
            self.thread = None
        if step.batch is None and (stand_in := feeding.get()) is not None:
            self.active.pop(stand_in, None)  # Its map now waits for this step, which may pause.
        if self.unrecorded_cancels:
            self.record_cancels()
        if step.batch is None and step.spec.has_effects:
            self.calls += 1
        step.number = self.attempt.next_number()
        self.has_called, self._was_quiet = True, False

    def unordered_branch(self) -> tuple[object, int] | None:
        """The calling branch and the moment, if branches here run in no fixed order."""
        if self.gate is not None:
            branch = self.gate.loop.unordered_task()
            return None if branch is None else (branch, self.gate.passed)
        return None if self.thread is not None else (threading.get_ident(), 0)

    def _must_hold(self, step: Step) -> bool:
        choice = step.on_mismatch or ("error" if step.batch is None else "run")
        return choice == "error" and bool(self.claims.rivals(step))

    def _go_on(self) -> None:
        while self.held and not self.paused:
            step = next(iter(self.held))
            if self.claims.rivals(step):
                break
            self.launch(step)
        self.nudge()

    def begin(self, step: Step) -> None:
        """Put a new step in the journal. Its body has not yet changed any argument."""
        step.preview = "" if step.call is None else step.call.preview()
        if self._identity is not None:
            self._identity.annotate(step)
        self.attempt.writer.begin(step)

    # A step's states

    def move(self, step: Step, state: State) -> None:
        if step.state is PAUSED:
            del self.parked[step]
        elif self.held and step.state is HELD:
            self.held.pop(step, None)
        step.state = state
        if state < PAUSED:
            self.active[step] = None
        else:
            self.active.pop(step, None)
            if state is PAUSED:
                self.parked[step] = None

    def launch(self, step: Step) -> None:
        if not step.began:
            self.begin(step)
        self.move(step, RUNNING)
        self.attempt.runner.launch(step)

    def release(self, step: Step) -> None:
        """Let the scope have a step's ending, which is as durable as it has to be."""
        if step.state > READY:
            return
        if self.gate is not None and step.gated:
            self.move(step, READY)
            self.gate.add(step)
        else:
            self.settle(step)
            self.nudge()

    def settle(self, step: Step) -> None:
        if step.changes is not None and not step.changes.put_back():
            return
        self.move(step, SETTLED)
        if step.ending is not None and step.ending.error is not None:
            self.setbacks.append(step)
        if self.attempt.mail.held:
            self.attempt.mail.note_end(step)
        step.set()

    def park(self, step: Step) -> None:
        self.move(step, PAUSED)
        step.emit("paused")
        if not step.gated:
            step.set()
        self.nudge()

    def cancel(self, step: Step, *, has_lost: bool = False) -> bool:
        """The loser of a race may have ended too, and must not keep a message for that."""
        with self.attempt.lock:
            owes = has_lost and step.seen_at is None and step.key in self.attempt.mail.held
            if step.state >= SETTLED and not owes:
                return step.state is CANCELLED
            if (self.paused or self.closed) and step.state is not AWAITING_CANCEL:
                # A step in flight is shielded from the cancellations that a pause causes.
                return True
            if step.state is not HELD:
                if step.state is not AWAITING_CANCEL:
                    self.unrecorded_cancels.append((step, clock.current.monotonic()))
                else:
                    self.setbacks.append(step)
                step.seen_at = self.calls
                step.emit("cancelled")
            self.drop(step)
            self.nudge()
        return True

    def record_cancels(self) -> None:
        """The scope goes on, so no failure or shutdown was behind its cancellations."""
        for step, at in self.unrecorded_cancels:
            self.attempt.record_cancel(step, at)
            self.setbacks.append(step)
        self.unrecorded_cancels.clear()

    def drop(self, step: Step) -> None:
        """Stop caring about a step, and record nothing of it."""
        self.move(step, CANCELLED)
        self.attempt.mail.note_end(step)
        if step.inner is not None:
            step.inner.abandon()
        step.set()

    def block_on(self, step: Step, *, blocks_loop: bool) -> None:
        """A thread is about to wait for a step, and can do nothing else meanwhile."""
        with self.attempt.lock:
            step.gated = step.gated and not blocks_loop
            is_only_branch = self.gate is None and self.thread == threading.get_ident()
            if step.state is HELD and (blocks_loop or is_only_branch):
                self.give_up_holding(step)
            elif step.state is READY and not step.gated:
                self.settle(step)
            elif step.state is PAUSED and not step.gated:
                step.set()

    def give_up_holding(self, step: Step) -> None:
        if rivals := self.claims.rivals(step):
            self.refuse(step, mismatch.changed_call(step, rivals.values()))
        elif self.paused:
            self.park(step)
        else:
            self.launch(step)

    def refuse(self, step: Step, error: Exception) -> None:
        self.attempt.drain(error, self)
        self.park(step)

    # The scope's own state

    def pause(self) -> None:
        with self.attempt.lock:
            if not self.paused:
                self.paused = True
                self.nudge()

    def unwind(self) -> NoReturn:
        """Raise the pause in the calling branch."""
        if self.gate is not None and not self.cut_short:
            self.gate.loop.if_in_task_group(self._note_cut_short)
        raise Pause

    def _note_cut_short(self) -> None:
        with self.attempt.lock:
            self.cut_short = True
            self.nudge()

    def halt(self, error: Exception) -> NoReturn:
        """Stop the attempt with an error that the flow cannot catch."""
        self.attempt.drain(error, self)
        raise Pause

    def abandon(self) -> None:
        self.paused = self.abandoned = True
        for step in [*self.active, *self.held, *self.parked]:
            self.drop(step)
        self.stop.set()
        self.nudge()

    def count_loose_end(self, change: int) -> None:
        """The attempt waits for it too, as it does not wait for a sync body that it abandons."""
        top = self.attempt.top
        with self.attempt.lock:
            self.loose_ends += change
            top.loose_ends += change
            if self.idle is not None and not self.loose_ends:
                self.nudge()
            if top.idle is not None and not top.loose_ends:
                top.nudge()

    def nudge(self) -> None:
        # An aborted attempt must not need its gates: a Ctrl-C may have cut a turn short.
        if self.gate is not None and not self.closed and not self.attempt.top.abandoned:
            self.gate.nudge()
        elif self.idle is not None or self.held or self.parked or self._quiet:
            self.review()

    def review(self) -> None:
        """Decide what happens when no step can advance. Branches have had their turns by now."""
        if self._quiet is not None:
            self._quiet.cancel()
            self._quiet = None
        if self.active:
            if (self.parked or self.paused or self.closed) and _HELD_UP not in self.memo:
                self._quiet = crew.after(self.attempt.settings.quiet_seconds, self._name_holdups)
            return
        if self._may_yet_claim():
            self._quiet = crew.after(self.attempt.settings.quiet_seconds, self._end_quiet)
            return
        for step in list(self.held):
            self.give_up_holding(step)
        if self.active:
            return
        if self.parked and self.gate is not None and not self.paused:
            self.paused = True
            if self.gate.loop.cancels_once:  # Otherwise no cleanup could await anything.
                self.stop.set()
            self.gate.nudge()
            return
        for step in list(self.parked):
            step.set()
        if self.idle is not None:
            if not self.loose_ends:
                self.idle.set()
        elif self.paused and self.gate is not None and not (self.closed or self.stop.is_set):
            # The body may be cleaning up, or be waiting in vain for a branch that has paused.
            self._quiet = crew.after(self.attempt.settings.quiet_seconds, self.stop.set)
            self.gate.loop.stop_when_stuck(self)

    def _name_holdups(self) -> None:
        """A slow step cannot be told from one that waits for the code that has stopped."""
        with self.attempt.lock:
            if not self.active or _HELD_UP in self.memo:
                return
            self.memo[_HELD_UP], names = True, []
            for step in islice(self.active, _HOLDUPS_SHOWN):
                while step.inner is not None and step.inner.active:
                    step = next(iter(step.inner.active))
                names.append(step.describe())
            names += ["..."] * (len(self.active) > _HOLDUPS_SHOWN)
        _log.warning(
            "%s cannot %s until these tasks have ended: %s. One that waits for the code that has "
            "stopped, as on a queue, never will: pass a task its work as arguments.",
            *(self.attempt.about, "fail" if self.closed else "pause", ", ".join(names)),
        )

    def _may_yet_claim(self) -> bool:
        """Whether to wait for a branch that is slow outside its steps."""
        if self._was_quiet or self.abandoned or self.cut_short or self.attempt.error is not None:
            return False
        if self.held:
            return True
        pausing = self.paused or bool(self.parked)
        if self.gate is None or not pausing or self.closed or self.attempt.draining:
            return False
        return self.claims.expects_more() or any(ask.rivals() for ask in self.asks)

    def _end_quiet(self) -> None:
        with self.attempt.lock:
            self._was_quiet = not self.active
            self.nudge()
