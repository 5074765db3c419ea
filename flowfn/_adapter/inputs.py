"""What an input of `invoke` means. A program that makes no `Command` never imports that class."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from flowfn._codec.classes import names_of
from flowfn._model.errors import UnknownThread, UsageError
from flowfn._model.options import NOTHING

if TYPE_CHECKING:
    from flowfn._adapter.command import Command
    from flowfn._runs.answers import Answer

INTERRUPT = "__interrupt__"
"""The key under which an output has its interrupts."""
_INTERRUPT_ID = "[0-9a-f]{32}"


class EmptyInputError(UsageError, UnknownThread):
    """The input is None, which continues a run, and there is no run to continue."""


def is_command(given: object) -> bool:
    """Whether it is ours or LangGraph's: an import left behind must not begin a new run."""
    return "flowfn.Command" in names_of(type(given)) or is_langgraphs(given, "Command")


def is_send(given: object) -> bool:
    return "flowfn.Send" in names_of(type(given)) or is_langgraphs(given, "Send")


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
    if keys and all(isinstance(key, str) and re.fullmatch(_INTERRUPT_ID, key) for key in keys):
        return [Answer(value, to) for to, value in resume.items()]
    return [Answer(resume)]
