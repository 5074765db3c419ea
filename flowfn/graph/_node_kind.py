"""How configs and callbacks show a node."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flowfn._adapter.chunks import NODE
from flowfn._api.places import StepKind
from flowfn._lowlevel import RunningStep
from flowfn.graph._frontier import NO_SEND, Task
from flowfn.graph._plan import GraphPlan, Node


class NodeKind(StepKind):
    """The tag of one node's steps. `input_of` takes a call and the state."""

    _plan: GraphPlan
    _input_of: Callable[..., Any]

    @classmethod
    def of(cls, plan: GraphPlan, node: Node, input_of: Callable[..., Any]) -> NodeKind:
        kind = cls(NODE)
        kind._plan, kind._input_of, kind.metadata = plan, input_of, node.metadata or {}
        kind.trace_policy = node.trace_policy
        return kind

    def position(self, step: RunningStep) -> dict[str, Any]:
        call = step.kwargs["call"]
        return {"langgraph_step": call.step, **position_of(self._plan, call.task)}

    def input(self, step: RunningStep) -> Any:
        call = step.kwargs["call"]
        with suppress(Exception):  # A state that does not fit its model fails in the node.
            return self._input_of(call, call.isolate(call.values))
        return call.isolate(call.values)

    def output(self, step: RunningStep, value: Any) -> Any:
        return self._plan.shown_update(step.kwargs["call"].isolate(value))


def position_of(plan: GraphPlan, task: Task) -> dict[str, Any]:
    return {"langgraph_triggers": triggers_of(plan, task), "langgraph_path": path_of(task)}


def triggers_of(plan: GraphPlan, task: Task) -> tuple[str, ...]:
    if task.send != NO_SEND:
        return ("__pregel_push",)
    joins = (f"join:{'+'.join(of)}:{to}" for of, to in plan.joins if to == task.node)
    return (f"branch:to:{task.node}", *sorted(joins))


def path_of(task: Task) -> tuple[Any, ...]:
    return ("__pregel_pull", task.node) if task.send < 0 else ("__pregel_push", task.send, False)
