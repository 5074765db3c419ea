"""What a worker asks of the database: which runs are due, and which ticks have had their run."""

from __future__ import annotations

from collections.abc import Collection

from flowfn._model.records import DONE, FORMAT, Run
from flowfn._savers.schema import stored_flow
from flowfn._savers.tables import Tables, journal_range, placeholders


async def candidates(
    tables: Tables,
    flows: Collection[str],
    now: float,
    limit: int,
    others: Collection[tuple[str, str]] = (),
) -> list[Run]:
    """The oldest that are queued, the oldest whose time has come, and all that are running.

    SQL cannot tell whether a running run's holder lives. Each part reads only its own ranges of
    the index by `due`. `others` has the name and the module of each flow to leave out.
    """
    ids = (
        f"SELECT id FROM flowfn_runs WHERE flow IN ({placeholders(len(flows))}) AND due IS NOT NULL"
    )
    ids += " AND NOT (flow = ? AND coalesce(module, '') = ?)" * len(others)
    oldest = "ORDER BY due, id LIMIT ?"
    due = (
        f"{ids} AND status = 'running' "
        f"UNION ALL SELECT id FROM ({ids} AND status = 'queued' {oldest}) AS queued "
        f"UNION ALL SELECT id FROM ({ids} AND status IN ('paused', 'sleeping') AND due <= ? "
        f"{oldest}) AS woken"
    )
    parameters: list[object] = []
    for format in (1, FORMAT):  # Apart, as only the runs of one name are in the index's order.
        names = [stored_flow(flow, format) for flow in flows]
        names += [x for flow, module in others for x in (stored_flow(flow, format), module)]
        parameters += *names, *names, limit, *names, now, limit
    return await tables.select_runs(f"id IN ({due} UNION ALL {due})", parameters)


async def has_progressed(tables: Tables, run: Run) -> bool:
    """Whether a step has been done since this state of the run was stored."""
    found = await tables.rows(
        f"SELECT at + took FROM flowfn_journal WHERE place BETWEEN ? AND ? AND kind = {DONE} "
        "ORDER BY place DESC LIMIT 1",
        journal_range(run.id),
    )
    return bool(found) and (found[0][0] or 0) > run.updated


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
