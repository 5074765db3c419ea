"""Replay unfinished runs against the present code. No task runs, and nothing is written."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._checkpointers.base import Checkpointer
from flowfn._codec.preview import preview_error
from flowfn._engine import doubts, skips
from flowfn._engine.attempt import Attempt
from flowfn._engine.mail import Mail
from flowfn._engine.scope import Scope
from flowfn._engine.spec import task_names
from flowfn._engine.step import Step
from flowfn._hosts.calling import awaiting, blocking
from flowfn._hosts.runner import Runner
from flowfn._lowlevel import BUILT_IN, Ending, Entry, Host, Pause, Settings
from flowfn._model.errors import ReplayMismatch, SerializationError, UsageError
from flowfn._model.records import ROOT, Run
from flowfn._model.resources import FLOW
from flowfn._runs.execution import Job, load_attempt, stored_arguments
from flowfn._runs.namesakes import Home, taker_of
from flowfn._runs.runs import Taken
from flowfn._savers.pruning import unfinished_runs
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
        identity = flow.name, flow._program.home.module
        by_storage.setdefault(getattr(storage, "path", storage), {})[identity] = flow
    findings = []
    for by_name in by_storage.values():
        storage = next(iter(by_name.values()))._storage()
        by_home = {flow._program.home: flow for flow in by_name.values()}
        findings += await _check_storage(host, storage, by_home, others)
    return findings


async def _check_storage(
    host: Host, storage: Checkpointer, flows: Mapping[Home, AnyFlow], others: bool
) -> list[Finding]:
    findings: list[Finding] = []
    after = 0

    async def next_page(tables: Tables) -> list[Run]:
        return await unfinished_runs(tables, after, _RUNS_PER_READ)

    while page := await host.read(storage._saver, next_page):
        after = page[-1].id
        for run in page:
            if home := taker_of(run, flows):
                findings.append(_finding(run, await _replay(host, flows[home], run)))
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


class _Rehearsal(Runner):
    """Runs flows' bodies and `now()` and its like. Every other step pauses where it would run.

    Unlike draining, that lets a map reach its later items, and an inner flow its own steps.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.scopes: list[Scope] = []
        self.stopped: dict[Scope, list[Step]] = {}

    def launch(self, step: Step) -> None:
        spec = step.spec
        if step.is_root or spec.tag == FLOW or spec.is_branch:
            step.spec = replace(spec, retries=(), around=(self._note_scope, *spec.around))
        elif spec.tag != BUILT_IN or spec.has_effects:
            self.stopped.setdefault(step.scope, []).append(step)
            step.scope.park(step)
            return
        super().launch(step)

    def _note_scope(
        self, scope: Scope, proceed: Callable[[], Awaitable[Ending]]
    ) -> Awaitable[Ending]:
        self.scopes.append(scope)
        return proceed()


class _AnswersToCome(Mail):
    """A question that waits will have its answer by the next attempt, which must then claim it."""

    def has_reply(self, key: bytes) -> bool:
        is_asked = self.state(key) == "open" and self.waits[key].kind == "interrupt"
        return is_asked or super().has_reply(key)


async def _replay(host: Host, flow: AnyFlow, run: Run) -> list[_Remark]:
    async def read(tables: Tables) -> Taken:
        waits, messages = await tables.waits(run.id), await tables.messages(run.thread)
        return Taken(run, await tables.input(run.id), False, tuple(waits), tuple(messages))

    storage, program = flow._storage(), flow._program
    taken = await host.read(storage._saver, read)
    job = replace(program.job(flow._receiver, None, Settings()), make_runner=_Rehearsal)
    attempt = await load_attempt(host, storage._saver, storage._codec, taken, job, None)
    attempt.draining = False  # The runner keeps tasks from running.
    attempt.mail = _AnswersToCome(attempt.journal, taken.waits, taken.messages)
    known = doubts.recorded(attempt.journal)
    remarks = await _rehearse(flow, job, attempt)
    for place, doubt in doubts.recorded(attempt.journal).items():
        # A skip that the run has recorded is past preventing, and must not bar every deploy.
        is_new_skip = place.startswith(skips.PLACE) and place not in known
        remarks.append(("skips" if is_new_skip else "doubts", str(doubt)))
    return remarks


async def _rehearse(flow: AnyFlow, job: Job, attempt: Attempt) -> list[_Remark]:
    program = flow._program
    if attempt.input is None:
        attempt.close()
        return [("unchecked", "Its arguments are not stored, so only run() can replay it.")]
    try:
        arguments = stored_arguments(attempt)
        program.identify(flow._receiver, arguments)
    except (SerializationError, TypeError) as error:
        attempt.close()
        is_method = program._first in ("self", "cls") and not flow._receiver
        if is_method:
            return [("unchecked", "It is a method. Check it as an attribute of an instance.")]
        return [("fails", f"Its stored arguments no longer fit: {error}")]
    if not attempt.journal.scopes.get(ROOT):
        attempt.close()
        return []
    attempt.start(job.spec, *arguments)
    ending, _ = await attempt.finish()
    return list(_judge(flow, attempt, ending.error))


def _judge(flow: AnyFlow, attempt: Attempt, error: BaseException | None) -> Iterator[_Remark]:
    rehearsal = attempt.runner
    assert isinstance(rehearsal, _Rehearsal)
    if attempt.error is not None:
        if not isinstance(attempt.error, Exception | SystemExit):
            raise attempt.error
        if isinstance(attempt.error, ReplayMismatch):
            yield "mismatch", str(attempt.error)
        else:
            yield "fails", preview_error(attempt.error)
        return
    if error is not None and not isinstance(error, Pause):
        # Past its last record, raising may be just what the flow is meant to do.
        if not rehearsal.scopes or any(map(_left_behind, rehearsal.scopes)):
            reason = f"It raises {preview_error(error)} before it gets as far as it was."
            if _may_need_context(flow):
                yield "unchecked", f"{reason} It may need its caller's context or config."
            else:
                yield "fails", reason
        return
    for scope in rehearsal.scopes:
        yield from _judge_scope(scope, rehearsal.stopped.get(scope, []))


def _may_need_context(flow: AnyFlow) -> bool:
    code = getattr(flow.fn, "__code__", None)
    return code is None or not _WAYS_TO_A_CONTEXT.isdisjoint(code.co_names + code.co_varnames)


def _left_behind(scope: Scope) -> list[Entry]:
    """The records with a result, an answer, inner steps or a timer, that no call has claimed."""
    claims, mail = scope.claims, scope.attempt.mail
    return [
        entry
        for key, entry in claims.unclaimed.items()
        if claims.holds_something(entry) or mail.state(key) == "open"
    ]


def _judge_scope(scope: Scope, stopped: list[Step]) -> Iterator[_Remark]:
    journal = scope.attempt.journal
    if unfinished := [s for s in stopped if s.entry is not None and journal.scopes.get(s.key)]:
        inside = _some([step.describe() for step in unfinished])
        yield "unchecked", f"The steps inside {inside} were not replayed, as no task is run."
    new, left = [step for step in stopped if step.entry is None], _left_behind(scope)
    if not (left and new):
        return
    calls = _some([step.describe() for step in new])
    if lost := _lost(scope, new, left):
        recorded = _some([entry.describe() for entry in lost])
        advice = "If a task was renamed, keep its old name with @task(name=...)."
        is_renamed = lost[0].first.name not in task_names
        reason = f"{calls} would run anew, while the record of {recorded} goes unused."
        yield "repeats", f"{reason} {advice}" if is_renamed else reason
    else:
        left.sort(key=lambda entry: not skips.skipped(scope, entry))  # Answers matter most.
        recorded = _some([entry.describe() for entry in left])
        yield "unchecked", f"{calls} would run first, so replay did not get to {recorded}."


def _lost(scope: Scope, new: list[Step], left: list[Entry]) -> list[Entry]:
    """The records that the new calls seem to take the place of."""
    claims, names = scope.claims, {step.spec.name for step in new}
    # Items come and go. A map has lost its records only if it finds none of them.
    found = {
        (entry.first.name, entry.first.batch)
        for key, entry in claims.recorded.items()
        if key not in claims.unclaimed and entry.first.batch is not None
    }

    def is_lost(name: str, batch: int | None) -> bool:
        if name in names:
            return (name, batch) not in found
        return name not in task_names and not name.startswith(BUILT_IN)

    return [entry for entry in left if is_lost(entry.first.name or "", entry.first.batch)]


def _some(calls: list[str]) -> str:
    return calls[0] + (f" and {len(calls) - 1:,} more" if calls[1:] else "")
