"""Where cached results are kept."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from flowfn._checkpointers.base import InMemorySaver
from flowfn._checkpointers.opening import InDatabase
from flowfn._checkpointers.postgres import Database, PostgresSaver
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, commit
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import SerializationError, UsageError
from flowfn._model.log import log
from flowfn._savers import cache_entries
from flowfn._savers.cache_entries import FullKey
from flowfn._savers.namespaces import Namespace, seal

Entries = Mapping[FullKey, tuple[Any, Duration | None]]


class BaseCache(InDatabase):
    """The base of the caches. A key is `(namespace, text)`, and each task has one namespace."""

    def get(self, keys: Iterable[FullKey]) -> dict[FullKey, Any]:
        """A copy of each value that is there, has not expired and can be loaded."""
        return blocking(self._get, keys)

    async def aget(self, keys: Iterable[FullKey]) -> dict[FullKey, Any]:
        return await awaiting(self._get, keys)

    def set(self, entries: Entries, /) -> None:
        """Store `{key: (value, ttl)}`. A `ttl` of None never runs out."""
        blocking(self._set, entries)

    async def aset(self, entries: Entries, /) -> None:
        await awaiting(self._set, entries)

    def clear(self, namespaces: Iterable[Namespace] | None = None) -> None:
        """Forget everything, or all in these namespaces."""
        blocking(self._clear, namespaces)

    async def aclear(self, namespaces: Iterable[Namespace] | None = None) -> None:
        await awaiting(self._clear, namespaces)

    def __flowfn_key__(self) -> None:
        return None

    async def _get(self, host: Host, keys: Iterable[FullKey]) -> dict[FullKey, Any]:
        wanted, now = list(keys), clock.current.now()
        found = await host.read(self._saver, lambda tables: cache_entries.get(tables, wanted, now))
        values = {}
        for key, data in found.items():
            try:
                values[key] = self._codec.load(data, seal(b"cache", *key))
            except SerializationError as error:
                log.warning("A cached value of %s is passed over: %s.", ".".join(key[0]), error)
        return values

    async def _set(self, host: Host, entries: Entries) -> None:
        now, rows = clock.current.now(), []
        for key, (value, ttl) in entries.items():
            data = self._codec.dump(value, seal(b"cache", *key))
            rows.append((key, data, None if ttl is None else now + to_seconds(ttl, "ttl")))
        await commit(host, self._saver, lambda tables: cache_entries.put(tables, rows, now))

    async def _clear(self, host: Host, namespaces: Iterable[Namespace] | None) -> None:
        chosen = None if namespaces is None else list(namespaces)
        await commit(host, self._saver, lambda tables: cache_entries.clear(tables, chosen))


class DatabaseCache(BaseCache):
    """A cache in a checkpointer's database, with that checkpointer's serializer and secret."""


class InMemoryCache(BaseCache):
    """A cache that lasts as long as this object."""

    def __init__(self) -> None:
        super().__init__(InMemorySaver())


class SqliteCache(BaseCache):
    """A cache in a SQLite file, which may be the checkpointer's."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"SqliteCache takes a path, such as 'runs.db', not {path!r}.")
        super().__init__(path)


def check_cache(cache: object) -> BaseCache:
    if not isinstance(cache, BaseCache):
        raise UsageError(
            "cache= takes one of flowfn's caches, such as InMemoryCache() or "
            f"SqliteCache('runs.db'), not {cache!r}."
        )
    return cache


class PostgresCache(BaseCache):
    """A cache in PostgreSQL. See `PostgresSaver` for the options.

    For a serializer or a secret, write `DatabaseCache(PostgresSaver(url, secret=...))`.
    """

    def __init__(self, database: Database, *, schema: str | None = None) -> None:
        super().__init__(PostgresSaver(database, schema=schema))
