"""An agent's events, as the chunks that LangChain's agents stream."""

from __future__ import annotations

from typing import Any

from flowfn._adapter.channel import Channel
from flowfn._adapter.chunks import Namespace, Path, Translator
from flowfn._adapter.request import Request
from flowfn._concurrency import locks
from flowfn._lowlevel import Spec
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt
from flowfn._model.resources import FLOW
from flowfn.agents._state import State
from flowfn.agents._steps import NODE


class AgentTranslator(Translator):
    """An agent's chunks. A step sends the state if it finds it changed, so replay sends none."""

    def __init__(self, flow: Spec, request: Request, channel: Channel | None) -> None:
        super().__init__(flow, request, channel)
        self._lock = locks.Lock()
        self._states: dict[Namespace, tuple[State, int]] = {}
        self._has_resumed = False

    def __call__(self, event: Event) -> None:
        if event.kind == "ended" and event.error is not None and self.messages is not None:
            self.messages.take_back((self.root, *event.path))  # A fallback or a retry may follow.
        super().__call__(event)

    def on_resume(self, values: Any) -> None:
        self._has_resumed = True
        super().on_resume(values)

    def on_start(self, path: Path, event: Event) -> None:
        if path[-1].tag == NODE:
            state = event.args[-1]
            self._show(self.flow_namespace(path), state)
            if self.messages is not None:
                self.messages.pass_over({"messages": state.messages})
            if self.wants_tasks:
                task = {"id": path[-1].id, "name": path[-1].name, "input": state.read()}
                self.send_task(path, "task", {**task, "triggers": (f"branch:to:{task['name']}",)})
        elif path[-1].tag != FLOW:
            super().on_start(path, event)

    def on_replay(self, path: Path, event: Event) -> None:
        pass

    def on_end(self, path: Path, value: Any, error: BaseException | None) -> None:
        tag, namespace = path[-1].tag, self.flow_namespace(path)
        if tag == FLOW and namespace in self._states:
            self._show(namespace, self._states.pop(namespace)[0])
        elif tag == NODE and error is None:
            self.send_update(path, value, value or {})
        elif len(path) > 1:
            super().on_end(path, value, error)

    def on_pause(self, path: Path, interrupts: tuple[Interrupt, ...]) -> None:
        state, _ = self._states.pop(self.flow_namespace(path), (None, 0))
        self.send_pause(path, {} if state is None else state.so_far(), interrupts)

    def namespace(self, path: Path) -> Namespace:
        """An agent is no level of its own: a subagent's namespace is the tool call's."""
        owners = [path[i - 1] for i in range(1, len(path)) if path[i].tag == FLOW]
        return tuple(f"{owner.name}:{owner.id}" for owner in owners)

    def _show(self, namespace: Namespace, state: State) -> None:
        with self._lock:  # Parallel tool calls start on threads of their own.
            _, shown = self._states.get(namespace, (state, -1))
            self._states[namespace] = state, state.version
            is_known, self._has_resumed = self._has_resumed or shown == state.version, False
            if not is_known and "values" in self.wanted:
                self.send(namespace, "values", state.schema.to_output(state.read()))
