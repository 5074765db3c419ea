"""The superstep loop of a backtest.

Edges, routers and reducers are the graph's body, so they always run. A node's record holds its
routes too, and those are taken off.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn, Protocol, cast, runtime_checkable

from flowfn._api.task import Task as TaskFunction
from flowfn._codec.preview import preview
from flowfn._lowlevel import Entry, RunningStep, Spec, detail_of, running_step
from flowfn._lowlevel.matching import Trial
from flowfn._lowlevel.positions import work_of
from flowfn._model.records import Record
from flowfn._runs.history import History
from flowfn.graph._barring import barring_models
from flowfn.graph._content import digest, readable
from flowfn.graph._copies import isolated
from flowfn.graph._frontier import KEPT, NO_SEND, START, NodeRecord, Task, from_saved
from flowfn.graph._loop import SuperstepLoop
from flowfn.graph._matching import Recorded, Rerun
from flowfn.graph._nodes import GOTOS, ROUTES, NodeCall, NodeSteps
from flowfn.graph._plan import GraphPlan, Node
from flowfn.graph._positions import EDIT, JUMP, RECALL, STOP, handler_name, routing_name
from flowfn.graph._recorded import RecordedGraph, Superstep
from flowfn.graph._schema import Values

_EDGES = routing_name("")


@runtime_checkable
class ToolRunner(Protocol):
    """A node that only leads to tool calls, each of which is a step."""

    def _file_calls(self, recorded: Recorded, entries: list[Entry], input: Any, state: Any) -> None:
        """File the records of one of its old calls."""


@runtime_checkable
class ModelRunner(Protocol):
    """The object whose method is a node that calls a model."""

    model: Any

    def _objection_to(self, trial: Trial, entry: Entry) -> str | None:
        """Why this record does not answer the same input today."""


class BacktestLoop(SuperstepLoop):
    def __init__(self, plan: GraphPlan, steps: dict[str, NodeSteps], step: RunningStep) -> None:
        self._recorded = step.local(Recorded)
        self._trial = self._recorded.trial
        self._old: list[Superstep] = []
        self._signatures: list[bytes] = []  # Of each old superstep, before any edit from outside.
        self._stops = Counter[bytes]()
        self._is_aligned: dict[int, bool] = {}
        self._routes: dict[Entry, tuple[NodeRecord, Entry]] = {}
        self._matches: dict[tuple[int, Task], tuple[Entry | None, bool]] = {}
        super().__init__(plan, steps, step)

    def _recall(self) -> Any:
        """What it remembers today. Its record says what it remembered then."""
        self._trial.pass_over(self._step, lambda record: record.name == RECALL.name)
        return self._memory.recalled

    # The old run

    async def _begin(self, input: Any) -> None:
        await super()._begin(input)
        plan, step = self._plan, self._step
        saved, frontier = from_saved(isolated(step.previous()))
        first = Superstep(0, frontier if input is None else frontier.restarted(), 0)
        self._trial.pass_over(
            step, lambda record: (record.name or "").endswith((STOP.name, _EDGES))
        )
        history = cast(History, self._trial)  # Only its journal is read.
        old = RecordedGraph(plan, history, step.key, self._load, saved, first)
        self._old, values = old.supersteps, plan.keys.initial(isolated(old.start))
        try:
            for superstep in self._old:
                values = self._file(superstep, values)
        except Exception:  # That run has failed so too, or a reducer has changed.
            if not self._trial.old_state(step):
                return
        self._recorded.check_reducers(plan.keys, values, "graph")

    def _load(self, record: Record) -> NodeRecord:
        loaded: NodeRecord = self._attempt.codec.load(record.value or b"", record.step)
        is_input = bool(loaded) and loaded.get("input") is True
        return self._plan.with_input(loaded, isolated(self._input)) if is_input else loaded

    def _file(self, superstep: Superstep, values: Values) -> Values:
        """File its records. Returns the state after it."""
        keys, recorded = self._plan.keys, self._recorded
        self._signatures.append(digest(values))
        for command in superstep.commands:
            values = keys.merged(values, [(EDIT.label, command)])
        tasks = superstep.frontier.tasks()
        if superstep.has_stopped:
            self._stops[digest(values, tasks, superstep.frontier.sends)] += 1
        inputs = _Inputs(values)
        for task, entries in superstep.entries.items():
            if (node := self._plan.nodes.get(task.node)) is None:
                continue
            given = () if task.send == NO_SEND else (superstep.frontier.sends[task.send][1],)
            for entry in entries:
                name = entry.first.name
                if name != routing_name(task.node):
                    at = name, superstep.position, task.send
                    recorded.file(entry, (name, inputs.of(node, given)), at, name)
                    self._routes[entry] = _routes_in(superstep.records.get(task, {})), entries[-1]
            recorded.learn_calls(superstep.records.get(task))
            if isinstance(runner := node.bound, ToolRunner):
                inner = self._trial.entries_in(entries[0].first.step)
                state = node.reads.plain(values)
                runner._file_calls(recorded, inner, given[0] if given else state, state)
        is_over = superstep.is_complete or superstep.jump is not None
        return keys.merged(values, isolated(superstep.written)) if is_over else values

    # What people did between two supersteps

    def _entry(self, name: str, send: int = NO_SEND) -> Entry | None:
        if name not in (JUMP.name, EDIT.name, STOP.name):
            return None
        entry = super()._entry(name, send)
        if entry is None or self._is_as_then():
            return entry
        if name != STOP.name:
            self._diverge("update", "The state was edited here, and it is now another state.")
        return None

    def _is_as_then(self) -> bool:
        position = self._at.position
        if position not in self._is_aligned:
            known = self._signatures[position : position + 1]
            self._is_aligned[position] = known == [digest(self._at.values)]
        return self._is_aligned[position]

    def _stop_if_asked(self, tasks: list[Task]) -> None:
        """To pass a breakpoint is to approve of that state, and of what was to run on it."""
        at = self._at
        if not self._is_stop(tasks):
            return
        if self._stops[signature := digest(at.values, tasks, at.frontier.sends)]:
            self._stops[signature] -= 1
        elif not (self._is_as_then() and self._old[at.position].frontier.tasks() == tasks):
            nodes = ", ".join(task.node for task in tasks)
            self._diverge(f"breakpoint({nodes})", "Nobody has let the run go on from this state.")

    def _diverge(self, call: str, reason: str) -> NoReturn:
        self._step.start(self._trial.refusing(STOP, call, reason), (-1,), {})
        self._step.pause()

    # One superstep

    async def _run_steps(self, calls: list[NodeCall], *, routes: bool) -> None:
        if routes:
            await super()._run_steps(calls, routes=True)
            return
        self._match(calls)
        await super()._run_steps(calls, routes=False)
        for call in calls:
            if call.record is not None:
                entry, _ = self._matches[self._at.position, call.task]
                if "unrouted" not in call.record and entry is not None:
                    call.record = self._own_part(entry, call.record)

    def _match(self, calls: list[NodeCall]) -> None:
        """Those with an old input choose first. The others only borrow inner records."""
        recorded, position, inputs = self._recorded, self._at.position, _Inputs(self._at.values)
        others = []
        for call in calls:
            call.is_routed_apart, entry = True, None
            node = self._plan.nodes.get(_node_name(call))
            is_unsure = node and not call.given and recorded.unsure.intersection(node.reads.keys)
            if node is not None and not is_unsure:
                entry = recorded.take((call.task.node, inputs.of(node, call.given)))
            self._matches[position, call.task] = entry, entry is not None
            others += [] if entry else [call.task]
        for task in others:
            entry = recorded.take((task.node, position, task.send)) or recorded.take(task.node)
            self._matches[position, task] = entry, False

    def _spec(self, call: NodeCall, routes: bool, is_alone: bool) -> Spec:
        spec = super()._spec(call, routes, is_alone)
        task, node = call.task, self._plan.nodes[_node_name(call)]
        if routes and call.failure is not None:
            task = task._replace(node=handler_name(task.node))
        entry, is_same = self._matches[self._at.position, task]
        if routes:
            return self._routing(spec, call, entry)
        action = node.action if call.failure is None else node.error_handler
        recorded, shown = self._recorded, _shown_call(call)
        is_named = self._trial.is_named(spec.name, *_parts_of(action and action.given))
        owner = next((each for each in _parts_of(action and action.given) if _is_model(each)), None)
        if owner is not None:
            is_named = is_named or self._trial.is_named_model(owner.model)
        if action is None:
            leads_on = not self._step.is_root
        else:
            leads_on = action.flow is not None or isinstance(
                action.given, ToolRunner | TaskFunction
            )
        if is_named or leads_on:
            given = call.given[0] if call.given else call.values
            rerun = Rerun(shown, entry, is_same, is_named, given=given)
            rerun.essence, rerun.shown = _essence, self._shown_record
            rerun.graph = recorded if action and isinstance(action.given, ToolRunner) else None
            rerun.own = partial(self._own_part, entry)
            if is_named and action is not None and isinstance(action.given, TaskFunction):
                self._trial.name_too(action.given.fn)
            return recorded.run(spec, rerun)
        if entry is None or not is_same:
            return self._trial.refusing(spec, shown, recorded.why_not(node.reads.keys))
        if owner is not None and (objection := owner._objection_to(self._trial, entry)):
            return self._trial.refusing(spec, shown, objection)
        return recorded.reuse(spec, entry, shown)

    def _own_part(self, entry: Any, record: NodeRecord) -> NodeRecord:
        """The record as the node left it, before its edges were followed."""
        if "unrouted" in record:
            return record
        counts, name = detail_of(entry.done).get(GOTOS), entry.first.name
        if counts is None and self._attempt.format == 1:
            counts = self._guess_gotos(name, record)
        own = {key: value for key, value in record.items() if key not in (*ROUTES, "joins")}
        for key, count in zip(ROUTES, counts or (), strict=False):
            own.update({key: record[key][:count]} if count else {})
        return {**own, "unrouted": True}

    def _guess_gotos(self, name: str, record: NodeRecord) -> list[int]:
        """Format 1 does not say which of a node's routes came from its own `Command`."""
        fixed = self._plan.fixed_routes(name, {})
        counts = [max(len(record.get(key, ())) - len(fixed.get(key, ())), 0) for key in ROUTES]
        return [] if name in self._plan.routers else counts

    def _routing(self, spec: Spec, call: NodeCall, entry: Entry | None) -> Spec:
        old, holder = self._routes[entry] if entry else ({}, None)
        follow, name = work_of(spec), call.task.node

        async def compared(step: RunningStep) -> NodeRecord:
            with barring_models(partial(self._refuse_model, step, name)):
                routes: NodeRecord = await follow(step)
            own = call.record or {}
            routes.update({key: own[key] for key in ("seed", "defaults") if key in own})
            new = _routes_in({key: [*own.get(key, ()), *routes.get(key, ())] for key in ROUTES})
            if holder is not None and holder.done is not None and digest(old) != digest(new):
                self._trial.differ(f"the edges after {name}", old=_targets(old), new=_targets(new))
            self._trial.pass_over(step, bool)  # The node's own inner steps lie here too.
            return routes

        # A router's own steps lie in the record that holds its routes.
        scope = holder if name in self._plan.routers else None
        return self._trial.running(spec, scope, compared, is_recorded=False)

    def _refuse_model(self, router: RunningStep, name: str) -> None:
        step = running_step()
        if step is not None and step.key == router.key and not self._is_router_named(name):
            reason = "Its router calls a model or a tool. To let it, name the router in rerun."
            spec = self._trial.refusing(STOP, f"the edges after {name}", reason)
            step.start(spec, (-1,), {})
            step.pause()

    def _is_router_named(self, name: str) -> bool:
        actions = [router.action for router in self._plan.routers.get(name, ())]
        return any(self._trial.is_named(each.given, each.name) for each in actions)

    def _shown_record(self, record: NodeRecord) -> Any:
        update = readable(self._plan.shown_update(record))
        targets = _targets(record)
        return {"update": update, "goto": targets} if targets else update


class _Inputs:
    """Digests of what the nodes of one superstep get."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._by_keys: dict[tuple[str, ...], bytes] = {}

    def of(self, node: Node, given: Any) -> bytes:
        kept = self._values.get(KEPT)
        if node.name == START:
            return b""
        if given:
            return digest(given[0], kept)
        if (keys := tuple(node.reads.keys)) not in self._by_keys:
            self._by_keys[keys] = digest(node.reads.pick(self._values), kept)
        return self._by_keys[keys]


def _node_name(call: NodeCall) -> str:
    return call.task.node if call.failure is None else call.failure.node


def _parts_of(given: Any) -> Iterator[Any]:
    """A node's callable, and what that is made of."""
    for _ in range(4):
        if given is None:
            return
        yield given
        inner = (getattr(given, name, None) for name in ("_work", "func", "__self__"))
        given = next((each for each in inner if each is not None), None)


def _is_model(part: Any) -> bool:
    return isinstance(part, ModelRunner)


def _essence(record: NodeRecord) -> Any:
    return [record.get(key) for key in ("update", "parent", "kept", *ROUTES)]


def _routes_in(record: NodeRecord) -> NodeRecord:
    return {key: record[key] for key in ROUTES if record.get(key)}


def _targets(record: NodeRecord) -> list[Any]:
    sends = [{send[0]: readable(send[1])} for send in record.get("sends", ())]
    return [*record.get("next", ()), *record.get("later", ()), *sends]


def _shown_call(call: NodeCall) -> str:
    is_sent = call.task.send != NO_SEND
    return f"{call.task.node}({preview(readable(call.given[0])) if is_sent else ''})"
