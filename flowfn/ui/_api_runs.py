"""The endpoints about many runs: lists, acts on all that match, and workers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from starlette.datastructures import ImmutableMultiDict

from flowfn._model.outcome import iso, to_datetime
from flowfn._runs import bulk
from flowfn._runs.runs import Snapshot
from flowfn.ui import _finding, _fleet_page
from flowfn.ui._api_acts import UNDO, to_queueing
from flowfn.ui._api_endpoints import Endpoints, Json
from flowfn.ui._api_run import brief
from flowfn.ui._api_shapes import (
    BOOLEAN,
    INTEGER,
    LIMIT,
    NUMBER,
    QUEUEING,
    STATUS,
    TEXT,
    TIME,
    array,
    name,
    of,
    or_null,
    record,
    ref,
)
from flowfn.ui._finding import Filters
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit

ENDPOINTS = Endpoints()

# An empty one is not taken for no filter, as it is more likely a slip.
_FILTERS = {
    "q": of("string", "A part of the thread's id.", pattern=r"\S"),
    "flow": name("The flow's name."),
    "status": {**array(STATUS, "Any of these."), "minItems": 1},
    "label": {**array(name("KEY=VALUE"), "All of these."), "minItems": 1},
    "parent": name("The thread that spawned them."),
    "since": name("Those that began since a time, or within an age such as 12h."),
    "until": name("Those that began before a time or an age."),
}
# Nor is null, where it would widen an act.
_ACT_FILTERS = {key: {**schema, "not": {"type": "null"}} for key, schema in _FILTERS.items()}
_BY_NAME = of("object", additionalProperties=INTEGER)


def _to_filters(given: Json) -> Filters:
    lists = {key: value if isinstance(value, list) else [value] for key, value in given.items()}
    return Filters.parse(ImmutableMultiDict([(k, text) for k in lists for text in lists[k]]))


@ENDPOINTS.get(
    "/runs",
    record(
        runs=array(ref("BriefOutcome"), "Newest first."),
        before=of(
            ["integer", "null"], "Pass it for the next page. Even an empty page may have it."
        ),
    ),
    **_FILTERS,
    before=of("integer", "What the last page gave.", minimum=0, maximum=10**18),
    limit=LIMIT,
)
async def list_runs(visit: Visit, before: int | None = None, limit: int = 50, **given: Any) -> Json:
    """List the current run of each thread that matches."""
    found = await _finding.find(visit, _to_filters(given), limit, before)
    listed = [Snapshot(run, status, [], None) for run, status in found.runs]
    return {"runs": brief(visit, listed), "before": found.before}


@ENDPOINTS.get(
    "/runs/counts",
    record(
        count=INTEGER,
        by_status=_BY_NAME,
        by_flow=of("object", "For each flow, by status.", additionalProperties=_BY_NAME),
        is_whole=of("boolean", "False if only the newest runs were counted."),
    ),
    **_FILTERS,
)
async def count_runs(visit: Visit, **given: Any) -> Json:
    """Count the threads that match."""
    counts = await _finding.count(visit, _to_filters(given))
    return {
        "count": counts.of().total(),
        "by_status": counts.of(),
        "by_flow": counts.by_flow,
        "is_whole": counts.is_whole,
    }


_CONFIRM = of(
    "string",
    "Without it, the runs are only counted. Pass what that reply gave, with the same filters.",
    pattern=r"^[0-9]{1,12}@[0-9]{1,15}(\.[0-9]{1,20})?$",
)
_REPORT = record(
    count=of("integer", "How many runs matched when they were counted."),
    confirm=of(["string", "null"], "Pass it to act on them. It is null once that is done."),
    done=INTEGER,
    changed=of("integer", "How many were left alone, as they had changed since."),
    refused=of("object", "Why it could not be done, by thread.", additionalProperties=TEXT),
)


@ENDPOINTS.post("/runs/retry", _REPORT, **_ACT_FILTERS, confirm=_CONFIRM, **QUEUEING)
async def retry_runs(visit: Visit, confirm: str | None = None, **given: Any) -> Json:
    """Count the failed runs that match, or with `confirm`, retry them."""
    queueing = to_queueing(**{key: given.pop(key) for key in QUEUEING if key in given})
    return await _act(visit, "retry", _to_filters(given), confirm, queueing)


@ENDPOINTS.post("/runs/cancel", _REPORT, **_ACT_FILTERS, confirm=_CONFIRM, rollback=UNDO)
async def cancel_runs(
    visit: Visit, confirm: str | None = None, rollback: bool = True, **given: Any
) -> Json:
    """Count the unfinished runs that match, or with `confirm`, cancel them."""
    return await _act(visit, "cancel", _to_filters(given), confirm, rollback)


async def _act(
    visit: Visit, act: Literal["retry", "cancel"], filters: Filters, confirm: str | None, how: Any
) -> Json:
    if confirm is None:
        matches, report = await _finding.matches(visit, filters, act), bulk.Report()
        count = len(matches)
        token, changed = f"{count}@{max((each.updated for each in matches), default=0)!r}", 0
    else:
        asked, _, as_of = confirm.partition("@")
        count, filters = int(asked), replace(filters, unchanged_since=float(as_of))
        if len(matches := await _finding.matches(visit, filters, act)) > count:
            message = "Nothing was done, as more runs match than were counted. Count them again."
            raise Problem(409, message)
        operation = bulk.retry if act == "retry" else bulk.cancel
        report = await visit.do(operation, visit.checkpointer._saver, matches, how)
        token, changed = None, count - report.done - len(report.refused)
    return {
        "count": count,
        "confirm": token,
        "done": report.done,
        "changed": changed,
        "refused": report.refused,
    }


@ENDPOINTS.get(
    "/workers",
    record(
        workers=array(
            record(
                host=TEXT,
                pid=INTEGER,
                started_at=TIME,
                concurrency=INTEGER,
                running=INTEGER,
                flows=array(record(name=TEXT, module=or_null(TEXT))),
            )
        ),
        schedules=array(
            record(
                flow=TEXT, cron=TEXT, timezone=TEXT, thread_id=or_null(TEXT), next_at=or_null(TIME)
            )
        ),
        queues=array(
            record(
                flow=TEXT,
                ready=of("integer", "Those that wait only for a worker."),
                held_back=of("integer", "Those that wait for their delay, or for a limit."),
                running=INTEGER,
                crashed=INTEGER,
                workers=INTEGER,
            )
        ),
        limits=array(
            record(
                name=TEXT,
                concurrency=or_null(INTEGER),
                rate=or_null(NUMBER),
                per=NUMBER,
                places=of("number", "How many its busiest key holds."),
                starts=of("number", "How many its busiest key has had in this window."),
                waiting=INTEGER,
                first_waiting=array(TEXT, "Threads, in their turn."),
            )
        ),
        is_whole={**BOOLEAN, "description": "False if only some runs were counted."},
    ),
)
async def list_workers(visit: Visit) -> Json:
    """List the workers, schedules, queues and limits."""
    fleet = await _fleet_page.survey(visit)
    return {
        "workers": [
            {
                "host": host.partition("/")[0],
                "pid": int(pid),
                "started_at": iso(to_datetime(worker.began)),
                "concurrency": worker.concurrency,
                "running": fleet.busy[worker.token],
                "flows": [{"name": flow, "module": module} for flow, module in worker.flows],
            }
            for worker in fleet.workers
            for host, pid, _ in [worker.holder.rsplit(" ", 2)]
        ],
        "schedules": [
            {
                "flow": each.flow,
                "cron": each.cron,
                "timezone": each.timezone,
                "thread_id": each.thread,
                "next_at": each.next_tick and iso(to_datetime(each.next_tick)),
            }
            for each in fleet.schedules
        ],
        "queues": [queue._asdict() for queue in fleet.queues],
        "limits": [
            {
                **{key: getattr(limit.use, key) for key in ("name", "concurrency", "rate", "per")},
                "places": limit.busiest.places,
                "starts": limit.busiest.starts,
                "waiting": limit.waiting,
                "first_waiting": limit.first,
            }
            for limit in fleet.limits
        ],
        "is_whole": fleet.is_whole and all(limit.is_whole for limit in fleet.limits),
    }
