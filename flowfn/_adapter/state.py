"""A flow's state methods: reading a thread's checkpoints, editing them, and going back to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ParamSpec, TypeVar

from flowfn._api.flow import BaseFlow
from flowfn._api.operations import Operations
from flowfn._engine.host import Host

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

Config = Mapping[str, Any]


class StateMethods(BaseFlow[P, T, R]):
    """`get_state`, `get_state_history` and `update_state`."""


async def travel(host: Host, operations: Operations, config: Config, input: Any) -> Any:
    """Make the thread's current run the branch from the config's checkpoint, if it names one."""
    return input


def notes_of(config: Config) -> str | None:
    return None
