"""Translate the engine's events to the chunks of LangGraph's stream modes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from flowfn._adapter import output_keys, tokens
from flowfn._adapter.inputs import INTERRUPT
from flowfn._adapter.request import Request, StreamMode
from flowfn._adapter.state.shapes import StateSnapshot
from flowfn._api.places import FlowKind, kind_of
from flowfn._lowlevel import BUILT_IN, Spec
from flowfn._model.events import Event, Frame
from flowfn._model.outcome import Interrupt
from flowfn._model.resources import FLOW

_IDS = (
    "thread_id", "checkpoint_id", "checkpoint_ns", "task_id", "run_id", "assistant_id", "graph_id"
)  # fmt: skip
"""What a message's metadata has of the config's `configurable`, whose rest may be secret."""

Namespace = tuple[str, ...]
Path = tuple[Frame, ...]
"""Here a path begins with the streamed flow itself."""


GRAPH = FlowKind(is_level=False)
NODE = "node"
"""The tags of a graph's step and of its nodes'. The graph sends their chunks itself."""


class GraphEvent(NamedTuple):
    """The value of a graph's own event, which knows the chunks that it stands for."""

    send_chunks: Callable[[Translator, Path], None]


class Outlet(Protocol):
    """Where chunks go: a `Channel` to a reader, or a stored stream."""

    def put(self, item: Any) -> None: ...
    def wait_for_room(self) -> None: ...


class Teller(Protocol):
    """Makes the chunks of a flow's steps. A flow's tag may name the class of its own `teller`."""

    def on_start(self, path: Path, event: Event) -> None: ...
    def on_replay(self, path: Path, event: Event) -> None: ...
    def on_end(self, path: Path, value: Any, error: BaseException | None) -> None: ...
    def on_pause(self, path: Path, interrupts: tuple[Interrupt, ...]) -> None: ...


class Translator:
    """Turns events into the chunks of one stream.

    The streamed flow's own end comes through `close`, as it counts only once it is committed.
    """

    def __init__(self, flow: Spec, request: Request, channel: Outlet | None) -> None:
        self.request = request
        self.wanted = {*request.modes, *request.printed}
        self.wants_checkpoints = not self.wanted.isdisjoint(("checkpoints", "debug"))
        self.wants_tasks = not self.wanted.isdisjoint(("tasks", "debug"))
        self.root = Frame(flow.label, "", flow.tag)
        self.step = 0
        """The number of the run's first checkpoint, plus one."""
        self.parent_checkpoint: str | None = None
        self.is_witness = False
        """Whether it hears of a result before its commit, and so before the node's graph does."""
        self.has_resumed = False
        self.tap: Callable[[Any], None] | None = None
        """It is shown each chunk as that is sent."""
        # For each graph that is running, by the id of its step:
        self.graph_steps: dict[str, int] = {}
        self.checkpoint_maps: dict[str, dict[str, str]] = {}
        self.on_graph_pause: dict[str, Callable[[Translator, Path], None]] = {}
        self.on_node_end: dict[str, Callable[[Translator, Path, Event], None]] = {}
        self._channel = channel  # None if its chunks are only printed.
        self._tellers: dict[type, Teller] = {}
        self._was_cached = False
        self._running: set[str] = set()
        self._inner_flows: Counter[str] = Counter()
        self._ordinals: dict[str, int] = {}
        self.messages = _Messages(self) if "messages" in self.wanted else None

    # What whoever runs the flow calls

    def open(self, task_id: str, step: int = 0) -> None:
        self.root, self.step = Frame(self.root.name, task_id, self.root.tag), step

    def feed(self, event: Event) -> None:
        """Translate an event, and hold up the body that it comes from if the reader is behind."""
        self(event)
        if self._channel is not None and event.kind in ("started", "custom"):
            self._channel.wait_for_room()

    def __call__(self, event: Event) -> None:
        path = (self.root, *event.path)
        frame, kind = path[-1], event.kind
        if frame.tag == FLOW and event.path and frame.id not in self._ordinals:
            caller = _without_built_ins(path[:-1])[-1].id
            self._ordinals[frame.id] = self._inner_flows[caller]
            self._inner_flows[caller] += 1
        teller = self._teller(path)
        if kind == "ended" and event.error is not None and teller is not self and self.messages:
            self.messages.take_back(path)  # In an agent, a fallback or a retry may follow.
        if frame.tag == BUILT_IN and kind != "custom":
            return
        if not self.request.subgraphs and any(each.tag == FLOW for each in event.path):
            return
        if kind == "custom":
            self.on_write(path, event)
        elif kind == "retrying" and self.messages is not None:
            self.messages.take_back(path)
        elif frame.tag is GRAPH or frame.tag == NODE:
            if kind == "paused" and event.path and frame.tag is GRAPH:
                self.on_pause(path, event.interrupts)
            elif kind == "ended" and frame.tag == NODE and self.is_witness and event.error is None:
                self.on_node_end[path[-2].id](self, path, event)
        elif kind == "started" and frame.id not in self._running:
            self._running.add(frame.id)
            teller.on_start(path, event)
        elif kind == "replayed":
            teller.on_replay(path, event)
        elif not event.path:
            self._was_cached = event.cached
        elif kind in ("ended", "paused", "cancelled"):
            self._running.discard(frame.id)
            if kind == "ended" and event.cached:
                self.on_cached(path, event.value)
            elif kind == "ended":
                teller.on_end(path, event.value, event.error)
            elif kind == "paused" and frame.tag == FLOW:
                teller.on_pause(path, event.interrupts)

    def close(
        self,
        value: Any = None,
        error: BaseException | None = None,
        interrupts: Sequence[Interrupt] | None = None,
    ) -> None:
        teller = self._teller((self.root,))
        if interrupts is not None:
            teller.on_pause((self.root,), tuple(interrupts))
        elif self.root.tag is GRAPH:
            return
        elif self._was_cached:
            self.on_cached((self.root,), value)
        elif error is None or self.root.id in self._running:
            teller.on_end((self.root,), value, error)

    def _teller(self, path: Path) -> Teller:
        kind = getattr(_nearest_flow(path)[-1].tag, "teller", None)
        if kind is None:
            return self
        return self._tellers.get(kind) or self._tellers.setdefault(kind, kind(self))

    # The translation

    def on_resume(self, values: Any) -> None:
        self.has_resumed = True
        self.send((), "values", values)

    def on_checkpoint(self, snapshot: StateSnapshot, namespace: Namespace = ()) -> None:
        names = "config", "parent_config", "values", "metadata"
        payload = {name: getattr(snapshot, name) for name in names}
        payload |= {"next": list(snapshot.next), "tasks": []}
        for task in snapshot.tasks:
            shown: dict[str, Any] = {"id": task.id, "name": task.name}
            shown |= {"interrupts": plain_interrupts(task.interrupts), "state": task.state}
            payload["tasks"].append(shown)
        self.send(namespace, "checkpoints", payload)
        self.send_debug(namespace, "checkpoint", (snapshot.metadata or {}).get("step", 0), payload)

    def on_start(self, path: Path, event: Event) -> None:
        frame = path[-1]
        given: Any = (event.args, dict(event.kwargs))
        if frame.tag == FLOW and event.args:
            given = event.args[-1]
        if frame.tag == FLOW and self.messages is not None:
            self.messages.pass_over(given)
        self.send_start(path, given, _triggers(frame))

    def on_replay(self, path: Path, event: Event) -> None:
        if path[-1].tag != FLOW:
            self.on_start(path, event)
        elif event.error is None:
            self.send(self.flow_namespace(path), "values", event.value)

    def on_write(self, path: Path, event: Event) -> None:
        if isinstance(event.value, GraphEvent):
            event.value.send_chunks(self, path)
        elif isinstance(event.value, tokens.ToolEvent):
            self.send(self.flow_namespace(path), "tools", event.value.data)
        elif not isinstance(event.value, tokens.Token):
            self.send(self.namespace(_without_built_ins(path)), "custom", event.value)
        elif self.messages is not None:
            self.messages.add(path, event.value)

    def on_end(self, path: Path, value: Any, error: BaseException | None) -> None:
        if error is not None:
            self.send_result(path, error=error)
        elif path[-1].tag == FLOW:
            self.send_update(path, value, {"__end__": value})
            self.send(self.flow_namespace(path), "values", value)
        else:
            self.send_update(path, value, {"__return__": value})

    def on_cached(self, path: Path, value: Any) -> None:
        frame, namespace = path[-1], self.flow_namespace(path)
        self.send(namespace, "updates", {frame.name: value, "__metadata__": {"cached": True}})
        if frame.tag == FLOW:
            self.send(namespace, "values", value)

    def on_pause(self, path: Path, interrupts: tuple[Interrupt, ...]) -> None:
        if path[-1].tag is GRAPH:
            if send_chunks := self.on_graph_pause.get(path[-1].id):
                send_chunks(self, path)
            return
        self.send_pause(path, {}, interrupts)
        self.send_result(path, interrupts=list(plain_interrupts(interrupts)))

    # Where a chunk comes from

    def namespace(self, path: Path) -> Namespace:
        """The callers of a step. Inner flows after a caller's first also have their number."""
        parts = []
        for caller, frame in pairwise(path):
            if kind_of(caller.tag).is_level:
                parts.append(f"{caller.name}:{caller.id}")
            if ordinal := self._ordinals.get(frame.id):
                parts.append(str(ordinal))
        return tuple(parts)

    def flow_namespace(self, path: Path) -> Namespace:
        """That of the nearest flow."""
        return self.namespace(_nearest_flow(path))

    def step_of(self, path: Path) -> int:
        flow = _nearest_flow(path)[-1]
        return self.graph_steps.get(flow.id, self.step if flow is path[0] else 0)

    # Sending

    def send_start(self, path: Path, given: Any, triggers: tuple[str, ...]) -> None:
        frame, config = path[-1], self.request.config
        payload = {"id": frame.id, "name": frame.name, "input": given, "triggers": triggers}
        tags = {"tags": config["tags"]} if config.get("tags") else {}
        if metadata := {**config.get("metadata", {}), **tags}:
            payload["metadata"] = metadata
        self.send_task(path, "task", payload)

    def send_update(self, path: Path, value: Any, result: Any) -> None:
        """Tell each mode of a step that has returned."""
        if self.messages is not None:
            self.messages.settle(path, value)
        self.send(self.flow_namespace(path), "updates", {path[-1].name: value})
        self.send_result(path, result=result)

    def send_pause(self, path: Path, values: Any, interrupts: tuple[Interrupt, ...]) -> None:
        namespace = self.flow_namespace(path)
        self.send(namespace, "updates", {INTERRUPT: interrupts})
        self.send(namespace, "values", values, interrupts)

    def send_result(self, path: Path, **fields: Any) -> None:
        payload = {"id": path[-1].id, "name": path[-1].name, "error": None}
        self.send_task(path, "task_result", {**payload, "result": {}, "interrupts": [], **fields})

    def send_task(self, path: Path, kind: str, payload: dict[str, Any]) -> None:
        if self.wants_tasks:
            namespace = self.flow_namespace(path)
            self.send(namespace, "tasks", payload)
            self.send_debug(namespace, kind, self.step_of(path), payload)

    def send_debug(self, namespace: Namespace, kind: str, step: int, payload: Any) -> None:
        now = datetime.now(timezone.utc).isoformat()
        chunk = {"step": step, "timestamp": now, "type": kind, "payload": payload}
        self.send(namespace, "debug", chunk)

    def send(
        self,
        namespace: Namespace,
        mode: StreamMode,
        data: Any,
        interrupts: tuple[Interrupt, ...] | None = None,
    ) -> None:
        """`interrupts` go with the "values" of a pause."""
        request = self.request
        if (keys := request.output_keys) is not None and not namespace:
            if mode == "values":
                data = output_keys.of_state(keys, data)
            elif mode == "updates":
                data = output_keys.of_updates(keys, data)
        if interrupts is not None and not request.is_v2:
            data = {**(data if isinstance(data, dict) else {}), INTERRUPT: interrupts}
        if mode in request.printed:
            print(f"[{mode}]", *([f"[graph={namespace}]"] if namespace else []), repr(data))
        if self._channel is None or mode not in request.modes:
            return
        if request.is_v2:
            extra = {"interrupts": interrupts or ()} if mode == "values" else {}
            chunk: Any = {"type": mode, "ns": namespace, "data": data, **extra}
        else:
            chunk = (mode, data) if request.names_modes else (data,)
            chunk = (namespace, *chunk) if request.subgraphs else chunk
            chunk = chunk if len(chunk) > 1 else data
        self._channel.put(chunk)
        if self.tap is not None:
            self.tap(chunk)


class _Messages:
    """The "messages" mode: each message once, be it from a model or in a step's result."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self.about: dict[str, dict[str, Any]] = {}
        """More metadata, by the id of a node's step."""
        self._seen: set[str] = set()
        self._provisional: dict[str, tuple[Path, dict[str, Any]]] = {}

    def pass_over(self, given: Any) -> None:
        if isinstance(given, dict):  # As in LangGraph, a bare list's messages are not passed over.
            self._seen.update(message.id for message in tokens.messages_in(given))

    def add(self, path: Path, token: tokens.Token) -> None:
        if metadata := self._send(path, token):
            self._provisional[token.message.id] = path, metadata

    def settle(self, path: Path, value: Any) -> None:
        self._pop_under(path)
        for message in tokens.messages_in(value):
            self._send(path, tokens.Token(message, {}, is_whole=True))

    def take_back(self, path: Path) -> None:
        for message_id, (origin, metadata) in self._pop_under(path).items():
            self._seen.discard(message_id)
            chunk = tokens.empty_chunk(message_id), {**metadata, "retried": True}
            self._translator.send(self._translator.flow_namespace(origin), "messages", chunk)

    def _pop_under(self, path: Path) -> dict[str, tuple[Path, dict[str, Any]]]:
        waiting = self._provisional.copy()  # Other steps add to it meanwhile.
        under = {id: each for id, each in waiting.items() if each[0][: len(path)] == path}
        for message_id in under:
            self._provisional.pop(message_id, None)
        return under

    def _send(self, path: Path, token: tokens.Token) -> dict[str, Any] | None:
        translator, message, path = self._translator, token.message, _without_built_ins(path)
        if message.id is None:
            message.id = f"lc_{os.urandom(16).hex()}"
        if token.is_whole and message.id in self._seen:
            return None
        self._seen.add(message.id)
        request, frame = translator.request, path[-1]
        given = request.config.get("configurable", {})
        place = "|".join([*translator.namespace(path), f"{frame.name}:{frame.id}"])
        metadata = {
            **request.config.get("metadata", {}),
            **{key: given[key] for key in _IDS if given.get(key) is not None},
            **{key: value for each in path for key, value in kind_of(each.tag).metadata.items()},
            **({"checkpoint_ns": place} if token.metadata else {}),
            **token.metadata,
            "langgraph_step": translator.step_of(path),
            "langgraph_node": frame.name,
            "langgraph_triggers": _triggers(frame),
            "langgraph_checkpoint_ns": place,
            **self.about.get(frame.id, {}),
        }
        translator.send(translator.flow_namespace(path), "messages", (message, metadata))
        return metadata


def _nearest_flow(path: Path) -> Path:
    while path[-1].tag != FLOW:
        path = path[:-1]
    return path


def _without_built_ins(path: Path) -> Path:
    """What our own step writes is told as its caller's, unless that is a graph or an agent."""
    while path[-1].tag == BUILT_IN and (path[-2].tag != FLOW or kind_of(path[-2].tag).is_level):
        path = path[:-1]
    return path


def _triggers(frame: Frame) -> tuple[str]:
    return ("__start__" if frame.tag == FLOW else "__pregel_push",)


def plain_interrupts(interrupts: Sequence[Interrupt]) -> tuple[dict[str, Any], ...]:
    return tuple(
        {"value": each.value, "id": each.id, "response_schema": each.response_schema}
        for each in interrupts
    )
