"""Cases from the runs that a flow has finished."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._api.parameters import Misfit
from flowfn._codec.preview import preview
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import Host
from flowfn._model.errors import SerializationError, UsageError
from flowfn._model.queueing import When
from flowfn._model.records import Result, Run, Wait
from flowfn._model.tracebacks import warn_caller
from flowfn._runs.execution import INPUT, RESULT
from flowfn._runs.runs import NO_CALL
from flowfn._savers.tables import Condition, Tables
from flowfn.evals._case_runs import answers_given
from flowfn.evals._results import Case
from flowfn.evals._selection import conditions, selected_runs
from flowfn.evals._takes import Takes


class _Stored(NamedTuple):
    run: Run
    input: bytes | None
    result: Result | None
    answers: list[Wait]


def recorded_cases(
    flow: AnyFlow,
    *,
    labels: Mapping[str, str] | None = None,
    since: When | None = None,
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
    tests = conditions(flow, ["done"], labels, since, limit)
    return blocking(_collect, flow, tests, limit)


async def _collect(
    host: Host, flow: AnyFlow, tests: list[Condition], limit: int | None
) -> list[Case]:
    cases: list[Case] = []
    takes, left_out = Takes(flow), []
    has_memory = takes.is_state or "previous" in flow._program._injectable
    async with aclosing(selected_runs(host, flow, tests, None)) as found:
        while len(cases) != limit and (run := await anext(found, None)):
            is_call = run.call != NO_CALL and not (run.was_continued or run.is_continuation)
            if is_call and not (has_memory and run.parent is not None):
                stored = await host.read(flow._storage()._saver, partial(_read, run=run))
                try:
                    cases.append(_to_case(flow, takes, stored))
                except (SerializationError, Misfit) as error:
                    left_out.append(f"The first is on thread {run.thread!r}: {error}")
    if left_out:
        warn_caller(f"Of the recorded runs, {len(left_out):,} make no case. {left_out[0]}")
    return cases


async def _read(tables: Tables, run: Run) -> _Stored:
    input, result = await tables.input(run.id), await tables.result(run.id)
    return _Stored(run, input, result, await answers_given(tables, run))


def _to_case(flow: AnyFlow, takes: Takes, stored: _Stored) -> Case:
    run, codec = stored.run, flow._storage()._codec
    if stored.input is None or stored.result is None:
        raise Misfit("Its arguments are not stored.")
    metadata: dict[str, Any] = {"thread_id": run.thread, "labels": run.labels}
    if stored.answers:
        metadata["answers"] = [codec.load(x.answer or b"", x.step) for x in stored.answers]
    inputs = takes.inputs_of(*codec.load(stored.input, INPUT))
    return Case(inputs, codec.load(stored.result.value, RESULT), run.uid, metadata)
