"""A compiled graph or an agent that the first release stored as a value, with its private parts."""

from typing import TypedDict

from flowfn import CachePolicy, RetryPolicy, entrypoint, interrupt, task
from flowfn.agents import ScriptedModel, create_agent, create_deep_agent
from flowfn.agents.middleware import ModelCallLimitMiddleware, dynamic_prompt
from flowfn.graph import END, START, StateGraph
from tests.compatibility.released import released


class Count(TypedDict):
    n: int


def add(state):
    return {"n": state["n"] + 1}


def look() -> str:
    """Look."""
    return "Looked"


def graph():
    inner = StateGraph(Count).add_node(add).add_edge(START, "add").compile()
    outer = StateGraph(Count).add_node("inner", inner).add_edge(START, "inner")
    outer.add_node(add, retry_policy=RetryPolicy(), timeout=60)
    outer.add_node("cached", add, cache_policy=CachePolicy()).add_edge("add", "cached")
    return outer.add_conditional_edges("inner", lambda state: "add", ["add", END]).compile()


def agent():
    model = ScriptedModel([("look", {}), "Done"])
    return create_agent(model, [look], middleware=[ModelCallLimitMiddleware(run_limit=5)])


def prompt(request):
    return "Be brief."


def deep_agent():
    writer = ScriptedModel([("write_file", {"file_path": "/a", "content": "A"}), "Written"])
    subagent = {"name": "writer", "description": "Writes.", "model": writer}
    model = ScriptedModel([("task", {"description": "Write", "subagent_type": "writer"}), "Done"])
    return create_deep_agent(model, subagents=[subagent], middleware=[dynamic_prompt(prompt)])


def thread(path):
    @entrypoint(checkpointer=path, name="builds")
    def flow():
        built = task(graph)().result(), task(agent)().result()
        deep = task(deep_agent)().result()
        interrupt("Go on?")
        assert deep.invoke({"messages": "Write"})["files"]["/a"]["content"] == "A"
        messages = built[1].invoke({"messages": "Hi"})["messages"]
        drawn = built[0].get_graph(xray=True)
        return built[0].invoke({"n": 0}), [each.text for each in messages], list(drawn.nodes)

    return flow.thread("t")


def test_they_load_and_run(tmp_path):
    path = str(tmp_path / "runs.db")
    with released(tmp_path) as release:
        module = f"__import__('importlib').import_module({__name__!r})"
        assert release(f"{module}.thread({path!r}).run().status") == "paused"
    state, said, nodes = thread(path).resume(True).value
    assert (state, said) == ({"n": 3}, ["Hi", "", "Looked", "Done"])
    assert "inner:add" in nodes
