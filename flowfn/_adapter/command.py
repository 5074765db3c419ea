"""`Command`, which resumes a run or steers a graph, and `Send`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from flowfn._model.errors import UnknownThread, UsageError
from flowfn._model.options import NOTHING

if TYPE_CHECKING:
    from flowfn._runs.answers import Answer

INTERRUPT = "__interrupt__"
"""The key under which an output has its interrupts."""
_INTERRUPT_ID = re.compile("[0-9a-f]{32}")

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


class EmptyInputError(UsageError, UnknownThread):
    """The input is None, which continues a run, and there is no run to continue."""


def is_command(given: object) -> bool:
    """Whether it is ours or LangGraph's: an import left behind must not begin a new run."""
    return isinstance(given, Command) or is_langgraphs(given, "Command")


def is_send(given: object) -> bool:
    return isinstance(given, Send) or is_langgraphs(given, "Send")


def is_langgraphs(given: object, name: str) -> bool:
    return type(given).__name__ == name and type(given).__module__ == "langgraph.types"


def edits_state(given: Any) -> bool:
    return is_command(given) and (given.update is not None or bool(given.goto))


def answers_in(command: Command[Any]) -> list[Answer]:
    from flowfn._runs.answers import Answer

    resume = command.resume
    if resume is NOTHING or (resume is None and is_langgraphs(command, "Command")):
        return []
    keys = list(resume) if isinstance(resume, dict) else []
    if keys and all(isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in keys):
        return [Answer(value, to) for to, value in resume.items()]
    return [Answer(resume)]
