"""`connection=`: a thread's operation as a part of the caller's own transaction."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from flowfn._hosts.calling import in_background
from flowfn._lowlevel import Host, running_step
from flowfn._model.errors import ThreadConflict, UsageError
from flowfn._model.resources import FLOW
from flowfn._model.typevars import T
from flowfn._savers.migration import migrate
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.sqlite import SQLITE, SqliteFile
from flowfn._savers.tables import Tables
from flowfn._transactions.ledger import NO_TABLE
from flowfn._transactions.links import (
    AlchemyLink,
    Link,
    PsycopgLink,
    SqliteLink,
    code_of,
    done,
    is_from,
)

_KINDS = {
    "sqlite3": ("Connection", SqliteLink),
    "aiosqlite": ("Connection", SqliteLink),
    "psycopg": ("Connection AsyncConnection", PsycopgLink),
    "sqlalchemy": ("Connection", AlchemyLink),
    "sqlalchemy.ext.asyncio": ("AsyncConnection", AlchemyLink),
}
_SESSIONS = {
    "sqlalchemy.orm": "Session scoped_session",
    "sqlalchemy.ext.asyncio": "AsyncSession async_scoped_session",
}
# No two servers start in the same microsecond, and any role may ask.
_WHICH_DATABASE = (
    "SELECT current_database()::text || ' ' || "
    "to_char(pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')"
)
_NEWEST_RUN = "SELECT max(id) FROM flowfn_runs WHERE thread = ?"

_databases: WeakKeyDictionary[Saver, str] = WeakKeyDictionary()


class _Callers:
    """The caller's connection, as a `Connection` of the saver's."""

    def __init__(self, link: Link, schema: str | None) -> None:
        self._link, self._schema, self.dialect = link, schema, SQLITE
        if schema is not None:
            from flowfn._savers.postgres.dialect import dialect_of

            self.dialect = dialect_of(schema)

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        return await self._link.rows(*self._translated(sql, parameters))

    async def change(self, sql: str, parameters: Any = ()) -> int:
        return await self._link.change(*self._translated(sql, parameters))

    def _translated(self, sql: str, parameters: Any) -> tuple[str, Any]:
        if self._schema is None:
            return sql, parameters
        from flowfn._savers.postgres.dialect import translate
        from flowfn._savers.postgres.statements import storable

        return translate(sql, self._schema).decode(), storable(parameters)


def check_connection(given: object) -> None:
    if (step := running_step()) is not None and (step.spec.tag == FLOW or step.spec.is_branch):
        raise UsageError(
            "A flow's own body cannot use connection=, as it runs again at every resume. Move this "
            "into a task with transaction=, and pass connection=current_transaction()."
        )
    kinds = [*((module, names) for module, (names, _) in _KINDS.items()), *_SESSIONS.items()]
    if not (_is_djangos(given) or any(is_from(module, given, names) for module, names in kinds)):
        raise _unknown(given)


async def write(
    host: Host, given: Any, saver: Saver, thread: str, transaction: Transaction[T]
) -> T:
    """Run one of the saver's transactions within the caller's. One that raises is undone alone."""
    check_connection(given)
    link = await _link_to(host, given)
    schema = getattr(saver, "schema", None)
    if not (isinstance(saver, SqliteFile) if link.is_sqlite else schema is not None):
        raise _other_database(saver)
    if not await link.join():
        raise UsageError(
            "connection= has no transaction to join: it is in autocommit mode. Begin one first, or "
            "open the thread without connection=."
        )
    tables = Tables(_Callers(link, schema))
    await link.run("SAVEPOINT flowfn_thread")
    try:
        if isinstance(saver, SqliteFile):
            await _prepare_sqlite(saver, tables)
        else:
            await _prepare_postgres(host, saver, tables, thread)
        value = await transaction(await saver.writable(tables))
    except BaseException:
        with suppress(Exception):  # The fault may have ended the whole transaction.
            await link.run("ROLLBACK TO SAVEPOINT flowfn_thread")
            await link.run("RELEASE SAVEPOINT flowfn_thread")
        raise
    await link.run("RELEASE SAVEPOINT flowfn_thread")
    return value


def _is_djangos(given: object) -> bool:
    return is_from("django.db.backends.base.base", given, "BaseDatabaseWrapper") or is_from(
        "django.utils.connection", given, "ConnectionProxy"
    )


async def _link_to(host: Host, given: Any) -> Link:
    is_async = is_from("sqlalchemy.ext.asyncio", given, _SESSIONS["sqlalchemy.ext.asyncio"])
    if _is_djangos(given):
        given.ensure_connection()
        given = given.connection
    elif any(is_from(module, given, names) for module, names in _SESSIONS.items()):
        _check_host(host, given, is_async)
        given = await done(given.connection())
    for module, (names, kind) in _KINDS.items():
        if is_from(module, given, names):
            link: Link = kind(given)
            _check_host(host, given, link.is_async)
            return link
    raise _unknown(given)


def _check_host(host: Host, given: object, is_async: bool) -> None:
    if is_async and host.loop is None:
        raise UsageError(
            f"The {type(given).__name__} of connection= is async. Await aenqueue(), asend() or "
            "aanswer()."
        )


async def _prepare_sqlite(saver: SqliteFile, tables: Tables) -> None:
    path = (await tables.rows("PRAGMA database_list"))[0][2]
    if os.path.realpath(path) != os.path.realpath(saver.path):
        raise _other_database(saver)
    try:  # A transaction that has read first cannot wait for the lock.
        await tables.change("DELETE FROM flowfn_meta WHERE 0")
    except Exception as fault:
        if not code_of(fault).startswith(NO_TABLE):
            raise
    await migrate(tables, saver.description)  # The saver's own connection is locked out.


async def _prepare_postgres(host: Host, saver: Saver, tables: Tables, thread: str) -> None:
    query = f"{_WHICH_DATABASE}, current_setting('transaction_isolation')"
    [(database, isolation)] = await tables.rows(query)
    if _databases.get(saver) != database:  # It is the first time, or the server has restarted.
        if await host.read(saver, partial(_only_value, _WHICH_DATABASE, [])) != database:
            raise _other_database(saver)
        await host.wait(migrated := in_background(saver.set_up), shield=True)
        migrated.result()
        _databases[saver] = database
    if isolation in ("repeatable read", "serializable"):
        # The server objects to a run that has changed since the snapshot, but not to a new one.
        await tables.lock(thread)
        newest = await host.read(saver, partial(_only_value, _NEWEST_RUN, [thread]))
        if newest is not None and await tables.run(newest) is None:
            raise ThreadConflict(
                f"Thread {thread!r} has got a run that this transaction cannot see, as it is "
                f"{isolation.upper()}. Roll it back, and try it again."
            )


async def _only_value(query: str, parameters: list[Any], tables: Tables) -> Any:
    return (await tables.rows(query, parameters))[0][0]


def _unknown(given: object) -> UsageError:
    return UsageError(
        "connection= takes a connection of sqlite3, aiosqlite, psycopg 3 or Django, or a "
        f"SQLAlchemy Connection or Session, not this {type(given).__name__}."
    )


def _other_database(saver: Saver) -> UsageError:
    return UsageError(
        f"{saver.description} is not the database that connection= leads to, so no transaction "
        "can span both. Keep the flow's runs in that database, or open the thread without "
        "connection=."
    )
