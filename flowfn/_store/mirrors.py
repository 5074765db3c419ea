"""What a process keeps in memory of the items under a prefix, to say which are worth reading.

A mirror catches up before each use, so it never lacks an item. It may still have deleted ones.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from flowfn._model.errors import SerializationError
from flowfn._savers import item_changes, store_items
from flowfn._savers.item_changes import Mark
from flowfn._savers.namespaces import Namespace
from flowfn._savers.saver import Saver
from flowfn._savers.store_items import Row
from flowfn._savers.tables import Tables, chunks
from flowfn._store.filters import to_test
from flowfn._store.ranking import Vector, split

Estimate = tuple[float, int]
"""About an item's score, and its id. It is infinite if unknown, and -inf if the item has none."""


class Mirror(ABC):
    """One thread uses it at a time."""

    with_vectors = False

    def __init__(self, saver: Saver, prefix: Namespace) -> None:
        self._saver, self._prefix = saver, prefix
        self._mark: Mark | None = None
        self._loaded = 0
        self.wear = 0
        """How many changes it has taken in, and how many items it has named in vain."""

    @property
    def size(self) -> int:
        return self._loaded + self.wear

    def catch_up(self) -> None:
        mark, ids, is_whole = self._saver.read(self._news, may_block=True).result()
        self._mark = None  # If it is interrupted, it begins anew.
        if is_whole:
            self._clear()
            self._loaded, self.wear = len(ids), 0
        else:
            self.wear += len(ids)
        for some in chunks(ids):
            read = partial(store_items.by_id, ids=some, now=None, with_vectors=self.with_vectors)
            self._add(self._saver.read(read, may_block=True).result())
        self._mark = mark

    async def _news(self, tables: Tables) -> tuple[Mark, list[int], bool]:
        then, now = self._mark, await item_changes.mark(tables)
        now = now._replace(era=(now.era, getattr(self._saver, "openings", 0)))
        # Beginning anew sheds what is outdated, and costs no more than the wear has.
        if then is None or not now.follows(then) or self.wear > self._loaded:
            return now, await item_changes.every(tables, self._prefix), True
        return now, await item_changes.between(tables, self._prefix, then, now), False

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _add(self, rows: list[Row]) -> None: ...


class FieldMirror(Mirror):
    """The fields that filters have named."""

    def __init__(self, saver: Saver, prefix: Namespace, load: Callable[[Row], Any]) -> None:
        super().__init__(saver, prefix)
        self._load = load
        self._columns: dict[Any, dict[int, Any]] = {}

    def _clear(self) -> None:
        self._columns = {field: {} for field in self._columns}
        self._doubtful: set[int] = set()
        self.namespaces: dict[int, Namespace] = {}

    def _add(self, rows: list[Row]) -> None:
        for row in rows:
            self.namespaces[row.id] = row.namespace
            try:
                value = self._load(row)
            except SerializationError:  # The search that comes to this item raises it.
                value = None
            if isinstance(value, dict):
                for field, column in self._columns.items():
                    column[row.id] = value.get(field)
            else:
                self._doubtful.add(row.id)

    def matches(self, filter: Mapping[str, Any]) -> tuple[set[int], set[int]]:
        """The items that pass, and those on which the filter must be tried to know."""
        for field in filter.keys() - self._columns.keys():
            self._mark = None
            self._columns[field] = {}
        self.catch_up()
        ids: list[int] | None = None
        doubtful = set(self._doubtful)
        for field, wanted in filter.items():
            test, column = to_test(wanted), self._columns[field]
            pairs = column.items() if ids is None else [(item, column[item]) for item in ids]
            ids = []
            for item, value in pairs:
                try:
                    if test(value):
                        ids.append(item)
                except Exception:  # So it does again, if the search comes to this item.
                    doubtful.add(item)
        return set(ids or ()), doubtful


class VectorMirror(Mirror):
    """The vectors of one length, in single precision. It needs NumPy."""

    with_vectors = True

    def __init__(self, saver: Saver, prefix: Namespace, dimensions: int) -> None:
        super().__init__(saver, prefix)
        self._dimensions = dimensions

    def _clear(self) -> None:
        self._numbers, self._owners = bytearray(), array("q")
        self._others: dict[int, float] = {}

    def _add(self, rows: list[Row]) -> None:
        import numpy

        fitting = []
        for row in rows:
            size, numbers = (0, b"") if row.vectors is None else split(row.vectors)
            if size == self._dimensions:
                fitting.append(numbers)
                self._owners.extend([row.id] * (len(numbers) // (8 * size)))
                self._others.pop(row.id, None)
            else:
                self._others[row.id] = math.inf if size else -math.inf
        self._numbers += numpy.frombuffer(b"".join(fitting), "<f8").astype("f4").tobytes()

    def nearest(self, query: Vector, among: Collection[int] | None, count: int) -> list[Estimate]:
        """The best estimates in order, and all the rest if there are fewer than `count`."""
        import numpy

        self.catch_up()
        matrix = numpy.frombuffer(self._numbers, "f4").reshape(-1, self._dimensions)
        # Not `@`, whose threads crawl on a busy machine.
        scores = numpy.einsum("ij,j->i", matrix, numpy.array(query, "f4"))
        owners = numpy.array(self._owners)
        if among is not None:
            chosen = numpy.isin(owners, numpy.fromiter(among, "i8"))
            scores, owners = scores[chosen], owners[chosen]
        best = numpy.argsort(-scores)[:count]
        found = list(zip(scores[best].tolist(), owners[best].tolist(), strict=True))
        found += [
            (estimate, item)
            for item, estimate in self._others.items()
            if (estimate > 0 or len(best) < count) and (among is None or item in among)
        ]
        return sorted(found, reverse=True)
