"""Go on from a checkpoint of a graph, with another state or in another way.

A branch is two new runs. The first is done at once, and its result is the state and what is to
run next. The second gets that as `previous`. So a branch's state is stored as a delta too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flowfn._adapter.request import Config, merged
from flowfn._adapter.state.branches import Branch, leave_to_caller, run_with
from flowfn._adapter.state.checkpoints import checkpoint_id
from flowfn._adapter.state.configs import Origin, notes_of, wanted_checkpoint
from flowfn._adapter.state.snapshots import config_of
from flowfn._api.operations import Operations
from flowfn._codec.preview import preview
from flowfn._lowlevel import Host, Spec
from flowfn._model import clock, records
from flowfn._model.errors import SerializationError, ThreadConflict
from flowfn._model.records import Record, Result, Run
from flowfn._runs import answers, history, runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import RESULT
from flowfn._runs.runs import NewRun
from flowfn._savers.tables import Tables
from flowfn.graph._carrying import state_to_go_on_from
from flowfn.graph._checkpoints import GraphCheckpoint, of_graph
from flowfn.graph._frontier import (
    Frontier,
    NodeRecord,
    to_saved,
)
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import EDIT, Position, key_at
from flowfn.graph._schema import Values
from flowfn.graph._updates import Draft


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
            self.is_newest = found is None or found.is_head

        await host.read(self.do.checkpointer._saver, look)
        return self

    def state(self) -> tuple[Values, Frontier]:
        if self.checkpoint is None:
            return self.plan.keys.initial(self.plan.keys.defaults({})), Frontier()
        values, frontier = state_to_go_on_from(self.checkpoint)
        return values, replace(frontier, is_held=False)

    async def branch(
        self, host: Host, source: str, values: Values, frontier: Frontier, input: Any = None
    ) -> str:
        """Queue the branch for the caller to run. Returns the id of its first checkpoint."""
        do, base = self.do, self.checkpoint
        new = run_with(do, ((input,), {}))
        origin = Origin(new.uid, source, base.id if base else None)
        new = replace(new, notes=notes_of(self.config, origin))
        result = Result(_dump(do, to_saved(values, frontier), RESULT))
        depth = base.step + 2 if base else int(source == "update")

        async def transaction(tables: Tables) -> Run:
            if wanted_checkpoint(self.config) is None:
                await check_unchanged(tables, do.address.thread, base)
            carrier = NewRun(runs.NO_CALL, "", None)
            before = await runs.add_branch(tables, do.address, carrier, None, 0)
            await runs.store_done(tables, before, result, preview(self.plan.shown(values)))
            run = await runs.add_branch(tables, do.address, new, before.id, depth)
            await leave_to_caller(tables, do, run)
            return run

        return checkpoint_id(await do.write(host, transaction), 0)

    async def update(self, host: Host, drafts: Sequence[Draft]) -> dict[str, Any]:
        """Add these checkpoints, and wait at the last as at a breakpoint. Returns its config."""
        for draft in drafts[1:]:  # None is stored unless all can be.
            _dump(self.do, (to_saved(draft.values, draft.frontier), draft.input), RESULT)
        added: dict[str, Any] = {}
        for draft in drafts:
            config, held = merged(self.config, added), replace(draft.frontier, is_held=True)
            base = await replace(self, config=config).read(host) if added else self
            id = await base.branch(host, draft.source, draft.values, held, draft.input)
            await self.do.resume(host, [])
            added = config_of(self.do.address.thread, id)
        return added

    async def answer_again(self, host: Host, given: list[Answer]) -> None:
        do, base = self.do, self.checkpoint
        assert base is not None
        await do.write(host, lambda t: Branch(t, do, self.config, base).answer(base, given))

    async def command(self, host: Host, record: NodeRecord, given: list[Answer]) -> None:
        """Put an update and a `goto` before the superstep that waits, together with the answers."""
        do, base = self.do, self.checkpoint
        assert base is not None
        position = base.position, len(base.superstep.commands)
        edit = OutsideStep(do, EDIT, records.ROOT, position, record)

        async def transaction(tables: Tables) -> None:
            run = await runs.lock_existing(tables, do.address)
            await check_unchanged(tables, run.thread, base)
            await answers.answer(tables, do.address, do.checkpointer._codec, given)
            await edit.append(tables, run)
            await leave_to_caller(tables, do, run)

        await do.write(host, transaction)


class OutsideStep:
    """A step whose result comes from outside the run. The loop finds it done at its position."""

    def __init__(
        self, do: Operations, spec: Spec, scope: bytes, position: tuple[int, ...], value: Any
    ) -> None:
        call, key = Position(*position), key_at(scope, spec.name, *position)
        row = Record(0, records.DONE, key, scope, 0, spec.name, call.digest, call.preview())
        self._row = row._replace(value=_dump(do, value, key), preview=preview(value))

    async def append(self, tables: Tables, run: Run) -> None:
        """Add its record, and queue the run."""
        seq = await tables.last_seq(run.id) + 1
        row = self._row._replace(seq=seq, began=seq, at=clock.current.now())
        await history.queue_with(tables, run, [row])


async def check_unchanged(tables: Tables, thread: str, base: GraphCheckpoint | None) -> None:
    """Refuse if the thread has moved on: reducers and routers ran on what was read before."""
    run = await tables.lock(thread)
    if run is not None:
        await runs.check_free(tables, run)
    now = run and (run.id, await tables.last_seq(run.id))
    if now != (base and (base.run.id, base.view.recorded.history.last_seq)):
        raise ThreadConflict(f"Thread {thread!r} moved on meanwhile. Nothing changed: try again.")


def _dump(do: Operations, value: Any, bound_to: bytes) -> bytes:
    try:
        return do.checkpointer._codec.dump(value, bound_to)
    except SerializationError as error:
        raise SerializationError(f"The state was not changed: {error}.") from error
