"""Go on from a checkpoint of a subgraph, with another state or in another way.

A subgraph has no runs of its own. So its next checkpoint is a record in its scope, a jump, which
takes the place of a superstep. Where the subgraph waits, that is added to the run as it is.
Anywhere else it is added to a branch, which has the run's records up to that superstep.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

from flowfn._adapter.request import Config
from flowfn._adapter.state.branches import Branch, leave_to_caller
from flowfn._adapter.state.checkpoints import checkpoint_id, namespace_of
from flowfn._adapter.state.snapshots import Pages, config_at
from flowfn._api.operations import Operations
from flowfn._lowlevel import Host
from flowfn._model.records import Run
from flowfn._runs import history, runs
from flowfn._runs.answers import Answer
from flowfn._savers.tables import Tables
from flowfn.graph._branches import OutsideStep, check_unchanged
from flowfn.graph._checkpoints import GraphCheckpoint, SubgraphCheckpoint, of_graph
from flowfn.graph._errors import InvalidUpdateError, SubgraphNotFound
from flowfn.graph._frontier import KEPT, to_saved
from flowfn.graph._plan import GraphPlan
from flowfn.graph._positions import JUMP
from flowfn.graph._updates import Draft

EDITED = "a subgraph was edited"
"""The summary of a run that is paused after a jump. Its questions are yet to be asked again."""


@dataclass
class SubgraphPoint:
    """The checkpoint of a subgraph that a config names, or that subgraph's newest."""

    do: Operations
    config: Config
    checkpoint: SubgraphCheckpoint

    @classmethod
    async def read(
        cls, host: Host, plan: GraphPlan, do: Operations, config: Config
    ) -> SubgraphPoint:
        path = "|".join(level.partition(":")[0] for level in namespace_of(config).split("|"))
        for found in await Pages.at(do, partial(of_graph, plan), config, limit=1).next(host):
            assert isinstance(found, SubgraphCheckpoint)
            if not found.view.recorded.plan.nodes:
                raise SubgraphNotFound(
                    f"Subgraph {path} not found in its node's code, so it can only be read. Give "
                    "it to add_node(), or call it through a plain variable."
                )
            return cls(do, config, found)
        raise SubgraphNotFound(
            f"Subgraph {path} not found in thread {do.address.thread!r}, at that task and "
            "checkpoint. Pass the config in a task's `state`."
        )

    async def update(self, host: Host, drafts: Sequence[Draft]) -> dict[str, Any]:
        """Add these checkpoints, and return the config of the last. Nothing runs."""
        if any(draft.source == "input" for draft in drafts):
            raise InvalidUpdateError("A subgraph gets its input from its node. Edit the parent.")
        run, path = await self._jump(host, drafts, stays=True), self.checkpoint.path()
        top = path[0].caller
        supply = partial(of_graph, top.view.recorded.plan)
        (found,) = await Pages(self.do, supply, checkpoint_id(run, top.position)).next(host)
        for level in path:
            assert isinstance(found, GraphCheckpoint)
            found = found.of_subgraph(level.task)[-1]
        return config_at(found, found.id)

    async def replay(self, host: Host) -> None:
        """Queue a branch on which the subgraph takes this superstep anew."""
        draft = Draft.copy_of(self.checkpoint.view.recorded.plan, self.checkpoint)
        await self._jump(host, [draft], stays=False)

    async def answer_again(self, host: Host, given: list[Answer]) -> None:
        top = replace(self.checkpoint.path()[0].caller, questions=self.checkpoint.questions)
        await self.do.write(host, lambda t: Branch(t, self.do, self.config, top).answer(top, given))

    async def _jump(self, host: Host, drafts: Sequence[Draft], *, stays: bool) -> Run:
        do, base = self.do, self.checkpoint
        top, begun = base.path()[0].caller, base.view.recorded.begun(base.superstep)
        jumps = [
            OutsideStep(do, JUMP, base.call.first.step, (position,), _to_record(draft))
            for position, draft in enumerate(drafts, base.position)
        ]

        async def transaction(tables: Tables) -> Run:
            run = await runs.lock_existing(tables, do.address)
            if base.is_head:
                await check_unchanged(tables, run.thread, base)
                await history.void(tables, run, await history.load(tables, run), begun)
            else:
                end = base.call.last.seq if base.call.last else inf
                new = await history.again(tables, top.run)
                run = await Branch(tables, do, self.config, top).add(new, "fork", top.position)
                await history.branch(tables, top.run, run, min([end, *(e.began for e in begun)]))
            for jump in jumps:
                await jump.append(tables, run)
            if stays:
                runs.set_status(run, "paused", EDITED)
                await tables.update_run(run)
            else:
                await leave_to_caller(tables, do, run)
            return run

        return await do.write(host, transaction)


def _to_record(draft: Draft) -> dict[str, Any]:
    frontier = to_saved({}, replace(draft.frontier, is_held=True))
    record = {"source": draft.source, "written": list(map(list, draft.written)), "then": frontier}
    return {**record, "kept": draft.values[KEPT]} if KEPT in draft.values else record
