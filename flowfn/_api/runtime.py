"""What a flow's code can ask for by LangGraph's names: its config, its store and its runtime."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

from flowfn._api.control import RunControl
from flowfn._api.inside import writer_of
from flowfn._api.places import langchain_config, place_of
from flowfn._api.timeouts import heartbeat
from flowfn._codec.classes import UNCOUNTED
from flowfn._lowlevel import RunningStep, step_in_flow
from flowfn._model.resources import FLOW
from flowfn._model.step_config import StepConfig, with_namespace

C = TypeVar("C")

_SERVERS_KEYS = "assistant_id", "graph_id", "langgraph_auth_user"

StreamWriter = Callable[[Any], None]


@dataclass(frozen=True)
class ExecutionInfo:
    """Which step is running. `current_step()` says the same in flowfn's own words."""

    task_id: str
    thread_id: str | None
    run_id: str | None
    node_attempt: int
    node_first_attempt_time: float | None = field(default=None, metadata=UNCOUNTED)
    """When the step was called in this attempt, in seconds since the epoch."""
    checkpoint_ns: str = field(default="", metadata=UNCOUNTED)


@dataclass(frozen=True)
class ServerInfo:
    """What a server has put in the config's `configurable` about the call."""

    assistant_id: str
    graph_id: str
    user: Any = None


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
    server_info: ServerInfo | None = field(default=None, metadata=UNCOUNTED)
    control: RunControl | None = field(default=None, metadata=UNCOUNTED)

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None

    @property
    def drain_reason(self) -> str | None:
        return None if self.control is None else self.control.drain_reason

    def override(self, **changes: Any) -> Runtime[C]:
        return replace(self, **changes)


def store_of(step: RunningStep, default: Any = None) -> Any:
    if (store := step.resources.store) is None:
        return default
    from flowfn._store.recorded import recorded

    return recorded(store)


def config_of(step: RunningStep) -> dict[str, Any]:
    """A copy, so that no step's changes reach another."""
    if not (given := step.resources.config):  # A worker, say, has none to give.
        kept = json.loads(step.attempt.run_notes or "{}").get("metadata", {})
        given = {"configurable": kept, "metadata": kept}
    configurable = dict(given.get("configurable") or {})
    metadata = dict(given.get("metadata") or {})
    if (thread_id := step.attempt.thread_id) is not None:
        metadata.setdefault("thread_id", configurable.setdefault("thread_id", thread_id))
    metadata["langgraph_node"], place = step.spec.label, step.local(place_of)
    withheld = {key: given[key] for key in ("run_id", "run_name") if key in given}
    namespace = place.get("langgraph_checkpoint_ns", "")
    lasting = {
        **given,
        "configurable": with_namespace(configurable, namespace, withheld),
        "metadata": StepConfig(metadata | place, metadata),
    }
    shown = {key: lasting[key] for key in lasting if key not in withheld}
    if hasattr(callbacks := langchain_config().get("callbacks"), "parent_run_id"):
        shown["callbacks"] = callbacks  # What is called with it lies under the step's own run.
    return StepConfig(shown, lasting)


def runtime_of(step: RunningStep) -> Runtime[Any]:
    attempt, resources, flow = step.attempt, step.resources, step
    while flow.spec.tag != FLOW and (caller := flow.caller) is not None:
        flow = caller
    return Runtime(
        context=resources.context,
        store=store_of(step),
        stream_writer=writer_of(step),
        heartbeat=partial(heartbeat, step),
        previous=flow.previous(),
        execution_info=ExecutionInfo(
            task_id=step.id,
            thread_id=attempt.thread_id,
            run_id=attempt.run_id,
            node_attempt=step.try_number,
            node_first_attempt_time=step.called_at,
            checkpoint_ns=step.local(place_of).get("langgraph_checkpoint_ns", ""),
        ),
        server_info=_server_info(resources.config.get("configurable") or {}),
        control=resources.control,
    )


def _server_info(given: Mapping[str, Any]) -> ServerInfo | None:
    if given.keys().isdisjoint(_SERVERS_KEYS):
        return None
    assistant, graph, user = map(given.get, _SERVERS_KEYS)
    if assistant is None and graph is None and user is None:
        return None
    return ServerInfo(str(assistant or ""), str(graph or ""), user)


def get_config() -> dict[str, Any]:
    """The caller's config. If it gave none, the text and numbers of the one that began the run."""
    return config_of(step_in_flow("get_config()"))


def get_store() -> Any:
    """The flow's store, or None. Calls of it in a flow's own body are recorded."""
    return store_of(step_in_flow("get_store()"))


def get_runtime(context_schema: type[C] | None = None) -> Runtime[C]:
    """The run's context, store and stream writer. `context_schema` is only for type checkers."""
    return runtime_of(step_in_flow("get_runtime()"))
