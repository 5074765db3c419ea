"""One process's tickets for one database.

A single thread takes all that has gathered to the database in one transaction, and polls for all
who wait. It also renews the lease of the places that are held. That lease is not the run's own,
since a body that cannot be stopped may outlast its run.
"""

from __future__ import annotations

import enum
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from functools import cache, partial
from typing import NamedTuple

from flowfn._concurrency import background, forks, locks
from flowfn._concurrency.signal import Signal, Wakeup
from flowfn._limits import tickets
from flowfn._limits.ledger import Asker, Ledger, open_desks
from flowfn._limits.tickets import LimitTables, Numbers, Ticket
from flowfn._model.log import log
from flowfn._savers import due
from flowfn._savers.lease import Lease
from flowfn._savers.memory import SqliteMemory
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_FIRST_POLL, _LAST_POLL = 0.01, 0.1
_CHANGES_PER_COMMIT = 100  # All who write to the database may be waiting meanwhile.
_UNSTORED_LEASE = 24 * 3600.0

Change = Callable[[Ledger], Awaitable[object]]


class Answer(enum.Enum):
    GRANTED = enum.auto()
    REFUSED = enum.auto()


class Request:
    """A step's side of its ticket. It must be given up in the end, with `leave`."""

    def __init__(self, desk: Desk, ticket: Ticket) -> None:
        self.desk, self.ticket = desk, ticket
        self.is_behind = False  # Whether another of its party is known to wait.
        self.stored = Signal()
        self.answered = Signal()
        self.answer: Answer | Exception | None = None
        self.arrived: dict[str, float] = {}  # From when its start in a line ages, by `monotonic`.
        self.left = Signal()  # Set once its leaving is committed.

    def tell(self, answer: Answer | Exception) -> None:
        self.answer = answer
        self.answered.set()
        self.stored.set()

    def note_begun(self) -> None:
        self.desk.add(self, partial(Ledger.begin, id=self.ticket.id, arrived=self.arrived.copy()))

    def leave(self, how: Callable[[Ledger, str], Awaitable[None]]) -> None:
        """Only the first call counts."""
        self.desk.add(self, lambda ledger: how(ledger, self.ticket.id), is_last=True)


class _Errand(NamedTuple):
    change: Change
    done: Signal | None


_lock = locks.Lock()  # It guards every desk, and nothing is called back while it is held.
_desks: dict[Saver, Desk] = {}


@cache
def _own_database() -> Saver:
    """Where the limits of calls that have no checkpointer are kept."""
    return SqliteMemory()


@forks.in_child
def _reset() -> None:
    global _lock
    _lock = locks.Lock()
    _desks.clear()
    open_desks.clear()
    _own_database.cache_clear()


def ask(
    lease: Lease | None, make: Callable[[Desk], Ticket], numbers: Mapping[str, Numbers]
) -> Request:
    with _lock:
        saver = _own_database() if lease is None else lease.saver
        if (desk := _desks.get(saver)) is None:
            desk = _desks[saver] = Desk(saver, _UNSTORED_LEASE if lease is None else lease.seconds)
        return desk.enter(make(desk), numbers)


class Desk:
    """It is open from its first ticket until its last has left."""

    def __init__(self, saver: Saver, lease_seconds: float) -> None:
        self._saver = saver
        self._present: dict[str, Request] = {}
        self._waiting: dict[str, Request] = {}
        self._errands: list[_Errand] = []
        self._wakeup = Wakeup()
        self._asker = Asker(f"{os.urandom(12).hex()}/{lease_seconds}", lease_seconds, self._waiting)
        self._last_news = self._renewed = time.monotonic()
        self._next_look = math.inf
        open_desks.add(self._asker.token)
        background.hold()
        background.submit(self._work)

    @property
    def count_waiting(self) -> int:
        return len(self._waiting)

    def has(self, request: Request) -> bool:
        return request.ticket.id in self._present

    def enter(self, ticket: Ticket, numbers: Mapping[str, Numbers]) -> Request:
        async def ask(ledger: Ledger) -> None:
            for name, declared in numbers.items():
                await ledger.declare(name, declared)
            await ledger.ask(deepcopy(ticket))  # The transaction may be run again.

        ticket.token = self._asker.token
        request = self._present[ticket.id] = self._waiting[ticket.id] = Request(self, ticket)
        oldest = next(iter(self._waiting.values()))
        request.is_behind = oldest.stored.is_set and oldest.ticket.party == ticket.party
        self._errands.append(_Errand(ask, request.stored))
        self._wakeup.set()
        return request

    def add(self, request: Request, change: Change, *, is_last: bool = False) -> None:
        with _lock:
            if self.has(request):
                self._errands.append(_Errand(change, request.left if is_last else None))
                if is_last:
                    del self._present[request.ticket.id]
                    self._waiting.pop(request.ticket.id, None)
                self._wakeup.set()

    def park(self, request: Request) -> None:
        """Forget a request whose ticket stays in line. That takes no commit, unless it is held."""
        with _lock:
            if waits := self._waiting.pop(request.ticket.id, None) is not None:
                del self._present[request.ticket.id]
                self._wakeup.set()
        if waits:
            request.left.set()
        else:
            request.leave(Ledger.park)

    # Its thread

    def _work(self) -> None:
        try:
            while (errands := self._take_errands()) is not None:
                try:
                    if errands or self._has_work():
                        self._commit(errands)
                    else:
                        self._wakeup.wait(self._rest())
                except Exception as error:
                    self._fail(error, errands)
        finally:
            open_desks.discard(self._asker.token)
            background.release()

    def _take_errands(self) -> list[_Errand] | None:
        """None if the desk is closed."""
        with _lock:
            if not self._errands and not self._present:
                del _desks[self._saver]
                return None
            errands = self._errands[:_CHANGES_PER_COMMIT]
            del self._errands[:_CHANGES_PER_COMMIT]
            return errands

    @property
    def _renew_at(self) -> float:
        return self._renewed + self._asker.lease_seconds / 3

    def _rest(self) -> float:
        now = time.monotonic()
        if not self._waiting:
            return self._renew_at - now
        poll = min(max(_FIRST_POLL, (now - self._last_news) / 100), _LAST_POLL)
        return min(poll, self._next_look - now, self._renew_at - now)

    def _has_work(self) -> bool:
        async def look(tables: Tables) -> tuple[set[str], float]:
            answered = await tickets.answered(tables, self._asker.token)
            return answered, await due.first_ticket_look(tables) - await tables.now()

        if time.monotonic() >= self._renew_at:
            return True
        if not self._waiting:
            return False
        answered, left = self._saver.read(look, may_block=True).result()
        self._next_look = time.monotonic() + left
        return left <= 0 or any(id in self._waiting for id in answered)

    def _commit(self, errands: list[_Errand]) -> None:
        began, asker = time.monotonic(), self._asker
        renews = began >= self._renew_at

        async def transaction(tables: Tables) -> tuple[Ledger, list[str]]:
            await LimitTables(tables).lock()
            ledger, refused = await Ledger.open(tables, asker), []
            if renews:
                await ledger.rows.renew(asker.token, ledger.now + asker.lease_seconds)
            for errand in errands:
                await errand.change(ledger)
            await ledger.settle()
            if len(self._waiting) > len(ledger.granted):
                for id in await tickets.answered(tables, asker.token):
                    if id in self._waiting and not await ledger.collect(id):
                        refused.append(id)
                await ledger.serve()
            return ledger, refused

        written = self._saver.write(transaction, may_block=True, last=True)
        written.block()
        ledger, refused = written.result()
        self._renewed = began if renews else self._renewed
        if errands or ledger.granted:
            self._last_news = began
        self._tell(ledger.granted, Answer.GRANTED)
        self._tell(refused, Answer.REFUSED)
        for errand in errands:
            if errand.done is not None:
                errand.done.set()
        if ledger.has_news:
            self._saver.announce()

    def _tell(self, ids: list[str], answer: Answer | Exception) -> None:
        for id in ids:
            with _lock:
                request = self._waiting.pop(id, None)
                if request is None and answer is Answer.GRANTED:
                    self._errands.append(_Errand(partial(Ledger.park, id=id), None))
            if request is not None:
                request.tell(answer)

    def _fail(self, error: Exception, errands: list[_Errand]) -> None:
        """The saver has tried for as long as it may. Places that it could not free run out."""
        log.warning("The limits could not be kept up to date. %s", error)
        with _lock:
            waiting = list(self._waiting)
        self._tell(waiting, error)
        for errand in errands:
            if errand.done is not None:
                errand.done.set()
        with _lock:
            if self._present:  # Their lease is still renewed, which would keep those places too.
                self._errands[:0] = errands
        time.sleep(_LAST_POLL)
