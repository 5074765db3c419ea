"""The inbox of open questions, and the page on which one is answered."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from flowfn._codec.answers.schema import conform
from flowfn._codec.classes import MISSING
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._codec.views import view
from flowfn._model import clock
from flowfn._model.errors import InvalidAnswer, SerializationError
from flowfn._model.options import to_thread_id
from flowfn._model.records import Run
from flowfn._runs import answers, runs
from flowfn._savers import workers
from flowfn._savers.questions import OpenQuestion, open_questions
from flowfn._savers.tables import Tables, placeholders
from flowfn.ui import _reviews, _schemas
from flowfn.ui._access import ThreadId
from flowfn.ui._forms import Form
from flowfn.ui._problems import Problem
from flowfn.ui._questions import Question, legible
from flowfn.ui._visit import Visit, get, post

_PER_PAGE = 25
_HELPERS = {"legible": legible, "words": _schemas.words, "remark_on": _reviews.remark_on}


async def visible_questions(visit: Visit) -> list[OpenQuestion]:
    found = await visit.read(lambda tables: open_questions(tables, clock.current.now()))
    if visit.sees_all:
        return found
    threads = {it.thread: ThreadId(it.thread, it.flow, dict(it.labels)) for it in found}
    allowed = set(await visit.visible(threads.values()))
    return [each for each in found if each.thread in allowed]


def _labels_of(question: OpenQuestion) -> list[str]:
    return [f"{key}={value}" for key, value in question.labels.items()]


def matching(
    found: list[OpenQuestion], q: str = "", flow: str = "", label: str = "", thread: str = ""
) -> list[OpenQuestion]:
    if flow:
        found = [each for each in found if each.flow == flow]
    if thread:
        found = [each for each in found if each.thread == thread]
    if label:
        found = [each for each in found if label in _labels_of(each)]
    if text := q.strip().casefold():
        found = [x for x in found if text in "\n".join([x.thread, *_labels_of(x)]).casefold()]
    return found


async def load(visit: Visit, shown: list[OpenQuestion]) -> tuple[list[Question], set[str]]:
    """These questions in full, and the flows that a worker is there for."""

    async def look(tables: Tables) -> tuple[list[Question], set[str]]:
        ids = [each.run for each in shown]
        waits = await tables.waits_among(ids, [each.id for each in shown])
        owners = await tables.select_runs(f"id IN ({placeholders(len(ids))})", ids)
        their = {run.id: run for run in owners}
        loaded = [
            Question(run, waits[each.id])
            for each in shown
            if (run := their.get(each.run)) and each.id in waits
        ]
        return loaded, await workers.served_flows(tables)

    return await visit.read(look) if shown else ([], set())


async def inbox(visit: Visit) -> Response:
    filters = {name: visit.query.get(name, "") for name in ("q", "flow", "label", "thread")}
    found = await visible_questions(visit)
    flows = Counter(each.flow for each in found)
    found = matching(found, **filters)
    pages, page = max(-(-len(found) // _PER_PAGE), 1), 1
    with suppress(ValueError):
        page = min(max(int(visit.query.get("page", 1)), 1), pages)
    shown = found[(page - 1) * _PER_PAGE : page * _PER_PAGE]
    questions, served = await load(visit, shown)
    return visit.render(
        "inbox.html",
        questions=questions,
        count=len(found),
        flows=sorted(flows.items()),
        unserved=sorted({each.run.flow for each in questions} - served),
        filters=filters,
        page=page,
        pages=pages,
        soon=clock.current.now() + 86400,
    )


async def _find(visit: Visit, tables: Tables, current: Run | None) -> Question:
    """The question of the address. With no id, that is the thread's first open one."""
    if current is not None:
        wanted = visit.query.get("id", "")
        if not wanted:
            waits = (await tables.open_waits([current.id]))[current.id]
            wanted = next((wait.id for wait in waits if wait.kind == "interrupt"), "")
        found = await tables.find_wait(current.thread, wanted) if wanted.isalnum() else None
        if found is not None and found.kind == "interrupt":
            for run in [current, *reversed(await tables.runs_before(current, 100))]:
                if await tables.waits_among([run.id], [wanted]):
                    return Question(run, found)
    message = "It may have been answered, or its run deleted, or the address may be mistyped."
    raise Problem(404, message, title="There is no such question")


async def _open(visit: Visit) -> Question:
    thread = to_thread_id(visit.query.get("thread", ""))
    await visit.allow("view", thread)

    async def look(tables: Tables) -> Question:
        return await _find(visit, tables, await tables.current_run(thread))

    return await visit.read(look)


async def question_page(visit: Visit) -> Response:
    return await _render(visit, await _open(visit))


async def answer(visit: Visit) -> Response:
    asked = await _open(visit)
    thread, sent = asked.run.thread, dict(visit.form)
    await visit.allow("answer", thread)
    form = asked.form(sent)
    if asked.state == "open" and sent.get("version") == asked.version:
        if form.is_reshaped:
            return await _render(visit, asked, form)
        if not form.faults and asked.wait.schema is not None:
            try:
                conform(form.root.value, asked.schema)
            except InvalidAnswer as error:
                form.blame(str(error))
        if form.faults or not (asked.view.is_whole or sent.get("in_part")):
            return await _render(visit, asked, form, 422)
    value = MISSING if form.faults or form.is_reshaped else form.root.value

    async def commit(tables: Tables) -> tuple[Question, bool]:
        now = await _find(visit, tables, await tables.lock(thread))
        if value is MISSING or now.state != "open" or now.version != sent.get("version"):
            return now, False
        given = answers.Answer(value, now.wait.id, visit.user)
        await answers.answer(tables, runs.Address(thread), visit.checkpointer._codec, [given])
        return now, True

    try:
        asked, is_used = await visit.write(commit)
    except SerializationError as error:  # The server lacks the flow's secret, say.
        return await _render(visit, asked, form, 409, warning=f"Your answer was not used. {error}")
    is_same = value is not MISSING and asked.wait.answer_print == fingerprint(value)
    if is_used or (is_same and asked.wait.answered_by == visit.user):
        address = visit.url("/inbox/question", thread=thread, id=asked.wait.id)
        return visit.redirect(address, "Your answer is recorded.")
    warning = "Your answer was not used."
    if asked.state == "open":
        warning = f"The question changed while you had it open. {warning} Please read it again."
    elif is_same:
        warning = "Someone else was first, with the same answer as yours."
    return await _render(visit, asked, None, 409, warning=warning)


async def _render(
    visit: Visit, asked: Question, form: Form | None = None, status: int = 200, warning: str = ""
) -> Response:
    run, wait = asked.run, asked.wait

    async def look(tables: Tables) -> dict[str, Any]:
        has_worker = await workers.has_worker(tables, run.flow)
        return {"has_worker": has_worker, "status": runs.status_of(run, await tables.now())}

    given = []
    with suppress(SerializationError):  # An answer from Python may be a pickle, and stays unread.
        if wait.answer is not None:
            given = [view(visit.checkpointer._codec.load(wait.answer, wait.step)).value]
    following = None
    if asked.state != "open":
        others = await visible_questions(visit)
        following = next((it for it in others if it.thread == run.thread), next(iter(others), None))
    form = (form or asked.form()) if asked.state == "open" else None
    return visit.render(
        "question.html",
        status,
        question=asked,
        form=form,
        focused=form and form.focus(),
        may_answer=form and await visit.may("answer", run),
        sees_parent=run.spawned_by is not None and await visit.may("view", run.spawned_by),
        is_sent=status == 422,
        given=given,
        following=following,
        warning=warning,
        **await visit.read(look),
        **_HELPERS,
    )


ROUTES = [
    get("/", inbox),
    get("/inbox", inbox),
    get("/inbox/question", question_page),
    post("/inbox/question", answer),
]
