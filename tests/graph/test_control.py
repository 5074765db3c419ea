"""`control=` and `push_message`: what a running graph is told, and what it tells early."""

import asyncio

import pytest
from langchain_core.messages import AIMessage

from flowfn import GraphDrained, InMemorySaver, RunControl, UsageError, Worker, entrypoint, task
from flowfn.agents import ScriptedModel, create_agent
from flowfn.graph import START, MessagesState, StateGraph, push_message

THREAD = {"configurable": {"thread_id": "t"}}
NOTHING_SAID = {"messages": []}


def chain(**nodes):
    builder = StateGraph(MessagesState).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes)))


def test_a_drained_subgraph_goes_on_where_it_stopped(saver):
    ran = []

    def first(state, runtime):
        ran.append("first")
        runtime.control.request_drain("deploy")

    inner = chain(first=first, second=lambda state: ran.append("second")).compile()
    graph = chain(inner=inner).compile(saver)
    with pytest.raises(GraphDrained, match="deploy"):
        list(graph.stream(NOTHING_SAID, THREAD, control=RunControl()))
    assert (ran, graph.thread("t").outcome().status) == (["first"], "queued")
    Worker(graph).run(until_idle=True)
    assert ran == ["first", "second"]


def test_a_drain_does_not_hide_a_breakpoint():
    ran, control = [], RunControl()

    async def note(state):
        ran.append("guarded")

    async def wait_and_drain(state):
        await stopped.wait()
        control.request_drain()

    async def gate(state):
        try:
            return await guarded.ainvoke(state)
        finally:
            stopped.set()

    stopped = asyncio.Event()
    guarded = chain(note=note).compile(interrupt_before=["note"])
    draining = chain(drain=wait_and_drain, rest=lambda state: None).compile()
    builder = chain(gate=gate).add_node("draining", draining).add_edge(START, "draining")
    graph = builder.compile(InMemorySaver())
    assert asyncio.run(graph.ainvoke(NOTHING_SAID, THREAD, control=control)) == NOTHING_SAID
    assert ran == []
    asyncio.run(graph.ainvoke(None, THREAD))
    assert ran == ["guarded"]


def test_an_agent_stops_between_its_steps():
    control, model = RunControl(), ScriptedModel([("stop", {}), "bye"])

    def stop() -> str:
        """Stop."""
        control.request_drain()
        return "asked"

    agent = create_agent(model, [stop], checkpointer=InMemorySaver())
    with pytest.raises(GraphDrained):
        agent.invoke({"messages": ["hi"]}, THREAD, control=control)
    assert len(model.requests) == 1
    assert [each.text for each in agent.invoke(None, THREAD)["messages"][2:]] == ["asked", "bye"]


def test_an_inner_call_takes_no_control_of_its_own():
    inner = chain(only=lambda state: None).compile()
    with pytest.raises(UsageError, match="to the outer"):
        entrypoint(lambda state: inner.invoke(state, control=RunControl())).invoke(NOTHING_SAID)


def test_a_pushed_message_is_streamed_once_and_kept():
    def talk(state, writer):
        push_message(AIMessage("kept"))
        push_message(AIMessage("shown"), state_key=None)
        writer("still working")
        return {"messages": [AIMessage("last")]}

    graph = chain(talk=talk).compile(InMemorySaver())
    chunks = graph.stream(NOTHING_SAID, THREAD, stream_mode=["messages", "custom"])
    said = [data if mode == "custom" else data[0].text for mode, data in chunks]
    assert said == ["kept", "shown", "still working", "last"]
    assert [each.text for each in graph.get_state(THREAD).values["messages"]] == ["kept", "last"]


def test_a_task_cannot_push_to_the_state():
    push = task(lambda: push_message("hi"))
    with pytest.raises(UsageError, match="state_key=None"):
        chain(talk=lambda state: push().result()).compile().invoke(NOTHING_SAID)
