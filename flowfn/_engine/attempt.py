"""One call of a flow's body, and what its scopes share."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from flowfn._concurrency import crew, locks
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine import doubts, once
from flowfn._engine.catching_up import Backlog
from flowfn._engine.host import Ending, Host, Pause, Runner, only_replaying
from flowfn._engine.journal import Entry, Journal
from flowfn._engine.mail import Mail
from flowfn._engine.scope import Scope
from flowfn._engine.sleeping import Naps
from flowfn._engine.spec import Settings, Spec
from flowfn._engine.step import ENDED, SETTLED, Step
from flowfn._engine.waits import Ask
from flowfn._engine.writer import Writer
from flowfn._model import records
from flowfn._model.errors import LeaseLost
from flowfn._model.events import Listener
from flowfn._savers.lease import Lease, Moment

_log = logging.getLogger("flowfn")

# How soon an executor hears of a cancel() from elsewhere, if it has nothing to write.
_POLL_SECONDS = 0.5


class Values(Protocol):
    def dump(self, value: Any, bound_to: bytes = ..., /) -> bytes: ...
    def load(self, data: bytes, bound_to: bytes = ..., /) -> Any: ...
    def dump_error(self, error: BaseException, bound_to: bytes = ..., /) -> bytes: ...
    def load_error(self, data: bytes, bound_to: bytes = ..., /) -> BaseException: ...


class _Unserialized:
    """With no checkpointer, a record lives only for a retry, and holds the value itself."""

    def dump(self, value: Any, bound_to: bytes = b"") -> Any:
        return (value,)

    def load(self, data: Any, bound_to: bytes = b"") -> Any:
        return data[0]

    dump_error, load_error = dump, load


class Attempt:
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
        last_seq: int = 0,
        run: records.Run | None = None,
    ) -> None:
        """With a codec and no lease it only replays: it writes nothing and runs no task."""
        self.lock = locks.RLock()
        self.settings = settings
        self.listeners = settings.listeners
        self.journal = journal
        self.run = run  # None if it is not stored.
        self.format = records.FORMAT if run is None else run.format
        self.scratch = None if run is None else run.scratch
        self.run_id = run_id
        self.thread_id = thread_id
        self.in_flow = in_flow
        self.stores = codec is not None
        self.codec: Values = codec or _Unserialized()
        self.lease = lease
        self.mail = mail or Mail(journal)
        self.is_dry = self.stores and lease is None
        self.draining = self.is_dry
        self.error: BaseException | None = None
        self.unclaimed: list[Entry] = []
        # What `continue_as_new` was given.
        self.next_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self.input: bytes | None = None
        self.run_notes: str | None = None
        self.root_ran = False
        self.previous: bytes | None = None
        self.next_number = itertools.count(1).__next__
        self.writer = Writer(self, last_seq)
        self.top = Scope(self, None, host)
        self.runner = make_runner(self)
        self.naps = Naps(self)
        self.backlog = Backlog(self)
        self._keeper: crew.Timer | None = None
        self._over = False

    @property
    def about(self) -> str:
        return "this run" if self.thread_id is None else f"thread {self.thread_id!r}"

    def start(self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        """Launch the root step. Its call and its result are the run's, not the journal's."""
        self.root = root = Step(self.top, spec, args, kwargs)
        root.entry = self.journal.scopes.get(records.TOP, {}).get(records.ROOT)
        root.tries = root.entry.tries if root.entry else 0
        root.began = -1
        if self.is_dry:
            root.context.run(only_replaying.set, True)
        with self.lock:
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
            with self.lock:
                self.top.idle = idle = Signal()
                self.top.review()
            await host.wait(idle, shield=True)
            if committed := self.writer.seal():
                await host.wait(committed, shield=True)
        except BaseException as error:
            self.error = error
            # A commit may still be under way, and nothing must overtake it.
            self.writer.broken |= self.writer.seal() is not None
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
            self._over = True
            if self._keeper is not None:
                self._keeper.cancel()
        self.runner.close()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listeners += (listener,)
        try:
            yield
        finally:
            self.listeners = tuple(each for each in self.listeners if each is not listener)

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
            doubts.raise_once(self, place, message, site)

    # Stopping early

    def drain(self, error: Exception | None = None, origin: Scope | None = None) -> None:
        """Let the steps in flight finish and be recorded, and start no other."""
        with self.lock:
            self.draining = True
            self.error = self.error or error
            while origin is not None and origin is not self.top:
                origin.pause()
                origin = origin.step.scope
            self.naps.cut_short()

    def abort(self, error: BaseException) -> None:
        """Stop now. Async bodies are cancelled; sync ones are left to end unrecorded."""
        with self.lock:
            if not self.top.abandoned:
                self.error = error
                self.drain()
                self.top.abandon()

    def lost_lease(self) -> LeaseLost:
        return LeaseLost(
            f"This executor no longer holds {self.about}: it stalled past its lease and another "
            "took over, or the thread was deleted. It recorded nothing more. See outcome()."
        )

    # Services for steps

    def release(self, step: Step) -> None:
        if step.state is ENDED:
            step.emit("ended", step.ending)
            step.scope.release(step)

    def record_cancel(self, step: Step, at: float) -> None:
        self.mail.give_back(step)
        self.writer.add(step, records.CANCELLED, at=at)
        waits = self.mail.waits
        if self.lease is not None and waits:
            keys = [step.key, *(entry.first.step for entry in self.journal.under(step.key))]
            run, ids = self.lease.run.id, [waits[key].id for key in keys if key in waits]
            self.writer.also(lambda tables: tables.withdraw(run, ids))
            for wait in (waits[key] for key in keys if self.mail.has_reply(key)):
                _log.warning(
                    "%s was cancelled, though %s was answered.", step.about(), wait.preview
                )
        if self.settings.durability == "sync":
            crew.submit(self.writer.flush)

    async def make_durable(self, host: Host) -> None:
        if self.settings.durability == "sync":
            await host.wait(self.writer.flush_all(may_block=host.loop is None), shield=True)

    def note_unclaimed(self, scope: Scope) -> None:
        if scope.key in self.journal.scopes:
            claims = scope.claims
            left = (entry for entry in claims.unclaimed.values() if entry.first.name != once.NAME)
            self.unclaimed += filter(claims.holds_something, left)

    def warn_of_unclaimed(self) -> None:
        if self.unclaimed:
            _log.warning(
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
            elif not self._over:
                self.abort(written.error or self.lost_lease())
            tended.set()

        lease.saver.write(lease.tend, may_block=False, atomic=True, then=note)
        return tended

    def _keep_lease(self) -> None:
        with self.lock:
            if self.lease is not None and not self._over and not self.top.abandoned:
                self._keeper = crew.after(min(_POLL_SECONDS, self.lease.seconds / 4), self._tick)

    def _tick(self) -> None:
        if (loop := self.top.host.loop) is not None:
            # Wake the loop, which overlooks a Ctrl-C that comes just before it sleeps.
            loop.after_turns(lambda is_quiet: None)
        if self.settings.durability != "exit" and not self._over:
            self.writer.flush()  # So that readers see the start of a long step.
        self.tend_lease().on_set(self._keep_lease)
