"""Turn what the engine reports into an `Outcome`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from flowfn._api.checkpointers import Checkpointer
from flowfn._engine import runs
from flowfn._engine.execution import RESULT, Report
from flowfn._engine.runs import Snapshot
from flowfn._hosts.calling import Raised
from flowfn._model.errors import SerializationError, UnknownThread
from flowfn._model.outcome import Interrupt, Outcome, to_datetime
from flowfn._model.records import Run, Wait
from flowfn._savers.tables import Tables


def from_snapshot(checkpointer: Checkpointer, snapshot: Snapshot) -> Outcome[Any]:
    run, codec = snapshot.run, checkpointer._codec

    def load_result() -> Any:
        # A listing leaves results in the database until one is asked for.
        read = checkpointer._saver.read
        result = snapshot.result or read(lambda t: t.result(run.id), may_block=True).result()
        if result is None:
            raise UnknownThread(f"Thread {run.thread!r} was deleted after it was listed.")
        load = codec.load if snapshot.status == "done" else codec.load_error
        return _load(run, "its result", load, result.value, RESULT)

    def load_interrupts() -> tuple[Interrupt, ...]:
        asked = (wait for wait in snapshot.waits if wait.kind == "interrupt")
        return tuple(to_interrupt(checkpointer, run, wait) for wait in asked)

    return Outcome(run, snapshot.status, load_result, load_interrupts)


def to_interrupt(checkpointer: Checkpointer, run: Run, wait: Wait) -> Interrupt:
    what, load = f"the question {wait.preview}", checkpointer._codec.load
    return Interrupt(
        _load(run, what, load, wait.question or b"", wait.step),
        wait.id,
        None if wait.schema is None else json.loads(wait.schema),
        wait.key,
        None if wait.deadline is None else to_datetime(wait.deadline),
    )


def _load(run: Run, what: str, load: Callable[[bytes, bytes], Any], data: bytes, to: bytes) -> Any:
    try:
        return load(data, to)
    except SerializationError as error:
        raise SerializationError(f"Thread {run.thread!r}, {what}: {error}.") from error


def from_report(report: Report) -> Outcome[Any]:
    """What the caller of an attempt gets. The flow's own exception is raised."""
    value, error = report.ending or (None, None)
    if error is not None:
        raise Raised(error)
    asks = sorted(report.asks, key=lambda ask: (ask.wait.began, ask.step.number))
    asked = tuple(ask.interrupt for ask in asks if ask.interrupt)
    return Outcome(report.snapshot.run, report.snapshot.status, lambda: value, lambda: asked)


async def listing(tables: Tables, found: list[Run]) -> list[Snapshot]:
    now = await tables.now()
    waits = await tables.open_waits([run.id for run in found if not run.finished])
    return [Snapshot(run, runs.status_of(run, now), waits.get(run.id, []), None) for run in found]
