"""What `transaction=` takes: for each kind, how to begin a transaction and how to commit it."""

from __future__ import annotations

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from flowfn._model.errors import UsageError
from flowfn._transactions.links import (
    AlchemyLink,
    Link,
    PsycopgLink,
    SqliteLink,
    check_dialect,
    done,
    is_from,
)


@dataclass
class Open:
    """A transaction that has begun."""

    link: Link
    given: Any
    """The connection or session that the body gets."""
    commit: Callable[[], Awaitable[None]]
    flush: Callable[[], Any] = lambda: None
    may_commit: bool = True
    has_refused_commit: bool = False

    def allows_commit(self) -> bool:
        self.has_refused_commit |= not self.may_commit
        return self.may_commit


class Database(ABC):
    is_async: bool

    @property
    def file(self) -> str | None:
        """The real path, if it is SQLite's. That is empty for a database in memory."""
        return None

    @abstractmethod
    async def begin(self, stack: AsyncExitStack) -> Open:
        """Leaving the stack rolls back what was not committed, and gives the connection up."""


async def _quietly(clean_up: Callable[[], Any]) -> None:
    """A fault in cleaning up would hide how the transaction ended."""
    with suppress(Exception):
        await done(clean_up())


class _SqlitePath(Database):
    def __init__(self, path: str, is_async: bool) -> None:
        self._path, self.is_async = os.path.abspath(os.path.expanduser(path)), is_async

    @property
    def file(self) -> str:
        return os.path.realpath(self._path)

    async def begin(self, stack: AsyncExitStack) -> Open:
        connect: Any = sqlite3.connect
        if self.is_async:
            from aiosqlite import connect
        raw = await done(connect(self._path, check_same_thread=False))
        stack.push_async_callback(_quietly, raw.close)
        stack.push_async_callback(_quietly, raw.rollback)  # An open cursor would outlive `close`.
        opened = Open(SqliteLink(raw), raw, lambda: done(raw.commit()))

        def authorize(action: int, verb: str | None, *_: object) -> int:
            is_commit = action == sqlite3.SQLITE_TRANSACTION and verb == "COMMIT"
            is_refused = is_commit and not opened.allows_commit()
            return sqlite3.SQLITE_DENY if is_refused else sqlite3.SQLITE_OK

        await opened.link.run("BEGIN IMMEDIATE")
        await done(raw.set_authorizer(authorize))
        return opened


class _PsycopgPool(Database):
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self.is_async = is_from("psycopg_pool", pool, "AsyncConnectionPool")

    async def begin(self, stack: AsyncExitStack) -> Open:
        raw = await done(self._pool.getconn())
        stack.push_async_callback(_quietly, partial(self._pool.putconn, raw))
        # In such a block, psycopg itself refuses commit() and rollback().
        block, manager = AsyncExitStack(), raw.transaction(force_rollback=True)
        enter = block.enter_async_context if self.is_async else block.enter_context
        transaction = await done(enter(manager))
        stack.push_async_callback(_quietly, block.aclose)

        async def commit() -> None:
            transaction.force_rollback = False
            await block.aclose()

        return Open(PsycopgLink(raw), raw, commit)


class _Alchemy(Database):
    """An engine, or a `sessionmaker` that is bound to one by the time that it is used."""

    def __init__(self, given: Any, is_async: bool) -> None:
        self._given, self.is_async = given, is_async
        self._makes_sessions = callable(given)
        if not self._makes_sessions:
            check_dialect(given.dialect)

    @property
    def _engine(self) -> Any:
        if not self._makes_sessions:
            return self._given
        engine = self._given.kw.get("bind")
        if self._given.kw.get("binds") or not hasattr(engine, "connect"):
            raise UsageError(
                "transaction= needs a sessionmaker that is bound to one engine, as in "
                "sessionmaker(engine), since a transaction spans only one database."
            )
        return engine

    @property
    def file(self) -> str | None:
        if self._engine.dialect.name != "sqlite":
            return None
        path = (self._engine.url.database or "").removeprefix("file:").removeprefix(":memory:")
        return path and os.path.realpath(path)

    async def begin(self, stack: AsyncExitStack) -> Open:
        from sqlalchemy import event

        owner = connection = await done(self._engine.connect())
        stack.push_async_callback(_quietly, connection.close)
        link = AlchemyLink(connection)
        if not link.is_sqlite and link.commits_at_once:  # The pool undoes this.
            await done(connection.execution_options(isolation_level="READ COMMITTED"))
        if self._makes_sessions:  # Rows that the body returns must stay readable.
            owner = self._given(bind=connection, expire_on_commit=False)
            stack.push_async_callback(_quietly, owner.close)
        await done(owner.connection() if self._makes_sessions else owner.begin())
        # Its driver may be in a mode in which it neither begins nor ends a transaction.
        driver = link.driver if link.is_sqlite and not link.driver.in_transaction else None

        async def end_on_driver(sql: str) -> None:
            if driver is not None and driver.in_transaction:
                await SqliteLink(driver).run(sql)

        async def commit() -> None:
            await done(owner.commit())
            await end_on_driver("COMMIT")

        async def clean_up() -> None:
            if opened.has_refused_commit:  # SQLAlchemy takes the transaction for ended.
                await done(connection.invalidate())
            elif not link.sync.closed:
                await end_on_driver("ROLLBACK")

        def check_commit(_: object) -> None:
            if not opened.allows_commit():
                raise UsageError("A task with transaction= must leave the commit to flowfn.")

        opened = Open(link, owner, commit, getattr(owner, "flush", Open.flush))
        stack.push_async_callback(_quietly, clean_up)
        event.listen(link.sync, "commit", check_commit)
        if driver is not None:
            await link.run("BEGIN IMMEDIATE")
        return opened


def to_database(given: Any, *, is_async: bool) -> Database:
    """`is_async` says which driver a path gets."""
    if isinstance(given, str | os.PathLike):
        path = os.fspath(given)
        if not isinstance(path, str) or path in ("", ":memory:") or "://" in path:
            raise UsageError(
                "transaction= takes text only as the path of a SQLite file. For a URL, pass "
                "sqlalchemy.create_engine(url) or psycopg_pool.ConnectionPool(url)."
            )
        return _SqlitePath(path, is_async)
    if is_from("psycopg_pool", given, "ConnectionPool AsyncConnectionPool"):
        return _PsycopgPool(given)
    if is_from("sqlalchemy", given, "Engine") or is_from("sqlalchemy.orm", given, "sessionmaker"):
        return _Alchemy(given, is_async=False)
    if is_from("sqlalchemy.ext.asyncio", given, "AsyncEngine async_sessionmaker"):
        return _Alchemy(given, is_async=True)
    raise UsageError(
        "transaction= takes something that makes connections: a SQLAlchemy Engine or "
        "sessionmaker, a psycopg pool, or the path of a SQLite file. It cannot use this "
        f"{type(given).__name__}."
    )
