"""`backtest`: what the present code would have made of the runs that a flow has finished."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._api.operations import to_labels
from flowfn._codec.preview import preview
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, Settings, running_step
from flowfn._model import clock
from flowfn._model.errors import UsageError
from flowfn._model.options import check_counts
from flowfn._model.queueing import When
from flowfn._model.records import Run
from flowfn._model.resources import Resources
from flowfn._savers.tables import Condition, Tables, run_conditions
from flowfn.evals._rerun import Rerun, refusal
from flowfn.evals._results import Report
from flowfn.evals._retrial import Retrial
from flowfn.evals._scoring import Scorers, ScorersLike

_RUNS_PER_READ = 200


def backtest(
    flow: AnyFlow,
    *,
    labels: Mapping[str, str] | None = None,
    since: When | None = None,
    limit: int | None = None,
    rerun: Iterable[Any] = (),
    scorers: ScorersLike | None = None,
    context: Any = None,
) -> Report:
    """Replay a flow's done and failed runs against the present code, and write nothing.

    The bodies of flows do run. No task does, unless `rerun` names it.

    Args:
        labels: Take only the runs that have these.
        since: Take only the runs that began after this time, or at most so long ago.
        limit: Take at most so many, the newest first.
        rerun: The tasks that really run, or their names.
        scorers: Functions that score each new output.
        context: What `get_runtime().context` gives, since a run does not store its own.
    """
    return blocking(_backtest, flow, labels, since, limit, rerun, scorers, context)


async def abacktest(
    flow: AnyFlow,
    *,
    labels: Mapping[str, str] | None = None,
    since: When | None = None,
    limit: int | None = None,
    rerun: Iterable[Any] = (),
    scorers: ScorersLike | None = None,
    context: Any = None,
) -> Report:
    """`backtest`, for async callers."""
    return await awaiting(_backtest, flow, labels, since, limit, rerun, scorers, context)


async def _backtest(
    host: Host,
    flow: AnyFlow,
    labels: Mapping[str, str] | None,
    since: When | None,
    limit: int | None,
    rerun: Iterable[Any],
    scorers: ScorersLike | None,
    context: Any,
) -> Report:
    if not isinstance(flow, BaseFlow):
        raise UsageError(
            "backtest() takes a function under @entrypoint, a compiled graph or an agent, not "
            f"{preview(flow)}."
        )
    if flow._lacks_self:
        raise UsageError(f"{flow.name} is a method. Write backtest(instance.{flow.__name__}).")
    if running_step() is not None:
        raise UsageError("backtest() was called in a flow or a task. Call it outside any.")
    check_counts(limit=0 if limit is None else limit)
    # Those that are no longer the current run of their thread count too.
    tests = run_conditions(flow.name, ("done", "failed"), to_labels(labels), None)[1:]
    if since is not None:
        tests.append(Condition("created >= ?", [_start_of(since)]))
    names, runs = Rerun(rerun), partial(_finished_runs, host, flow, tests, limit)
    job = flow._program.job(flow._receiver, None, Settings(resources=Resources(context)))
    retrial = Retrial(host, flow, job, names, Scorers(scorers))
    if names.texts:
        await _check_names(host, flow, names, runs())
    return Report("backtest", flow.name, [await retrial.of(run) async for run in runs()])


def _start_of(since: When) -> float:
    if isinstance(since, datetime):
        return since.timestamp()
    if isinstance(since, bool) or not isinstance(since, int | float | timedelta):
        raise UsageError(f"since= takes a datetime, a timedelta or seconds, not {preview(since)}.")
    return clock.current.now() - clock.to_seconds(since, "since=")


async def _finished_runs(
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


async def _check_names(
    host: Host, flow: AnyFlow, names: Rerun, runs: AsyncGenerator[Run, None]
) -> None:
    """Refuse a misspelt name before anything runs. A task that a body makes is only in records."""
    recorded, unknown = set[str](), names.unknown()
    while unknown and (run := await anext(runs, None)):
        read = partial(Tables.records, run=run.id, values=False)
        found = {each.name or "" for each in await host.read(flow._storage()._saver, read)}
        if found - recorded:
            recorded |= found
            unknown = names.unknown(recorded)
    await runs.aclose()
    if unknown:
        raise refusal(min(unknown), recorded)
