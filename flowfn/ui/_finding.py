"""Find and count the runs that match some filters, among those that a user may see.

For a user who sees all, the database counts. For any other, `authorize` is asked about each run,
newest first, and one request stops after `MOST_ASKED` of them and says so.
"""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, get_args

from starlette.datastructures import ImmutableMultiDict

from flowfn._model import clock
from flowfn._model.durations import DURATIONS, from_iso, seconds_in
from flowfn._model.options import is_storable
from flowfn._model.records import FORMAT, Run, Status
from flowfn._runs import bulk
from flowfn._runs.runs import as_stored, status_of
from flowfn._savers.schema import flow_from
from flowfn._savers.tables import Condition, Tables, labels_from, placeholders, run_conditions
from flowfn.ui._access import Action, ThreadId, shown_flow
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit

STATUSES: tuple[Status, ...] = get_args(Status)
MOST_ASKED = 5000
LONGEST_ASKING = 2.0  # Seconds, for an `authorize` that is slow.
_PER_READ = 1000
_MOST_LABELS, _LONGEST_FILTER = 20, 2000
# With a bare LIKE, PostgreSQL expects few rows, and reads the whole table for each page of them.
_HAS_TEXT = "CASE WHEN lower(thread) LIKE ? ESCAPE '!' THEN TRUE ELSE FALSE END"
_IS_READY = "status = 'queued' AND due IS NOT NULL AND wake_at IS NULL"


@dataclass(frozen=True)
class Filters:
    """Which threads' current runs are meant."""

    text: str = ""
    """A part of the thread's id, in either case."""
    flow: str | None = None
    statuses: tuple[Status, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    parent: str | None = None
    since: float | None = None
    until: float | None = None
    """With `since`, it bounds when the run began."""
    unchanged_since: float | None = None

    @classmethod
    def parse(cls, query: ImmutableMultiDict[str, str]) -> Filters:
        """From `q`, `flow`, `status`, `label`, `parent`, `within`, `since` and `until`."""
        if not all(is_storable(x) and len(x) <= _LONGEST_FILTER for _, x in query.multi_items()):
            raise Problem(400, f"A filter takes plain text of at most {_LONGEST_FILTER:,} letters.")
        named = {name for text in query.getlist("status") for name in text.split(",") if name}
        for name in named.difference(STATUSES):
            raise Problem(400, f"{name!r} is not a status. Choose from {', '.join(STATUSES)}.")
        labels: dict[str, str] = {}
        for text in filter(None, query.getlist("label")):
            key, has_value, labels[key] = text.partition("=")
            if not has_value:
                raise Problem(400, f"The label {text!r} has no value. Write it as {text}=VALUE.")
        if len(labels) > _MOST_LABELS:
            raise Problem(400, f"Choose runs by at most {_MOST_LABELS} labels.")
        starts = [_to_time(query[name]) for name in ("within", "since") if query.get(name)]
        return cls(
            text=query.get("q", "").strip(),
            flow=query.get("flow") or None,
            statuses=tuple(each for each in STATUSES if each in named),
            labels=labels,
            parent=query.get("parent") or None,
            since=max(starts, default=None),
            until=_to_time(query["until"], is_end=True) if query.get("until") else None,
        )

    def where(self, before: int | None = None) -> tuple[str, list[Any]]:
        tests = run_conditions(self.flow, as_stored(self.statuses), self.labels, self.parent)
        # Both databases fold only ASCII in this column.
        pattern = re.sub("[!%_]", r"!\g<0>", self.text).encode().lower().decode()
        optional: list[tuple[str, Any]] = [
            (_HAS_TEXT, f"%{pattern}%" if pattern else None),
            ("created >= ?", self.since),
            ("created < ?", self.until),
            ("updated <= ?", self.unchanged_since),
            ("id < ?", before),
        ]
        tests += [Condition(sql, [value]) for sql, value in optional if value is not None]
        return Condition.all_of(tests)


def _to_time(text: str, *, is_end: bool = False) -> float:
    """An age, or a time that is in UTC unless it says otherwise. A day counts whole."""
    if (seconds := seconds_in(text)) is not None:
        return clock.current.now() - seconds
    try:
        moment = from_iso(datetime, text)
    except ValueError:
        advice = f"Write {DURATIONS}, or 2030-01-31T09:00."
        raise Problem(400, f"{text!r} is neither an age nor a time. {advice}") from None
    at = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    return at + 86400 * (is_end and len(text) <= len("2030-01-31"))


def to_cursor(text: str | None) -> int | None:
    """The `before` of an address."""
    if text and not re.fullmatch("[0-9]{1,18}", text):
        raise Problem(400, f"before= takes the number that the last page gave, not {text!r}.")
    return int(text) if text else None


async def executing(tables: Tables) -> list[Run]:
    """The runs that are truly running. The others that are stored so have crashed."""
    held = await tables.select_runs("due IS NOT NULL AND status = 'running'", [])
    now = await tables.now()
    return [run for run in held if status_of(run, now) == "running"]


class _Row(NamedTuple):
    thread: ThreadId
    match: bulk.Match
    is_ready: bool


class _Scan:
    """Goes through the runs that match and that the user may act on, from the newest back."""

    def __init__(self, visit: Visit, filters: Filters, before: int | None = None) -> None:
        self._visit, self._filters = visit, filters
        self._labels_from = cache(labels_from)
        self.before = before
        """Where it has got to. None once it has seen all."""

    async def pages(
        self, size: int = _PER_READ, action: Action = "view", *, whole: bool = False
    ) -> AsyncIterator[list[_Row]]:
        left = math.inf if whole or self._visit.sees_all else MOST_ASKED
        end = math.inf if math.isinf(left) else time.monotonic() + LONGEST_ASKING
        statuses = self._filters.statuses or STATUSES
        while left > 0 and time.monotonic() < end:
            size = int(min(size, left))
            rows = await self._visit.read(partial(self._read, size=size + 1))
            self.before = rows[size - 1].match.id if len(rows) > size else None
            fitting = [row for row in rows[:size] if row.match.status in statuses]
            yield await self._visit.visible(fitting, attrgetter("thread"), action)
            if self.before is None:
                return
            left, size = left - size, min(4 * size, _PER_READ)

    async def _read(self, tables: Tables, size: int) -> list[_Row]:
        where, parameters = self._filters.where(self.before)
        found = await tables.rows(
            f"SELECT id, thread, uid, status, updated, flow, format, labels, notes, {_IS_READY} "
            f"FROM flowfn_runs WHERE {where} ORDER BY id DESC LIMIT ?",
            [*parameters, size],
        )
        is_any_held = any(row[3] == "running" for row in found)
        running = {run.id for run in await executing(tables)} if is_any_held else set()
        rows = []
        for run, thread, uid, status, updated, flow, format, labels, notes, is_ready in found:
            if status == "running" and run not in running:
                status = "crashed"
            flow = shown_flow(flow_from(flow, format), notes)
            named = ThreadId(thread, flow, self._labels_from(labels))
            rows.append(_Row(named, bulk.Match(run, thread, uid, status, updated), is_ready))
        return rows


class Found(NamedTuple):
    runs: list[tuple[Run, Status]]
    """Newest first."""
    before: int | None
    """Where the next page begins, if there may be one. That may be so even after a short page."""


async def find(visit: Visit, filters: Filters, limit: int, before: int | None = None) -> Found:
    scan, rows = _Scan(visit, filters, before), list[_Row]()
    async for page in scan.pages(limit):
        rows += page
        if len(rows) >= limit:
            break
    ids = [row.match.id for row in rows[:limit]]

    async def load(tables: Tables) -> list[tuple[Run, Status]]:
        runs = await tables.select_runs(f"id IN ({placeholders(len(ids))}) ORDER BY id DESC", ids)
        now = await tables.now()
        return [(run, status_of(run, now)) for run in runs]

    return Found(await visit.read(load) if ids else [], ids[-1] if rows[limit:] else scan.before)


@dataclass
class Counts:
    by_flow: dict[str, Counter[Status]] = field(default_factory=dict)
    ready: Counter[str] = field(default_factory=Counter)
    """By flow, those of the queued ones that wait for nothing but a worker."""
    is_whole: bool = True
    """If not, these are of the newest runs only."""

    def add(self, flow: str, status: Status, count: int, ready: int) -> None:
        if flow not in self.by_flow:
            self.by_flow[flow] = Counter()
        self.by_flow[flow][status] += count
        self.ready[flow] += ready

    def of(self, flow: str | None = None) -> Counter[Status]:
        """By status, for one flow or for all."""
        chosen = (each for name, each in self.by_flow.items() if flow in (None, name))
        return sum(chosen, Counter())


async def count(visit: Visit, filters: Filters) -> Counts:
    if visit.sees_all:
        return await visit.read(partial(_count_all, filters=filters))
    scan, counts = _Scan(visit, filters), Counts()
    async for page in scan.pages():
        for row in page:
            counts.add(row.thread.flow or "", row.match.status, 1, row.is_ready)
    counts.is_whole = scan.before is None
    return counts


async def _count_all(tables: Tables, filters: Filters) -> Counts:
    where, parameters = filters.where()
    # Each held run is a group of its own, as only its holder tells whether it has crashed. SQLite
    # sorts every row to group them, so they are cut down to one column, which the LIMIT keeps so.
    state = f"WHEN status = 'running' THEN CAST(id AS TEXT) WHEN {_IS_READY} THEN 'ready'"
    groups = await tables.rows(
        f"SELECT kind, count(*) FROM (SELECT CASE {state} ELSE status END || ' ' || flow AS kind "
        f"FROM flowfn_runs WHERE {where} LIMIT {2**62}) AS found GROUP BY kind",
        parameters,
    )
    statuses: dict[str, Status] = {"ready": "queued", **{each: each for each in STATUSES}}
    statuses.update((str(run.id), "running") for run in await executing(tables))
    counts = Counts()
    for kind, number in groups:
        state, _, flow = kind.partition(" ")
        if (status := statuses.get(state, "crashed")) in (filters.statuses or STATUSES):
            counts.add(flow_from(flow, FORMAT), status, number, number * (state == "ready"))
    return counts


async def matches(visit: Visit, filters: Filters, action: Action) -> list[bulk.Match]:
    """All that the user may "retry" or "cancel", however many. The oldest is first."""
    possible = bulk.RETRIABLE if action == "retry" else bulk.CANCELLABLE
    statuses = tuple(each for each in possible if each in (filters.statuses or possible))
    if not statuses:
        return []
    pages = _Scan(visit, replace(filters, statuses=statuses)).pages(action=action, whole=True)
    return [row.match async for page in pages for row in page][::-1]
