"""Rounded copies of a store's vectors, in a table that pgvector ranks.

The table is no part of the storage format: a search makes it, and copies what it lacks. A copy
belongs to its item's stamp, so every write of the item removes it. An encrypted database has none.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from flowfn._savers import item_changes
from flowfn._savers.item_changes import UNDER_PREFIX, Mark
from flowfn._savers.migration import key_ids, share
from flowfn._savers.namespaces import LIVE, Namespace, span
from flowfn._savers.schema import Untyped
from flowfn._savers.tables import Tables, chunks

MOST_DIMENSIONS = 16_000

_AVAILABLE = "SELECT 1 FROM pg_catalog.pg_available_extensions WHERE name = 'vector'"
_HOME = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
_AMONG = "= ANY(?::bigint[])"


async def is_available(tables: Tables) -> bool:
    return bool(await tables.rows(_AVAILABLE))


async def home(tables: Tables) -> str | None:
    """The quoted name of the extension's schema, if the table is there."""
    has_table = tables.dialect.has_meta.replace("flowfn_meta", "flowfn_item_vectors")
    return (await tables.rows(_HOME))[0][0] if await tables.rows(has_table) else None


async def create(tables: Tables) -> None:
    await tables.lock_to_alter()
    if await home(tables) is not None:  # Another process was first.
        return
    await tables.change("CREATE EXTENSION IF NOT EXISTS vector")
    [(schema,)] = await tables.rows(_HOME)
    # It has no index by distance, as those miss some of the nearest.
    await tables.change(
        "CREATE TABLE flowfn_item_vectors (item BIGINT REFERENCES flowfn_item_stamps ON DELETE "
        f"CASCADE, part INTEGER, namespace BYTEA NOT NULL, embedding {schema}.vector, "
        "PRIMARY KEY (item, part)); CREATE INDEX ON flowfn_item_vectors (namespace, item); "
        # Samples in the server's statistics would outlast `flowfn encrypt`.
        "ALTER TABLE flowfn_item_vectors ALTER embedding SET STATISTICS 0"
    )
    await share(tables, "flowfn_item_vectors")


class Lacking(NamedTuple):
    """The items that have vectors and no copy of them, at one moment."""

    mark: Mark
    ids: list[int]


async def lacking(tables: Tables, prefix: Namespace, before: Lacking | None) -> Lacking:
    """Only a write removes a copy, so after the first look few items need another."""
    now = await item_changes.mark(tables)
    table = await tables.rows("SELECT tableoid FROM flowfn_item_vectors LIMIT 1")
    now = now._replace(era=(now.era, table))
    parameters: Sequence[object]
    if before is None or not now.follows(before.mark):
        items, copies, parameters = UNDER_PREFIX, UNDER_PREFIX, span(prefix)
    else:
        ids = before.ids + await item_changes.between(tables, prefix, before.mark, now)
        items, copies, parameters = f"id {_AMONG}", f"item {_AMONG}", [_array(ids)]
    # A join would be planned from statistics, which are far off after many copies were made.
    found = await tables.rows(
        f"SELECT id FROM flowfn_items WHERE {items} AND vectors IS NOT NULL "
        f"EXCEPT SELECT item FROM flowfn_item_vectors WHERE {copies}",
        [*parameters, *parameters],
    )
    return Lacking(now, sorted(row[0] for row in found))


async def copy(
    tables: Tables,
    schema: str,
    ids: Sequence[int],
    unpack: Callable[[bytes], Iterable[tuple[float, ...]]],
) -> None:
    """Copy these items' vectors. The lock keeps an item from changing before its copy is in."""
    found = await tables.rows(
        f"SELECT id, namespace, vectors FROM flowfn_items WHERE id {_AMONG} "
        f"AND vectors IS NOT NULL {tables.dialect.skip_locked}",
        [_array(ids)],
    )
    if not found or await key_ids(tables):
        return
    await tables.change(
        "INSERT INTO flowfn_item_stamps SELECT unnest(?::bigint[]), 0 ON CONFLICT DO NOTHING",
        [_array(row[0] for row in found)],
    )
    copies = [
        (item, part, namespace, _binary(vector) if len(vector) <= MOST_DIMENSIONS else None)
        for item, namespace, packed in found
        for part, vector in enumerate(unpack(packed))
    ]
    for some in chunks(copies):
        rows = ", ".join([f"(?::bigint, ?::int, ?, ?::{schema}.vector)"] * len(some))
        await tables.change(
            f"INSERT INTO flowfn_item_vectors VALUES {rows} ON CONFLICT DO NOTHING",
            [cell for row in some for cell in row],
        )


async def nearest(
    tables: Tables,
    schema: str,
    prefix: Namespace,
    query: Sequence[float],
    among: Collection[int] | None,
    count: int,
) -> list[tuple[float, int]]:
    """Estimated scores and their items, best first. That of another length is infinite."""
    await tables.change(f"{tables.dialect.plan_anew}; SET LOCAL jit = off")
    chosen = [] if among is None else [_array(among)]
    return await tables.rows(
        f"SELECT CASE WHEN {schema}.vector_dims(embedding) = ? "
        f"THEN {schema}.inner_product(embedding, ?::{schema}.vector) ELSE 'Infinity' END, item "
        f"FROM flowfn_item_vectors WHERE {UNDER_PREFIX} {f'AND item {_AMONG}' * len(chosen)} "
        "ORDER BY 1 DESC LIMIT ?",
        [len(query), _binary(query), *span(prefix), *chosen, count],
    )


async def unranked(tables: Tables, prefix: Namespace, now: float) -> list[int]:
    query = f"SELECT id FROM flowfn_items WHERE {UNDER_PREFIX} AND vectors IS NULL AND {LIVE}"
    return [row[0] for row in await tables.rows(query, [*span(prefix), now])]


def _array(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _binary(vector: Sequence[float]) -> Untyped:
    return Untyped(struct.pack(f">HH{len(vector)}f", len(vector), 0, *vector))
