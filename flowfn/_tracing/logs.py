"""Logs and traces of an attempt. Neither costs anything unless it is turned on."""

from __future__ import annotations

import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial

from flowfn._codec.preview import preview, preview_error
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Ending, Pause
from flowfn._engine.scope import Scope
from flowfn._model.events import Event

_log = logging.getLogger("flowfn")

_PHRASES = {
    "done": "returned",
    "paused": "paused",
    "sleeping": "went to sleep",
    "continued": "continued as new",
    "queued": "was handed back",
}


async def observed(scope: Scope, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
    """Goes around the root step."""
    attempt, flow = scope.attempt, scope.step.spec.label
    if attempt.stores and attempt.lease is None:  # It only checks that the run replays.
        return await proceed()
    if "opentelemetry.trace" in sys.modules:
        from flowfn._tracing.spans import traced

        proceed = partial(traced, scope, proceed)
    if not _log.isEnabledFor(logging.INFO):
        return await proceed()
    _write(logging.INFO, attempt, f"{flow} began an attempt")
    with attempt.listening(partial(_log_step, attempt)):
        ending = await proceed()
    _write(logging.INFO, attempt, f"{flow} {_describe(attempt, ending)}")
    return ending


def failure_of(attempt: Attempt, ending: Ending) -> BaseException | None:
    """What stopped the attempt, if it was neither its result nor a pause."""
    return attempt.error or (None if isinstance(ending.error, Pause) else ending.error)


def status_of(attempt: Attempt, ending: Ending) -> str:
    """How an attempt ended that did not fail."""
    if ending.error is None:
        return "done"
    if attempt.draining:
        return "queued"
    kinds = {ask.wait.kind for ask in attempt.root.asks or ()}
    if not kinds and attempt.next_arguments is not None:
        return "continued"
    return "sleeping" if kinds == {"sleep"} else "paused"


def _describe(attempt: Attempt, ending: Ending) -> str:
    if (error := failure_of(attempt, ending)) is not None:
        return f"stopped with {preview(preview_error(error), 500)}"
    return _PHRASES[status_of(attempt, ending)]


def _log_step(attempt: Attempt, event: Event) -> None:
    level = logging.DEBUG if event.error is None or event.kind == "replayed" else logging.INFO
    if event.path and event.kind != "custom" and _log.isEnabledFor(level):
        name = "/".join(frame.name for frame in event.path)
        why = "" if event.error is None else f": {preview(preview_error(event.error), 500)}"
        kind = "failed" if event.kind == "ended" and event.error is not None else event.kind
        _write(level, attempt, f"step {name} (try {event.attempt}) {kind}{why}", event.path[-1].id)


def _write(level: int, attempt: Attempt, text: str, step_id: str | None = None) -> None:
    ids = {"thread_id": attempt.thread_id, "run_id": attempt.run_id, "step_id": step_id}
    _log.log(level, "%s: %s", attempt.about, text, extra={"flowfn": ids})
