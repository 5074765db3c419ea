"""An attempt: one call of a flow's body, and what its scopes share.

Theory of operation. `start` launches the root step, `finish` waits for it, and nothing of the flow
runs or is written afterwards. That is the attempt's `Stage`. Apart from it, its `Health` says
whether it is being stopped early, which any thread may ask for at any stage:

    NEW -> STARTED -> CLOSED            RUNNING -> DRAINING -> ABORTED

To drain lets the steps in flight finish and starts no other: a mismatch and a worker's shutdown do
this. To abort drops them unrecorded: Ctrl-C, a failed write and a lost lease do this. Whether it
is live, unstored or dry never changes.

The attempt owns the one lock that guards its own state and that of its scopes and steps. Only the
engine takes it, and nothing waits while it holds it, but for the next page of a large journal or of
a long backlog. Only an attempt's own methods assign to its fields.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from flowfn._concurrency import background, locks
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine import doubts
from flowfn._engine.host import Ending, Host, Pause, only_replaying
from flowfn._engine.journal import Entry, Journal
from flowfn._engine.mail import Backlog, Mail
from flowfn._engine.scope import Scope
from flowfn._engine.shelf import Shelf
from flowfn._engine.spec import AT_MOST_ONCE, Settings
from flowfn._engine.step import SETTLED, Around, Ask, Spec, Step
from flowfn._engine.writer import WriteBatch, Writer
from flowfn._model import records
from flowfn._model.errors import LeaseLost, StorageError
from flowfn._model.events import Listener
from flowfn._model.log import log
from flowfn._savers.lease import Lease, Moment
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables


class Stage(enum.IntEnum):
    NEW = enum.auto()
    STARTED = enum.auto()
    CLOSED = enum.auto()


class Health(enum.IntEnum):
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    ABORTED = enum.auto()


NEW, STARTED, CLOSED = Stage
RUNNING, DRAINING, ABORTED = Health

STAGES: dict[Stage, set[Stage]] = {
    NEW: {STARTED, CLOSED},
    STARTED: {CLOSED},
    CLOSED: set(),
}
HEALTHS: dict[Health, set[Health]] = {
    RUNNING: {DRAINING, ABORTED},
    DRAINING: {ABORTED},
    ABORTED: set(),
}


# How soon an executor hears of a cancel() from elsewhere, if it has nothing to write.
_POLL_SECONDS = 0.5


class Values(Protocol):
    """Turns values and errors into what a record holds, and back."""

    def dump(self, value: Any, bound_to: bytes = ..., /) -> bytes: ...
    def load(self, data: bytes, bound_to: bytes = ..., /) -> Any: ...
    def dump_error(self, error: BaseException, bound_to: bytes = ..., /) -> bytes: ...
    def load_error(self, data: bytes, bound_to: bytes = ..., /) -> BaseException: ...
    def dump_view(self, value: Any, limit: int = ..., /) -> str | None: ...


class _Unserialized:
    """With no checkpointer, a record lives only for a retry, and holds the value itself."""

    def dump(self, value: Any, bound_to: bytes = b"") -> Any:
        return (value,)

    def load(self, data: Any, bound_to: bytes = b"") -> Any:
        return data[0]

    def dump_view(self, value: Any, limit: int = 0) -> None:
        return None

    dump_error, load_error = dump, load


class Runner(Protocol):
    """Places the steps of one attempt on threads and loops."""

    def launch(self, step: Step) -> None:
        """Have `perform(step, host)` run. This is called under the lock, so it must not block."""

    async def join(self, step: Step, host: Host) -> None:
        """Wait for a step's signal. A blocking caller may run the step itself."""

    def block(self, step: Step, timeout: float | None = None) -> None:
        """`join`, for code that is no coroutine."""

    async def wait_aside(self, step: Step, host: Host, signal: Signal, seconds: float) -> None:
        """`host.wait`, for a try that has not begun its body, and so needs no thread meanwhile."""

    def has_thread(self, step: Step) -> bool:
        """Whether a thread or a loop has taken it, or is on its way to it. Ask under the lock."""

    def room(self, threads: int) -> AbstractContextManager[None]:
        """Let so many more sync steps run at once, unless the user has set a limit."""

    def close(self) -> None: ...


class Guard(Protocol):
    """Watches over the rollback blocks of an attempt. See `undoing/guard.py`."""

    def note_call(self, step: Step) -> None: ...

    def objection(self, step: Step) -> BaseException | None:
        """What a step that is about to run gets instead: a `Pause` or an error."""

    async def begin_try(self, scope: Scope) -> Ending | None:
        """An ending takes the place of the body."""

    async def end_try(self, scope: Scope, ending: Ending) -> Ending: ...
    def poll(self) -> None: ...
    def summary(self) -> str | None: ...


class Attempt:
    __slots__ = (
        "_cancelling", "_keeper", "_shelf", "around", "backlog", "codec", "drained", "error",
        "format", "guard", "health", "in_flow", "input", "is_cancelling", "is_dry", "journal",
        "lease", "listeners", "lock", "mail", "next_arguments", "next_number", "previous",
        "replayed_until", "reviser", "root", "run", "run_id", "runner", "scratch", "settings",
        "stage", "stores", "thread_id", "top", "unclaimed", "witnesses", "writer",
    )  # fmt: skip

    def __init__(
        self,
        host: Host,
        make_runner: Callable[[Attempt], Runner],
        settings: Settings,
        journal: Journal,
        *,
        run_id: str,
        thread_id: str | None = None,
        in_flow: bool = True,
        codec: Values | None = None,
        lease: Lease | None = None,
        mail: Mail | None = None,
        shelf: Shelf | None = None,
        last_seq: int = 0,
        run: records.Run | None = None,
        input: bytes | None = None,
        previous: bytes | None = None,
        scratch: str | None = None,
        cancelling: Callable[[Sequence[str]], Transaction[list[str]]] | None = None,
    ) -> None:
        self.lock = locks.RLock()
        self.stage = NEW
        self.health = RUNNING
        self.error: BaseException | None = None  # Why it drains or was aborted.
        self.drained = Signal()

        # What it is given
        self.stores = codec is not None  # False if there is no checkpointer.
        # A dry attempt writes nothing, and its runner keeps tasks from running.
        self.is_dry = self.stores and lease is None
        self.settings = settings
        self.run = run  # None if it is not stored.
        self.is_cancelling = run is not None and run.is_cancelling  # It is only there to undo.
        self.run_id = run_id
        self.thread_id = thread_id
        self.in_flow = in_flow
        self.format = records.FORMAT if run is None else run.format
        self.codec: Values = codec or _Unserialized()
        self.lease = lease
        self._cancelling = cancelling  # Makes the transaction that cancels these children.
        self.input = input  # The flow's stored arguments.
        self.previous = previous  # What the thread's last run saved.

        # What the flow adds
        self.listeners = settings.listeners
        # These hear "ended" before its commit, so what they write is part of that.
        self.witnesses: tuple[Listener, ...] = ()
        self.around: tuple[Around, ...] = ()  # These wrap each try, inside its spec's own.
        self.scratch = scratch
        self.unclaimed: list[Entry] = []
        self.guard: Guard | None = None
        self.reviser: Callable[[Step, bytes, bytes], None] | None = None  # Only a backtest has one.
        # What `continue_as_new` was given.
        self.next_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None

        # Its parts
        self.journal = journal
        self._shelf = shelf  # The journal's values, if they were too large to come with it.
        self.replayed_until = 0.0  # When the latest call that had a record was made.
        self.mail = mail or Mail(journal)
        self.backlog = Backlog(journal, self.mail)
        self.writer = Writer(
            journal,
            lock=self.lock,
            lease=lease,
            durability=settings.durability if self.stores else None,
            last_seq=last_seq,
            on_failure=self._lose_database,
        )
        self.next_number = itertools.count(1).__next__
        self.top = Scope(self, None, host)
        self.runner = make_runner(self)
        self._keeper: background.Timer | None = None

    def _enter(self, stage: Stage) -> None:
        if stage not in STAGES[self.stage]:
            raise AssertionError(f"An attempt cannot go from {self.stage!r} to {stage!r}.")
        self.stage = stage

    def _worsen(self, health: Health) -> None:
        """Several causes may meet, so a state that it has reached or passed changes nothing."""
        if health in HEALTHS[self.health]:
            self.health = health

    @property
    def draining(self) -> bool:
        return self.health is not RUNNING

    @property
    def is_aborted(self) -> bool:
        return self.health is ABORTED

    @property
    def about(self) -> str:
        return "this run" if self.thread_id is None else f"thread {self.thread_id!r}"

    def start(self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        """Launch the root step. Its call and its result are the run's, not the journal's."""
        self.root = root = Step(self.top, spec, args, kwargs)
        root.become_root(self.journal.scopes.get(records.TOP, {}).get(records.ROOT))
        if self.is_dry:
            root.context.run(only_replaying.set, True)
        with self.lock:
            self._enter(STARTED)
            if self.error is None:
                self.top.launch(root)
            else:
                self.top.drop(root)
            self._keep_lease()
        return root

    async def finish(self) -> tuple[Ending, list[Ask]]:
        """Wait for the flow. Whatever happens, nothing of it runs or is written afterwards."""
        host, root = self.top.host, self.root
        try:
            await self.runner.join(root, host)
        except BaseException as error:
            self.abort(error)
        try:
            await host.wait(self.top.when_idle(), shield=True)
            if committed := self.writer.seal():
                await host.wait(committed, shield=True)
        except BaseException as error:
            self.error = error
            self.writer.seal_without_waiting()
        finally:
            self.close()
        if self.error is None and root.state is SETTLED and root.ending is not None:
            return root.ending, []
        asks = root.asks or []
        # Which of two parallel tasks asks first is a race. They are listed in the order of calls.
        for ask, place in zip(asks, sorted(ask.wait.began for ask in asks), strict=True):
            ask.wait.began = place
        return Ending(error=self.error or Pause()), asks

    def close(self) -> None:
        with self.lock:
            if self.stage is not CLOSED:
                self._enter(CLOSED)
            if self._keeper is not None:
                self._keeper.cancel()
        self.runner.close()

    def reopen_root(self) -> None:
        """The flow has failed, so the next attempt gives it fresh tries."""
        with self.lock:
            self.root.record(records.REOPENED)

    # What the flow adds

    def continue_as_new(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self.lock:
            if not scope.paused:
                self.next_arguments = args, kwargs
                scope.pause()

    def scratch_folder(self, make: Callable[[], str]) -> str:
        """The run's folder. `make` is called under the lock, if there is none yet."""
        with self.lock:
            self.scratch = self.scratch or make()
            return self.scratch

    def set_guard(self, guard: Guard) -> None:
        self.guard = guard

    def revise_with(self, reviser: Callable[[Step, bytes, bytes], None]) -> None:
        """Have it identify each step, under the lock. It gets the keys for `Claims.claim` too."""
        self.reviser = reviser

    def recorded_under(self, key: bytes) -> list[Entry]:
        with self.lock:
            return list(self.journal.under(key))

    def wrap_steps(self, wrapper: Around) -> None:
        """Have a wrapper, once, around each try that begins from now on."""
        with self.lock:
            if wrapper not in self.around:
                self.around += (wrapper,)

    def listen(self, listener: Listener) -> None:
        self.listeners += (listener,)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listen(listener)
        try:
            yield
        finally:
            self.listeners = tuple(each for each in self.listeners if each is not listener)

    @contextmanager
    def witnessing(self, witness: Listener) -> Iterator[None]:
        self.witnesses += (witness,)
        try:
            yield
        finally:
            self.witnesses = tuple(each for each in self.witnesses if each is not witness)

    def note(self, name: str, value: Any) -> None:
        """Keep a JSON value in `journal.notes`, for this attempt and later ones."""
        with self.lock:
            self.writer.remark(records.NOTED, records.ROOT, records.TOP, {name: value})

    def doubt(self, place: str, message: str, site: doubts.Site | None) -> None:
        """Issue a `FlowWarning` at the user's line and record it, once for a run and a `place`.

        Any thread may call this, with or without the lock. Where warnings are errors, it raises
        the warning and records nothing. A dry attempt only collects it, in its journal.
        """
        with self.lock:
            if doubts.NOTE + place not in self.journal.notes:
                if not self.is_dry:
                    doubts.issue(message, site, is_recorded=self.stores)
                file, line = site or (None, None)
                self.note(doubts.NOTE + place, {"message": message, "file": file, "line": line})

    # Stopping early

    def drain(self, error: Exception | None = None, origin: Scope | None = None) -> None:
        """Let the steps in flight finish and be recorded, and start no other."""
        with self.lock:
            self._worsen(DRAINING)
            self.error = self.error or error
            while origin is not None and origin is not self.top:
                origin.pause()
                origin = origin.step.scope
            self.drained.set()

    def abort(self, error: BaseException) -> None:
        """Stop now. Async bodies are cancelled; sync ones are left to end unrecorded."""
        with self.lock:
            if not self.top.abandoned:  # A Ctrl-C may have cut an earlier abort short.
                self.error = error
                self._worsen(ABORTED)
                self.drain()
                self.top.abandon()

    def pause_bodies(self, where: Callable[[Scope], bool]) -> None:
        """Cancel some of the bodies that run, so that their steps pause."""
        with self.lock:
            steps = [step for root in self.top.active for step in root.with_inner_steps()]
            for scope in [step.inner for step in steps if step.inner is not None]:
                if where(scope):
                    scope.pause()
                    scope.stop.set()

    def _lose_database(self, error: BaseException | None) -> None:
        self.abort(error or self.lost_lease())

    def lost_lease(self) -> LeaseLost:
        return LeaseLost(
            f"This executor no longer holds {self.about}: it stalled past its lease and another "
            "took over, or the thread was deleted. It recorded nothing more. See outcome()."
        )

    # Services for steps

    def note_replaying(self, at: float) -> None:
        self.replayed_until = at

    def with_value(self, record: records.Record) -> records.Record:
        """A record of the journal, with its value even if that was left in the database."""
        if self._shelf is None or record.value is not None:
            return record
        with self.lock, self.reading():
            return self._shelf.with_value(record)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A read that fails stops the attempt as a failed write does. The flow cannot catch it."""
        try:
            yield
        except StorageError as error:
            self.abort(error)
            raise Pause from None

    def record_cancel(self, step: Step, at: float) -> None:
        self.mail.give_back(step.key, self.writer)
        step.record(records.CANCELLED, at=at)
        waits = self.mail.waits
        if self.mail.children and step.id in self.mail.children:
            self.cancel_children(self.mail.children[step.id][:])
        if self.lease is not None and waits:
            keys = [step.key, *(entry.first.step for entry in self.journal.under(step.key))]
            run, ids = self.lease.run.id, [waits[key].id for key in keys if key in waits]
            self.writer.also(lambda tables: tables.withdraw(run, ids))
            for wait in (waits[key] for key in keys if self.mail.has_reply(key)):
                log.warning("%s was cancelled, though %s was answered.", step.about(), wait.preview)
        if self.settings.durability == "sync":
            background.submit(self.writer.flush)

    def cancel_children(self, threads: Sequence[str]) -> set[str]:
        """Do so with the next commit, after which the set has those that were done by then."""
        done: set[str] = set()

        async def cancel(tables: Tables) -> None:
            if self._cancelling is not None:
                done.update(await self._cancelling(threads)(tables))

        self.writer.also(cancel)
        return done

    def add_child(self, wait: records.Wait) -> None:
        with self.lock:
            self.mail.add_child(wait)

    def commit_with(self, effect: Transaction[None]) -> None:
        """Commit a change soon, after all that is recorded so far, unless the lease is lost."""
        with self.lock:
            self.writer.also(effect)
        self.writer.flush()

    def commit_in_batch(self, write: WriteBatch, item: Any) -> None:
        """Commit an item within 50 ms, and no later than any record that comes after it."""
        with self.lock:
            if self.stage is STARTED and not self.is_aborted:
                self.writer.add_to_batch(write, item)

    async def commit_all(self, host: Host) -> None:
        """Commit what is recorded so far, whatever the durability."""
        await host.wait(self.writer.flush_all(may_block=host.loop is None), shield=True)

    async def make_durable(self, host: Host) -> None:
        if self.settings.durability == "sync":
            await self.commit_all(host)

    def note_unclaimed(self, scope: Scope) -> None:
        if scope.key in self.journal.scopes:
            left = filter(scope.claims.holds_something, scope.claims.unclaimed.values())
            self.unclaimed += (entry for entry in left if entry.first.name != AT_MOST_ONCE)

    def warn_of_unclaimed(self) -> None:
        if self.unclaimed:
            log.warning(
                "%s ended without calling %d of its recorded steps again, such as %s.",
                self.about,
                len(self.unclaimed),
                self.unclaimed[0].describe(),
            )

    # The lease

    def tend_lease(self) -> Signal:
        """Check the lease, and renew it if that is due. The attempt aborts if it is lost."""
        tended, lease = Signal(), self.lease
        assert lease is not None

        def note(written: Pending[tuple[bool, Moment]]) -> None:
            if written.error is None and written.value[0]:
                lease.note_renewal(written.value[1])
            elif self.stage is not CLOSED:
                self._lose_database(written.error)
            tended.set()

        lease.saver.write(lease.tend, may_block=False, atomic=True, then=note)
        return tended

    def _keep_lease(self) -> None:
        with self.lock:
            if self.lease is not None and self.stage is STARTED and not self.is_aborted:
                self._keeper = background.after(
                    min(_POLL_SECONDS, self.lease.seconds / 4), self._tick
                )

    def _tick(self) -> None:
        if (loop := self.top.host.loop) is not None:
            # Wake the loop, which overlooks a Ctrl-C that comes just before it sleeps.
            loop.after_turns(lambda is_quiet: None)
        if self.settings.durability != "exit" and self.stage is STARTED:
            self.writer.flush()  # So that readers see the start of a long step.
        if self.guard is not None:
            self.guard.poll()
        self.tend_lease().on_set(self._keep_lease)
