"""Go on from a checkpoint of a graph, with another state or in another way.

A branch is two new runs. The first is done at once, and its result is the state and what is to
run next. The second gets that as `previous`. So a branch's state is stored as a delta too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flowfn._adapter.entrypoint import entrypoint
from flowfn._adapter.request import Config
from flowfn._adapter.state.branches import Branch, leave_to_caller, run_with
from flowfn._adapter.state.checkpoints import Origin, checkpoint_id, notes_of, wanted_checkpoint
from flowfn._api.operations import Operations
from flowfn._codec.preview import preview
from flowfn._lowlevel import Host, Settings, steps
from flowfn._model import clock, records
from flowfn._model.errors import SerializationError, ThreadConflict
from flowfn._model.records import Record, Result, Run
from flowfn._model.resources import Resources
from flowfn._runs import answers, history, runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import RESULT
from flowfn._runs.runs import NewRun
from flowfn._savers.tables import Tables
from flowfn.graph._checkpoints import GraphCheckpoint, of_graph
from flowfn.graph._copies import isolated
from flowfn.graph._errors import InvalidUpdateError
from flowfn.graph._frontier import (
    END,
    NO_SEND,
    START,
    Frontier,
    NodeRecord,
    Task,
    to_saved,
    with_routes,
)
from flowfn.graph._loop import RECURSION_LIMIT
from flowfn.graph._nodes import NodeCall, NodeSteps
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import EDIT, Position, key_at
from flowfn.graph._schema import Values

COPY = "__copy__"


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
            return self.plan.keys.initial(self.plan.keys.defaults({})), Frontier()
        return self.checkpoint.view.state(self.checkpoint.superstep)

    async def branch(
        self, host: Host, source: str, values: Values, frontier: Frontier, input: Any = None
    ) -> str:
        """Queue the branch for the caller to run. Returns the id of its first checkpoint."""
        do, base = self.do, self.checkpoint
        new = run_with(do, ((input,), {}))
        origin = Origin(new.uid, source, base.id if base else None)
        new = replace(new, notes=notes_of(self.config, origin))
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

    async def update(
        self, host: Host, nodes: dict[str, NodeSteps], store: Any, given: Any, node: str | None
    ) -> str:
        """Branch as if `node` had returned `given`, and wait there as at a breakpoint."""
        plan, base, (values, frontier) = self.plan, self.checkpoint, self.state()
        if node in (END, COPY) and given is not None:
            raise InvalidUpdateError(f"as_node={node!r} takes no values. Pass None.")
        if node == END:
            written = base.superstep.written if base else []
            values, frontier = plan.keys.merged(values, written), Frontier()
        elif node != COPY:
            node = _writer(plan, frontier, node)
            values = values if node == START else {**plan.keys.defaults(values), **values}
            record = isolated(plan.record(node, given))
            call = NodeCall(Task(node), values, (), 0, RECURSION_LIMIT, True, record=record)
            record = with_routes(record, await self._routes(host, nodes[node], store, call))
            values = plan.keys.merged(values, [(node, record)])
            frontier = frontier.instead(node, record)
        input = base.view.input if base and START in frontier.nodes else None
        source = "fork" if node == COPY else "update"
        id = await self.branch(host, source, values, replace(frontier, is_held=True), input)
        await self.do.resume(host, [])
        return id

    async def _routes(self, host: Host, node: NodeSteps, store: Any, call: NodeCall) -> NodeRecord:
        """Run the node's routers, in a flow of their own so that a failure changes no thread."""

        @entrypoint(store=store)
        def update_state() -> Any:
            return steps.start(node.spec(routes=True), (0, NO_SEND), {"call": call}).result()

        settings = Settings(resources=Resources(config=self.config))
        outcome = await update_state._run_unstored(host, ((), {}), settings, self.do.address.thread)
        return dict(outcome.value)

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


def _writer(plan: GraphPlan, frontier: Frontier, named: str | None) -> str:
    candidates = [named] if named is not None else frontier.last or [START]
    if len(candidates) > 1:
        raise InvalidUpdateError(
            f"The update is ambiguous, as {' and '.join(map(repr, candidates))} ran last. Say "
            "with as_node= whose it is."
        )
    if candidates[0] not in plan.nodes:
        raise InvalidUpdateError(f"as_node={candidates[0]!r} is no node. {plan.hint()}")
    return candidates[0]
