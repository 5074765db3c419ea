"""Answers to interrupts. Each is checked and committed before anything runs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from flowfn._codec.answers.schema import conform
from flowfn._codec.codec import Codec
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._model import clock
from flowfn._model.errors import (
    AmbiguousAnswer,
    InterruptClosed,
    InvalidAnswer,
    SerializationError,
    ThreadConflict,
)
from flowfn._model.records import Run, Wait
from flowfn._runs import runs
from flowfn._runs.runs import Address, Snapshot, Taken
from flowfn._savers.lease import Lease, is_executing
from flowfn._savers.tables import Tables

_SHOWN = 5


class Answer(NamedTuple):
    """An answer as its sender gives it."""

    value: Any
    to: str | None = None
    """An interrupt's id or key."""
    by: str | None = None


async def answer(
    tables: Tables, address: Address, codec: Codec, answers: Sequence[Answer]
) -> Snapshot:
    run = await runs.lock_existing(tables, address)
    if await _commit(tables, run, codec, answers):
        await runs.wake(tables, run)
    return await runs.snapshot(tables, run)


async def resume(
    tables: Tables,
    address: Address,
    codec: Codec,
    answers: Sequence[Answer],
    labels: Mapping[str, str],
    lease: Lease,
) -> Taken | Snapshot:
    """A snapshot comes back if the answers are in, and the rest is, or was, another's to do."""
    run = await runs.lock_existing(tables, address)
    addressed = bool(answers) and all(answer.to is not None for answer in answers)
    is_busy = run.token != lease.token and is_executing(run, await tables.now())
    if not addressed:
        if is_busy:
            await runs.check_free(tables, run)
        if run.finished:
            raise ThreadConflict(
                f"Thread {run.thread!r} has nothing to resume: its run is {run.status}. Read it "
                "with outcome(), or begin a new run with start()."
            )
    await _commit(tables, run, codec, answers)
    run = await runs.enforce_deadline(tables, run)
    if run.finished or is_busy:
        return await runs.snapshot(tables, run)
    return await runs.take(tables, run, lease, labels)


async def _commit(tables: Tables, run: Run, codec: Codec, answers: Sequence[Answer]) -> bool:
    """Whether any of the answers was new."""
    if not answers:
        return False
    waits = {wait.id: wait for wait in await tables.waits(run.id) if wait.kind == "interrupt"}
    any_new = False
    for given in answers:
        wait = await _find(tables, run, waits, given)
        about = f"Thread {run.thread!r}, interrupt {wait.preview}"
        answer_print = fingerprint(given.value)
        if wait.state == "answered" and wait.answer_print == answer_print:
            continue
        if wait.state != "open" or runs.is_overdue(wait):
            raise InterruptClosed(f"{about} {_why_closed(wait)}. This answer was not used.")
        if runs.is_past_deadline(run):
            raise InterruptClosed(
                f"{about}: its run is past its deadline. This answer was not used."
            )
        try:
            _check(codec, wait, given.value)
            wait.answer = codec.dump_beside(given.value, wait.step, wait.question or b"", wait.step)
        except (InvalidAnswer, SerializationError) as error:
            raise type(error)(f"{about}: {error}. The interrupt still waits.") from None
        wait.state, wait.answer_print, wait.answered_by = "answered", answer_print, given.by
        wait.answered_at = clock.current.now()
        await tables.put_wait(run.id, wait)
        any_new = True
    return any_new


def _check(codec: Codec, wait: Wait, value: Any) -> None:
    if wait.schema is not None:
        schema = json.loads(wait.schema)
        with suppress(SerializationError):  # The type itself says more, if it can be had here.
            schema = schema if wait.schema_type is None else codec.load(wait.schema_type, wait.step)
        conform(value, schema)


def _why_closed(wait: Wait) -> str:
    if wait.state == "answered":
        return "has another answer already" + (f", by {wait.answered_by}" * bool(wait.answered_by))
    return "was withdrawn" if wait.state == "withdrawn" else "has timed out"


async def _find(tables: Tables, run: Run, waits: Mapping[str, Wait], given: Answer) -> Wait:
    if given.to is not None and given.to in waits:
        return waits[given.to]
    fitting = [wait for wait in waits.values() if given.to in (None, wait.key)]
    waiting = [wait for wait in fitting if wait.state == "open"]
    if len(waiting) == 1:
        return waiting[0]
    if waiting:
        raise AmbiguousAnswer(
            f"Thread {run.thread!r} has multiple pending interrupts that this may answer. Say "
            f"which with to=, or with Command(resume={{id: answer}}): {_listed(waiting)}."
        )
    if given.to is None:
        # A caller that crashed after its answer was committed may simply send it again.
        if fitting and not run.finished and fitting[-1].answer_print == fingerprint(given.value):
            return fitting[-1]
        advice = "" if run.finished else " To continue it, call resume() with no value."
        if run.has_children and run.status == "paused":
            advice += " If a child of it asks, answer on the child's own thread."
        if fitting:
            last = fitting[-1]
            is_repeat = last.answer_print == fingerprint(given.value)
            why = "has this answer already" if is_repeat else _why_closed(last)
            advice = f" Its last interrupt, {last.preview}, {why}.{advice}"
        raise InterruptClosed(
            f"Thread {run.thread!r} has no interrupt waiting, so this answer was not used.{advice}"
        )
    found = fitting[-1] if fitting else await tables.find_wait(run.thread, given.to)
    if found is not None and found.kind == "interrupt":
        return found
    waiting = [wait for wait in waits.values() if wait.state == "open"]
    raise InvalidAnswer(
        f"Thread {run.thread!r} has no interrupt with the id or key {given.to!r}. "
        f"These wait: {_listed(waiting) or 'none'}."
    )


def names_of(waits: Sequence[Wait]) -> dict[str, str]:
    """By id, the keys that pick out one of these questions, and can be typed as they are shown."""
    asked = [wait for wait in waits if wait.kind == "interrupt"]
    uses = Counter(wait.key for wait in asked)
    return {w.id: w.key for w in asked if w.key and uses[w.key] == 1 and w.key.isprintable()}


def _listed(waits: Sequence[Wait]) -> str:
    names = names_of(waits)
    shown = [f"{names.get(wait.id, wait.id)!r} ({wait.preview})" for wait in waits[:_SHOWN]]
    return ", ".join(shown + ["..."] * (len(waits) > _SHOWN))
