"""The body of a graph's flow: one superstep after another, for any host."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from flowfn._adapter.inputs import EmptyInputError
from flowfn._adapter.request import request_of
from flowfn._api.control import stop_if_drained
from flowfn._api.inside import await_reply
from flowfn._lowlevel import CalledStep, Entry, RunningStep, Spec
from flowfn._lowlevel.positions import call_together
from flowfn._model.errors import ReplayMismatch, UsageError
from flowfn._model.options import NOTHING
from flowfn._model.policies import Final
from flowfn._model.resources import Resources
from flowfn.graph._checkpoints import LAST_STEP, STUCK, first_step, input_among
from flowfn.graph._copies import isolated
from flowfn.graph._errors import GraphRecursionError, NodeError, ParentCommand
from flowfn.graph._frontier import NO_SEND, START, Task, from_saved, to_saved, with_routes
from flowfn.graph._nodes import NodeCall, NodeSteps
from flowfn.graph._outlines import note_outline
from flowfn.graph._plan import GraphPlan, send_from
from flowfn.graph._positions import (
    BREAKPOINT,
    EDIT,
    JUMP,
    RECALL,
    STOP,
    graph_step,
    handler_name,
    key_at,
    routing_name,
)
from flowfn.graph._streaming import GraphEvents, GraphProgress
from flowfn.graph._subgraphs import Memory, keep_edits

RECURSION_LIMIT = 10_007


class SuperstepLoop:
    """One attempt of a graph's run, or of a subgraph's step."""

    def __init__(self, plan: GraphPlan, steps: dict[str, NodeSteps], step: RunningStep) -> None:
        self._plan, self._steps, self._breakpoints = plan, steps, plan.breakpoints
        self._step, self._attempt = step, step.attempt
        self._memory = step.local(Memory)
        self._previous = step.previous()
        if self._memory.is_open:
            self._previous = isolated(self._recall())
        saved, frontier = from_saved(self._previous)
        self._at = GraphProgress(plan, plan.keys.initial(saved), frontier)
        self._input: Any = None
        self._ran: list[str] = []
        self._control = step.resources.control
        self._limit = _recursion_limit(step)
        self._last_allowed: int | None = None  # Known once replay has caught up.
        self._stores, self._has_async_caller = step.attempt.stores, step.attempt.on_loop
        self._unclaimed = step.unclaimed()
        self._has_handlers = any(map(attrgetter("handler"), steps.values()))
        self._has_failures = False  # Whether this superstep has work for an error handler.
        self._events = GraphEvents(step, self._at) if step.attempt.has_listeners else None

    def _recall(self) -> Any:
        return self._step.start(RECALL, (0,), {"call": self._memory.recalled}).result()

    async def run(self, input: Any) -> Any:
        await self._begin(input)
        while True:
            if self._unclaimed:
                self._apply_jumps()
                self._apply_commands()
            tasks = self._at.frontier.tasks()
            self._arrive(tasks)
            if tasks or not self._step.is_root:
                self._stop_if_asked(tasks)
            elif self._events and self._is_stop(tasks):
                self._events.stopped()
            if not tasks:
                return self._end()
            if self._control is not None and self._last_allowed is not None:
                stop_if_drained(self._step, self._control)
            await self._superstep(tasks)

    async def _begin(self, input: Any) -> None:
        step, attempt, at = self._step, self._attempt, self._at
        if input is not None:
            self._input, at.frontier = input, at.frontier.restarted()
        elif self._previous is None:
            raise EmptyInputError(f"{step.spec.label} has nothing to continue. Pass an input.")
        if not step.is_root:
            return
        if input is not None and attempt.has_stored_input:
            self._input = input_among(attempt.stored_arguments())
        noted = attempt.journal.notes.get("breakpoints")
        if (request := request_of(step)) is not None:
            request.progress, given = at, self._plan.breakpoints_with(request.breakpoints)
            if given != noted:  # A worker that takes over must stop there too.
                attempt.note("breakpoints", noted := given)
        self._breakpoints = noted or self._breakpoints
        if self._stores:
            note_outline(attempt, self._plan.outline())
        if (run := attempt.held_run) is not None and (run.parent or run.depth):
            at.first_step = await step.read(lambda tables: first_step(tables, run))

    def _end(self) -> Any:
        at = self._at
        if self._step.is_root and self._stores:
            self._attempt.note(LAST_STEP, at.first_step + at.position)
        output, saved = self._plan.output.plain(at.values), to_saved(at.values, at.frontier)
        self._memory.keep(saved)
        is_same = not self._plan.output.is_whole and len(output) == len(saved)
        return output if is_same else Final(value=output, save=saved)

    # Between two supersteps

    def _entry(self, name: str, send: int = NO_SEND) -> Entry | None:
        if not self._unclaimed:
            return None
        return self._unclaimed.get(key_at(self._step.key, name, self._at.position, send))

    def _is_done(self, task: Task) -> bool:
        entry = self._entry(*task)
        if entry is not None and entry.done is None:
            entry = self._entry(handler_name(task.node), task.send)
        return entry is not None and entry.done is not None

    def _apply_jumps(self) -> None:
        at = self._at
        while self._entry(JUMP.name) is not None:
            jump = self._step.start(JUMP, (at.position,), {}).result()
            at.values = self._plan.keys.merged(at.values, jump["written"])
            keep_edits(self._step, at.position, jump.get("kept", {}))
            at.frontier, self._ran = from_saved(jump["then"])[1], []
            at.position += 1

    def _apply_commands(self) -> None:
        at, count = self._at, 0
        while self._entry(EDIT.name, count) is not None:
            record = self._step.start(EDIT, (at.position, count), {}).result()
            at.values = self._plan.keys.merged(at.values, [(EDIT.label, record)])
            at.frontier, count = at.frontier.besides(record), count + 1

    def _arrive(self, tasks: list[Task]) -> None:
        at = self._at
        if self._last_allowed is None:
            if tasks and all(map(self._is_done, tasks)):
                return
            at.resumed_at, is_fresh = at.position, START in at.frontier.nodes
            self._last_allowed = at.position + self._limit + (not is_fresh)
            if self._events and not is_fresh:
                self._events.state()
        if self._events:
            self._events.checkpoint(tasks)
        if at.position > self._last_allowed:
            raise GraphRecursionError(
                f"{self._step.spec.label} reached its recursion limit of {self._limit} "
                "supersteps. Look for a cycle with no way out, or raise the limit with "
                "config={'recursion_limit': ...}."
            )

    def _is_stop(self, tasks: list[Task]) -> bool:
        if self._at.position == 0:
            return self._at.frontier.is_held
        if self._at.frontier.is_held:  # The run has waited since the jump that led here.
            return False
        before, after = self._breakpoints
        return bool(before or after) and (
            any(task.node in before for task in tasks) or any(node in after for node in self._ran)
        )

    def _stop_if_asked(self, tasks: list[Task]) -> None:
        """A breakpoint is an interrupt. One that was reached stands, and one passed by is gone."""
        is_new = self._is_stop(tasks) and not any(self._entry(*task) for task in tasks)
        if is_new or (self._unclaimed and self._entry(STOP.name) is not None):
            where = {"next": [task.node for task in tasks]}
            ask = partial(self._step.interrupt, STOP, self._at.position, where, key=BREAKPOINT)
            await_reply(lambda timeout: ask(), None, NOTHING)

    # One superstep

    async def _superstep(self, tasks: list[Task]) -> None:
        at = self._at
        calls = at.calls = [self._node_call(task) for task in tasks]
        events = self._events if self._last_allowed is not None else None
        if events:
            events.starting([call for call in calls if not self._is_done(call.task)])
        await self._run_steps(calls, routes=False)
        if self._has_failures:
            await self._handle([call for call in calls if call.failure is not None])
        if unrouted := [call for call in calls if "unrouted" in (call.record or ())]:
            for call in unrouted:
                if call.routing_error is not None:
                    raise call.routing_error
            await self._run_steps(unrouted, routes=True)
        written = [(call.task.node, call.record or {}) for call in calls]
        if commands := [each for _, record in written for each in record.get("parent", ())]:
            self._memory.keep(at.values)
            raise ParentCommand(*commands)
        try:
            at.values = self._plan.keys.merged(at.values, written)
        except Exception:
            if self._step.is_root:
                self._attempt.note(STUCK, at.position)
            raise
        at.frontier, at.calls = at.frontier.after(written), []
        self._ran = [task.node for task in tasks]
        at.position += 1
        if events and any("update" in record for _, record in written):
            events.state()

    async def _handle(self, failed: list[NodeCall]) -> None:
        """Run the error handlers. The record of each stands for that of its node."""
        self._has_failures = False
        calls = [replace(c, task=c.task._replace(node=handler_name(c.task.node))) for c in failed]
        try:
            await self._run_steps(calls, routes=False)
        finally:
            for call, handled in zip(failed, calls, strict=True):
                call.record = handled.record

    def _may_fail(self, task: Task) -> bool:
        """Whether it has an error handler, or had one that has finished."""
        if task.node in self._steps and self._steps[task.node].handler is not None:
            return True
        return bool(self._unclaimed) and self._is_done(task._replace(node=handler_name(task.node)))

    def _node_call(self, task: Task) -> NodeCall:
        at = self._at
        given: Sequence[Any] = (self._input,) if task.node == START else ()
        timeout = None
        if task.send != NO_SEND:
            send = send_from(*at.frontier.sends[task.send])
            given, timeout = (send.arg,), send.timeout
        step = at.first_step + at.position + 1
        remaining = self._limit if self._last_allowed is None else self._last_allowed - at.position
        return NodeCall(task, at.values, given, step, remaining, self._stores, timeout=timeout)

    def _spec(self, call: NodeCall, routes: bool, is_alone: bool) -> Spec:
        node, is_async = call.task.node, self._has_async_caller
        steps = self._steps.get(node if call.failure is None else call.failure.node)
        if steps is not None and call.failure is not None:
            steps = steps.handler
        elif steps is not None and call.timeout is not None and not routes:
            return steps.spec_with(call.timeout, has_async_caller=is_async)
        if steps is not None:
            return steps.spec(routes, is_alone=is_alone, has_async_caller=is_async)
        # The node is gone, but its records still replay.
        name = routing_name(node) if routes else node
        if not self._is_done(call.task._replace(node=name)):
            self._step.halt(
                ReplayMismatch(
                    f"{self._attempt.about} is to run the node {node!r} next, which the "
                    "graph no longer has. The run is unharmed. Put the node back, or lead past it "
                    "with update_state(config, None, as_node=...)."
                )
            )
        return graph_step(name)

    async def _run_steps(self, calls: list[NodeCall], *, routes: bool) -> None:
        """Run the nodes' own steps, or those that follow their edges."""
        events = None if routes or self._last_allowed is None else self._events

        def collect(index: int, step: CalledStep) -> None:
            call, ending = calls[index], step.ending
            if step.is_settled and ending is not None and ending.error is None:
                value = ending.value
                call.record = with_routes(call.record or {}, value) if routes else value
                if "input" in value:
                    call.record = self._plan.with_input(value, self._input)
            elif ending is not None and ending.error is not None and index in may_fail:
                call.failure = NodeError(call.task.node, ending.error)
                self._has_failures = True
            if events:
                events.ended(call, step)

        may_fail: Container[int] = ()
        if not routes and (self._unclaimed or self._has_handlers):
            may_fail = {index for index, call in enumerate(calls) if self._may_fail(call.task)}
        position, timeout = self._at.position, self._plan.tuning.step_timeout
        is_alone = len(calls) == 1 and timeout is None
        steps = [
            (self._spec(call, routes, is_alone), (position, call.task.send), {"call": call})
            for call in calls
        ]
        await call_together(self._step, steps, collect, may_fail=may_fail, timeout=timeout)


def _recursion_limit(step: RunningStep) -> int:
    limit = (step.resources or Resources()).config.get("recursion_limit", RECURSION_LIMIT)
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"recursion_limit takes a whole number of at least 1, not {limit!r}.")
    return limit
