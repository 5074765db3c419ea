"""The errors of graphs."""

from __future__ import annotations

from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

from flowfn._lowlevel import Pause
from flowfn._model.errors import FlowError, GraphBubbleUp, UsageError
from flowfn._model.outcome import Interrupt

GraphInterrupt = Pause
"""What `interrupt()` raises, under LangGraph's name."""


class NodeInterrupt(Pause):
    """Pauses the run with a question. Any answer runs the node that raised it again."""

    def __init__(self, value: Any, id: str | None = None) -> None:
        super().__init__([Interrupt(value, id or "")])


def is_bare(pause: Pause) -> bool:
    """Whether the user's code raised it with no question, so that nothing would end the pause."""
    *_, (frame, _) = walk_tb(pause.__traceback__)
    return pause.args[0] in ((), []) and not frame.f_globals.get("__name__", "").startswith(
        "flowfn."
    )


@dataclass(frozen=True)
class NodeError:
    """What an `error_handler` is told: which node has failed, and how."""

    node: str
    error: BaseException


class InvalidGraphError(FlowError, ValueError):
    """The nodes and edges do not make a graph, or a route leads to no node."""


class SubgraphNotFound(UsageError, ValueError):
    """A config's `checkpoint_ns` names no subgraph that can be edited or gone on from."""


class InvalidUpdateError(FlowError):
    """An update cannot be applied to the state."""


class GraphRecursionError(FlowError, RecursionError):
    """One call took more supersteps than its `recursion_limit`. The run can be continued."""


class ParentCommand(GraphBubbleUp, Exception):
    """Carries a `Command(graph=Command.PARENT)` out to the node that called the subgraph."""

    def __str__(self) -> str:
        return "a Command for the parent graph. Only a graph that runs in a node has a parent."
