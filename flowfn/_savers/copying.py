"""Copy one database's rows to another, a page at a time and without loading a value."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from flowfn._model import clock
from flowfn._model.errors import StorageError, ThreadBusy, ThreadConflict, UsageError
from flowfn._model.records import Run
from flowfn._savers import store_items
from flowfn._savers.lease import is_executing
from flowfn._savers.saver import Saver
from flowfn._savers.schema import columns
from flowfn._savers.tables import Tables, journal_range, placeholders

_SHOWN = 5
_NOT_ALLOWED = "42501"
_ROWS_PER_PAGE = 200
_BYTES_PER_PAGE = 8 * 2**20
_SKIP = "ON CONFLICT DO NOTHING"
# A tick that has had its run on either side must not have another.
_LATER_TICK = (
    "ON CONFLICT (schedule) DO UPDATE SET tick = excluded.tick "
    "WHERE excluded.tick > flowfn_ticks.tick"
)


class _Table(NamedTuple):
    name: str
    key: tuple[str, ...]
    """It is unique, and the rows go in its order."""
    run_ids: tuple[str, ...] = ()
    gets_new_ids: bool = False
    on_conflict: str = ""


_TABLES = [
    _Table("flowfn_runs", ("id",), ("id", "parent")),
    _Table("flowfn_journal", ("place",)),
    _Table("flowfn_results", ("run",), ("run", "base")),
    _Table("flowfn_waits", ("run", "id"), ("run",)),
    _Table("flowfn_chunks", ("run", "last"), ("run",)),
    _Table("flowfn_alarms", ("run",), ("run",)),
    _Table("flowfn_limits", ("name",), on_conflict=_SKIP),
    _Table("flowfn_tickets", ("id", "line"), ("run",), on_conflict=_SKIP),
    _Table("flowfn_starts", ("line", "until"), on_conflict=_SKIP),
    _Table("flowfn_messages", ("id",), gets_new_ids=True),
    _Table("flowfn_items", ("id",), gets_new_ids=True, on_conflict=_SKIP),
    _Table("flowfn_ticks", ("schedule",), on_conflict=_LATER_TICK),
    _Table("flowfn_cache", ("namespace", "key"), on_conflict=_SKIP),
]


class _Source:
    """A connection whose faults cannot be taken for the target's, even with the same driver."""

    def __init__(self, saver: Saver, tables: Tables) -> None:
        self._saver, self._tables, self.dialect = saver, tables, tables.dialect
        self.is_open = True
        self.fault: Exception | None = None

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        if not self.is_open:  # After a Ctrl-C, another thread takes up the target's writes.
            raise StorageError("The copy was interrupted.")
        try:
            return await self._tables.rows(sql, parameters)
        except self._saver.faults as fault:
            self.fault = fault
            raise self._saver.explain(fault, "read") from fault

    async def change(self, sql: str, parameters: Any = ()) -> int:
        raise AssertionError("A copy leaves its source as it is.")


class Copied(NamedTuple):
    runs: int
    messages: int
    items: int


def copy(old: Saver, new: Saver) -> Copied:
    """One snapshot of the source goes into the target in one transaction, or nothing does."""
    if old is new:
        raise UsageError("The source and the target are the same checkpointer.")

    async def read(tables: Tables) -> Copied:
        await tables.change(old.begin_read)
        source = _Source(old, await old.readable(tables))
        try:
            written = new.write(partial(_copy, Tables(source)), may_block=True)
            written.block()
            if written.error and source.fault:  # Nothing was copied, and `use` may mend this.
                raise source.fault
            return written.result()
        finally:
            source.is_open = False
            with suppress(old.faults):
                await tables.change("ROLLBACK")

    try:
        return old.use(read, writing=False)  # `Saver.read` retries even once it is copied.
    except old.faults as fault:
        raise old.explain(fault, "read") from fault


async def _copy(source: Tables, target: Tables) -> Copied:
    now = await source.now()
    running = await source.current_runs(statuses=["running"], with_cases=True)
    if busy := [run.thread for run in running if is_executing(run, now)]:
        raise ThreadBusy(
            f"Nothing was copied, as these threads are being executed: {_listed(busy)}. Stop the "
            "source's workers first."
        )
    await target.lock_all()
    if shared := await _shared_threads(source, target):
        raise ThreadConflict(
            f"Nothing was copied, as the target has these threads already: {_listed(shared)}. "
            "If they were copied before, or both sides name one database, there is nothing to do. "
            "Otherwise delete them on one side, or copy to another schema or file."
        )
    try:
        counts = await _copy_rows(source, target)
    except Exception as fault:
        if getattr(fault, "sqlstate", None) != _NOT_ALLOWED:
            raise
        raise StorageError(
            f"Nothing was copied: {fault}. Copy as the role that owns the target's tables."
        ) from fault
    items, taken = counts["flowfn_items"]
    if taken < items:
        raise UsageError(
            f"Nothing was copied, as the target's store has {items - taken:,} of the source's "
            "keys already. If they were copied before, or both sides name one database, there is "
            "nothing to do. Otherwise delete them on one side, or copy to another schema or file."
        )
    return Copied(counts["flowfn_runs"][0], counts["flowfn_messages"][0], items)


def _listed(threads: Sequence[str]) -> str:
    more = f" and {len(threads) - _SHOWN:,} more" if len(threads) > _SHOWN else ""
    return ", ".join(map(repr, threads[:_SHOWN])) + more


async def _shared_threads(source: Tables, target: Tables) -> list[str]:
    """The threads that both databases have. A thread may have messages before it has a run."""
    shared: set[str] = set()
    names = "flowfn_runs", "flowfn_messages"
    for name in names:
        async for page in _pages(source, _Table(name, ("id",)), ["thread"]):
            threads = [row[0] for row in page]
            where = f"WHERE thread IN ({placeholders(len(threads))})"
            query = " UNION ".join(f"SELECT thread FROM {each} {where}" for each in names)
            shared.update(row[0] for row in await target.rows(query, threads * 2))
    return sorted(shared)


async def _copy_rows(source: Tables, target: Tables) -> dict[str, tuple[int, int]]:
    """How many rows each table has, and how many of them the target took, not having their keys.

    Runs keep their ids, which are part of their checkpoints' ids, if the target has no run.
    Otherwise all move up by one amount, past those that the target has ever given out.
    """
    marker = Run("", "", "", b"", "", 0, 0, "done", current=False)
    await target.add_run(marker)
    await target.delete_run(marker.id)
    shift = marker.id if await target.rows("SELECT 1 FROM flowfn_runs LIMIT 1") else 0
    if target.dialect.skip_run_ids is not None:  # First, as it needs the most rights.
        [(last,)] = await source.rows("SELECT coalesce(max(id), 0) FROM flowfn_runs")
        await target.rows(target.dialect.skip_run_ids, [max(marker.id, shift + last)])
    await store_items.sweep(target, clock.current.now())  # A key that has expired is free.
    counts = {table.name: await _copy_table(source, target, table, shift) for table in _TABLES}
    if target.dialect.notify is not None:
        await target.change(target.dialect.notify)
    return counts


async def _copy_table(source: Tables, target: Tables, table: _Table, shift: int) -> tuple[int, int]:
    names = [c.name for c in columns(table.name) if c.name != "id" or not table.gets_new_ids]
    shifts = {"place": journal_range(shift)[0], **dict.fromkeys(table.run_ids, shift)}
    selected = [f"{name} + {shifts[name]}" if name in shifts else name for name in names]
    found = taken = 0
    async for page in _pages(source, table, selected):
        rows = ", ".join([f"({placeholders(len(names))})"] * len(page))
        sql = f"INSERT INTO {table.name} ({', '.join(names)}) VALUES {rows} {table.on_conflict}"
        found += len(page)
        taken += await target.change(sql, [value for row in page for value in row])
    return found, taken


async def _pages(
    source: Tables, table: _Table, selected: Sequence[str]
) -> AsyncIterator[list[Any]]:
    key, width = ", ".join(table.key), len(table.key)
    blobs = [column.name for column in columns(table.name) if column.type == "{blob}"]
    size = " + ".join(
        ["0", *(f"coalesce(length({name}), 0)" for name in blobs if name in selected)]
    )
    where, last = "", ()
    while True:
        rest = f"FROM {table.name} {where} ORDER BY {key} LIMIT ?"
        sizes = await source.rows(f"SELECT {size} {rest}", [*last, _ROWS_PER_PAGE])
        if not sizes:
            return
        fitting = sum(total <= _BYTES_PER_PAGE for total in accumulate(row[0] for row in sizes))
        query = f"SELECT {key}, {', '.join(selected)} {rest}"
        rows = await source.rows(query, [*last, max(1, fitting)])
        yield [row[width:] for row in rows]
        where, last = f"WHERE ({key}) > ({placeholders(width)})", rows[-1][:width]
