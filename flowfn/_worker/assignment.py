"""One run in a worker's hands, from its claim until the worker lets go."""

from __future__ import annotations

from dataclasses import replace

from flowfn._api.operations import Operations
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import Host
from flowfn._lowlevel.stopping import Stopper
from flowfn._model.errors import LeaseLost, StorageError
from flowfn._model.log import log
from flowfn._model.records import Run
from flowfn._model.tracebacks import trim
from flowfn._runs.runs import Address, Taken, set_status
from flowfn._savers import due
from flowfn._savers.lease import Lease
from flowfn._savers.tables import Tables


class Assignment(Stopper):
    """A run that the worker has claimed, and the means to drain or abort its attempts."""

    def __init__(self, operations: Operations, lease: Lease, taken: Taken) -> None:
        super().__init__()
        self.lease = lease
        self.taken = taken
        self.is_over = False
        self.met_fault = False
        address = Address(taken.run.thread, taken.run.flow)
        self.operations = replace(operations, address=address, on_attempt=self.attach)

    async def execute(self, host: Host) -> None:
        """Whatever the run raises is logged, and ends nothing else."""
        try:
            outcome = await self.operations.execute(host, self.lease, self.taken)
            log.debug("The worker left thread %r %s.", outcome.thread_id, outcome.status)
        except BaseException as caught:
            if self.error is None:
                await self._report(host, caught.error if isinstance(caught, Raised) else caught)

    async def _report(self, host: Host, error: BaseException) -> None:
        thread = self.taken.run.thread
        if isinstance(error, LeaseLost | StorageError):
            self.met_fault = isinstance(error, StorageError)
            log.warning("The worker let go of thread %r. %s", thread, error)
            return
        try:
            exited = await self.operations.write(host, lambda t: _note_exit(t, self.lease))
        except StorageError:
            exited, self.met_fault = False, True
        log.error("Thread %r %s.", thread, "exited" if exited else "failed", exc_info=trim(error))


async def _left_running(tables: Tables, lease: Lease) -> Run | None:
    run = await tables.lock(lease.run.thread)
    is_ours = run is not None and run.id == lease.run.id and run.token in (None, lease.token)
    return run if run is not None and is_ours and run.status == "running" else None


async def _note_exit(tables: Tables, lease: Lease) -> bool:
    """If the attempt broke off without a verdict, as at `sys.exit()`, count that as a crash."""
    run = await _left_running(tables, lease)
    if run is not None and run.token is None:
        run.crashes = 1 if await due.has_progressed(tables, lease.run) else run.crashes + 1
        await tables.update_run(run)
    return run is not None


async def hand_back(tables: Tables, lease: Lease) -> None:
    """Queue a run that the worker has aborted, even if a sync step of it has yet to return."""
    if run := await _left_running(tables, lease):
        set_status(run, "queued")
        await tables.update_run(run)
