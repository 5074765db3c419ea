"""What can be done with a thread. Each operation is written once, for any host."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from flowfn._api import outcomes
from flowfn._api.program import OnAttempt, Program
from flowfn._checkpointers.base import Checkpointer
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import (
    MESSAGE,
    AttemptHandle,
    Host,
    Settings,
    Values,
    describe_call,
    read_doubts,
)
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import SerializationError, ThreadConflict, UsageError
from flowfn._model.options import check_text
from flowfn._model.outcome import Outcome
from flowfn._model.policies import IfUnfinished
from flowfn._model.queueing import Queueing
from flowfn._model.records import Result, Run, Status, Wait
from flowfn._model.structs import struct
from flowfn._model.tracebacks import call_site, warn_caller
from flowfn._model.typevars import T
from flowfn._runs import runs, scratch
from flowfn._runs.execution import Arguments, FlowCall, execute
from flowfn._runs.run_call import RunCall
from flowfn._runs.runs import UNDER_WAY, Address, NewRun, Snapshot, Taken
from flowfn._savers.lease import Lease
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._drawing.runs import RunGraph
    from flowfn._model.reports import Doubt, StepInfo
    from flowfn._runs.answers import Answer
    from flowfn._runs.watching import Watcher


_AT_ONCE = Queueing()


def to_labels(given: Mapping[str, str] | None) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(text, str) for label in given.items() for text in label
    ):
        raise UsageError(f"labels= takes a dict of text to text, not {given!r}.")
    return dict(given)


class FailureHandler(Protocol):
    """A flow's `on_failure`. See `_rollback/on_failure.py`."""

    def operations(self, do: Operations) -> Operations:
        """Those with which a worker makes its calls."""

    async def queue_call(self, codec: Values, tables: Tables, run: Run, result: Result) -> None: ...

    async def make_calls(self, host: Host, do: Operations, run: Run) -> None:
        """Make those that are queued for a run, unless another is making them."""

    async def call_unstored(
        self, host: Host, settings: Settings, flow: str, thread_id: str | None, error: Exception
    ) -> None: ...


@struct()
class Records:
    """The operations that need only the database."""

    checkpointer: Checkpointer
    address: Address
    labels: Mapping[str, str] = field(default_factory=dict)
    queueing: Queueing = _AT_ONCE
    around: Callable[[Transaction[Any]], Transaction[Any]] | None = None
    """Wraps the transaction of each write."""

    async def write(self, host: Host, transaction: Transaction[T]) -> T:
        if self.around is not None:
            transaction = self.around(transaction)
        value = await scratch.commit(host, self.checkpointer._saver, transaction)
        self.checkpointer._saver.announce()
        return value

    async def read(self, host: Host, look: Callable[[Tables, Run], Awaitable[T]]) -> T:
        """Look at the current run."""

        async def transaction(tables: Tables) -> T:
            run = runs.require(self.address, await tables.current_run(self.address.thread))
            return await look(tables, run)

        return await runs.read_statuses(host, self.checkpointer._saver, transaction)

    def present(self, snapshot: Snapshot) -> Outcome[Any]:
        return outcomes.from_snapshot(self.checkpointer, snapshot)

    async def outcome(self, host: Host) -> Outcome[Any]:
        return self.present(await self.read(host, runs.snapshot))

    async def steps(self, host: Host) -> list[StepInfo]:
        from flowfn._runs import history

        return await self.read(host, history.steps)

    async def doubts(self, host: Host) -> list[Doubt]:
        return await self.read(host, read_doubts)

    async def graph(self, host: Host, fold: bool = True) -> RunGraph:
        from flowfn._drawing.runs import run_graph
        from flowfn._runs import history

        async def look(tables: Tables, run: Run) -> tuple[history.History, Status, list[Wait]]:
            waits = (await tables.open_waits([run.id]))[run.id]
            return await history.load(tables, run), runs.status_of(run, await tables.now()), waits

        return run_graph(*await self.read(host, look), fold=fold)

    def watch(
        self, after: str | None = None, follow: bool = False, timeout: Duration | None = None
    ) -> Watcher:
        from flowfn._runs.watching import Watcher

        return Watcher(self.checkpointer._saver, self.address, after, follow, timeout)

    async def runs(self, host: Host) -> list[Outcome[Any]]:
        async def look(tables: Tables, current: Run) -> list[Snapshot]:
            return await outcomes.listing(tables, await tables.runs(current.thread))

        return list(map(self.present, await self.read(host, look)))

    async def wait_while(
        self, host: Host, statuses: Sequence[str], timeout: float | None, run: Run | None = None
    ) -> Snapshot:
        """Follow one run, by default the current one, until it has none of these statuses.

        A parent whose children are under way counts as "queued".
        """
        from flowfn._runs.polling import Polling

        async def look(tables: Tables, current: Run) -> Snapshot:
            followed = (run and await tables.run(run.id)) or current
            while followed.was_continued:
                followed = await tables.continuation_of(followed) or current
            if "queued" in statuses and await runs.waits_for_busy_children(tables, followed):
                return Snapshot(followed, "queued", [], None)
            return await runs.snapshot(tables, followed)

        with Polling(host, timeout) as polling:
            while (snapshot := await self.read(host, look)).status in statuses and polling.left > 0:
                run = snapshot.run
                await polling.rest(run, snapshot.status)
            await polling.finish()
        return snapshot

    async def answer(self, host: Host, given: Sequence[Answer]) -> Outcome[Any]:
        from flowfn._runs import answers

        codec = self.checkpointer._codec
        return self.present(
            await self.write(host, lambda t: answers.answer(t, self.address, codec, given))
        )

    async def wait(self, host: Host, timeout: Duration | None) -> Outcome[Any]:
        seconds = None if timeout is None else to_seconds(timeout, "timeout=")
        snapshot = await self.wait_while(host, UNDER_WAY, seconds)
        if snapshot.status in UNDER_WAY:
            advice = "" if snapshot.status == "running" else " Is a worker running?"
            if snapshot.status == "queued" and snapshot.run.summary:
                advice = f" It is {snapshot.run.summary}."
            thread, status = self.address.thread, str(snapshot.status)
            if snapshot.run.status == "paused":
                status = f"waiting for {snapshot.run.summary}"
            raise TimeoutError(f"Thread {thread!r} is still {status} after {seconds} s.{advice}")
        return self.present(snapshot)

    async def send(self, host: Host, topic: str, value: Any, name: str | None) -> None:
        check_text("The topic", topic)
        if name is not None:
            check_text("id=", name)
        try:
            data = self.checkpointer._codec.dump(value, MESSAGE)
        except SerializationError as error:
            raise SerializationError(f"The message on {topic!r} was not sent: {error}.") from error
        await self.write(host, lambda tables: runs.send(tables, self.address, topic, data, name))

    async def cancel(self, host: Host, undo: bool = True) -> Outcome[Any]:
        return self.present(
            await self.write(host, lambda t: runs.cancel(t, self.address, undo=undo))
        )

    async def retry(self, host: Host) -> Outcome[Any]:
        turn = self.queueing.from_now()
        return self.present(await self.write(host, lambda t: runs.retry(t, self.address, turn)))

    async def delete(self, host: Host) -> None:
        await self.write(host, lambda tables: runs.delete(tables, self.address))

    async def redo(self, host: Host, step: str | None) -> Outcome[Any]:
        from flowfn._runs import history

        return self.present(await self.write(host, lambda t: history.redo(t, self.address, step)))

    async def replay_again(self, host: Host) -> None:
        from flowfn._runs import history

        await self.write(host, lambda tables: history.replay_again(tables, self.address))

    async def fork(self, host: Host, new_id: str, before: str | None) -> None:
        from flowfn._runs import history

        await self.write(host, lambda t: history.fork(t, self.address, new_id, before, self.labels))


class Sequel(Protocol):
    """What a caller goes on with once the run's own attempt is over: the run's children."""

    async def follow(
        self, outcome: Outcome[Any], again: Callable[[Taken], Awaitable[Outcome[Any]]]
    ) -> Outcome[Any]: ...

    async def follow_failure(self) -> None: ...

    async def close(self, *, at_once: bool) -> None: ...


class Execution:
    """One call that executes a run, over all the attempts that it makes."""

    attempt: AttemptHandle
    """The latest."""
    sequel: Sequel | None = None

    def __init__(self, operations: Operations, host: Host, lease: Lease) -> None:
        self.operations, self.host, self.lease = operations, host, lease
        self.context = copy_context()

    async def see_through(self, taken: Taken, job: FlowCall) -> Outcome[Any]:
        checkpointer, is_orderly = self.operations.checkpointer, False
        attempts = partial(execute, self.host, checkpointer._codec, self.lease)

        def again(taken: Taken) -> Awaitable[Outcome[Any]]:
            return attempts(taken, job if taken.input is None else replace(job, arguments=None))

        try:
            outcome = await attempts(taken, job)
            if self.sequel is not None:
                outcome = await self.sequel.follow(outcome, again)
            is_orderly = outcome.status not in ("done", "cancelled")
        except Raised:
            if self.sequel is not None:
                await self.sequel.follow_failure()
            is_orderly = True
            raise
        finally:
            if self.sequel is not None:
                await self.sequel.close(at_once=not is_orderly)
        if self.lease.run.has_children and outcome._load_children is tuple:
            outcome._load_children = partial(outcomes.children_of, checkpointer, self.lease.run)
        return outcome


@struct(kw_only=True)
class Operations(Records):
    """The operations that may run the flow."""

    program: Program
    receiver: tuple[Any, ...] = ()
    settings: Settings = field(default_factory=Settings)
    if_unfinished: IfUnfinished = "error"
    notes: str | None = None
    announce: Callable[[Host, Operations, Taken], Awaitable[None]] | None = None
    """Is told of the run that has been taken, before that executes."""
    on_attempt: OnAttempt | None = None
    keeps_scratch: bool = False
    is_child: bool = False
    """Whether the thread came from the future of a `spawn`."""

    def lease(self) -> Lease:
        return Lease(self.checkpointer._saver, self.checkpointer._lease_seconds)

    async def execute(
        self, host: Host, lease: Lease, taken: Taken, arguments: Arguments | None = None
    ) -> Outcome[Any]:
        if self.announce is not None:
            await self.announce(host, self, taken)
        doubt = self.program.origin.doubt_about(taken.run)
        execution = Execution(self, host, lease)

        def on_attempt(attempt: AttemptHandle) -> None:
            execution.attempt, attempt.execution = attempt, execution
            if doubt is not None:
                attempt.doubt("module", doubt, call_site())
            if self.on_attempt is not None:
                self.on_attempt(attempt)

        job = self.program.job(self.receiver, arguments, self.settings, on_attempt)
        if taken.run.call == runs.UNREAD:
            from flowfn._api import by_name

            taken, job = await by_name.prepare(host, self, lease, taken, job)
        if self.keeps_scratch:
            job = replace(job, keeps_scratch=True)
        codec, handler = self.checkpointer._codec, self.program.on_failure
        if handler is None:
            return await execution.see_through(taken, job)
        job = replace(job, on_failure=partial(handler.queue_call, codec))
        try:
            outcome = await execution.see_through(taken, job)
        except Raised as raised:
            if isinstance(raised.error, Exception):
                await handler.make_calls(host, self, lease.run)
            raise
        if not taken.is_new:  # A crash may have come between an earlier failure and its call.
            await handler.make_calls(host, self, taken.run)
        return outcome

    def _new_run(self, arguments: Arguments, *, must_store: bool) -> tuple[RunCall, NewRun]:
        call = self.program.run_call(self.receiver, arguments)
        self.program.check_limits(self.receiver, arguments)
        new = self.program.new_run(self.checkpointer._codec, call, arguments, must_store=must_store)
        if self.notes is not None or self.labels:
            new = replace(new, notes=self.notes, labels=self.labels)
        if self.queueing != _AT_ONCE:
            new = replace(new, turn=self.queueing.from_now())
        return call, new

    def _check_can_begin_here(self) -> None:
        if self.queueing.delay is not None:
            option = "delay="
        elif self.if_unfinished in ("skip", "replace"):
            option = f'if_unfinished="{self.if_unfinished}"'
        else:
            return
        raise UsageError(
            f"{option} is for enqueue(), as run() and start() execute the run here and now. Call "
            "enqueue() and let a Worker take it, or open the thread without that option."
        )

    async def run(self, host: Host, arguments: Arguments, *, anew: bool = False) -> Outcome[Any]:
        """Make sure that this call has happened. With `anew`, one that has ended is made again."""
        self._check_can_begin_here()
        call, new = self._new_run(arguments, must_store=False)
        with self.lease() as lease:
            found = await self.write(
                host, lambda t: runs.ensure(t, self.address, new, call.may_be_of, lease, anew=anew)
            )
            if isinstance(found, Run):
                raise ThreadConflict(
                    f"Thread {found.thread!r} holds the run {describe_call(found.flow, found.args)}"
                    f", but run() is given ({call.call.preview()}), which differs in "
                    f"{call.differing(found)}. Pass the same arguments to continue it, or use "
                    "start() or another thread id for a new run."
                )
            call.warn_unless_of(found.run)
            if isinstance(found, Snapshot):
                if doubt := self.program.origin.doubt_about(found.run):
                    warn_caller(doubt)
                return self.present(found)
            own = None if found.run.is_continuation else arguments
            return await self.execute(host, lease, found, own)

    async def start(self, host: Host, arguments: Arguments) -> Outcome[Any]:
        self._check_can_begin_here()
        _, new = self._new_run(arguments, must_store=True)
        begin = partial(runs.start, address=self.address, new=new, if_unfinished=self.if_unfinished)
        while True:
            with self.lease() as lease:
                taken = await self.write(host, partial(begin, lease=lease))
                if self.if_unfinished != "cancel" or not taken.run.is_cancelling:
                    return await self.execute(
                        host, lease, taken, arguments if taken.is_new else None
                    )
                last = await replace(self, announce=None).execute(host, lease, taken)
            if last.status != "cancelled":
                raise ThreadConflict(
                    f"Thread {last.thread_id!r} has begun no new run: its last is cancelled, but "
                    f"that one's rollback is {last.status}. resume() it to its end first, or give "
                    "up on it with cancel(rollback=False)."
                )

    async def enqueue(self, host: Host, arguments: Arguments) -> Outcome[Any]:
        _, new = self._new_run(arguments, must_store=True)
        add = partial(runs.enqueue, address=self.address, new=new, if_unfinished=self.if_unfinished)
        return self.present(await self.write(host, add))

    async def resume(self, host: Host, given: Sequence[Answer]) -> Outcome[Any]:
        from flowfn._runs import answers

        async def take(tables: Tables, lease: Lease) -> Taken | Snapshot:
            codec = self.checkpointer._codec
            return await answers.resume(tables, self.address, codec, given, self.labels, lease)

        while True:
            with self.lease() as lease:
                found = await self.write(host, partial(take, lease=lease))
                if isinstance(found, Taken):
                    return await self.execute(host, lease, found)
            found = await self.wait_while(host, ["running"], None, found.run)
            if found.status not in ("queued", "crashed"):
                outcome = self.present(found)
                if outcome.error is not None:
                    raise Raised(outcome.error)
                return outcome
