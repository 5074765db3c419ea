"""The endpoints that read one run."""

from __future__ import annotations

import time
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.responses import Response

from flowfn._api import acts, outcomes
from flowfn._codec import tracebacks
from flowfn._model.reports import StepEventKind, step_json
from flowfn._runs import conversation, failures, runs, surroundings, timeline
from flowfn._runs.timeline import END, Only
from flowfn._savers import workers
from flowfn._savers.tables import Tables
from flowfn._streams.following import find_run
from flowfn.ui import _api_events
from flowfn.ui._api_endpoints import Endpoints, Json
from flowfn.ui._api_shapes import (
    HAS_WORKER,
    INTEGER,
    LIMIT,
    OUTCOME,
    RUN_ID,
    TEXT,
    THREAD,
    VALUE,
    array,
    name,
    of,
    one_of,
    or_null,
    record,
    ref,
)
from flowfn.ui._visit import Visit

ENDPOINTS = Endpoints()

_LONGEST_WAIT = 60
_PLACE = of("integer", "What an earlier reply gave under this name.", minimum=0, maximum=END)
_NEXT = of(["integer", "null"], "Pass it for the next page, if there is one.")
_RUNS_PAGE = record(runs=array(ref("BriefOutcome")), after=_NEXT)


@ENDPOINTS.get(
    "/run",
    record(
        VALUE,
        **OUTCOME,
        version=of("string", "Pass it to an act as `seen`."),
        has_worker=HAS_WORKER,
        acts=array(one_of(acts.Act), "What this user can do with it now."),
        traceback=or_null(TEXT),
    ),
    thread=THREAD,
    run_id=RUN_ID,
    wait=of("number", "Seconds to wait while it is under way.", minimum=0, maximum=_LONGEST_WAIT),
)
async def get_run(visit: Visit, thread: str, run_id: str | None = None, wait: float = 0) -> Json:
    """Read a run: its status, what it waits for, and its value."""
    await visit.allow("view", thread)
    if wait:
        run_id = await _wait(visit, thread, run_id, wait)

    async def look(tables: Tables) -> tuple[runs.Snapshot, Json]:
        run = await find_run(tables, thread, run_id)
        return await runs.snapshot(tables, run), {
            "version": acts.version(run),
            "has_worker": await workers.has_worker(tables, run.flow),
            "traceback": await failures.traceback_of(tables, run),
        }

    found, more = await visit.read(look)
    offered = [a for a in acts.offered(found.run, found.status) if await visit.may(a, found.run)]
    return {**visit.records(thread).present(found).to_json(), **more, "acts": offered}


async def _wait(visit: Visit, thread: str, run_id: str | None, seconds: float) -> str:
    """The id of the run, or of the one that it has continued as."""
    run = await visit.read(partial(find_run, thread=thread, uid=run_id))
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0 and not visit.is_stopping():
        found = await visit.do(visit.records(thread).wait_while, runs.UNDER_WAY, min(left, 1), run)
        run = found.run
        if found.status not in runs.UNDER_WAY or await visit.request.is_disconnected():
            break
    return run.uid


@ENDPOINTS.get(
    "/run/steps",
    record(
        steps=array(ref("Step")),
        count=of("integer", "How many steps the run has in all."),
        after=_NEXT,
        doubts=array(record(message=TEXT, file=or_null(TEXT), line=or_null(INTEGER))),
    ),
    thread=THREAD,
    run_id=RUN_ID,
    only=one_of(Only),
    after=_PLACE,
    limit=LIMIT,
)
async def list_steps(visit: Visit, thread: str, run_id: str | None = None, **paging: Any) -> Json:
    """List a run's steps, in the order in which they began."""
    await visit.allow("view", thread)

    async def look(tables: Tables) -> tuple[timeline.Timeline, timeline.Page]:
        steps = await timeline.read(tables, await find_run(tables, thread, run_id))
        return steps, await steps.page(**paging)

    steps, page = await visit.read(look)
    return {
        "steps": [_step_json(step) for step in page.steps if not step.is_context],
        "count": steps.count,
        "after": page.after,
        "doubts": list(map(asdict, steps.doubts)),
    }


def _step_json(step: timeline.Step) -> Json:
    errors = step.detail.get(tracebacks.TRACEBACK)
    return {
        **step_json(step.info),
        "failed_tries": [record.preview or "" for record in step.failed_tries],
        "traceback": tracebacks.to_text(errors) if errors else None,
    }


@ENDPOINTS.get(
    "/run/conversation",
    record(
        messages=array(ref("Message"), "Oldest first."),
        earlier=or_null(record(run_id=TEXT, before=INTEGER)),
        has_gap=of("boolean", "Whether it goes on from a run whose messages are not stored."),
    ),
    thread=THREAD,
    run_id=RUN_ID,
    before=_PLACE,
)
async def get_conversation(
    visit: Visit, thread: str, run_id: str | None = None, before: int = END
) -> Json:
    """Read the end of an agent's conversation.

    For what came before, pass the two fields of `earlier`.
    """
    await visit.allow("view", thread)

    async def look(tables: Tables) -> conversation.Conversation:
        steps = await timeline.read(tables, await find_run(tables, thread, run_id))
        return await conversation.read(tables, steps, before)

    found = await visit.read(look)
    earlier = found.earlier and {"run_id": found.earlier[0], "before": found.earlier[1]}
    return {"messages": found.messages, "earlier": earlier, "has_gap": found.has_gap}


@ENDPOINTS.get("/run/children", _RUNS_PAGE, thread=THREAD, run_id=RUN_ID, after=_PLACE, limit=LIMIT)
async def list_children(
    visit: Visit, thread: str, run_id: str | None = None, after: int = 0, limit: int = 100
) -> Json:
    """List the runs that a run has spawned, in that order."""
    await visit.allow("view", thread)

    async def look(tables: Tables) -> tuple[list[runs.Snapshot], bool]:
        run = await find_run(tables, thread, run_id)
        found = await surroundings.children(tables, run, after, limit + 1)
        return await outcomes.listing(tables, list(filter(None, found[:limit]))), len(found) > limit

    found, has_more = await visit.read(look)
    shown = await visit.visible(found, key=lambda each: each.run)
    return {"runs": brief(visit, shown), "after": after + limit if has_more else None}


@ENDPOINTS.get("/run/history", _RUNS_PAGE, thread=THREAD, after=_PLACE, limit=LIMIT)
async def list_runs_of_thread(visit: Visit, thread: str, after: int = 0, limit: int = 100) -> Json:
    """List a thread's runs, newest first."""
    await visit.allow("view", thread)

    async def look(tables: Tables) -> list[runs.Snapshot]:
        await find_run(tables, thread, None)
        found = await surroundings.runs_of_thread(tables, thread, after, limit + 1)
        return await outcomes.listing(tables, found)

    found = await visit.read(look)
    return {"runs": brief(visit, found[:limit]), "after": after + limit if found[limit:] else None}


def brief(visit: Visit, found: list[runs.Snapshot]) -> list[Json]:
    return [outcomes.from_snapshot(visit.checkpointer, x).to_json(details=False) for x in found]


_EVENTS = of(
    "string",
    "Each event has an id, a name and a JSON object with `run_id`. A `status` has `status`, "
    "`summary` and, unless it is under way, the Outcome as `run`. A `step` has a Step as `step`, "
    f"and its `kind`: {', '.join(one_of(StepEventKind)['enum'])}. A stored stream adds `attempt`, "
    "`overflow`, and `custom`, `updates` and `messages`, which have `data`, `data_is_whole`, "
    "`step_id`, `attempts` and `namespace`.",
)


@ENDPOINTS.get(
    "/run/events",
    {
        200: {
            "description": "It has begun.",
            "content": {"text/event-stream": {"schema": _EVENTS}},
        },
        204: {"description": "The run has ended, and there is nothing more to tell."},
    },
    thread=THREAD,
    run_id=RUN_ID,
    after=name("The id of the last event that you have. The header Last-Event-ID overrides it."),
)
async def follow_run(
    visit: Visit, thread: str, run_id: str | None = None, after: str | None = None
) -> Response:
    """Follow a run by server-sent events, until it is done, has failed or is cancelled."""
    await visit.allow("view", thread)
    after = visit.request.headers.get("last-event-id") or after
    return await _api_events.respond(visit, thread, run_id, after)
