"""`enqueue`, `send`, `answer` and `cancel` in a flow's body, where each is a recorded step.

The other thread may be in another database, so the step's record cannot be committed with the
operation. A receipt is: a spent message on that thread, named after the step. If the process dies
before the record is written, the next attempt finds the receipt and does nothing more.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from flowfn._api import outcomes
from flowfn._api.operations import Operations
from flowfn._lowlevel import Ending, Host, RunningStep, as_body, built_in, steps
from flowfn._model.errors import ThreadConflict, UnknownThread
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Run
from flowfn._runs import receipts, runs
from flowfn._runs.runs import Snapshot
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables

_KEPT = "uid thread flow created updated labels summary wake_at priority deadline spawned_by"

# What tells one call from another, and is shown of it.
_SPECS = {
    "enqueue": built_in("enqueue", lambda thread, /, *args, **kwargs: None),
    "send": built_in("send", lambda thread, topic, value=None, id=None: None),
    "answer": built_in("answer", lambda thread, value, to=None, by=None: None),
    "cancel": built_in("cancel", lambda thread: None),
}


def call(do: Operations, name: str, given: tuple[Any, ...], *, is_async: bool) -> Any:
    """Make the operation of this name a step. This returns what it does, or a coroutine of that."""
    args, kwargs = _identity(name, given)
    spec = _SPECS[name]
    # After a fork or a redo, the child is another, which must be told anew.
    may_differ = do.is_child or "id" in kwargs
    spec = replace(
        spec,
        binder=spec.binder.unwatched,
        is_async=is_async,
        on_mismatch="run" if may_differ else None,
        body=as_body(lambda step: _perform(step, do, name, given)),
    )
    kept = steps.call(spec, (do.address.thread, *args), kwargs)

    async def present() -> Outcome[Any] | None:
        return _present(do, await kept)

    return present() if is_async else _present(do, kept)


def _identity(name: str, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if name == "enqueue":
        args, kwargs = given[0]
        return args, kwargs
    if name == "send":
        topic, value, id = given
        return (topic,), {"value": value} if id is None else {"id": id}
    return (tuple(given[0][0]) if name == "answer" and given[0] else ()), {}


async def _perform(step: RunningStep, do: Operations, name: str, given: tuple[Any, ...]) -> Ending:
    receipt = _Receipt(do.address.thread, f"flowfn step {step.id}")
    operation: Callable[..., Awaitable[Any]] = getattr(replace(do, around=receipt.around), name)
    host: Host = step.host
    await step.attempt.commit_all(host)  # What led to this call must not be lost once it is made.
    if step.is_abandoned:
        return Ending()
    try:
        await operation(host, *given)
    except Exception as error:
        return Ending(error=error)
    if (found := receipt.snapshot) is None:
        return Ending()
    asked = [wait.id for wait in found.waits if wait.kind == "interrupt"]
    run = {field: getattr(found.run, field) for field in _KEPT.split()}
    return Ending({"status": found.status, "asked": asked, "run": run})


class _Receipt:
    """Lets a transaction take effect only once. Its topic is the uid of the run that it was on."""

    def __init__(self, thread: str, name: str) -> None:
        self._thread, self._name = thread, name
        self.snapshot: Snapshot | None = None

    def around(self, transaction: Transaction[Any]) -> Transaction[Any]:
        async def once(tables: Tables) -> Snapshot | None:
            thread, name = self._thread, self._name
            current = await tables.lock(thread)
            if (uid := await receipts.find(tables, thread, name)) is not None:
                run = uid and (await tables.run_by_uid(thread, uid) or current)
                self.snapshot = await runs.snapshot(tables, run) if run else None
                return self.snapshot
            found: Snapshot | None = await transaction(tables)
            self.snapshot = found
            await receipts.add(tables, thread, name, found.run.uid if found else "")
            return self.snapshot

        return once


def _present(do: Operations, kept: dict[str, Any] | None) -> Outcome[Any] | None:
    """The outcome as it was then. Its value and its questions are read only if they are wanted."""
    if kept is None:
        return None
    then, status = Run(call=b"", args="", **kept["run"]), kept["status"]

    async def look(tables: Tables) -> Snapshot:
        if (run := await tables.run_by_uid(then.thread, then.uid)) is None:
            raise UnknownThread(f"That run of thread {then.thread!r} has been deleted since.")
        asked = [wait for wait in await tables.waits(run.id) if wait.id in kept["asked"]]
        return (await runs.snapshot(tables, run))._replace(waits=asked)

    def now() -> Outcome[Any]:
        found = do.checkpointer._saver.read(look, may_block=True).result()
        return outcomes.from_snapshot(do.checkpointer, found)

    def load_result() -> Any:
        if (outcome := now()).status != status:
            raise ThreadConflict(f"Thread {then.thread!r} was {status}, and has gone on since.")
        return outcome.value if outcome.error is None else outcome.error

    def load_interrupts() -> tuple[Interrupt, ...]:
        return now().interrupts if kept["asked"] else ()

    def load_details() -> dict[str, Any]:
        return outcome._details if (outcome := now()).status == status else {}

    return Outcome(then, status, load_result, load_interrupts, lambda: now().children, load_details)
