"""Warn of a run that pauses again and again, and whose replay has become slow."""

from __future__ import annotations

from flowfn._engine.attempt import Attempt
from flowfn._model.log import log

SLOW_SECONDS = 0.25

# A big batch that asks for an approval or two is slow to replay too, but is no loop.
_TIMES = 5
_NOTE = "slow replays"


def note_slow_replay(attempt: Attempt, seconds: float) -> None:
    """An attempt that took so long to replay has paused. It counts if it got further."""
    times, calls_before = attempt.journal.notes.get(_NOTE, (0, 0))
    calls = attempt.next_number() - 1
    if times >= _TIMES or calls <= calls_before:
        return
    attempt.note(_NOTE, [times + 1, calls])
    if times + 1 == _TIMES:
        log.warning(
            "%s replays about %d steps each time that it goes on, which now takes %.1f s and "
            "grows with each pause. If its flow loops, call continue_as_new() with the loop's "
            "state every so often: that begins a new run with nothing to replay.",
            attempt.about,
            calls,
            seconds,
        )
