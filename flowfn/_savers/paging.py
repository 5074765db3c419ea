"""Read a journal's values a few at a time, as all of them may not fit in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from flowfn._model.records import Record
from flowfn._savers.tables import Tables, journal_range, placeholders

MOST_AT_ONCE = 16 * 2**20
"""A journal whose values take no more bytes than this is read whole."""

_PAGE_BYTES = 2**20
_PAGE_ROWS = 500


async def sizes_of(tables: Tables, run: int) -> dict[int, int]:
    """How many bytes each value takes, by the seq of its record."""
    first, last = journal_range(run)
    sql = "SELECT place - ?, length(value) FROM flowfn_journal WHERE place > ? AND place <= ?"
    return {seq: size for seq, size in await tables.rows(sql, [first, first, last]) if size}


def pages(seqs: Iterable[int], sizes: Mapping[int, int]) -> Iterator[list[int]]:
    """Split seqs into groups whose values are read together."""
    page: list[int] = []
    size = 0
    for seq in seqs:
        page.append(seq)
        size += sizes.get(seq, 0)
        if size >= _PAGE_BYTES or len(page) == _PAGE_ROWS:
            yield page
            page, size = [], 0
    if page:
        yield page


async def values_at(tables: Tables, run: int, seqs: Sequence[int]) -> dict[int, bytes]:
    first = journal_range(run)[0]
    sql = f"SELECT place - ?, value FROM flowfn_journal WHERE place IN ({placeholders(len(seqs))})"
    return dict(await tables.rows(sql, [first, *(first + seq for seq in seqs)]))


async def copy(tables: Tables, source: int, run: int, token: str, bare: list[Record]) -> None:
    """Append records that were read without their values, with those that `source` has."""
    sizes, by_seq = await sizes_of(tables, source), {record.seq: record for record in bare}
    for page in pages(by_seq, sizes):
        values = await values_at(tables, source, page)
        await tables.append(run, token, [by_seq[x]._replace(value=values.get(x)) for x in page])
