"""The traceback of a run that failed, as a note in its journal that can be read without pickle."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowfn._codec.tracebacks import TRACEBACK, to_json, to_text
from flowfn._engine import doubts
from flowfn._engine.journal import Journal
from flowfn._model.records import Run
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt


def note(attempt: Attempt, error: BaseException) -> None:
    if attempt.journal.notes.get(TRACEBACK) != (errors := to_json(error)):
        attempt.note(TRACEBACK, errors)


async def traceback_of(tables: Tables, run: Run) -> str | None:
    return traceback_in(await doubts.notes_of(tables, run), run) if run.status == "failed" else None


def traceback_in(journal: Journal, run: Run) -> str | None:
    """None also if it failed outside any attempt, as when a worker has set it aside."""
    errors = journal.notes.get(TRACEBACK) if run.status == "failed" else None
    return to_text(errors) if errors and errors[0]["error"] == run.summary else None
