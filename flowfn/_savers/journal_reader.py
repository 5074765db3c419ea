"""Read a journal in pieces, without its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowfn._model import records
from flowfn._model.records import Record
from flowfn._savers.tables import Tables, journal_range, placeholders


class JournalReader:
    def __init__(self, tables: Tables, run: int) -> None:
        self._tables, self._run = tables, run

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

    async def _select(
        self, after: int, through: int, test: str = "ORDER BY place", values: Sequence[Any] = ()
    ) -> list[Record]:
        first, where = journal_range(self._run)[0], f"place > ? AND place <= ? {test}"
        parameters = [first + after, first + through, *values]
        return await self._tables.select_records(self._run, where, parameters, values=False)


def _starts(found: list[Record], after: int) -> list[Record]:
    """The starts that were committed with their ends. Unlike stored ones, they have `took`."""
    return [
        record._replace(seq=record.began, kind=records.STARTED)
        for record in found
        if record.began is not None and after < record.began < record.seq
    ]
