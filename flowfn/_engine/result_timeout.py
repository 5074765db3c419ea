"""`future.result(timeout=...)`: a wait that timed out does so again in replay."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import TimeoutError as FutureTimeout

from flowfn._codec.calls import Binder
from flowfn._engine import calls
from flowfn._engine.host import Ending
from flowfn._engine.journal import step_key
from flowfn._engine.scope import current_scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import Spec, Step


class _Waits(Counter[bytes]):
    """How often a scope has waited for each of its steps with a timeout."""


def _time_out(step: str, wait: int) -> None:
    raise FutureTimeout


_NAME = BUILT_IN + "result_timeout"
_SPEC = Spec(
    _time_out,
    name=_NAME,
    label="result_timeout",
    binder=Binder(_time_out),
    inline=True,
    on_mismatch="run",
    has_effects=False,
    tag=BUILT_IN,
)


def wait_at_most(step: Step, timeout: float) -> Ending | None:
    """None if the step is there to take. A timeout is a failed step of the waiting scope."""
    scope, attempt = current_scope.get(), step.scope.attempt
    if scope is not step.scope or step.call is None or scope is None:
        attempt.runner.block(step, timeout)
        return None if step.is_set else Ending(error=FutureTimeout())
    waits = scope.local(_Waits)
    waits[step.key] += 1
    args = step.key.hex(), waits[step.key]
    key = step_key(scope.key, _NAME, _SPEC.binder.call(args, {}).digest)
    entry = scope.claims.unclaimed.get(key)
    if entry is None or entry.end is None:
        attempt.runner.block(step, timeout)
        if step.is_set:
            return None
    timed_out = calls.call(scope, _SPEC, args, {})
    attempt.runner.block(timed_out)
    return timed_out.take()
