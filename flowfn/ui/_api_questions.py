"""The endpoints that list questions and answer them."""

from __future__ import annotations

import re
from typing import Any

from flowfn._codec.answers.json_values import inside
from flowfn._codec.answers.validation import problem
from flowfn._model.errors import InvalidAnswer
from flowfn._model.outcome import iso, to_datetime
from flowfn._runs import answers, runs
from flowfn._runs.details import wait_json
from flowfn._savers.tables import Tables
from flowfn.ui import _inbox
from flowfn.ui._api_acts import changed
from flowfn.ui._api_endpoints import Endpoints, Json, invalid
from flowfn.ui._api_shapes import (
    ANY,
    HAS_WORKER,
    INTEGER,
    LIMIT,
    TEXT,
    THREAD,
    array,
    name,
    of,
    record,
    ref,
)
from flowfn.ui._problems import Problem
from flowfn.ui._questions import Question
from flowfn.ui._visit import Visit

ENDPOINTS = Endpoints()

_PATH = re.compile(r"""value(\.\w+|\[\d+]|\['[^']*']|\["[^"]*"])*""")
_MOST_FIELDS = 100


@ENDPOINTS.get(
    "/questions",
    record(
        questions=array(ref("Question"), "The soonest deadline first, and then the oldest."),
        count=INTEGER,
        after=of(["integer", "null"], "Pass it for the next page, if there is one."),
    ),
    q=name("A part of the thread's id, or of a label."),
    flow=name("The flow's name."),
    label=name("KEY=VALUE"),
    thread=THREAD,
    after=of("integer", "How many to skip.", minimum=0),
    limit=LIMIT,
)
async def list_questions(visit: Visit, after: int = 0, limit: int = 50, **filters: str) -> Json:
    """List the questions that wait for an answer."""
    found = _inbox.matching(await _inbox.visible_questions(visit), **filters)
    questions, served = await _inbox.load(visit, found[after : after + limit])
    return {
        "questions": [_to_json(each, served) for each in questions],
        "count": len(found),
        "after": after + limit if after + limit < len(found) else None,
    }


def _to_json(question: Question, served: set[str]) -> Json:
    run, wait = question.run, question.wait
    return {
        **wait_json(wait),
        "deadline": question.deadline and iso(to_datetime(question.deadline)),
        "thread_id": run.thread,
        "run_id": run.uid,
        "flow": run.flow,
        "labels": run.labels,
        "asked_at": iso(to_datetime(wait.asked_at or run.updated)),
        "refusal": question.refusal and question.refusal["why"],
        "version": question.version,
        "has_worker": run.flow in served,
    }


@ENDPOINTS.post(
    "/questions/answer",
    record(
        run=ref("Outcome"),
        has_worker=HAS_WORKER,
        answered_by={**TEXT, "type": ["string", "null"], "description": "Who gave it first."},
    ),
    thread=THREAD,
    id=name("The question's id."),
    value=ANY,
    seen=name("The `version` that you have seen. If the question has changed, nothing is done."),
)
async def answer_question(
    visit: Visit, thread: str, id: str, value: Any, seen: str | None = None
) -> Json:
    """Answer a question, and queue its run.

    The same answer may be sent again. Another one is refused with InterruptClosed.
    """
    await visit.allow("answer", thread)
    address = visit.records(thread).address

    async def find(tables: Tables) -> Question:
        run = runs.require(address, await tables.current_run(thread))
        if (wait := await tables.find_wait(thread, id)) is None or wait.kind != "interrupt":
            raise Problem(404, f"Thread {thread!r} has no question with the id {id!r:.100}.")
        return Question(run, wait)

    asked = await visit.read(find)
    if asked.state == "open" and (wrong := _misfits(value, asked.schema)):
        raise invalid(wrong, InvalidAnswer.__name__)

    async def commit(tables: Tables) -> tuple[runs.Snapshot, str | None]:
        await tables.lock(thread)
        if seen not in (None, (await find(tables)).version):
            message = "This answer was not used, as the question has changed. Read it again."
            raise Problem(409, message, type="QuestionChanged")
        given = [answers.Answer(value, id, visit.user)]
        after = await answers.answer(tables, address, visit.checkpointer._codec, given)
        return after, (await find(tables)).wait.answered_by

    snapshot, by = await visit.write(commit)
    return await changed(visit, snapshot) | {"answered_by": by}


def _misfits(value: Any, schema: Json) -> dict[str, str]:
    """By path, what is wrong. A check stops at its first error, so each field gets its own."""
    if (first := problem(value, schema, "value")) is None:
        return {}
    wrong = {_path_in(str(first), "value"): str(first)}
    fields = schema.get("properties") if isinstance(value, dict) else None
    for key in list(fields or ())[:_MOST_FIELDS]:
        required = [key] * (key in schema.get("required", ()))
        # The others stay, as a reference may lead to them, but none has a value to check.
        alone = {key: value[key]} if key in value else {}
        found = problem(alone, {**schema, "required": required}, "value")
        path = found and _path_in(str(found), "")
        if path and path.startswith(inside("value", key)):
            wrong.setdefault(path, str(found))
    return wrong


def _path_in(message: str, default: str) -> str:
    found = _PATH.match(message)
    return found[0] if found else default
