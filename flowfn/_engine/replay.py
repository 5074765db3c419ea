"""What becomes of a call that has a record."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from flowfn._concurrency import background
from flowfn._engine import mismatch
from flowfn._engine.host import Ending, Pause
from flowfn._engine.journal import Entry, detail_of
from flowfn._engine.step import AWAITING_CANCEL, Step
from flowfn._model import records
from flowfn._model.errors import ReplayMismatch, SerializationError
from flowfn._model.records import Record


def resume(step: Step, entry: Entry) -> None:
    scope, last = step.scope, entry.last
    step.resume_from(entry)
    if step.reading is not None and last is not None and entry.alias is None:
        step.reading.compare(entry)
    if last is None or step.runs_again:
        if last is not None and step.spec.is_async:  # So the same branch wins a race.
            step.keep_place(last.seq)
        scope.launch(step)
        return
    scope.count_replayed(last.took or 0)
    if last.kind == records.CANCELLED:
        step.note_site()
        scope.await_cancel(step)
        # Its timeout may also cover earlier steps, which took time live and take none now.
        seconds = scope.seconds_saved + scope.attempt.settings.quiet_seconds
        step.on_set(background.after(seconds, partial(give_up_on_cancel, step)).cancel)
        return
    if last.value is None:
        last = scope.attempt.with_value(last)
    changed = None
    if last.detail:
        detail = detail_of(last)
        changed = detail.get("changed") if entry.alias is None else None
        step.note_moment(detail.get("moment", 0))
    if changed and step.on_mismatch == "reuse":
        scope.claims.accept_mismatch(entry, alias=step.key)
    if changed and step.on_mismatch == "run":
        scope.launch(step)
    elif changed and step.on_mismatch != "reuse":
        step.note_site()
        scope.refuse(step, mismatch.unrepeatable_change(step, changed))
    elif last.changes and step.changes is not None:
        step.changes.recorded = last  # They are put back as the scope gets the result.
        scope.release(step)
    elif last.changes and step.on_mismatch == "run":
        scope.launch(step)
    elif last.changes and step.on_mismatch != "reuse":
        scope.refuse(step, _no_longer_declared(step))
    else:
        try:
            ending = load(step, last)
        except SerializationError as error:
            scope.refuse(step, error)
        else:
            step.replay(ending if step.reading is None else step.reading.restore(entry, ending))
            scope.release(step)


def load(step: Step, record: Record) -> Ending:
    codec, data = step.scope.attempt.codec, record.value or b""
    try:
        if record.kind == records.FAILED:
            return Ending(error=codec.load_error(data, step.key))
        return Ending(codec.load(data, step.key))
    except SerializationError as error:
        raise unloadable(step, error) from error


def unloadable(step: Step, error: SerializationError) -> SerializationError:
    return SerializationError(
        f"{step.about()}: {error}. The run is unharmed. Put that right, or have the step run "
        f"again with redo({step.id!r})."
    )


def _no_longer_declared(step: Step) -> ReplayMismatch:
    return ReplayMismatch(
        f"{step.about()} recorded changes to its arguments, but the task no longer has changes=. "
        "The run is unharmed. Restore that option. To run the task again, resume with on_mismatch="
        '"run"; to go on without its changes, with on_mismatch="reuse".'
    )


def give_up_on_cancel(step: Step) -> None:
    scope = step.scope
    with scope.attempt.lock:
        if step.state is not AWAITING_CANCEL:
            return
        if scope.paused:  # The branch that would cancel it may have paused.
            scope.park(step)
            return
        if step.on_mismatch not in ("run", "reuse") or step.entry is None:
            scope.refuse(step, mismatch.not_cancelled(step))
            return
        step.entry.apply(step.record(records.REOPENED))
        with suppress(Pause):  # Its value could not be read, which has aborted the attempt.
            resume(step, step.entry)
        scope.nudge()
