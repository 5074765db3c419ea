"""Whose turn it is. A `Ledger` lasts for one transaction, which holds the lock on all limits.

Theory of operation. Tickets that need the same lines are a *party*, and go strictly in turn, so
only the first of each party is ever looked at. It gets all its lines at once, or none. It stands in
the lines that have no room for it, where no younger ticket may pass, and steps aside in the others.
So a large cost does not starve, and a ticket that waits for a busy key keeps nobody from a shared
limit. One whose lines are never free together in the end refuses to step aside, for a while.

Whoever changes a line then serves it: the first in it is offered its room, and its run is woken if
that is parked. What no transaction would notice has a `look_at`, the time at which any desk or
worker sees to it: a window that has moved on, a holder that has died, an offer that nobody took.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass

from flowfn._limits.tickets import LimitTables, Need, Numbers, State, Ticket
from flowfn._model.records import Run
from flowfn._runs import runs
from flowfn._savers.lease import is_executing, is_held, this_process
from flowfn._savers.tables import Tables

open_desks: set[str] = set()
"""The tokens of this process's desks."""

_LOOK_FOR_DEAD = 0.5
_LOOK_AT_OFFER = 0.25
_LOOK_AT_LOCKED = 0.02
_LOOK_AT_AWAY = 600.0
_LONGEST_UNSEEN = 10.0  # A first in line whose run was cancelled holds up cheaper tickets.
_OFFER_SECONDS = 3.0
_DUE_PER_COMMIT = 200
_SETBACKS_BEFORE_INSISTING = 3
_FIRST_INSISTING = 0.5
_ROUNDING = 1 + 1e-12


@dataclass(frozen=True)
class Asker:
    """The desk whose transaction it is. Its own waiters get their room with no offer."""

    token: str
    lease_seconds: float
    waiting: Container[str]


@dataclass
class _Use:
    """How much of a line is taken."""

    numbers: Numbers
    places: float
    uncounted: float  # The starts of tickets that are offered, or whose bodies may be yet to begin.
    counted: list[tuple[float, float]]

    def has_places(self, need: Need, taken: float | None = None) -> bool:
        return _fits(need.places, self.places if taken is None else taken, self.numbers.concurrency)

    def has_starts(self, need: Need, leaving: float = 0) -> bool:
        taken = self.uncounted + sum(cost for _, cost in self.counted) - leaving
        return _fits(need.starts, taken, self.numbers.rate)

    def has_room(self, need: Need) -> bool:
        return self.has_places(need) and self.has_starts(need)

    def next_look(self, need: Need, now: float) -> float:
        leaving = 0.0
        for until, cost in self.counted if self.has_places(need) else ():
            if self.has_starts(need, leaving := leaving + cost):
                return min(until, now + max(_LONGEST_UNSEEN, (until - now) / 4))
        return now + _LOOK_FOR_DEAD


def _fits(amount: float, taken: float, whole: float | None) -> bool:
    # A ticket may cost more than a limit that was lowered since. Its step says so once it is woken.
    return whole is None or not amount or taken + min(amount, whole) <= whole * _ROUNDING


class Ledger:
    def __init__(self, tables: Tables, now: float, ticks: float, asker: Asker | None) -> None:
        self.granted: list[str] = []
        self.has_news = False  # For workers: a run was woken, or a line must be looked at sooner.
        self.now, self._ticks = now, ticks
        self.rows = LimitTables(tables)
        self._tables, self._asker = tables, asker
        self._last_since = 0.0
        self._numbers: dict[str, Numbers] = {}
        self._uses: dict[str, _Use] = {}
        self._runs: dict[int, Run | None] = {}
        self._wanted: set[str] = set()
        self._changed_lines: deque[str] = deque()
        self._changed_parties: deque[str] = deque()
        self._changed: set[str] = set()

    @classmethod
    async def open(cls, tables: Tables, asker: Asker | None) -> Ledger:
        ticks = time.monotonic()  # Before the database's clock, so no start seems older than it is.
        return cls(tables, await tables.now(), ticks, asker)

    # What a desk brings

    async def declare(self, name: str, numbers: Numbers) -> None:
        if self._numbers.get(name) != numbers:
            await self.rows.declare(name, numbers, self.now)
            self._numbers[name] = numbers
            self._uses.clear()

    async def ask(self, ticket: Ticket) -> None:
        """Put a new ticket in line, or in the place of the one that its step had before."""
        ticket.since = self._last_since = max(self.now, self._last_since + 1e-6)
        needs, was_offered = {stand.need for stand in ticket.stands}, False
        for old in await self.rows.left_by(ticket.step) if ticket.step else ():
            ticket.since, ticket.setbacks = old.since, old.setbacks
            was_offered = old.state is State.OFFERED and needs == {s.need for s in old.stands}
            await self._remove(old)
        if was_offered:
            await self._hold(ticket)
            return
        first = await self.rows.first_of_party(ticket.party)
        if first is None or ticket.turn < first.turn:
            await self._examine(ticket)
        else:
            await self.rows.put(ticket)
            if any((stand.look_at or 0) > self.now + _LONGEST_UNSEEN / 2 for stand in first.stands):
                self._note_change(first)

    async def collect(self, id: str) -> bool:
        """The step has come for a ticket that no longer waits. False if that is refused."""
        ticket = await self.rows.ticket(id)
        if ticket is not None and ticket.state is State.OFFERED:
            await self._hold(ticket)
        elif ticket is not None and ticket.state is State.AWAY:
            await self._set(ticket, State.BEHIND, None)
        return ticket is None or ticket.state is not State.REFUSED

    async def begin(self, id: str, arrived: Mapping[str, float]) -> None:
        """The body runs, and its starts in these lines age from these times of `monotonic`."""
        if (ticket := await self.rows.ticket(id)) is not None:
            await self._count_starts(ticket, arrived)
            await self.rows.put(ticket)

    async def end(self, id: str, arrived: Mapping[str, float]) -> None:
        if (ticket := await self.rows.ticket(id)) is not None:
            await self._count_starts(ticket, arrived)
            await self._end(ticket)

    async def withdraw(self, id: str) -> None:
        """The body will not begin."""
        if (ticket := await self.rows.ticket(id)) is not None:
            await self._remove(ticket)

    async def park(self, id: str) -> None:
        """It was granted just too late, so its step must come for it again."""
        if (ticket := await self.rows.ticket(id)) is not None and ticket.state is State.HELD:
            await self._offer(ticket)

    # What follows

    async def settle(self) -> None:
        """See to all that is due, and serve each line that has changed."""
        for id in await self.rows.due(self.now, _DUE_PER_COMMIT):
            if (ticket := await self.rows.ticket(id)) is not None:
                await self._see_to(ticket)
        await self.serve()

    async def serve(self) -> None:
        while self._changed_lines or self._changed_parties:
            if self._changed_parties:
                self._changed.remove(party := self._changed_parties.popleft())
                first = await self.rows.first_of_party(party)
                if first is not None and first.state is State.BEHIND:
                    await self._examine(first)
            else:
                self._changed.remove(line := self._changed_lines.popleft())
                await self._serve_line(line)

    def _note_change(self, ticket: Ticket) -> None:
        changes = [(self._changed_lines, stand.need.line) for stand in ticket.stands]
        for queue, name in (*changes, (self._changed_parties, ticket.party)):
            if name not in self._changed:
                self._changed.add(name)
                queue.append(name)

    async def _serve_line(self, line: str) -> None:
        if (ticket := await self.rows.first_in_line(line)) is None or await self._is_gone(ticket):
            return
        [stand] = [stand for stand in ticket.stands if stand.need.line == line]
        use = await self._use(stand.need)
        if use.has_room(stand.need):
            await self._examine(ticket)
        elif ticket.inside and await self._is_deadlocked(stand.need, use):
            await self._set(ticket, State.REFUSED, self.now + _LOOK_AT_AWAY)
        elif (look_at := use.next_look(stand.need, self.now)) < (stand.look_at or math.inf):
            stand.look_at, self.has_news = look_at, True
            await self.rows.put(ticket)

    async def _examine(self, ticket: Ticket) -> None:
        """Give the first of a party all that it needs, or stand it in the lines that lack room."""
        if await self._is_gone(ticket):
            return
        blocked = [stand for stand in ticket.stands if not await self._may_go(ticket, stand.need)]
        if not blocked:
            for stand in ticket.stands:
                use = await self._use(stand.need)
                use.places += stand.need.places
                use.uncounted += stand.need.starts
            asker = self._asker
            await (self._hold if asker and ticket.id in asker.waiting else self._offer)(ticket)
            return
        if any(stand.state is State.ASIDE for stand in blocked):
            ticket.setbacks += 1
            # Not for good: a holder of the line that it waits for may be waiting for this one.
            if (extra := ticket.setbacks - _SETBACKS_BEFORE_INSISTING) >= 0:
                ticket.until = self.now + _FIRST_INSISTING * 2 ** min(extra, 20)
        states = [stand.state for stand in ticket.stands]
        for stand in ticket.stands:
            if stand in blocked:
                stand.state = State.STANDING
            elif stand.state is State.STANDING and self.now < ticket.until:
                stand.look_at = ticket.until
            else:
                stand.state, stand.look_at = State.ASIDE, None
        await self.rows.put(ticket)
        if states != [stand.state for stand in ticket.stands]:
            self._note_change(ticket)

    async def _may_go(self, ticket: Ticket, need: Need) -> bool:
        if not (await self._use(need)).has_room(need):
            return False
        first = await self.rows.first_in_line(need.line)
        return first is None or ticket.turn <= first.turn

    async def _is_deadlocked(self, need: Need, use: _Use) -> bool:
        """Whether the places that it lacks are held by calls which themselves wait for some."""
        stuck = await self.rows.waited_in(need.line)
        held = [each for each in await self.rows.held_in(need.line) if each.id in stuck]
        needs = [stand.need for each in held for stand in each.stands]
        return not use.has_places(need, sum(n.places for n in needs if n.line == need.line))

    async def _use(self, need: Need) -> _Use:
        if need.line not in self._uses:
            shares = await self.rows.shares(need.line)
            held = (share for share in shares if share.state == State.HELD)
            if dead := {s.token for s in held if not self._lives(s.token, s.holder, s.until)}:
                for ticket in await self.rows.held_in(need.line):
                    if ticket.token in dead:
                        await self._end(ticket)
                shares = await self.rows.shares(need.line)
            numbers = await self._numbers_of(need.name)
            counted = await self.rows.starts(need, self.now, numbers.per) if numbers.rate else []
            places, starts = sum(s.places for s in shares), sum(s.starts for s in shares)
            self._uses[need.line] = _Use(numbers, places, starts, counted)
        return self._uses[need.line]

    async def _numbers_of(self, name: str) -> Numbers:
        if name not in self._numbers:
            self._numbers[name] = await self.rows.numbers(name)
        return self._numbers[name]

    def _lives(self, token: str | None, holder: str | None, until: float) -> bool:
        return is_held(token, holder, until - self.now, open_desks)

    # A ticket's moves

    async def _set(self, ticket: Ticket, state: State, look_at: float | None) -> None:
        if state < State.OFFERED <= ticket.state:
            self._forget_use(ticket)
        for stand in ticket.stands:
            stand.state, stand.look_at = state, look_at
        await self.rows.put(ticket)
        self._note_change(ticket)

    async def _hold(self, ticket: Ticket) -> None:
        assert self._asker is not None
        ticket.token, ticket.holder = self._asker.token, this_process()
        ticket.until = self.now + self._asker.lease_seconds
        await self._set(ticket, State.HELD, ticket.until)
        self.granted.append(ticket.id)

    async def _offer(self, ticket: Ticket) -> None:
        ticket.until, self.has_news = self.now + _OFFER_SECONDS, True
        await self._set(ticket, State.OFFERED, self.now + await self._wake(ticket))

    async def _end(self, ticket: Ticket) -> None:
        await self._count_starts(ticket, {stand.need.line: self._ticks for stand in ticket.stands})
        await self._remove(ticket)

    async def _count_starts(self, ticket: Ticket, arrived: Mapping[str, float]) -> None:
        for stand in ticket.stands:
            if stand.need.starts and stand.need.line in arrived:
                age = self._ticks - arrived[stand.need.line]
                per = (await self._numbers_of(stand.need.name)).per
                await self.rows.count_starts(stand.need, self.now - age, per)
                stand.need = stand.need._replace(starts=0.0)
        self._forget_use(ticket)
        self._note_change(ticket)

    async def _remove(self, ticket: Ticket) -> None:
        await self.rows.delete(ticket)
        if ticket.state >= State.OFFERED:
            self._forget_use(ticket)
        self._note_change(ticket)

    def _forget_use(self, ticket: Ticket) -> None:
        for stand in ticket.stands:
            self._uses.pop(stand.need.line, None)

    async def _see_to(self, ticket: Ticket) -> None:
        if ticket.waits:
            for stand in ticket.stands:
                stand.look_at = None
            await self.rows.put(ticket)
            self._note_change(ticket)
        elif ticket.state is State.HELD:  # Its lease has run out.
            await self._end(ticket)
        elif await self._is_gone(ticket):
            return
        elif ticket.state is not State.OFFERED:
            await self._set(ticket, ticket.state, self.now + _LOOK_AT_AWAY)
        elif self.now < ticket.until or _is_parked(await self._run_of(ticket)):
            await self._set(ticket, State.OFFERED, self.now + await self._wake(ticket))
        else:
            await self._set(ticket, State.AWAY, self.now + _LOOK_AT_AWAY)

    # A ticket's run

    async def _run_of(self, ticket: Ticket) -> Run | None:
        if ticket.run is not None and ticket.run not in self._runs:
            self._runs[ticket.run] = await self._tables.run(ticket.run)
        return None if ticket.run is None else self._runs[ticket.run]

    async def _is_gone(self, ticket: Ticket) -> bool:
        """Take a ticket out of line if its step no longer waits for it, or has crashed."""
        if ticket.run is None or ticket.id in self._wanted:
            return False
        run = await self._run_of(ticket)
        if run is not None and _is_parked(run):
            is_wanted = await self._tables.is_waiting(run.id, ticket.step or "")
        else:
            is_wanted = run is not None and run.status in ("queued", "running")
        if run is None or not is_wanted:
            await self._remove(ticket)
        elif run.status == "running" and not is_executing(run, self.now):
            await self._set(ticket, State.AWAY, self.now + _LOOK_AT_AWAY)
        else:
            self._wanted.add(ticket.id)
            return False
        return True

    async def _wake(self, ticket: Ticket) -> float:
        """Queue its run if that is parked. This returns how soon to look at the offer again."""
        run = await self._run_of(ticket)
        if run is None or not _is_parked(run):
            return _LOOK_AT_OFFER
        # Whoever has the thread may be waiting for the limits, so this must not wait for them.
        if await self._tables.try_lock(run.thread) != run:
            return _LOOK_AT_LOCKED
        runs.set_status(run, "queued")
        run.due = run.place_in_queue(run.created)  # Its room is idle until a worker takes it.
        await self._tables.update_run(run)
        self.has_news = True
        return _LOOK_AT_OFFER


def _is_parked(run: Run | None) -> bool:
    return run is not None and run.is_parked
