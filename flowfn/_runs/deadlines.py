"""The executor's part in a run's deadline. Workers see to the runs that nobody executes."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from flowfn._concurrency import background
from flowfn._concurrency.signal import run_now
from flowfn._engine.attempt import CLOSED, Attempt
from flowfn._hosts.blocking import BLOCKING
from flowfn._model import clock
from flowfn._model.errors import StorageError
from flowfn._model.records import Run
from flowfn._runs import runs, scratch
from flowfn._savers.lease import Lease
from flowfn._savers.tables import Tables

_LONGEST_WAIT = 0.5  # The clock may be set meanwhile, or be a fake one.


def enforce(attempt: Attempt, lease: Lease) -> None:
    """Cancel the run at its deadline, if this attempt, which is about to start, lasts so long."""
    run = lease.run

    def look() -> None:
        if attempt.stage is CLOSED or run.deadline is None:
            return
        if (left := run.deadline - clock.current.now()) > 0:
            background.after(min(left, _LONGEST_WAIT), look)
        else:
            background.submit(cancel)

    def cancel() -> None:
        with suppress(StorageError):  # The attempt meets the same fault.
            run_now(scratch.commit(BLOCKING, lease.saver, partial(_cancel, held=run)))
        lease.saver.announce()
        attempt.tend_lease()

    if runs.is_past_deadline(run):
        attempt.abort(attempt.lost_lease())  # Nothing starts, and its last commit cancels the run.
    else:
        look()


async def _cancel(tables: Tables, held: Run) -> None:
    run = await tables.lock(held.thread)
    if run is not None and run.id == held.id and run.status != "failed":
        await runs.enforce_deadline(tables, run)
