"""The stores, which keep their items in a checkpointer's database."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Mapping
from datetime import timedelta
from functools import partial
from itertools import takewhile
from typing import Any

from flowfn._checkpointers.base import Closing, InMemorySaver
from flowfn._checkpointers.opening import CheckpointerLike, InDatabase
from flowfn._checkpointers.postgres import Database, PostgresSaver
from flowfn._codec.codec import Codec
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, commit, only_replaying
from flowfn._model import clock
from flowfn._model.errors import SerializationError, UsageError
from flowfn._model.options import NOTHING, check_counts
from flowfn._model.outcome import to_datetime
from flowfn._savers import store_items
from flowfn._savers.namespaces import Namespace, seal
from flowfn._savers.store_items import Row
from flowfn._store.base import BaseStore, Fields, InvalidNamespaceError, Item, Minutes, SearchItem
from flowfn._store.filters import starts_with, to_test
from flowfn._store.ranking import Index
from flowfn._store.searching import Search
from flowfn._store.shortlists import Shortlists

# LangGraph's. Only the first two have an effect, as expired items are never returned.
_TTL_OPTIONS = ("default_ttl", "refresh_on_read", "omit_expired", "sweep_interval_minutes")

Options = Mapping[str, Any] | None


class DatabaseStore(BaseStore, InDatabase, Closing):
    """A store in a checkpointer's database, with that checkpointer's serializer and secret.

    Args:
        index: `{"embed": function or Embeddings, "fields": [...]}`, to rank searches by a query.
        ttl: `{"default_ttl": minutes, "refresh_on_read": True}`.
    """

    def __init__(
        self, checkpointer: CheckpointerLike, *, index: Options = None, ttl: Options = None
    ) -> None:
        super().__init__(checkpointer)
        if not isinstance(ttl, Mapping | None) or set(ttl or ()).difference(_TTL_OPTIONS):
            raise UsageError(f'ttl= on a store takes {{"default_ttl": minutes}}, not {ttl!r}.')
        self._index = None if index is None else Index(index)
        self._default_ttl = _to_seconds((ttl or {}).get("default_ttl"))
        self._refresh_on_read = (ttl or {}).get("refresh_on_read", True)
        self._shortlists = Shortlists(self._saver, partial(_load, self._codec))

    def _call(self, method: str, /, *args: Any, **options: Any) -> Any:
        return blocking(getattr(self, "_" + method), *args, **options)

    async def _acall(self, method: str, /, *args: Any, **options: Any) -> Any:
        return await awaiting(getattr(self, "_" + method), *args, **options)

    def sweep_ttl(self) -> int:
        """Remove the expired items now, and return how many. Each `put` does so too."""
        return blocking(self._sweep_ttl)

    async def asweep_ttl(self) -> int:
        return await awaiting(self._sweep_ttl)

    # What each method does, written once for sync and async callers.

    async def _put(
        self,
        host: Host,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any] | None,
        *,
        index: Fields,
        ttl: Minutes = NOTHING,
    ) -> None:
        namespace, key = _writable(namespace), str(key)
        if value is None:
            await self._delete(host, namespace, key)
            return
        if not isinstance(value, Mapping):
            raise UsageError(
                f"A store's values are dicts, not {type(value).__name__}. Put {{'text': value}}."
            )
        seconds = self._default_ttl if ttl is NOTHING else _to_seconds(ttl)
        try:
            data = self._codec.dump(dict(value), seal(b"store", namespace, key))
        except SerializationError as error:
            raise SerializationError(f"The item {key!r} in {namespace!r}: {error}.") from error
        vectors = None if self._index is None else await self._index.vectors(host, value, index)
        now = clock.current.now()
        row = Row(0, namespace, key, now, now, seconds, data, vectors)
        await commit(host, self._saver, lambda tables: store_items.put(tables, row))

    async def _get(
        self, host: Host, namespace: Namespace, key: str, *, refresh_ttl: bool | None
    ) -> Item | None:
        place, now = (_labels(namespace), str(key)), clock.current.now()
        row = await host.read(self._saver, lambda tables: store_items.get(tables, *place, now))
        if row is None:
            return None
        await self._refresh(host, [row], refresh_ttl)
        return Item(**self._item_fields(row))

    async def _delete(self, host: Host, namespace: Namespace, key: str) -> None:
        place = _labels(namespace), str(key)
        await commit(host, self._saver, lambda tables: store_items.delete(tables, *place))

    async def _search(
        self,
        host: Host,
        prefix: Namespace,
        *,
        query: str | None,
        filter: Mapping[str, Any] | None,
        limit: int,
        offset: int,
        refresh_ttl: bool | None,
    ) -> list[SearchItem]:
        check_counts(limit=limit, offset=offset)
        if not isinstance(filter, Mapping | None):
            raise UsageError(f"filter= takes a dict, such as {{'kind': 'note'}}, not {filter!r}.")
        prefix, test = _labels(prefix), to_test(filter)
        search = Search(
            host,
            self._saver,
            self._shortlists,
            prefix,
            filter or {},
            passes=lambda row: test(self._value(row)),
            query=await self._index.query(host, query) if query and self._index else None,
            count=offset + limit,
            now=clock.current.now(),
        )
        found = (await search.best())[offset:]
        await self._refresh(host, [row for row, _ in found], refresh_ttl)
        return [SearchItem(**self._item_fields(row), score=nearness) for row, nearness in found]

    async def _list_namespaces(
        self,
        host: Host,
        *,
        prefix: Namespace | None,
        suffix: Namespace | None,
        max_depth: int | None,
        limit: int,
        offset: int,
    ) -> list[Namespace]:
        check_counts(limit=limit, offset=offset, max_depth=max_depth or 0)
        prefix, suffix = _labels(prefix or ()), _labels(suffix or ())
        known = tuple(takewhile(lambda label: label != "*", prefix))
        matches = {
            namespace[:max_depth]
            for namespace in await self._namespaces(host, known)
            if starts_with(namespace, prefix) and starts_with(namespace[::-1], suffix[::-1])
        }
        return sorted(matches)[offset : offset + limit]

    async def _sweep_ttl(self, host: Host) -> int:
        now = clock.current.now()
        return await commit(host, self._saver, lambda tables: store_items.sweep(tables, now))

    async def _namespaces(self, host: Host, prefix: Namespace) -> list[Namespace]:
        read = partial(store_items.namespaces, prefix=prefix, now=clock.current.now())
        return await host.read(self._saver, read)

    async def _refresh(self, host: Host, rows: list[Row], wanted: bool | None) -> None:
        ids, now = [row.id for row in rows if row.ttl is not None], clock.current.now()
        is_wanted = self._refresh_on_read if wanted is None else wanted
        if ids and is_wanted and not only_replaying.get():
            await commit(host, self._saver, lambda tables: store_items.refresh(tables, ids, now))

    def _value(self, row: Row) -> Any:
        return _load(self._codec, row)

    def _item_fields(self, row: Row) -> dict[str, Any]:
        times = {"created_at": to_datetime(row.created), "updated_at": to_datetime(row.updated)}
        return {"namespace": row.namespace, "key": row.key, "value": self._value(row), **times}


def _load(codec: Codec, row: Row) -> Any:
    try:
        return codec.load(row.value, seal(b"store", row.namespace, row.key))
    except SerializationError as error:
        raise SerializationError(
            f"The item {row.key!r} in {row.namespace!r}: {error}. Put it again, or delete it."
        ) from error


def _labels(namespace: Namespace) -> Namespace:
    is_sequence = isinstance(namespace, tuple | list)
    if not is_sequence or not all(isinstance(label, str) for label in namespace):
        raise InvalidNamespaceError(
            f"A namespace is a tuple of text, such as ('users', '17') or ('notes',), not "
            f"{namespace!r}."
        )
    return tuple(namespace)


def _writable(namespace: Namespace) -> Namespace:
    labels = _labels(namespace)
    if not labels or not all(labels):
        raise InvalidNamespaceError(
            f"A namespace needs at least one label, and none may be empty, but it is {labels!r}."
        )
    return labels


def _to_seconds(ttl: Minutes) -> float | None:
    if ttl is None:
        return None
    try:
        return clock.to_seconds(ttl, "ttl") * (1 if isinstance(ttl, timedelta) else 60)
    except UsageError:
        raise UsageError(
            f"A store's ttl is minutes or a timedelta, finite and not negative, not {ttl!r}."
        ) from None


class InMemoryStore(DatabaseStore):
    """A store that lasts as long as this object. The options are those of `DatabaseStore`."""

    def __init__(self, *, index: Options = None, ttl: Options = None) -> None:
        super().__init__(InMemorySaver(), index=index, ttl=ttl)


class SqliteStore(DatabaseStore):
    """A store in a SQLite file, which may be the checkpointer's. See `DatabaseStore`."""

    def __init__(
        self, path: str | os.PathLike[str], *, index: Options = None, ttl: Options = None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"SqliteStore takes a path, such as 'runs.db', not {path!r}.")
        super().__init__(path, index=index, ttl=ttl)

    @classmethod
    def from_conn_string(
        cls, conn_string: str, *, index: Options = None, ttl: Options = None
    ) -> SqliteStore:
        """LangGraph's way to make one."""
        return cls(conn_string, index=index, ttl=ttl)

    def setup(self) -> None:
        """LangGraph's programs call this. The tables are made at first use, so it does nothing."""


class PostgresStore(DatabaseStore):
    """A store in PostgreSQL. See `PostgresSaver` and `DatabaseStore` for the options.

    For a serializer or a secret, write `DatabaseStore(PostgresSaver(url, secret=...))`.
    """

    def __init__(
        self,
        database: Database,
        *,
        schema: str | None = None,
        index: Options = None,
        ttl: Options = None,
    ) -> None:
        super().__init__(PostgresSaver(database, schema=schema), index=index, ttl=ttl)

    @classmethod
    def from_conn_string(
        cls, conn_string: str, *, index: Options = None, ttl: Options = None
    ) -> PostgresStore:
        """LangGraph's way to make one."""
        return cls(conn_string, index=index, ttl=ttl)

    def setup(self) -> Awaitable[None]:
        """Make or migrate the tables now, awaited or not. Otherwise the first write does."""
        return self._checkpointer.setup()


AsyncPostgresStore = PostgresStore  # LangGraph's name for it.
