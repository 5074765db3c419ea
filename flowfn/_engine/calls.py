"""What becomes of a call: it is replayed, held or launched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowfn._engine import replay, skips
from flowfn._engine.doubts import warn
from flowfn._engine.identity import identity_of
from flowfn._engine.journal import Entry, step_key
from flowfn._engine.scope import GOING, Scope
from flowfn._engine.step import Spec, Step
from flowfn._model.errors import LimitExceeded

MAX_DEPTH = 200


def call(
    scope: Scope,
    spec: Spec,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    batch: int | None = None,
    *,
    is_cleanup: bool = False,
) -> Step:
    """With `is_cleanup`, the step starts even in a scope that is pausing."""
    step = prepare(scope, spec, args, kwargs, batch)
    with scope.attempt.lock:
        scope.admit(step)
        if spec.claim is not None:
            step.track_changes(spec.claim(step))
        unclaimed = claim_record(step)
        if step.entry is not None:
            replay.resume(step, step.entry)
        elif scope.course is not GOING and not is_cleanup:
            scope.unwind()
        elif unclaimed and _must_hold(step):
            step.note_site()
            scope.hold(step)
        else:
            if unclaimed and spec.has_effects:
                skips.before_new_call(step)
            scope.launch(step)
        if scope.held or scope.parked:
            scope.launch_unheld()
    return step


def prepare(
    scope: Scope,
    spec: Spec,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    batch: int | None = None,
) -> Step:
    """Make a step, with its fingerprint. That may be slow, so it is done outside the lock."""
    if scope.depth > MAX_DEPTH:  # The flow itself is at depth 1.
        raise LimitExceeded(
            f"{scope.step.about()}: tasks are nested more than {MAX_DEPTH} deep. Turn the "
            "recursion into a loop."
        )
    step = Step(scope, spec, args, kwargs, batch)
    if scope.attempt.listeners:
        step.note_site()
    if scope.keeps_records or scope.attempt.stores:
        step.take_fingerprint(scope.identity or identity_of(scope))
    return step


def claim_record(step: Step) -> Mapping[bytes, Entry]:
    """Give a step its key, and its record if it has one. Returns the records that are left."""
    scope, spec, call = step.scope, step.spec, step.call
    attempt, claims = scope.attempt, scope.claims
    first = step_key(scope.key, spec.name, call.digest if call else b"")
    key, first_caller = claims.count_call(first, spec)
    if first_caller is not spec and call and not first_caller.has_same_function(spec):
        warn(
            f"{step.about()}: two different tasks have this name and these arguments, so only "
            "their order tells them apart. Give each its own @task(name=...)."
        )
    if call and (branch := scope.unordered_branch()) and claims.is_out_of_order(first, branch):
        warn(
            f"{step.about()}: two branches make this same call at once, in an order that "
            "replay cannot repeat, so they may get each other's results. Make each branch a "
            "task, or pass an argument that tells them apart."
        )
    if attempt.reviser is not None:
        attempt.reviser(step, first, key)
    elif claims.recorded:
        step.identify(*claims.claim(first, key, spec, may_reuse=step.on_mismatch == "reuse"))
    else:
        step.identify(key, None)
    if attempt.guard is not None:
        attempt.guard.note_call(step)
    return claims.unclaimed


def _must_hold(step: Step) -> bool:
    choice = step.on_mismatch or ("error" if step.batch is None else "run")
    return (choice == "error" or step.spec.must_find_record) and bool(step.similar_records())
