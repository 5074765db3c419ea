"""Find runs, and act on all that match."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from starlette.responses import Response

from flowfn._model.options import MAX_THREAD_ID_BYTES
from flowfn._model.queueing import Queueing
from flowfn._model.wording import counted
from flowfn._runs import bulk
from flowfn.ui import _finding
from flowfn.ui._finding import Filters
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit, get, post

Act = Literal["retry", "cancel"]

_PER_PAGE, _SHOWN = 50, 8
_NAMES = "q", "flow", "status", "label", "parent", "within", "since", "until"
_TABS = "running", "queued", "paused", "sleeping", "failed", "crashed", "done", "cancelled"
_PAST = {"retry": "Queued {} again.", "cancel": "Cancelled {}."}


def _view_of(visit: Visit) -> dict[str, list[str]]:
    """The filters as the address has them."""
    given = {name: list(filter(None, visit.query.getlist(name))) for name in _NAMES}
    return {name: list(dict.fromkeys(values)) for name, values in given.items() if values}


async def _list(visit: Visit) -> Response:
    view = _view_of(visit)
    try:
        filters = Filters.parse(visit.query)
        before = _finding.to_cursor(visit.query.get("before"))
    except Problem as problem:
        return _page(visit, view, status_code=400, error=problem.message)
    # The counts leave out the flow and the status, as they are there to choose those by.
    wider, flows = replace(filters, flow=None, statuses=()), set[str]()
    if filters.flow is not None and not visit.sees_all:
        # Such a count is bounded, so all of it goes to this flow. The newest runs name the others.
        flows = {run.flow for run, _ in (await _finding.find(visit, wider, _PER_PAGE)).runs}
        wider = replace(wider, flow=filters.flow)
    counts = await _finding.count(visit, wider)
    by_status = counts.of(filters.flow)
    chosen = Counter({each: by_status[each] for each in filters.statuses or by_status})
    found = _finding.Found([], None)
    if chosen.total() or not counts.is_whole:
        found = await _finding.find(visit, filters, _PER_PAGE, before)
    acts = {"retry": bulk.RETRIABLE, "cancel": bulk.CANCELLABLE}
    return _page(
        visit,
        view,
        error=None,
        flows=sorted({*flows, *counts.by_flow}),
        counts=by_status,
        is_whole=counts.is_whole,
        total=chosen.total(),
        found=found,
        is_first=before is None,
        exact=await _exact(visit, filters.text) if chosen.total() > 1 else None,
        acts=[act for act, statuses in acts.items() if view and any(map(chosen.get, statuses))],
    )


def _page(visit: Visit, view: dict[str, list[str]], **context: Any) -> Response:
    def link(path: str = "/runs", **changes: Any) -> str:
        return visit.url(path, **{**view, **changes})

    return visit.render("runs.html", view=view, link=link, tabs=_TABS, **context)


async def _exact(visit: Visit, text: str) -> str | None:
    """The thread whose whole id was searched for, which many longer ids may hide."""
    if not 0 < len(text.encode()) <= MAX_THREAD_ID_BYTES:
        return None
    run = await visit.read(lambda tables: tables.current_run(text))
    return text if run is not None and await visit.may("view", run) else None


async def _ask(act: Act, visit: Visit, has_grown: bool = False) -> Response:
    view = _view_of(visit)
    matches = await _finding.matches(visit, Filters.parse(visit.query), act)
    back = visit.url("/runs", **view)
    if not matches:
        return visit.redirect(back, f"No run matches that you can {act}.", "info")
    runs = counted(len(matches), "run")
    return visit.render(
        "runs_confirm.html",
        409 if has_grown else 200,
        act=act,
        title=f"{act.capitalize()} {runs}?",
        button=f"{act.capitalize()} {runs}",
        danger=act == "cancel",
        action=visit.url(f"/runs/{act}", **view),
        fields={"count": len(matches), "as_of": max(each.updated for each in matches)},
        back=back,
        has_grown=has_grown,
        sample=matches[: -_SHOWN - 1 : -1],
    )


async def _perform(act: Act, visit: Visit) -> Response:
    """Act on those that the user was asked about, and that have not changed since."""
    try:
        asked, as_of = int(visit.form["count"]), float(visit.form["as_of"])
    except (KeyError, ValueError):
        asked, as_of = 0, math.nan
    if not math.isfinite(as_of):
        return await _ask(act, visit)
    filters = replace(Filters.parse(visit.query), unchanged_since=as_of)
    matches, saver = await _finding.matches(visit, filters, act), visit.checkpointer._saver
    if len(matches) > asked:
        return await _ask(act, visit, has_grown=True)
    if act == "retry":
        report = await visit.do(bulk.retry, saver, matches, Queueing())
    else:
        report = await visit.do(bulk.cancel, saver, matches)
    said = [_PAST[act].format(counted(report.done, "run"))]
    if changed := asked - report.done - len(report.refused):
        said.append(f"Left {changed:,} alone that had changed meanwhile.")
    if report.refused:
        said.append(f"{len(report.refused):,} refused. {next(iter(report.refused.values()))}")
    back = visit.url("/runs", **_view_of(visit))
    return visit.redirect(back, " ".join(said), "warn" if said[1:] else "good")


ROUTES = [
    get("/runs", _list),
    get("/runs/retry", partial(_ask, "retry")),
    post("/runs/retry", partial(_perform, "retry")),
    get("/runs/cancel", partial(_ask, "cancel")),
    post("/runs/cancel", partial(_perform, "cancel")),
]
