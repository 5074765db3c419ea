"""From a run that a lease holds to the commit that lets it go."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import field, replace
from functools import partial
from typing import Any

from flowfn._codec.preview import preview, preview_error
from flowfn._codec.views import view
from flowfn._engine.attempt import Attempt, Values
from flowfn._engine.host import Ending, Host, Pause, commit
from flowfn._engine.inbox import Inbox, first_on, page_reader
from flowfn._engine.journal import Journal
from flowfn._engine.mail import Mail
from flowfn._engine.shelf import Shelf
from flowfn._engine.spec import Settings
from flowfn._engine.step import Ask, Spec
from flowfn._engine.writer import Commit
from flowfn._hosts.calling import Raised
from flowfn._hosts.runner import Runner
from flowfn._model import clock, records
from flowfn._model.errors import LeaseLost, SerializationError, StorageError
from flowfn._model.outcome import Outcome
from flowfn._model.policies import Final
from flowfn._model.queueing import Turn
from flowfn._model.records import Record, Result, Run, Status
from flowfn._model.structs import struct
from flowfn._runs import failures, long_loops, runs, scratch
from flowfn._runs.runs import Address, NewRun, Snapshot, Taken
from flowfn._savers import paging
from flowfn._savers.lease import Lease
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

OnFailure = Callable[[Tables, Run, Result], Awaitable[None]]

_Loaded = tuple[list[Record], int, Result | None, Shelf | None]

# What the signatures of a run's own values are bound to.
INPUT, RESULT = b"input", b"result"

# Every run pays for the view of its result, so that has less room than a question's.
_VIEW_LIMIT = 64_000


@struct()
class FlowCall:
    """A call of a flow, in the form that `execute` takes."""

    spec: Spec
    settings: Settings
    successor: Callable[[Values, Arguments], NewRun]
    """Makes the run that `continue_as_new` asks for."""
    arguments: Arguments | None = None
    """None to use the stored ones."""
    on_attempt: Callable[[Attempt], object] | None = None
    """Gets each attempt before it starts, so that it can be drained or aborted from outside."""
    keeps_scratch: bool = False
    """Whether the scratch folder outlasts the run's end, since the run will be replayed."""
    make_runner: Callable[[Attempt], Runner] = Runner
    on_failure: OnFailure | None = None
    """Is part of the commit that stores a failure."""


@struct(frozen=False)
class _Verdict:
    """What is to be stored of an attempt that has ended."""

    status: Status
    ending: Ending
    summary: str | None = None
    result: Result | None = None
    asks: list[Ask] = field(default_factory=list)
    keeps_waits: bool = False
    successor: NewRun | None = None
    heeds_cancel: bool = False
    """Whether a cancellation that came meanwhile is to be rolled back at once."""
    had_waits: bool = True
    """Whether the run had any when it was taken. Only a pause or a child adds one."""


async def execute(
    host: Host, codec: Values, lease: Lease, taken: Taken, job: FlowCall
) -> Outcome[Any]:
    """Make attempts until the run ends, or has to wait. The flow's own exception is raised."""
    while True:
        began = clock.current.monotonic()
        try:
            attempt = await load_attempt(host, lease.saver, codec, taken, job, lease)
            arguments = job.arguments or stored_arguments(attempt)
            if job.on_attempt is not None:
                job.on_attempt(attempt)
            if missing := scratch.check_present(taken.run):
                attempt.drain(missing)
            if taken.run.deadline is not None:
                from flowfn._runs import deadlines

                deadlines.enforce(attempt, lease)
        except BaseException as error:
            await _give_back(host, codec, lease, job, error)
            raise
        attempt.start(job.spec, *arguments)
        verdict = _judge(attempt, job, *await attempt.finish())
        is_stopped = verdict.status == "running" and not isinstance(attempt.error, LeaseLost)
        verdict.heeds_cancel = not attempt.is_cancelling and not is_stopped
        verdict.had_waits = bool(taken.waits)
        if verdict.status == "paused" and attempt.replayed_until - began > long_loops.SLOW_SECONDS:
            long_loops.note_slow_replay(attempt, attempt.replayed_until - began)
        last = attempt.writer.last_commit()
        conclusion = partial(_conclude, lease=lease, job=job, last=last, verdict=verdict)
        write = commit if job.keeps_scratch else scratch.commit
        try:
            after = await write(host, lease.saver, conclusion)
        except StorageError as error:
            await _give_back(host, codec, lease, job, error)
            raise (attempt.error if isinstance(attempt.error, StorageError) else error) from None
        if not isinstance(after, Taken):
            return _report(attempt, verdict, after)
        taken = after
        if taken.input is not None:  # The flow may have changed the objects that it was given.
            job = replace(job, arguments=None)


async def execute_unstored(
    host: Host, job: FlowCall, flow: str, thread_id: str | None
) -> Outcome[Any]:
    """Call a flow that has no checkpointer."""
    now, uid = clock.current.now(), runs.new_uid()
    arguments, folder = job.arguments or ((), {}), None
    while True:
        attempt = Attempt(
            host,
            job.make_runner,
            job.settings,
            Journal(uid),
            run_id=uid,
            thread_id=thread_id,
            scratch=folder,
        )
        if job.on_attempt is not None:
            job.on_attempt(attempt)
        attempt.start(job.spec, *arguments)
        ending, asks = await attempt.finish()
        folder = attempt.scratch
        if attempt.next_arguments is None or attempt.draining or asks:
            break
        arguments, uid = attempt.next_arguments, runs.new_uid()
    if folder is not None:  # However it ended, nothing can continue it.
        await scratch.remove_aside(host, [folder])
    run = Run(uid, thread_id or uid, flow, b"", "", now, now, "done")
    if isinstance(ending.error, Pause):
        _set_waiting(run, asks)
        return _outcome(run, run.status, Ending(), asks)
    return _outcome(run, "done", _unwrapped(ending), [])


async def load_attempt(
    host: Host, saver: Saver, codec: Values, taken: Taken, job: FlowCall, lease: Lease | None
) -> Attempt:
    """Read the journal, once. Replay does no I/O, unless the values are too large to hold."""
    run, parent = taken.run, taken.run.parent

    async def load(tables: Tables) -> _Loaded:
        previous = None if parent is None else await tables.result(parent)
        last_seq, size = await tables.extent(run.id)
        stored = await tables.records_to_replay(run.id, values=size <= paging.MOST_AT_ONCE)
        if size <= paging.MOST_AT_ONCE:
            return stored, last_seq, previous, None
        sizes = await paging.sizes_of(tables, run.id)
        wanted = {record.seq: sizes[record.seq] for record in stored if record.seq in sizes}
        return stored, last_seq, previous, Shelf(saver, run.id, wanted)

    nothing: _Loaded = [], 0, None, None
    is_blank = (taken.is_new or not taken.has_records) and parent is None
    stored, last_seq, previous, shelf = nothing if is_blank else await host.read(saver, load)
    journal, inbox = Journal(run.uid, stored), Inbox(taken.front, page_reader(saver, run.thread))
    attempt = Attempt(
        host,
        job.make_runner,
        job.settings,
        journal,
        run_id=run.uid,
        thread_id=run.thread,
        codec=codec,
        lease=lease,
        mail=Mail(journal, taken.waits, taken.held, inbox, expects_answers=lease is None),
        shelf=shelf,
        last_seq=last_seq,
        run=run,
        input=taken.input,
        previous=None if previous is None else previous.saved or previous.value,
        scratch=run.scratch,
        cancelling=runs.cancelling_children,
    )
    if run.rollback is not None:
        from flowfn._engine.undoing.guard import guard_of

        guard_of(attempt)
    return attempt


def stored_arguments(attempt: Attempt) -> Arguments:
    try:
        args, kwargs = attempt.codec.load(attempt.input or b"", INPUT)
    except SerializationError as error:
        raise SerializationError(
            f"{attempt.about}, the flow's arguments: {error}. The run is unharmed. Put that right, "
            "or continue it with run() and the same arguments."
        ) from error
    return tuple(args), kwargs


def _unwrapped(ending: Ending) -> Ending:
    return Ending(ending.value.value) if isinstance(ending.value, Final) else ending


def _judge(attempt: Attempt, job: FlowCall, ending: Ending, asks: list[Ask]) -> _Verdict:
    codec, error = attempt.codec, ending.error
    if isinstance(error, Pause):
        if attempt.draining:
            return _Verdict("queued", Ending(), keeps_waits=True)
        if attempt.is_cancelling and attempt.guard is not None and not asks:
            return _Verdict("cancelled", Ending(), attempt.guard.summary())
        if asks or attempt.next_arguments is None:
            return _Verdict("paused", Ending(), asks=asks)
        try:
            successor = job.successor(codec, attempt.next_arguments)
            return _Verdict("done", Ending(), records.CONTINUED, successor=successor)
        except Exception as misfit:
            error = misfit
    if error is None:
        try:
            return _done(attempt, ending)
        except SerializationError as problem:
            error = SerializationError(
                f"{attempt.about}, the flow's result: {problem}. Its steps are kept, so return "
                "data that can be stored, and run it again."
            )
    if attempt.error is not None and attempt.is_aborted:
        return _Verdict("running", Ending(error=error), preview_error(error), keeps_waits=True)
    if attempt.error is None and attempt.root.tries:
        attempt.reopen_root()
    failures.note(attempt, error)
    return _failed(codec, error, keeps_waits=attempt.error is not None)


def _done(attempt: Attempt, ending: Ending) -> _Verdict:
    returned, codec = _unwrapped(ending), attempt.codec
    saved = None if returned is ending else codec.dump(ending.value.save, RESULT)
    result = result_of(codec, returned.value, saved)
    attempt.warn_of_unclaimed()
    return _Verdict("done", returned, preview(returned.value), result)


def result_of(codec: Values, value: Any, saved: bytes | None) -> Result:
    return Result(codec.dump(value, RESULT), saved, codec.dump_view(value, _VIEW_LIMIT))


def _failed(codec: Values, error: BaseException, *, keeps_waits: bool) -> _Verdict:
    result = Result(codec.dump_error(error, RESULT))
    return _Verdict("failed", Ending(error=error), preview_error(error), result, [], keeps_waits)


def _report(attempt: Attempt, verdict: _Verdict, after: Snapshot | None) -> Outcome[Any]:
    error = verdict.ending.error
    is_cancelled = after is not None and after.status == "cancelled"
    if after is None or is_cancelled:
        if error is not None and not isinstance(error, Exception):
            raise error
        if after is None:
            raise error if isinstance(error, LeaseLost) else attempt.lost_lease()
        return _outcome(after.run, after.status, Ending(), [])
    if error is None:
        error = next((ask.refused for ask in verdict.asks if ask.refused), None)
    return _outcome(after.run, after.status, Ending(verdict.ending.value, error), verdict.asks)


def _outcome(run: Run, status: Status, ending: Ending, asks: list[Ask]) -> Outcome[Any]:
    """It has the flow's own objects, not stored copies."""
    value, error = ending
    if error is not None:
        raise Raised(error)
    asked = tuple(ask.interrupt for ask in asks if ask.interrupt)
    waits = [ask.wait for ask in asks]

    def load_details() -> dict[str, Any]:
        from flowfn._runs.details import details_of

        return details_of(run, waits, view(value, _VIEW_LIMIT))

    return Outcome(run, status, lambda: value, lambda: asked, tuple, load_details)


async def _give_back(
    host: Host, codec: Values, lease: Lease, job: FlowCall, error: BaseException
) -> None:
    """Let go of the lease, if the database allows. Otherwise it runs out."""
    verdict = _Verdict("running", Ending(error=error), preview_error(error), keeps_waits=True)
    if isinstance(error, SerializationError):
        verdict = _failed(codec, error, keeps_waits=True)
    with suppress(StorageError):
        await commit(host, lease.saver, lambda t: _conclude(t, lease, job, Commit(), verdict))


async def _conclude(
    tables: Tables, lease: Lease, job: FlowCall, last: Commit, verdict: _Verdict
) -> Snapshot | Taken | None:
    """None if the lease is lost. A `Taken` if there is more to do at once."""
    if lease.run.is_in_family:
        from flowfn._runs import family

        await family.lock_parent_first(tables, lease.run)
    run = await tables.lock(lease.run.thread)
    if run is not None and run.id == lease.run.id:  # `last` may have its first child.
        run.has_children = run.has_children or lease.run.has_children
    if run is not None and run.token == lease.token:
        await last.write(run.id, lease.token, tables)
        if runs.is_past_deadline(run):  # It is read again, as that commit may have changed it.
            run = await runs.enforce_deadline(tables, await tables.run(run.id) or run)
    if run is None or run.token != lease.token:
        scratch.release(lease.run)  # Whoever ended the run may be on another machine.
        ours = await tables.run(lease.run.id)
        return await runs.snapshot(tables, ours) if ours and ours.status == "cancelled" else None
    run.scratch = lease.run.scratch  # That commit may only now have stored it.
    if run.is_cancelling and verdict.heeds_cancel:
        return await runs.take(tables, run, lease, {}, has_args=True)
    if verdict.status == "cancelled":
        why = (run.rollback or "").removeprefix(records.CANCELLING)
        summary = "; ".join(filter(None, [why, verdict.summary]))
        await runs.cancel_run(tables, run, summary or None, undo=False)
        return await runs.snapshot(tables, run)
    if verdict.status == "paused" and await _publish(tables, run, verdict.asks):
        return await runs.take(tables, run, lease, {}, has_args=True)
    runs.set_status(run, verdict.status, verdict.summary)
    if verdict.result is not None:
        await tables.set_result(run, verdict.result)
        if verdict.status == "failed" and job.on_failure is not None:
            await job.on_failure(tables, run, verdict.result)
    if verdict.successor is not None:
        return await _continue_as_new(tables, run, lease, verdict.successor)
    if verdict.status == "done":
        await runs.store_finished(tables, run, has_waits=verdict.had_waits)
        return Snapshot(run, "done", [], verdict.result)
    if verdict.status == "paused":
        _set_waiting(run, verdict.asks)
        if run.has_children:
            await family.park(tables, run, [ask.wait for ask in verdict.asks])
    elif verdict.status == "running":
        run.due = await tables.now()
    elif not verdict.keeps_waits:
        await tables.withdraw(run.id)
    await tables.update_run(run)
    if verdict.status == "failed":
        await runs.tell_family(tables, run)
    return await runs.snapshot(tables, run)


async def _continue_as_new(tables: Tables, run: Run, lease: Lease, successor: NewRun) -> Taken:
    await tables.update_run(run)
    await runs.tell_family(tables, run)
    await tables.withdraw(run.id)
    # It stays the same call, so that the script that began it can still continue it with run().
    successor = replace(successor.as_same_call(run), is_continuation=True)
    turn = Turn(run.priority, deadline=run.deadline)
    successor = replace(successor, turn=turn, spawned_by=run.spawned_by)
    before = replace(run, status="cancelled")  # It has no value to be the next one's `previous`.
    return await runs.begin(tables, Address(run.thread, run.flow), successor, before, lease)


def _set_waiting(run: Run, asks: list[Ask]) -> None:
    waits = [ask.wait for ask in asks]
    awake = sorted((wait for wait in waits if wait.kind != "sleep"), key=lambda wait: wait.began)
    run.status = "paused" if awake else "sleeping" if waits else "queued"
    run.summary = awake[0].preview if awake else None
    deadlines = [wait.deadline for wait in waits if wait.deadline is not None]
    run.due = run.wake_at = min(deadlines, default=None)
    if awake and all(wait.kind == "limit" for wait in awake):  # It will go on with nobody's help.
        run.status, run.summary, run.due = "queued", f"waiting for {run.summary}", None


async def _publish(tables: Tables, run: Run, asks: list[Ask]) -> bool:
    """Open the waits that were reached, and withdraw the rest. True if one has its reply."""
    # The rows of children have rules of their own, in `family.park`.
    stored = {wait.id: wait for wait in await tables.waits(run.id) if wait.kind != "child"}
    asks = [ask for ask in asks if ask.wait.kind != "child"]
    topics = {ask.wait.key for ask in asks if ask.wait.kind == "receive"}
    first_messages = await first_on(tables, run.thread, topics) if topics else {}
    has_news = False
    for ask in asks:
        wait, old = ask.wait, stored.pop(ask.wait.id, None)
        if old is not None and old.state == "answered" and ask.refused is None:
            has_news = True
            continue
        if old != wait:
            await tables.put_wait(run.id, wait)
        message = first_messages.get(wait.key) if wait.kind == "receive" else None
        has_mail = message is not None and (wait.deadline is None or message.at <= wait.deadline)
        has_room = wait.kind == "limit" and not await tables.is_in_line(wait.id)
        has_news = has_news or has_mail or has_room or runs.is_overdue(wait)
    await tables.withdraw(run.id, [wait.id for wait in stored.values() if wait.state == "open"])
    return has_news
