"""Run a step's body, as often as its retry policy says, and record how it ended."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial

from flowfn._codec.pickling import credentials_in
from flowfn._codec.preview import preview, preview_error
from flowfn._concurrency import crew
from flowfn._engine import catching_up, closing, mismatch, once, retrying
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.scope import MAX_DEPTH, Scope, current_scope
from flowfn._engine.step import ENDED, RUNNING, Step
from flowfn._model import records
from flowfn._model.errors import FlowWarning, SerializationError, TaskTimeout, UsageError
from flowfn._model.tracebacks import trim

_PAUSED = Ending(error=Pause())
_SPENT = Context()
_FRAMES_PER_SCOPE = 20


async def perform(step: Step, host: Host) -> None:
    """This must run in `step.context`. It never raises."""
    try:
        if step.changes is not None:
            step.changes.begin()
        tries = retrying.keep_trying(step, host, _try) if step.spec.retries else _try(step, host)
        _finish(step, host, await tries)
    except BaseException as error:
        step.scope.attempt.abort(error)
        step.set()  # A Ctrl-C may have come between its settling and its signal.


async def _try(step: Step, host: Host) -> Ending:
    attempt, spec = step.scope.attempt, step.spec
    if spec.pace is not None and (delay := spec.pace()):
        await attempt.naps.take(host, step, delay)
    if not step.is_root and (lateness := step.scope.step.moment - attempt.backlog.first_timer) > 0:
        await attempt.backlog.give_way(step, host, lateness)
    if attempt.lease is not None and attempt.lease.is_stale():
        await host.wait(attempt.tend_lease(), shield=True)
    scope = Scope(attempt, step, host)
    with attempt.lock:
        if step.state is not RUNNING or (attempt.draining and not (step.is_root or spec.is_branch)):
            return _PAUSED
        step.inner, step.asks = scope, None
    if scope.depth == 25:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_SCOPE * MAX_DEPTH))
    current_scope.set(scope)
    step.emit("started")
    if not spec.around:
        return await _run(scope)
    proceed: Callable[[], Awaitable[Ending]] = partial(_run, scope)
    for wrapper in reversed(spec.around):
        proceed = partial(wrapper, scope, proceed)
    return await proceed()


async def _run(scope: Scope) -> Ending:
    step, attempt, host = scope.step, scope.attempt, scope.host
    spec = step.spec
    ending = await once.arm(scope) if spec.at_most_once else None
    if ending is None:
        timer = None if spec.timeout is None else crew.after(spec.timeout, lambda: _time_out(scope))
        ending = await spec.body(scope, host)
        if timer is not None:
            timer.cancel()
        if ending.error is not None:
            trim(ending.error)
            if attempt.stores and isinstance(ending.error, Exception):
                credentials_in(ending.error).hide_in_text()
    ending = await closing.close(scope, ending)
    if scope.abandoned and step.state is RUNNING:
        error = TaskTimeout(f"{step.about()} took longer than its timeout of {spec.timeout} s.")
        with attempt.lock:
            closing.reopen_setbacks(scope, error)
        return Ending(error=error)
    if spec.at_most_once:
        once.disarm(scope, ending)
    return ending


def _time_out(scope: Scope) -> None:
    with scope.attempt.lock:
        if not scope.closed and not scope.paused:
            scope.abandon()


def _finish(step: Step, host: Host, ending: Ending) -> None:
    scope, attempt = step.scope, step.scope.attempt
    paused = isinstance(ending.error, Pause)
    recorded = step.call is not None and step.state is RUNNING and not paused
    value = shown = None
    if step.spec.is_branch:  # It has no value to replay, and its end is recorded only once.
        recorded = recorded and (step.entry is None or step.entry.end is None)
    elif recorded:
        ending, value, shown = _encode(step, ending)
    elif step.changes is not None:
        step.changes.note_unrecorded()
    with attempt.lock:
        # Its context holds its scope, which holds it: only the garbage collector could free that.
        inner, step.inner, step.context = step.inner, None, _SPENT
        if step.state is not RUNNING:
            return
        is_continued = step.is_root and attempt.next_arguments is not None and not step.asks
        is_over = is_continued or (ending.error is None if step.is_root else not paused)
        if is_over and inner is not None and attempt.mail.held:
            attempt.mail.give_back_unread(inner)
        if paused:
            scope.park(step)
            return
        end = step, ending, recorded, value, shown
        if (step.moment and catching_up.end_in_turn(step, partial(_end, *end))) or not _end(*end):
            return
    attempt.writer.flush(may_block=host.loop is None)


def _end(
    step: Step, ending: Ending, recorded: bool, value: bytes | None, shown: str | None
) -> bool:
    """Give the ending its place in the journal. True if it waits for a flush."""
    scope, attempt = step.scope, step.scope.attempt
    step.ending, step.state = ending, ENDED
    if recorded:
        if scope.unrecorded_cancels and not scope.closed:  # The journal has them first too.
            scope.record_cancels()
        kind = records.DONE if ending.error is None else records.FAILED
        step.seq = attempt.writer.add(step, kind, value, shown).seq
        if ending.error is not None:
            once.keep_doubt(step)
        if attempt.writer.defer(step):
            return True
    else:
        step.seq = attempt.writer.next_seq()
    attempt.release(step)
    return False


def _encode(step: Step, ending: Ending) -> tuple[Ending, bytes, str]:
    codec = step.scope.attempt.codec
    try:
        call = step.call if step.scope.attempt.stores else None
        value = None if step.changes is None else step.changes.record(ending)
        if call is not None:
            if call.watches and (changed := call.changed(ending.value)):
                place, message = (
                    f"in place {step.spec.name}",
                    mismatch.changed_in_place(step, changed),
                )
                step.scope.attempt.doubt(place, message, step.user_site())
                step.note("changed", changed)
            step.scope.identity.review(step, ending)
        if ending.error is None:
            return ending, value or codec.dump(ending.value, step.key), preview(ending.value)
        error = ending.error
    # The user may turn warnings into errors, and a file that the task wrote may fail to flush.
    except (FlowWarning, UsageError, OSError) as objection:
        error = objection
    except SerializationError as problem:
        error = SerializationError(
            f"{step.about()} ran, but its result is lost: {problem}. Return plain data."
        )
    return Ending(error=error), codec.dump_error(error, step.key), preview_error(error)
