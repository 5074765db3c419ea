"""One run in a worker's hands, from its claim until the worker lets go."""

from __future__ import annotations

import logging
from dataclasses import replace

from flowfn._api.operations import Operations
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import Host
from flowfn._lowlevel.stopping import Stopper
from flowfn._model.errors import LeaseLost, StorageError
from flowfn._model.tracebacks import trim
from flowfn._runs.runs import Taken
from flowfn._savers.lease import Lease
from flowfn._worker import claiming

_log = logging.getLogger("flowfn")


class Aborted(BaseException):
    """The worker could not wait any longer."""


class Assignment(Stopper):
    """A run that the worker has claimed, and the means to drain or abort its attempts."""

    def __init__(self, operations: Operations, lease: Lease, taken: Taken) -> None:
        super().__init__()
        self.lease = lease
        self.taken = taken
        self.is_over = False
        self.met_fault = False
        self._do = replace(operations, on_attempt=self.attach)

    async def execute(self, host: Host) -> None:
        """Whatever the run raises is logged, and ends nothing else."""
        try:
            outcome = await self._do.execute(host, self.lease, self.taken)
            _log.debug("The worker left thread %r %s.", outcome.thread_id, outcome.status)
        except BaseException as caught:
            if self.error is None:
                await self._report(host, caught.error if isinstance(caught, Raised) else caught)

    async def _report(self, host: Host, error: BaseException) -> None:
        thread = self.taken.run.thread
        if isinstance(error, LeaseLost | StorageError):
            self.met_fault = isinstance(error, StorageError)
            _log.warning("The worker let go of thread %r. %s", thread, error)
            return
        try:
            exited = await self._do.write(host, lambda t: claiming.note_exit(t, self.lease))
        except StorageError:
            exited, self.met_fault = False, True
        _log.error("Thread %r %s.", thread, "exited" if exited else "failed", exc_info=trim(error))
