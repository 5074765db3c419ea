"""How streams and callbacks show an agent, wherever in a run it is."""

from __future__ import annotations

from typing import Any

from flowfn._adapter.chunks import Namespace, Path, Translator
from flowfn._adapter.command import Command
from flowfn._api.places import FlowKind
from flowfn._concurrency import locks
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt
from flowfn._model.resources import FLOW
from flowfn.agents._state import State
from flowfn.agents._steps import NODE
from flowfn.graph._frontier import KEPT


class AgentChunks:
    """An agent's chunks. A step sends the state if it finds it changed, so replay sends none."""

    def __init__(self, to: Translator) -> None:
        self._to = to
        self._lock = locks.Lock()
        self._states: dict[Namespace, tuple[State, int]] = {}

    def on_start(self, path: Path, event: Event) -> None:
        to, frame = self._to, path[-1]
        if frame.tag == NODE:
            state = event.args[-1]
            self._show(to.flow_namespace(path), state)
            if to.messages is not None:
                to.messages.pass_over({"messages": state.messages})
                to.messages.about[frame.id] = NODE.position_in(frame.name, state)
            if to.wants_tasks:
                task = {"id": frame.id, "name": frame.name, "input": state.read()}
                to.send_task(path, "task", {**task, "triggers": (f"branch:to:{frame.name}",)})
        elif frame.tag != FLOW:
            to.on_start(path, event)

    def on_replay(self, path: Path, event: Event) -> None:
        pass

    def on_end(self, path: Path, value: Any, error: BaseException | None) -> None:
        tag, namespace = path[-1].tag, self._to.flow_namespace(path)
        if tag == NODE and isinstance(value, dict) and Command.PARENT in value:
            self._to.send_result(path)  # The update is that of the node which holds the agent.
        elif tag == NODE and error is None:
            value = _without_kept(value)
            self._to.send_update(path, value, value or {})
        elif tag != FLOW:
            self._to.on_end(path, value, error)
        elif namespace in self._states:
            self._show(namespace, self._states[namespace][0])
            del self._states[namespace]

    def on_pause(self, path: Path, interrupts: tuple[Interrupt, ...]) -> None:
        state, _ = self._states.pop(self._to.flow_namespace(path), (None, 0))
        self._to.send_pause(path, {} if state is None else state.so_far(), interrupts)

    def _show(self, namespace: Namespace, state: State) -> None:
        to = self._to
        with self._lock:  # Parallel tool calls start on threads of their own.
            _, shown = self._states.get(namespace, (state, -1))
            self._states[namespace] = state, state.version
            is_known = shown == state.version or (shown < 0 and to.has_resumed and not namespace)
            if not is_known and "values" in to.wanted:
                to.send(namespace, "values", state.schema.to_output(state.read()))


def _without_kept(result: Any) -> Any:
    if isinstance(result, list):
        return [update for update in result if KEPT not in update]
    if result and KEPT in result:
        return {key: value for key, value in result.items() if key != KEPT} or None
    return result


class AgentKind(FlowKind):
    """The tag of an agent's own step."""

    teller = AgentChunks

    @classmethod
    def named(cls, name: str | None) -> FlowKind:
        return cls(is_level=False, metadata={"lc_agent_name": name} if name else {})
