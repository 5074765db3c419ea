"""Reads under asyncio, through aiosqlite.

Writes do not come this way. A transaction here takes several turns of the loop, and an inline task
that blocked the loop between two would keep the database locked.
"""

from __future__ import annotations

import asyncio
import sqlite3
import threading
from typing import Any, TypeVar

import aiosqlite

from flowfn._savers.saver import Transaction
from flowfn._savers.sqlite import SQLITE, SqliteFile
from flowfn._savers.sqlite_files import Files
from flowfn._savers.tables import Tables

T = TypeVar("T")

_BUSY_SECONDS = 30.0


class _Reader:
    """One connection for the reads that overlap on a loop. The last of them closes it."""

    dialect = SQLITE

    def __init__(self, path: str) -> None:
        self.users = 0
        self.turn = asyncio.Lock()
        self.is_open = False
        self.raw = aiosqlite.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        # Older versions of aiosqlite are the thread themselves.
        self.thread: threading.Thread = getattr(self.raw, "_thread", self.raw)  # type: ignore[arg-type]
        self.thread.daemon = True

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        return list(await self.raw.execute_fetchall(sql, parameters))

    async def change(self, sql: str, parameters: Any = ()) -> int:
        raise AssertionError("A read must not write.")

    async def run(self, transaction: Transaction[T]) -> T:
        if not self.is_open:
            await self.raw
            self.is_open = True
        await self.rows("BEGIN")
        try:
            return await transaction(Tables(self))
        finally:
            await self.raw.rollback()

    async def close(self) -> None:
        if self.is_open:
            await self.raw.close()
            self.thread.join()


_readers: dict[tuple[asyncio.AbstractEventLoop, Files], _Reader] = {}


async def read(saver: SqliteFile, files: Files, transaction: Transaction[T]) -> T:
    """The caller shields this from cancellation, so that the connection is always closed."""
    key = asyncio.get_running_loop(), files
    reader = _readers.get(key) or _readers.setdefault(key, _Reader(saver.path))
    reader.users += 1
    try:
        async with reader.turn:
            with files.reading_aside() as is_safe:
                if is_safe:
                    return await reader.run(transaction)
        return await asyncio.to_thread(lambda: saver.read(transaction, may_block=True).result())
    except sqlite3.Error as fault:
        raise saver.explain(fault, "read") from fault
    finally:
        reader.users -= 1
        if not reader.users:
            del _readers[key]
            await reader.close()
