"""The body of a graph's flow: one superstep after another, for any host."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from flowfn._adapter.command import EmptyInputError
from flowfn._adapter.nested import result_of
from flowfn._api.inside import await_reply
from flowfn._api.resources import resources_of
from flowfn._api.runtime import previous_of
from flowfn._engine import waits
from flowfn._engine.journal import Entry
from flowfn._engine.scope import Scope
from flowfn._engine.spec import Spec
from flowfn._engine.step import SETTLED, Step
from flowfn._hosts.future import Future
from flowfn._model.errors import ReplayMismatch, UsageError
from flowfn._model.options import NOTHING
from flowfn._model.policies import Final
from flowfn._model.records import DONE
from flowfn._model.resources import Resources
from flowfn._runs.execution import stored_arguments
from flowfn.graph._checkpoints import LAST_STEP, STUCK, first_step, input_among
from flowfn.graph._errors import GraphRecursionError, ParentCommand
from flowfn.graph._frontier import NO_SEND, START, Task, from_saved, to_saved, with_routes
from flowfn.graph._narration import Narrator
from flowfn.graph._nodes import Job, NodeSteps
from flowfn.graph._parallel import Parallel
from flowfn.graph._plan import Plan
from flowfn.graph._positions import BREAKPOINT, EDIT, STOP, key_at, positional, routing_name
from flowfn.graph._schema import Values

RECURSION_LIMIT = 10_007

Breakpoints = Sequence[Collection[str]]
"""The nodes to stop before, and those to stop after."""


@dataclass
class Visit:
    """What one `invoke` or `stream` and its loop tell each other."""

    breakpoints: Breakpoints | None = None
    loop: Loop | None = None


@dataclass(frozen=True)
class VisitResources(Resources):
    visit: Visit | None = None


class Loop:
    def __init__(
        self, plan: Plan, steps: dict[str, NodeSteps], stops: Breakpoints, scope: Scope
    ) -> None:
        self.plan, self.scope, self._steps, self._stops = plan, scope, steps, stops
        saved, self.frontier = from_saved(previous_of(scope))
        self.values: Values = {**plan.keys.initial(), **saved}
        self.position = 0
        self.resumed_at = 0
        self.first_step = -1
        """The number of the run's first checkpoint. Those of a thread count on from run to run."""
        self.jobs: list[Job] = []
        self._input: Any = None
        self._ran: list[str] = []
        self._limit = _recursion_limit(scope)
        self._last_allowed: int | None = None  # Known once replay has caught up.
        self._narrator = Narrator(self) if scope.attempt.listeners else None

    async def run(self, input: Any) -> Any:
        await self._begin(input)
        while True:
            self._apply_commands()
            tasks = self.frontier.tasks()
            self._arrive(tasks)
            if not tasks and self.scope.step.is_root:
                if self._narrator and self._is_stop(tasks):
                    self._narrator.stopped()
                return self._end()
            self._stop_if_asked(tasks)
            if not tasks:
                return self._end()
            await self._superstep(tasks)

    def with_finished(self) -> Values:
        """The state with the updates of the nodes that have finished in this superstep."""
        done = [(job.task.node, job.record) for job in self.jobs if job.record is not None]
        return self.plan.keys.preview(self.values, done)

    async def _begin(self, input: Any) -> None:
        scope, attempt = self.scope, self.scope.attempt
        if input is not None:
            self._input, self.frontier = input, self.frontier.restarted()
        elif previous_of(scope) is None:
            raise EmptyInputError(
                f"{scope.step.spec.label} has nothing to continue. Pass an input."
            )
        if not scope.step.is_root:
            return
        if input is not None and attempt.input is not None:
            self._input = input_among(stored_arguments(attempt))
        noted = attempt.journal.notes.get("breakpoints")
        if (visit := getattr(scope.resources, "visit", None)) is not None:
            visit.loop = self
            if visit.breakpoints != noted:  # A worker that takes over must stop there too.
                attempt.note("breakpoints", noted := visit.breakpoints)
        self._stops = noted or self._stops
        if (lease := attempt.lease) is not None and (lease.run.parent or lease.run.depth):
            self.first_step = await scope.host.read(lease.saver, lambda t: first_step(t, lease.run))

    def _end(self) -> Any:
        if self.scope.step.is_root and self.scope.attempt.stores:
            self.scope.attempt.note(LAST_STEP, self.first_step + self.position)
        output, saved = self.plan.output.plain(self.values), to_saved(self.values, self.frontier)
        is_same = not self.plan.output.is_whole and len(output) == len(saved)
        return output if is_same else Final(value=output, save=saved)

    # Between two supersteps

    def _entry(self, name: str, send: int = NO_SEND) -> Entry | None:
        unclaimed = self.scope.claims.unclaimed
        return (
            unclaimed.get(key_at(self.scope.key, name, self.position, send)) if unclaimed else None
        )

    def _is_done(self, task: Task) -> bool:
        entry = self._entry(*task)
        return entry is not None and entry.end is not None and entry.end.kind == DONE

    def _apply_commands(self) -> None:
        count = 0
        while self._entry(EDIT.name, count) is not None:
            record = Future[Any](self.scope.call(EDIT, (self.position, count), {})).result()
            self.values = self.plan.keys.merged(self.values, [(EDIT.label, record)])
            self.frontier, count = self.frontier.besides(record), count + 1

    def _arrive(self, tasks: list[Task]) -> None:
        if self._last_allowed is None:
            if tasks and all(map(self._is_done, tasks)):
                return
            self.resumed_at, is_fresh = self.position, START in self.frontier.nodes
            self._last_allowed = self.position + self._limit + (not is_fresh)
            if self._narrator and not is_fresh:
                self._narrator.state()
        if self._narrator:
            self._narrator.checkpoint(tasks)
        if self.position > self._last_allowed:
            raise GraphRecursionError(
                f"{self.scope.step.spec.label} reached its recursion limit of {self._limit} "
                "supersteps. Look for a cycle with no way out, or raise the limit with "
                "config={'recursion_limit': ...}."
            )

    def _is_stop(self, tasks: list[Task]) -> bool:
        if self.position == 0:
            return self.frontier.is_held
        before, after = self._stops
        return bool(before or after) and (
            any(task.node in before for task in tasks) or any(node in after for node in self._ran)
        )

    def _stop_if_asked(self, tasks: list[Task]) -> None:
        """A breakpoint is an interrupt. One that was reached stands, and one passed by is gone."""
        is_new = self._is_stop(tasks) and not any(self._entry(*task) for task in tasks)
        if is_new or self._entry(STOP.name) is not None:
            scope, where = self.scope, {"next": [task.node for task in tasks]}
            await_reply(
                lambda _: waits.interrupt(scope, STOP, self.position, where, key=BREAKPOINT),
                None,
                NOTHING,
            )

    # One superstep

    async def _superstep(self, tasks: list[Task]) -> None:
        jobs = self.jobs = [self._job(task) for task in tasks]
        narrator = self._narrator if self._last_allowed is not None else None
        if narrator:
            narrator.starting([job for job in jobs if not self._is_done(job.task)])
        await self._call(jobs, narrator.ended if narrator else None, routes=False)
        if unrouted := [job for job in jobs if "unrouted" in (job.record or ())]:
            for job in unrouted:
                if job.routing_error is not None:
                    raise job.routing_error
            await self._call(unrouted, None, routes=True)
        written = [(job.task.node, job.record or {}) for job in jobs]
        if commands := [each for _, record in written for each in record.get("parent", ())]:
            raise ParentCommand(*commands)
        try:
            self.values = self.plan.keys.merged(self.values, written)
        except Exception:
            if self.scope.step.is_root:
                self.scope.attempt.note(STUCK, self.position)
            raise
        self.frontier, self.jobs = self.frontier.after(written), []
        self._ran = [task.node for task in tasks]
        self.position += 1
        if narrator and any("update" in record for _, record in written):
            narrator.state()

    def _job(self, task: Task) -> Job:
        given: Sequence[Any] = (self._input,) if task.node == START else ()
        if task.send != NO_SEND:
            given = self.frontier.sends[task.send][1:]
        step = self.first_step + self.position + 1
        remaining = (
            self._limit if self._last_allowed is None else self._last_allowed - self.position
        )
        return Job(task, self.values, given, step, remaining, self.scope.attempt.stores)

    def _spec(self, job: Job, *, routes: bool, is_alone: bool) -> Spec:
        name = job.task.node
        if name not in self._steps:
            return self._removed(routing_name(name) if routes else name, job.task)
        is_async = self.scope.attempt.top.host.loop is not None
        return self._steps[name].spec(routes=routes, is_alone=is_alone, has_async_caller=is_async)

    def _removed(self, name: str, task: Task) -> Spec:
        """The records of a node that is gone still replay."""
        if not self._is_done(task._replace(node=name)):
            self.scope.halt(
                ReplayMismatch(
                    f"{self.scope.attempt.about} is to run the node {task.node!r} next, which the "
                    "graph no longer has. The run is unharmed. Put the node back, or lead past it "
                    "with update_state(config, None, as_node=...)."
                )
            )
        return positional(name, name)

    async def _call(
        self, jobs: list[Job], tell: Callable[[Job, Step], None] | None, *, routes: bool
    ) -> None:
        """Every step is seen through before a failure is raised, so no failure is acted on."""
        scope = self.scope

        def collect(job: Job, step: Step) -> None:
            if step.state is SETTLED and step.ending is not None and step.ending.error is None:
                value = step.ending.value
                job.record = with_routes(job.record or {}, value) if routes else value
                if "input" in value:
                    job.record = self.plan.with_input(value, self._input)
            if tell is not None:
                tell(job, step)

        calls = [(job, self._spec(job, routes=routes, is_alone=len(jobs) == 1)) for job in jobs]
        if len(calls) > 1:
            await Parallel(scope, calls[0][1]).run(self.position, calls, collect)
            return
        [(job, spec)] = calls
        step = scope.call(spec, (self.position, job.task.send), {"job": job})
        try:
            await result_of(scope.host, Future(step))
        finally:
            collect(job, step)


def _recursion_limit(scope: Scope) -> int:
    limit = resources_of(scope).config.get("recursion_limit", RECURSION_LIMIT)
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"recursion_limit takes a whole number of at least 1, not {limit!r}.")
    return limit
