"""A flow of either library in a node of LangGraph's own `StateGraph`."""

from typing import Any, TypedDict

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from tests.differential.harness import on, same


class State(TypedDict):
    value: Any


def graph_of(node, **options):
    builder = StateGraph(State).add_node("work", node).add_edge(START, "work")
    return builder.compile(**{"checkpointer": InMemorySaver(), **options})


def shown(result):
    return result["value"], [each.value for each in result.get("__interrupt__", ())]


def two_questions(lib, ran):
    @lib.task
    def note(value):
        ran.append(value)
        return value

    @lib.entrypoint()
    def survey(state):
        start = note(state["value"]).result()
        first = note(lib.interrupt("First?")).result()
        return {"value": [start, first, lib.interrupt("Second?")]}

    return survey


@pytest.mark.parametrize("directly", [True, False])
@same
def test_its_questions_pause_the_graph(lib, directly):
    flow = two_questions(lib, ran := [])
    graph = graph_of(flow if directly else lambda state: flow.invoke(state))
    inputs = [{"value": 0}, Command(resume="a"), Command(resume="b")] * 2
    return [shown(graph.invoke(each, on("a"))) for each in inputs], ran


@same
def test_two_equal_calls_in_one_node(lib):
    flow = two_questions(lib, ran := [])
    graph = graph_of(lambda state, config: {"value": [flow.invoke(state, config) for _ in "12"]})
    inputs = [{"value": 0}, *(Command(resume=answer) for answer in "abcd")]
    return [shown(graph.invoke(each, on("a"))) for each in inputs], ran


@same
async def test_an_async_flow(lib):
    ran = []

    @lib.task
    async def note(value):
        ran.append(value)

    @lib.entrypoint()
    async def flow(state):
        await note(state["value"])
        return {"value": lib.interrupt("Which?")}

    graph = graph_of(flow)
    return [shown(await graph.ainvoke(x, on("a"))) for x in ({"value": 0}, Command(resume=1))], ran


@pytest.mark.parametrize("checkpointer", [InMemorySaver, lambda: None])
@same
def test_it_gets_the_config_context_and_store(lib, checkpointer):
    @lib.entrypoint()
    def flow(state, config, runtime):
        runtime.store.put(("n",), "k", {"user": config["configurable"]["user"]})
        return {"value": runtime.context}

    store = InMemoryStore()
    graph = graph_of(flow, store=store, checkpointer=checkpointer())
    return graph.invoke({"value": 0}, on("a", user="ann"), context="c"), store.get(
        ("n",), "k"
    ).value


@same
def test_its_writes_and_tokens_reach_the_graphs_stream(lib):
    @lib.task
    def reply():
        lib.get_stream_writer()("asking")
        return GenericFakeChatModel(messages=iter(["a b"])).invoke("?").content

    graph = graph_of(lib.entrypoint()(lambda state: {"value": reply().result()}))
    chunks = graph.stream({"value": 0}, on("a"), stream_mode=["custom", "messages"], subgraphs=True)
    return [data if mode == "custom" else data[0].content for _, mode, data in chunks]
