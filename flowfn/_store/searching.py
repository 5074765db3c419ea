"""One search. Among few items it reads all, and among many those on a shortlist.

Either way it filters and scores the rows as they are stored, so both ways give the same result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flowfn._hosts.calling import in_background
from flowfn._lowlevel import Host, only_replaying
from flowfn._model.typevars import T
from flowfn._savers import store_items
from flowfn._savers.migration import LATEST, version_of
from flowfn._savers.namespaces import Namespace
from flowfn._savers.saver import Saver
from flowfn._savers.store_items import Cursor, Row
from flowfn._savers.tables import Tables, chunks
from flowfn._store.ranking import Vector, score
from flowfn._store.shortlists import Shortlists

_ROWS_PER_READ = 200
_MANY = 1000
_SPARE = 20  # A shortlist's length beyond what is asked for, so that one mostly does.

Found = tuple[Row, float | None]


@dataclass
class Search:
    host: Host
    saver: Saver
    shortlists: Shortlists
    prefix: Namespace
    filter: Mapping[str, Any]
    passes: Callable[[Row], bool]
    query: Vector | None
    count: int
    now: float
    _oldest: dict[Namespace, float] = field(default_factory=dict)

    async def best(self) -> list[Found]:
        found = None
        names_fields = not any(str(name).startswith("$") for name in self.filter)
        may_shorten = (self.query or self.filter) and names_fields and self.count
        if may_shorten and await self.host.read(self.saver, self._is_among_many):
            found = await (self._nearest(self.query) if self.query else self._first())
        return await self._of_all() if found is None else found

    async def _is_among_many(self, tables: Tables) -> bool:
        """Before its migration, a database does not tell what has changed."""
        has_many = self.shortlists.has_served(self.prefix)
        has_many = has_many or await store_items.has_more_than(tables, self.prefix, _MANY)
        return has_many and await version_of(tables, self.saver.description) == LATEST

    async def _of_all(self) -> list[Found]:
        """Read in pages, to bound the memory and to keep no writer waiting."""
        read_namespaces = partial(store_items.namespaces, prefix=self.prefix, now=self.now)
        among = await self.host.read(self.saver, read_namespaces)
        size = _ROWS_PER_READ if self.query or self.filter else min(self.count, _ROWS_PER_READ)
        best: list[Found] = []
        cursor = Cursor()
        while cursor.position < len(among) and (self.query or len(best) < self.count):
            read = partial(store_items.page, among=among, cursor=cursor, size=size, now=self.now)
            read = partial(read, with_vectors=bool(self.query))
            rows, cursor = await self.host.read(self.saver, read)
            best += self._judged(rows)
            if self.query:
                best.sort(key=_by_score)
            del best[self.count :]
        return best

    async def _first(self) -> list[Found]:
        groups = await self._call(self.shortlists.by_namespace, self.prefix, self.filter)
        await self._place(groups)
        ids = [
            item for each in sorted(groups, key=self._oldest.__getitem__) for item in groups[each]
        ]
        best: list[Found] = []
        for some in chunks(ids, _ROWS_PER_READ):
            best += await self._read(some)
            if len(best) >= self.count:
                break
        return best[: self.count]

    async def _nearest(self, query: Vector) -> list[Found] | None:
        among, doubtful = None, set[int]()
        if self.filter:
            among, doubtful = await self._call(self.shortlists.matches, self.prefix, self.filter)
        # More than single precision can be off by, in a product of two vectors of length 1.
        slack = 2e-7 * (len(query) + 10)
        nearest = partial(self.shortlists.nearest, may_write=not only_replaying.get())
        best: list[Found] = []
        seen: set[int] = set()
        length = self.count + _SPARE
        while True:
            estimates = await self._call(nearest, self.prefix, query, among, length)
            if estimates is None:
                return None
            for some in chunks([(math.inf, item) for item in doubtful] + estimates, _ROWS_PER_READ):
                if self._is_full(best, above=some[0][0] + slack):
                    return best
                ids = {item for _, item in some} - seen
                seen |= ids
                best = await self._in_order(best + await self._read(list(ids)))
            if len(estimates) < length or estimates[-1][0] == -math.inf:
                return best
            if self._is_full(best, above=estimates[-1][0] + slack):
                return best
            length *= 8

    def _is_full(self, best: list[Found], *, above: float) -> bool:
        return len(best) == self.count and (last := best[-1][1]) is not None and last > above

    async def _in_order(self, found: list[Found]) -> list[Found]:
        await self._place(row.namespace for row, _ in found)
        found.sort(key=lambda each: (_by_score(each), self._oldest[each[0].namespace], each[0].id))
        return found[: self.count]

    async def _place(self, namespaces: Iterable[Namespace]) -> None:
        """Look up the oldest item of each namespace, by which they are ordered."""
        for some in chunks(list(set(namespaces) - self._oldest.keys())):
            read = partial(store_items.oldest, among=some, now=self.now)
            self._oldest |= dict.fromkeys(some, math.inf) | await self.host.read(self.saver, read)

    async def _read(self, ids: Sequence[int]) -> list[Found]:
        read = partial(store_items.by_id, ids=ids, now=self.now, with_vectors=bool(self.query))
        rows = await self.host.read(self.saver, read) if ids else []
        self.shortlists.named_in_vain(self.prefix, len(ids) - len(rows))
        return self._judged(rows)

    def _judged(self, rows: list[Row]) -> list[Found]:
        return [
            (row._replace(vectors=None), score(self.query, row.vectors) if self.query else None)
            for row in rows
            if not self.filter or self.passes(row)
        ]

    async def _call(self, blocking: Callable[..., T], *args: Any) -> T:
        if self.host.loop is None:
            return blocking(*args)
        await self.host.wait(pending := in_background(partial(blocking, *args)))
        return pending.result()


def _by_score(found: Found) -> tuple[bool, float]:
    return found[1] is None, -(found[1] or 0)
