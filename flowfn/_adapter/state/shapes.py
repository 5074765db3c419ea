"""A thread's state, in LangGraph's shapes."""

from __future__ import annotations

from typing import Any, NamedTuple

from flowfn._model.outcome import Interrupt


class PregelTask(NamedTuple):
    """The work that follows a checkpoint: for a flow, its one call."""

    id: str
    name: str
    path: tuple[Any, ...]
    error: str | None = None
    """The `repr` of the exception that it failed with."""
    interrupts: tuple[Interrupt, ...] = ()
    state: StateSnapshot | dict[str, Any] | None = None
    """The inner flow that it waits in: its config, or with `subgraphs=True` its snapshot."""
    result: Any = None


class StateSnapshot(NamedTuple):
    """A thread at one checkpoint."""

    values: Any
    """What the flow had last returned, or a graph's state."""
    next: tuple[str, ...]
    config: dict[str, Any]
    """Pass it to `invoke`, `get_state` or `update_state` to work from this checkpoint."""
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: dict[str, Any] | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt, ...]
