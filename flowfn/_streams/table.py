"""The table of stored chunks. A row is a batch, which is committed with the journal's records."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flowfn._savers.tables import Tables

_CHARACTERS_PER_ROW = 2**17
_ROWS_PER_PAGE = 32


class Chunk(NamedTuple):
    number: int
    """Its place among its run's chunks, from 1."""
    after: int
    """It follows the journal's records up to this seq."""
    kind: str
    data: dict[str, Any]


async def add(run: int, batch: Sequence[tuple[int, str]], tables: Tables) -> None:
    """Store chunks, each a seq and the JSON of its kind and data. The caller holds the lease."""
    sql = "SELECT coalesce(max(last), 0) FROM flowfn_chunks WHERE run = ?"
    [(last,)] = await tables.rows(sql, [run])
    # The next attempt numbers its records from the journal's end, and they must come later.
    end = await tables.last_seq(run)
    for row in _in_rows([f"[{min(seq, end)},{text}]" for seq, text in batch]):
        last += len(row)
        sql = "INSERT INTO flowfn_chunks (run, last, batch) VALUES (?, ?, ?)"
        await tables.change(sql, [run, last, f"[{','.join(row)}]"])


def _in_rows(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _CHARACTERS_PER_ROW or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


async def page(run: int, after: int, tables: Tables) -> list[Chunk]:
    """The next of a run's chunks past this number."""
    sql = "SELECT last, batch FROM flowfn_chunks WHERE run = ? AND last > ? ORDER BY last LIMIT ?"
    found: list[Chunk] = []
    for last, text in await tables.rows(sql, [run, after, _ROWS_PER_PAGE]):
        batch = json.loads(text)
        numbered = enumerate(batch, last - len(batch) + 1)
        found += (Chunk(n, seq, kind, data) for n, (seq, (kind, data)) in numbered if n > after)
    return found
