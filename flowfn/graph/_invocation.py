"""A call of a graph on a thread: how an input starts, continues, edits or branches its run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flowfn._adapter.command import Command
from flowfn._adapter.inputs import EmptyInputError, answers_in, edits_state
from flowfn._adapter.invocation import Invocation
from flowfn._adapter.state.checkpoints import namespace_of, task_id
from flowfn._adapter.state.configs import wanted_checkpoint
from flowfn._api.operations import Operations
from flowfn._lowlevel import Host
from flowfn._model.errors import UsageError
from flowfn._model.outcome import Outcome
from flowfn._runs.answers import Answer
from flowfn._runs.runs import Taken
from flowfn.graph._branches import BranchPoint
from flowfn.graph._checkpoints import questions_among
from flowfn.graph._copies import isolated
from flowfn.graph._frontier import START, NodeRecord
from flowfn.graph._jumps import EDITED, SubgraphPoint
from flowfn.graph._positions import BREAKPOINT, EDIT
from flowfn.graph._streaming import GraphProgress

if TYPE_CHECKING:
    from flowfn.graph._compiled import CompiledStateGraph


class GraphInvocation(Invocation):
    """`invoke` and `stream` on a graph's thread: what each kind of input means there."""

    flow: CompiledStateGraph

    async def _run_stored(self, host: Host, do: Operations) -> Outcome[Any]:
        given, config = self.request.input, self.request.config
        is_input = self.request.has_new_input
        if namespace_of(config):
            return await self._run_from_subgraph(host, do)
        is_plain = not wanted_checkpoint(config)
        if is_plain and is_input and await self._has_ended(host, do):
            return await do.start(host, self.flow._arguments(given))
        if is_plain and not is_input and not edits_state(given):
            return await self._go_on(host, do)
        base = await BranchPoint(self.flow._plan, do, config).read(host)
        if is_input:
            values, frontier = base.state()
            await base.branch(host, "input", values, frontier, given)
        elif edits_state(given):
            await self._edit(host, do, base)
        elif base.is_newest or base.checkpoint is None:
            return await self._go_on(host, do)
        elif given is not None and answers_in(given):
            await base.answer_again(host, answers_in(given))
        else:
            values, frontier = base.state()
            input = base.checkpoint.view.input if START in frontier.nodes else None
            await base.branch(host, "fork", values, frontier, input)
        return await do.resume(host, [])

    async def _run_from_subgraph(self, host: Host, do: Operations) -> Outcome[Any]:
        given = self.request.input
        if self.request.has_new_input or edits_state(given):
            raise UsageError(
                "With the config of a subgraph, pass None or Command(resume=...). To change its "
                "state, call update_state() with that config first."
            )
        base = await SubgraphPoint.read(host, self.flow._plan, do, self.request.config)
        if base.checkpoint.is_head:
            return await self._go_on(host, do)
        if given is not None and answers_in(given):
            await base.answer_again(host, answers_in(given))
        else:
            await base.replay(host)
        return await do.resume(host, [])

    async def _has_ended(self, host: Host, do: Operations) -> bool:
        """Whether a result holds the thread's state. None holds that of an unfinished run."""
        saver, thread = do.checkpointer._saver, do.address.thread
        run = await host.read(saver, lambda tables: tables.current_run(thread))
        return run is None or run.status == "done"

    async def _go_on(self, host: Host, do: Operations) -> Outcome[Any]:
        given = [] if self.request.input is None else answers_in(self.request.input)
        outcome = await self._current(host, do)
        if outcome.status in ("done", "cancelled") and not given:
            if self._translator is not None and outcome.status == "done":
                snapshot = await self.flow._get_state(host, self.request.config, subgraphs=False)
                self._translator.on_resume(snapshot.values)
                self._translator.on_checkpoint(snapshot)
            return outcome
        passes, is_bare = _passes(outcome), len(given) == 1 and given[0].to is None
        is_held = outcome.summary == EDITED or (passes and not questions_among(outcome.interrupts))
        if not (is_held and is_bare):
            return await do.resume(host, passes + given)
        # An edit or a breakpoint came before the question, which the node has yet to ask.
        outcome, at = await do.resume(host, passes), self.request.progress
        is_same_superstep = isinstance(at, GraphProgress) and at.position == at.resumed_at
        if questions_among(outcome.interrupts) and is_same_superstep:
            return await do.resume(host, given)
        return outcome

    async def _edit(self, host: Host, do: Operations, base: BranchPoint) -> None:
        command, plan, checkpoint = self.request.input, self.flow._plan, base.checkpoint
        record: NodeRecord = plan.record(EDIT.label, command)
        if "parent" in record:
            raise UsageError("This graph has no parent, so leave graph= out of the Command.")
        record |= plan.fixed_routes(EDIT.label, record)
        values, frontier = base.state()
        values = plan.keys.merged(values, [(EDIT.label, isolated(record))])
        given = answers_in(command)
        if checkpoint is not None and base.is_newest and not checkpoint.run.finished:
            outcome = await do.outcome(host)
            await base.command(host, record, _passes(outcome) + given)
        elif given:
            error = UsageError if checkpoint else EmptyInputError
            raise error(
                f"Thread {do.address.thread!r} does not wait at this checkpoint, so a Command "
                "cannot both answer and edit. Call update_state() first, and then answer."
            )
        elif checkpoint is None:  # The graph is entered too.
            entry: Any = Command(goto=command.goto, resume=None) if command.goto else {}
            await base.branch(host, "input", values, frontier, entry)
        else:
            await base.branch(host, "fork", values, frontier.besides(record))

    async def _announce(self, host: Host, do: Operations, taken: Taken) -> None:
        """Open the stream. The loop sends the rest itself."""
        assert self._translator is not None
        self._translator.open(task_id(taken.run))
        if self._translator.wants_checkpoints:
            checkpoints = await self._checkpoints_of(host, do, taken.run)
            self._translator.parent_checkpoint = checkpoints[0].parent


def _passes(outcome: Outcome[Any]) -> list[Answer]:
    return [Answer(True, each.id) for each in outcome.interrupts if each.key == BREAKPOINT]
