"""The triggers by which a database refuses each cell that is not sealed with its present key.

They hold against processes that connected before it had that key, of any version. Replacing them
waits for the writes under way, so no cell of an earlier key is committed afterwards.
"""

from __future__ import annotations

from flowfn._encryption.columns import NEVER_NULL, TABLES, sealed_columns
from flowfn._encryption.keys import prefix_of
from flowfn._savers.schema import REFUSAL, Column, Connection, Dialect

WRONG_KEY = "This database is encrypted, and this process lacks its key. Restart it with the key"


def is_stale(column: Column, key_id: str, dialect: Dialect, row: str = "") -> str:
    """SQL for whether a cell has yet to be sealed with this key. It is NULL for most NULLs."""
    prefix = prefix_of(key_id)
    start = f"substr({row}{column.name}, 1, {len(prefix)})"
    if column.name == NEVER_NULL:
        start = f"coalesce({start}, '')"
    return f"{start} <> CAST('{prefix}' AS {dialect.blob if column.type == '{blob}' else 'TEXT'})"


async def install(connection: Connection, key_id: str) -> None:
    dialect = connection.dialect

    def reworded(sql: str) -> str:
        return sql.replace(REFUSAL, WRONG_KEY).replace("flowfn_refuse", "flowfn_refuse_unsealed")

    if dialect.define_refusal:
        await connection.change(reworded(dialect.define_refusal))
    for table in TABLES:
        tests = {c.name: is_stale(c, key_id, dialect, "NEW.") for c in sealed_columns(table)}
        triggers = [(f"{table}_sealed", "INSERT", " OR ".join(tests.values()))]
        triggers += [(f"{table}_sealed_{c}", f"UPDATE OF {c}", test) for c, test in tests.items()]
        for name, event, test in triggers:
            await connection.change(dialect.drop_trigger.format(name=name, table=table))
            await connection.change(
                f"CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW WHEN ({test}) "
                + reworded(dialect.refuse)
            )
