"""Run the steps of one superstep side by side."""

from __future__ import annotations

from collections.abc import Callable

from flowfn._adapter.nested import result_of
from flowfn._engine.batch import Batch
from flowfn._engine.host import Host
from flowfn._engine.spec import Spec
from flowfn._engine.step import Step
from flowfn._hosts.future import Future
from flowfn.graph._nodes import Job


class Parallel(Batch):
    """As with a map's items, a pause of one does not stop the rest."""

    async def run(
        self, position: int, calls: list[tuple[Job, Spec]], collect: Callable[[Job, Step], None]
    ) -> None:
        """Raises the first failure in the order of the calls, once all have ended or paused."""
        host: Host = self._scope.host
        ended: dict[int, Step] = {}
        try:
            for index, (job, spec) in enumerate(calls):
                if step := self.add(index, (position, job.task.send), {"job": job}, spec=spec):
                    collect(job, ended.setdefault(index, step))
            while self.in_flight:
                if isinstance(found := self.next_ended(), tuple):
                    collect(calls[found[0]][0], ended.setdefault(*found))
                else:
                    await host.wait(found)
        except BaseException:
            self.give_up(cancel=False)
            raise
        endings = (ended[index].ending for index in sorted(ended))
        error = next((each.error for each in endings if each and each.error is not None), None)
        self.finish(failed=error is not None)
        await result_of(host, Future(self.stand_in))
        if error is not None:
            raise error
