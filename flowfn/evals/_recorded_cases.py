"""Cases from the runs that a flow has finished."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._api.operations import to_labels
from flowfn._api.parameters import Misfit
from flowfn._codec.preview import preview
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import Host
from flowfn._model import clock
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import SerializationError, UsageError
from flowfn._model.options import check_counts
from flowfn._model.records import Result, Run, Wait
from flowfn._model.tracebacks import warn_caller
from flowfn._runs.execution import INPUT, RESULT
from flowfn._runs.runs import NO_CALL
from flowfn._savers.tables import Condition, Tables, run_conditions
from flowfn.evals._case_runs import answers_given
from flowfn.evals._results import Case
from flowfn.evals._takes import Takes

_RUNS_PER_READ = 200


class _Stored(NamedTuple):
    run: Run
    input: bytes | None
    result: Result | None
    answers: list[Wait]


def recorded_cases(
    flow: AnyFlow,
    *,
    labels: Mapping[str, str] | None = None,
    since: datetime | Duration | None = None,
    limit: int | None = None,
) -> list[Case]:
    """A case for each run that is done, newest first. What it returned is what is expected.

    A case gives the answers that its run was given. A run that went on from the state of an earlier
    one, as a later turn of a conversation does, is left out: a case begins with no state.

    Args:
        since: Only the runs that began after this time, or within this duration.
    """
    if not isinstance(flow, BaseFlow):
        raise UsageError(
            f"recorded_cases() takes a flow, a graph or an agent, not {preview(flow)}."
        )
    check_counts(limit=0 if limit is None else limit)
    tests = run_conditions(flow.name, ["done"], to_labels(labels), None)[1:]  # Not only current.
    if since is not None:
        ago = not isinstance(since, datetime)
        moment = clock.current.now() - to_seconds(since, "since=") if ago else since.timestamp()
        tests.append(Condition("created >= ?", [moment]))
    if Takes(flow).is_state or "previous" in flow._program._injectable:
        tests.append(Condition("parent IS NULL"))
    return blocking(_collect, flow, tests, limit)


async def _collect(
    host: Host, flow: AnyFlow, tests: list[Condition], limit: int | None
) -> list[Case]:
    cases: list[Case] = []
    takes, left_out, before = Takes(flow), [], 2**62
    while limit is None or len(cases) < limit:
        count = _RUNS_PER_READ if limit is None else min(limit - len(cases), _RUNS_PER_READ)
        read = partial(_page, tests=[*tests, Condition("id < ?", [before])], count=count)
        if not (page := await host.read(flow._storage()._saver, read)):
            break
        before = page[-1].run.id
        for stored in page:
            run = stored.run
            is_call = run.call != NO_CALL and not (run.was_continued or run.is_continuation)
            if is_call and not flow._program.origin.is_foreign(run):
                try:
                    cases.append(_to_case(flow, takes, stored))
                except (SerializationError, Misfit) as error:
                    left_out.append(f"The first is on thread {run.thread!r}: {error}")
    if left_out:
        warn_caller(f"Of the recorded runs, {len(left_out):,} make no case. {left_out[0]}")
    return cases


async def _page(tables: Tables, tests: list[Condition], count: int) -> list[_Stored]:
    where, parameters = Condition.all_of(tests)
    found = await tables.select_runs(f"{where} ORDER BY id DESC LIMIT ?", [*parameters, count])
    return [
        _Stored(
            x, await tables.input(x.id), await tables.result(x.id), await answers_given(tables, x)
        )
        for x in found
    ]


def _to_case(flow: AnyFlow, takes: Takes, stored: _Stored) -> Case:
    run, codec = stored.run, flow._storage()._codec
    if stored.input is None or stored.result is None:
        raise Misfit("Its arguments are not stored.")
    metadata: dict[str, Any] = {"thread_id": run.thread, "labels": run.labels}
    if stored.answers:
        metadata["answers"] = [codec.load(x.answer or b"", x.step) for x in stored.answers]
    inputs = takes.inputs_of(*codec.load(stored.input, INPUT))
    return Case(inputs, codec.load(stored.result.value, RESULT), run.uid, metadata)
