"""The rules for a thread's runs. Each public function is, or is part of, one transaction."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import field, replace
from typing import TYPE_CHECKING, NamedTuple

from flowfn._engine.host import Host
from flowfn._engine.inbox import Front, read_front
from flowfn._engine.journal import describe_call
from flowfn._model import clock, records
from flowfn._model.errors import ThreadBusy, ThreadConflict, UnknownThread
from flowfn._model.policies import IfUnfinished, check_choice
from flowfn._model.queueing import Turn, show_time
from flowfn._model.records import Message, Record, Result, Run, Status, Wait
from flowfn._model.structs import struct
from flowfn._model.typevars import T
from flowfn._runs import scratch
from flowfn._runs.namesakes import FlowOrigin
from flowfn._savers.lease import Lease, is_executing
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._savers.taking import Survey

NO_CALL = b""
"""The `call` of a run that was given its result, and has no arguments to run with."""
UNREAD = b"json"
"""The `call` of a run that was started by name, until an executor has converted its arguments."""

UNDER_WAY = ("queued", "running", "crashed")

_MOST_READS = 5
_NO_TURN = Turn()


def new_uid() -> str:
    return os.urandom(16).hex()


class Address(NamedTuple):
    """A thread, and the flow that the caller expects it to belong to."""

    thread: str
    flow: str | None = None
    """None for callers that have only the database."""
    origin: FlowOrigin | None = None
    """Where the flow is defined, which tells it from others of its name."""


@struct()
class NewRun:
    """A run that is about to be stored."""

    call: bytes
    args: str
    input: bytes | None
    """None if the arguments cannot be stored."""
    notes: str | None = None
    is_continuation: bool = False
    uid: str = field(default_factory=new_uid)
    format: int = records.FORMAT
    """Whose rules tell its calls apart. It goes with `call`, `defaults` and any copied records."""
    module: str | None = None
    defaults: str | None = None
    scratch: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    turn: Turn = _NO_TURN
    spawned_by: str | None = None

    def as_same_call(self, run: Run) -> NewRun:
        """With all that says which call `run` is and by which rules, and with its folder."""
        kept = replace(self, call=run.call, notes=run.notes, module=run.module)
        return replace(kept, format=run.format, defaults=run.defaults, scratch=run.scratch)


class Snapshot(NamedTuple):
    """A run as readers see it."""

    run: Run
    status: Status
    waits: list[Wait]
    """The open ones."""
    result: Result | None


class Taken(NamedTuple):
    """A run that a lease holds, and its mail."""

    run: Run
    input: bytes | None
    is_new: bool = False
    waits: tuple[Wait, ...] = ()
    front: Front = Front()
    held: tuple[Message, ...] = ()
    """The messages that it has received."""
    has_records: bool = True
    """False if its journal is known to hold only the input."""


def status_of(run: Run, now: float) -> Status:
    if run.status != "running" or is_executing(run, now):
        return run.status
    if run.token is not None and (suspects := _suspects.get()) is not None:
        suspects.add(run.token)
    return "crashed"


_suspects: ContextVar[set[str] | None] = ContextVar("flowfn_suspects", default=None)


async def read_statuses(host: Host, saver: Saver, transaction: Transaction[T]) -> T:
    """A holder that is gone may have ended cleanly since the read began. A second read tells."""
    seen: set[str] = set()

    async def look(tables: Tables) -> T:
        reset = _suspects.set(seen)
        try:
            return await transaction(tables)
        finally:
            _suspects.reset(reset)

    for _ in range(_MOST_READS):
        count = len(seen)
        value = await host.read(saver, look)
        if len(seen) == count:
            break
    return value


async def snapshot(tables: Tables, run: Run) -> Snapshot:
    waits = [] if run.finished else (await tables.open_waits([run.id]))[run.id]
    result = await tables.result(run.id) if run.status in ("done", "failed") else None
    return Snapshot(run, status_of(run, await tables.now()), waits, result)


def check_flow(address: Address, run: Run | None) -> Run | None:
    if run is not None and address.flow not in (None, run.flow):
        raise ThreadConflict(
            f"Thread {run.thread!r} belongs to the flow {run.flow!r}, not to {address.flow!r}. Use "
            f"another thread id, or if the flow was renamed, @entrypoint(name={run.flow!r})."
        )
    if run is not None and address.origin is not None and address.origin.is_foreign(run):
        raise ThreadConflict(
            f"Thread {run.thread!r} belongs to the flow {run.flow!r} of the module {run.module}, "
            f"not to the one of {address.origin.module}. Use another thread id, or if the flow was "
            f"moved, remove it from {run.module}."
        )
    return run


def require(address: Address, run: Run | None) -> Run:
    if run is None:
        raise UnknownThread(
            f"There is no thread {address.thread!r} in this checkpointer. Check its id and the "
            "checkpointer's path, or begin it with run() or start()."
        )
    check_flow(address, run)
    return run


async def lock_existing(tables: Tables, address: Address) -> Run:
    return require(address, await tables.lock(address.thread))


async def check_free(tables: Tables, run: Run) -> None:
    if is_executing(run, await tables.now()):
        host, pid, _ = (run.holder or "").rsplit(" ", 2)
        raise ThreadBusy(
            f"Thread {run.thread!r} is being executed by process {pid} on "
            f"{host.partition('/')[0]}. wait() for its outcome, or cancel() it."
        )


def set_status(run: Run, status: Status, summary: str | None = None) -> None:
    """Any status but "running", which takes a lease. The caller stores the run."""
    run.status, run.summary, run.updated = status, summary, clock.current.now()
    run.token = run.holder = run.wake_at = None
    # Queued runs are due in the order of their queueing, whatever the clock of who takes them.
    run.due = run.place_in_queue(run.updated) if status == "queued" and run.current else None


def queue(run: Run, not_before: float | None) -> None:
    """Queue a run, or have its alarm do so at that time. The caller stores the run."""
    set_status(run, "queued")
    if not_before is not None and not_before > run.updated:
        run.summary = f"delayed until {show_time(not_before)}"
        run.due, run.wake_at = None, not_before


def _to_run(address: Address, new: NewRun) -> Run:
    now = clock.current.now()
    run = Run(new.uid, address.thread, address.flow or "", new.call, new.args, now, now)
    run.notes, run.is_continuation, run.labels = new.notes, new.is_continuation, dict(new.labels)
    run.format, run.module, run.defaults = new.format, new.module, new.defaults
    run.spawned_by = new.spawned_by
    run.scratch, run.priority, run.deadline = new.scratch, new.turn.priority or 0, new.turn.deadline
    return run


async def _begin_journal(tables: Tables, run: Run, arguments: bytes | None) -> None:
    first = Record(
        0, records.STARTED, records.ROOT, records.TOP, run.created, run.flow, value=arguments
    )
    await tables.set_input(run, first)


async def add(
    tables: Tables, address: Address, new: NewRun, before: Run | None, lease: Lease | None = None
) -> Run:
    """Store a run: as the thread's current one, or behind `before` if that is unfinished."""
    run = _to_run(address, new)
    if before is not None:
        run.labels = {**before.labels, **new.labels}
        run.current = before.finished
        _follow(run, before)
        if before.finished:
            await tables.set_current(before, False)
    queue(run, new.turn.not_before)
    if lease is not None:
        await lease.take(tables, run)
    await tables.add_run(run)
    await _begin_journal(tables, run, new.input)
    return run


def _follow(run: Run, before: Run) -> None:
    is_done = before.status == "done"
    run.parent, run.depth = before.id if is_done else before.parent, before.depth + 1 + is_done


async def add_branch(
    tables: Tables, address: Address, new: NewRun, parent: int | None, depth: int
) -> Run:
    """Store a current run that goes on from `parent`. Unfinished runs are cancelled."""
    before = check_flow(address, await tables.lock(address.thread))
    if parent is not None and await tables.run(parent) is None:
        raise ThreadConflict(
            f"Thread {address.thread!r} cannot branch here: the run that gave this one its "
            "`previous` was pruned. Choose a later checkpoint."
        )
    if before is not None:
        await check_free(tables, before)
        before = await _cancel_unfinished(tables, before)
        if not before.finished:
            raise ThreadConflict(
                f"Thread {address.thread!r} cannot branch yet: its run has calls to undo. cancel() "
                "it, and let resume() or a worker roll it back."
            )
    run = await add(tables, address, new, before)
    run.parent, run.depth = parent, depth
    await tables.update_run(run)
    return run


async def _cancel_unfinished(tables: Tables, run: Run) -> Run:
    """Returns the thread's current run, which is unfinished only if it has to roll back."""
    while not run.finished and not run.is_cancelling:
        await cancel_run(tables, run)
        run = await tables.current_run(run.thread) or run
    return run


async def store_done(tables: Tables, run: Run, result: Result | None, summary: str | None) -> None:
    """Give a run a result that no attempt made."""
    set_status(run, "done", summary)
    await tables.update_run(run)
    if result is not None:
        await tables.set_result(run, result)


async def tell_family(tables: Tables, run: Run) -> None:
    """A run has ended, has failed, or begins to roll back. That may concern parent and children."""
    if run.is_in_family:
        from flowfn._runs import family

        await family.on_end(tables, run)


async def waits_for_busy_children(tables: Tables, run: Run) -> bool:
    """Whether it is paused, but will go on with nobody's help."""
    if run.status != "paused" or not run.has_children:
        return False
    from flowfn._runs import family

    return await family.goes_on(tables, run)


def cancelling_children(threads: Sequence[str]) -> Transaction[list[str]]:
    """It returns those for which it comes too late, as they are done."""
    from flowfn._runs import family

    async def cancel(tables: Tables) -> list[str]:
        await family.cancel(tables, threads)
        found = await family.runs_of(tables, threads)
        return [thread for thread, child in found.items() if child.status == "done"]

    return cancel


async def store_finished(tables: Tables, run: Run, *, has_waits: bool = True) -> Run:
    """Store a run that has ended, and return the thread's current run, which may be the next."""
    await tables.update_run(run)
    await tell_family(tables, run)
    if has_waits or run.has_children:
        await tables.withdraw(run.id)
    if run.rollback is not None:
        await tables.set_rollback(run, None)
    scratch.release(run)
    following = await tables.next_queued(run) if run.current else None
    if following is None:
        return run
    await tables.set_current(run, False)
    await tables.set_current(following, True)
    _follow(following, run)
    queue(following, following.wake_at)
    await tables.update_run(following)
    return following


async def begin(
    tables: Tables, address: Address, new: NewRun, before: Run | None, lease: Lease
) -> Taken:
    run = await add(tables, address, new, before, lease)
    return Taken(run, new.input, True, (), await read_front(tables, run.thread))


async def take(
    tables: Tables,
    run: Run,
    lease: Lease,
    labels: Mapping[str, str],
    *,
    has_args: bool = False,
    found: Survey | None = None,
) -> Taken:
    """Take an unfinished run, and settle the deadlines that have passed."""
    from flowfn._savers.taking import survey

    if run.token not in (None, lease.token):
        await check_free(tables, run)
    found = found or (await survey(tables, [run]))[run.id]
    if found.input is None and not has_args:
        raise ThreadConflict(
            f"Thread {run.thread!r} was begun with an argument that cannot be stored, so only "
            "run() with the same arguments continues it. Give any answer with answer() first."
        )
    if found.has_result and run.status in ("failed", "queued"):
        await tables.drop_result(run.id)  # An error is the run's result only until it goes on.
    crashed = run.status == "running" and run.token not in (None, lease.token)
    run.crashes = run.crashes + 1 if crashed else run.crashes if run.status == "running" else 0
    run.labels, run.updated = {**run.labels, **labels}, clock.current.now()
    await lease.take(tables, run, found.at)
    await tables.update_run(run)
    waits = await tables.waits(run.id) if found.has_waits else []
    for wait in waits:
        if wait.state in ("open", "withdrawn") and is_overdue(wait):
            wait.state = "expired"
            await tables.put_wait(run.id, wait)
    taken = Taken(run, found.input, False, tuple(waits), has_records=found.has_records)
    if not found.has_messages:
        return taken
    held = await tables.messages(run.thread, (records.HELD,))
    return taken._replace(front=await read_front(tables, run.thread), held=tuple(held))


def is_overdue(wait: Wait) -> bool:
    return wait.deadline is not None and wait.deadline <= clock.current.now()


async def ensure(
    tables: Tables,
    address: Address,
    new: NewRun,
    is_same_call: Callable[[Run], bool],
    lease: Lease,
    *,
    anew: bool,
) -> Taken | Snapshot | Run:
    """Begin this call, or take it if it is unfinished. A bare `Run` is one with other arguments.

    With `anew`, a run that has ended is followed by a new one, which gets no `previous`.
    """
    run = check_flow(address, await tables.lock(address.thread))
    if run is None or (anew and run.finished):
        before = run and replace(run, status="cancelled", parent=None)
        return await begin(tables, address, new, before, lease)
    if not is_same_call(run):
        return run
    run = await enforce_deadline(tables, run)
    if run.finished:
        return await snapshot(tables, run)
    return await take(tables, run, lease, new.labels, has_args=True)


async def start(
    tables: Tables, address: Address, new: NewRun, lease: Lease, if_unfinished: IfUnfinished
) -> Taken:
    run = await _lock_in_time(tables, address)
    if run is not None and not run.finished:
        if if_unfinished == "continue" or run.uid == new.uid:
            return await take(tables, run, lease, new.labels)
        await check_free(tables, run)
        if if_unfinished == "error":
            raise ThreadConflict(
                f"Thread {run.thread!r} has an unfinished run: {describe_call(run.flow, run.args)}"
                f", with the status {status_of(run, await tables.now())!r}. resume() or cancel() "
                'it first, or open the thread with if_unfinished="cancel" or "continue".'
            )
        run = await _cancel_unfinished(tables, run)
        if not run.finished:  # The caller rolls it back, and then starts again.
            return await take(tables, run, lease, {})
    return await begin(tables, address, new, run, lease)


async def enqueue(
    tables: Tables, address: Address, new: NewRun, if_unfinished: IfUnfinished = "error"
) -> Snapshot:
    before = await _lock_in_time(tables, address)
    if before is not None and not before.finished:
        if if_unfinished == "skip":
            return await snapshot(tables, before)
        if if_unfinished == "replace":
            last = await tables.last_queued(before) or before
            if not await _has_begun(tables, last):
                return Snapshot(await _replace(tables, address, new, last), "queued", [], None)
    return Snapshot(await add(tables, address, new, before), "queued", [], None)


async def _has_begun(tables: Tables, run: Run) -> bool:
    if run.status != "queued" or run.is_continuation or run.scratch or run.spawned_by:
        return True
    return bool(await tables.last_seq(run.id) or await tables.waits(run.id))


async def _replace(tables: Tables, address: Address, new: NewRun, old: Run) -> Run:
    """The run keeps its ids, so whoever waits for it or watches it follows the new call."""
    run = _to_run(address, new)
    run.id, run.uid, run.current = old.id, old.uid, old.current
    run.parent, run.depth, run.labels = old.parent, old.depth, {**old.labels, **new.labels}
    queue(run, new.turn.not_before)
    await tables.rewrite_run(run)
    await _begin_journal(tables, run, new.input)
    return run


async def cancel(tables: Tables, address: Address, *, undo: bool = True) -> Snapshot:
    run = await lock_existing(tables, address)
    if not run.finished:
        await cancel_run(tables, run, undo=undo)
    return await snapshot(tables, run)


async def cancel_run(
    tables: Tables, run: Run, why: str | None = None, *, undo: bool = True
) -> None:
    """Cancel an unfinished run of a locked thread. It may be one that waits behind another.

    One that is inside a rollback block stays unfinished, until an attempt has made its undo calls.
    """
    if run.deadline is not None:  # It must not cancel the run a second time.
        run.deadline = None
        await tables.set_alarm(run.id, None)
    if run.rollback is None or not undo:
        set_status(run, "cancelled", why)  # Its executor, if it has one, loses the lease.
        await store_finished(tables, run)
        return
    is_new = not run.is_cancelling
    if is_new:
        await tables.set_rollback(run, records.CANCELLING + (why or ""))
        await tell_family(tables, run)
        await tables.withdraw(run.id)
    # An executor keeps the lease, to record the steps in flight: they may have to be undone too.
    if (is_new or run.status == "failed") and not is_executing(run, await tables.now()):
        set_status(run, "queued")
    await tables.update_run(run)


def is_past_deadline(run: Run) -> bool:
    return run.deadline is not None and run.deadline <= clock.current.now() and not run.finished


async def enforce_deadline(tables: Tables, run: Run) -> Run:
    """Cancel a run of a locked thread if it is past its deadline, and return it as it then is."""
    if run.deadline is None or not is_past_deadline(run):
        return run
    await cancel_run(tables, run, f"its deadline passed at {show_time(run.deadline)}")
    return await tables.run(run.id) or run


async def _lock_in_time(tables: Tables, address: Address) -> Run | None:
    """Lock a thread, and return its current run once those past their deadline are cancelled."""
    while (run := check_flow(address, await tables.lock(address.thread))) and is_past_deadline(run):
        await enforce_deadline(tables, run)
    return run


async def retry(tables: Tables, address: Address, turn: Turn) -> Snapshot:
    run = await lock_existing(tables, address)
    if run.status not in UNDER_WAY:  # Else the workers have it already.
        await retry_run(tables, run, turn)
    return await snapshot(tables, run)


async def retry_run(tables: Tables, run: Run, turn: Turn) -> None:
    """Queue the failed run of a locked thread. If this refuses, it has stored nothing."""
    about = f"Thread {run.thread!r} cannot be retried"
    if run.status != "failed":
        raise ThreadConflict(f"{about}: its run is {run.status}, and has not failed.")
    if run.is_of_evaluation:
        raise ThreadConflict(f"{about} by a worker: it belongs to an evaluation. Evaluate again.")
    if await tables.input(run.id) is None:
        raise ThreadConflict(
            f"{about} by a worker: it was begun with an argument that cannot be stored, so only "
            "run() with the same arguments continues it."
        )
    run.priority = run.priority if turn.priority is None else turn.priority
    run.deadline = run.deadline if turn.deadline is None else turn.deadline
    if run.deadline is not None and run.deadline <= max(clock.current.now(), turn.not_before or 0):
        raise ThreadConflict(
            f"{about} before its deadline, {show_time(run.deadline)}. Give it a later deadline=."
        )
    queue(run, turn.not_before)
    await tables.update_run(run)


async def delete(tables: Tables, address: Address) -> None:
    check_flow(address, await tables.lock(address.thread))
    gone = await tables.runs(address.thread)
    if any(run.is_in_family for run in gone):
        from flowfn._runs import family

        gone = await family.with_descendants(tables, gone)
    for run in gone:
        scratch.release(run)
    for thread in {address.thread, *(run.thread for run in gone)}:
        await tables.delete_thread(thread)


async def wake(tables: Tables, run: Run) -> None:
    """Something has come for the run. If it is executing, the commit that pauses it will see."""
    if _needs_waking(run):
        set_status(run, "queued")
        await tables.update_run(run)


def _needs_waking(run: Run) -> bool:
    return run.status not in ("running", "queued") or (run.is_parked and not run.is_delayed)


async def send(
    tables: Tables, address: Address, topic: str, value: bytes, name: str | None
) -> None:
    run = check_flow(address, await tables.lock(address.thread))
    is_new = await tables.add_message(address.thread, topic, name, value, clock.current.now())
    if (
        is_new
        and run is not None
        and _needs_waking(run)
        and await tables.is_receiving(run.id, topic)
    ):
        await wake(tables, run)


def to_statuses(given: Status | Iterable[Status] | None) -> set[Status]:
    wanted = {given} if isinstance(given, str) else set(given or ())
    for each in wanted:
        check_choice("status", each, Status)
    return wanted


def as_stored(statuses: Iterable[Status]) -> set[Status]:
    """That a run has crashed is not stored, so the caller must sort out the running ones."""
    return {"running" if each == "crashed" else each for each in statuses}
