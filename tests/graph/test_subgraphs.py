"""What identifies a subgraph's call, and what one with `checkpointer=True` remembers."""

import itertools

import pytest
from langchain_core.language_models.fake_chat_models import (
    FakeListChatModel,
    FakeMessagesListChatModel,
)
from langchain_core.messages import AIMessage

from flowfn import (
    Command,
    FlowWarning,
    InMemorySaver,
    ReplayMismatch,
    UsageError,
    entrypoint,
    interrupt,
)
from flowfn.agents import create_agent
from flowfn.graph import START, Send, StateGraph
from tests.graph.support import THREAD, Log, as_async, wired


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def asks(state):
    return {"log": [interrupt("?")]}


def rewording(**options):
    inner, words = wired("^>x", x=asks).compile(), itertools.count()

    def delegates(state):
        return {"log": [inner.invoke({"log": [next(words)]})["log"] for _ in "ab"]}

    return wired("^>a", a=delegates).compile(InMemorySaver(), **options)


def test_a_subgraph_goes_on_from_the_input_that_it_first_got():
    graph = rewording()
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="one"), THREAD)
    assert graph.invoke(Command(resume="two"), THREAD) == {"log": [[0, "one"], [2, "two"]]}


def test_a_graph_can_insist_on_the_same_input():
    graph = rewording(on_mismatch="error")
    graph.invoke({}, THREAD)
    with pytest.raises(ReplayMismatch):
        graph.invoke(Command(resume="one"), THREAD)


def test_an_agent_goes_on_from_the_input_that_it_first_got():
    agent, words = create_agent(FakeListChatModel(responses=["ok"])), itertools.count()

    async def delegates(state):
        said = await agent.ainvoke({"messages": [f"try {next(words)}"]})
        return {"log": [said["messages"][0].content, interrupt("?")]}

    graph = wired("^>a", a=delegates).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="!"), THREAD) == {"log": ["try 0", "!"]}


def counts(inner):
    return lambda state: {"log": [len(inner.invoke({})["log"])]}


def remembering():
    return wired("^>x").compile(checkpointer=True)


def test_it_remembers_by_thread_and_through_a_subgraph_that_does_not(saver):
    middle = wired("^>m", m=counts(remembering())).compile()
    graph = wired("^>a", a=lambda state: middle.invoke({})).compile(saver)
    assert [graph.invoke({}, THREAD) for _ in "abc"][-1] == {"log": [1, 2, 3]}
    assert graph.get_state(THREAD).values == {"log": [1, 2, 3]}
    assert graph.invoke({}, {"configurable": {"thread_id": "other"}}) == {"log": [1]}


def test_a_pause_in_it_or_after_it_counts_each_call_once():
    inner = wired("^>x", x=asks).compile(checkpointer=True)

    def node(state):
        return {"log": [inner.invoke({})["log"], interrupt("after")]}

    graph = wired("^>a", a=node).compile(InMemorySaver())
    for turn in "12":
        for given in ({}, Command(resume=turn), Command(resume="-")):
            result = graph.invoke(given, THREAD)
    assert result == {"log": [["1"], "-", ["1", "2"], "-"]}


def test_each_node_and_each_call_in_it_has_its_own_memory():
    inner = remembering()

    def twice(state):
        return {"log": [inner.invoke({"log": [name]})["log"] for name in "pq"]}

    graph = wired("^>a a>b", a=twice, b=counts(inner)).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    assert graph.invoke({}, THREAD)["log"][3:] == [list("pxpx"), list("qxqx"), 2]


def test_a_branch_has_the_memory_of_its_checkpoint():
    graph = wired("^>a", a=counts(remembering())).compile(InMemorySaver())
    for _ in "abc":
        graph.invoke({}, THREAD)
    second = [each for each in graph.get_state_history(THREAD) if each.next == ("a",)][1]
    assert graph.invoke(None, second.config) == {"log": [1, 2]}


def test_it_remembers_within_a_run_and_when_it_leaves_by_a_command():
    def leaves(state):
        count = len(state["log"])
        return Command(graph=Command.PARENT, update={"n": count}, goto="a" if count < 3 else ())

    inner = wired("^>x x>y", y=as_async(leaves)).compile(checkpointer=True)
    chunks = wired("^>a", a=inner).compile().stream({}, stream_mode="values")
    assert [each["n"] for each in chunks if "n" in each] == [1, 2, 3]


def test_an_agent_remembers():
    agent = create_agent(FakeListChatModel(responses=["ok"]), checkpointer=True)
    graph = wired("^>a", a=lambda s: {"n": len(agent.invoke({"messages": ["Hi"]})["messages"])})
    graph = graph.compile(InMemorySaver())
    assert [graph.invoke({}, THREAD)["n"] for _ in "ab"] == [2, 4]


def test_a_subagent_remembers_in_an_agents_tool():
    helper = create_agent(FakeListChatModel(responses=["ok"]), checkpointer=True)

    def consult() -> int:
        """Ask the helper."""
        return len(helper.invoke({"messages": ["Hi"]})["messages"])

    calls = [AIMessage("", tool_calls=[{"name": "consult", "args": {}, "id": id}]) for id in "abc"]
    model = Scripted(responses=[*calls[:2], AIMessage("Done"), calls[2], AIMessage("Done")])
    lead = create_agent(model, [consult], checkpointer=InMemorySaver())
    chunks = list(lead.stream({"messages": ["Go"]}, THREAD, stream_mode=["updates", "values"]))
    result = lead.invoke({"messages": ["Again"]}, THREAD)
    assert [each.content for each in result["messages"] if each.type == "tool"] == list("246")
    assert list(result) == ["messages"] and "subgraphs" not in repr(chunks)


def test_two_calls_at_once_are_warned_of():
    builder = StateGraph(Log).add_node("a", counts(remembering()))
    builder.add_conditional_edges(START, lambda state: [Send("a", {}), Send("a", {})])
    with pytest.warns(FlowWarning, match="twice at once"):
        builder.compile().invoke({})


def test_it_is_refused_where_it_could_not_remember():
    inner = remembering()
    with pytest.raises(UsageError, match="only for a subgraph"):
        inner.invoke({}, THREAD)
    with pytest.raises(UsageError, match="StateGraph"):
        entrypoint(checkpointer=InMemorySaver())(lambda x: inner.invoke({})).invoke(1, THREAD)


def test_a_snapshot_of_it_has_what_it_remembers():
    inner = wired("^>x x>y", y=asks).compile(checkpointer=True)
    graph = wired("^>a", a=lambda state: inner.invoke({}) and None).compile(InMemorySaver())
    for given in ({}, Command(resume="!"), {}):
        graph.invoke(given, THREAD)
    (task,) = graph.get_state(THREAD, subgraphs=True).tasks
    assert task.state.values == {"log": ["x", "!", "x"]}


def test_a_subgraph_that_its_node_does_not_name_can_be_read_but_not_edited():
    graphs = {"inner": wired("^>x x>y", y=asks).compile()}
    graph = wired("^>a", a=lambda state: graphs["inner"].invoke({})).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    (task,) = graph.get_state(THREAD, subgraphs=True).tasks
    assert (task.state.values, task.state.next) == ({"log": ["x"]}, ("y",))
    with pytest.raises(UsageError, match="only be read"):
        graph.update_state(task.state.config, {"n": 1})


def paused_at(graph):
    """The configs of the graph and of the subgraphs that it waits in, outermost first."""
    states = [graph.get_state(THREAD, subgraphs=True)]
    while states[-1].tasks[0].state:
        states.append(states[-1].tasks[0].state)
    return [state.config for state in states]


@pytest.mark.parametrize(("values", "as_node"), [({"n": 7}, None), (None, "__copy__")])
def test_an_edit_of_the_parent_keeps_that_of_a_subgraph_that_remembers(saver, values, as_node):
    inner = wired("^>x x>y", y=asks).compile(checkpointer=True)
    graph = wired("^>a", a=lambda state: inner.invoke({})).compile(saver)
    graph.invoke({"n": 1}, THREAD)
    graph.update_state(paused_at(graph)[1], {"log": ["edit"]})
    graph.update_state(THREAD, values, as_node)
    graph.invoke(None, THREAD)
    ended = graph.invoke(Command(resume="!"), THREAD)
    assert ended == {"log": ["x", "edit", "x", "!"], "n": 7 if values else 1}


@pytest.mark.parametrize("then", [None, {}], ids=["goes on", "new input"])
def test_an_edit_of_a_subgraph_keeps_that_of_one_inside_it(saver, then):
    inner = wired("^>x x>y", y=asks).compile(checkpointer=True)
    middle = wired("^>m", m=lambda state: {"n": state["n"] + 1, "log": [inner.invoke({})["log"]]})
    middle = middle.add_conditional_edges("m", lambda s: "m" if s["n"] < 3 else "__end__").compile()
    graph = wired("^>a", a=lambda state: middle.invoke({"n": 0})).compile(saver)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="1"), THREAD)
    graph.update_state(paused_at(graph)[2], {"log": ["edit"]})
    graph.update_state(paused_at(graph)[1], {"log": ["middle"]})
    graph.invoke(then, THREAD)
    for answer in "23" if then is None else "234":
        log = graph.invoke(Command(resume=answer), THREAD)["log"]
    assert ("middle" in log) == (then is None)
    assert "".join(log[-1]) == ("x1xeditx2x3" if then is None else "x1xeditx2x3x4")


def test_an_edit_of_the_parent_tells_that_it_drops_that_of_another_subgraph():
    inner = wired("^>x x>y", y=asks).compile()
    graph = wired("^>a", a=lambda state: inner.invoke({})).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    graph.update_state(paused_at(graph)[1], {"log": ["edit"]})
    with pytest.raises(FlowWarning, match="drops that of the subgraph in node 'a'"):
        graph.update_state(THREAD, {"n": 7})  # The suite turns warnings into errors.
    graph.invoke(Command(update={"n": 7}), THREAD)
    assert graph.invoke(Command(resume="!"), THREAD) == {"log": ["x", "edit", "!"], "n": 7}


@pytest.mark.parametrize("is_nested", [False, True])
def test_new_input_keeps_an_edit_of_a_paused_subgraph_that_remembers(is_nested):
    inner = wired("^>x x>y", y=asks).compile(checkpointer=True)
    called = wired("^>m", m=inner).compile() if is_nested else inner
    graph = wired("^>a", a=lambda state: called.invoke({})).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    graph.update_state(paused_at(graph)[-1], {"log": ["edit"]})
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume="!"), THREAD) == {"log": ["x", "edit", "x", "!"]}


def test_a_call_whose_record_a_reworded_sibling_took_is_refused():
    inner, words = wired("^>x", x=asks).compile(), ["p", "q"]

    def delegates(state):
        return {"log": [inner.invoke({"log": [word]})["log"] for word in words]}

    graph = wired("^>a", a=delegates).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="one"), THREAD)
    words[:] = "qr"
    with pytest.raises(ReplayMismatch):
        graph.invoke(Command(resume="two"), THREAD)
    with pytest.raises(ReplayMismatch):
        graph.invoke(None, THREAD)
    words[:] = "pq"
    assert graph.invoke(None, THREAD) == {"log": [["p", "one"], ["q", "two"]]}
