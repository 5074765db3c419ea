"""Seal every cell of a database with a saver's first key, while others go on using it.

Each batch is a transaction, and the database names the earlier keys until the last is done. So
this may be killed at any point, and run again.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from flowfn._encryption.columns import TABLES, sealed_columns
from flowfn._encryption.guards import is_stale
from flowfn._encryption.keyring import PLAIN, Keyring, Unsealed, sealed, set_key_ids, switch
from flowfn._model.errors import StorageError
from flowfn._savers.migration import key_ids
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables, placeholders

_ROWS_PER_BATCH = 500
_BYTES_PER_BATCH = 8 * 2**20
# SQLite's writers poll for the lock, so a batch is followed by a rest of its own length.
_LONGEST_REST = 0.3


class Rewritten(NamedTuple):
    key_id: str
    rows: int


class _Batch(NamedTuple):
    rows: int
    last: Sequence[Any]
    """The key of the last row that it looked at. It is empty at the table's end."""


def rewrite(saver: Saver, keyring: Keyring) -> Rewritten:
    def commit(transaction: Unsealed) -> Any:
        written = saver.write(transaction, may_block=True)
        written.block()
        return written.result()

    ids = commit(Unsealed(_begin, keyring))
    rows = 0
    for table in TABLES if len(ids) > 1 else ():
        last: Sequence[Any] = ()
        while True:
            began = time.monotonic()
            count, last = commit(Unsealed(_batch, keyring, ids, table, last))
            rows += count
            if not last:
                break
            time.sleep(min(time.monotonic() - began, _LONGEST_REST))
    if PLAIN in ids:
        saver.erase_deleted()
    commit(Unsealed(_end, keyring, ids))
    return Rewritten(ids[0], rows)


async def _begin(keyring: Keyring, tables: Tables) -> list[str]:
    await tables.lock_all()
    before = await key_ids(tables) or [PLAIN]
    ids = list(dict.fromkeys([keyring.keys[0].id, *before]))
    keyring.cipher(ids)  # It refuses if a key is missing.
    if ids != before:
        await switch(tables, ids)
    return ids


async def _batch(
    keyring: Keyring, ids: list[str], table: str, after: Sequence[Any], tables: Tables
) -> _Batch:
    await _check_unchanged(keyring, ids, tables)
    keys, columns = TABLES[table].key.split(), sealed_columns(table)
    key, marks = ", ".join(keys), placeholders(len(keys))
    size = " + ".join(f"coalesce(length({column.name}), 0)" for column in columns)
    stale = " OR ".join(is_stale(column, ids[0], tables.dialect) for column in columns)
    where = f"WHERE ({key}) > ({marks})" if after else ""
    query = f"SELECT {size}, {stale}, {key} FROM {table} {where} ORDER BY {key} LIMIT ?"
    found = await tables.rows(query, [*after, _ROWS_PER_BATCH])
    fitting = sum(total <= _BYTES_PER_BATCH for total in accumulate(row[0] for row in found))
    found = found[: max(1, fitting)]

    names, one = [column.name for column in columns], f"WHERE ({key}) = ({marks})"
    select = f"SELECT {', '.join(names)} FROM {table} {one} {tables.dialect.for_update}"
    update = f"UPDATE {table} SET {' = ?, '.join(names)} = ? {one}"
    opened, count = sealed(tables, keyring.cipher(ids)), 0
    for _, is_due, *place in found:
        try:
            for cells in await opened.rows(select, place) if is_due else ():
                count += await opened.change(update, [*cells, *place])
        except StorageError as error:
            raise StorageError(f"{error} It is in {table}, at ({key}) = {place}.") from None
    return _Batch(count, found[-1][2:] if found else ())


async def _end(keyring: Keyring, ids: list[str], tables: Tables) -> None:
    await tables.lock_all()
    await _check_unchanged(keyring, ids, tables)
    await set_key_ids(tables, ids[:1])


async def _check_unchanged(keyring: Keyring, ids: list[str], tables: Tables) -> None:
    if await key_ids(tables) not in (ids, ids[:1]):
        raise StorageError(
            f"{keyring.where} was given another key meanwhile. Nothing is lost. Keep all of the "
            "keys until `flowfn encrypt` has run to its end."
        )
