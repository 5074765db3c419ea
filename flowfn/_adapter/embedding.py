"""A flow that is called in a node of a real LangGraph graph.

It runs on a thread of its own, named after that execution of the node. Its questions are asked
again with LangGraph's `interrupt`, which hands back answers by their position in the node. So
the run notes which question was shown at each position, and an answer goes to that one or to none.
"""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from flowfn._adapter.chunks import GraphEvent
from flowfn._adapter.request import Config, thread_of
from flowfn._adapter.tokens import Token, ToolEvent
from flowfn._api.flow import AnyFlow
from flowfn._api.operations import Operations
from flowfn._api.program import INJECTED
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._concurrency import locks
from flowfn._lowlevel import AttemptHandle, Host, Settings
from flowfn._model.errors import InterruptClosed, InvalidAnswer, RunPaused, UsageError
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Run
from flowfn._model.resources import Resources
from flowfn._runs import runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import Arguments
from flowfn._savers.tables import Tables

_ANSWERER = "LangGraph"


@dataclass(eq=False)
class _Call:
    number: int
    """How many equal calls the node has made, with this one."""
    overlaps: bool = False


@dataclass
class _Execution:
    """The calls of flows in one try of a node, from any of its threads and coroutines."""

    counts: Counter[bytes] = field(default_factory=Counter)
    under_way: list[_Call] = field(default_factory=list)


_executions: WeakKeyDictionary[object, dict[int, _Execution]] = WeakKeyDictionary()
_lock = locks.Lock()


async def run_in_node(
    host: Host,
    node: Config,
    flow: AnyFlow,
    arguments: Arguments,
    settings: Settings,
    on_attempt: Callable[[AttemptHandle], object] | None = None,
) -> Outcome[Any]:
    from langgraph.runtime import get_runtime

    runtime, own = get_runtime(), settings.resources or Resources()

    def forward(event: Event) -> None:
        if event.kind == "custom" and not isinstance(event.value, Token | ToolEvent | GraphEvent):
            runtime.stream_writer(event.value)

    # LangGraph passes these to a node. The flow gets them from its resources, unstored.
    arguments = arguments[0], {k: v for k, v in arguments[1].items() if k not in INJECTED}
    context = runtime.context if own.context is None else own.context
    resources = Resources(context, runtime.store, config={**node, **own.config})
    settings = replace(settings, resources=resources, listeners=(*settings.listeners, forward))
    if node["configurable"].get("__pregel_checkpointer") is None:
        outcome = await flow._run_unstored(host, arguments, settings, None, on_attempt)
        if outcome.interrupts:
            _ask(outcome.interrupts[0])
    else:
        digest = flow._program.identify(flow._receiver, arguments).digest + flow.name.encode()
        with _calling(node, getattr(runtime.execution_info, "node_attempt", 1), digest) as call:
            name = fingerprint((node["configurable"]["checkpoint_ns"], digest, call.number))
            thread = f"{str(thread_of(node))[:200]}|{name.hex()[:32]}"
            do = flow._operations(thread, settings=settings, on_attempt=on_attempt)
            outcome = await _converse(host, do, call, await do.run(host, arguments))
    if outcome.status in ("paused", "sleeping"):  # The graph must not go on without its value.
        raise RunPaused(
            f"{flow.__name__} waits for a time or a message, which its LangGraph graph cannot "
            f"do. When thread {outcome.thread_id!r} can go on, invoke the graph with None.",
            outcome,
        )
    return outcome


@contextmanager
def _calling(node: Config, try_number: int, digest: bytes) -> Iterator[_Call]:
    # Of all that a node's threads share, only this can be referred to weakly.
    key = node["configurable"]["__pregel_send"]
    with _lock:
        execution = _executions.setdefault(key, {}).setdefault(try_number, _Execution())
        execution.counts[digest] += 1
        execution.under_way.append(call := _Call(execution.counts[digest]))
        if len(execution.under_way) > 1:
            execution.under_way[0].overlaps = call.overlaps = True
    try:
        yield call
    finally:
        with _lock:
            execution.under_way.remove(call)


async def _converse(host: Host, do: Operations, call: _Call, outcome: Outcome[Any]) -> Outcome[Any]:
    from langgraph.errors import GraphInterrupt

    shown: list[str] = await do.read(host, _shown)
    for position in itertools.count():
        waiting = outcome.interrupts if outcome.status == "paused" else ()
        if not waiting and position >= len(shown):
            break
        if call.overlaps:
            raise UsageError(
                f"{do.address.flow} asks a question while another flow runs in the same LangGraph "
                "node, so their answers could be swapped. Call them one after another, or give "
                "each a node of its own."
            )
        showing = [*shown[:position], *(question.id for question in waiting[:1])]
        try:
            value = _ask(waiting[0] if waiting else Interrupt(None))
        except GraphInterrupt:
            # This position has no answer yet, so the one that comes is for what is shown now.
            await do.write(host, partial(_note_shown, do, showing))
            if waiting:
                raise
            break
        if position >= len(shown):
            await do.write(host, partial(_note_shown, do, shown := showing))
        if any(question.id == shown[position] for question in waiting):
            try:
                with suppress(InterruptClosed):
                    await do.answer(host, [Answer(value, shown[position], _ANSWERER)])
            except InvalidAnswer:
                continue  # LangGraph keeps that answer for good, so the question is asked anew.
            outcome = await do.resume(host, [])
    return outcome


async def _shown(tables: Tables, run: Run) -> list[str]:
    return list(json.loads(run.notes or "{}").get("shown", ()))


async def _note_shown(do: Operations, ids: list[str], tables: Tables) -> None:
    run = await runs.lock_existing(tables, do.address)
    run.notes = json.dumps({**json.loads(run.notes or "{}"), "shown": ids})
    await tables.update_run(run)


def _ask(question: Interrupt) -> Any:
    from langgraph.types import interrupt

    if question.response_schema is None:
        return interrupt(question.value)
    return interrupt(question.value, response_schema=question.response_schema)
