"""Where a store's items are kept."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Mapping
from typing import Any

from flowfn._checkpointers.base import Closing, InMemorySaver
from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._checkpointers.postgres import Database, PostgresSaver
from flowfn._hosts.calling import awaiting, blocking
from flowfn._model.errors import UsageError
from flowfn._store.base import BaseStore
from flowfn._store.operations import StoreOperations

Options = Mapping[str, Any] | None


class DatabaseStore(BaseStore, Closing):
    """A store in a checkpointer's database, with that checkpointer's serializer and secret.

    Args:
        index: `{"embed": function or Embeddings, "fields": [...]}`, to rank searches by a query.
        ttl: `{"default_ttl": minutes, "refresh_on_read": True}`.
    """

    def __init__(
        self, checkpointer: CheckpointerLike, *, index: Options = None, ttl: Options = None
    ) -> None:
        self._checkpointer = to_checkpointer(checkpointer)
        self._operations = StoreOperations(self._checkpointer, index, ttl)

    def _call(self, method: str, /, *args: Any, **options: Any) -> Any:
        return blocking(getattr(self._operations, method), *args, **options)

    async def _acall(self, method: str, /, *args: Any, **options: Any) -> Any:
        return await awaiting(getattr(self._operations, method), *args, **options)

    def sweep_ttl(self) -> int:
        """Remove the expired items now, and return how many. Each `put` does so too."""
        return blocking(self._operations.sweep_ttl)

    async def asweep_ttl(self) -> int:
        return await awaiting(self._operations.sweep_ttl)

    def close(self) -> None:
        """Close its connections now. They open again if it is used again."""
        self._checkpointer.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self._checkpointer!r}>"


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
