"""Go on from a checkpoint of a graph, with another state or in another way.

A branch is two new runs. The first is done at once, and its result is the state and what is to
run next. The second gets that as `previous`. So a branch's state is stored as a delta too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flowfn._adapter.request import Config
from flowfn._adapter.state.branches import Branch, leave_to_caller, run_with
from flowfn._adapter.state.checkpoints import (
    Origin,
    checkpoint_id,
    notes_of,
    wanted_checkpoint,
)
from flowfn._api.operations import Operations
from flowfn._codec.preview import preview
from flowfn._lowlevel import Host
from flowfn._model import clock, records
from flowfn._model.errors import SerializationError, ThreadConflict
from flowfn._model.records import Record, Result, Run
from flowfn._runs import answers, history, runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import RESULT
from flowfn._runs.runs import NewRun
from flowfn._savers.tables import Tables
from flowfn.graph._checkpoints import GraphCheckpoint, of_graph
from flowfn.graph._frontier import Frontier, NodeRecord, to_saved
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import EDIT, Position, key_at
from flowfn.graph._schema import Values


@dataclass
class BranchPoint:
    """The checkpoint that a config names, or the thread's newest."""

    plan: GraphPlan
    do: Operations
    config: Config
    checkpoint: GraphCheckpoint | None = None
    is_newest: bool = True

    async def read(self, host: Host) -> BranchPoint:
        async def look(tables: Tables) -> None:
            address = self.do.address
            current = runs.check_flow(address, await tables.current_run(address.thread))
            supply = partial(of_graph, self.plan)
            found = (await Branch.at(tables, self.do, self.config, supply, current)).base
            assert isinstance(found, GraphCheckpoint | None)
            self.checkpoint = found
            self.is_newest = found is None or (
                found.run.current and found.superstep is found.view.recorded.supersteps[-1]
            )

        await host.read(self.do.checkpointer._saver, look)
        return self

    def state(self) -> tuple[Values, Frontier]:
        if self.checkpoint is None:
            return self.plan.keys.initial(), Frontier()
        return self.checkpoint.view.state(self.checkpoint.superstep)

    async def branch(
        self, host: Host, source: str, values: Values, frontier: Frontier, input: Any = None
    ) -> str:
        """Queue the branch for the caller to run. Returns the id of its first checkpoint."""
        do, base = self.do, self.checkpoint
        new = run_with(do, ((input,), {}))
        new = replace(
            new, notes=notes_of(self.config, Origin(new.uid, source, base.id if base else None))
        )
        result = Result(self._dump(to_saved(values, frontier), RESULT))
        depth = base.step + 2 if base else int(source == "update")

        async def transaction(tables: Tables) -> Run:
            if wanted_checkpoint(self.config) is None:
                await self._check_unchanged(tables)
            carrier = NewRun(runs.NO_CALL, "", None)
            before = await runs.add_branch(tables, do.address, carrier, None, 0)
            await runs.store_done(tables, before, result, preview(self.plan.shown(values)))
            run = await runs.add_branch(tables, do.address, new, before.id, depth)
            await leave_to_caller(tables, do, run)
            return run

        return checkpoint_id(await do.write(host, transaction), 0)

    async def answer_again(self, host: Host, given: list[Answer]) -> None:
        do, base = self.do, self.checkpoint
        assert base is not None
        await do.write(host, lambda t: Branch(t, do, self.config, base).answer(base, given))

    async def command(self, host: Host, record: NodeRecord, given: list[Answer]) -> None:
        """Put an update and a `goto` before the superstep that waits, together with the answers."""
        do, base = self.do, self.checkpoint
        assert base is not None
        position = base.position, len(base.superstep.commands)
        call, key = Position(*position), key_at(records.ROOT, EDIT.name, *position)
        value = self._dump(record, key)

        async def transaction(tables: Tables) -> None:
            run = await runs.lock_existing(tables, do.address)
            await runs.check_free(tables, run)
            await self._check_unchanged(tables)
            await answers.answer(tables, do.address, do.checkpointer._codec, given)
            seq, now = await tables.last_seq(run.id) + 1, clock.current.now()
            first = EDIT.name, call.digest, call.preview(), seq
            row = Record(seq, records.DONE, key, records.ROOT, now, *first, None, value)
            await history.queue_with(tables, run, [row._replace(preview=preview(record))])
            await leave_to_caller(tables, do, run)

        await do.write(host, transaction)

    def _dump(self, value: Any, bound_to: bytes) -> bytes:
        try:
            return self.do.checkpointer._codec.dump(value, bound_to)
        except SerializationError as error:
            raise SerializationError(f"The state was not changed: {error}.") from error

    async def _check_unchanged(self, tables: Tables) -> None:
        """Refuse if the thread has moved on: reducers and routers ran on what was read before."""
        base, thread = self.checkpoint, self.do.address.thread
        run = await tables.lock(thread)
        if run is not None:
            await runs.check_free(tables, run)
        now = run and (run.id, await tables.last_seq(run.id))
        if now != (base and (base.run.id, base.view.recorded.history.last_seq)):
            raise ThreadConflict(
                f"Thread {thread!r} moved on meanwhile. Nothing changed: try again."
            )
