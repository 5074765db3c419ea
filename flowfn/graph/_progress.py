"""How far a running graph has come. Its loop writes this, and its streams and `invoke` read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flowfn.graph._frontier import Frontier
from flowfn.graph._nodes import NodeCall
from flowfn.graph._plan import GraphPlan
from flowfn.graph._schema import Values


@dataclass(slots=True)
class GraphProgress:
    plan: GraphPlan
    values: Values
    frontier: Frontier
    position: int = 0
    """How many supersteps the run has finished."""
    resumed_at: int = 0
    """The position at which this attempt's replay caught up."""
    first_step: int = -1
    """The number of the run's first checkpoint. Those of a thread count on from run to run."""
    calls: Sequence[NodeCall] = ()
    """Those of the superstep that is under way."""

    def with_finished(self) -> Values:
        """The state with the updates of the nodes that have finished in this superstep."""
        done = [(call.task.node, call.record) for call in self.calls if call.record is not None]
        return self.plan.keys.preview(self.values, done)

    def so_far(self) -> Any:
        return self.plan.output.plain(self.with_finished())
