"""`backtest`: what the present code would have made of the runs that a flow has finished."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

from flowfn._api.flow import AnyFlow, require_flow
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, Settings, running_step
from flowfn._model.errors import UsageError
from flowfn._model.options import check_options
from flowfn._model.queueing import When
from flowfn._model.records import Run
from flowfn._model.resources import Resources
from flowfn._model.tracebacks import warn_caller
from flowfn._savers.tables import Tables
from flowfn.evals._rerun import Rerun, refusal
from flowfn.evals._results import Report
from flowfn.evals._retrial import Retrial
from flowfn.evals._scoring import Scorers, ScorersLike
from flowfn.evals._selection import conditions, selected_runs

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BacktestOptions(TypedDict, total=False):
    labels: Mapping[str, str] | None
    since: When | None
    limit: int | None
    rerun: Iterable[Any]
    scorers: ScorersLike | None
    context: Any


def backtest(flow: AnyFlow, **options: Unpack[BacktestOptions]) -> Report:
    """Replay a flow's done and failed runs against the present code, and write nothing.

    The bodies of flows do run. No task does, unless `rerun` names it.

    Args:
        labels: Take only the runs that have these.
        since: Take only the runs that began after this time, or at most so long ago.
        limit: Take at most so many, the newest first.
        rerun: The tasks, nodes, tools, middleware and models that really run, or their names.
        scorers: Functions that score each new output.
        context: What `get_runtime().context` gives, since a run does not store its own.
    """
    return blocking(_backtest, flow, options)


async def abacktest(flow: AnyFlow, **options: Unpack[BacktestOptions]) -> Report:
    """`backtest`, for async callers."""
    return await awaiting(_backtest, flow, options)


async def _backtest(host: Host, flow: AnyFlow, options: BacktestOptions) -> Report:
    check_options("backtest()", options, BacktestOptions)
    require_flow(flow, "backtest()", "a function under @entrypoint, a compiled graph or an agent")
    if running_step() is not None:
        raise UsageError("backtest() was called in a flow or a task. Call it outside any.")
    limit, resources = options.get("limit"), Resources(options.get("context"))
    tests = conditions(flow, ("done", "failed"), options.get("labels"), options.get("since"), limit)
    names, runs = Rerun(options.get("rerun", ())), partial(selected_runs, host, flow, tests, limit)
    job = flow._program.job(flow._receiver, None, Settings(resources=resources))
    retrial = Retrial(host, flow, job, names, Scorers(options.get("scorers")))
    if names.texts:
        await _check_names(host, flow, names, runs())
    results = [await retrial.of(run) async for run in runs()]
    if names.unmet and results and all(each.status == "same" for each in results):
        warn_caller(
            f"rerun= names {min(names.unmet)}(), but none of the runs came to a call of it, so the "
            "backtest says nothing about it. If it was defined anew, pass the one that is in use."
        )
    return Report("backtest", flow.name, results)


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
