"""A connection that seals what is written through it, and opens what is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowfn._encryption.columns import NEVER_NULL, Places, plan_of
from flowfn._encryption.keys import Cell, Key
from flowfn._model.errors import StorageError
from flowfn._savers.schema import Connection, sender

_NEVER_NULL = NEVER_NULL.encode()


class Cipher:
    """How one database's cells are sealed and opened. The first key seals."""

    def __init__(self, keys: Sequence[Key], where: str, *, has_plain: bool) -> None:
        self.key, self._where, self._has_plain = keys[0], where, has_plain
        self._by_prefix = {start: key for key in keys for start in (key.prefix, key.binary_prefix)}

    def open(self, cell: str | bytes, column: bytes) -> Cell:
        key = self._by_prefix.get(cell[: len(self.key.prefix)])
        try:
            if key is not None:
                return key.open(cell, column)
            if self._has_plain:
                return cell
            raise ValueError("it is not encrypted with a key of this database")
        except ValueError as error:
            raise StorageError(
                f"{self._where} has a damaged value in a column `{column.decode()}`: {error}. "
                "Restore the database from a backup, or delete what holds the value."
            ) from None


class SealingConnection:
    def __init__(self, connection: Connection, cipher: Cipher) -> None:
        self.dialect = connection.dialect
        self._connection, self._cipher = connection, cipher

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        written, read = plan_of(sql)
        rows = await self._connection.rows(sql, self._sealed(parameters, written))
        return [self._opened(row, read) for row in rows] if read else rows

    async def change(self, sql: str, parameters: Any = ()) -> int:
        return await self._connection.change(sql, self._sealed(parameters, plan_of(sql).parameters))

    async def send(self, sql: str, parameters: Any = ()) -> None:
        await sender(self._connection)(sql, self._sealed(parameters, plan_of(sql).parameters))

    def _sealed(self, parameters: Any, places: Places) -> list[Any]:
        values, seal = list(parameters), self._cipher.key.seal
        for index, column in places:
            if values[index] is not None or column == _NEVER_NULL:
                values[index] = seal(values[index], column)
        return values

    def _opened(self, row: Sequence[Any], places: Places) -> tuple[Any, ...]:
        cells = list(row)
        for index, column in places:
            if cells[index]:
                cells[index] = self._cipher.open(cells[index], column)
        return tuple(cells)
