"""The errors of graphs."""

from __future__ import annotations

from flowfn._model.errors import FlowError


class InvalidGraphError(FlowError, ValueError):
    """The nodes and edges do not make a graph, or a route leads to no node."""


class InvalidUpdateError(FlowError):
    """An update cannot be applied to the state."""


class GraphRecursionError(FlowError, RecursionError):
    """One call took more supersteps than its `recursion_limit`. The run can be continued."""


class ParentCommand(Exception):
    """Carries a `Command(graph=Command.PARENT)` out to the node that called the subgraph."""

    def __str__(self) -> str:
        return "a Command for the parent graph. Only a graph that runs in a node has a parent."
