"""Read a journal in pieces, without its values."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from flowfn._model import records
from flowfn._model.records import Record
from flowfn._savers.tables import Tables, chunks, journal_range, placeholders

_RANGE = "place > ? AND place <= ?"
_KEYS_PER_QUERY = 500


class JournalReader:
    def __init__(self, tables: Tables, run: int) -> None:
        self._tables, self._run = tables, run
        self._first, last = journal_range(run)
        self._length = last - self._first

    async def page(self, after: int, through: int, last: int) -> list[Record]:
        """The records of these seqs, with one for each start that has no row of its own."""
        found = await self._select(after, through)
        ahead: list[Record] = []
        if through < last and (gaps := through - after - len(found) - len(_starts(found, after))):
            test = "AND began > ? AND began <= ? ORDER BY place LIMIT ?"
            ahead = await self._select(through, last, test, [after, through, gaps])
        return sorted([*found, *_starts([*found, *ahead], after)], key=lambda record: record.seq)

    async def firsts(self, steps: set[bytes], through: int) -> dict[bytes, Record]:
        """Each step's latest first record. This reads back only as far as it must."""
        found: dict[bytes, Record] = {}
        while wanted := list(steps - found.keys()):
            test = f"AND name IS NOT NULL AND step IN ({placeholders(len(wanted))})"
            test += " ORDER BY place DESC LIMIT ?"
            rows = await self._select(0, through, test, [*wanted, len(wanted)])
            found |= {record.step: record for record in reversed(rows)}
            if len(rows) < len(wanted):
                break
        return found

    async def voids(self, through: int) -> list[Record]:
        return await self._select(0, through, "AND kind = ? ORDER BY place", [records.VOIDED])

    async def of_steps(self, steps: Sequence[bytes]) -> list[Record]:
        """All the records of these steps, in no order."""
        found: list[Record] = []
        for chunk in chunks(steps, _KEYS_PER_QUERY):
            test = f"AND step IN ({placeholders(len(chunk))})"
            found += await self._select(0, self._length, test, chunk)
        return found

    async def at(self, seqs: Sequence[int]) -> list[Record]:
        found: list[Record] = []
        for chunk in chunks([self._first + seq for seq in seqs]):
            where = f"place IN ({placeholders(len(chunk))}) ORDER BY place"
            found += await self._tables.select_records(self._run, where, chunk, values=False)
        return found

    async def details(self, before: int, limit: int) -> list[tuple[int, bytes, bytes, str]]:
        """The seq, step, scope and detail of the last results that have a detail, newest first."""
        test = f"AND kind = {records.DONE} AND detail IS NOT NULL ORDER BY place DESC LIMIT ?"
        return await self._rows("place - ?, step, scope, detail", 0, before - 1, test, [limit])

    async def marks(
        self, kinds: Sequence[int], after: int = 0, steps: Sequence[bytes] = ()
    ) -> list[tuple[int, int, bytes]]:
        """The seq, kind and step of the records of these kinds. `steps` may leave out others'."""
        test = f"AND kind IN ({', '.join(map(str, kinds))})"
        steps = steps if len(steps) <= _KEYS_PER_QUERY else ()
        test += f" AND step IN ({placeholders(len(steps))})" * bool(steps) + " ORDER BY place"
        return await self._rows("place - ?, kind, step", after, self._length, test, steps)

    async def starts(
        self, after: int, before: int | None, limit: int
    ) -> list[tuple[int, bytes, int]]:
        """When steps began, their keys and their rows' seqs: from `after` up, or `before` down."""
        columns, test = "began, step, place - ?", "AND began > ? AND began < ?"
        order = "" if before is None else "DESC"
        low, high, through = after, self._length if before is None else before, self._length
        # A start that was committed with its end has a later row, so the nearest rows only say
        # how far to look.
        by_place = f"{test} ORDER BY place {order} LIMIT ?"
        near = await self._rows(columns, low, through, by_place, [low, high, limit])
        if len(near) < limit:
            return sorted(near, reverse=before is not None)
        if before is not None:
            low, through = min(near)[0] - 1, near[0][2]
        else:
            high = max(near)[0] + 1
            own_rows = await self._rows("place - ?", low, high - 1, "", [])
            if len(own_rows) + sum(began < seq for began, _, seq in near) == high - 1 - low:
                return sorted(near)  # Each seq is accounted for.
        by_start = f"{test} ORDER BY began {order} LIMIT ?"
        return await self._rows(columns, low, through, by_start, [low, high, limit])

    async def counts(self) -> tuple[int, int]:
        """How many steps have begun, with those that were voided, and how many have a detail."""
        detailed = f"CASE WHEN kind = {records.DONE} AND detail IS NOT NULL THEN 1 END"
        sql = f"SELECT count(began), count({detailed}) FROM flowfn_journal WHERE {_RANGE}"
        [(starts, details)] = await self._tables.rows(sql, journal_range(self._run))
        return starts, details

    async def waiting(self) -> dict[bytes, int]:
        """When each step with an open wait began, by its key."""
        sql = "SELECT step, began FROM flowfn_waits WHERE run = ? AND state = 'open'"
        return dict(await self._tables.rows(sql, [self._run]))

    async def ids_around_waits(self) -> set[str]:
        """The ids of the steps that an open wait lies in."""
        sql = "SELECT path FROM flowfn_waits WHERE run = ? AND state = 'open'"
        paths = {path for (path,) in await self._tables.rows(sql, [self._run])}
        return {id for path in paths for _, id in json.loads(path)}

    async def _rows(
        self, columns: str, after: int, through: int, test: str, values: Sequence[Any]
    ) -> list[Any]:
        """`columns` has one parameter, which is the place of seq 0."""
        first, sql = self._first, f"SELECT {columns} FROM flowfn_journal WHERE {_RANGE} {test}"
        return await self._tables.rows(sql, [first, first + after, first + through, *values])

    async def _select(
        self, after: int, through: int, test: str = "ORDER BY place", values: Sequence[Any] = ()
    ) -> list[Record]:
        first, where = self._first, f"{_RANGE} {test}"
        parameters = [first + after, first + through, *values]
        return await self._tables.select_records(self._run, where, parameters, values=False)


def _starts(found: list[Record], after: int) -> list[Record]:
    """The starts that were committed with their ends. Unlike stored ones, they have `took`."""
    return [
        record._replace(seq=record.began, kind=records.STARTED)
        for record in found
        if record.began is not None and after < record.began < record.seq
    ]
