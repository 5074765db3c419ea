"""The run of one case: on a thread of its own, under a name that no worker serves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flowfn._adapter import langchain
from flowfn._api.flow import AnyFlow
from flowfn._api.operations import Operations
from flowfn._api.script import Script
from flowfn._checkpointers.base import Checkpointer
from flowfn._codec.preview import preview_error
from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import Host, Journal, RunningStep, Settings
from flowfn._lowlevel.stopping import Stopper
from flowfn._model.errors import InvalidAnswer, ThreadBusy
from flowfn._model.options import NOTHING
from flowfn._model.outcome import Outcome
from flowfn._model.records import IN_EVALUATION, Run, Wait
from flowfn._model.resources import Resources
from flowfn._model.tracebacks import was_told_to_stop
from flowfn._runs import runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import Arguments
from flowfn._savers.tables import Tables
from flowfn.evals._results import Status
from flowfn.evals._steps import Step, steps_in

_POLL_SECONDS = 0.1


class _Stopped(BaseException):
    """The evaluation was stopped. The case's run stays unfinished, and goes on when that does."""


class CaseEnding(NamedTuple):
    status: Status
    run_id: str
    output: Any = None
    error: str | None = None


class CaseRunner:
    """Runs cases with a copy of the flow that has no `on_failure`. Their name bars all caches."""

    def __init__(self, flow: AnyFlow, storage: Checkpointer, context: Any) -> None:
        changes = {"checkpointer": storage, "cache": None, "on_failure": None}
        self._flow = flow._remake(flow._given, name=flow.name + IN_EVALUATION, **changes)
        self._flow._receiver = flow._receiver
        self._config = getattr(flow, "config", None) or {}
        self._resources = Resources(context, config=self._config)

    def open(self, step: RunningStep, thread: str, labels: Mapping[str, str]) -> Operations:
        """The operations on a case's thread. They stop when this step of the evaluation does."""
        flow, stopper = self._flow, Stopper()
        if step.host.loop is None:  # Under a loop, the step's cancellation reaches the run.
            step.on_stop(lambda: _stop_soon(stopper))
        elif hasattr(flow, "_for_caller"):  # An agent has an async body too.
            flow = flow._for_caller()
        # If the code has changed under a case that was in flight, its new calls simply run.
        settings = Settings(
            on_mismatch="run",
            max_concurrency=self._config.get("max_concurrency"),
            resources=self._resources,
        )
        do: Operations = flow._operations(
            thread, labels=labels, settings=settings, on_attempt=stopper.attach
        )
        return do

    async def run(
        self, host: Host, do: Operations, arguments: Callable[[], Arguments], answers: Any
    ) -> CaseEnding:
        """Only what is the case's own doing ends it. A fault of the database, say, is raised."""
        while True:
            try:
                with langchain.reaching_models(self._config, ()):
                    outcome = await do.run(host, arguments())
                if outcome.status == "paused" and await _answer(host, do, outcome, answers):
                    continue
            except ThreadBusy:  # An earlier call of the evaluation has yet to let go of it.
                await do.wait_while(host, ["running"], None)
                continue
            except (Raised, InvalidAnswer, SystemExit) as caught:
                error = caught.error if isinstance(caught, Raised) else caught
                if has_quit := isinstance(error, SystemExit) and not was_told_to_stop(error):
                    await cancel_unfinished(host, do, preview_error(error))
                outcome = await do.outcome(host)
                if not (outcome.status == "failed" or has_quit or isinstance(error, InvalidAnswer)):
                    raise error from None
                return CaseEnding("failed", outcome.run_id, error=preview_error(error))
            if outcome.status != "queued":
                return _ending(outcome)
            await host.wait(Signal(), _POLL_SECONDS)  # It waits for a limit.


async def cancel_unfinished(host: Host, do: Operations, why: str) -> None:
    async def cancel(tables: Tables) -> None:
        if (run := await tables.lock(do.address.thread)) is not None and not run.finished:
            await runs.check_free(tables, run)
            await runs.cancel_run(tables, run, why)

    await do.write(host, cancel)


def _stop_soon(stopper: Stopper) -> None:
    background.submit(lambda: stopper.abort(_Stopped()))


def _ending(outcome: Outcome[Any]) -> CaseEnding:
    if outcome.status == "done":
        return CaseEnding("ok", outcome.run_id, outcome.value)
    if outcome.status == "cancelled":
        return CaseEnding("failed", outcome.run_id, error="Its run was cancelled.")
    why = "It sleeps." if outcome.status == "sleeping" else f"It waits for {outcome.summary}."
    return CaseEnding("paused", outcome.run_id, error=why)


async def _answer(host: Host, do: Operations, outcome: Outcome[Any], answers: Any) -> bool:
    """Give the next of the case's answers, if it has one for a question that waits."""

    async def count_given(tables: Tables, run: Run) -> int:
        return sum(
            map(len, [await answers_given(tables, x) for x in await tables.runs(run.thread)])
        )

    if answers is None:
        return False
    script = Script(answers)
    if script.left:  # An earlier process may have given some.
        script = Script(answers[await do.read(host, count_given) :])
    for asked in outcome.interrupts:
        if (value := script.answer_to(asked)) is not NOTHING:
            await do.answer(host, [Answer(value, asked.id, "evaluation")])
            return True
    return False


async def answers_given(tables: Tables, run: Run) -> list[Wait]:
    """A run's questions that have an answer, in the order in which they were asked."""
    return [x for x in await tables.waits(run.id) if (x.kind, x.state) == ("interrupt", "answered")]


async def read_steps(host: Host, do: Operations) -> Callable[[], list[Step]]:
    """Read the journal now. Its values are loaded by the function that this returns."""

    async def look(tables: Tables, run: Run) -> Journal:
        return Journal(run.uid, await tables.records(run.id))

    journal = await do.read(host, look)
    return lambda: steps_in(journal, do.checkpointer._codec)
