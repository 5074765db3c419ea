"""What flowfn cannot know to be right, and so tells the user while the run goes on.

A doubt is a warning, and a note in the run's journal that keeps it from being raised twice.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from flowfn._engine.journal import Journal
from flowfn._model.errors import FlowWarning
from flowfn._model.records import NOTED, Run
from flowfn._model.tracebacks import call_site
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._model.reports import Doubt

Site = tuple[str, int]
"""A file and a line of the user's code."""

NOTE = "doubt:"  # The start of the note's name. The place follows.

_shown: dict[Any, Any] = {}  # Python's memory of the warnings shown, where no journal tells.


def warn(message: str) -> None:
    """Issue a `FlowWarning` at the user's line, once in this process."""
    issue(message, call_site(), is_recorded=False)


def issue(message: str, site: Site | None, *, is_recorded: bool) -> None:
    registry = None if is_recorded else _shown
    warnings.warn_explicit(message, FlowWarning, *(site or ("flowfn", 0)), registry=registry)


def recorded(journal: Journal) -> dict[str, Doubt]:
    """A run's doubts by their places, in the order in which they were raised."""
    from flowfn._model.reports import Doubt

    return {
        name.removeprefix(NOTE): Doubt(note["message"], note["file"], note["line"])
        for name, note in journal.notes.items()
        if name.startswith(NOTE)
    }


async def notes_of(tables: Tables, run: Run) -> Journal:
    stored = await tables.records(run.id, values=False)
    return Journal(run.uid, (record for record in stored if record.kind == NOTED))


async def read(tables: Tables, run: Run) -> list[Doubt]:
    return list(recorded(await notes_of(tables, run)).values())
