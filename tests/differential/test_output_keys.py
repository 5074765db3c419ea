"""`output_keys=`, on both libraries."""

import pytest
from typing_extensions import TypedDict

from flowfn import UsageError, entrypoint
from flowfn.agents import ScriptedModel, create_agent
from flowfn.graph import StateGraph
from tests.differential.graphs import START, THREAD
from tests.differential.harness import same


class Pair(TypedDict, total=False):
    a: int
    b: int


def pair(builder, second=lambda state: {"a": 2, "b": 2}):
    builder.add_node("one", lambda state: {"a": 1}).add_node("two", second)
    return builder.add_edge(START, "one").add_edge("one", "two")


@pytest.mark.parametrize("keys", ["a", ["a"], ["a", "b"]])
@same
def test_results_and_streams_have_only_those_keys(lib, keys):
    graph = pair(lib.StateGraph(Pair)).compile()
    modes = ("values", "updates")
    streams = [list(graph.stream({"a": 0}, output_keys=keys, stream_mode=m)) for m in modes]
    return graph.invoke({"a": 0}, output_keys=keys), streams, list(graph.output_channels)


@same
def test_a_pause_is_still_reported(lib):
    graph = pair(lib.StateGraph(Pair), lambda state: lib.interrupt("?"))
    graph = graph.compile(checkpointer=lib.InMemorySaver())
    paused = graph.invoke({"b": 0}, THREAD, output_keys=["a"])
    return sorted(paused), paused["a"], graph.input_channels


@same
def test_a_function_has_one_output(lib):
    flow = lib.entrypoint()(lambda x: {"a": x})
    return flow.input_channels, flow.invoke(1, output_keys=flow.output_channels)


def test_an_agent_and_a_key_that_is_not_put_out():
    agent = create_agent(ScriptedModel(["Hello"]))
    assert agent.invoke({"messages": "Hi"}, output_keys="messages")[-1].text == "Hello"
    for flow in (agent, pair(StateGraph(Pair)).compile(), entrypoint(lambda x: x)):
        with pytest.raises(UsageError, match="output_keys= has 'c', but"):
            flow.invoke({}, output_keys=["c"])
