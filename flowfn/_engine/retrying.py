"""A step's tries, and the waits between them, which are recorded as a sleep's is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from flowfn._codec.pickling import credentials_in
from flowfn._codec.preview import preview_error
from flowfn._engine import sleeping, waits
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.journal import detail_of
from flowfn._engine.step import RUNNING, Step
from flowfn._model import clock, records
from flowfn._model.policies import retry_delay
from flowfn._model.tracebacks import trim


async def keep_trying(
    step: Step, host: Host, try_once: Callable[[Step, Host], Awaitable[Ending]]
) -> Ending:
    attempt = step.scope.attempt
    retried = step.entry.retried if step.entry and step.tries and not attempt.is_dry else None
    wake_at = detail_of(retried).get("until")
    while wake_at is None or await _wait(step, host, wake_at):
        ending = await try_once(step, host)
        if not isinstance(error := ending.error, Exception):
            return ending
        try:
            delay = retry_delay(step.spec.retries, error, step.tries + 1)
        except Exception as fault:  # The policy has functions of the user's.
            if fault is not error:
                fault.__context__ = error
            if attempt.stores:
                credentials_in(fault).hide_in_text()
            return Ending(error=trim(fault))
        if delay is None:
            return ending
        wake_at = clock.current.now() + delay
        if step.changes is not None:
            step.changes.record_try()
        with attempt.lock:
            if step.state is not RUNNING:
                return ending
            step.emit("retrying", Ending(error=error))
            step.count_failed_try()
            step.record(records.RETRIED, preview=preview_error(error), detail={"until": wake_at})
        await attempt.make_durable(host)
    step.pause_for([waits.timer(step, wake_at)])
    return Ending(error=Pause())


async def _wait(step: Step, host: Host, wake_at: float) -> bool:
    """False if the step is to park."""
    parks = may_park(step, wake_at - clock.current.now())
    return await sleeping.wait_until(step, host, wake_at, parks, step.blocks_loop(host))


def may_park(step: Step, seconds: float) -> bool:
    """For a wait before a try. A caller waits for its result, so only a worker parks the step."""
    outer, parks = step, step.scope.attempt.settings.is_worker
    while parks and not outer.is_root:
        # Parking would run that body twice, or hide the wait from its timeout.
        outer = outer.scope.step
        parks = not outer.spec.at_most_once and (outer.spec.timeout or seconds) >= seconds
    return parks


def awaits_retry(step: Step) -> bool:
    """Whether a step has paused since it, or one inside it, waits for its next try."""
    return any(
        ask.wait.kind == "limit" or (ask.wait.kind == "sleep" and ask.step.tries)
        for ask in step.asks or ()
    )
