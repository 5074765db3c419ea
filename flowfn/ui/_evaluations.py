"""Find and load the evaluations that a user may see. Only their JSON is read."""

from __future__ import annotations

import time
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from flowfn._model.records import Run
from flowfn._savers.tables import Tables
from flowfn.evals import _stored
from flowfn.evals._comparing import Comparison, compare
from flowfn.evals._results import Report, Result
from flowfn.evals._statistics import Mean
from flowfn.evals._stored import Evaluation
from flowfn.evals._tables import worst_first
from flowfn.ui._finding import LONGEST_ASKING, MOST_ASKED
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit

_PER_PAGE, _KEPT = 30, 4


class Found(NamedTuple):
    evaluations: list[Evaluation]
    """Newest first."""
    before: int | None
    """Where the next page begins, if there may be one."""


async def find(visit: Visit, flow: str | None, before: int | None = None) -> Found:
    """One page. As with runs, `authorize` is asked about only so many, and for only so long."""
    seen, end = list[Run](), time.monotonic() + LONGEST_ASKING
    for _ in range(MOST_ASKED // _PER_PAGE):
        runs = await visit.read(partial(_stored.newest_runs, before=before, limit=_PER_PAGE + 1))
        before = runs[_PER_PAGE - 1].id if runs[_PER_PAGE:] else None
        wanted = (run for run in runs[:_PER_PAGE] if flow in (None, _stored.notes_of(run)["flow"]))
        seen += await visit.visible(wanted)
        if before is None or len(seen) >= _PER_PAGE or time.monotonic() > end:
            break

    async def describe(tables: Tables) -> list[Evaluation]:
        return [await _stored.describe(tables, visit.checkpointer, run) for run in seen[:_PER_PAGE]]

    return Found(await visit.read(describe), seen[_PER_PAGE - 1].id if seen[_PER_PAGE:] else before)


class Contents:
    """A report, and what takes long to work out from it. It is hashed by identity."""

    def __init__(self, report: Report) -> None:
        self.report = report

    @cached_property
    def means(self) -> dict[str, Mean]:
        return self.report.means


class Loaded(NamedTuple):
    run: Run
    about: Evaluation
    contents: Contents


async def load(visit: Visit, id: str) -> Loaded:
    if not id:
        raise Problem(400, "The address names no evaluation. Choose one from the list.")
    run = await visit.read(partial(_stored.find_run, id=id)) if id.isalnum() else None
    if run is None:
        message = "Its address may be mistyped, or it was deleted."
        raise Problem(404, message, title="No such evaluation")
    await visit.allow("view", run)

    async def look(tables: Tables) -> Loaded:
        slot = _slot(run.uid, run.updated, await tables.last_seq(run.id))
        if not slot:
            slot.append(Contents(await _stored.read_report(tables, run)))
        return Loaded(run, await _stored.describe(tables, visit.checkpointer, run), slot[0])

    return await visit.read(look)


# Order and means need every result, so the latest are kept, and turning a page reads none.


@lru_cache(_KEPT)
def _slot(uid: str, updated: float, last_record: int) -> list[Contents]:
    """Where the report of this state of a run is put. A journal only grows."""
    return []


@lru_cache(_KEPT)
def ranked(contents: Contents, lower_is_better: frozenset[str]) -> list[Result]:
    return worst_first(contents.report.results, lower_is_better)


@lru_cache(_KEPT // 2)
def compared(before: Contents, after: Contents, lower_is_better: frozenset[str]) -> Comparison:
    return compare(before.report, after.report, lower_is_better=lower_is_better)
