"""Notice the answers and messages that a run was given, and that its code now passes by.

That is certain when a body ends. Before a new task runs, it is known if the rest of the body
cannot ask any more. All of this runs under the attempt's lock.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from flowfn._codec.preview import preview
from flowfn._engine.attempt import Attempt
from flowfn._engine.doubts import Site
from flowfn._engine.journal import Entry, detail_of
from flowfn._engine.scope import Scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import Step
from flowfn._model import records
from flowfn._model.errors import SerializationError
from flowfn._model.tracebacks import call_site

PLACE = "skip:"
"""The start of the place of each doubt that is raised here."""

_REPLIES = {BUILT_IN + "interrupt": "answer", BUILT_IN + "receive": "message"}
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Watch:
    """The records of a scope that hold replies, and the places from which it has looked ahead."""

    def __init__(self, scope: Scope) -> None:
        self.holders = [each for each in scope.claims.unclaimed.values() if skipped(scope, each)]
        self.stacks: set[tuple[tuple[CodeType, int], ...]] = set()


def before_new_call(step: Step) -> None:
    """Raise a doubt for each reply that the body can no longer come to."""
    scope, unclaimed = step.scope, step.scope.claims.unclaimed
    watch = scope.local(_Watch, scope)
    while watch.holders and watch.holders[-1].first.step not in unclaimed:
        watch.holders.pop()
    if not watch.holders or not (frames := _frames_of_body(scope)):
        return
    stack = tuple((frame.f_code, frame.f_lineno) for frame in frames)
    if stack in watch.stacks:
        return
    from flowfn._engine.lookahead import may_call

    left = [each for each in watch.holders if each.first.step in unclaimed]
    names = {each.first.name for each in left}
    lost = {name for name in names if not may_call(frames, name or "")}
    for holder in left:
        if holder.first.name in lost:
            _doubt(scope, holder, f"calls {step.describe()}", call_site())
    watch.stacks.add(stack)


def at_end(scope: Scope) -> None:
    """The body will make no more calls. Raise a doubt for each reply or change that it lacks."""
    code = _own_code(scope)
    site = code and (code.co_filename, code.co_firstlineno)
    for holder in scope.claims.unclaimed.values():
        if _is_watched(scope, holder):
            _doubt(scope, holder, "ends", site)
            keep_answers(scope.attempt, holder)
        if holder.end is not None and holder.end.changes and not holder.is_accepted:
            scope.attempt.doubt(
                f"lacks changes of {holder.first.name}",
                f"{scope.attempt.about} recorded changes that {holder.describe()} made to its "
                f"arguments, but {scope.step.spec.label} now ends without that call, and so "
                "without them. If its work shrinks as it is done, list the work in a task.",
                site,
            )


def skipped(scope: Scope, holder: Entry) -> list[Entry]:
    """The replies that go unread if a scope does not claim this record, unless the user let it."""
    if holder.is_accepted or not _is_watched(scope, holder):
        return []
    replies = list(_replies(scope.attempt, holder))
    if replies and (scope.attempt.settings.on_mismatch or scope.on_mismatch) in ("run", "reuse"):
        # Calls may come and go here, so only an answer that nothing has read or replaced counts.
        return [each for each in replies if each.end is None and not _is_replaced(scope, holder)]
    return replies


def keep_answers(attempt: Attempt, holder: Entry) -> None:
    """Copy into the journal the answers that no step will take, so that readers see them."""
    for entry in _replies(attempt, holder):
        if entry.end is None:
            wait, first = attempt.mail.waits[entry.first.step], entry.first
            detail = {} if wait.answered_by is None else {"by": wait.answered_by}
            shown = _shown(attempt, entry)
            attempt.writer.remark(records.DONE, first.step, first.scope, detail, wait.answer, shown)


def _is_watched(scope: Scope, holder: Entry) -> bool:
    """The loops of graphs and agents drop nodes and hooks by rules of their own."""
    return holder.first.name in _REPLIES or _own_code(scope) is not None


def _replies(attempt: Attempt, entry: Entry) -> Iterator[Entry]:
    """This step if it has a reply, or those inside it. A task that has ended has read its own."""
    key = entry.first.step
    if entry.cancel is not None:
        return
    if entry.first.name in _REPLIES:
        is_read = entry.end is not None and not detail_of(entry.end).get("expired")
        if is_read or attempt.mail.state(key) == "answered":
            yield entry
    elif entry.end is None:
        for inner in attempt.journal.scopes.get(key, {}).values():
            yield from _replies(attempt, inner)


def _is_replaced(scope: Scope, holder: Entry) -> bool:
    """Whether a later call of the same name has been made, as when a question is asked anew."""
    return any(
        entry.first.name == holder.first.name
        and entry.began > holder.began
        and key not in scope.claims.unclaimed
        for key, entry in scope.claims.recorded.items()
    )


def _doubt(scope: Scope, holder: Entry, action: str, site: Site | None) -> None:
    attempt = scope.attempt
    for entry in skipped(scope, holder):
        wait = attempt.mail.waits.get(entry.first.step)
        by = wait.answered_by if wait else detail_of(entry.end).get("by")
        reply = f"the {_REPLIES[entry.first.name or '']} {_shown(attempt, entry)}"
        attempt.doubt(
            PLACE + attempt.journal.step_id(entry.first.step),
            f"{attempt.about} got {reply}{f' from {by}' if by else ''} for {entry.describe()}, but "
            f"{scope.step.spec.label} now {action} without reading it. If the code was edited, "
            "keep the old way for the runs that wait, with patched().",
            site,
        )
        keep_answers(attempt, entry)


def _shown(attempt: Attempt, entry: Entry) -> str:
    if entry.end is not None:
        return entry.end.preview or ""
    key = entry.first.step
    try:
        return preview(attempt.codec.load(attempt.mail.waits[key].answer or b"", key))
    except SerializationError:
        return "<cannot be loaded>"


def _own_code(scope: Scope) -> CodeType | None:
    """The code of a scope's body, unless that is one of our own functions."""
    fn = scope.step.spec.fn
    code: CodeType | None = getattr(getattr(fn, "func", fn), "__code__", None)
    return None if code is None or code.co_filename.startswith(_OUR_FOLDER) else code


def _frames_of_body(scope: Scope) -> list[FrameType]:
    """The user's frames from here up to the scope's body. There are none if this is a branch."""
    body, frames = _own_code(scope), []
    frame: FrameType | None = sys._getframe(1) if scope.thread is not None else None
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OUR_FOLDER):
            frames.append(frame)
        if frame.f_code is body:
            return frames
        frame = frame.f_back
    return []
