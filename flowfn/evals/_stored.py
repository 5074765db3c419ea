"""Stored evaluations. Reading one loads no stored value, and so needs none of the user's code.

An evaluation is a run of the flow `EVALUATION`. Its notes say what it evaluates, the record of each
of its steps has one result as JSON, and its own result has the counts and the means.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from flowfn._checkpointers.base import Checkpointer
from flowfn._checkpointers.opening import CheckpointerLike, default_checkpointer, to_checkpointer
from flowfn._codec import views
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import Host, Journal, RunningStep, detail_of
from flowfn._model.errors import UnknownThread
from flowfn._model.options import check_counts
from flowfn._model.outcome import to_datetime
from flowfn._model.records import EVALUATION, ROOT, Run, Status
from flowfn._runs.details import stored_view
from flowfn._runs.runs import read_statuses, status_of
from flowfn._savers.schema import stored_flows
from flowfn._savers.tables import Tables
from flowfn.evals._json import _load_result, means_json, record_json
from flowfn.evals._results import Report, Result
from flowfn.evals._statistics import Mean

THREAD_PREFIX = "evaluation-"
_RESULT_NOTE = "result"
"""In the detail of a case's step: its place in the report, and its result."""
_LONGEST_PREVIEW = 120

# The range of threads has an index, which the flow has not. "." follows "-".
_OURS = "thread > ? AND thread < ? AND flow IN (?, ?)"
_OUR_PARAMETERS = THREAD_PREFIX, THREAD_PREFIX[:-1] + ".", *stored_flows(EVALUATION)


@dataclass(frozen=True)
class Evaluation:
    """A stored evaluation, as `evaluations` lists it."""

    id: str
    """The id of its own run."""
    thread_id: str
    flow: str
    name: str | None
    status: Status
    created_at: datetime
    total: int
    """How many results it has when it is done: its cases times its repetitions."""
    counts: Mapping[str, int]
    means: Mapping[str, Mean]
    """These two are empty until it is done."""
    _load: Callable[[], Report] = field(repr=False, compare=False)

    def report(self) -> Report:
        """Its results so far. Inputs and outputs are JSON values here, as in `to_json()`."""
        return self._load()


def evaluations(
    checkpointer: CheckpointerLike | None = None,
    *,
    flow: str | None = None,
    name: str | None = None,
    limit: int | None = None,
) -> list[Evaluation]:
    """The evaluations in a checkpointer, or in the default one, newest first.

    Args:
        flow: Only those of the flow of this name.
        name: Only those that were given this name.
    """
    check_counts(limit=0 if limit is None else limit)
    storage = default_checkpointer() if checkpointer is None else to_checkpointer(checkpointer)
    look = partial(list_evaluations, storage=storage, flow=flow, name=name, limit=limit)
    return blocking(read_statuses, storage._saver, look)


async def list_evaluations(
    tables: Tables,
    storage: Checkpointer,
    *,
    flow: str | None = None,
    name: str | None = None,
    limit: int | None = None,
) -> list[Evaluation]:
    def is_wanted(run: Run) -> bool:
        about = notes_of(run)
        return flow in (None, about["flow"]) and name in (None, about["name"])

    found = await tables.select_runs(f"{_OURS} ORDER BY id DESC", _OUR_PARAMETERS)
    return [await describe(tables, storage, run) for run in [*filter(is_wanted, found)][:limit]]


async def newest_runs(tables: Tables, before: int | None, limit: int) -> list[Run]:
    """The runs of evaluations, from before the run with that number."""
    where = f"{_OURS} AND id < ? ORDER BY id DESC LIMIT ?"
    return await tables.select_runs(where, [*_OUR_PARAMETERS, before or 2**62, limit])


async def find_run(tables: Tables, id: str) -> Run | None:
    """The run of the evaluation that has this id."""
    found = await tables.select_runs(f"{_OURS} AND uid = ?", [*_OUR_PARAMETERS, id])
    return found[0] if found else None


async def describe(tables: Tables, storage: Checkpointer, run: Run) -> Evaluation:
    result = await tables.result(run.id) if run.status == "done" else None
    view = stored_view(result.view if result else None)
    summary = view.value if view and view.is_whole else {"counts": {}, "means": {}}
    if result and not summary["counts"]:  # It has a custom serializer, or hundreds of scores.
        summary = summary_of(await read_report(tables, run))
    about = notes_of(run)
    return Evaluation(
        id=run.uid,
        thread_id=run.thread,
        flow=about["flow"],
        name=about["name"],
        status=status_of(run, await tables.now()),
        created_at=to_datetime(run.created),
        total=about["total"],
        counts=summary["counts"],
        means={name: Mean(**mean) for name, mean in summary["means"].items()},
        _load=partial(blocking, _load_again, storage, run.uid),
    )


async def read_report(tables: Tables, run: Run) -> Report:
    journal = Journal(run.uid, await tables.records(run.id, values=False))
    noted = (
        detail_of(entry.done).get(_RESULT_NOTE) for entry in journal.scopes.get(ROOT, {}).values()
    )
    results = [_load_result(result) for _, result in sorted(filter(None, noted))]
    return Report("evaluation", notes_of(run)["flow"], results, notes_of(run)["name"])


async def _load_again(host: Host, storage: Checkpointer, id: str) -> Report:
    async def look(tables: Tables) -> Report:
        if (run := await find_run(tables, id)) is None:
            raise UnknownThread(f"The evaluation {id} was deleted after it was listed.")
        return await read_report(tables, run)

    return await host.read(storage._saver, look)


def note_result(step: RunningStep, place: int, result: Result) -> None:
    noted = record_json(result)
    if step.attempt.codec.dump_view(None) is None:  # Its serializer may be there to encrypt.
        for name in noted.keys() & {"inputs", "expected", "output"}:
            noted[name] = views.view(noted[name], _LONGEST_PREVIEW).value
    step.note(_RESULT_NOTE, [place, noted])


def notes_for(flow: str, name: str | None, total: int) -> str:
    return json.dumps({"flow": flow, "name": name, "total": total})


def summary_of(report: Report) -> dict[str, Any]:
    return {"counts": report.counts, "means": means_json(report.means)}


def notes_of(run: Run) -> dict[str, Any]:
    about: dict[str, Any] = json.loads(run.notes or "{}")
    return about
