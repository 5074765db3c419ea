"""Run flowfn's SQL on a connection of the application's.

Each library has one adapter for its sync and its async connections, whose methods have the same
names. No library is imported unless the application has done so.
"""

from __future__ import annotations

import inspect
import itertools
import re
import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from flowfn._model.errors import UsageError

_PIECES = re.compile(r"""'[^']*'|"[^"]*"|\?|\$\d+""")
_MARKS = {"qmark": "?", "numeric_dollar": "${}", "format": "%s", "pyformat": "%s"}

Reply = tuple[list[Any], int]
"""A statement's rows, and how many it changed."""


async def done(result: Any) -> Any:
    """The result of a call that a sync driver has made, or an async one has yet to make."""
    return await result if inspect.isawaitable(result) else result


def is_from(module: str, given: object, names: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and any(
        isinstance(given, getattr(library, n)) for n in names.split()
    )


def code_of(fault: Exception) -> str:
    """PostgreSQL's code for an error, or SQLite's text."""
    cause = getattr(fault, "orig", None) or fault
    if isinstance(cause, sqlite3.Error):
        return str(cause)
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""


@lru_cache(maxsize=256)
def _restyled(sql: str, style: str) -> str:
    """With its parameters, which come in order, written in a driver's `paramstyle`."""
    mark, numbers = _MARKS[style], itertools.count(1)
    escaped = sql.replace("%", "%%") if mark == "%s" else sql
    return _PIECES.sub(lambda p: p[0] if p[0][0] in "'\"" else mark.format(next(numbers)), escaped)


class Link(ABC):
    """A connection of the application's. Its row factory and other settings stay as they are."""

    is_sqlite: bool
    is_async: bool

    @abstractmethod
    async def run(self, sql: str, parameters: Sequence[Any] = ()) -> Reply: ...

    @abstractmethod
    async def join(self) -> bool:
        """Enter its transaction, as a write would. False if it would commit that write at once."""

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        return (await self.run(sql, parameters))[0]

    async def change(self, sql: str, parameters: Any = ()) -> int:
        return (await self.run(sql, parameters))[1]


class SqliteLink(Link):
    """A connection of sqlite3's or aiosqlite's."""

    is_sqlite = True

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.is_async = not isinstance(raw, sqlite3.Connection)

    async def run(self, sql: str, parameters: Sequence[Any] = ()) -> Reply:
        cursor = await done(self._raw.cursor())
        cursor.row_factory = None
        text_factory, self._raw.text_factory = self._raw.text_factory, str
        try:
            await done(cursor.execute(sql, parameters))
            return list(await done(cursor.fetchall())), cursor.rowcount
        finally:
            self._raw.text_factory = text_factory
            await done(cursor.close())

    async def join(self) -> bool:
        raw = self._raw
        if raw.in_transaction:
            return True
        if raw.isolation_level is None:
            return False
        # aiosqlite does not show `autocommit=True`, under which rollback() does nothing.
        await self.run("BEGIN")
        await done(raw.rollback())
        is_manual = not raw.in_transaction
        # sqlite3 begins only before a write, so a savepoint would be a transaction of its own.
        await self.run("BEGIN IMMEDIATE" if is_manual else "ROLLBACK")
        return is_manual


class PsycopgLink(Link):
    is_sqlite = False

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.is_async = is_from("psycopg", raw, "AsyncConnection")

    async def run(self, sql: str, parameters: Sequence[Any] = ()) -> Reply:
        from psycopg import AsyncRawCursor, RawCursor
        from psycopg.rows import tuple_row

        kind: Any = AsyncRawCursor if self.is_async else RawCursor
        cursor = kind(self._raw, row_factory=tuple_row)
        try:
            query = _restyled(sql, "numeric_dollar")
            await done(cursor.execute(query, parameters or None, prepare=False))
            return await done(cursor.fetchall()) if cursor.description else [], cursor.rowcount
        finally:
            await done(cursor.close())

    async def join(self) -> bool:
        if self._raw.pgconn.pipeline_status:
            raise UsageError("connection= is in pipeline mode. Make this call outside that block.")
        return not self._raw.autocommit or self._raw.info.transaction_status.name != "IDLE"


class AlchemyLink(Link):
    """A `Connection` or an `AsyncConnection` of SQLAlchemy's, on any driver."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.sync = getattr(connection, "sync_connection", connection)
        self.is_async = self.sync is not connection
        self.is_sqlite = check_dialect(connection.dialect) == "sqlite"

    @property
    def driver(self) -> Any:
        return self.sync.connection.driver_connection

    @property
    def commits_at_once(self) -> bool:
        """Whether a PostgreSQL driver is in autocommit mode, however that was asked for."""
        return getattr(self.sync.connection.dbapi_connection, "autocommit", False) is True

    async def run(self, sql: str, parameters: Sequence[Any] = ()) -> Reply:
        if parameters:
            sql = _restyled(sql, self._connection.dialect.paramstyle)
        options = {"no_parameters": not parameters, "stream_results": False}
        result = await done(self._connection.exec_driver_sql(sql, tuple(parameters), options))
        if not result.returns_rows:
            return [], result.rowcount
        rows = [tuple(bytes(x) if type(x) is memoryview else x for x in row) for row in result]
        return rows, len(rows)

    async def join(self) -> bool:
        if self.is_sqlite:
            if not self._connection.in_transaction():
                await done(self._connection.begin())  # A listener may send the BEGIN.
            return await SqliteLink(self.driver).join()
        return not self.commits_at_once


def check_dialect(dialect: Any) -> str:
    if dialect.name not in ("sqlite", "postgresql") or dialect.paramstyle not in _MARKS:
        raise UsageError(
            f"flowfn joins transactions on SQLite and PostgreSQL, not on {dialect.name} with "
            f"parameters in the style {dialect.paramstyle!r}. Use current_step().id as a unique "
            "key in a table of your own."
        )
    return str(dialect.name)
