"""What flowfn cannot know to be right, and so tells the user while the run goes on.

A doubt is a warning, and a note in the run's journal that keeps it from being raised twice.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from flowfn._engine.journal import Journal
from flowfn._model.errors import FlowWarning
from flowfn._model.outcome import Doubt
from flowfn._model.records import NOTED, Run
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt

Site = tuple[str, int]
"""A file and a line of the user's code."""

_NOTE = "doubt:"  # The start of the note's name. The place follows.

# Python's memory of the warnings shown, for the runs that have no stored journal to tell.
_shown_unstored: dict[Any, Any] = {}


def raise_once(attempt: Attempt, place: str, message: str, site: Site | None) -> None:
    """Warn, and then record: a warning that is turned into an error must come every time."""
    if _NOTE + place in attempt.journal.notes:
        return
    if not attempt.is_dry:
        registry = None if attempt.stores else _shown_unstored
        warnings.warn_explicit(message, FlowWarning, *(site or ("flowfn", 0)), registry=registry)
    file, line = site or (None, None)
    attempt.note(_NOTE + place, {"message": message, "file": file, "line": line})


def recorded(journal: Journal) -> dict[str, Doubt]:
    """A run's doubts by their places, in the order in which they were raised."""
    return {
        name.removeprefix(_NOTE): Doubt(note["message"], note["file"], note["line"])
        for name, note in journal.notes.items()
        if name.startswith(_NOTE)
    }


async def notes_of(tables: Tables, run: Run) -> Journal:
    stored = await tables.records(run.id, values=False)
    return Journal(run.uid, (record for record in stored if record.kind == NOTED))


async def read(tables: Tables, run: Run) -> list[Doubt]:
    return list(recorded(await notes_of(tables, run)).values())
