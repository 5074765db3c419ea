"""Reads under asyncio, through an aiosqlite connection that is kept between them.

Opening one costs several times what a read does. It is kept with the `Files` whose locks cover it,
and is closed with those, or when a loop that has used it shuts down.

Writes do not come this way. A transaction here takes several turns of the loop, and an inline task
that blocked the loop between two would keep the database locked.
"""

from __future__ import annotations

import asyncio
import sqlite3
import threading
from collections.abc import AsyncIterator
from typing import Any
from weakref import WeakKeyDictionary

import aiosqlite

from flowfn._model.typevars import T
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.sqlite import SQLITE
from flowfn._savers.sqlite_files import Files
from flowfn._savers.tables import Tables

_BUSY_SECONDS = 30.0
_LONGEST_JOIN = 2.0

_Turns = WeakKeyDictionary[Files, asyncio.Lock]
_loops: dict[asyncio.AbstractEventLoop, tuple[_Turns, AsyncIterator[None]]] = {}


class _Reader:
    """A connection that only reads. It belongs to no loop, and serves one read at a time."""

    dialect = SQLITE

    def __init__(self, path: str) -> None:
        self.raw = aiosqlite.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        # Older versions of aiosqlite are the thread themselves.
        self._thread: threading.Thread = getattr(self.raw, "_thread", self.raw)  # type: ignore[arg-type]
        self._thread.daemon = True

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        return list(await self.raw.execute_fetchall(sql, parameters))

    async def change(self, sql: str, parameters: Any = ()) -> int:
        raise AssertionError("A read must not write.")

    async def aclose(self) -> None:
        await self.raw.close()
        self._thread.join()

    def close(self) -> None:
        """Close on a loop of its own, as the caller's may be closed, or blocked by this call."""
        closer = threading.Thread(target=lambda: asyncio.run(self.aclose()), daemon=True)
        try:
            closer.start()
        except RuntimeError:  # Python is exiting, so no loop runs here.
            closer.run()
        else:
            closer.join(_LONGEST_JOIN)  # A finalizer may call this on the connection's own thread.


async def read(saver: Saver, files: Files, transaction: Transaction[T]) -> T:
    """Run a reading transaction. The reads of one loop take turns on one connection."""
    try:
        async with await _turn_at(files):
            with files.locked_for_reader() as is_safe:
                if is_safe:
                    return await _read(saver, files, transaction)
    except sqlite3.Error as fault:
        raise saver.explain(fault, "read") from fault
    return await asyncio.to_thread(lambda: saver.read(transaction, may_block=True).result())


async def _read(saver: Saver, files: Files, transaction: Transaction[T]) -> T:
    if (reader := files.take_reader()) is None:
        reader = _Reader(files.path)
        await reader.raw
    try:
        await reader.rows("BEGIN")
        return await transaction(await saver.readable(Tables(reader)))
    finally:
        try:
            await reader.raw.rollback()
        except BaseException:  # In a transaction, it would go on reading the past.
            reader.close()
            raise
        files.keep_reader(reader)


async def _turn_at(files: Files) -> asyncio.Lock:
    loop = asyncio.get_running_loop()
    if loop not in _loops:
        for other in list(_loops):
            if other.is_closed():
                _loops.pop(other, None)
        turns = _Turns()
        _loops[loop] = turns, (hook := _close_at_shutdown(turns))
        await anext(hook)
    return _loops[loop][0].setdefault(files, asyncio.Lock())


async def _close_at_shutdown(turns: _Turns) -> AsyncIterator[None]:
    """Close idle readers when the loop shuts down, which closes the generators begun on it."""
    try:
        yield
    finally:
        for files in list(turns):
            while reader := files.take_reader():
                await reader.aclose()
