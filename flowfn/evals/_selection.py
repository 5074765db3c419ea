"""Choose among a flow's stored runs, by `labels=`, `since=` and `limit=`."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection, Mapping
from datetime import datetime, timedelta
from functools import partial

from flowfn._api.flow import AnyFlow
from flowfn._api.operations import to_labels
from flowfn._codec.preview import preview
from flowfn._lowlevel import Host
from flowfn._model import clock
from flowfn._model.errors import UsageError
from flowfn._model.options import check_counts
from flowfn._model.queueing import When
from flowfn._model.records import Run
from flowfn._savers.tables import Condition, Tables, run_conditions

_RUNS_PER_READ = 200


def conditions(
    flow: AnyFlow,
    statuses: Collection[str],
    labels: Mapping[str, str] | None,
    since: When | None,
    limit: int | None,
) -> list[Condition]:
    """Check the options. Runs that are no longer the current one of their thread count too."""
    check_counts(limit=0 if limit is None else limit)
    tests = run_conditions(flow.name, statuses, to_labels(labels), None)[1:]
    return tests if since is None else [*tests, Condition("created >= ?", [_start_of(since)])]


def _start_of(since: When) -> float:
    if isinstance(since, datetime):
        return since.timestamp()
    if isinstance(since, bool) or not isinstance(since, int | float | timedelta):
        raise UsageError(f"since= takes a datetime, a timedelta or seconds, not {preview(since)}.")
    return clock.current.now() - clock.to_seconds(since, "since=")


async def selected_runs(
    host: Host, flow: AnyFlow, tests: list[Condition], limit: int | None
) -> AsyncGenerator[Run, None]:
    """A page at a time, so that no read holds up the database and memory stays flat."""

    async def read(before: int, tables: Tables) -> list[Run]:
        where, parameters = Condition.all_of([*tests, Condition("id < ?", [before])])
        order = f"ORDER BY id DESC LIMIT {_RUNS_PER_READ}"
        return await tables.select_runs(f"{where} {order}", parameters)

    before, count, foreign = 2**62, 0, dict[str | None, bool]()
    while count != limit and (
        page := await host.read(flow._storage()._saver, partial(read, before))
    ):
        before = page[-1].id
        for run in page:
            if run.module not in foreign:
                foreign[run.module] = flow._program.origin.is_foreign(run)
            if count != limit and not foreign[run.module]:
                count += 1
                yield run
