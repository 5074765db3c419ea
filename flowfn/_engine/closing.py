"""How a scope ends, once its body has."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import CancelledError
from operator import itemgetter

from flowfn._codec.classes import is_a
from flowfn._codec.exceptions import is_group
from flowfn._engine import mismatch, skips, waits
from flowfn._engine.host import Ending, Pause
from flowfn._engine.scope import CUT_SHORT, DONE, Scope
from flowfn._engine.step import SETTLED, Step
from flowfn._model import records
from flowfn._model.errors import FlowWarning
from flowfn._model.log import log
from flowfn._model.tracebacks import add_note


async def close(scope: Scope, ending: Ending) -> Ending:
    """Wait for the scope's steps, and say how it ended: by a value, a failure or a pause."""
    with scope.attempt.lock:
        failure = _failure(scope, ending.error)
        scope.end_body(has_returned=ending.error is None, has_failed=failure is not None)
    while idle := scope.when_idle_if_busy():
        await scope.host.wait(idle, shield=True)
        if not scope.active:
            break
    with scope.attempt.lock:
        scope.close()
        return _conclude(scope, ending, failure)


def _failure(scope: Scope, error: BaseException | None) -> Exception | None:
    """The part of what the body raised that is its own failure, and no effect of a pause."""
    if error is None or scope.abandoned:
        return None
    leaves = list(leaves_of(error))
    if any(isinstance(leaf, Pause) for leaf in leaves):
        scope.note_unwound(by_group=is_group(error))
    for leaf in leaves:
        is_ours = isinstance(leaf, Pause) or (scope.paused and is_cancel(leaf))
        if not is_ours and not isinstance(leaf, Exception):
            scope.attempt.abort(leaf)  # Ctrl-C, sys.exit(), or a loop that shuts down.
            return None
    if not scope.paused:
        return error if isinstance(error, Exception) else None
    if leaves != [error]:
        real = error.subgroup(_is_real_error)  # type: ignore[attr-defined]
        if isinstance(real, Exception):
            return real
    elif _is_real_error(error):
        log.warning("%s raised %r while it paused. The pause stands.", scope.step.about(), error)
    return None


def leaves_of(error: BaseException) -> Iterator[BaseException]:
    if is_group(error):
        for inner in error.exceptions:  # type: ignore[attr-defined]
            yield from leaves_of(inner)
    else:
        yield error


def is_cancel(error: BaseException) -> bool:
    return is_a(error, "asyncio.CancelledError", "trio.Cancelled")


def _is_real_error(error: BaseException) -> bool:
    is_ordinary = isinstance(error, Exception) and not isinstance(error, CancelledError)
    return is_ordinary and not is_group(error)


def _conclude(scope: Scope, ending: Ending, failure: Exception | None) -> Ending:
    if failure is None and scope.key in scope.attempt.journal.scopes and _has_run_through(scope):
        try:
            skips.at_end(scope)
        except FlowWarning as warning:  # The user has turned warnings into errors.
            failure = warning
    paused = failure is None and (scope.paused or bool(scope.parked))
    asks_by_call = [(ask.step.began, [ask]) for ask in scope.asks]
    if paused:
        scope.note_unwound(by_group=False)
    for step in [*scope.parked, *scope.held]:
        asks_by_call.append((step.began, step.asks or []))
        scope.drop(step)
    if failure is not None or paused:
        _accept_unclaimed(scope)
    if failure is not None:
        reopen_failures(scope, failure)
        return Ending(error=failure)
    if paused:
        asks = [ask for _, asked in sorted(asks_by_call, key=itemgetter(0)) for ask in asked]
        if scope.course is CUT_SHORT:  # What is unclaimed may belong to the cancelled branches.
            asks += waits.unreached(scope)
        elif not scope.abandoned:
            for ask in scope.asks:
                if similar := ask.similar_records():
                    error = mismatch.changed_call(scope.attempt.about, ask.step, similar)
                    scope.attempt.drain(error, scope)
        scope.step.pause_for(asks)
        return Ending(error=Pause())
    for step in scope.failed_or_cancelled:
        if step.seen_at is None and step.ending is not None:
            unseen = step.ending.error
            log.warning("%s failed with %r, and nothing looked at it.", step.about(), unseen)
    scope.attempt.note_unclaimed(scope)
    return ending


def _has_run_through(scope: Scope) -> bool:
    """Whether the body, with all its branches, has made every call that it is going to."""
    attempt = scope.attempt
    if scope.abandoned or attempt.error is not None or (scope.parked and scope.gate is not None):
        return False
    is_continued = scope.step.is_root and attempt.next_arguments is not None and not scope.asks
    return is_continued or (scope.phase is DONE and not scope.paused)


def _accept_unclaimed(scope: Scope) -> None:
    """One resume with on_mismatch="run" settles the matter: the next needs no such setting."""
    attempt = scope.attempt
    if attempt.settings.on_mismatch == "run" and not attempt.draining:
        for entry in filter(scope.claims.holds_something, list(scope.claims.unclaimed.values())):
            skips.keep_answers(attempt, entry)
            scope.claims.accept_mismatch(entry)


def reopen_failures(scope: Scope, failure: Exception) -> None:
    """Let the failures that the scope has not acted on run again. The others must replay."""
    acted_on: list[Step] = []
    for step in scope.failed_or_cancelled:
        if step.seen_at is not None and step.seen_at < scope.calls:
            acted_on.append(step)
        else:
            step.record(records.REOPENED)
    causes = set(map(id, _chain(failure)))
    for step in acted_on if scope.attempt.stores else ():
        if step.state is SETTLED and step.ending and id(step.ending.error) in causes:
            add_note(
                failure,
                f"flowfn: the flow went on after {step.describe()} failed, so resuming replays "
                f"that failure. To run it again, first call redo({step.id!r}) on the thread.",
            )
            break


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield from leaves_of(error)
        error = error.__cause__ or error.__context__
