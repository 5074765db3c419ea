"""`limit=`: each try waits for its ticket, runs the body, and gives the ticket back."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import Any

from flowfn._concurrency import background
from flowfn._limits import desk
from flowfn._limits.arguments import BoundLimit
from flowfn._limits.desk import Answer, Desk, Request
from flowfn._limits.ledger import Ledger
from flowfn._limits.limit import to_limits
from flowfn._limits.tickets import Need, Stand, Ticket
from flowfn._lowlevel import Ending, Pause, Proceed, RunningStep, Spec, as_wrapper
from flowfn._lowlevel.admission import Admission
from flowfn._model.errors import UsageError
from flowfn._model.queueing import HIGHEST_PRIORITY
from flowfn._model.resources import FLOW
from flowfn._runs.execution import Arguments

# A start ages from the body's end, or from this much of the window after the body began. That is
# the time which the body has to reach the service.
_TIME_TO_ARRIVE = 0.08
# The database hears of that moment so much of the window later, unless the body's end brings it.
_TIME_TO_TELL, _LONGEST_UNTOLD = 0.25, 1.0

_around: ContextVar[tuple[Request, ...]] = ContextVar("flowfn_limited", default=())
"""The tickets of the bodies that this code lies in."""


class Limiter:
    """The limits of one task or flow."""

    def __init__(self, spec: Spec, given: object, injected: Collection[str] = ()) -> None:
        self._limits = [BoundLimit(limit, spec, injected) for limit in to_limits(given)]
        self._numbers = {each.limit.name: each.numbers for each in self._limits}
        self._is_keyed = any(each.limit.key is not None for each in self._limits)
        self._receiver: tuple[Any, ...] = ()
        self._wrapper = as_wrapper(self._try)

    def add_to(self, spec: Spec) -> Spec:
        return replace(spec, around=(*spec.around, self._wrapper))

    def with_receiver(self, spec: Spec, receiver: tuple[Any, ...]) -> Spec:
        """For the root step of a method, whose arguments lack `self`."""
        bound = copy.copy(self)
        bound._receiver = receiver
        around = (as_wrapper(bound._try) if x is self._wrapper else x for x in spec.around)
        return replace(spec, around=tuple(around))

    def needs(self, arguments: Arguments) -> list[Need]:
        """This raises for a call that could never start."""
        return [each.need(arguments) for each in self._limits]

    async def _try(self, step: RunningStep, proceed: Proceed) -> Ending:
        if step.attempt.is_dry:
            return await proceed()
        try:
            needs = self.needs((self._receiver + step.args, step.kwargs))
        except Exception as error:
            return Ending(error=error)
        start = _FlowStart(step, needs)
        if start.was_counted:
            needs = [need._replace(starts=0.0) for need in needs]
        if not (needs := [need for need in needs if need.places or need.starts]):
            return await start.over(proceed)
        admission = Admission(step)
        request = desk.ask(admission.lease, partial(_ticket, step, needs), self._numbers)
        try:
            ending = await self._wait(step, admission, request)
            ending = ending or await self._run(
                step, admission, request, partial(start.over, proceed)
            )
        finally:
            if not admission.has_entered:
                request.leave(Ledger.withdraw)
        if not admission.is_outlived:
            await step.host.wait(request.left, shield=True)
        return ending

    async def _wait(
        self, step: RunningStep, admission: Admission, request: Request
    ) -> Ending | None:
        """An ending takes the place of the body."""
        ticket = request.ticket
        names = " and ".join(repr(stand.need.name) for stand in ticket.stands)
        shown = f"the limit{'s' * (len(ticket.stands) > 1)} {names}"
        holds_place = any(s.need.places for each in _around.get() for s in each.ticket.stands)
        if not request.is_behind:  # If it is, its worker can take the next runs in the meantime.
            await step.host.wait(request.stored)
        has_come = await admission.wait(
            request.answered,
            # Parking gives up the places around it, and they might never all be free again.
            may_park=ticket.inside is None,
            is_costly=holds_place,
            lets_others_pass=self._is_keyed,
            crowd=request.desk.count_waiting,
        )
        await step.host.wait(request.stored)
        if isinstance(request.answer, Exception):
            raise request.answer
        if request.answer is Answer.REFUSED:
            return Ending(error=_deadlock(step, shown))
        if has_come:
            return None
        if step.is_abandoned or ticket.run is None:
            return Ending(error=Pause())
        request.desk.park(request)
        return step.park("limit", ticket.stands[0].need.name, shown, None)

    async def _run(
        self, step: RunningStep, admission: Admission, request: Request, proceed: Proceed
    ) -> Ending:
        timers: list[background.Timer] = []

        def note_arrived(line: str, per: float) -> None:
            request.arrived[line] = time.monotonic()
            untold = min(_TIME_TO_TELL * per, _LONGEST_UNTOLD)
            timers.append(background.after(untold, request.note_begun))

        def note_time_is_up(line: str, per: float) -> None:
            if (loop := step.host.loop) is None:
                note_arrived(line, per)
            else:  # On a busy loop, the body is late too.
                loop.after_turns(lambda is_quiet: note_arrived(line, per))

        def note_begun() -> None:
            for need in (stand.need for stand in request.ticket.stands if stand.need.starts):
                per = self._numbers[need.name].per
                note = partial(note_time_is_up, need.line, per)
                timers.append(background.after(_TIME_TO_ARRIVE * per, note))

        def note_ended() -> None:
            for timer in timers:
                timer.cancel()
            request.leave(partial(Ledger.end, arrived=request.arrived.copy()))

        outer = _around.get()
        _around.set((*outer, request))
        ending = await admission.enter(proceed, note_begun, note_ended)
        _around.set(outer)
        return ending


def _ticket(step: RunningStep, needs: list[Need], desk: Desk) -> Ticket:
    lines, run = sorted(need.line for need in needs), step.attempt.held_run
    inside = [
        outer.ticket.id
        for outer in _around.get()
        if desk.has(outer)
        and any(s.need.places and s.need.line in lines for s in outer.ticket.stands)
    ]
    return Ticket(
        id=os.urandom(12).hex(),
        stands=[Stand(need) for need in needs],
        party=blake2b(" ".join(lines).encode(), digest_size=12, person=b"party").hexdigest(),
        # A call inside a holder of its line goes first, as that holder's place waits for it.
        rank=-(run.priority if run else 0) - 3 * HIGHEST_PRIORITY * len(inside),
        since=0.0,
        run=None if run is None else run.id,
        step=None if run is None else step.id,
        inside=" ".join(inside) or None,
    )


def _deadlock(step: RunningStep, shown: str) -> UsageError:
    return UsageError(
        f"{step.about()} would wait for {shown} for ever: the places that it needs are held by "
        "calls around it, or by others that wait in the same way. Take limit= off the inner or the "
        "outer function, or give the two limits different names."
    )


class _FlowStart:
    """A flow that is continued takes its place again, but does not start a second time."""

    def __init__(self, step: RunningStep, needs: list[Need]) -> None:
        attempt = step.attempt
        applies = step.spec.tag == FLOW and attempt.stores and any(need.starts for need in needs)
        self._step, self._note = step, f"started {step.id}" if applies else ""
        self.was_counted = applies and attempt.journal.notes.get(self._note) == step.try_number

    async def over(self, proceed: Proceed) -> Ending:
        if self._note and not self.was_counted:
            self._step.attempt.note(self._note, self._step.try_number)
        ending = await proceed()
        if self._note and isinstance(ending.error, Exception):
            self._step.attempt.note(self._note, None)
        return ending
