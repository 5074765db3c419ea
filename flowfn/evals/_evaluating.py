"""`evaluate`: a flow with one step for each case, which runs the case and scores it.

Its thread is named after what it evaluates. So the same call continues an unfinished run, and
begins a new one once the last has ended.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, TypedDict

from flowfn._adapter.entrypoint import entrypoint
from flowfn._api.flow import AnyFlow, require_flow
from flowfn._api.operations import Operations
from flowfn._api.script import Script
from flowfn._api.task import task
from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._codec.calls import Binder
from flowfn._concurrency.signal import run_now
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, step_in_flow
from flowfn._model.errors import RunPaused, UsageError
from flowfn._model.log import log
from flowfn._model.options import check_at_least, check_options, check_text
from flowfn._model.queueing import show_time
from flowfn._model.records import EVALUATION
from flowfn._model.tracebacks import warn_caller
from flowfn._runs.execution import Arguments
from flowfn._runs.run_call import RunCall
from flowfn._runs.runs import Taken
from flowfn.evals import _stored
from flowfn.evals._case_runs import CaseRunner, cancel_unfinished, read_steps
from flowfn.evals._cases import CasesLike, to_cases
from flowfn.evals._results import Case, Report, Result
from flowfn.evals._scoring import Scorers, ScorersLike, copy_of
from flowfn.evals._takes import Takes

if TYPE_CHECKING:
    from typing_extensions import Unpack

Target = Callable[..., Any]

_CONCURRENCY = 8


class EvaluateOptions(TypedDict, total=False):
    repetitions: int
    concurrency: int | None
    name: str | None
    checkpointer: CheckpointerLike | None
    context: Any
    resume: bool
    progress: bool


def evaluate(
    flow: Target, cases: CasesLike, scorers: ScorersLike = (), **options: Unpack[EvaluateOptions]
) -> Report:
    """Run a flow, a graph, an agent or a plain function on each case, and score what it returns.

    If it is cut short, the same call goes on from there. Once it has ended, the same call makes a
    new evaluation.

    Args:
        cases: A list of `Case`s or of dicts, or the path of a JSON Lines or CSV file.
        scorers: Functions that ask by name for `inputs`, `output`, `expected`, `steps` or
            `metadata`, and return a number, a boolean or a dict of them.
        repetitions: How often each case is run. The default is 1.
        concurrency: How many cases run at once. The default is 8.
        name: What it is listed as.
        checkpointer: Where it and its cases' runs are kept. The default is the flow's.
        context: What `get_runtime().context` gives the flow.
        resume: With False, an unfinished evaluation of these cases is cancelled, not continued.
        progress: Show a bar, if standard error is a terminal.
    """
    return blocking(_Evaluation(flow, cases, scorers, options).run)


async def aevaluate(
    flow: Target, cases: CasesLike, scorers: ScorersLike = (), **options: Unpack[EvaluateOptions]
) -> Report:
    """`evaluate`, for async callers."""
    return await awaiting(_Evaluation(flow, cases, scorers, options).run)


class _Evaluation:
    """One call of `evaluate`. Making it refuses what cannot work, and stores nothing."""

    def __init__(
        self, target: Target, cases: CasesLike, scorers: ScorersLike, options: EvaluateOptions
    ) -> None:
        check_options("evaluate()", options, EvaluateOptions)
        flow = _to_flow(target)
        self._repetitions, self._name = options.get("repetitions", 1), options.get("name")
        concurrency = options.get("concurrency")
        self._concurrency = _CONCURRENCY if concurrency is None else concurrency
        check_at_least("repetitions", self._repetitions, 1)
        check_at_least("concurrency", self._concurrency, 1)
        if self._name is not None:
            check_text("name=", self._name)
        self._flow, self._options, self._scorers = flow, options, Scorers(scorers)
        bound = [target.args, target.keywords] if isinstance(target, partial) else None
        self._variant = [options.get("context"), bound]
        self._takes, self._cases = Takes(flow), to_cases(cases, flow)
        for case in self._cases:
            self._check_case(case)
        self._total = len(self._cases) * self._repetitions
        given = options.get("checkpointer")
        self._storage = flow._storage() if given is None else to_checkpointer(given)
        self._runner = CaseRunner(flow, self._storage, options.get("context"))
        self._results: list[Result] = []

    def _check_case(self, case: Case) -> None:
        flow = self._flow
        try:
            flow._program.check_limits(flow._receiver, self._takes.arguments(case.inputs))
            if (answers := case.metadata.get("answers")) is not None:
                Script(answers)
        except UsageError as error:
            raise UsageError(f"Case {case.id}: {error}") from None

    def _arguments(self, case: Case) -> Arguments:
        """They are a copy, since the flow may change them."""
        return self._takes.arguments(copy_of(case.inputs))

    def _thread(self) -> str:
        """It differs with anything that would make the results so far those of another call."""
        cases = [[case.id, case.inputs, case.expected, dict(case.metadata)] for case in self._cases]
        flow, scorers = self._flow._program.origin, self._scorers.names
        about = [flow.name, flow.module, self._name, self._repetitions, scorers]
        digest = hashlib.sha256(repr(about).encode())
        binder = Binder(lambda case: None)
        for each in [self._variant, *cases]:
            digest.update(RunCall(binder, (each,), {}).call.digest)
        return _stored.THREAD_PREFIX + digest.hexdigest()[:16]

    async def run(self, host: Host) -> Report:
        # One loop serves all the cases, since async clients are bound to the loop they began on.
        is_async = host.loop is not None or self._flow._awaits or self._scorers.is_async
        body = _as_function(self._all_cases, is_async)
        own = entrypoint(body, name=EVALUATION, checkpointer=self._storage, on_mismatch="run")
        notes = _stored.notes_for(self._flow.name, self._name, self._total)
        do = own._operations(self._thread(), notes=notes, announce=_tell_of_resuming)
        if not self._options.get("resume", True):
            await cancel_unfinished(host, do, "a new evaluation took its place")
        outcome = await do.run(host, ((), {}), anew=True)
        if outcome.status in ("paused", "sleeping"):
            raise RunPaused(
                f"A scorer waits for {outcome.summary or 'its timer'}. Answer any question with "
                f"`flowfn answer {outcome.thread_id} VALUE`, and then call evaluate() again.",
                outcome,
            )
        outcome.value  # noqa: B018  # It raises if the evaluation was cancelled.
        return self._report()

    def _report(self) -> Report:
        return Report("evaluation", self._flow.name, self._results, self._name)

    async def _all_cases(self) -> dict[str, Any]:
        on_loop = step_in_flow("evaluate()").host.loop is not None
        one = task(_as_function(self._one_case, on_loop), name="case")
        options: Any = {"concurrency": self._concurrency, "progress": self._options.get("progress")}
        places = range(self._total)
        found = await one.amap(places, **options) if on_loop else one.map(places, **options)
        self._results = [self._result(place, fields) for place, fields in enumerate(found)]
        return _stored.summary_of(self._report())

    async def _one_case(self, place: int) -> dict[str, Any]:
        """The fields of its result, as plain data that any serializer can store."""
        step, case = step_in_flow("evaluate()"), self._cases[place // self._repetitions]
        host, evaluation = step.host, step.attempt.run_id
        thread = f"case-{step.id}"
        do = self._runner.open(step, thread, {"evaluation": evaluation, "case": str(case.id)})
        ending = await self._runner.run(
            host, do, lambda: self._arguments(case), case.metadata.get("answers")
        )
        fields = {**ending._asdict(), "thread_id": thread}
        if ending.status == "ok":
            fields["scores"], fields["score_errors"] = await self._scorers.score(
                host,
                inputs=case.inputs,
                output=ending.output,
                expected=case.expected,
                metadata=case.metadata,
                steps=await read_steps(host, do) if self._scorers.wants_steps else list,
            )
        _stored.note_result(step, place, self._result(place, fields))
        return fields

    def _result(self, place: int, fields: dict[str, Any]) -> Result:
        number, repetition = divmod(place, self._repetitions)
        case = self._cases[number]
        result = Result(str(case.id), inputs=case.inputs, expected=case.expected, **fields)
        return replace(result, repetition=repetition)


def _as_function(work: Callable[..., Coroutine[Any, Any, Any]], is_async: bool) -> Any:
    def on_thread(*args: Any) -> Any:
        return run_now(work(*args))

    async def on_loop(*args: Any) -> Any:
        return await work(*args)

    return on_loop if is_async else on_thread


def _to_flow(target: Any) -> AnyFlow:
    is_plain = inspect.isfunction(target) or isinstance(target, MethodType | partial)
    flow = entrypoint(target) if is_plain else target
    kinds = "a flow, a compiled graph, an agent or a plain function"
    advice = "Wrap anything else in a function that calls it."
    return require_flow(flow, "evaluate()", kinds, advice)


async def _tell_of_resuming(host: Host, do: Operations, taken: Taken) -> None:
    """Nothing shows that the flow is still the same, so going on is never silent."""
    if taken.is_new:
        return
    news = f"The unfinished evaluation of {show_time(taken.run.created)} goes on"
    advice = "The cases that had ended keep their results. To run them again, pass resume=False."
    if file := _edited_since(taken.run.created):
        warn_caller(f"{news}, though {file} has changed since. {advice}")
    else:
        log.warning("%s. %s", news, advice)


def _edited_since(moment: float) -> str | None:
    """A file of the user's own modules that was written after that moment."""
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(installed):
            with suppress(OSError):
                if name.partition(".")[0] != "flowfn" and os.path.getmtime(file) > moment:
                    return file
    return None
