"""A saver's `get`, `get_tuple` and `list`, where the thread's flow is not at hand."""

import subprocess
import sys
from typing import Annotated, TypedDict

import pytest

from flowfn import InMemorySaver, SqliteSaver, UsageError, entrypoint, interrupt
from flowfn.graph import START, MessagesState, StateGraph
from tests.graph.support import THREAD, wired

WRITER = """
import sys
from typing import Annotated
from langchain_core.messages import AIMessage
from flowfn import SqliteSaver, interrupt
from flowfn.agents import ScriptedModel, create_agent
from flowfn.graph import START, MessagesState, StateGraph

class Chat(MessagesState):
    most: Annotated[int, lambda old, new: max(old, new)]

def on(thread):
    return {"configurable": {"thread_id": thread}}

def ask(state):
    interrupt("Sure?") if state["most"] > 5 else None

def approve() -> str:
    "Asks."
    return interrupt("Sure?")

saver = SqliteSaver(sys.argv[1])
builder = StateGraph(Chat).add_sequence([("reply", lambda s: {"messages": [("ai", "Yes")]}), ask])
graph = builder.add_edge(START, "reply").compile(saver)
graph.invoke({"messages": ["Hi"], "most": 1}, on("done"))
graph.invoke({"messages": ["Hi"], "most": 9}, on("paused"))
calls = AIMessage("Wait", tool_calls=[{"name": "approve", "args": {}, "id": "1"}])
agent = create_agent(ScriptedModel(["Yes", calls]), [approve], checkpointer=saver)
agent.invoke({"messages": ["Hi"]}, on("agent"))
agent.invoke({"messages": ["Go"]}, on("agent"))
"""


def on(thread):
    return {"configurable": {"thread_id": thread}}


def threads_in(found):
    return [each.config["configurable"]["thread_id"] for each in found]


@pytest.mark.slow
def test_another_process_reads_the_conversations(tmp_path):
    subprocess.run([sys.executable, "-c", WRITER, tmp_path / "runs.db"], check=True, timeout=120)
    with SqliteSaver(tmp_path / "runs.db") as saver:
        names = list(dict.fromkeys(threads_in(saver.list(None))))
        states = {name: saver.get(on(name))["channel_values"] for name in names}
    assert [(name, [each.text for each in states[name]["messages"]]) for name in names] == [
        ("agent", ["Hi", "Yes", "Go", "Wait"]),
        ("paused", ["Hi", "Yes"]),
        ("done", ["Hi", "Yes"]),
    ]
    assert states["done"]["most"] == 1
    with pytest.raises(UsageError, match="lacks their reducer"):
        states["paused"]["most"]


def test_a_graph_of_this_process_lends_its_reducers(saver):
    class Chat(MessagesState):
        most: Annotated[int, lambda old, new: max(old, new)]

    nodes = [("less", lambda state: {"most": 2}), ("ask", lambda state: interrupt("?"))]
    graph = StateGraph(Chat).add_sequence(nodes).add_edge(START, "less").compile(saver)
    graph.invoke({"messages": ["Hi"], "most": 3}, on("t"))
    graph.update_state(on("t"), {"most": 1})
    stored = [each.checkpoint["channel_values"] for each in saver.list(on("t"))]
    assert stored == [each.values for each in graph.get_state_history(on("t"))]
    assert stored[0]["most"] == 3


def test_a_listing_goes_over_many_threads_and_stops_at_its_limit():
    saver = InMemorySaver()
    echo = entrypoint(checkpointer=saver)(lambda n: n)
    for n in range(105):
        echo.invoke(n, on(str(n)))
    ends = saver.list(None, filter={"source": "loop"})
    assert threads_in(ends) == [str(n) for n in reversed(range(105))]
    assert threads_in(saver.list(None, limit=3)) == ["104", "104", "103"]


@pytest.mark.parametrize("config", [None, "t", {}, {"configurable": {"checkpoint_ns": "sub"}}])
def test_get_tuple_needs_a_thread(config):
    with pytest.raises(UsageError, match="thread_id"):
        InMemorySaver().get_tuple(config)


def test_a_saver_does_not_guess_between_reducers_of_one_name():
    saver = InMemorySaver()

    def weighing(weight):
        class State(TypedDict):
            n: Annotated[int, lambda old, new: old + weight * new]

        return wired("^>a", schema=State).compile(saver, interrupt_before=["a"])

    graphs = [weighing(1), weighing(1)]
    graphs[0].invoke({"n": 2}, THREAD)
    assert saver.get(THREAD)["channel_values"]["n"] == 2
    graphs.append(weighing(100))
    with pytest.raises(UsageError, match="several of its name"):
        saver.get(THREAD)["channel_values"]["n"]
