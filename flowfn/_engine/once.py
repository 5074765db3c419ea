"""`at_most_once`: a body that may have run is not run again unasked."""

from __future__ import annotations

from flowfn._codec.calls import Binder
from flowfn._concurrency.signal import Signal
from flowfn._engine import waits
from flowfn._engine.host import Ending, Pause
from flowfn._engine.scope import Scope
from flowfn._engine.spec import AT_MOST_ONCE
from flowfn._engine.step import Spec
from flowfn._model import records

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


_SPEC = Spec(_doubt, AT_MOST_ONCE, "interrupt", Binder(_doubt), on_mismatch="run")


class _Sight:
    """Whether this try has begun the body, and will see how it ends."""

    is_clear = False


async def arm(scope: Scope) -> Ending | None:
    """Commit the start, whatever the durability. An ending takes the place of the body."""
    step, attempt = scope.step, scope.attempt
    if step.armed is not None:
        question = {
            "step": step.describe(),
            "step_id": step.id,
            "question": "This step was cut off, and may or may not have taken effect. Answer "
            '"retry" to run it again, or {"result": ...} to go on with that as its result.',
        }
        try:
            answer = waits.interrupt(scope, _SPEC, step.armed, question, schema=_ANSWERS)
        except Pause as pause:
            return Ending(error=pause)
        if answer != "retry":
            step.disarm()
            return Ending(answer["result"])
    with attempt.lock:
        step.arm()
        scope.local(_Sight).is_clear = True
    await scope.host.wait(attempt.writer.flush_all(may_block=scope.host.loop is None), shield=True)
    return Ending(error=Pause()) if scope.abandoned else None


def announce(scope: Scope) -> Signal:
    """Commit the start of a step that can find out its own fate, and so needs to ask nobody."""
    step, attempt = scope.step, scope.attempt
    with attempt.lock:
        if attempt.lease is not None and step.armed is None and not scope.abandoned:
            step.arm()
    return attempt.writer.flush_all(may_block=scope.host.loop is None)


def disarm(scope: Scope, ending: Ending) -> None:
    """The body has ended in good order, so its fate is known."""
    with scope.attempt.lock:
        if scope.local(_Sight).is_clear and not scope.abandoned:
            scope.step.disarm()
            if isinstance(ending.error, Pause):  # Any other ending has a record of its own.
                scope.step.record(records.DISARMED)


def lose_sight(scope: Scope) -> None:
    """The body ran elsewhere, and no word of its fate came back."""
    scope.local(_Sight).is_clear = False
