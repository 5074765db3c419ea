"""`at_most_once`: a body that may have run is not run again unasked."""

from __future__ import annotations

from flowfn._codec.calls import Binder
from flowfn._engine import waits
from flowfn._engine.host import Ending, Pause
from flowfn._engine.scope import Scope
from flowfn._engine.spec import BUILT_IN, Spec
from flowfn._model import records

NAME = BUILT_IN + "at_most_once"

_ANSWERS = {
    "anyOf": [
        {"const": "retry"},
        {
            "type": "object",
            "properties": {"result": {}},
            "required": ["result"],
            "additionalProperties": False,
        },
    ]
}


def _doubt(armed: int) -> None: ...


_SPEC = Spec(_doubt, NAME, "interrupt", Binder(_doubt), on_mismatch="run")


async def arm(scope: Scope) -> Ending | None:
    """Commit the start, whatever the durability. An ending takes the place of the body."""
    step, attempt = scope.step, scope.attempt
    if step.entry is not None and step.entry.armed is not None:
        question = {
            "step": step.describe(),
            "step_id": step.id,
            "question": "This step was cut off, and may or may not have taken effect. Answer "
            '"retry" to run it again, or {"result": ...} to go on with that as its result.',
        }
        try:
            answer = waits.interrupt(scope, _SPEC, step.entry.armed, question, schema=_ANSWERS)
        except Pause as pause:
            return Ending(error=pause)
        if answer != "retry":
            return Ending(answer["result"])
    with attempt.lock:
        record = attempt.writer.add(step, records.ARMED)
        scope.memo[NAME] = True
        if step.entry is not None:
            step.entry.apply(record)
    await scope.host.wait(attempt.writer.flush_all(may_block=scope.host.loop is None), shield=True)
    return Ending(error=Pause()) if scope.abandoned else None


def disarm(scope: Scope) -> None:
    """The body paused in good order, so its fate is known."""
    with scope.attempt.lock:
        if scope.memo.get(NAME) and not scope.abandoned:
            scope.attempt.writer.add(scope.step, records.DISARMED)
