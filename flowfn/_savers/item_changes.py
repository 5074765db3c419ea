"""Which of a store's items were written since a reader last looked.

Triggers stamp each item that is written, so writers of every version take part. On SQLite a stamp
comes from a counter. On PostgreSQL it is the id of the writer's transaction, so that no writer
waits for another. An item from before the migration has none until it is written again.
"""

from __future__ import annotations

from typing import NamedTuple

from flowfn._savers.namespaces import Namespace, span
from flowfn._savers.tables import Tables

UNDER_PREFIX = "namespace >= ? AND namespace < ?"


class Mark(NamedTuple):
    """A moment in a database's history."""

    era: object
    """It changes if the database may have been replaced, as by a backup."""
    next_stamp: int
    uncommitted: str
    """The earlier stamps that may yet appear, with commas between them."""

    def follows(self, earlier: Mark) -> bool:
        """Whether it sees every commit that the other saw. A commit need not move `next_stamp`."""
        if self.era != earlier.era or self.next_stamp < earlier.next_stamp:
            return False
        unseen = set(self.uncommitted.split(",")) - {"", *earlier.uncommitted.split(",")}
        return all(int(stamp) >= earlier.next_stamp for stamp in unseen)


async def mark(tables: Tables) -> Mark:
    [(era, snapshot)] = await tables.rows(tables.dialect.item_mark)
    _, next_stamp, uncommitted = snapshot.split(":")
    return Mark(era, int(next_stamp), uncommitted)


async def every(tables: Tables, prefix: Namespace) -> list[int]:
    found = await tables.rows(f"SELECT id FROM flowfn_items WHERE {UNDER_PREFIX}", span(prefix))
    return sorted(row[0] for row in found)


async def between(tables: Tables, prefix: Namespace, then: Mark, now: Mark) -> list[int]:
    """The ids of the items written between two marks. Deleted ones are not among them."""
    if tables.dialect.plan_anew is not None:
        await tables.change(tables.dialect.plan_anew)
    found = await tables.rows(
        "SELECT item, (SELECT namespace FROM flowfn_items WHERE id = item) FROM flowfn_item_stamps "
        f"WHERE stamp >= ? AND stamp < ? OR stamp IN ({then.uncommitted or -1})",
        [then.next_stamp, now.next_stamp],
    )
    first, bound = span(prefix)
    return sorted(item for item, namespace in found if namespace and first <= namespace < bound)
