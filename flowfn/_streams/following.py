"""Follow one run from any process: its steps, its status and its stored chunks, in one order.

Each event's id holds two places, one in the journal and one among the chunks. Both only grow, so
a reader who comes back with an id misses nothing and gets nothing twice.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, NamedTuple, cast, get_args

from flowfn._lowlevel import Host
from flowfn._model.errors import UnknownThread, UsageError
from flowfn._model.records import CONTINUED, Run, Status
from flowfn._model.reports import RunEvent, StepEvent
from flowfn._runs import runs
from flowfn._runs.runs import Address
from flowfn._runs.watching import Cursor, Watcher, parse_cursor
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables
from flowfn._streams import table

_ENDS = ("done", "failed", "cancelled")
_STATUSES = "|".join(get_args(Status))
_ID = re.compile(rf"([0-9a-f]{{1,64}})-([0-9]{{1,12}})-([0-9]{{1,12}})-({_STATUSES}|)")


class Followed(NamedTuple):
    id: str
    run: Run
    event: StepEvent | RunEvent | table.Chunk


class Follower:
    """One reader's way through a run, and through those that it continues as."""

    def __init__(self, saver: Saver, run: Run) -> None:
        self._saver = saver
        self.is_over = False
        """Whether it has told all of a run that has ended."""
        self._go_to(run)

    def _go_to(self, run: Run, tick: int = 1, told: int = 0, status: Any = None) -> None:
        self.run, self._told = run, told
        self._cursor = Cursor(run.uid, run.id, run.id, tick, cast("Status | None", status))
        self._watcher = Watcher(self._saver, Address(run.thread), self._cursor, False, None)
        self._unread: deque[table.Chunk] = deque()
        self._has_more = True

    @classmethod
    async def open(
        cls, host: Host, saver: Saver, thread: str, run_id: str | None, after: str | None
    ) -> Follower:
        """Go on after an event's id, or else begin with a run, by default the current one."""
        found = _ID.fullmatch(after or "")
        if after is not None and found is None:
            raise UsageError(f"{after!r:.100} is no id of an event. Leave it out to begin again.")
        uid = found[1] if found else run_id
        follower = cls(saver, await host.read(saver, partial(find_run, thread=thread, uid=uid)))
        if found:
            follower._go_to(follower.run, int(found[2]), int(found[3]), found[4] or None)
        return follower

    async def news(self, host: Host) -> AsyncGenerator[Followed]:
        """What is stored and has not been told. This does not wait for more."""
        while True:
            page, events = await self._watcher.read_page(host)
            self._has_more = True
            for event in events:
                cursor = parse_cursor(event.cursor)
                if isinstance(event, StepEvent) or event.status != "running":
                    last = cursor.tick // 2 - isinstance(event, StepEvent)
                    async for chunk in self._chunks(host, last):
                        yield chunk
                self._cursor = cursor
                if not (isinstance(event, RunEvent) and event.summary == CONTINUED):
                    yield self._with_id(event)
            async for chunk in self._chunks(host, page.through):
                yield chunk
            if page.status is None:
                continue
            following = partial(Tables.continuation_of, run=page.run)
            if not (page.run.was_continued and (run := await host.read(self._saver, following))):
                self.is_over = page.status in _ENDS
                return
            self._go_to(run)

    async def _chunks(self, host: Host, through: int) -> AsyncGenerator[Followed]:
        """Those that came before the journal's record after this seq."""
        while self._unread or self._has_more:
            if not self._unread:
                # This is read after the journal, so it has all that was committed with that.
                look = partial(table.page, self.run.id, self._told)
                self._unread += await host.read(self._saver, look)
                self._has_more = bool(self._unread)
            elif self._unread[0].after > through:
                return
            else:
                chunk = self._unread.popleft()
                self._told = chunk.number
                yield self._with_id(chunk)

    def _with_id(self, event: StepEvent | RunEvent | table.Chunk) -> Followed:
        at = self._cursor
        return Followed(f"{at.run}-{at.tick}-{self._told}-{at.status or ''}", self.run, event)


async def find_run(tables: Tables, thread: str, uid: str | None) -> Run:
    """A thread's run of this id, or its current one."""
    current = runs.require(Address(thread), await tables.current_run(thread))
    run = current if uid in (None, current.uid) else await tables.run_by_uid(thread, uid or "")
    if run is None:
        raise UnknownThread(f"Thread {thread!r} has no run {uid!r:.100}. It may have been pruned.")
    return run
