"""The checkpointer on PostgreSQL. It imports psycopg only when one is made."""

from __future__ import annotations

import sys
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeAlias

from flowfn._checkpointers.base import LEASE_SECONDS, MAX_VALUE_BYTES, Checkpointer, Keys
from flowfn._codec.codec import Codec
from flowfn._codec.serializers import Serializer
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.extras import how_to_install

if TYPE_CHECKING:
    from psycopg import BaseConnection
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

    from flowfn._savers.postgres.connections import Connections

Database: TypeAlias = "str | ConnectionPool[Any] | AsyncConnectionPool[Any] | BaseConnection[Any]"


class PostgresSaver(Checkpointer):
    """Keeps runs in PostgreSQL, which processes on any number of machines may share.

    Args:
        database: A URL, or your own psycopg `ConnectionPool`. A connection or an async pool stands
            for its address, and is itself left alone.
        schema: Where the tables are. The default is the URL's `?schema=`, or else "public".
        timeout: How long to wait for a server that has gone away, or for a lock.

    The other options are those of `SqliteSaver`.
    """

    def __init__(
        self,
        database: Database,
        *,
        schema: str | None = None,
        serializer: Serializer | None = None,
        secret: str | bytes | None = None,
        encrypt: Keys | None = None,
        max_value_bytes: int = MAX_VALUE_BYTES,
        lease: Duration = LEASE_SECONDS,
        timeout: Duration = 60.0,
    ) -> None:
        try:
            from psycopg import RawCursor  # noqa: F401
        except ImportError as error:
            raise UsageError(
                f"PostgreSQL needs psycopg 3.2 or later. {how_to_install('postgres')}"
            ) from error
        from flowfn._savers.postgres.driver import Postgres

        timeout = to_seconds(timeout, "timeout=")
        connections, where = _connections_to(database, schema, timeout)
        self.schema = connections.schema
        self._shown = f"{where}, schema={self.schema!r}"
        description = f"{where} (schema {self.schema!r})"
        self._postgres = Postgres(connections, description, timeout, to_seconds(lease, "lease="))
        codec = Codec(serializer, secret=secret, max_bytes=max_value_bytes)
        super().__init__(self._postgres, codec, lease, encrypt)

    @classmethod
    def from_conn_string(cls, conn_string: str, *, pipeline: bool = False) -> PostgresSaver:
        """LangGraph's way to write `PostgresSaver(url)`. `pipeline` changes nothing."""
        return cls(conn_string)

    def setup(self) -> Awaitable[None]:
        """Make or migrate the tables now, awaited or not. Otherwise the first write does."""
        self._saver.set_up()
        return super().setup()

    def __repr__(self) -> str:
        return f"PostgresSaver({self._shown})"


def _connections_to(database: Any, schema: str | None, timeout: float) -> tuple[Connections, str]:
    """With a name for them that holds no password."""
    from psycopg import BaseConnection

    from flowfn._savers.postgres.address import Address
    from flowfn._savers.postgres.connections import OwnConnections, PoolConnections
    from flowfn._savers.postgres.dialect import choose_schema

    pools = sys.modules.get("psycopg_pool")
    if pools and isinstance(database, pools.ConnectionPool):
        connections = PoolConnections(database, choose_schema(schema), timeout)
        return connections, f"<pool {database.name!r}>"
    if isinstance(database, str) and database:
        address = Address.parse(database)
    elif isinstance(database, BaseConnection):
        if database.closed:
            raise UsageError("PostgresSaver was given a connection that is closed. Give it a URL.")
        address = Address.of(database)
    elif pools and isinstance(database, pools.AsyncConnectionPool) and _is_fixed(database):
        address = Address.parse(database.conninfo, database.kwargs)
    else:
        raise UsageError(
            "PostgresSaver takes a URL such as 'postgresql://user@host/database', or a psycopg "
            f"ConnectionPool, not this {type(database).__name__}."
        )
    return OwnConnections(address, choose_schema(schema, address.schema)), repr(str(address))


def _is_fixed(pool: AsyncConnectionPool[Any]) -> bool:
    return not callable(pool.conninfo) and not callable(pool.kwargs)


AsyncPostgresSaver = PostgresSaver  # LangGraph's name for it.
