"""Where a step lies in its run, in the words of LangGraph's metadata."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flowfn._codec.annotations import signature
from flowfn._lowlevel import BUILT_IN, RunningStep
from flowfn._model.resources import FLOW


@dataclass(frozen=True)
class TracePolicy:
    """Functions that give what tracers record in place of a node's input, and of its output."""

    process_inputs: Callable[[Any], Any] | None = None
    process_outputs: Callable[[Any], Any] | None = None


class StepKind(str):
    """A step's tag that also says how configs and callbacks show the step. This is a task's."""

    is_level = True
    """Whether it has a part in a namespace. A graph has none: its nodes do."""
    metadata: Mapping[str, Any] = {}
    """What it adds to the metadata of all that runs inside it."""
    trace_policy: TracePolicy | None = None

    def position(self, step: RunningStep) -> dict[str, Any]:
        return {"langgraph_triggers": ("__pregel_push",)}

    def input(self, step: RunningStep) -> Any:
        try:
            return dict(signature(step.spec.fn).bind(*step.args, **step.kwargs).arguments)
        except (TypeError, ValueError):
            return {"args": step.args, "kwargs": step.kwargs}

    def output(self, step: RunningStep, value: Any) -> Any:
        return value


class FlowKind(StepKind):
    """It equals the tag of a flow, which is all that the layers below know of."""

    def __new__(cls, *, is_level: bool = True, metadata: Mapping[str, Any] = {}) -> FlowKind:
        kind = super().__new__(cls, FLOW)
        kind.is_level, kind.metadata = is_level, metadata
        return kind

    def __getnewargs__(self) -> tuple[()]:  # type: ignore[override]
        return ()

    def position(self, step: RunningStep) -> dict[str, Any]:
        return {"langgraph_step": 0, "langgraph_triggers": ("__start__",)}

    def input(self, step: RunningStep) -> Any:
        if len(step.args) == 1 and all(each is None for each in step.kwargs.values()):
            return step.args[0]
        return super().input(step)


_TASK, _FLOW, _BUILT_IN = StepKind("task"), FlowKind(), StepKind(BUILT_IN)
_BUILT_IN.is_level = False


def kind_of(tag: Any) -> StepKind:
    if isinstance(tag, StepKind):
        return tag
    return _FLOW if tag == FLOW else _BUILT_IN if tag == BUILT_IN else _TASK


def place_of(step: RunningStep) -> dict[str, Any]:
    """The metadata that says where a step is. `step.local` keeps it, so it is never changed."""
    caller, spec = step.caller, step.spec
    place, kind = {} if caller is None else caller.local(place_of), kind_of(spec.tag)
    if not kind.is_level:
        return {**place, **kind.metadata}
    level, outer = f"{spec.label}:{step.id}", place.get("langgraph_checkpoint_ns")
    place = {**place, "langgraph_node": spec.label}
    place.pop("langgraph_path", None)
    namespace = level if outer is None else f"{outer}|{level}"
    return {**place, **kind.position(step), **kind.metadata, "langgraph_checkpoint_ns": namespace}


def langchain_config() -> Mapping[str, Any]:
    """What LangChain would give a model that is called here. This never imports it."""
    module = sys.modules.get("langchain_core.runnables.config")
    variable = getattr(module, "var_child_runnable_config", None)  # It may be half imported.
    return (variable and variable.get()) or {}
