"""`Command`, which resumes a run or steers a graph, and `Send`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, TypeVar

from flowfn._model.options import NOTHING

N = TypeVar("N")


@dataclass(frozen=True)
class Send:
    """Call a node in the next superstep, with `arg` in place of the state."""

    node: str
    arg: Any
    timeout: Any = field(default=None, repr=False)
    """For this call, in place of the node's own: a duration or a `TimeoutPolicy`."""


@dataclass(frozen=True, kw_only=True)
class Command(Generic[N]):
    """Pass `Command(resume=answer)` to `invoke`. Answer several interrupts with a dict by id.

    A graph's node returns one to both `update` the state and `goto` other nodes: those of its own
    graph, or with `graph=Command.PARENT`, those of the graph that called it.
    """

    PARENT: ClassVar[str] = "__parent__"

    resume: Any = NOTHING
    update: Any = None
    goto: Send | N | Sequence[Send | N] = ()
    graph: str | None = None

    def __repr__(self) -> str:
        given = ((each, getattr(self, each.name)) for each in fields(self))
        shown = (f"{each.name}={value!r}" for each, value in given if value is not each.default)
        return f"Command({', '.join(shown)})"
