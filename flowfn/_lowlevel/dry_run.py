"""Replay a stored run against the present code. No task runs, and nothing is written."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from flowfn._engine import doubts, skips
from flowfn._engine.attempt import Attempt, Values
from flowfn._engine.host import Ending, Host, only_replaying
from flowfn._engine.inbox import read_front
from flowfn._engine.journal import Entry, Journal
from flowfn._engine.scope import Scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.spec import task_names as task_names
from flowfn._engine.step import Step
from flowfn._hosts.runner import Runner
from flowfn._lowlevel.attempts import handle_of
from flowfn._lowlevel.handles import CalledStep, Proceed
from flowfn._model.records import Run
from flowfn._model.reports import Doubt
from flowfn._model.resources import FLOW
from flowfn._runs.execution import Arguments, FlowCall, load_attempt
from flowfn._runs.runs import Taken
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables


class ReplayedBody(NamedTuple):
    """How far the body of a flow or a branch came."""

    stopped: list[CalledStep]
    """The steps that it would have run."""
    claimed: list[Entry]
    left_behind: list[Entry]
    """The records with a result, an answer, inner steps or a timer, that no call has claimed."""
    unread: list[Entry]
    """Those of them that hold an answer or a message."""


class DryRun:
    """An attempt that runs only flows' bodies, and `now()` and its like. Close it after use."""

    def __init__(self, attempt: Attempt, job: FlowCall) -> None:
        self.attempt = handle_of(attempt)
        self.close = attempt.close
        self._attempt, self._job = attempt, job
        self._known = doubts.recorded(attempt.journal)

    @classmethod
    async def load(cls, host: Host, saver: Saver, codec: Values, run: Run, job: FlowCall) -> DryRun:
        async def read(tables: Tables) -> Taken:
            waits, front = await tables.waits(run.id), await read_front(tables, run.thread)
            return Taken(run, await tables.input(run.id), False, tuple(waits), front)

        taken, job = await host.read(saver, read), replace(job, make_runner=_DryRunner)
        return cls(await load_attempt(host, saver, codec, taken, job, lease=None), job)

    async def replay(
        self, arguments: Arguments
    ) -> tuple[BaseException | None, BaseException | None]:
        """Returns the error that stopped the attempt, and what the flow ended with."""
        self._attempt.start(self._job.spec, *arguments)
        ending, _ = await self._attempt.finish()
        return self._attempt.error, ending.error

    def bodies(self) -> list[ReplayedBody]:
        runner = self._attempt.runner
        assert isinstance(runner, _DryRunner)
        return [_summary(scope, stopped) for scope, stopped in runner.stopped.items()]

    def doubts(self) -> list[tuple[Doubt, bool]]:
        """The run's doubts, each with whether it is of a reply that only this replay skipped."""
        return [
            (doubt, place.startswith(skips.PLACE) and place not in self._known)
            for place, doubt in doubts.recorded(self._attempt.journal).items()
        ]


def doubts_since(before: Journal, after: Journal) -> list[Doubt]:
    known = doubts.recorded(before)
    return [doubt for place, doubt in doubts.recorded(after).items() if place not in known]


@contextmanager
def refusing_writes() -> Iterator[None]:
    """Meanwhile, code outside a dry attempt is stopped with a `Pause` where it would write."""
    reset = only_replaying.set(True)
    try:
        yield
    finally:
        only_replaying.reset(reset)


def _summary(scope: Scope, stopped: list[Step]) -> ReplayedBody:
    claims, mail = scope.claims, scope.attempt.mail
    left = [
        entry
        for key, entry in claims.unclaimed.items()
        if claims.holds_something(entry) or mail.state(key) == "open"
    ]
    return ReplayedBody(
        stopped=list(map(CalledStep, stopped)),
        claimed=[entry for key, entry in claims.recorded.items() if key not in claims.unclaimed],
        left_behind=left,
        unread=[entry for entry in left if skips.skipped(scope, entry)],
    )


class _DryRunner(Runner):
    """Pauses each task where it would run.

    Unlike draining, that lets a map reach its later items, and an inner flow its own steps.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.stopped: dict[Scope, list[Step]] = {}  # For each body that ran.

    def launch(self, step: Step) -> None:
        spec = step.spec
        if step.is_root or spec.tag == FLOW or spec.is_branch:
            step.replace_spec(replace(spec, retries=(), around=(self._note_scope, *spec.around)))
        elif spec.tag != BUILT_IN or spec.has_effects:
            self.stopped.get(step.scope, []).append(step)
            step.scope.park(step)
            return
        super().launch(step)

    def _note_scope(self, scope: Scope, proceed: Proceed) -> Awaitable[Ending]:
        self.stopped[scope] = []
        return proceed()
