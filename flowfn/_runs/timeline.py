"""A run's steps, a page at a time, for readers who cannot wait for the whole journal.

A journal has no index but its order, so a page costs a few passes over it in the database. Only the
rows of that page, and the keys of the steps that failed or were voided, come back from there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flowfn._engine import doubts
from flowfn._engine.journal import Entry, Journal, detail_of
from flowfn._model import records
from flowfn._model.records import Record, Run
from flowfn._model.reports import Doubt, StepInfo
from flowfn._runs.history import History
from flowfn._savers.journal_reader import JournalReader
from flowfn._savers.tables import Tables

Only = Literal["failed", "waiting"]

END = 2**28
"""As `before`, it asks for the last page."""

_MARKS = (
    records.FAILED,
    records.CANCELLED,
    records.REOPENED,
    records.VOIDED,
    records.UNFINISHED,
    records.NOTED,
)


class Step(NamedTuple):
    """A step on a page."""

    info: StepInfo
    key: bytes
    name: str
    """As it is stored, so that ours can be told from the user's."""
    detail: dict[str, Any]
    """That of its ending."""
    failed_tries: list[Record]
    """Those before the last, oldest first."""
    is_context: bool
    """It is here only because a step of this page lies inside it."""


class Page(NamedTuple):
    steps: list[Step]
    """In the order in which they began."""
    before: int | None
    """What gives the page before this one, if there is one."""
    after: int | None


@dataclass
class Timeline:
    """What is known of a run's steps as a whole. Make it with `read`, in the same transaction."""

    run: Run
    reader: JournalReader
    count: int
    has_details: bool
    notes: Journal
    waiting: dict[bytes, int]
    """By step with an open wait, the seq at which it began."""
    failed: dict[bytes, int]
    """By step, the seq of its failure."""
    voided: dict[bytes, int]
    """By step, the seq of its last void. Its records up to there no longer count."""
    voids: int

    @property
    def doubts(self) -> list[Doubt]:
        return list(doubts.recorded(self.notes).values())

    async def page(
        self,
        *,
        after: int = 0,
        before: int | None = None,
        limit: int = 100,
        only: Only | None = None,
    ) -> Page:
        """The first `limit` steps past `after`, or the last ones short of `before`."""
        after, before = min(after, END), None if before is None else min(before, END)
        if only is None:
            found = await self._starts(after, before, limit + 1)
        else:
            places = self.failed if only == "failed" else self.waiting
            found = sorted((at, key) for key, at in places.items() if after < at < (before or END))
        has_more = len(found) > limit
        found = found[:limit] if before is None else found[-limit:]
        has_earlier, has_later = (
            (after > 0, has_more) if before is None else (has_more, before < END)
        )
        first, last = (found[0][0], found[-1][0]) if found else (after + 1, (before or 1) - 1)
        steps = await self.steps([key for _, key in found])
        return Page(steps, first if has_earlier else None, last if has_later else None)

    async def _starts(self, after: int, before: int | None, wanted: int) -> list[tuple[int, bytes]]:
        # Most steps that were voided lie together, so the second try passes over all of them.
        for limit in (2 * wanted, wanted + self.voids) if self.voided else (wanted,):
            rows = await self.reader.starts(after, before, limit)
            found = [(began, key) for began, key, seq in rows if seq > self.voided.get(key, 0)]
            if len(found) >= wanted or len(rows) < limit:
                break
        return sorted(found[:wanted])

    async def steps(self, keys: Sequence[bytes]) -> list[Step]:
        """These steps, and those that they lie in."""
        stored: list[Record] = []
        asked, wanted = {records.ROOT, records.TOP}, set(keys)
        while wanted := wanted - asked:
            found = await self.reader.of_steps(list(wanted))
            stored += found
            asked |= wanted
            wanted = {record.scope for record in found}
        stored.sort(key=lambda record: record.seq)
        history, tries = History(self.run, stored), defaultdict(list)
        for record in stored:
            is_failure = record.kind in (records.RETRIED, records.FAILED)
            if is_failure and record.seq > self.voided.get(record.step, 0):
                tries[record.step].append(record)
        own, blocked = set(keys), await self._blocked(history)

        def to_step(key: bytes, entry: Entry) -> Step:
            last = history.ending(entry)
            earlier = [record for record in tries[key] if record is not last]
            info, name = history.info(entry, key in blocked), entry.first.name or ""
            return Step(info, key, name, detail_of(last), earlier, key not in own)

        return [to_step(key, entry) for key, entry in history.entries.items()]

    async def _blocked(self, history: History) -> set[bytes]:
        """The steps that wait, and those of `history` around them."""
        blocked = set(self.waiting)
        unfinished = {key for key, entry in history.entries.items() if entry.last is None}
        if blocked and unfinished - blocked:
            ids = await self.reader.ids_around_waits()
            blocked.update(key for key in unfinished if history.journal.step_id(key) in ids)
        return blocked


async def read(tables: Tables, run: Run) -> Timeline:
    reader = JournalReader(tables, run.id)
    marks: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
    failures: dict[bytes, int] = {}
    for seq, kind, key in await reader.marks(_MARKS):
        if kind == records.FAILED:
            failures[key] = seq
            continue
        marks[kind].append((seq, key))
        if kind != records.REOPENED:  # As in `History`, such a failure is still the last word.
            failures.pop(key, None)
    if reopened := [(seq, key) for seq, key in marks[records.REOPENED] if key in failures]:
        keys = list({key for _, key in reopened})
        for seq, _, key in await reader.marks(
            (records.DONE, records.RETRIED), reopened[0][0], keys
        ):
            if seq > failures.get(key, END):
                del failures[key]
    failures.pop(records.ROOT, None)
    starts, details = await reader.counts()
    voids = marks[records.VOIDED]
    return Timeline(
        run,
        reader,
        count=starts - len(voids),
        has_details=details > 0,
        notes=Journal(run.uid, await reader.at([seq for seq, _ in marks[records.NOTED]])),
        waiting=await reader.waiting(),
        failed=failures,
        voided={key: seq for seq, key in voids},
        voids=len(voids),
    )
