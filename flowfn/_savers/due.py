"""What a worker asks of the database: which runs are due, and which ticks have had their run."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial

from flowfn._model.records import DONE, FORMAT, Run
from flowfn._savers.schema import Dialect, stored_flow, stored_flows
from flowfn._savers.tables import Tables, journal_range, placeholders


async def candidates(
    tables: Tables,
    flows: Collection[str],
    now: float,
    limit: int,
    others: Collection[tuple[str, str]] = (),
    *,
    running: bool = True,
    locks: bool = False,
) -> list[Run]:
    """The first that are queued, the oldest whose time has come, and all that are `running`.

    SQL cannot tell whether a running run's holder lives. Each part reads only its own ranges of
    the index by `due`. `others` has the name and the module of each flow to leave out.
    With `locks`, it locks those that wait and passes over any that are locked, so that workers who
    claim at the same time get different ones.
    """
    wanted = "due IS NOT NULL" + " AND NOT (flow = ? AND coalesce(module, '') = ?)" * len(others)
    first = partial(_first_due, tables.dialect, len(flows), locks)
    due = (
        f"SELECT id FROM flowfn_runs WHERE flow IN ({placeholders(len(flows))}) AND {wanted} "
        f"AND status = 'running' AND {running} UNION ALL {first(['queued'], wanted)} "
        f"UNION ALL {first(['paused', 'sleeping'], f'{wanted} AND due <= ?')}"
    )
    parameters: list[object] = []
    for format in (1, FORMAT):  # Apart, as only the runs of one name are in the index's order.
        names = [stored_flow(flow, format) for flow in flows]
        names += [x for flow, module in others for x in (stored_flow(flow, format), module)]
        parameters += *names, *names, limit, *names, now, limit
    return await tables.select_runs(f"id IN ({due} UNION ALL {due})", parameters)


def _first_due(
    dialect: Dialect, flows: int, locks: bool, statuses: Sequence[str], test: str
) -> str:
    """A query for the first ids. Its parameters are the flows, those of the test, and a limit."""
    if not dialect.has_lateral:  # SQLite leaves each range of an IN once it can add nothing.
        listed = ", ".join(map(repr, statuses))
        where = f"flow IN ({placeholders(flows)}) AND status IN ({listed}) AND {test}"
        ids = f"SELECT id FROM flowfn_runs WHERE {where} ORDER BY due, id LIMIT ?"
        return f"SELECT id FROM ({ids}) AS found"
    # PostgreSQL would sort all the rows of an IN, and with `id` in the order, all that tie.
    names = ", ".join([f"({dialect.typed.format('TEXT')})"] * flows)
    kinds = ", ".join(f"({status!r})" for status in statuses)
    where = f"flow = f.column1 AND status = s.column1 AND {test}"
    ids = f"SELECT id FROM flowfn_runs WHERE {where} ORDER BY due LIMIT ?"
    return (
        f"SELECT id FROM (VALUES {names}) AS f, (VALUES {kinds}) AS s, "
        f"LATERAL ({ids} {dialect.skip_locked * locks}) AS found"
    )


async def timed_parents(tables: Tables, flows: Collection[str]) -> list[Run]:
    """The paused runs that have children, and a time at which they wake."""
    names = [name for flow in flows for name in stored_flows(flow)]
    where = f"flow IN ({placeholders(len(names))}) AND status = 'paused' AND due IS NOT NULL"
    return await tables.select_runs(f"{where} AND has_children = 1", names)


async def has_progressed(tables: Tables, run: Run) -> bool:
    """Whether a step has been done since this state of the run was stored."""
    found = await tables.rows(
        f"SELECT at + took FROM flowfn_journal WHERE place BETWEEN ? AND ? AND kind = {DONE} "
        "ORDER BY place DESC LIMIT 1",
        journal_range(run.id),
    )
    return bool(found) and (found[0][0] or 0) > run.updated


async def first_ticket_look(tables: Tables) -> float:
    """By the database's clock, when the tickets of limits next need a transaction."""
    [(at,)] = await tables.rows("SELECT min(look_at) FROM flowfn_tickets WHERE look_at IS NOT NULL")
    return math.inf if at is None else float(at)


async def has_ticks(tables: Tables, schedule: str) -> bool:
    return bool(await tables.rows("SELECT 1 FROM flowfn_ticks WHERE schedule = ?", [schedule]))


async def last_tick(tables: Tables, schedule: str, default: float) -> float:
    """The last tick that was handled. A schedule that is new here begins at `default`."""
    sql = "INSERT INTO flowfn_ticks (schedule, tick) VALUES (?, ?) ON CONFLICT DO NOTHING"
    await tables.change(sql, [schedule, default])
    [(tick,)] = await tables.rows("SELECT tick FROM flowfn_ticks WHERE schedule = ?", [schedule])
    return float(tick)


async def claim_tick(tables: Tables, schedule: str, tick: float) -> bool:
    """Take a tick. This gives True to just one of those who ask."""
    sql = "UPDATE flowfn_ticks SET tick = ? WHERE schedule = ? AND tick < ?"
    return bool(await tables.change(sql, [tick, schedule, tick]))


async def rewind_ticks(tables: Tables, schedule: str, last: float, to: float) -> None:
    """Go back from a tick in the future, unless another has done so. That tick stays handled."""
    sql = "UPDATE flowfn_ticks SET tick = ? WHERE schedule = ? AND tick = ?"
    await tables.change(sql, [to, schedule, last])
    await last_tick(tables, f"{schedule} {last}", last)


async def was_rewound_from(tables: Tables, schedule: str, tick: float) -> bool:
    return await has_ticks(tables, f"{schedule} {tick}")
