"""What a person can do to one run with only the database: on the web page, or through its API.

Whoever looked at a run first passes its `version` as `seen`. The act then does nothing, and raises
`RunChanged`, if the run has moved on since. No act loads a stored value or executes anything: a run
that is to go on is queued for the workers.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from flowfn._api.operations import Records
from flowfn._lowlevel import MESSAGE, Host
from flowfn._model.errors import SerializationError, ThreadConflict
from flowfn._model.options import check_text, to_thread_id
from flowfn._model.records import Run, Status
from flowfn._runs import history, runs
from flowfn._runs.execution import INPUT
from flowfn._runs.runs import Address, Snapshot
from flowfn._savers.tables import Tables

Act = Literal["retry", "cancel", "redo", "fork", "send"]


class RunChanged(ThreadConflict):
    """The run is no longer as it was when someone decided what to do with it."""


def version(run: Run) -> str:
    """A text that changes whenever a thread's current run or its status does."""
    return f"{run.uid}-{run.status}-{run.updated:.6f}"


def offered(run: Run, status: Status) -> list[Act]:
    """The acts that make sense for a run as it stands."""
    fits: dict[Act, bool] = {
        "retry": status == "failed",
        "send": not run.finished and not run.is_cancelling,
        "redo": status != "running" and not run.is_cancelling,
        "fork": True,
        "cancel": not run.finished and not run.is_cancelling,
    }
    if run.is_of_evaluation:  # No worker would go on with it.
        fits = {"cancel": fits["cancel"]}
    return [act for act, is_fit in fits.items() if is_fit and run.current]


async def retry(host: Host, records: Records, *, seen: str | None = None) -> Snapshot:
    async def change(tables: Tables, run: Run) -> Snapshot:
        await runs.retry_run(tables, run, records.queueing.from_now())
        return await runs.snapshot(tables, run)

    return await _act(host, records, seen, change)


async def cancel(
    host: Host, records: Records, *, seen: str | None = None, undo: bool = True
) -> Snapshot:
    async def change(tables: Tables, run: Run) -> Snapshot:
        if run.status == "done":
            raise ThreadConflict(f"Thread {run.thread!r} cannot be cancelled: its run is done.")
        return await runs.cancel(tables, records.address, undo=undo)

    return await _act(host, records, seen, change)


async def redo(
    host: Host, records: Records, step: str | None, *, seen: str | None = None
) -> Snapshot:
    """Void the step of this id or name, or with None every failed one, and queue the run."""

    async def change(tables: Tables, run: Run) -> Snapshot:
        await _check_workers_can_run(tables, run, "redone")
        return await history.redo(tables, records.address, step)

    return await _act(host, records, seen, change)


async def fork(
    host: Host,
    records: Records,
    new_thread: str,
    before: str | None = None,
    *,
    seen: str | None = None,
) -> Snapshot:
    """Copy the run, or what came before a step, to a new thread. This gives the copy."""
    new = Address(to_thread_id(new_thread))

    async def change(tables: Tables, run: Run) -> Snapshot:
        await _check_workers_can_run(tables, run, "forked")
        await history.fork(tables, records.address, new.thread, before, records.labels)
        return await runs.snapshot(tables, await runs.lock_existing(tables, new))

    return await _act(host, records, seen, change)


async def send(
    host: Host,
    records: Records,
    topic: str,
    value: Any,
    name: str | None = None,
    *,
    seen: str | None = None,
) -> Snapshot:
    """Leave a message in a form that the run's own process can load.

    A message waits its turn, so the run that was `seen` may have moved on, but not have ended.
    """
    check_text("The topic", topic)
    if name is not None:
        check_text("id=", name)
    codec = records.checkpointer._codec

    async def change(tables: Tables, run: Run) -> Snapshot:
        if seen is not None and (run.finished or not seen.startswith(f"{run.uid}-")):
            raise RunChanged(f"Nothing was sent: that run of thread {run.thread!r} has ended.")
        arguments = await tables.input(run.id)
        try:  # A message under another serializer or secret would stop the run for good.
            if arguments is None:
                data = codec.dump(value, MESSAGE)
            else:
                data = codec.dump_beside(value, MESSAGE, arguments, INPUT)
        except SerializationError as error:
            raise SerializationError(f"The message on {topic!r} was not sent: {error}.") from None
        await runs.send(tables, records.address, topic, data, name)
        return await runs.snapshot(tables, await tables.run(run.id) or run)

    return await _act(host, records, None, change)


async def _act(
    host: Host,
    records: Records,
    seen: str | None,
    change: Callable[[Tables, Run], Awaitable[Snapshot]],
) -> Snapshot:
    async def transaction(tables: Tables) -> Snapshot:
        run = await runs.lock_existing(tables, records.address)
        if seen not in (None, version(run)):
            status = runs.status_of(run, await tables.now())
            raise RunChanged(
                f"Nothing was done: the run of thread {run.thread!r} has changed since you saw it, "
                f"and is now {status}. Look at it again first."
            )
        return await change(tables, run)

    return await records.write(host, transaction)


async def _check_workers_can_run(tables: Tables, run: Run, done: str) -> None:
    if run.call != runs.NO_CALL and await tables.input(run.id) is None:
        raise ThreadConflict(
            f"Thread {run.thread!r} cannot be {done} for a worker: it was begun with an argument "
            "that cannot be stored, so only run() with the same arguments continues it."
        )
