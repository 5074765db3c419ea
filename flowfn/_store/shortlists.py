"""Which items a search among many should read: by mirrors in memory, or by pgvector."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar, cast

from flowfn._concurrency import locks
from flowfn._concurrency.forks import ForkAware
from flowfn._model import clock
from flowfn._model.errors import StorageError
from flowfn._model.typevars import T
from flowfn._savers import pgvector
from flowfn._savers.namespaces import Namespace
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.store_items import Row
from flowfn._savers.tables import Tables, chunks
from flowfn._store.mirrors import Estimate, FieldMirror, Mirror, VectorMirror
from flowfn._store.ranking import Vector, unpack

if TYPE_CHECKING:
    from flowfn._savers.postgres.driver import Postgres

_MOST_MIRRORED = 500_000  # Items, not counting those of the prefix in use.
_WORTH_COPYING = 50  # Fewer items are read sooner than they are copied.

M = TypeVar("M", bound=Mirror)


class Shortlists(ForkAware):
    """Those of one store. Its methods block."""

    def __init__(self, saver: Saver, load: Callable[[Row], Any]) -> None:
        self._saver, self._load = saver, load
        self._lock = locks.Lock()
        self._mirrors: dict[tuple[Namespace, int], Mirror] = {}  # The last used comes last.
        self._may_use_pgvector = hasattr(saver, "write_apart") and saver.encryption is None
        self._lacking: dict[Namespace, pgvector.Lacking] = {}
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._lock, self._mirrors = locks.Lock(), {}

    def has_served(self, prefix: Namespace) -> bool:
        return prefix in self._lacking or any(key[0] == prefix for key in self._mirrors.copy())

    def matches(self, prefix: Namespace, filter: Mapping[str, Any]) -> tuple[set[int], set[int]]:
        """See `FieldMirror.matches`."""
        with self._lock:
            return self._fields(prefix).matches(filter)

    def by_namespace(
        self, prefix: Namespace, filter: Mapping[str, Any]
    ) -> dict[Namespace, list[int]]:
        """The items that may pass a filter."""
        groups: dict[Namespace, list[int]] = {}
        with self._lock:
            mirror = self._fields(prefix)
            for item in sorted(set.union(*mirror.matches(filter))):
                groups.setdefault(mirror.namespaces[item], []).append(item)
        return groups

    def nearest(
        self,
        prefix: Namespace,
        query: Vector,
        among: Collection[int] | None,
        count: int,
        *,
        may_write: bool,
    ) -> list[Estimate] | None:
        """See `VectorMirror.nearest`. It gives None with neither pgvector nor NumPy."""
        if self._may_use_pgvector and may_write and len(query) <= pgvector.MOST_DIMENSIONS:
            try:
                if schema := self._pgvector():
                    return self._nearest_on_server(schema, prefix, query, among, count)
            except StorageError as error:
                # A role that lacks a right, or a standby. Other faults may be gone next time.
                if getattr(error.__cause__, "sqlstate", None) in ("42501", "25006"):
                    self._may_use_pgvector = False
        if find_spec("numpy") is None:
            return None
        with self._lock:
            make = partial(VectorMirror, self._saver, prefix, len(query))
            return self._mirror(prefix, len(query), make).nearest(query, among, count)

    def named_in_vain(self, prefix: Namespace, count: int) -> None:
        for (under, _), mirror in self._mirrors.copy().items():
            mirror.wear += count * (under == prefix)

    def _fields(self, prefix: Namespace) -> FieldMirror:
        return self._mirror(prefix, 0, partial(FieldMirror, self._saver, prefix, self._load))

    def _mirror(self, prefix: Namespace, dimensions: int, make: Callable[[], M]) -> M:
        mirror = self._mirrors.pop((prefix, dimensions), None) or make()
        self._mirrors[prefix, dimensions] = mirror
        others = [key for key in self._mirrors if key[0] != prefix]
        while sum(self._mirrors[key].size for key in others) > _MOST_MIRRORED:
            del self._mirrors[others.pop(0)]
        return cast(M, mirror)

    def _pgvector(self) -> str | None:
        """The extension's schema, once it and the table are there."""

        async def look(tables: Tables) -> tuple[bool, str | None]:
            schema = await pgvector.home(tables)
            return bool(schema) or await pgvector.is_available(tables), schema

        self._may_use_pgvector, schema = self._read(look)
        if schema is None and self._may_use_pgvector:
            self._write(pgvector.create)
            return self._read(pgvector.home)
        return schema

    def _nearest_on_server(
        self,
        schema: str,
        prefix: Namespace,
        query: Vector,
        among: Collection[int] | None,
        count: int,
    ) -> list[Estimate]:
        async def rank(tables: Tables) -> tuple[list[int], list[Estimate]]:
            found = await pgvector.nearest(tables, schema, prefix, query, among, count)
            if len(found) < count:
                unranked = await pgvector.unranked(tables, prefix, clock.current.now())
                found += [(-math.inf, item) for item in unranked]
            lacking = await pgvector.lacking(tables, prefix, self._lacking.get(prefix))
            self._lacking[prefix] = lacking
            return lacking.ids, found

        lacking, found = self._read(rank)
        if len(lacking) >= _WORTH_COPYING:
            for some in chunks(lacking):
                self._write(partial(pgvector.copy, schema=schema, ids=some, unpack=unpack))
            lacking, found = self._read(rank)
        found = [(math.inf, item) for item in lacking] + found
        return [each for each in found if among is None or each[1] in among]

    def _read(self, transaction: Transaction[T]) -> T:
        return self._saver.read(transaction, may_block=True).result()

    def _write(self, transaction: Transaction[None]) -> None:
        cast("Postgres", self._saver).write_apart(transaction)
