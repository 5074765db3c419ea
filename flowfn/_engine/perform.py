"""Run a step's body, as often as its retry policy says, and record how it ended."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from functools import partial

from flowfn._codec import tracebacks
from flowfn._codec.pickling import credentials_in
from flowfn._codec.preview import preview, preview_error
from flowfn._concurrency import background
from flowfn._engine import catching_up, closing, mismatch, once, retrying, sleeping, waits
from flowfn._engine.attempt import RUNNING as HEALTHY
from flowfn._engine.calls import MAX_DEPTH
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.mail import NEVER
from flowfn._engine.scope import ABANDONED, Scope, current_scope
from flowfn._engine.step import RUNNING, Step
from flowfn._model import records
from flowfn._model.errors import FlowWarning, SerializationError, TaskTimeout, UsageError
from flowfn._model.tracebacks import trim

_PAUSED = Ending(error=Pause())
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
        step.leave_body()
        step.set()  # A Ctrl-C may have come between its settling and its signal.


async def _try(step: Step, host: Host) -> Ending:
    attempt, spec = step.scope.attempt, step.spec
    if spec.pace is not None and (delay := spec.pace()):
        await sleeping.wait_in_place(step, host, delay)
    if attempt.backlog.first_timer is not NEVER and not step.is_root:
        await sleeping.give_way(step, host, step.scope.step.moment - attempt.backlog.first_timer)
    if attempt.lease is not None and attempt.lease.is_stale():
        await host.wait(attempt.tend_lease(), shield=True)
    scope = Scope(attempt, step, host)
    with attempt.lock:
        if step.state is not RUNNING:
            return _PAUSED
        if attempt.health is not HEALTHY and not (step.is_root or spec.is_branch):
            return _PAUSED
        step.begin_try(scope)
    if scope.depth == 25:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_SCOPE * MAX_DEPTH))
    current_scope.set(scope)
    if attempt.listeners:
        step.emit("started")
    if not (spec.around or attempt.around):
        return await _run(scope)
    proceed: Callable[[], Awaitable[Ending]] = partial(_run, scope)
    for wrapper in reversed(spec.around + attempt.around):
        proceed = partial(wrapper, scope, proceed)
    return await proceed()


async def _run(scope: Scope) -> Ending:
    step, attempt, host = scope.step, scope.attempt, scope.host
    spec = step.spec
    if attempt.guard is not None and (refusal := await attempt.guard.begin_try(scope)):
        return refusal
    ending = await once.arm(scope) if spec.at_most_once else None
    if ending is None:
        timer = None if spec.timeout is None else background.after(spec.timeout, scope.time_out)
        if spec.around and spec.width is None:  # An executor's queue comes before its body.
            scope.note_begun()
        ending = await spec.body(scope, host)
        if timer is not None:
            timer.cancel()
        if ending.error is not None:
            trim(ending.error)
            if isinstance(ending.error, Pause) and not scope.paused and attempt.in_flow:
                waits.ask_raised(scope, ending.error)
            if attempt.stores and isinstance(ending.error, Exception):
                credentials_in(ending.error).hide_in_text()
    if ending.error is not None or not scope.close_if_leaf():
        ending = await closing.close(scope, ending)
    if scope.course is ABANDONED and step.state is RUNNING:
        error = TaskTimeout(f"{step.about()} took longer than its timeout of {spec.timeout} s.")
        with attempt.lock:
            closing.reopen_failures(scope, error)
        ending = Ending(error=error)
    elif spec.at_most_once:
        once.disarm(scope, ending)
    return ending if attempt.guard is None else await attempt.guard.end_try(scope, ending)


def _finish(step: Step, host: Host, ending: Ending) -> None:
    attempt = step.scope.attempt
    paused = ending.error is not None and isinstance(ending.error, Pause)
    recorded = step.call is not None and step.state is RUNNING and not paused
    value = shown = None
    if step.spec.is_branch:  # It has no value to replay, and its end is recorded only once.
        recorded = recorded and (step.entry is None or step.entry.end is None)
    elif recorded:
        ending, value, shown = _encode(step, ending)
    elif step.changes is not None:
        step.changes.note_unrecorded()
    with attempt.lock:
        inner = step.leave_body()
        if step.state is not RUNNING:
            return
        if attempt.mail.held and inner is not None:
            is_continued = step.is_root and attempt.next_arguments is not None and not step.asks
            if is_continued or (ending.error is None if step.is_root else not paused):
                waits.give_back_unread(inner)
        if paused:
            step.scope.park(step)
            return
        if step.moment:
            end = partial(_end, step, ending, recorded, value, shown)
            if catching_up.end_in_turn(step, end):
                return
        if not _end(step, ending, recorded, value, shown):
            return
    attempt.writer.flush(may_block=host.loop is None)


def _end(
    step: Step, ending: Ending, recorded: bool, value: bytes | None, shown: str | None
) -> bool:
    """Give the ending its place in the journal. True if it waits for a flush."""
    scope, writer = step.scope, step.scope.attempt.writer
    if recorded:
        if scope.unrecorded_cancels and not scope.closed:  # The journal has them first too.
            scope.record_cancels()
        kind = records.DONE if ending.error is None else records.FAILED
        step.end(ending, step.record(kind, value, shown).seq)
        if witnesses := scope.attempt.witnesses:
            step.emit("ended", ending, witnesses)
        if writer.defer(step.release):
            return True
    else:
        step.end(ending, writer.next_seq())
    step.release()
    return False


def _encode(step: Step, ending: Ending) -> tuple[Ending, bytes, str]:
    attempt, identity = step.scope.attempt, step.scope.identity
    codec = attempt.codec
    try:
        call = step.call if attempt.stores else None
        value = None if step.changes is None else step.changes.record(ending)
        if call is not None and identity is not None:
            if call.watches and (changed := call.changed(ending.value)):
                message = mismatch.changed_in_place(step, changed)
                attempt.doubt(f"in place {step.spec.name}", message, step.user_site())
                step.note("changed", changed)
            identity.review(step, ending)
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
    if attempt.stores:
        step.note(tracebacks.TRACEBACK, tracebacks.to_json(error))
    return Ending(error=error), codec.dump_error(error, step.key), preview_error(error)
