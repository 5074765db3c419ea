"""Receipts, which let an operation on a thread take effect once however often it is asked for.

A receipt is a spent message. Its name stays taken, and its topic holds a note.
"""

from __future__ import annotations

from flowfn._model import clock, records
from flowfn._savers.tables import Tables


async def find(tables: Tables, thread: str, name: str) -> str | None:
    """The note of a locked thread's receipt, if it has one of this name."""
    sql = "SELECT topic FROM flowfn_messages WHERE thread = ? AND name = ?"
    return next((note for (note,) in await tables.rows(sql, [thread, name])), None)


async def add(tables: Tables, thread: str, name: str, note: str) -> None:
    await tables.change(
        "INSERT INTO flowfn_messages (thread, topic, name, at, received) VALUES (?, ?, ?, ?, ?)",
        [thread, note, name, clock.current.now(), records.SPENT],
    )
