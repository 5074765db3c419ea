"""Bring a database up to this version's format, or read it as if that had been done."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, NamedTuple

from flowfn._model.errors import StorageError
from flowfn._model.records import FORMAT
from flowfn._savers.schema import FIRST_TABLES, MIGRATION, Connection, Dialect, columns

_TABLE_READ = r"\b(FROM|JOIN) (flowfn_\w+)(?: AS (\w+))?"
_TABLE_MADE = r"\s*CREATE TABLE (\w+)"


class Version(NamedTuple):
    """What a database says of itself in flowfn_meta."""

    format: int
    applied: int = 0
    """How many of the migration's statements it has had."""


LATEST = Version(FORMAT, len(MIGRATION))


async def version_of(connection: Connection, where: str) -> Version | None:
    """A database's version, or None if it has no tables. One newer than this code is refused."""
    if not await connection.rows(connection.dialect.has_meta):
        return None
    found = [Version(*row[:2]) for row in await connection.rows("SELECT * FROM flowfn_meta")]
    if len(found) != 1 or not Version(1) <= found[0] <= LATEST:
        formats = ", ".join(str(each.format) for each in found) or "none"
        raise StorageError(
            f"{where} has storage format {formats}, in a form that this flowfn does not know. "
            "Nothing was changed. Upgrade flowfn to open it."
        )
    return found[0]


async def key_ids(connection: Connection) -> list[str]:
    """The ids of the keys that a database is encrypted with. Most have none."""
    [(listed,)] = await connection.rows("SELECT key_ids FROM flowfn_meta")
    return str(listed or "").split()


async def migrate(connection: Connection, where: str) -> None:
    """Make the tables or migrate them, within a transaction that keeps other writers out."""
    version = await version_of(connection, where)
    if version == LATEST:  # Another process was first.
        return
    statements = FIRST_TABLES + MIGRATION if version is None else MIGRATION[version.applied :]
    for statement in statements:
        if sql := statement.format_map(vars(connection.dialect)):
            await connection.change(sql)
        if version is not None and (made := re.match(_TABLE_MADE, statement)):
            await share(connection, made[1])
    await connection.change("UPDATE flowfn_meta SET format = ?, applied = ?", LATEST)


async def share(connection: Connection, table: str) -> None:
    """Give roles the rights to a new table that they have to the runs, so that they can go on."""
    if connection.dialect.rights is not None:
        for right, role in await connection.rows(connection.dialect.rights):
            await connection.change(f"GRANT {right} ON {table} TO {role}")


class AsIfMigrated:
    """A connection for reading an older database, whose missing columns have their defaults."""

    def __init__(self, connection: Connection, version: Version) -> None:
        self.dialect = connection.dialect
        self.change = connection.change
        self._connection, self._applied = connection, version.applied

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        return await self._connection.rows(_widened(sql, self.dialect, self._applied), parameters)


@lru_cache(maxsize=256)
def _widened(sql: str, dialect: Dialect, applied: int) -> str:
    """Put a subquery in each narrower table's place. Both databases still use its indexes."""
    # A cast takes no collation and no constraint.
    types = {**vars(dialect), "text": "TEXT", "integer_key": "BIGINT", "serial_key": "BIGINT"}

    def widen(read: re.Match[str]) -> str:
        clause, table, alias = read.groups()
        present = columns(table, MIGRATION[:applied])
        missing = [
            f"CAST({column.default} AS {column.type.format_map(types)}) AS {column.name}"
            for column in columns(table, MIGRATION)[len(present) :]
        ]
        if not missing:
            return read[0]
        # Not `*`: on PostgreSQL, that has the columns of a migration that commits meanwhile.
        selected = ", ".join([*(column.name for column in present), *missing])
        alias = alias or table.removeprefix("flowfn_")
        rows = f"FROM {table}" if present else "WHERE 1 = 0"  # The table is yet to be made.
        return f"{clause} (SELECT {selected} {rows}) AS {alias}"

    return re.sub(_TABLE_READ, widen, sql)
