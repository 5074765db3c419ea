"""Turn a stored run into an `Outcome`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from flowfn._checkpointers.base import Checkpointer
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import stored_interrupt
from flowfn._model.errors import SerializationError, ThreadConflict, UnknownThread
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Result, Run, Wait
from flowfn._runs import runs
from flowfn._runs.execution import RESULT
from flowfn._runs.runs import Snapshot
from flowfn._savers.tables import Tables


def from_snapshot(checkpointer: Checkpointer, snapshot: Snapshot) -> Outcome[Any]:
    run, codec = snapshot.run, checkpointer._codec

    def stored_result() -> Result | None:
        # A listing leaves results in the database until one is asked for.
        read = checkpointer._saver.read
        return snapshot.result or read(lambda t: t.result(run.id), may_block=True).result()

    def load_details() -> dict[str, Any]:
        result = stored_result() if run.status == "done" and not run.was_continued else None
        from flowfn._runs.details import details_of, stored_view

        return details_of(run, snapshot.waits, stored_view(result.view if result else None))

    def load_result() -> Any:
        if run.was_continued:
            raise ThreadConflict(
                f"This run of thread {run.thread!r} continued as new, so it has no value. See the "
                "thread's outcome()."
            )
        if (result := stored_result()) is None:
            raise UnknownThread(f"Thread {run.thread!r} was deleted after it was listed.")
        load = codec.load if snapshot.status == "done" else codec.load_error
        with _naming(run, "its result"):
            return load(result.value, RESULT)

    def load_interrupts() -> tuple[Interrupt, ...]:
        asked = (to_interrupt(checkpointer, run, wait) for wait in snapshot.waits)
        return tuple(filter(None, asked))

    load_children = partial(children_of, checkpointer, run)
    return Outcome(run, snapshot.status, load_result, load_interrupts, load_children, load_details)


def children_of(checkpointer: Checkpointer, run: Run) -> tuple[Outcome[Any], ...]:
    if not run.has_children:
        return ()
    from flowfn._runs import family

    async def look(tables: Tables) -> list[Snapshot]:
        return await listing(tables, await family.children_of(tables, run))

    found = blocking(runs.read_statuses, checkpointer._saver, look)
    return tuple(from_snapshot(checkpointer, each) for each in found)


def to_interrupt(checkpointer: Checkpointer, run: Run, wait: Wait) -> Interrupt | None:
    """None if it waits for something other than an answer."""
    with _naming(run, f"the question {wait.preview}"):
        return stored_interrupt(checkpointer._codec, wait)


@contextmanager
def _naming(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except SerializationError as error:
        raise SerializationError(f"Thread {run.thread!r}, {what}: {error}.") from error


async def listing(tables: Tables, found: list[Run]) -> list[Snapshot]:
    now = await tables.now()
    waits = await tables.open_waits([run.id for run in found if not run.finished])
    return [Snapshot(run, runs.status_of(run, now), waits.get(run.id, []), None) for run in found]
