"""Follow a run through its journal, from any process.

Each step event has one place in the journal, and so can be read again from a cursor. A run's status
is not in the journal: the cursor holds the last one that its reader was told.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast, get_args

from flowfn._engine.host import Host
from flowfn._engine.journal import Entry
from flowfn._engine.spec import BUILT_IN
from flowfn._hosts.calling import awaiting, blocking
from flowfn._model import records
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UnknownThread, UsageError
from flowfn._model.records import Record, Run, Status
from flowfn._model.reports import RunEvent, StepEvent, StepEventKind
from flowfn._runs import runs
from flowfn._runs.history import History
from flowfn._runs.polling import Polling
from flowfn._runs.runs import UNDER_WAY, Address
from flowfn._savers.journal_reader import JournalReader
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_PAGE = 500

_WAITS = {BUILT_IN + name for name in ("interrupt", "receive", "sleep", "at_most_once")}
_KINDS: dict[int, StepEventKind] = {
    records.DONE: "ended",
    records.FAILED: "ended",
    records.CANCELLED: "ended",
    records.RETRIED: "retried",
    records.REOPENED: "reopened",
    records.UNFINISHED: "reopened",
    records.VOIDED: "voided",
}
_CURSOR = re.compile(
    rf"([0-9a-f]+)-([0-9]{{1,18}})-([0-9]{{1,18}})-([0-9]{{1,18}})-({'|'.join(get_args(Status))})"
)


class Cursor(NamedTuple):
    """A reader's place among a thread's events."""

    run: str
    # `continue_as_new` puts a run ahead of those that are queued, so one id cannot mark the way.
    passed: int  # Every run up to this id has been reached.
    newest: int  # The highest id of a run that has been reached.
    tick: int = 1  # Twice the journal's seq, plus 1 once all events of that seq are told.
    status: Status | None = None

    def __str__(self) -> str:
        return "-".join(map(str, self))


def parse_cursor(given: object) -> Cursor:
    found = _CURSOR.fullmatch(given) if isinstance(given, str) else None
    if found is None:
        raise UsageError(
            f"after= takes the `cursor` of an event from watch(), not {given!r:.100}. Leave it out "
            "to watch the current run from its start."
        )
    return Cursor(found[1], int(found[2]), int(found[3]), int(found[4]), cast(Status, found[5]))


class Page(NamedTuple):
    """What one poll found."""

    run: Run
    cursor: Cursor  # Where it begins.
    through: int  # The seq at which it ends.
    status: Status | None  # None unless it reaches the journal's end.
    found: list[Record]
    firsts: dict[bytes, Record]  # For the steps in it that the watcher does not know.
    earlier_voids: list[Record] | None  # None unless the watcher is new to the run.
    is_at_rest: bool


class Watcher:
    """An iterator of a thread's events. It polls, so between two it holds no connection."""

    def __init__(
        self,
        saver: Saver,
        address: Address,
        after: str | Cursor | None,
        follow: bool,
        timeout: Duration | None,
    ) -> None:
        self._saver, self._address, self._follow = saver, address, follow
        self._timeout = float("inf") if timeout is None else to_seconds(timeout, "timeout=")
        self._cursor = after if isinstance(after, Cursor | None) else parse_cursor(after)
        self._builder: _EventBuilder | None = None
        self._ready: deque[StepEvent | RunEvent] = deque()
        self._is_over = False

    def events(self) -> Iterator[StepEvent | RunEvent]:
        while blocking(self._fill):
            while self._ready:
                yield self._ready.popleft()

    # An async generator would need closing, and could not go on after a cancelled `anext`.
    def __aiter__(self) -> Watcher:
        return self

    async def __anext__(self) -> StepEvent | RunEvent:
        if not self._ready:
            await awaiting(self._fill)
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def aclose(self) -> None:
        self._is_over = True
        self._ready.clear()

    async def _fill(self, host: Host) -> bool:
        """Wait for events. False if no more will come."""
        with Polling(host, self._timeout) as polling:
            await self._poll_for_events(host, polling)
            if self._is_over:
                await polling.finish()
        return bool(self._ready)

    async def _poll_for_events(self, host: Host, polling: Polling) -> None:
        while not self._is_over:
            page, events = await self.read_page(host)
            self._ready += events
            self._is_over = not self._follow and page.is_at_rest
            if self._ready:
                return
            if page.status is not None and not self._is_over:
                if polling.left <= 0:
                    raise TimeoutError(
                        f"Thread {self._address.thread!r} is {page.status}, and has had no event "
                        f"for {self._timeout} s. To go on, watch after the last event's cursor."
                    )
                await polling.rest(page.run, page.status)

    async def read_page(self, host: Host) -> tuple[Page, list[StepEvent | RunEvent]]:
        """Poll once, and move on past the events that this gives."""
        page = await runs.read_statuses(host, self._saver, self._poll)
        if self._builder is None or page.earlier_voids is not None:
            self._builder = _EventBuilder(page.run, page.earlier_voids or [])
        events = list(self._builder.events_of(page))
        self._cursor = self._builder.cursor
        return page, events

    async def _poll(self, tables: Tables) -> Page:
        """This changes nothing, as a read may be tried again or cancelled."""
        run, cursor = await self._locate(tables)
        last = await tables.last_seq(run.id)
        if cursor.tick > 2 * last + 1:
            raise self._unknown_cursor()
        is_spent = not run.current and (cursor.tick, cursor.status) == (2 * last + 1, run.status)
        if self._follow and is_spent and (later := await _next_run(tables, run, cursor)):
            run, cursor = later
            last = await tables.last_seq(run.id)
        builder = self._builder if self._builder and self._builder.run.uid == run.uid else None
        after = (cursor.tick - 1) // 2
        through = min(after + _PAGE, last)
        journal = JournalReader(tables, run.id)
        found = await journal.page(after, through, last)
        earliest = {record.step: record for record in reversed(found)}
        begun_before = {key for key, record in earliest.items() if record.name is None}
        unknown = begun_before - {records.ROOT} - (builder.under_way.keys() if builder else set())
        status = runs.status_of(run, await tables.now()) if through == last else None
        voids = None if builder else await journal.voids(after)
        firsts = await journal.firsts(unknown, after)
        goes_on = status in (None, *UNDER_WAY) or await runs.waits_for_busy_children(tables, run)
        return Page(run, cursor, through, status, found, firsts, voids, not goes_on)

    async def _locate(self, tables: Tables) -> tuple[Run, Cursor]:
        thread, cursor = self._address.thread, self._cursor
        if self._builder is not None and cursor is not None:
            run = await tables.run(self._builder.run.id)
            if run is None or run.uid != cursor.run:
                raise UnknownThread(f"Thread {thread!r} was deleted while it was being watched.")
            return run, cursor
        current = runs.require(self._address, await tables.current_run(thread))
        if cursor is None:
            queued = await tables.next_queued(current)
            passed = current.id if queued is None else min(current.id, queued.id - 1)
            return current, Cursor(current.uid, passed, current.id)
        run = current if current.uid == cursor.run else await tables.run_by_uid(thread, cursor.run)
        if run is None:
            raise self._unknown_cursor()
        return run, cursor

    def _unknown_cursor(self) -> UsageError:
        return UsageError(
            f"The cursor {str(self._cursor)!r} is no place in thread {self._address.thread!r}. It "
            "is another thread's, or its run was deleted. Watch with no after= to begin again."
        )


async def _next_run(tables: Tables, run: Run, cursor: Cursor) -> tuple[Run, Cursor] | None:
    was_continued = run.status == "done" and await tables.result(run.id) is None
    if was_continued:
        test, after = "is_continuation = 1 AND id > ?", cursor.newest
    else:
        test, after = "(is_continuation = 0 OR id > ?)", cursor.passed
    where = f"thread = ? AND is_current IN (0, 1) AND id > ? AND {test} ORDER BY id LIMIT 1"
    for found in await tables.select_runs(where, [run.thread, after, cursor.newest]):
        passed = cursor.passed if was_continued else found.id
        return found, Cursor(found.uid, passed, max(cursor.newest, found.id))
    return None


class _EventBuilder:
    """Turns one run's pages into events. It remembers only steps under way and voided ones."""

    def __init__(self, run: Run, earlier_voids: list[Record]) -> None:
        self.run = run
        self.cursor = Cursor(run.uid, 0, 0)
        self.under_way: dict[bytes, Record] = {}
        self._history = History(run, ())
        self._voided: dict[bytes, tuple[int, str]] = {}  # When, and the id that it had till then.
        for record in earlier_voids:
            self._void(record)

    def events_of(self, page: Page) -> Iterator[StepEvent | RunEvent]:
        self.cursor = page.cursor
        firsts = dict(page.firsts)
        for record in page.found:
            key = record.step
            if key == records.ROOT:
                continue
            if record.name is not None:
                firsts[key] = record
            first = firsts[key] = firsts.get(key) or self.under_way.get(key, record)
            kind = "started" if record.kind == records.STARTED else _KINDS.get(record.kind)
            if kind == "started" and first.name in _WAITS and record.took is None:
                yield from self._event("started", 2 * record.seq, first, record)
                kind = "waiting"
            if kind is not None:
                yield from self._event(kind, 2 * record.seq + 1, first, record)
            if kind in ("ended", "voided"):
                self.under_way.pop(key, None)
            else:
                self.under_way[key] = first
            if kind == "voided":
                self._void(record)
        self.cursor = self.cursor._replace(tick=2 * page.through + 1)
        if page.status is not None:
            yield from self._status(page.status, page.run.summary)

    def _event(
        self, kind: StepEventKind, tick: int, first: Record, record: Record
    ) -> Iterator[StepEvent | RunEvent]:
        if tick <= self.cursor.tick:
            return
        if kind != "reopened":  # The step proves a status that may have passed between two polls.
            yield from self._status("queued" if kind == "voided" else "running")
        entry = Entry(first)
        entry.apply(record)
        step = self._history.info(entry, kind == "waiting")
        if kind == "retried":
            step = replace(step, result=record.preview)
        voided_at, old_id = self._voided.get(first.scope, (0, ""))
        if kind == "voided" and voided_at > entry.began:
            step = replace(step, parent_id=old_id)
        self.cursor = self.cursor._replace(tick=tick)
        yield StepEvent(kind, step, self.run.uid, str(self.cursor))

    def _status(self, status: Status, summary: str | None = None) -> Iterator[RunEvent]:
        if status != self.cursor.status:
            self.cursor = self.cursor._replace(status=status)
            yield RunEvent(status, summary, self.run.uid, str(self.cursor))

    def _void(self, record: Record) -> None:
        self._voided[record.step] = record.seq, self._history.journal.step_id(record.step)
        self._history.journal.apply(record)
