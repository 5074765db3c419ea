"""A flow that is called in a node of a real LangGraph graph.

It runs on a thread of its own, named after that execution of the node. Its questions are asked
again with LangGraph's `interrupt`, which hands back answers by their position in the node.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flowfn._adapter.brake import Brake
from flowfn._adapter.langchain import Token
from flowfn._adapter.request import Config, thread_of
from flowfn._api.operations import Operations
from flowfn._api.program import INJECTED
from flowfn._api.resources import Resources
from flowfn._codec.fingerprint import fingerprint
from flowfn._engine.answers import Answer
from flowfn._engine.execution import Arguments
from flowfn._engine.host import Host
from flowfn._engine.scope import current_scope
from flowfn._engine.spec import Settings
from flowfn._model.errors import InterruptClosed, InvalidAnswer
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Run
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._adapter.flow import Flow

_ANSWERER = "LangGraph, answer "

_calls: ContextVar[tuple[object, Counter[bytes]] | None] = ContextVar("flowfn_calls", default=None)
"""The calls of flows so far in this execution of a node."""


def enclosing_node(flow: Flow[..., Any, Any], given: Config) -> Node | None:
    """None too if the flow has a checkpointer, and is given a thread of its own."""
    module = sys.modules.get("langgraph.config")
    if module is None or current_scope.get() is not None:
        return None
    try:
        config = module.get_config()
    except RuntimeError:
        return None
    is_own = flow.checkpointer is not None and thread_of(given) not in (None, thread_of(config))
    in_node = "__pregel_task_id" in config.get("configurable", {})
    return Node(config) if in_node and not is_own else None


class Node:
    def __init__(self, config: Config) -> None:
        from langgraph.runtime import get_runtime

        self._config = config
        self._runtime = get_runtime()

    async def run(
        self,
        host: Host,
        flow: Flow[..., Any, Any],
        arguments: Arguments,
        settings: Settings,
        brake: Brake,
    ) -> Outcome[Any]:
        # LangGraph passes these to a node. The flow gets them from its resources, unstored.
        arguments = arguments[0], {k: v for k, v in arguments[1].items() if k not in INJECTED}
        settings = self._extended(settings)
        if self._config["configurable"].get("__pregel_checkpointer") is None:
            outcome = await flow._run_unstored(host, arguments, settings, None, brake.attach)
            if outcome.interrupts:
                _ask(outcome.interrupts[0])
            return outcome
        thread = self._thread_for(flow, arguments)
        do = flow._operations(thread, settings=settings, on_attempt=brake.attach)
        return await _converse(host, do, await do.run(host, arguments))

    def _extended(self, settings: Settings) -> Settings:
        runtime, own = self._runtime, settings.resources or Resources()

        def forward(event: Event) -> None:
            if event.kind == "custom" and not isinstance(event.value, Token):
                runtime.stream_writer(event.value)

        context = runtime.context if own.context is None else own.context
        resources = Resources(context, runtime.store, config={**self._config, **own.config})
        return replace(settings, resources=resources, listeners=(*settings.listeners, forward))

    def _thread_for(self, flow: Flow[..., Any, Any], arguments: Arguments) -> str:
        calls = _calls.get()
        if calls is None or calls[0] is not self._runtime:
            _calls.set(calls := (self._runtime, Counter()))
        call = flow._program.identify(flow._receiver, arguments).digest + flow.name.encode()
        calls[1][call] += 1
        place = self._config["configurable"]["checkpoint_ns"]
        digest = fingerprint((place, call, calls[1][call])).hex()[:32]
        return f"{str(thread_of(self._config))[:200]}|{digest}"


async def _converse(host: Host, do: Operations, outcome: Outcome[Any]) -> Outcome[Any]:
    used = await do.read(host, _answers_used)
    for _ in range(used):
        _ask(Interrupt(None))
    positions = itertools.count(used + 1)
    while outcome.status == "paused" and outcome.interrupts:
        question = outcome.interrupts[0]
        answer = Answer(_ask(question), question.id, f"{_ANSWERER}{next(positions)}")
        try:
            await do.answer(host, [answer])
        except InvalidAnswer:
            continue  # LangGraph keeps that answer for good, so the question is asked anew.
        except InterruptClosed:
            pass
        outcome = await do.resume(host, [])
    return outcome


async def _answers_used(tables: Tables, run: Run) -> int:
    answerers = [wait.answered_by or "" for wait in await tables.waits(run.id)]
    ours = (by.removeprefix(_ANSWERER) for by in answerers if by.startswith(_ANSWERER))
    return max(map(int, ours), default=0)


def _ask(question: Interrupt) -> Any:
    from langgraph.types import interrupt

    if question.response_schema is None:
        return interrupt(question.value)
    return interrupt(question.value, response_schema=question.response_schema)
