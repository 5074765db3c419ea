"""The JSON Schemas of what the API takes and gives."""

from __future__ import annotations

from typing import Any, get_args

from flowfn._model.queueing import HIGHEST_PRIORITY
from flowfn._model.records import Status, WaitKind
from flowfn._model.reports import StepStatus

Json = dict[str, Any]


def of(kind: str | list[str], about: str = "", **more: Any) -> Json:
    return {"type": kind, **({"description": about} if about else {}), **more}


def name(about: str) -> Json:
    return of("string", about, minLength=1)


def one_of(options: Any, about: str = "") -> Json:
    return of("string", about, enum=list(get_args(options) or options))


def or_null(schema: Json) -> Json:
    return {**schema, "type": [schema["type"], "null"]}


def array(items: Json, about: str = "") -> Json:
    return of("array", about, items=items)


def record(optional: Json | None = None, /, **fields: Json) -> Json:
    return of("object", properties=fields | (optional or {}), required=list(fields))


def ref(shape: str) -> Json:
    return {"$ref": f"#/components/schemas/{shape}"}


def json_reply(about: str, schema: Json) -> Json:
    return {"description": about, "content": {"application/json": {"schema": schema}}}


TEXT, INTEGER, NUMBER, BOOLEAN = of("string"), of("integer"), of("number"), of("boolean")
TIME = of("string", format="date-time")
ANY = {"description": "Any JSON value."}
STATUS = one_of(Status)
LABELS = of("object", additionalProperties=TEXT)
THREAD = name("The thread's id.")
RUN_ID = name("One of the thread's runs. The default is its current one.")
PRIORITY = of("integer", "Higher goes first.", minimum=-HIGHEST_PRIORITY, maximum=HIGHEST_PRIORITY)
WHEN = of(["number", "string"], "Seconds, a duration such as 15m, or a time with its zone.")
QUEUEING = {"priority": PRIORITY, "delay": WHEN, "deadline": WHEN}
HAS_WORKER = of("boolean", "Whether a worker is there for the flow.")
LIMIT = of("integer", "How many to give at most.", minimum=1, maximum=500)
VALUE = {
    "value": {"description": "A view of the value as JSON, or null if none was stored."},
    "value_is_whole": of("boolean", "False if the view was cut, hides a part, or is missing."),
}

_BRIEF = {
    "thread_id": TEXT,
    "run_id": TEXT,
    "flow": TEXT,
    "status": STATUS,
    "summary": of(["string", "null"], "A preview of the value, the error or the first question."),
    "labels": LABELS,
    "created_at": TIME,
    "updated_at": TIME,
    "wake_at": or_null(TIME),
    "parent": of(["string", "null"], "The thread that spawned it."),
    "priority": INTEGER,
    "deadline": or_null(TIME),
}
_WAIT = {
    "id": TEXT,
    "kind": one_of(WaitKind),
    "key": of(["string", "null"], "A question's key, or a topic."),
    "preview": TEXT,
    "schema": of(["object", "null"], "The JSON Schema that an answer must fit."),
    "deadline": or_null(TIME),
}
OUTCOME = {**_BRIEF, "args": of("string", "A preview."), "waits": array(ref("Wait"))}

SHAPES: dict[str, Json] = {
    "Error": record(
        error=record(
            type=of("string", "What kind of refusal it is, such as InterruptClosed."),
            message=TEXT,
            fields=of("object", "What is wrong with each field.", additionalProperties=TEXT),
        )
    ),
    "BriefOutcome": record(**_BRIEF),
    "Outcome": record(VALUE, **OUTCOME),
    "Wait": record(VALUE, **_WAIT),
    "Question": record(
        **_WAIT,
        **VALUE,
        thread_id=TEXT,
        run_id=TEXT,
        flow=TEXT,
        labels=LABELS,
        asked_at=TIME,
        refusal=of(["string", "null"], "Why the flow refused the last answer, if it did."),
        version=of("string", "Pass it with the answer as `seen`."),
        has_worker=HAS_WORKER,
    ),
    "Step": record(
        {"traceback": or_null(TEXT), "failed_tries": array(TEXT, "The errors before the last.")},
        id=TEXT,
        name=TEXT,
        args=of("string", "A preview."),
        status=one_of(StepStatus),
        result=of(["string", "null"], "A preview of its value or its error."),
        parent_id=or_null(TEXT),
        started_at=TIME,
        duration=or_null(NUMBER),
        attempts=INTEGER,
        answered_by=or_null(TEXT),
    ),
    "Message": record(
        {
            "id": TEXT,
            "name": TEXT,
            "calls": array(
                record({"result": ref("Message")}, id=or_null(TEXT), name=or_null(TEXT), args=ANY)
            ),
            "answers": of("string", "The id of the call that it answers."),
            "failed": BOOLEAN,
            "dropped": of("boolean", "The agent no longer has it in its state."),
        },
        role=TEXT,
        text=TEXT,
    ),
    "Change": record(run=ref("Outcome"), has_worker=HAS_WORKER),
}
