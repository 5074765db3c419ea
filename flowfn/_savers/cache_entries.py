"""The cache's SQL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from flowfn._savers.namespaces import LIVE, Namespace, pack, place
from flowfn._savers.tables import Tables

FullKey = tuple[Namespace, str]


async def get(tables: Tables, keys: Iterable[FullKey], now: float) -> dict[FullKey, bytes]:
    query = f"SELECT value FROM flowfn_cache WHERE namespace = ? AND key = ? AND {LIVE}"
    found = {}
    for key in keys:
        for (value,) in await tables.rows(query, [*place(*key), now]):
            found[key] = value
    return found


async def put(
    tables: Tables, entries: Iterable[tuple[FullKey, bytes, float | None]], now: float
) -> None:
    """Store entries, each a key, a value and an expiry, and delete those that have expired."""
    await tables.change("DELETE FROM flowfn_cache WHERE expires <= ?", [now])
    for key, value, expires in entries:
        await tables.change(
            "INSERT INTO flowfn_cache (namespace, key, expires, value) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (namespace, key) "
            "DO UPDATE SET expires = excluded.expires, value = excluded.value",
            [*place(*key), expires, value],
        )


async def clear(tables: Tables, namespaces: Sequence[Namespace] | None) -> None:
    if namespaces is None:
        await tables.change("DELETE FROM flowfn_cache")
    for namespace in namespaces or ():
        await tables.change("DELETE FROM flowfn_cache WHERE namespace = ?", [pack(namespace)])
