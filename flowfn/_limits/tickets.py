"""The tables of the limits: their numbers, their tickets and their recent starts."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from flowfn._model import records
from flowfn._savers.tables import Tables, placeholders

_SLOTS = 100  # Starts are summed in so many slots for each window, so a line has few rows.
_LOCK = "\x01limits"
_KEEP_NAME = 7 * 24 * 3600.0
_KEEP_FRESH = 3600.0


class State(enum.IntEnum):
    """Where a ticket is in one line. The numbers are part of the storage format."""

    BEHIND = 0  # An older ticket needs the very same lines, so this one has yet to be looked at.
    ASIDE = 1  # It waits, but for another line, and lets younger tickets pass in this one.
    STANDING = records.STANDING  # It waits for this line, and no younger one may pass it.
    AWAY = 3  # Nobody came for it. It keeps its turn for when its step asks again.
    REFUSED = 4  # It waits in a deadlock.
    OFFERED = 5  # Its room is set aside until its step comes for it.
    HELD = 6


class Numbers(NamedTuple):
    concurrency: float | None
    rate: float | None
    per: float


class Need(NamedTuple):
    """What a ticket takes in one line."""

    line: str
    name: str
    places: float
    starts: float
    """They count whatever the time, until the body is known to have begun."""


@dataclass(slots=True)
class Stand:
    """A ticket's row in one line."""

    need: Need
    state: State = State.BEHIND
    look_at: float | None = None  # When to see to it, if nothing has happened by then.


@dataclass(slots=True)
class Ticket:
    id: str
    stands: list[Stand]
    party: str  # The same for all tickets that need the same lines.
    rank: int  # The lowest goes first, and among equals the oldest.
    since: float
    run: int | None  # None if the run has no checkpointer.
    step: str | None
    inside: str | None  # The ids of the tickets around it that hold places in its lines.
    token: str | None = None  # Of the desk that last asked for it.
    holder: str | None = None
    until: float = 0.0  # The end of its offer, of its lease, or of its refusal to step aside.
    setbacks: int = 0  # How often it has had to return to a line in which it had stepped aside.

    @property
    def state(self) -> State:
        return max(stand.state for stand in self.stands)

    @property
    def waits(self) -> bool:
        return self.state <= State.STANDING

    @property
    def turn(self) -> tuple[int, float]:
        return self.rank, self.since


class Share(NamedTuple):
    """What one desk has been granted in a line, or has been offered."""

    state: int
    token: str
    holder: str
    until: float
    places: float
    starts: float


_OWN = "party rank since run step inside token holder until setbacks"
_COLUMNS = f"id, line, name, places, starts, state, look_at, {', '.join(_OWN.split())}"
_own_values = attrgetter(*_OWN.split())
_CHANGING = "starts", "state", "look_at", "token", "holder", "until", "setbacks"
_CHANGES = ", ".join(f"{name} = excluded.{name}" for name in _CHANGING)
_OLDEST = "ORDER BY rank, since LIMIT 1"


def _to_tickets(rows: Sequence[Sequence[Any]]) -> list[Ticket]:
    tickets: dict[str, Ticket] = {}
    for id, line, name, places, starts, state, look_at, *own in rows:
        ticket = tickets.setdefault(id, Ticket(id, [], *own))
        ticket.stands.append(Stand(Need(line, name, places, starts), State(state), look_at))
    return list(tickets.values())


async def answered(tables: Tables, token: str) -> set[str]:
    """The tickets of a desk that no longer wait, and that it does not hold."""
    sql = "SELECT id FROM flowfn_tickets WHERE token = ? AND state BETWEEN ? AND ?"
    return {id for (id,) in await tables.rows(sql, [token, State.AWAY.value, State.OFFERED.value])}


class LimitTables:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._rows, self._change = tables, tables.rows, tables.change
        self._firsts: dict[str, Ticket | None] = {}
        self._firsts_of_parties: dict[str, Ticket] = {}
        self._has_tidied = False

    async def lock(self) -> None:
        """One lock serves all limits: a ticket that leaves a line may move others in any line."""
        if self._tables.dialect.lock_thread is not None:
            await self._rows(self._tables.dialect.lock_thread, [_LOCK])

    async def try_lock(self) -> bool:
        query = self._tables.dialect.try_lock_thread
        return query is None or bool((await self._rows(query, [_LOCK]))[0][0])

    # Numbers

    async def numbers(self, name: str) -> Numbers:
        sql = "SELECT concurrency, rate, per FROM flowfn_limits WHERE name = ?"
        found = await self._rows(sql, [name])
        return Numbers(*found[0]) if found else Numbers(None, None, 1.0)

    async def declare(self, name: str, numbers: Numbers, now: float) -> None:
        sql = "SELECT concurrency, rate, per, used FROM flowfn_limits WHERE name = ?"
        found = await self._rows(sql, [name])
        is_same = bool(found) and Numbers(*found[0][:3]) == numbers
        if is_same and abs(now - found[0][3]) < _KEEP_FRESH:
            return
        await self._change(
            "DELETE FROM flowfn_limits WHERE name = ? OR "
            "(used < ? AND name NOT IN (SELECT name FROM flowfn_tickets) "
            "AND name NOT IN (SELECT name FROM flowfn_starts WHERE until > ?))",
            [name, now - _KEEP_NAME, now],
        )
        sql = (
            "INSERT INTO flowfn_limits (name, concurrency, rate, per, used) VALUES (?, ?, ?, ?, ?)"
        )
        await self._change(sql, [name, *numbers, now])
        if not is_same:
            sql = "UPDATE flowfn_tickets SET look_at = ? WHERE look_at > ? AND name = ?"
            await self._change(f"{sql} AND state = {State.STANDING:d}", [now, now, name])

    # Tickets

    async def ticket(self, id: str) -> Ticket | None:
        rows = await self._rows(f"SELECT {_COLUMNS} FROM flowfn_tickets WHERE id = ?", [id])
        return _to_tickets(rows)[0] if rows else None

    async def _select(self, where: str, *parameters: object) -> list[Ticket]:
        ids = f"SELECT id FROM flowfn_tickets WHERE {where}"
        sql = f"SELECT {_COLUMNS} FROM flowfn_tickets WHERE id IN ({ids})"
        return _to_tickets(await self._rows(sql, parameters))

    async def left_by(self, step: str) -> list[Ticket]:
        """What an earlier attempt of the step asked for, and did not get."""
        return await self._select(f"step = ? AND state <> {State.HELD:d}", step)

    async def first_in_line(self, line: str) -> Ticket | None:
        if line not in self._firsts:
            found = await self._select(f"line = ? AND state = {State.STANDING:d} {_OLDEST}", line)
            self._firsts[line] = found[0] if found else None
        return self._firsts[line]

    async def first_of_party(self, party: str) -> Ticket | None:
        where = f"party = ? AND state <= {State.STANDING:d} {_OLDEST}"
        if party not in self._firsts_of_parties and (found := await self._select(where, party)):
            self._firsts_of_parties[party] = found[0]
        return self._firsts_of_parties.get(party)

    async def held_in(self, line: str) -> list[Ticket]:
        return await self._select(f"line = ? AND state = {State.HELD:d}", line)

    async def waited_in(self, line: str) -> set[str]:
        """The ids of the tickets whose bodies have a call inside that waits for this line."""
        states = f"state IN ({State.BEHIND:d}, {State.ASIDE:d}, {State.STANDING:d})"
        sql = f"SELECT inside FROM flowfn_tickets WHERE line = ? AND {states} AND rank < 0"
        return {id for (ids,) in await self._rows(sql, [line]) for id in (ids or "").split()}

    async def due(self, now: float, most: int) -> list[str]:
        sql = "SELECT id FROM flowfn_tickets WHERE look_at <= ? ORDER BY look_at LIMIT ?"
        return list(dict.fromkeys(id for (id,) in await self._rows(sql, [now, most])))

    async def shares(self, line: str) -> list[Share]:
        sql = (
            "SELECT state, token, holder, max(until), sum(places), sum(starts) FROM flowfn_tickets "
            f"WHERE line = ? AND state >= {State.OFFERED:d} GROUP BY state, token, holder"
        )
        return list(map(Share._make, await self._rows(sql, [line])))

    async def put(self, ticket: Ticket) -> None:
        own = _own_values(ticket)
        rows = [(ticket.id, *s.need, s.state.value, s.look_at, *own) for s in ticket.stands]
        marks = ", ".join(f"({placeholders(len(row))})" for row in rows)
        await self._change(
            f"INSERT INTO flowfn_tickets ({_COLUMNS}) VALUES {marks} "
            f"ON CONFLICT (id, line) DO UPDATE SET {_CHANGES}",
            [value for row in rows for value in row],
        )
        self._note_write(ticket)

    async def delete(self, ticket: Ticket) -> None:
        await self._change("DELETE FROM flowfn_tickets WHERE id = ?", [ticket.id])
        self._note_write(ticket)

    def _note_write(self, ticket: Ticket) -> None:
        first = self._firsts_of_parties.get(ticket.party)
        if first is not None and ticket.turn <= first.turn:
            del self._firsts_of_parties[ticket.party]
        for stand in ticket.stands:
            first = self._firsts.get(line := stand.need.line)
            if stand.state is State.STANDING or (first is not None and first.id == ticket.id):
                self._firsts.pop(line, None)

    async def renew(self, token: str, until: float) -> None:
        sql = "UPDATE flowfn_tickets SET until = ?, look_at = ? WHERE token = ?"
        await self._change(f"{sql} AND state = {State.HELD:d}", [until, until, token])

    # Starts

    async def count_starts(self, need: Need, now: float, per: float) -> None:
        """They are rounded up to their slot's end, so they never leave the window too soon."""
        if not self._has_tidied:
            self._has_tidied = True
            await self._change("DELETE FROM flowfn_starts WHERE until <= ?", [now])
        slot = per / _SLOTS
        await self._change(
            "INSERT INTO flowfn_starts (line, until, name, cost) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (line, until) DO UPDATE SET cost = flowfn_starts.cost + excluded.cost",
            [need.line, math.ceil((now + per) / slot) * slot, need.name, need.starts],
        )

    async def starts(self, need: Need, now: float, per: float) -> list[tuple[float, float]]:
        """The starts in a line's window: when each leaves it, and how much it counts."""
        sql = "SELECT until, cost FROM flowfn_starts WHERE line = ? AND until > ? ORDER BY until"
        found = await self._rows(sql, [need.line, now])
        latest = now + per * (1 + 2 / _SLOTS)
        # These were counted under a longer window, or before the clock was set back.
        if ahead := sum(cost for until, cost in found if until > latest):
            sql = "DELETE FROM flowfn_starts WHERE line = ? AND until > ?"
            await self._change(sql, [need.line, latest])
            await self.count_starts(need._replace(starts=ahead), now, per)
            return await self.starts(need, now, per)
        return found
