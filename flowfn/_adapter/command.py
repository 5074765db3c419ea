"""`Command`, as the input that resumes a run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from flowfn._api.inside import NOTHING
from flowfn._engine.answers import Answer

_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True, kw_only=True)
class Command:
    """Pass `Command(resume=answer)` to `invoke`. Answer several interrupts with a dict by id."""

    resume: Any = NOTHING


def answers_in(command: Command) -> list[Answer]:
    resume = command.resume
    if resume is NOTHING:
        return []
    if isinstance(resume, dict) and resume and all(map(_is_interrupt_id, resume)):
        return [Answer(value, to) for to, value in resume.items()]
    return [Answer(resume)]


def _is_interrupt_id(key: object) -> bool:
    return isinstance(key, str) and bool(_INTERRUPT_ID.fullmatch(key))
