"""The store's SQL. Every query goes by an index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flowfn._savers.namespaces import LIVE, Namespace, pack, place, span, unpack, unpack_text
from flowfn._savers.tables import Tables, placeholders


class Row(NamedTuple):
    id: int
    namespace: Namespace
    key: str
    created: float
    updated: float
    ttl: float | None
    value: bytes
    vectors: bytes | None


class Cursor(NamedTuple):
    """Where a walk through a list of namespaces stands."""

    position: int = 0
    after: int = 0


_SELECT = "SELECT id, key, created, updated, ttl, value, {} FROM flowfn_items WHERE namespace = ?"

# This hops through the index from one namespace to the next, so it does not pass their items.
_NEXT = (
    "SELECT id FROM flowfn_items WHERE namespace {} AND namespace < ? "
    f"AND {LIVE} ORDER BY namespace, id LIMIT 1"
)
_NAMESPACES = f"""
WITH RECURSIVE oldest (id, namespace) AS (
    SELECT id, namespace FROM flowfn_items WHERE id = ({_NEXT.format(">= ?")})
    UNION ALL
    SELECT item.id, item.namespace FROM oldest, flowfn_items AS item
    WHERE item.id = ({_NEXT.format("> oldest.namespace")}))
SELECT namespace FROM oldest ORDER BY id"""


def _to_row(namespace: Namespace, found: Sequence[Any]) -> Row:
    return Row(found[0], namespace, unpack_text(found[1]), *found[2:])


async def get(tables: Tables, namespace: Namespace, key: str, now: float) -> Row | None:
    query = f"{_SELECT.format('NULL')} AND key = ? AND {LIVE}"
    found = await tables.rows(query, [*place(namespace, key), now])
    return _to_row(namespace, found[0]) if found else None


async def namespaces(tables: Tables, prefix: Namespace, now: float) -> list[Namespace]:
    """Those under a prefix, in the order of their oldest items."""
    first, bound = span(prefix)
    found = await tables.rows(_NAMESPACES, [first, bound, now, bound, now])
    return [unpack(row[0]) for row in found]


async def page(
    tables: Tables,
    among: Sequence[Namespace],
    cursor: Cursor,
    size: int,
    now: float,
    *,
    with_vectors: bool,
) -> tuple[list[Row], Cursor]:
    """The next items, oldest first in each namespace."""
    select = _SELECT.format("vectors" if with_vectors else "NULL")
    query = f"{select} AND id > ? AND {LIVE} ORDER BY id LIMIT ?"
    position, after = cursor
    rows: list[Row] = []
    while position < len(among):
        namespace = among[position]
        found = await tables.rows(query, [pack(namespace), after, now, size - len(rows)])
        rows += [_to_row(namespace, row) for row in found]
        if len(rows) == size:
            return rows, Cursor(position, rows[-1].id)
        position, after = position + 1, 0
    return rows, Cursor(position)


async def has_more_than(tables: Tables, prefix: Namespace, count: int) -> bool:
    query = (
        "SELECT 1 FROM flowfn_items WHERE namespace >= ? AND namespace < ? "
        "ORDER BY namespace LIMIT 1 OFFSET ?"
    )
    return bool(await tables.rows(query, [*span(prefix), count]))


async def by_id(
    tables: Tables, ids: Sequence[int], now: float | None, *, with_vectors: bool
) -> list[Row]:
    """Those of these items that exist, in the order given. With no `now`, expired ones too."""
    found = await tables.rows(
        f"SELECT id, key, created, updated, ttl, value, {'vectors' if with_vectors else 'NULL'}, "
        f"namespace, expires FROM flowfn_items WHERE id IN ({placeholders(len(ids))})",
        ids,
    )
    names = {packed: unpack(packed) for packed in {row[7] for row in found}}
    rows = {
        row[0]: _to_row(names[row[7]], row[:7])
        for row in found
        if now is None or row[8] is None or row[8] > now
    }
    return [rows[item] for item in ids if item in rows]


async def oldest(tables: Tables, among: Sequence[Namespace], now: float) -> dict[Namespace, int]:
    """The id of the oldest item in each of these namespaces that has one."""
    found = await tables.rows(
        "SELECT column1, (SELECT id FROM flowfn_items WHERE namespace BETWEEN column1 AND column1 "
        f"AND {LIVE} ORDER BY namespace, id LIMIT 1) "
        f"FROM (VALUES {', '.join(['(?)'] * len(among))}) AS wanted",
        [now, *map(pack, among)],
    )
    return {unpack(namespace): item for namespace, item in found if item is not None}


async def put(tables: Tables, row: Row) -> None:
    """Store an item. One that is replaced keeps its place and its time of creation."""
    await sweep(tables, row.updated)
    expires = None if row.ttl is None else row.updated + row.ttl
    await tables.change(
        "INSERT INTO flowfn_items (namespace, key, created, updated, ttl, value, vectors, expires) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (namespace, key) DO UPDATE SET "
        "updated = excluded.updated, ttl = excluded.ttl, value = excluded.value, "
        "vectors = excluded.vectors, expires = excluded.expires",
        [*place(row.namespace, row.key), *row[3:], expires],
    )


async def delete(tables: Tables, namespace: Namespace, key: str) -> None:
    statement = "DELETE FROM flowfn_items WHERE namespace = ? AND key = ?"
    await tables.change(statement, place(namespace, key))


async def refresh(tables: Tables, ids: Iterable[int], now: float) -> None:
    for item in ids:
        await tables.change("UPDATE flowfn_items SET expires = ? + ttl WHERE id = ?", [now, item])


async def sweep(tables: Tables, now: float) -> int:
    return await tables.change("DELETE FROM flowfn_items WHERE expires <= ?", [now])
