"""What a flow's code can ask for by LangGraph's names: its config, its store and its runtime."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

from flowfn._api.inside import writer_of
from flowfn._api.resources import resources_of
from flowfn._api.timeouts import note_progress
from flowfn._engine.scope import Scope
from flowfn._lowlevel.steps import flow_scope
from flowfn._model.errors import SerializationError
from flowfn._model.resources import FLOW
from flowfn._runs.execution import RESULT
from flowfn._store.recorded import recorded

C = TypeVar("C")

StreamWriter = Callable[[Any], None]


@dataclass(frozen=True)
class ExecutionInfo:
    """Which step is running. `current_step()` says the same in flowfn's own words."""

    task_id: str
    thread_id: str | None
    run_id: str | None
    node_attempt: int


@dataclass(frozen=True, kw_only=True)
class Runtime(Generic[C]):
    """What a run has at hand. Make one yourself to call a flow's function in a test."""

    context: C = None  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = field(default=lambda chunk: None, repr=False)
    heartbeat: Callable[[], None] = field(default=lambda: None, repr=False)
    """Tells an `idle_timeout` that the work goes on."""
    previous: Any = None
    execution_info: ExecutionInfo | None = None

    def override(self, **changes: Any) -> Runtime[C]:
        return replace(self, **changes)


def previous_of(scope: Scope, default: Any = None) -> Any:
    """The last run's saved value. A flow that runs as a step has no last run."""
    attempt = scope.attempt
    if attempt.previous is None or not scope.step.is_root:
        return default
    try:
        if previous_of not in scope.memo:
            scope.memo[previous_of] = attempt.codec.load(attempt.previous, RESULT)
        return scope.memo[previous_of]
    except SerializationError as error:
        scope.halt(SerializationError(f"{attempt.about}, the last run's saved value: {error}."))


def store_of(scope: Scope, default: Any = None) -> Any:
    store = resources_of(scope).store
    return default if store is None else recorded(store)


def config_of(scope: Scope) -> dict[str, Any]:
    """A copy, so that no step's changes reach another."""
    given = resources_of(scope).config or _kept_config(scope)
    configurable = dict(given.get("configurable") or {})
    metadata = dict(given.get("metadata") or {})
    if (thread_id := scope.attempt.thread_id) is not None:
        metadata.setdefault("thread_id", configurable.setdefault("thread_id", thread_id))
    metadata["langgraph_node"] = scope.step.spec.label
    return {**given, "configurable": configurable, "metadata": metadata}


def _kept_config(scope: Scope) -> dict[str, Any]:
    """For callers that have no config to give, such as a worker."""
    kept = json.loads(scope.attempt.run_notes or "{}").get("metadata", {})
    return {"configurable": kept, "metadata": kept}


def _nearest_flow(scope: Scope) -> Scope:
    while scope.step.spec.tag != FLOW and not scope.step.is_root:
        scope = scope.step.scope
    return scope


def runtime_of(scope: Scope) -> Runtime[Any]:
    step, attempt = scope.step, scope.attempt
    return Runtime(
        context=resources_of(scope).context,
        store=store_of(scope),
        stream_writer=writer_of(scope),
        heartbeat=partial(note_progress, scope, is_heartbeat=True),
        previous=previous_of(_nearest_flow(scope)),
        execution_info=ExecutionInfo(step.id, attempt.thread_id, attempt.run_id, step.tries + 1),
    )


def get_config() -> dict[str, Any]:
    """The caller's config. If it gave none, the text and numbers of the one that began the run."""
    return config_of(flow_scope("get_config()"))


def get_store() -> Any:
    """The flow's store, or None. Calls of it in a flow's own body are recorded."""
    return store_of(flow_scope("get_store()"))


def get_runtime(context_schema: type[C] | None = None) -> Runtime[C]:
    """The run's context, store and stream writer. `context_schema` is only for type checkers."""
    return runtime_of(flow_scope("get_runtime()"))
