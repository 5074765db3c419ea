"""The endpoints that start a run or change one."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from starlette.responses import Response

from flowfn._api import acts, by_name
from flowfn._api.operations import Records
from flowfn._model.durations import DURATIONS, from_iso, seconds_in
from flowfn._model.errors import UsageError
from flowfn._model.queueing import Queueing
from flowfn._runs.runs import Snapshot
from flowfn._savers import workers
from flowfn.ui._access import Action, ThreadId
from flowfn.ui._api_endpoints import Endpoints, Json, invalid, reply
from flowfn.ui._api_shapes import (
    ANY,
    HAS_WORKER,
    LABELS,
    QUEUEING,
    THREAD,
    json_reply,
    name,
    of,
    one_of,
    record,
    ref,
)
from flowfn.ui._visit import Visit

ENDPOINTS = Endpoints()
UNDO = of("boolean", "Whether its rollback blocks are undone. The default is true.")

_CHANGE = ref("Change")
_SEEN = name("The `version` that you have seen. If the run has changed since, nothing is done.")
_STARTED = record(
    run=ref("Outcome"),
    has_worker=HAS_WORKER,
    is_new=of("boolean", "False for a repeat, or if the run was skipped."),
)


def to_queueing(**given: Any) -> Queueing:
    for field, value in given.items():
        try:
            given[field] = _to_when(value) if isinstance(value, str) else value
            Queueing(**{field: given[field]}).checked()
        except (ValueError, OverflowError, UsageError):
            why = (
                f"`{field}` takes seconds from now, a duration such as {DURATIONS}, or a time with "
                f"its time zone, such as 2030-01-31T09:00:00Z, not {value!r:.60}"
            )
            raise invalid({field: why}) from None
    return Queueing(**given)


def _to_when(text: str) -> float | datetime:
    seconds = seconds_in(text)
    return from_iso(datetime, text) if seconds is None else seconds


async def changed(visit: Visit, snapshot: Snapshot) -> Json:
    run = snapshot.run
    return {
        "run": visit.records(run.thread).present(snapshot).to_json(),
        "has_worker": await visit.read(partial(workers.has_worker, flow=run.flow)),
    }


async def _open(visit: Visit, action: Action, thread: str, **options: Any) -> Records:
    await visit.allow(action, thread)
    return replace(visit.records(thread), **options)


@ENDPOINTS.post(
    "/runs",
    {201: json_reply("A run was queued.", _STARTED), 200: json_reply("None was.", _STARTED)},
    flow=name("The flow's name."),
    args=of("array", "Its arguments in order. A graph or an agent takes one.", items=ANY),
    kwargs=of("object", "Its arguments by name."),
    thread=name("The thread's id. The default is a new one."),
    key=name("Requests that share a key and a thread start one run."),
    module=name("The flow's module, which a flow named main needs."),
    labels=LABELS,
    if_unfinished=one_of(["skip", "replace"], "The default is to queue behind that run."),
    **QUEUEING,
)
async def start_run(
    visit: Visit,
    flow: str,
    args: Any = (),
    kwargs: Json | None = None,
    thread: str | None = None,
    key: str | None = None,
    module: str | None = None,
    labels: dict[str, str] | None = None,
    if_unfinished: Any = None,
    **turn: Any,
) -> Response:
    """Start a run by its flow's name.

    A worker converts the arguments by the flow's annotations. If they do not fit, the run fails.
    """
    own_key = key and f"{visit.user}\0{key}"  # Two users may well choose the same.
    call = by_name.NamedCall(flow, args, kwargs or {}, module, own_key, if_unfinished)
    address, labels = call.address(thread), labels or {}
    before = await visit.read(lambda tables: tables.current_run(address.thread))
    if before is not None:
        await visit.allow("start", before)
    # A new run inherits its thread's labels.
    await visit.allow(
        "start", ThreadId(address.thread, flow, ((before and before.labels) or {}) | labels)
    )
    records = Records(visit.checkpointer, address, labels, to_queueing(**turn))
    snapshot, is_new = await visit.do(by_name.start, records, call)
    return reply(await changed(visit, snapshot) | {"is_new": is_new}, 201 if is_new else 200)


@ENDPOINTS.post("/run/retry", _CHANGE, thread=THREAD, seen=_SEEN, **QUEUEING)
async def retry_run(visit: Visit, thread: str, seen: str | None = None, **turn: Any) -> Json:
    """Hand a failed run back to the workers."""
    records = await _open(visit, "retry", thread, queueing=to_queueing(**turn))
    return await changed(visit, await visit.do(acts.retry, records, seen=seen))


@ENDPOINTS.post("/run/cancel", _CHANGE, thread=THREAD, seen=_SEEN, rollback=UNDO)
async def cancel_run(
    visit: Visit, thread: str, seen: str | None = None, rollback: bool = True
) -> Json:
    """Cancel a run, and its children."""
    records = await _open(visit, "cancel", thread)
    return await changed(visit, await visit.do(acts.cancel, records, seen=seen, undo=rollback))


@ENDPOINTS.post(
    "/run/redo",
    _CHANGE,
    thread=THREAD,
    seen=_SEEN,
    step=name("A step's id, or the name of an only one. The default is every failed step."),
)
async def redo_run(
    visit: Visit, thread: str, seen: str | None = None, step: str | None = None
) -> Json:
    """Void a step and what came of it, and queue the run."""
    records = await _open(visit, "redo", thread)
    return await changed(visit, await visit.do(acts.redo, records, step, seen=seen))


@ENDPOINTS.post(
    "/run/fork",
    _CHANGE,
    thread=THREAD,
    seen=_SEEN,
    new_thread=name("The id of the copy."),
    before=name("Copy only what came before the step of this id or name."),
)
async def fork_run(
    visit: Visit, thread: str, new_thread: str, seen: str | None = None, before: str | None = None
) -> Json:
    """Copy a run to a new thread, and queue the copy."""
    records = await _open(visit, "fork", thread)
    source = await visit.do(records.outcome)
    await visit.allow("fork", ThreadId(new_thread, source.flow, source.labels))
    return await changed(visit, await visit.do(acts.fork, records, new_thread, before, seen=seen))


@ENDPOINTS.post(
    "/run/send",
    _CHANGE,
    thread=THREAD,
    topic=name("What the flow passes to receive()."),
    value=ANY,
    id=name("A thread takes one message of each id, so this makes it safe to repeat."),
)
async def send_message(
    visit: Visit, thread: str, topic: str, value: Any = None, id: str | None = None
) -> Json:
    """Send a message to a thread."""
    records = await _open(visit, "send", thread)
    return await changed(visit, await visit.do(acts.send, records, topic, value, id))
