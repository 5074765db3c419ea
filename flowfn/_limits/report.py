"""What the database says of its limits, for those who lack the code that declares them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from flowfn._limits.tickets import State
from flowfn._savers.tables import Tables

_LIVE = "flowfn_tickets AS t JOIN flowfn_runs AS r ON r.id = t.run"
_WAITS = (
    f"t.state IN ({State.BEHIND:d}, {State.ASIDE:d}, {State.STANDING:d}) "
    "AND r.status NOT IN ('done', 'failed', 'cancelled')"
)


@dataclass
class KeyUse:
    places: float = 0
    starts: float = 0
    """In the window that ends now."""
    waiting: int = 0


class LimitUse(NamedTuple):
    name: str
    concurrency: int | None
    rate: float | None
    per: float
    keys: dict[str, KeyUse]
    """Those that are in use, by their hashes. A limit with no `key` has at most one."""


class Waiter(NamedTuple):
    thread: str
    step_id: str
    key: str
    cost: float
    since: float


async def limits(tables: Tables) -> list[LimitUse]:
    """Every limit that was used in the last week, by name."""
    uses: dict[str, dict[str, KeyUse]] = defaultdict(lambda: defaultdict(KeyUse))
    sql = "SELECT name, line, sum(places), sum(starts) FROM flowfn_tickets WHERE state >= ?"
    for name, line, *taken in await tables.rows(
        f"{sql} GROUP BY name, line", [State.OFFERED.value]
    ):
        uses[name][line] = KeyUse(*taken)
    sql = "SELECT name, line, sum(cost) FROM flowfn_starts WHERE until > ? GROUP BY name, line"
    for name, line, starts in await tables.rows(sql, [await tables.now()]):
        uses[name][line].starts += starts
    sql = f"SELECT t.name, t.line, count(*) FROM {_LIVE} WHERE {_WAITS} GROUP BY t.name, t.line"
    for name, line, count in await tables.rows(sql):
        uses[name][line].waiting = count
    sql = "SELECT name, concurrency, rate, per FROM flowfn_limits ORDER BY name"
    return [
        LimitUse(name, concurrency and int(concurrency), rate, per, dict(uses[name]))
        for name, concurrency, rate, per in await tables.rows(sql)
    ]


async def waiters(tables: Tables, name: str, most: int = 100) -> list[Waiter]:
    """The first who wait for a limit, in their turn."""
    rows = await tables.rows(
        f"SELECT r.thread, t.step, t.line, t.since, t.places, t.starts FROM {_LIVE} "
        f"WHERE t.name = ? AND {_WAITS} ORDER BY t.rank, t.since LIMIT ?",
        [name, most],
    )
    return [
        Waiter(thread, step, line, max(costs), since) for thread, step, line, since, *costs in rows
    ]
