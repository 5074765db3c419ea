"""Steps that wait for the outside world. Replies load with the journal, unless they are many."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flowfn._codec.answers.schema import conform, describe
from flowfn._codec.calls import Binder
from flowfn._codec.preview import preview
from flowfn._engine import calls, mismatch, replay
from flowfn._engine.attempt import Values
from flowfn._engine.host import Ending, Pause
from flowfn._engine.journal import detail_of
from flowfn._engine.scope import MessageUse, Scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import CANCELLED, Ask, Asked, Spec, Step
from flowfn._model import records
from flowfn._model.errors import InterruptTimeout, InvalidAnswer, SerializationError
from flowfn._model.outcome import Interrupt, to_datetime
from flowfn._model.records import Wait, WaitKind

MESSAGE = b"message"
"""What the signature of a message's value is bound to."""


def _raised(place: int) -> None:
    """Only its place identifies a question that was raised."""


_RAISED = Spec(
    _raised, BUILT_IN + "raised", "interrupt", Binder(_raised), on_mismatch="run", tag=BUILT_IN
)


def interrupt(
    scope: Scope,
    spec: Spec,
    identity: Any,
    value: Any,
    *,
    schema: Any = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Return the answer, or pause. Past the timeout, raise `InterruptTimeout`."""
    described = None if schema is None else describe(schema)
    refused: InvalidAnswer | None = None
    refusal: str | None = None

    def fit(answer: Any) -> Any:
        return answer if schema is None else conform(answer, schema)

    def take_reply(step: Step) -> bytes | None:
        nonlocal refused, refusal
        wait = scope.attempt.mail.waits.get(step.key)
        refusal = None if wait is None else wait.refusal
        if wait is None or wait.answer is None or wait.state != "answered":
            return None
        given = _load(step, wait.answer, step.key)
        try:
            fit(given)
        except InvalidAnswer as error:  # Its sender could not load the schema's own type.
            refused = InvalidAnswer(f"{step.about()}: {error}. The interrupt still waits.")
            shown = scope.attempt.codec.dump_view(given)
            refusal = json.dumps({"answer": shown, "by": wait.answered_by, "why": str(error)})
            return None
        if wait.answered_by is not None:
            step.note("by", wait.answered_by)
        step.note_moment(wait.answered_at or 0)
        return wait.answer

    def ask(step: Step) -> Ask:
        wait = wait_of(step, "interrupt", key, timeout, preview(value))
        if scope.attempt.stores:
            try:
                wait.question = scope.attempt.codec.dump(value, step.key)
            except SerializationError as error:
                scope.halt(SerializationError(f"{step.about()}: {error}. Ask with plain data."))
            wait.asked_at, wait.refusal = first_called(step), refusal
            wait.shown = scope.attempt.codec.dump_view(value)
            if described is not None:
                wait.schema = json.dumps(described)
                with suppress(SerializationError):
                    wait.schema_type = scope.attempt.codec.dump(schema, step.key)
        return Ask(step, wait, _interrupt(wait, value, described), refused)

    step, answer = _reply(scope, spec, identity, take_reply, ask)
    try:
        return fit(answer)
    except InvalidAnswer as error:
        scope.halt(mismatch.unfit_answer(step, error))


def ask_raised(scope: Scope, raised: Pause) -> None:
    """Ask the questions of a pause that the body itself has raised.

    Such a body can take no answer. One only has it run again, so each time it asks anew.
    """
    if isinstance(given := raised.args[0], Asked):  # It waited for a step of an outer scope.
        return
    for place, each in enumerate(given if isinstance(given, list | tuple) else [given]):
        with suppress(Pause):
            while True:
                interrupt(scope, _RAISED, place, getattr(each, "value", each))


def receive(scope: Scope, spec: Spec, topic: str, timeout: float | None) -> Any:
    mail, writer = scope.attempt.mail, scope.attempt.writer

    def take_reply(step: Step) -> bytes | None:
        path, outer = [step.key], scope
        while outer is not scope.attempt.top:
            path.append(outer.key)
            # A task that has run another since a message, and is back for more, is done with it.
            if not outer.step.is_root and (use := outer.local_if_made(MessageUse)):
                mail.keep_handled(outer.key, use.last_work, writer)
                use.last_work = 0
            outer = outer.step.scope
        with scope.attempt.reading():
            message = mail.next_for(step.key, topic, is_new=step.entry is None)
        deadline = _deadline(step, timeout)
        if message is None or (deadline is not None and message.at > deadline):
            return None
        data = scope.attempt.codec.dump(_load(step, message.value, MESSAGE), step.key)
        mail.take(message, tuple(reversed(path)), writer)
        step.note_moment(message.at)
        return data

    def ask(step: Step) -> Ask:
        return Ask(step, wait_of(step, "receive", topic, timeout, f"a message on {topic!r}"))

    return _reply(scope, spec, topic, take_reply, ask)[1]


def give_back_unread(scope: Scope) -> None:
    """A body is over for good. A task that ran to its end and lost no race keeps its messages."""
    mail, writer = scope.attempt.mail, scope.attempt.writer
    if scope.abandoned:
        mail.give_back(scope.key, writer)
    for step, has_lost in scope.local(MessageUse).holders.items():
        if step.state is CANCELLED or (has_lost and step.seen_at is None):
            mail.give_back(step.key, writer)


def timer(step: Step, wake_at: float) -> Ask:
    return Ask(step, replace(wait_of(step, "sleep", None, None, step.describe()), deadline=wake_at))


def park(scope: Scope, kind: WaitKind, key: str, shown: str, until: float | None) -> Ending:
    """The ending of a try that waits for something outside the run, at the latest `until`."""
    ask = Ask(scope.step, replace(wait_of(scope.step, kind, key, None, shown), deadline=until))
    scope.ask(ask)
    scope.step.pause_for([ask])  # A wrapper's ending does not pass the closing of the scope.
    return Ending(error=Pause())


def unreached(scope: Scope) -> Iterator[Ask]:
    """The open waits among, or inside, the steps that the scope has not called again."""
    attempt = scope.attempt
    for key in scope.claims.unclaimed:
        for inner in (key, *(entry.first.step for entry in attempt.journal.under(key))):
            # Room under a limit is of no use to a step that would not be reached.
            if attempt.mail.state(inner) == "open" and attempt.mail.waits[inner].kind != "limit":
                wait = attempt.mail.waits[inner]
                with suppress(SerializationError):  # Then it is asked anew when it is reached.
                    yield Ask(scope.step, wait, stored_interrupt(attempt.codec, wait))


def stored_interrupt(codec: Values, wait: Wait) -> Interrupt | None:
    if wait.question is None:
        return None
    schema = None if wait.schema is None else json.loads(wait.schema)
    return _interrupt(wait, codec.load(wait.question, wait.step), schema)


def _interrupt(wait: Wait, value: Any, schema: dict[str, Any] | None) -> Interrupt:
    deadline = None if wait.deadline is None else to_datetime(wait.deadline)
    return Interrupt(value, wait.id, schema, wait.key, deadline)


def _reply(
    scope: Scope,
    spec: Spec,
    identity: Any,
    take_reply: Callable[[Step], bytes | None],
    ask: Callable[[Step], Ask],
) -> tuple[Step, Any]:
    attempt = scope.attempt
    step = calls.prepare(scope, spec, (identity,), {})
    step.note_site()
    with attempt.lock:
        scope.admit(step)
        calls.claim_record(step)
        record = step.entry.end if step.entry else None
        if record is None:
            if attempt.guard is not None and (objection := attempt.guard.objection(step)):
                if not isinstance(objection, Pause):
                    raise objection
                scope.pause()
                scope.unwind()
            if step.entry is None:
                step.record_start()
            data = take_reply(step)
            if data is None and attempt.mail.state(step.key) != "expired":
                scope.ask(ask(step))
                scope.pause()
                scope.unwind()
            if data is None:
                step.note("expired", True)
                step.note_moment(attempt.mail.waits[step.key].deadline or 0)
            shown = "timed out" if data is None else preview(_load(step, data, step.key))
            # The reply is committed already, so the flow need not wait for this copy.
            record = step.record(records.DONE, data, shown)
        detail = detail_of(record)
        scope.step.note_moment(detail.get("moment", 0))
        scope.nudge()
    if detail.get("expired"):
        raise InterruptTimeout(f"{step.about()} timed out. Give it a default=, or catch this.")
    return step, _load(step, record.value or attempt.with_value(record).value or b"", step.key)


def _load(step: Step, data: bytes, bound_to: bytes) -> Any:
    try:
        return step.scope.attempt.codec.load(data, bound_to)
    except SerializationError as error:
        step.scope.halt(replay.unloadable(step, error))


def first_called(step: Step) -> float:
    return step.started if step.entry is None else step.entry.first.at


def _deadline(step: Step, timeout: float | None) -> float | None:
    return None if timeout is None else first_called(step) + timeout


def wait_of(step: Step, kind: WaitKind, key: str | None, timeout: float | None, shown: str) -> Wait:
    path = json.dumps([(frame.name, frame.id) for frame in step.path()[:-1]])
    return Wait(step.id, step.key, step.began, kind, key, path, _deadline(step, timeout), shown)
