"""`Command`, as the input that resumes a run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from flowfn._api.inside import NOTHING
from flowfn._engine.answers import Answer
from flowfn._model.errors import UnknownThread, UsageError

_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True, kw_only=True)
class Command:
    """Pass `Command(resume=answer)` to `invoke`. Answer several interrupts with a dict by id."""

    resume: Any = NOTHING


class EmptyInputError(UsageError, UnknownThread):
    """The input is None, which continues a run, and there is no run to continue."""


def is_command(given: object) -> bool:
    """LangGraph's own counts, or an import that was left behind would begin a new run."""
    kind = type(given)
    is_langgraphs = (kind.__module__, kind.__name__) == ("langgraph.types", "Command")
    return is_langgraphs or isinstance(given, Command)


def answers_in(command: Command) -> list[Answer]:
    resume = command.resume
    if resume is NOTHING:
        return []
    if isinstance(resume, dict) and resume and all(map(_is_interrupt_id, resume)):
        return [Answer(value, to) for to, value in resume.items()]
    return [Answer(resume)]


def _is_interrupt_id(key: object) -> bool:
    return isinstance(key, str) and bool(_INTERRUPT_ID.fullmatch(key))
