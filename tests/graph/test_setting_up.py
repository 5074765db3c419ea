"""What programs do with a builder and a compiled graph, besides adding nodes and running it."""

import asyncio
from unittest.mock import AsyncMock, MagicMock, Mock

import cloudpickle
import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import Runnable, RunnableLambda

from flowfn import (
    Command,
    InMemorySaver,
    InMemoryStore,
    RetryPolicy,
    UsageError,
    entrypoint,
    get_store,
    interrupt,
)
from flowfn.agents import create_agent
from flowfn.agents.middleware import before_agent
from flowfn.graph import CompiledStateGraph, StateGraph
from tests.graph.support import THREAD, Log, fails_once, wired
from tests.hosts.support import output_of

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def remembers(*_):
    get_store().put(("answers",), "last", {"text": interrupt("Well?")})


def a_flow():
    return entrypoint(lambda input: remembers())


def a_graph():
    return wired("^>a", a=remembers).compile()


def an_agent():
    hook = before_agent(lambda state, runtime: remembers())
    return create_agent(FakeListChatModel(responses=["Hi"]), middleware=[hook])


@pytest.mark.parametrize("make", [a_flow, a_graph, an_agent])
def test_a_server_sets_the_name_the_checkpointer_and_the_store(make):
    flow, saver, store = make().with_config(THREAD), InMemorySaver(), InMemoryStore()
    registered = {flow}
    flow.name, flow.checkpointer, flow.store = "served", saver, store
    assert (flow.name, flow.checkpointer, flow.store) == ("served", saver, store)
    assert flow in registered
    flow.invoke({"messages": ["Hi"]})
    asyncio.run(flow.ainvoke(Command(resume="yes")))
    assert store.get(("answers",), "last").value == {"text": "yes"}
    assert [(each.thread_id, each.status) for each in flow.threads()] == [("t", "done")]


def test_a_setting_reaches_no_other_copy_and_a_bad_one_changes_nothing():
    graph = wired("^>a").compile(name="first")
    copy = graph.with_config()
    graph.step_timeout = 5
    graph.name = "second"
    for option in ("name", "checkpointer", "store"):
        with pytest.raises(UsageError):
            setattr(graph, option, 7)
    loaded = cloudpickle.loads(cloudpickle.dumps(graph))
    assert (copy.name, graph.name, loaded.name) == ("first", "second", "second")
    assert (graph.step_timeout, graph.invoke({})) == (5, {"log": ["a"]})


def test_a_copy_has_settings_of_its_own():
    graph, saver = wired("^>a").compile(), InMemorySaver()
    twin = graph.copy({"step_timeout": 5, "checkpointer": saver})
    assert (twin.step_timeout, twin.checkpointer) == (5, saver)
    assert (graph.step_timeout, graph.checkpointer) == (None, None)
    with pytest.raises(UsageError, match="cannot set 'nodes'"):
        graph.copy({"nodes": {}})


def test_a_bound_method_refuses_a_setting_that_would_be_lost():
    class Shop:
        @entrypoint
        def order(self): ...

    with pytest.raises(UsageError, match="on the class's order"):
        Shop().order.checkpointer = InMemorySaver()
    Shop.order.name = "orders"
    assert Shop().order.name == "orders"


def test_the_old_keywords_work_and_warn():
    with pytest.warns(DeprecationWarning, match="is deprecated") as caught:
        builder = StateGraph(dict, input=list, output=set, config_schema=Log)
        nodes = StateGraph(Log).add_node("a", print, retry=AT_ONCE, input=dict).nodes
    assert [each.filename for each in caught] == [__file__] * 5
    assert (builder.input_schema, builder.output_schema, builder.context_schema) == (list, set, Log)
    assert (nodes["a"].retry_policy, nodes["a"].reads.kind) == (AT_ONCE, dict)
    with pytest.raises(TypeError, match="no option retries="):
        builder.add_node("a", print, retries=3)


def test_debug_prints_each_call_that_does_not_say_otherwise(capsys):
    graph = wired("^>a").compile(debug=True)
    graph.invoke({}, debug=False)
    assert capsys.readouterr().out == ""
    graph.invoke({})
    assert "[updates] {'a': {'log': ['a']}}" in capsys.readouterr().out


def test_node_defaults_fill_in_for_nodes_and_their_handlers():
    builder = wired("^>a", a=fails_once({"log": ["a"]}))
    builder.set_node_defaults(retry_policy=AT_ONCE)
    builder.set_node_defaults(error_handler=fails_once({"log": ["handled"]}))
    builder.add_node("b", fails_once({"log": ["b"]}), retry_policy=RetryPolicy(max_attempts=1))
    assert builder.add_edge("a", "b").compile().invoke({}) == {"log": ["a", "handled"]}


def test_a_builder_tells_its_schemas_and_a_graph_its_subgraphs():
    inner = wired("^>c").compile()
    middle = wired("^>b", b=inner).compile()
    builder = wired("^>a", a=middle)
    assert list(builder.schemas[Log]) == ["log", "n"]
    assert builder.validate().edges == {("__start__", "a")}
    assert dict(builder.compile().get_subgraphs(recurse=True)) == {"a": middle, "a|b": inner}
    assert CompiledStateGraph[Log].__origin__ is CompiledStateGraph


def test_a_graph_is_a_part_of_a_chain_and_gets_its_config():
    graph = wired("^>a").compile(InMemorySaver())
    chain = RunnableLambda(lambda word: {"log": [word]}) | graph | (lambda state: state["log"])
    assert chain.invoke("one", THREAD) == ["one", "a"]
    assert asyncio.run(chain.ainvoke("two", THREAD)) == ["one", "a", "two", "a"]
    other = {"configurable": {"thread_id": "u"}}
    assert list(graph.pick("a").stream({}, other)) == [{"log": ["a"]}]
    assert list((RunnableLambda(dict) | graph).stream({}, other)) == [{"a": {"log": ["a"]}}]


def test_fallbacks_retries_and_tools():
    broken, spare = wired("^>a", a=lambda state: 1 / 0).compile(), wired("^>b").compile()
    assert broken.with_fallbacks([spare]).invoke({}) == {"log": ["b"]}
    flaky = wired("^>a", a=fails_once({"n": 1})).compile()
    assert flaky.with_retry(wait_exponential_jitter=False).invoke({})["n"] == 1
    with pytest.warns(Warning, match="beta"):
        tool = spare.as_tool(name="spare", description="Logs.")
    assert tool.invoke({"log": ["in"]})["log"] == ["in", "b"]


def test_a_pause_is_no_failure_to_fall_back_from():
    asks = wired("^>b", b=lambda state: {"log": [interrupt("Well?")]}).compile()
    guarded = asks.with_fallbacks([wired("^>c").compile()])
    graph = wired("^>a", a=guarded).compile(InMemorySaver())
    assert graph.invoke({}, THREAD)["__interrupt__"][0].value == "Well?"
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["yes"]}


def test_an_agent_describes_its_input_and_output():
    agent = create_agent(FakeListChatModel(responses=["Hi"]))
    assert list(agent.get_input_jsonschema()["properties"]) == ["messages"]
    assert "structured_response" in agent.get_output_jsonschema()["properties"]


def test_a_plain_graph_imports_neither_langchain_nor_pydantic(tmp_path):
    source = """
        import sys
        from flowfn.graph import StateGraph

        graph = StateGraph(dict).add_node("a", dict).set_entry_point("a").compile()
        graph.name = "plain"
        graph.invoke({})
        graph.get_graph().draw_mermaid()
        print({"langchain_core", "pydantic"} & set(sys.modules))
    """
    assert output_of(tmp_path, source) == "set()\n"


@pytest.mark.parametrize("kind", [Mock, MagicMock, AsyncMock])
def test_a_mock_stands_for_a_function(kind):
    node, router = kind(return_value={"log": ["mocked"]}), kind(return_value="__end__")
    builder = StateGraph(Log).add_node("a", node).add_edge("__start__", "a")
    graph = builder.add_conditional_edges("a", router).compile(checkpointer=InMemorySaver())
    assert asyncio.run(graph.ainvoke({"log": []}, THREAD)) == {"log": ["mocked"]}
    node.assert_called_once_with({"log": []})
    router.assert_called_once_with({"log": ["mocked"]})


@pytest.mark.parametrize("spec", [None, Runnable])
def test_a_mock_that_is_given_invoke_stands_for_a_runnable(spec):
    node = Mock(spec=spec)
    node.invoke.return_value = {"log": ["mocked"]}
    graph = StateGraph(Log).add_node("a", node).add_edge("__start__", "a").compile()
    assert graph.invoke({"log": []}) == {"log": ["mocked"]}
