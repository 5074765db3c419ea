"""A thread's state and a call's output, in LangGraph's shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from flowfn._model.errors import UsageError
from flowfn._model.outcome import Interrupt
from flowfn._model.typevars import T


@dataclass(frozen=True)
class GraphOutput(Generic[T]):
    """What `invoke(..., version="v2")` returns."""

    value: T
    interrupts: tuple[Interrupt, ...] = ()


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


class StateUpdate(NamedTuple):
    """One update for `bulk_update_state`: the arguments of `update_state`."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None


def to_state_update(given: object) -> StateUpdate:
    if not isinstance(given, tuple) or not 1 <= len(given) <= len(StateUpdate._fields):
        raise UsageError(f"An update is a StateUpdate(values, as_node), not {given!r}.")
    return StateUpdate(*given)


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


class CheckpointTuple(NamedTuple):
    """A checkpoint, as a saver shows it."""

    config: dict[str, Any]
    checkpoint: dict[str, Any]
    """Its `"id"`, its time as `"ts"`, and the state as `"channel_values"`."""
    metadata: dict[str, Any]
    parent_config: dict[str, Any] | None = None
    pending_writes: list[tuple[str, str, Any]] | None = None
    """What the tasks after it have written or asked: each one's id, a key and a value."""
