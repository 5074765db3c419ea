"""A scope: one try of the body of a flow or task, and the steps that it calls.

Theory of operation. A scope has two states, which change apart from each other. Its `Phase` says
how far its body is, and its `Course` says whether it is still after a result:

    OPEN -> RETURNED -> DONE            GOING -> PAUSING -> CUT_SHORT -> ABANDONED
    OPEN -> CLOSED                      (any of these may be skipped)

It sorts its steps into `active`, `held` and `parked`, and reacts to these inputs:

    a call              `admit`, then `launch`, `hold`, `await_cancel` or `release`
    a step has ended    `release`, or `park` if it has paused
    a cancellation      `cancel`
    a pause             `pause` and `unwind`, or `halt` and `abandon` from further out
    the body has ended  `end_body`, `when_idle` and `close`, which `closing.py` calls in turn
    a timer             `time_out`, and the end of the quiet time

After each, `nudge` has `review` decide what follows if no step can advance. Under an event loop
the gate first gives the body's branches their turns, as they may yet call more.

Only a scope's own methods assign to its fields. They run under the attempt's lock, and never wait.
Those that are called from outside the engine take the lock themselves.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from flowfn._concurrency import background, forks
from flowfn._concurrency.signal import Signal
from flowfn._engine import mismatch
from flowfn._engine.claims import Claims
from flowfn._engine.gate import Gate
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.journal import Entry
from flowfn._engine.spec import BUILT_IN, UNDO
from flowfn._engine.step import (
    AWAITING_CANCEL,
    CANCELLED,
    HELD,
    PAUSED,
    READY,
    RUNNING,
    SETTLED,
    Ask,
    Fingerprints,
    State,
    Step,
    interrupts_of,
)
from flowfn._model import clock, records
from flowfn._model.errors import UsageError
from flowfn._model.log import log
from flowfn._model.policies import OnMismatch
from flowfn._model.typevars import P, T

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt


class Phase(enum.IntEnum):
    OPEN = enum.auto()  # Its body runs, or has paused while some of its steps still run.
    RETURNED = enum.auto()  # Its body has returned. Its steps and branches may still go on.
    DONE = enum.auto()  # They have ended too.
    CLOSED = enum.auto()  # Its body has failed, or has paused and its steps have ended.


class Course(enum.IntEnum):
    GOING = enum.auto()
    PAUSING = enum.auto()  # It starts no new task, and its result is ignored.
    CUT_SHORT = enum.auto()  # The pause has made a task group cancel its other branches.
    ABANDONED = enum.auto()  # It was cancelled, timed out or lost its attempt.


OPEN, RETURNED, DONE, CLOSED = Phase
GOING, PAUSING, CUT_SHORT, ABANDONED = Course

PHASES: dict[Phase, set[Phase]] = {
    OPEN: {RETURNED, DONE, CLOSED},  # A body that called no step is done at once.
    RETURNED: {DONE},
    DONE: set(),
    CLOSED: set(),
}
COURSES: dict[Course, set[Course]] = {
    GOING: {PAUSING, CUT_SHORT, ABANDONED},
    PAUSING: {CUT_SHORT, ABANDONED},
    CUT_SHORT: {ABANDONED},
    ABANDONED: set(),
}


_HOLDUPS_SHOWN = 5

current_scope: ContextVar[Scope | None] = ContextVar("flowfn_scope", default=None)
feeding: ContextVar[Step | None] = ContextVar("flowfn_feeding", default=None)
"""The stand-in of the map whose iterable this code belongs to."""
# A forked child has none of the attempt's threads, and must not write under its lease.
forks.in_child(lambda: current_scope.set(None))


class MessageUse:
    """What a scope has done that decides which messages its steps keep."""

    def __init__(self) -> None:
        self.holders: dict[Step, bool] = {}  # Those that ended, and whether each has lost a race.
        self.last_work = 0  # Where the latest other task that ended began.


class BodyWatch:
    """When a scope's body begins, and when all code inside it is over. Few scopes have one."""

    def __init__(self) -> None:
        self.begun = Signal()
        self.stragglers: list[Signal] = []

    def when_over(self, callback: Callable[[], None]) -> bool:
        """Call back once its stragglers have ended. True if that is yet to come."""
        while self.stragglers:
            if not (ended := self.stragglers.pop()).is_set:
                ended.on_set(lambda: self.when_over(callback))
                return True
        callback()
        return False


class _TryOver(Signal):
    """Set when the try of a step that was dropped has come to its end."""


class _HoldupsNamed:
    """Marks a scope that has said which tasks keep it from ending."""


class Scope:
    step: Step
    """Whose body this is. The attempt's top scope, which calls the flow, has none."""

    __slots__ = (
        "_barred", "_claims", "_idle", "_locals", "_quiet", "_unwoken", "_was_quiet", "active",
        "asks", "attempt", "calls", "course", "depth", "failed_or_cancelled", "gate", "has_called",
        "held", "host", "identity", "keeps_records", "key", "on_mismatch", "parked",
        "pending_cleanups", "phase", "resources", "seconds_saved", "step", "stop", "thread",
        "timeout", "unrecorded_cancels",
    )  # fmt: skip

    def __init__(self, attempt: Attempt, step: Step | None, host: Host) -> None:
        self.attempt = attempt
        self.host = host
        self.phase = OPEN
        self.course = GOING
        self.resources: Any  # The nearest flow's, as `on_mismatch` is.
        self.on_mismatch: OnMismatch | None
        self.depth: int
        if step is None:
            self.key, self.keeps_records, self.depth, self.timeout = records.TOP, False, 0, None
            self.resources, self.on_mismatch = attempt.settings.resources, None
        else:
            outer, self.step, self.timeout = step.scope, step, step.spec.timeout
            self.key, self.keeps_records, self.depth = step.key, step.kept, outer.depth + 1
            self.resources, self.on_mismatch = outer.resources, outer.on_mismatch
        self.thread: int | None = threading.get_ident()  # None once several threads have called.
        self.stop = Signal()  # Set to cancel the body.

        # Its steps
        self.has_called = False
        self._barred: str | None = None  # Why it may call none.
        self.calls = 0  # Of tasks that have effects.
        self.active: dict[Step, None] = {}  # Those that can advance.
        self.held: dict[Step, None] = {}
        self.parked: dict[Step, None] = {}  # Those that have paused.
        self._unwoken: list[Step] = []  # Those of them whose callers may not know yet.
        self.failed_or_cancelled: list[Step] = []
        self.unrecorded_cancels: list[tuple[Step, float]] = []
        self.asks: list[Ask] = []
        self.seconds_saved = 0.0  # How long those that it replayed took live.

        # What it waits for
        self.pending_cleanups = 0  # Cancelled bodies and callbacks, which must end before it does.
        self._idle: Signal | None = None
        self._quiet: background.Timer | None = None
        self._was_quiet = False  # Whether the quiet time has passed since its last call.

        # Most bodies call no step, so these are made on demand.
        self.gate: Gate[Step] | None = None
        self.identity: Fingerprints | None = None
        self._claims: Claims | None = None
        self._locals: dict[object, Any] = {}

    def _enter(self, phase: Phase) -> None:
        if phase not in PHASES[self.phase]:
            raise AssertionError(f"A scope cannot go from {self.phase!r} to {phase!r}.")
        self.phase = phase

    def _turn(self, course: Course) -> None:
        """Several causes may meet, so a course that it has reached or passed changes nothing."""
        if course in COURSES[self.course]:
            self.course = course

    @property
    def closed(self) -> bool:
        return self.phase >= DONE

    @property
    def paused(self) -> bool:
        return self.course is not GOING

    @property
    def abandoned(self) -> bool:
        return self.course is ABANDONED

    # What it keeps

    @property
    def label(self) -> str:
        return self.step.spec.label

    @property
    def claims(self) -> Claims:
        if self._claims is None:
            attempt = self.attempt
            with attempt.lock:
                self._claims = self._claims or Claims(
                    self.key, attempt.journal, attempt.mail, attempt.writer
                )
        return self._claims

    def retire_records(self, is_retired: Callable[[Entry], bool]) -> None:
        """Keep these of its unclaimed records from all calls."""
        with self.attempt.lock:
            keys = [key for key, entry in self.claims.unclaimed.items() if is_retired(entry)]
            self.claims.retire(keys)

    def unclaimed_records(self) -> list[Entry]:
        with self.attempt.lock:
            return list(self.claims.unclaimed.values())

    def make_identity(self, rules: Callable[[Scope], Fingerprints]) -> Fingerprints:
        with self.attempt.lock:
            self.identity = self.identity or rules(self)
        return self.identity

    def local(self, kind: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """A feature's state for this scope: its one `kind(*args)`, made when first asked for."""
        found: T | None = self._locals.get(kind)
        return self._locals.setdefault(kind, kind(*args, **kwargs)) if found is None else found

    def local_if_made(self, kind: Callable[..., T]) -> T | None:
        return self._locals.get(kind)

    def provide(self, resources: object) -> None:
        self.resources = resources

    def choose_on_mismatch(self, choice: OnMismatch) -> None:
        self.on_mismatch = choice

    def adopt_thread(self) -> None:
        """Its body runs on the calling thread, and not on the one that began the try."""
        self.thread = threading.get_ident()

    def note_begun(self) -> None:
        if (watch := self.local_if_made(BodyWatch)) is not None:
            watch.begun.set()

    def outlived_by(self, ended: Signal) -> None:
        """Code that cannot be stopped may go on inside it, until this signal."""
        scope = self
        while scope.depth and not ended.is_set:
            if (watch := scope.local_if_made(BodyWatch)) is not None:
                watch.stragglers.append(ended)
            scope = scope.step.scope

    def note_try_over(self) -> None:
        self.local(_TryOver).set()

    # Calls

    def bar_calls(self, reason: str) -> None:
        self._barred = reason

    def admit(self, step: Step) -> None:
        """Count a call, or raise if the scope takes no more."""
        if self._barred is not None:
            raise UsageError(f"{step.spec.label}() was called in {self.label}(), {self._barred}.")
        if self.phase >= DONE or self.course is ABANDONED:
            if self.phase is DONE and self.course is GOING:
                raise UsageError(
                    f"{step.describe()} was called after {self.step.describe()}, in which its "
                    "branch was started, had ended. Wait for the branch before returning."
                )
            raise Pause
        if self.gate is None and (loop := self.host.loop) is not None:
            lock, unclaimed = self.attempt.lock, self.claims.unclaimed
            self.gate = Gate(loop, lock, unclaimed, settle=self.settle, review=self.review)
        if self.thread != threading.get_ident():
            self.thread = None
        if self.unrecorded_cancels:
            self.record_cancels()
        if step.batch is None:
            if (stand_in := feeding.get()) is not None:
                self.active.pop(stand_in, None)  # Its map now waits for this step, which may pause.
            if step.spec.has_effects:
                self.calls += 1
        self.has_called, self._was_quiet = True, False

    def readmit(self, stand_in: Step) -> None:
        """A map's iterable no longer waits for a step of its own."""
        with self.attempt.lock:
            if self.abandoned or stand_in.state is not RUNNING:
                raise Pause
            self.active[stand_in] = None

    def unordered_branch(self) -> tuple[object, int] | None:
        """The calling branch and the moment, if branches here run in no fixed order."""
        if self.gate is not None:
            branch = self.gate.loop.unordered_task()
            return None if branch is None else (branch, self.gate.passed)
        return None if self.thread is not None else (threading.get_ident(), 0)

    def hold(self, step: Step) -> None:
        self.held[step] = None

    def launch_unheld(self) -> None:
        """A call has been made, and may have claimed the record that others were held for."""
        while self.held and not self.paused:
            step = next(iter(self.held))
            if step.similar_records():
                break
            self.launch(step)
        self.nudge()

    def give_up_holding(self, step: Step) -> None:
        # The records that a scope which is cut short has left may be its cancelled branches'.
        if self.course is not CUT_SHORT and (similar := step.similar_records()):
            self.refuse(step, mismatch.changed_call(self.attempt.about, step, similar.values()))
        elif self.paused:
            self.park(step)
        else:
            self.launch(step)

    def count_replayed(self, seconds: float) -> None:
        self.seconds_saved += seconds

    def ask(self, ask: Ask) -> None:
        with self.attempt.lock:
            self.asks.append(ask)

    # Its steps' states

    def move(self, step: Step, state: State) -> None:
        step.move(state)
        if self.parked or self.held:
            self.parked.pop(step, None)
            self.held.pop(step, None)
        if state < PAUSED:
            self.active[step] = None
        else:
            self.active.pop(step, None)
            if state is PAUSED:
                self.parked[step] = None
                self._unwoken.append(step)

    def launch(self, step: Step) -> None:
        attempt = self.attempt
        objection = None if attempt.guard is None else attempt.guard.objection(step)
        if isinstance(objection, Pause):
            self.park(step)
            return
        if not step.began:
            step.record_start()
        self.move(step, RUNNING)
        if objection is None:
            attempt.runner.launch(step)
        else:
            step.end(Ending(error=objection), attempt.writer.next_seq())
            self.release(step)

    def await_cancel(self, step: Step) -> None:
        self.move(step, AWAITING_CANCEL)
        if self.gate is not None:
            self.gate.add(step)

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
            self.failed_or_cancelled.append(step)
        if self.attempt.mail.held:
            self._note_use(step)
        step.set()

    def park(self, step: Step) -> None:
        self.move(step, PAUSED)
        step.emit("paused")
        if not step.gated:
            step.set()
        self.nudge()

    def refuse(self, step: Step, error: Exception) -> None:
        self.attempt.drain(error, self)
        self.park(step)

    def cancel(self, step: Step, *, has_lost: bool = False) -> bool:
        """Cancel a step for its caller. A race's loser that has ended gives its message back."""
        with self.attempt.lock:
            owes = has_lost and step.seen_at is None and step.key in self.attempt.mail.held
            if step.state >= SETTLED and not owes:
                return step.state is CANCELLED
            if step.place and step.is_under_way:
                # In the run that is backtested it came to its end: with no gate, even before now.
                return self.gate is not None
            if (self.paused or self.closed) and step.state is not AWAITING_CANCEL:
                # A step in flight is shielded from the cancellations that a pause causes.
                return True
            if step.state is not HELD:
                if step.state is not AWAITING_CANCEL:
                    self.unrecorded_cancels.append((step, clock.current.monotonic()))
                else:
                    self.failed_or_cancelled.append(step)
                step.note_seen(self.calls)
                step.emit("cancelled")
            self.drop(step)
            self.nudge()
        return True

    def record_cancels(self) -> None:
        """The scope goes on, so no failure or shutdown was behind its cancellations."""
        for step, at in self.unrecorded_cancels:
            self.attempt.record_cancel(step, at)
            self.failed_or_cancelled.append(step)
        self.unrecorded_cancels.clear()

    def drop(self, step: Step) -> None:
        """Stop caring about a step, and record nothing of it."""
        self.move(step, CANCELLED)
        self._note_use(step)
        if step.inner is not None:
            self.outlived_by(step.inner.local(_TryOver))
            step.inner.abandon()
        step.set()

    def block_on(self, step: Step, *, blocks_loop: bool) -> None:
        """A thread is about to wait for a step, and can do nothing else meanwhile."""
        with self.attempt.lock:
            if blocks_loop:
                step.bypass_gate()
            is_only_branch = self.gate is None and self.thread == threading.get_ident()
            if step.state is HELD and (blocks_loop or is_only_branch):
                self.give_up_holding(step)
            elif step.state is READY and not step.gated:
                self.settle(step)
            elif step.state is PAUSED and not step.gated:
                step.set()

    def note_loser(self, step: Step) -> None:
        """It has lost a race, but the body has waited for it too and may yet read its result."""
        with self.attempt.lock:
            if step.key in self.attempt.mail.held:
                self.local(MessageUse).holders[step] = True

    def _note_use(self, step: Step) -> None:
        if step.key in self.attempt.mail.held:
            self.local(MessageUse).holders.setdefault(step, False)
        elif step.state is not CANCELLED and step.spec.tag != BUILT_IN:
            use = self.local(MessageUse)
            use.last_work = max(use.last_work, step.began)

    def pass_on_failures(self) -> list[Step]:
        """Leave the failures that its body raised to the outer scope, which has not seen them."""
        with self.attempt.lock:
            steps = [step for step in self.failed_or_cancelled if step.seen_at == self.calls]
            for step in steps:
                self.failed_or_cancelled.remove(step)
                step.note_seen(None)
            self.step.scope._adopt_failures(steps)
        return steps

    def _adopt_failures(self, steps: list[Step]) -> None:
        self.failed_or_cancelled += steps

    # Its course

    def pause(self) -> None:
        with self.attempt.lock:
            if self.course is GOING:
                self._turn(PAUSING)
                self.nudge()

    def unwind(self) -> NoReturn:
        """Raise the pause in the calling branch."""
        if self.gate is not None and self.course is PAUSING:
            self.gate.loop.if_in_task_group(self._note_cut_short)
        raise Pause(interrupts_of(self.asks[-1:]))

    def _note_cut_short(self) -> None:
        with self.attempt.lock:
            self._turn(CUT_SHORT)
            self.nudge()

    def note_unwound(self, *, by_group: bool) -> None:
        """Its body is over, and it has paused."""
        self._turn(CUT_SHORT if by_group else PAUSING)

    def halt(self, error: Exception) -> NoReturn:
        """Stop the attempt with an error that the flow cannot catch."""
        self.attempt.drain(error, self)
        raise Pause

    def time_out(self) -> None:
        """Abandon it, unless it is ending anyway."""
        with self.attempt.lock:
            if not self.closed and not self.paused:
                self.abandon()

    def abandon(self) -> None:
        self._turn(ABANDONED)
        for step in [*self.active, *self.held, *self.parked]:
            self.drop(step)
        self.stop.set()
        self.nudge()

    # Its phase

    def close_if_leaf(self) -> bool:
        """Its body has returned. With no steps, now or before, it needs not even the lock."""
        if self.has_called or self.pending_cleanups or self.course is not GOING:
            return False
        if self.key in self.attempt.journal.scopes:
            return False
        self._enter(DONE)
        return True

    def end_body(self, *, has_returned: bool, has_failed: bool) -> None:
        """Its body will cancel nothing more, and the claims that steps wait for may not come."""
        if has_returned or has_failed:
            self._enter(RETURNED if has_returned else CLOSED)
        if not has_failed and not self.abandoned:
            self.record_cancels()
        if has_failed or self.paused:
            for step in [step for step in self.active if step.awaits_cancel]:
                self.drop(step)
        for step in list(self.held):
            if has_failed or self.paused:
                self.drop(step)
            else:
                self.give_up_holding(step)

    def when_idle_if_busy(self) -> Signal | None:
        with self.attempt.lock:
            branches_may_go_on = self.gate is not None and (self.paused or self.gate.is_turning)
            is_busy = self.active or self.pending_cleanups or branches_may_go_on
            return self.when_idle() if is_busy else None

    def when_idle(self) -> Signal:
        """A signal for when its steps and branches have come to rest."""
        with self.attempt.lock:
            self._idle = idle = Signal()
            self.nudge()
            return idle

    def close(self) -> None:
        if not self.closed:
            self._enter(DONE if self.phase is RETURNED else CLOSED)

    def count_cleanups(self, change: int) -> None:
        """Count work that must end before the scope does, and before the attempt does."""
        with self.attempt.lock:
            # The attempt does not wait for a sync body that it abandons, so it counts them too.
            self._count_cleanups(change)
            self.attempt.top._count_cleanups(change)

    def _count_cleanups(self, change: int) -> None:
        self.pending_cleanups += change
        if self._idle is not None and not self.pending_cleanups:
            self.nudge()

    # When nothing can advance

    def nudge(self) -> None:
        # An aborted attempt must not need its gates: a Ctrl-C may have cut a turn short.
        if self.gate is not None and self.phase < DONE and self.attempt.top.course is not ABANDONED:
            self.gate.nudge()
        elif self._idle is not None or self.held or self.parked or self._quiet:
            self.review()

    def review(self) -> None:
        """Decide what happens when no step can advance. Branches have had their turns by now."""
        quiet_seconds = self.attempt.settings.quiet_seconds
        if self._quiet is not None:
            self._quiet.cancel()
            self._quiet = None
        if self.active:
            is_ending = self.parked or self.paused or self.closed
            if is_ending and _HoldupsNamed not in self._locals:
                self._quiet = background.after(quiet_seconds, self._name_holdups)
            return
        if self._may_yet_claim():
            self._quiet = background.after(quiet_seconds, self._end_quiet)
            return
        for step in list(self.held):
            self.give_up_holding(step)
        if self.active:
            return
        if self.parked and self.gate is not None and not self.paused:
            self._turn(PAUSING)
            if self.gate.loop.cancels_once:  # Otherwise no cleanup could await anything.
                self.stop.set()
            self.gate.nudge()
            return
        if self._unwoken:
            unwoken, self._unwoken = self._unwoken, []
            for step in unwoken:
                if step.state is PAUSED:
                    step.set()
        if self._idle is not None:
            if not self.pending_cleanups:
                self._idle.set()
        elif self.paused and self.gate is not None and not (self.closed or self.stop.is_set):
            # The body may be cleaning up, or be waiting in vain for a branch that has paused.
            self._quiet = background.after(quiet_seconds, self.stop.set)
            self.gate.loop.stop_when_stuck(self.stop, is_idle=lambda: not self.active)

    def _name_holdups(self) -> None:
        """A slow step cannot be told from one that waits for the code that has stopped."""
        with self.attempt.lock:
            if not self.active or _HoldupsNamed in self._locals:
                return
            self.local(_HoldupsNamed)
            names = []
            for step in islice(self.active, _HOLDUPS_SHOWN):
                while step.inner is not None and step.inner.active:
                    step = next(iter(step.inner.active))
                names.append(step.describe())
            names += ["..."] * (len(self.active) > _HOLDUPS_SHOWN)
        log.warning(
            "%s cannot %s until these tasks have ended: %s. One that waits for the code that has "
            "stopped, as on a queue, never will: pass a task its work as arguments.",
            self.attempt.about,
            "fail" if self.closed else "pause",
            ", ".join(names),
        )

    def _may_yet_claim(self) -> bool:
        """Whether to wait for a branch that is slow outside its steps."""
        if self._was_quiet or self.course >= CUT_SHORT or self.attempt.error is not None:
            return False
        if self.held:
            return True
        pausing = self.paused or bool(self.parked)
        if self.gate is None or not pausing or self.closed or self.attempt.draining:
            return False
        # A cancelled run comes to its undo calls by pausing, so it would wait for them in vain.
        expects = self.claims.expects_more(other_than=UNDO if self.attempt.is_cancelling else None)
        return expects or any(ask.similar_records() for ask in self.asks)

    def _end_quiet(self) -> None:
        with self.attempt.lock:
            self._was_quiet = not self.active
            self.nudge()
