"""Replay unfinished runs against the present code. No task runs, and nothing is written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._codec.preview import preview_error
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import BUILT_IN, CalledStep, Entry, Host, Journal, Pause, Settings
from flowfn._lowlevel.dry_run import DryRun, ReplayedBody, task_names
from flowfn._model.errors import ReplayMismatch, SerializationError, UsageError
from flowfn._model.records import ROOT, Run
from flowfn._runs.namesakes import flow_for_run
from flowfn._savers.tables import Tables

Verdict = Literal["mismatch", "fails", "skips", "repeats", "doubts", "unchecked", "ok"]
_Remark = tuple[Verdict, str]

_WORST_FIRST = get_args(Verdict)
_RUNS_PER_READ = 200
_WAYS_TO_A_CONTEXT = {"runtime", "get_runtime", "config", "get_config"}


@dataclass(frozen=True)
class Finding:
    """What would become of one run under the present code."""

    thread_id: str
    run_id: str
    flow: str
    verdict: Verdict
    reasons: tuple[str, ...] = ()


def check_runs(*flows: AnyFlow, others: bool = False) -> list[Finding]:
    """Replay each unfinished run of these flows. Their bodies run, but no task does.

    With `others`, the runs of other flows in the same checkpointers are listed as "unchecked".
    """
    return blocking(_check_all, flows, others)


async def acheck_runs(*flows: AnyFlow, others: bool = False) -> list[Finding]:
    """`check_runs`, for async callers."""
    return await awaiting(_check_all, flows, others)


async def _check_all(host: Host, flows: Iterable[AnyFlow], others: bool) -> list[Finding]:
    by_storage: dict[object, dict[tuple[str, str | None], AnyFlow]] = {}
    for flow in flows:
        if not isinstance(flow, BaseFlow):
            raise UsageError(f"check_runs() takes functions under @entrypoint, not {flow!r}.")
        storage = flow._storage()
        identity = flow.name, flow._program.origin.module
        by_storage.setdefault(getattr(storage, "path", storage), {})[identity] = flow
    findings = []
    for by_name in by_storage.values():
        findings += await _check_storage(host, list(by_name.values()), others)
    return findings


async def _check_storage(host: Host, given: list[AnyFlow], others: bool) -> list[Finding]:
    storage, flows = given[0]._storage(), {flow._program.origin: flow for flow in given}
    findings: list[Finding] = []
    read_page, after = partial(Tables.unfinished_runs, limit=_RUNS_PER_READ), 0
    while page := await host.read(storage._saver, partial(read_page, after=after)):
        after = page[-1].id
        for run in (each for each in page if not each.is_of_evaluation):
            if origin := flow_for_run(run, flows):
                findings.append(_finding(run, await _replay(host, flows[origin], run)))
            elif others and any(each.name == run.flow for each in flows):
                reason = f"It is a run of the {run.flow} of {run.module or 'an unknown module'}."
                findings.append(_finding(run, [("unchecked", reason)]))
            elif others:
                advice = f"If it was renamed, write @entrypoint(name={run.flow!r})."
                findings.append(_finding(run, [("unchecked", f"No flow has its name. {advice}")]))
    return findings


def _finding(run: Run, remarks: list[_Remark]) -> Finding:
    remarks = sorted(remarks, key=lambda remark: _WORST_FIRST.index(remark[0]))
    verdict = remarks[0][0] if remarks else "ok"
    return Finding(run.thread, run.uid, run.flow, verdict, tuple(text for _, text in remarks))


async def _replay(host: Host, flow: AnyFlow, run: Run) -> list[_Remark]:
    storage, job = flow._storage(), flow._program.job(flow._receiver, None, Settings())
    with closing(await DryRun.load(host, storage._saver, storage._codec, run, job)) as dry:
        remarks = await _remarks_on(flow, dry)
    # A skip that the run has recorded is past preventing, and must not bar every deploy.
    for doubt, is_new_skip in dry.doubts():
        remarks.append(("skips" if is_new_skip else "doubts", str(doubt)))
    return remarks


async def _remarks_on(flow: AnyFlow, dry: DryRun) -> list[_Remark]:
    if not dry.attempt.has_stored_input:
        return [("unchecked", "Its arguments are not stored, so only run() can replay it.")]
    try:
        arguments = dry.attempt.stored_arguments()
        flow._program.identify(flow._receiver, arguments)
    except (SerializationError, TypeError) as error:
        if flow._lacks_self:
            return [("unchecked", "It is a method. Check it as an attribute of an instance.")]
        return [("fails", f"Its stored arguments no longer fit: {error}")]
    if not dry.attempt.journal.scopes.get(ROOT):
        return []
    halt, raised = await dry.replay(arguments)
    if isinstance(halt, ReplayMismatch):
        return [("mismatch", str(halt))]
    if isinstance(halt, Exception | SystemExit):
        return [("fails", preview_error(halt))]
    if halt is not None:
        raise halt
    bodies = dry.bodies()
    if raised is None or isinstance(raised, Pause):
        return [remark for body in bodies for remark in _judge(body, dry.attempt.journal)]
    if bodies and not any(body.left_behind for body in bodies):
        return []  # Past its last record, raising may be just what the flow is meant to do.
    reason = f"It raises {preview_error(raised)} before it gets as far as it was."
    if may_need_context(flow.fn):
        return [("unchecked", f"{reason} It may need its caller's context or config.")]
    return [("fails", reason)]


def may_need_context(fn: object) -> bool:
    code = getattr(fn, "__code__", None)
    return code is None or not _WAYS_TO_A_CONTEXT.isdisjoint(code.co_names + code.co_varnames)


def _judge(body: ReplayedBody, journal: Journal) -> Iterator[_Remark]:
    stopped = body.stopped
    if unfinished := [s for s in stopped if s.entry is not None and journal.scopes.get(s.key)]:
        inside = _some([step.describe() for step in unfinished])
        yield "unchecked", f"The steps inside {inside} were not replayed, as no task is run."
    new, left = [step for step in stopped if step.entry is None], body.left_behind
    if not (left and new):
        return
    calls = _some([step.describe() for step in new])
    if lost := _lost(body, new):
        recorded = _some([entry.describe() for entry in lost])
        advice = "If a task was renamed, keep its old name with @task(name=...)."
        is_renamed = lost[0].first.name not in task_names
        reason = f"{calls} would run anew, while the record of {recorded} goes unused."
        yield "repeats", f"{reason} {advice}" if is_renamed else reason
    else:
        left = list(dict.fromkeys(body.unread + left))  # Answers matter most.
        recorded = _some([entry.describe() for entry in left])
        yield "unchecked", f"{calls} would run first, so replay did not get to {recorded}."


def _lost(body: ReplayedBody, new: list[CalledStep]) -> list[Entry]:
    """The records that the new calls seem to take the place of."""
    names = {step.spec.name for step in new}
    # Items come and go. A map has lost its records only if it finds none of them.
    found = {(e.first.name, e.first.batch) for e in body.claimed if e.first.batch is not None}

    def is_lost(name: str, batch: int | None) -> bool:
        if name in names:
            return (name, batch) not in found
        return name not in task_names and not name.startswith(BUILT_IN)

    return [e for e in body.left_behind if is_lost(e.first.name or "", e.first.batch)]


def _some(calls: list[str]) -> str:
    return calls[0] + (f" and {len(calls) - 1:,} more" if calls[1:] else "")
