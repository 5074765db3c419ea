"""What libraries of agents, such as supervisors and swarms, rely on."""

import asyncio
import importlib
import re
from pathlib import Path
from typing import Any

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from pydantic import BaseModel

from flowfn import (
    NOT_PROVIDED,
    Command,
    InMemorySaver,
    InMemoryStore,
    UsageError,
    entrypoint,
    interrupt,
)
from flowfn.agents import RunnableCallable, ScriptedModel, ToolNode, create_agent
from flowfn.agents.middleware import after_agent, before_model
from flowfn.graph import START, MessagesState, Pregel, StateGraph

THREAD = {"configurable": {"thread_id": "t"}}


def alone(node, **options):
    return StateGraph(MessagesState).add_node("n", node).add_edge(START, "n").compile(**options)


def test_a_pair_of_functions_serves_each_caller_and_gets_what_nodes_get():
    def blocking(state, config, *, store, word):
        store.put(("seen",), word, {"thread": config["configurable"]["thread_id"]})
        return {"messages": [("ai", f"sync {interrupt('?')}")]}

    async def awaiting(state, *, writer, word):
        writer(word)
        return {"messages": [("ai", "async")]}

    store = InMemoryStore()
    graph = alone(
        RunnableCallable(blocking, awaiting, word="w"), checkpointer=InMemorySaver(), store=store
    )
    graph.invoke({"messages": []}, THREAD)
    assert graph.invoke(Command(resume="!"), THREAD)["messages"][-1].text == "sync !"
    assert store.get(("seen",), "w").value == {"thread": "t"}

    async def read():
        return [each async for each in graph.astream({}, THREAD, stream_mode="custom")]

    assert asyncio.run(read()) == ["w"]


def test_half_a_pair():
    async def later(state):
        return state + 1

    assert asyncio.run(RunnableCallable(lambda n: n * 2).ainvoke(4)) == 8
    assert asyncio.run(RunnableCallable(None, later).ainvoke(4)) == 5
    with pytest.raises(UsageError, match="later has only an async function"):
        RunnableCallable(None, later).invoke(4)
    with pytest.raises(UsageError, match="takes a function"):
        RunnableCallable(None)


@pytest.mark.parametrize("trace", [True, False])
def test_a_pair_is_traced_unless_told_not_to(trace):
    heard = []

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name, tags, **_):
            heard.append((name, tags))

    pair = RunnableCallable(lambda n: n, name="pair", tags=["mine"], trace=trace)
    pair.invoke(1, {"callbacks": [Listener()]})
    assert heard == [("pair", ["mine"])] * trace


def test_pregel_is_the_type_of_whatever_can_be_invoked():
    flows = [entrypoint(lambda x: x), alone(lambda state: None), create_agent(ScriptedModel([]))]
    assert all(isinstance(each, Pregel) for each in flows)
    assert not isinstance(StateGraph(MessagesState), Pregel)
    assert (Pregel[Any] | None).__args__[0].__origin__ is Pregel
    with pytest.raises(UsageError, match="only a type"):
        Pregel(nodes={})


@pytest.mark.parametrize("wrap", [RunnableCallable, RunnableLambda])
def test_a_subgraph_is_found_in_the_functions_of_a_runnable(wrap):
    inner = alone(lambda state: None)
    assert dict(alone(wrap(lambda state: inner.invoke(state))).get_subgraphs()) == {"n": inner}


@pytest.mark.parametrize("kind", ["graph", "flow"])
def test_a_node_with_the_name_of_what_it_calls_is_one_level_of_a_paused_state(kind):
    def ask(state):
        interrupt("?")

    inner = alone(ask, name="alice") if kind == "graph" else entrypoint(ask, name="alice")
    builder = StateGraph(MessagesState).add_node("alice", lambda state: inner.invoke(state))
    graph = builder.add_edge(START, "alice").compile(InMemorySaver())
    graph.invoke({"messages": []}, THREAD)
    (outer,) = graph.get_state(THREAD, subgraphs=True).tasks
    (asking,) = outer.state.tasks
    assert (asking.interrupts[0].value, asking.state) == ("?", None)


def test_the_older_schema_of_a_config_holds_that_of_the_context():
    class User(BaseModel):
        name: str

    class Context(BaseModel):
        user: User

    assert alone(lambda state: None).get_config_jsonschema()["properties"] == {}
    schema = entrypoint(lambda x: x, context_schema=Context).get_config_jsonschema()
    assert schema["properties"]["configurable"]["properties"] == {"user": {"$ref": "#/$defs/User"}}
    assert schema["$defs"]["User"]["required"] == ["name"]


def test_a_wrapper_of_a_store_can_pass_on_that_it_got_no_ttl():
    store = InMemoryStore()
    store.put(("a",), "k", {"n": 1}, ttl=NOT_PROVIDED)
    assert store.get(("a",), "k").value == {"n": 1}


@tool
def hand_over() -> Command:
    """Let the other agent go on."""
    return Command(goto="other", graph=Command.PARENT)


def test_a_handoff_shows_as_the_update_of_the_agents_node_alone():
    agent = create_agent(ScriptedModel([("hand_over", {})]), [hand_over])
    builder = StateGraph(MessagesState).add_node("first", agent).add_edge(START, "first")
    graph = builder.add_node("other", lambda state: None).compile()
    chunks = graph.stream({"messages": "Hi"}, stream_mode="updates", subgraphs=True)
    assert [name for _, update in chunks for name in update] == ["model", "first", "other"]


def test_a_tool_node_can_be_made_again_from_its_settings():
    node = ToolNode([hand_over], handle_tool_errors="Sorry", messages_key="chat")
    assert (node._handle_tool_errors, node._messages_key) == ("Sorry", "chat")


def test_an_agent_draws_its_loop_and_shows_its_tools():
    @before_model
    def trim(state, runtime): ...

    @after_agent
    def log(state, runtime): ...

    drawn = create_agent(ScriptedModel([]), [hand_over], middleware=[trim, log]).get_graph()
    assert drawn.nodes["tools"].data.tools_by_name == {"hand_over": hand_over}
    assert {(edge.source, edge.target, edge.conditional) for edge in drawn.edges} == {
        ("__start__", "trim.before_model", False),
        ("trim.before_model", "model", False),
        ("model", "tools", True),
        ("tools", "trim.before_model", True),
        ("model", "log.after_agent", True),
        ("log.after_agent", "__end__", False),
    }
    assert list(create_agent(ScriptedModel([])).get_graph().nodes) == [START, "model", "__end__"]


def test_each_name_in_the_table_of_imports_is_where_it_says():
    page = (Path(__file__).parents[2] / "docs/langgraph.md").read_text()
    rows = re.findall(r"^\| `lang.*?\| `([\w.]+)` \|(.*)\|$", page, re.MULTILINE)
    assert len(rows) > 20
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            getattr(importlib.import_module(module), name)
