"""Runs' results. A thread's newest is whole, and an older one may be a delta against a newer.

So a history that grows is stored once, and a turn reads one row. The deltas form a skip list: one
run in 4, chosen by its random uid, is rewritten against the next such run, one in 16 against the
next of those, and so on. Loading any of n results then takes about log n deltas.

A result's view is stored in front of its `saved`, so it costs no statement, and shrinks with it.
"""

from __future__ import annotations

import struct
from contextlib import suppress

from flowfn._model.errors import StorageError
from flowfn._model.records import Result, Run
from flowfn._savers import deltas
from flowfn._savers.schema import Connection, sender

_SMALLEST = 256  # Below this, a delta saves less than it costs.
_VIEW = b"view:"  # No stored value begins so.
_SPLIT = struct.Struct("<q")  # Where `saved` begins, or -1 if there is none.
# A run is on each level whose bound its uid sorts under.
_LEVELS = ["g", *("0" * zeros + digit for zeros in range(5) for digit in "41")]


class ResultsTable:
    def __init__(self, connection: Connection) -> None:
        self.dialect = connection.dialect
        self.rows = connection.rows
        self.change = connection.change
        self.send = sender(connection)

    async def result(self, run: int) -> Result | None:
        row = await self._row(run)
        if row is None or row.saved is None or not row.saved.startswith(_VIEW):
            return row
        view, _, saved = row.saved[len(_VIEW) :].partition(b"\0")
        return Result(row.value, saved or None, view.decode())

    async def _row(self, run: int) -> Result | None:
        """The two columns as they were written, with the view still in `saved`."""
        chain: list[bytes] = []
        sql, at = "SELECT value, saved, base FROM flowfn_results WHERE run = ?", run
        while (found := await self.rows(sql, [at])) and (found[0][2] or 0) > at:
            delta, _, at = found[0]
            chain.append(delta)
        if not chain:
            return Result(*found[0][:2]) if found else None
        if not found:
            raise _damaged(run, f"that of run {at}, which it is built from, is gone")
        data = _joined(Result(*found[0][:2]))
        try:
            for delta in reversed(chain):
                data = deltas.apply(delta, data)
        except deltas.DamagedDelta as error:
            raise _damaged(run, str(error)) from error
        return _split(data)

    async def set_result(self, run: Run, result: Result) -> None:
        saved = None if result.saved == result.value else result.saved
        is_large = len(result.value) + len(saved or b"") >= _SMALLEST
        if result.view is not None and run.format > 1:  # Older code would take it for `previous`.
            saved = b"".join((_VIEW, result.view.encode(), b"\0", saved or b""))
        result = Result(result.value, saved)
        sql = "INSERT INTO flowfn_results VALUES (?, ?, ?, NULL) ON CONFLICT DO NOTHING"
        if run.status == "done" and is_large:
            # The older ones shrink first, so that the new one can have their pages.
            await self.drop_result(run.id)
            await self._rebase_onto(run, _joined(result))
        while not await self.change(sql, [run.id, result.value, saved]):
            await self.drop_result(run.id)

    async def drop_result(self, run: int) -> None:
        """Delete a result, after making whole those older ones that are built from it."""
        for (older,) in await self.rows("SELECT run FROM flowfn_results WHERE base = ?", [run]):
            with suppress(_Damaged):
                if whole := await self._row(older):
                    await self._rewrite(older, whole, None)
        await self.change("DELETE FROM flowfn_results WHERE run = ?", [run])

    async def _rebase_onto(self, run: Run, base: bytes) -> None:
        # All are loaded first: the new base has no row yet, and one may be built from another.
        loaded: dict[int, Result] = {}
        for older in await self._last_on_each_level(run):
            with suppress(_Damaged):  # An old row must not cost the new run its result.
                if whole := await self._row(older):
                    loaded[older] = whole
        for place, (older, whole) in enumerate(loaded.items()):
            delta = deltas.make(_joined(whole), base)
            if delta is not None:
                await self._rewrite(older, Result(delta), run.id)
            elif place:  # It ends a chain that would otherwise grow without bound.
                await self._rewrite(older, whole, None)

    async def _last_on_each_level(self, run: Run) -> list[int]:
        sql = (
            "SELECT id FROM flowfn_runs WHERE thread = ? AND is_current = 0 AND id < ? AND uid < ? "
            "AND EXISTS (SELECT 1 FROM flowfn_results WHERE run = id) AND status = 'done' "
            "ORDER BY id DESC LIMIT 1"
        )
        found: dict[int, None] = {}
        for bound in _LEVELS:
            if run.uid < bound:
                found |= {row[0]: None for row in await self.rows(sql, [run.thread, run.id, bound])}
        return list(found)

    async def _rewrite(self, run: int, result: Result, base: int | None) -> None:
        sql = "UPDATE flowfn_results SET value = ?, saved = ?, base = ? WHERE run = ?"
        await self.change(sql, [result.value, result.saved, base, run])


class _Damaged(StorageError):
    pass


def _damaged(run: int, why: str) -> _Damaged:
    return _Damaged(f"The result of run {run} is damaged: {why}. Restore it from a backup.")


def _joined(result: Result) -> bytes:
    split = -1 if result.saved is None else len(result.value)
    return b"".join((result.value, result.saved or b"", _SPLIT.pack(split)))


def _split(data: bytes) -> Result:
    end = len(data) - _SPLIT.size
    [split] = _SPLIT.unpack_from(data, end)
    return Result(data[:end]) if split < 0 else Result(data[:split], data[split:end])
