"""What `update_state` makes of a checkpoint. Reducers and routers run, and nothing is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowfn._adapter.entrypoint import entrypoint
from flowfn._adapter.request import Config, thread_of
from flowfn._adapter.state.shapes import StateUpdate, to_state_update
from flowfn._lowlevel import Host, Settings, steps
from flowfn._model.resources import Resources
from flowfn.graph._carrying import state_to_go_on_from, warn_of_dropped_edits
from flowfn.graph._checkpoints import GraphCheckpoint
from flowfn.graph._copies import isolated
from flowfn.graph._errors import InvalidUpdateError
from flowfn.graph._frontier import END, NO_SEND, START, Frontier, NodeRecord, Task, with_routes
from flowfn.graph._loop import RECURSION_LIMIT
from flowfn.graph._nodes import NodeCall, NodeSteps
from flowfn.graph._plan import GraphPlan
from flowfn.graph._schema import Values

COPY, INPUT = "__copy__", "__input__"

Written = Sequence[tuple[str, NodeRecord]]


class Draft(NamedTuple):
    """A checkpoint that is yet to be stored."""

    source: str
    values: Values
    frontier: Frontier
    input: Any = None
    """The input that `START` is to take, if that runs next."""
    written: Written = ()
    """The updates that lead to it from the checkpoint before."""

    @classmethod
    def copy_of(cls, plan: GraphPlan, checkpoint: GraphCheckpoint | None) -> Draft:
        if checkpoint is None:
            return cls("fork", plan.keys.initial(plan.keys.defaults({})), Frontier())
        values, frontier = state_to_go_on_from(checkpoint)
        input = checkpoint.view.input if START in frontier.nodes else None
        return cls("fork", values, frontier, input)


@dataclass
class Editor:
    """Turns the updates that a user gives for one graph into drafts."""

    plan: GraphPlan
    store: Any
    config: Config

    async def drafts(
        self, host: Host, base: GraphCheckpoint | None, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> list[Draft]:
        """One for each superstep, the first of which follows `base`."""
        drafts = [Draft.copy_of(self.plan, base)]
        for updates in _without_nesting(supersteps):
            finished = base.superstep.written if base and len(drafts) == 1 else []
            before = drafts[-1]._replace(values=isolated(drafts[-1].values), written=())
            drafts.append(await self._after(host, before, updates, finished))
        if base is not None:
            warn_of_dropped_edits(base)
        return drafts[1:]

    async def _after(
        self, host: Host, before: Draft, updates: Sequence[StateUpdate], finished: Written
    ) -> Draft:
        keys, (given, node, _) = self.plan.keys, updates[0]
        if len(updates) > 1 and any(each.as_node in (None, END, COPY, INPUT) for each in updates):
            raise InvalidUpdateError(
                "Each of several updates in one superstep must name a node as its as_node. Give "
                "the others supersteps of their own."
            )
        if node in (END, COPY) and given is not None:
            raise InvalidUpdateError(f"as_node={node!r} takes no values. Pass None.")
        if node == COPY:
            return before._replace(source="fork")
        if node == END:
            values = keys.merged(before.values, isolated(finished))
            return Draft("update", values, Frontier(), written=finished)
        if node == INPUT:
            if given is None:
                raise InvalidUpdateError(f"as_node={INPUT!r} takes the graph's input, not None.")
            self.plan.record(START, given)
            return Draft("input", before.values, before.frontier.restarted(), given)
        if any(self._writer(before.frontier, each.as_node) != START for each in updates):
            before = before._replace(values={**keys.defaults(before.values), **before.values})
        written = [await self._write(host, before, each) for each in updates]
        values = keys.merged(before.values, isolated(written))
        return Draft("update", values, before.frontier.instead(written), written=written)

    async def _write(
        self, host: Host, before: Draft, update: StateUpdate
    ) -> tuple[str, NodeRecord]:
        """The record of a node that had returned this. Its routers run in a flow of their own."""
        node = self._writer(before.frontier, update.as_node)
        record = isolated(self.plan.record(node, update.values))
        call = NodeCall(Task(node), before.values, (), 0, RECURSION_LIMIT, True, record=record)
        spec = NodeSteps(self.plan, self.plan.nodes[node]).spec(routes=True)

        @entrypoint(store=self.store)
        def update_state() -> Any:
            return steps.start(spec, (0, NO_SEND), {"call": call}).result()

        settings = Settings(resources=Resources(config=self.config))
        thread = str(thread_of(self.config))
        outcome = await update_state._run_unstored(host, ((), {}), settings, thread)
        return node, with_routes(record, dict(outcome.value))

    def _writer(self, frontier: Frontier, named: str | None) -> str:
        candidates = [named] if named is not None else frontier.last or [START]
        if len(candidates) > 1:
            raise InvalidUpdateError(
                f"The update is ambiguous, as {' and '.join(map(repr, candidates))} ran last. Say "
                "with as_node= whose it is."
            )
        if candidates[0] not in self.plan.nodes:
            raise InvalidUpdateError(f"as_node={candidates[0]!r} is no node. {self.plan.hint()}")
        return candidates[0]


def _without_nesting(supersteps: Sequence[Sequence[StateUpdate]]) -> list[Sequence[StateUpdate]]:
    """A copy may have a list of updates as its values, which is the superstep after it."""
    flat: list[Sequence[StateUpdate]] = []
    for updates in supersteps:
        given, node, _ = updates[0]
        if len(updates) == 1 and node == COPY and isinstance(given, list) and given:
            flat += [[StateUpdate(None, COPY)], list(map(to_state_update, given))]
        else:
            flat.append(updates)
    return flat
