"""What outlasts the calls that new input or an edit replaces: edits of subgraphs that remember."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from flowfn._model.tracebacks import warn_caller
from flowfn.graph._checkpoints import GraphCheckpoint, SubgraphCheckpoint
from flowfn.graph._frontier import KEPT, Frontier, to_saved
from flowfn.graph._schema import Values
from flowfn.graph._subgraphs import place_of


def state_to_go_on_from(checkpoint: GraphCheckpoint) -> tuple[Values, Frontier]:
    """Its state, with that of each such subgraph in it. No node's record will bring them."""
    values, frontier = checkpoint.view.state(checkpoint.superstep)
    edited: dict[str, Any] = {}
    for newest in _subgraphs_at_head(checkpoint):
        recorded = newest.view.recorded
        for superstep in recorded.supersteps:
            edited |= (superstep.jump or {}).get("kept", {})
        if recorded.remembers and any(each.source == "update" for each in recorded.supersteps):
            edited[_place(newest)] = to_saved(*newest.view.state(newest.superstep))
    return {**values, KEPT: {**values.get(KEPT, {}), **edited}} if edited else values, frontier


def warn_of_dropped_edits(checkpoint: GraphCheckpoint) -> None:
    """An edit here replaces the calls under way, and with them what no subgraph remembers."""
    for newest in _subgraphs_at_head(checkpoint):
        if newest.source == "update" and not newest.view.recorded.remembers:
            warn_caller(
                f"This edit drops that of the subgraph in node {newest.task.node!r}, as it "
                "replaces the subgraph's unfinished call. To keep both, continue with "
                "invoke(Command(update=...), config) in place of this update_state(), or compile "
                "the subgraph with checkpointer=True."
            )


def _subgraphs_at_head(checkpoint: GraphCheckpoint) -> Iterator[SubgraphCheckpoint]:
    """Their newest checkpoints, outermost first. None at an older one, which is to go back."""
    return _subgraphs_in(checkpoint) if checkpoint.is_head else iter(())


def _subgraphs_in(checkpoint: GraphCheckpoint) -> Iterator[SubgraphCheckpoint]:
    for task in checkpoint.superstep.entries:
        for newest in checkpoint.of_subgraph(task)[-1:]:
            yield newest
            yield from _subgraphs_in(newest)


def _place(checkpoint: SubgraphCheckpoint) -> str:
    history, call = checkpoint.view.recorded.history, checkpoint.call
    siblings = history.journal.scopes[call.first.scope].values()
    number = sum(e.first.name == call.first.name and e.began <= call.began for e in siblings)
    path = [call, *history.ancestors(call)]
    return place_of((entry.first.name or "" for entry in reversed(path)), number)
