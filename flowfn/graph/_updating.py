"""`update_state`: a branch on which it is as if a node had returned the update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flowfn._adapter.entrypoint import entrypoint
from flowfn._lowlevel import Host, Settings, steps
from flowfn._model.resources import Resources
from flowfn.graph._branches import BranchPoint
from flowfn.graph._copies import isolated
from flowfn.graph._errors import InvalidUpdateError
from flowfn.graph._frontier import END, NO_SEND, START, Frontier, NodeRecord, Task, with_routes
from flowfn.graph._loop import RECURSION_LIMIT
from flowfn.graph._nodes import NodeCall, NodeSteps
from flowfn.graph._plan import GraphPlan

COPY = "__copy__"


async def update(
    host: Host,
    base: BranchPoint,
    nodes: Mapping[str, NodeSteps],
    store: Any,
    given: Any,
    node: str | None,
) -> str:
    """Add the branch, which waits as at a breakpoint, and return its checkpoint's id."""
    plan, (values, frontier) = base.plan, base.state()
    if node in (END, COPY) and given is not None:
        raise InvalidUpdateError(f"as_node={node!r} takes no values. Pass None.")
    if node == END:
        written = base.checkpoint.superstep.written if base.checkpoint else []
        values, frontier = plan.keys.merged(values, written), Frontier()
    elif node != COPY:
        node = _writer(plan, frontier, node)
        record = isolated(plan.record(node, given))
        call = NodeCall(Task(node), values, (), 0, RECURSION_LIMIT, is_stored=True, record=record)
        record = with_routes(record, await _routes(host, base, nodes[node], store, call))
        values = plan.keys.merged(values, [(node, record)])
        frontier = frontier.instead(node, record)
    input = base.checkpoint.view.input if base.checkpoint and START in frontier.nodes else None
    source = "fork" if node == COPY else "update"
    id = await base.branch(host, source, values, replace(frontier, is_held=True), input)
    await base.do.resume(host, [])
    return id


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


async def _routes(
    host: Host, base: BranchPoint, node: NodeSteps, store: Any, call: NodeCall
) -> NodeRecord:
    """Run the node's routers, in a flow of their own so that a failure changes no thread."""
    spec = node.spec(routes=True, is_alone=False, has_async_caller=False)

    @entrypoint(store=store)
    def update_state() -> NodeRecord:
        routes: NodeRecord = steps.start(spec, (0, NO_SEND), {"call": call}).result()
        return routes

    settings = Settings(resources=Resources(config=base.config))
    outcome = await update_state._run_unstored(host, ((), {}), settings, base.do.address.thread)
    return outcome.value
