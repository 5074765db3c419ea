"""What the dialect does beyond LangGraph, and how it meets `Thread`."""

import asyncio
import threading
import time
from dataclasses import replace
from typing import Any, TypedDict

import langgraph.types
import pytest
from langgraph.checkpoint.memory import InMemorySaver as TheirSaver
from langgraph.graph import START, StateGraph

from flowfn import (
    Command,
    InvalidAnswer,
    TaskTimeout,
    TimeoutPolicy,
    UnknownThread,
    UsageError,
    entrypoint,
    get_config,
    get_runtime,
    get_stream_writer,
    interrupt,
    task,
)
from flowfn._adapter.flow import Flow
from flowfn._api import timeouts
from flowfn._api.places import FlowKind

CONFIG = {"configurable": {"thread_id": "t"}}


def order_flow(saver, ran):
    @task
    def quote(item):
        ran.append(item)
        return 7

    @entrypoint(checkpointer=saver)
    def order(item):
        return quote(item).result(), interrupt("Buy?", response_schema=bool)

    return order


def test_paused_through_invoke_and_resumed_through_thread(saver):
    order = order_flow(saver, ran := [])
    (question,) = order.invoke("book", CONFIG)["__interrupt__"]
    assert order.thread("t").resume(True, to=question).value == (7, True)
    assert (order.invoke(None, CONFIG), ran) == ((7, True), ["book"])


def test_paused_through_thread_and_resumed_through_stream(saver):
    order = order_flow(saver, ran := [])
    (question,) = order.thread("t").run("book").interrupts
    assert list(order.stream(Command(resume={question.id: False}), CONFIG)) == [
        {"order": (7, False)}
    ]
    assert (order.thread("t").run("book").value, ran) == ((7, False), ["book"])


def test_bad_answers_leave_the_question_waiting(saver):
    order = order_flow(saver, [])
    with pytest.raises(UnknownThread):
        order.invoke(Command(resume=True), CONFIG)
    order.invoke("book", CONFIG)
    for answer in ([], {"0" * 32: True}):
        with pytest.raises(InvalidAnswer):
            list(order.stream(Command(resume=answer), CONFIG))
    assert order.invoke(langgraph.types.Command(resume=True), CONFIG) == (7, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda flow: flow.invoke(1, 2), "A config is a dict"),
        (lambda flow: flow.invoke(1, {"configurable": "t"}), "takes a dict"),
        (lambda flow: flow.invoke(1, {"max_concurrency": 0}), "at least 1"),
        (lambda flow: flow.invoke(1, durability="never"), "'exit'"),
        (lambda flow: flow.invoke(1, interrupt_before=["a"]), "no nodes"),
        (lambda flow: flow.invoke(Command(resume=1)), "no checkpointer"),
        (lambda flow: flow.stream(1, stream_mode="update"), "'updates'"),
        (lambda flow: flow.batch([1, 2], [{}]), "2 inputs, but 1 configs"),
        (lambda flow: entrypoint()(lambda x: flow.invoke(Command(resume=x)))(1), "outer flow"),
        (lambda flow: task(timeout=TimeoutPolicy())(print), "run_timeout"),
        (lambda flow: entrypoint(store={})(print), "store"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call(entrypoint()(lambda x: x))


def test_a_thread_has_a_config_and_a_runtime_too(saver):
    @entrypoint(checkpointer=saver)
    def flow():
        return get_config()["configurable"]["thread_id"], get_runtime().context

    assert flow.thread("t", context="client").run().value == ("t", "client")


@pytest.mark.parametrize(
    ("refresh_on", "beat", "survives"),
    [("auto", "write", True), ("heartbeat", "heartbeat", True), ("heartbeat", "write", False)],
)
async def test_progress_puts_off_an_idle_timeout(monkeypatch, refresh_on, beat, survives):
    now, checks = [time.monotonic()], []
    monkeypatch.setattr(timeouts, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    timer = type("Timer", (), {"cancel": lambda: None})
    background = type("Background", (), {"after": lambda _, check: checks.append(check) or timer})
    monkeypatch.setattr(timeouts, "background", background)

    @task(timeout=TimeoutPolicy(idle_timeout=10, refresh_on=refresh_on))
    async def work():
        for _ in range(3):
            now[0] += 6
            get_stream_writer()(1) if beat == "write" else get_runtime().heartbeat()
            if checks:
                checks.pop()()
            await asyncio.sleep(0)

    @entrypoint()
    async def flow():
        try:
            await work()
        except TaskTimeout as error:
            assert "no progress for 10" in str(error)
            return False
        return True

    assert await flow() is survives


async def test_sync_and_async_flows_invoke_each_other(saver):
    @entrypoint()
    async def innermost(n):
        return n + interrupt("More?")

    @entrypoint()
    def middle(n):
        assert threading.current_thread() is not threading.main_thread()
        return innermost.invoke(n)

    @entrypoint(checkpointer=saver)
    async def outer(n):
        return await middle.abatch([n]), await middle.ainvoke(10 * n)

    await outer.ainvoke(1, CONFIG)
    await outer.ainvoke(Command(resume=2), CONFIG)
    assert await outer.ainvoke(Command(resume=3), CONFIG) == ([3], 13)


def test_a_subclass_has_its_own_input_output_and_chunks():
    class Shouting:
        def __init__(self, translator):
            self.on_start, self.send = translator.on_start, translator.send

        def on_end(self, path, value, error):
            self.send((), "updates", value.upper())

    class Loud(FlowKind):
        teller = Shouting

    class Custom(Flow):
        def _arguments(self, input):
            return (), input

        def _output(self, request, value, interrupts=None):
            return {"text": value}

    flow = Custom(lambda a, b: a + b, None, {})
    flow._program.spec = replace(flow._program.spec, tag=Loud())
    assert flow.invoke({"a": "x", "b": "y"}) == {"text": "xy"}
    assert list(flow.stream({"a": "x", "b": "y"})) == ["XY"]


def test_a_real_graph_asks_again_after_a_bad_answer(saver):
    class State(TypedDict):
        value: Any

    ran = []

    @entrypoint(checkpointer=saver)
    def node(state):
        task(lambda: ran.append("once"))().result()
        return {"value": [interrupt("Count?", response_schema=int), interrupt("Name?")]}

    builder = StateGraph(State).add_node(node).add_edge(START, "node")
    graph = builder.compile(checkpointer=TheirSaver())
    inputs = [{"value": 0}, *(langgraph.types.Command(resume=x) for x in ("many", 3, "Ann"))]
    *paused, done = (graph.invoke(each, CONFIG) for each in inputs)
    assert [each["__interrupt__"][0].value for each in paused] == ["Count?", "Count?", "Name?"]
    assert (done, ran) == ({"value": [3, "Ann"]}, ["once"])
