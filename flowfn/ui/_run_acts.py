"""The forms that act on one run. Each carries the version of the run that its page showed."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import Any

from starlette.responses import Response

from flowfn._api import acts
from flowfn._model import records
from flowfn._model.errors import FlowError, ThreadConflict, UsageError
from flowfn._model.options import check_text, to_thread_id
from flowfn._model.records import Run, Status
from flowfn._runs import history, runs, surroundings, timeline
from flowfn._runs.runs import Snapshot
from flowfn._savers import workers
from flowfn._savers.tables import Tables
from flowfn.ui._access import Action, ThreadId
from flowfn.ui._problems import Problem
from flowfn.ui._run_steps import describe, title_of
from flowfn.ui._visit import Handler, Visit, get, post

_LONGEST_LISTED = 3000  # To say which steps a redo voids, the whole journal must be read.
_MOST_TOPICS = 20


async def current_run(visit: Visit, thread: str, action: Action) -> Run:
    """The thread's current run, if the user may do this with it."""
    if not thread:
        raise Problem(400, "The address names no thread. Choose one from the list of runs.")
    name = to_thread_id(thread)
    run = await visit.read(lambda tables: tables.current_run(name))
    await visit.allow(action, run or ThreadId(name))
    if run is None:
        message = f"There is no thread {name!r}. Its id may be mistyped, or it was deleted."
        raise Problem(404, message, title="No such run")
    return run


async def lacks_worker(visit: Visit, run: Run, status: Status) -> bool:
    """Whether it is for a worker to go on with, and none is there."""
    if not run.current or run.is_of_evaluation or status not in ("queued", "crashed", "sleeping"):
        return False
    return not await visit.read(lambda tables: workers.has_worker(tables, run.flow))


# Asking first


def _asking(act: acts.Act, ask: Callable[[Visit, Run], Awaitable[Response]]) -> Handler:
    async def handler(visit: Visit) -> Response:
        run = await current_run(visit, visit.query.get("thread", ""), act)
        status = runs.status_of(run, await visit.read(Tables.now))
        if act not in acts.offered(run, status):
            return _back(visit, run, f"That cannot be done now, as the run is {status}.")
        return await ask(visit, run)

    return handler


def _form(visit: Visit, act: acts.Act, run: Run, code: int = 200, **context: Any) -> Response:
    # A form that is shown again, with an error, is still about the run that was first shown.
    fields = {"seen": visit.form.get("seen", acts.version(run))}
    return visit.render(
        f"run_{act}.html",
        code,
        run=run,
        action=visit.url(f"/run/{act}", thread=run.thread),
        back=visit.url("/run", thread=run.thread),
        fields=fields | context.pop("fields", {}),
        **{"errors": {}, **context},
    )


async def ask_to_cancel(visit: Visit, run: Run) -> Response:
    return _form(visit, "cancel", run)


async def ask_to_redo(visit: Visit, run: Run) -> Response:
    async def look(tables: Tables) -> tuple[timeline.Step | None, list[str] | None]:
        steps = await timeline.read(tables, run)
        step = await _chosen_step(steps, visit.query.get("step"))
        if steps.count > _LONGEST_LISTED:
            return step, None
        past = await history.load(tables, run)
        kinds = past.undo([past.entries[step.key]] if step else past.failures())
        firsts = (e.first for key, e in past.entries.items() if kinds.get(key) == records.VOIDED)
        return step, [describe(e.name or "", e.args or "") for e in firsts]

    step, voided = await visit.read(look)
    if voided == []:
        return _back(visit, run, "The run has no failed step to redo.")
    fields, name = {"step": step and step.info.id}, step and title_of(step.name)
    return _form(visit, "redo", run, fields=fields, name=name, voided=voided)


async def ask_to_fork(visit: Visit, run: Run) -> Response:
    async def look(tables: Tables) -> timeline.Step | None:
        return await _chosen_step(await timeline.read(tables, run), visit.query.get("step"))

    step = await visit.read(look) if visit.query.get("step") else None
    fields = {"step": step and step.info.id, "name": step and title_of(step.name)}
    return _form(visit, "fork", run, fields=fields, new=f"{run.thread}-fork-{runs.new_uid()[:4]}")


async def ask_to_send(visit: Visit, run: Run, errors: dict[str, str] | None = None) -> Response:
    topics = await visit.read(lambda tables: surroundings.topics(tables, run, _MOST_TOPICS))
    topic = visit.query.get("topic") or next(iter(topics), "")
    given = {"topic": topic, "kind": "text", "message": "", "once": runs.new_uid(), **visit.form}
    context = {"fields": {"once": given["once"]}, "given": given, "errors": errors or {}}
    return _form(visit, "send", run, 422 if errors else 200, topics=topics, **context)


async def _chosen_step(steps: timeline.Timeline, key: str | None) -> timeline.Step | None:
    """Links name a step by its key, as only a pass over all steps finds one by its id."""
    if not key:
        return None
    try:
        wanted = bytes.fromhex(key)
    except ValueError:
        wanted = b""
    for step in await steps.steps([wanted]):
        if step.key == wanted:
            return step
    raise Problem(404, "The run has no such step. It may have been redone since you saw it.")


# Acting


def _acting(act: acts.Act, do: Callable[[Visit, Run, str], Awaitable[Response]]) -> Handler:
    async def handler(visit: Visit) -> Response:
        # The thread is in the address, as a browser rewrites the line ends in a field.
        run = await current_run(visit, visit.query.get("thread", ""), act)
        try:
            return await do(visit, run, visit.form.get("seen", ""))
        except ThreadConflict as refusal:
            return _back(visit, run, str(refusal))

    return handler


async def retry(visit: Visit, run: Run, seen: str) -> Response:
    after = await visit.do(acts.retry, visit.records(run.thread), seen=seen)
    return await _tell(visit, after, "The run is queued to try again.")


async def cancel(visit: Visit, run: Run, seen: str) -> Response:
    after = await visit.do(acts.cancel, visit.records(run.thread), seen=seen)
    rest = "" if after.run.finished else " It has yet to roll back."
    return await _tell(visit, after, f"The run is cancelled.{rest}")


async def redo(visit: Visit, run: Run, seen: str) -> Response:
    step = visit.form.get("step") or None
    after = await visit.do(acts.redo, visit.records(run.thread), step, seen=seen)
    what = "from that step" if step else "its failed steps"
    return await _tell(visit, after, f"The run is queued to redo {what}.")


async def fork(visit: Visit, run: Run, seen: str) -> Response:
    new, step = visit.form.get("new", "").strip(), visit.form.get("step") or None
    error = await _objection_to(visit, run, new)
    if error is not None:
        fields = {"step": step, "name": visit.form.get("name")}
        return _form(visit, "fork", run, 422, fields=fields, new=new, errors={"new": error})
    after = await visit.do(acts.fork, visit.records(run.thread), new, step, seen=seen)
    return await _tell(visit, after, "This is the fork. The original is as it was.")


async def _objection_to(visit: Visit, run: Run, new: str) -> str | None:
    try:
        to_thread_id(new)
    except FlowError as error:
        return str(error) if new else "Give the new thread an id."
    if not await visit.may("fork", ThreadId(new, run.flow, run.labels)):
        return "You may not make a thread of this id."
    is_taken = await visit.read(lambda tables: tables.current_run(new)) is not None
    return "A thread has this id already. Choose another." if is_taken else None


async def send(visit: Visit, run: Run, seen: str) -> Response:
    topic, errors = visit.form.get("topic", ""), {}
    value: Any = visit.form.get("message", "").replace("\r\n", "\n")
    try:
        check_text("The topic", topic)
    except UsageError as error:
        errors["topic"] = str(error) if topic else "Say which topic the message is for."
    if visit.form.get("kind") == "json":
        try:
            value = json.loads(value)
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError) as error:
            errors["message"] = f"This is not JSON: {error}. Mend it, or send it as text."
    if errors:
        return await ask_to_send(visit, run, errors)
    # A form that is sent twice, as by a double click, leaves one message.
    name = "form " + blake2b(visit.body, digest_size=16).hexdigest()
    after = await visit.do(acts.send, visit.records(run.thread), topic, value, name, seen=seen)
    is_awaited = any(wait.kind == "receive" and wait.key == topic for wait in after.waits)
    rest = "" if is_awaited else " It is kept until the run asks for one on that topic."
    return await _tell(visit, after, f"The message is sent.{rest}")


async def _tell(visit: Visit, after: Snapshot, news: str) -> Response:
    """The run's page itself says so if no worker is there, for as long as that holds."""
    if after.status == "queued" and not await lacks_worker(visit, after.run, after.status):
        news += " A worker is there to go on with it."
    return visit.redirect(visit.url("/run", thread=after.run.thread), news)


def _back(visit: Visit, run: Run, why: str) -> Response:
    return visit.redirect(visit.url("/run", thread=run.thread), why, "warn")


ROUTES = [
    get("/run/cancel", _asking("cancel", ask_to_cancel)),
    get("/run/redo", _asking("redo", ask_to_redo)),
    get("/run/fork", _asking("fork", ask_to_fork)),
    get("/run/send", _asking("send", ask_to_send)),
    post("/run/retry", _acting("retry", retry)),
    post("/run/cancel", _acting("cancel", cancel)),
    post("/run/redo", _acting("redo", redo)),
    post("/run/fork", _acting("fork", fork)),
    post("/run/send", _acting("send", send)),
]
