"""What new input keeps of the run that it replaces: edits of subgraphs that remember."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from flowfn.graph._checkpoints import GraphCheckpoint, SubgraphCheckpoint
from flowfn.graph._frontier import KEPT, to_saved
from flowfn.graph._schema import Values
from flowfn.graph._subgraphs import place_of


def with_edited_memories(values: Values, checkpoint: GraphCheckpoint | None) -> Values:
    """The state, with that of each such subgraph in it. No node's record will bring them."""
    edited = dict(_edited(checkpoint)) if checkpoint and checkpoint.is_head else {}
    return {**values, KEPT: {**values.get(KEPT, {}), **edited}} if edited else values


def _edited(checkpoint: GraphCheckpoint) -> Iterator[tuple[str, Any]]:
    for task in checkpoint.superstep.entries:
        for newest in checkpoint.of_subgraph(task)[-1:]:
            recorded = newest.view.recorded
            if recorded.remembers and any(each.source == "update" for each in recorded.supersteps):
                yield _place(newest), to_saved(*newest.view.state(newest.superstep))
            yield from _edited(newest)


def _place(checkpoint: SubgraphCheckpoint) -> str:
    history, call = checkpoint.view.recorded.history, checkpoint.call
    siblings = history.journal.scopes[call.first.scope].values()
    number = sum(e.first.name == call.first.name and e.began <= call.began for e in siblings)
    path = [call, *history.ancestors(call)]
    return place_of((entry.first.name or "" for entry in reversed(path)), number)
