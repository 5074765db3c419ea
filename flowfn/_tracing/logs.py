"""The log of an attempt and its steps. This is imported only once that log is turned on."""

from __future__ import annotations

import logging
from functools import partial

from flowfn._codec.preview import preview, preview_error
from flowfn._lowlevel import AttemptHandle, Ending, Proceed, RunningStep
from flowfn._model.events import Event
from flowfn._model.log import log

_PHRASES = {
    "done": "returned",
    "paused": "paused",
    "sleeping": "went to sleep",
    "continued": "continued as new",
    "queued": "was handed back",
}


async def logged(step: RunningStep, proceed: Proceed) -> Ending:
    attempt, flow = step.attempt, step.spec.label
    _write(logging.INFO, attempt, f"{flow} began an attempt")
    with attempt.listening(partial(_log_step, attempt)):
        ending = await proceed()
    status, error = attempt.result_of(ending)
    if error is None:
        _write(logging.INFO, attempt, f"{flow} {_PHRASES[status]}")
    else:
        _write(logging.INFO, attempt, f"{flow} stopped with {preview(preview_error(error), 500)}")
    return ending


def _log_step(attempt: AttemptHandle, event: Event) -> None:
    level = logging.DEBUG if event.error is None or event.kind == "replayed" else logging.INFO
    if event.path and event.kind != "custom" and log.isEnabledFor(level):
        name = "/".join(frame.name for frame in event.path)
        why = "" if event.error is None else f": {preview(preview_error(event.error), 500)}"
        kind = "failed" if event.kind == "ended" and event.error is not None else event.kind
        _write(level, attempt, f"step {name} (try {event.attempt}) {kind}{why}", event.path[-1].id)


def _write(level: int, attempt: AttemptHandle, text: str, step_id: str | None = None) -> None:
    ids = {"thread_id": attempt.thread_id, "run_id": attempt.run_id, "step_id": step_id}
    log.log(level, "%s: %s", attempt.about, text, extra={"flowfn": ids})
