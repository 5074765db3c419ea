"""The page of one run: where it stands, what it has done, and what lies around it."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, cast, get_args

from starlette.responses import Response

from flowfn._api import acts
from flowfn._model.records import Run
from flowfn._runs import conversation, failures, runs, surroundings, timeline
from flowfn._runs.timeline import END, Only
from flowfn._savers.tables import Tables
from flowfn.ui import _run_acts, _run_steps
from flowfn.ui._problems import Problem
from flowfn.ui._questions import Question
from flowfn.ui._visit import Visit, get

_STEPS, _CHILDREN, _RUNS, _WAITS = 100, 20, 8, 10
# The seconds between two looks of the script. A run that has ended or failed gets none.
_PACE = {"running": 1, "queued": 1, "crashed": 3, "paused": 3, "sleeping": 3}


async def show(visit: Visit) -> Response:
    current = await _run_acts.current_run(visit, visit.query.get("thread", ""), "view")
    found = await visit.read(partial(_read, visit=visit, thread=current.thread))
    run, status = found["run"], found["status"]
    found["children"] = await visit.visible(found["children"], key=lambda child: child[0])
    found["parent"] = next(iter(await visit.visible(filter(None, [found["parent"]]))), None)
    offered = [act for act in acts.offered(run, status) if await visit.may(act, current)]
    kinds = {wait.kind for wait in found["waits"]}
    if found["chat"].messages and "receive" not in kinds and "send" in offered:
        offered.remove("send")  # It would be taken for a way to talk to the agent.

    def this_page(**changes: Any) -> str:
        """This page's address, with these changes to its query."""
        return visit.url("/run", **{**visit.query, **changes})

    return visit.render(
        "run.html",
        **found,
        this_page=this_page,
        end=END,
        as_json=partial(json.dumps, ensure_ascii=False),
        acts=offered,
        version=acts.version(run),
        may_answer="interrupt" in kinds and await visit.may("answer", current),
        lacks_worker=await _run_acts.lacks_worker(visit, run, status),
        pace=_PACE.get(status),
        child_threads={child.thread for child, _ in found["children"]},
    )


async def _read(tables: Tables, visit: Visit, thread: str) -> dict[str, Any]:
    """All that the page shows, from one snapshot."""
    run, now = await _chosen_run(tables, thread, visit.query.get("run")), await tables.now()
    steps, only = await timeline.read(tables, run), _only(visit)
    after, before = visit.number("after"), visit.number("before") or None
    page = await steps.page(after=after, before=before, limit=_STEPS, only=only)
    status = runs.status_of(run, now)
    skips = {name: visit.number(name) for name in ("children", "runs")}
    children = await surroundings.children(tables, run, skips["children"], _CHILDREN + 1)
    fellows = await surroundings.runs_of_thread(tables, thread, skips["runs"], _RUNS + 1)
    is_open = run.current and not run.finished
    going = [each.info.id for each in page.steps if each.info.status in ("started", "waiting")]
    waits = await surroundings.waits(tables, run, _WAITS) if is_open else []
    asked = [wait.id for wait in waits if wait.kind == "interrupt"]
    questions = await tables.waits_among([run.id], asked) if asked else {}
    return {
        "run": run,
        "status": status,
        "traceback": failures.traceback_in(steps.notes, run),
        "timeline": steps,
        "page": page,
        "only": only,
        "rows": _run_steps.rows(page.steps, status),
        "chat": await conversation.read(tables, steps, visit.number("said") or END),
        "waits": waits,
        "questions": {id: Question(run, wait) for id, wait in questions.items()},
        "awaited": await surroundings.count_awaited_children(tables, run) if is_open else 0,
        "limits": await surroundings.limits_awaited(tables, going) if is_open else {},
        "unread": await surroundings.unread(tables, thread, _WAITS) if run.current else {},
        "parent": run.spawned_by and await tables.current_run(run.spawned_by),
        "children": [(each, runs.status_of(each, now)) for each in children[:_CHILDREN] if each],
        "children_pages": _neighbours(skips["children"], _CHILDREN, len(children)),
        "fellows": [(each, runs.status_of(each, now)) for each in fellows[:_RUNS]],
        "fellows_pages": _neighbours(skips["runs"], _RUNS, len(fellows)),
    }


async def _chosen_run(tables: Tables, thread: str, uid: str | None) -> Run:
    if not uid:
        return runs.require(runs.Address(thread), await tables.current_run(thread))
    if not uid.isalnum() or (run := await tables.run_by_uid(thread, uid)) is None:
        raise Problem(404, "This thread has no such run. It may have been pruned.")
    return run


def _only(visit: Visit) -> Only | None:
    if (given := visit.query.get("only") or None) not in (None, *get_args(Only)):
        raise Problem(400, "In the address, only= takes failed or waiting.")
    return cast("Only | None", given)


def _neighbours(skip: int, size: int, found: int) -> tuple[int | None, int | None]:
    """How many the page before skips, and the one after. None where there is no such page."""
    return max(skip - size, 0) if skip else None, skip + size if found > size else None


ROUTES = [get("/run", show), *_run_acts.ROUTES]
