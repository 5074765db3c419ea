"""A replayed graph has the state that it had live."""

import operator
import subprocess
import sys
import warnings
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from flowfn import (
    Command,
    FlowWarning,
    InMemorySaver,
    JsonSerializer,
    RetryPolicy,
    SqliteSaver,
    interrupt,
    task,
)
from flowfn._model.extras import how_to_install
from flowfn.graph import MessagesState, Send, add_messages
from flowfn.testing import check_replay
from tests.graph.support import THREAD, wired


def test_a_change_in_place_is_reported_and_dropped():
    graph = wired("^>a a>b", a=lambda state: state["log"].append("lost")).compile(InMemorySaver())
    with pytest.warns(FlowWarning, match="node 'a' changed 'log' in place"):
        assert graph.invoke({}, THREAD) == {"log": ["b"]}


@pytest.mark.parametrize("at", [0, 1])
def test_an_item_added_in_place_is_reported_unless_it_is_returned(at):
    def add(state, shape):
        state["log"].insert(at, item := ["new"])
        return shape(item)

    def run(shape):
        graph = wired("^>a", a=lambda state: add(state, shape)).compile(InMemorySaver())
        return graph.invoke({"log": ["old"]}, THREAD)["log"]

    with pytest.warns(FlowWarning, match="node 'a' added to 'log' in place"):
        assert run(lambda item: {"log": ["other"]}) == ["old", "other"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(lambda item: {"log": [item]}) == ["old", ["new"]]
        assert run(lambda item: [Command(update={"log": [item]})]) == ["old", ["new"]]


def test_a_retry_starts_from_the_same_state():
    seen = []

    def flaky(state):
        seen.append(list(state["log"]))
        state["log"].append("x")
        if len(seen) == 1:
            raise ConnectionError
        return {"log": state["log"]}

    builder = wired("").add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    assert builder.set_entry_point("flaky").compile(InMemorySaver()).invoke({}, THREAD)["log"] == [
        "x"
    ]
    assert seen == [[], []]


@pytest.mark.parametrize("checkpointer", [InMemorySaver, lambda: None])
def test_a_reducer_that_works_in_place_sees_each_update_once(checkpointer):
    class State(TypedDict):
        log: Annotated[list, operator.iadd]

    builder = wired("^>a b>c", schema=State).add_conditional_edges("a", lambda state: "b")
    graph, logs = builder.compile(checkpointer()), [[], ["a"], ["a", "b"], ["a", "b", "c"]]
    chunks = list(graph.stream({"log": []}, THREAD, stream_mode="values"))
    assert [each["log"] for each in chunks] == logs
    if graph.checkpointer:
        assert [each.values["log"] for each in graph.get_state_history(THREAD)][3::-1] == logs


class Trimmed(TypedDict):
    messages: Annotated[list, lambda old, new: add_messages(old, new)[-9:]]


@pytest.mark.parametrize("state_type", [MessagesState, Trimmed])
def test_messages_keep_their_ids(saver, state_type):
    seen = []

    def ids(state):
        return [message.id for message in state["messages"]]

    def ask(state):
        seen.append(ids(state))
        interrupt("?")

    def reply(state):
        return {"messages": [AIMessage("object"), ("ai", "pair")]}

    builder = wired("^>reply reply>ask", schema=state_type, reply=reply, ask=ask)
    graph = builder.add_conditional_edges("reply", lambda s: seen.append(ids(s)) or []).compile(
        saver
    )
    given = {"messages": ["text", HumanMessage("object")]}
    seen.append(ids(list(graph.stream(given, THREAD, stream_mode=["messages", "values"]))[-1][1]))
    seen.append(ids(graph.get_state(THREAD).values))
    seen.append(ids(graph.invoke(Command(resume=True), THREAD)))
    assert seen == [seen[0]] * 6
    assert len(set(seen[0])) == 4


def test_replay_calls_no_node_and_no_router():
    calls = []
    builder = wired("^>a w>z", calls)
    builder.add_conditional_edges("a", lambda s: calls.append("?") or [Send("w", 1), Send("w", 2)])
    assert check_replay(builder.compile(), {}) == {"log": ["a", "w", "w", "z"]}
    assert calls == ["a", "?", "w", "w", "z"]


def test_a_command_edits_the_state_and_keeps_what_the_node_has_done():
    calls = []

    @task
    def charge():
        calls.append("charge")

    def pay(state):
        charge().result()
        return {"log": [interrupt("?"), state["n"]]}

    graph = wired("^>a ^>pay pay>z", calls, pay=pay).compile(
        InMemorySaver(), interrupt_before=["z"]
    )
    graph.invoke({"n": 1}, THREAD)
    graph.invoke(Command(resume="yes", update={"n": 2}), THREAD)
    assert graph.invoke(None, THREAD) == {"log": ["a", "yes", 2, "z"], "n": 2}
    assert sorted(calls) == ["a", "charge", "z"]


def test_records_are_plain_data(tmp_path):
    with SqliteSaver(tmp_path / "runs.db", serializer=JsonSerializer()) as saver:
        builder = wired("^>a w>z a+z>end").add_conditional_edges("a", lambda s: Send("w", 1))
        graph = builder.compile(saver, interrupt_before=["w"])
        graph.invoke({}, THREAD)
        graph.update_state(THREAD, {"n": 1})
        assert graph.invoke(None, THREAD) == {"log": ["a", "w", "z", "end"], "n": 1}


@pytest.mark.slow
def test_no_turn_stores_the_whole_state(tmp_path):
    """Not even one that is edited, or left unfinished."""
    with SqliteSaver(path := tmp_path / "runs.db", fsync=False) as saver:
        graph = wired("^>a a>b").compile(saver, interrupt_before=["b"])
        graph.invoke({"log": [str(n**9) for n in range(5000)]}, THREAD)
        for turn in range(20):
            graph.invoke({"log": [turn]}, THREAD)
            graph.update_state(THREAD, {"n": turn})
    assert path.stat().st_size < 1_000_000  # The state takes 160 kB.


@pytest.mark.slow
def test_only_messages_need_langchain():
    script = """
import sys
sys.modules["langchain_core"] = None
from flowfn.graph import *
graph = StateGraph(dict).add_node("a", lambda state: state).set_entry_point("a").compile()
print(graph.invoke({"x": 1}), "asyncio" in sys.modules)
add_messages([], ["hello"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "{'x': 1} False\n"
    assert how_to_install("agents") in done.stderr
