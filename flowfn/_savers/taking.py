"""What must be locked and read to take runs, in as many statements for a batch as for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flowfn._model.records import Run
from flowfn._model.typevars import T
from flowfn._savers.lease import Moment
from flowfn._savers.tables import Tables, journal_range, placeholders

BATCH = 16
"""The most runs that these functions take."""

_SPAN = journal_range(1)[0]
# For an EXISTS, PostgreSQL may scan a table in the hope of an early match. These use the indexes.
_SURVEY = (
    f"SELECT r.id, j.value, (SELECT max(place) FROM flowfn_journal WHERE place > r.id * {_SPAN} "
    f"AND place < (r.id + 1) * {_SPAN}), (SELECT run FROM flowfn_results WHERE run = r.id), "
    "(SELECT min(run) FROM flowfn_waits WHERE run = r.id), "
    "(SELECT min(received) FROM flowfn_messages WHERE thread = r.thread) "
    f"FROM flowfn_runs AS r LEFT JOIN flowfn_journal AS j ON j.place = r.id * {_SPAN} WHERE r.id"
)


class Survey(NamedTuple):
    """What is stored for a run whose thread is locked. Most that are queued have only an input."""

    at: tuple[Moment, float]
    """When it was read, by this process's clocks and then by the database's."""
    input: bytes | None
    has_records: bool
    has_result: bool
    has_waits: bool
    has_messages: bool


def _padded(items: list[T]) -> list[T]:
    """One item or a whole batch, so that each query has only two forms to prepare."""
    return items if len(items) == 1 else items + items[-1:] * (BATCH - len(items))


async def survey(tables: Tables, runs: Sequence[Run]) -> dict[int, Survey]:
    ids, at = _padded([run.id for run in runs]), (Moment.now(), await tables.now())
    rows = await tables.rows(f"{_SURVEY} IN ({placeholders(len(ids))})", ids)
    return {
        run: Survey(at, stored, *[each is not None for each in found])
        for run, stored, *found in rows
    }


async def lock_unchanged(tables: Tables, runs: Sequence[Run]) -> list[Run]:
    """Do as `Tables.try_lock` does for each, and return those that are still as they were seen."""
    if (query := tables.dialect.try_lock_thread) is not None:
        threads = _padded([run.thread for run in runs])
        [got] = await tables.rows("SELECT " + ", ".join([f"({query})"] * len(threads)), threads)
        runs = [run for run, is_locked in zip(runs, got, strict=False) if is_locked]
        if not runs:
            return []
    ids = _padded([run.id for run in runs])
    where = f"id IN ({placeholders(len(ids))}) {tables.dialect.skip_locked}"
    stored = {run.id: run for run in await tables.select_runs(where, ids)}
    return [run for run in runs if run.current and stored.get(run.id) == run]
