"""Events, the "tools" mode and what a step knows of its place, on both libraries."""

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.tools import tool

from flowfn.agents import ScriptedModel
from tests.differential import agents  # noqa: F401 (It teaches `lib` the names of agents.)
from tests.differential.graphs import THREAD, asks, build, saved
from tests.differential.harness import same


def names(namespace):
    parts = namespace.split("|") if isinstance(namespace, str) else namespace
    return [part.partition(":")[0] for part in parts]


async def outline(events):
    return [
        (
            each["event"],
            each["name"],
            len(each["parent_ids"]),
            each["metadata"].get("langgraph_node"),
        )
        async for each in events
    ]


@same
async def test_the_events_of_a_graph_across_a_pause(lib):
    async def a(state):
        await GenericFakeChatModel(messages=iter(["one two"])).ainvoke("hi")
        return {"n": 2}

    graph = saved(lib, build(lib, "^>a a>b", a=a, b=asks(lib, "?")))
    inputs = {"n": 1}, lib.Command(resume="!")
    return [await outline(graph.astream_events(each, THREAD, version="v2")) for each in inputs]


@same
async def test_the_data_of_events(lib):
    graph = build(lib, "^>a a>b").compile(name="g")
    events = graph.astream_events({"n": 1}, {"tags": ["t"]}, version="v2")
    return [(each["event"], each["data"], sorted(each["tags"])) async for each in events]


@same
async def test_the_tree_of_an_entrypoint(lib):
    @lib.task
    async def double(n):
        return 2 * n

    @lib.entrypoint()
    async def flow(n):
        return await double(n)

    events = await outline(flow.astream_events(1, version="v2"))
    return [each for each in events if each[0] != "on_chain_stream"]


@same
def test_a_nodes_config_says_where_it_is(lib):
    seen = []

    def look(state, config):
        found = config["metadata"]
        place = {key: found[f"langgraph_{key}"] for key in ("node", "step", "triggers", "path")}
        seen.append((names(config["configurable"]["checkpoint_ns"]), place))

    inner = build(lib, "^>b", b=look).compile()
    saved(lib, build(lib, "^>a a>inner", a=look, inner=inner)).invoke({"n": 1}, THREAD)
    return seen


def team(lib):
    @tool
    def weigh(item: str, runtime: lib.ToolRuntime) -> str:
        """Weigh an item."""
        runtime.emit_output_delta("nearly")
        return "3 kg"

    vet = lib.create_agent(
        ScriptedModel([("weigh", {"item": "cat"}), "Light."]), [weigh], name="vet"
    )
    builder = lib.StateGraph(lib.MessagesState).add_node("visit", vet)
    return builder.add_edge(lib.START, "visit").compile()


@pytest.mark.parametrize("mode", ["messages", "tools", "updates", "values"])
@same
def test_an_agent_in_a_graph(lib, mode):
    def gist(data):
        if mode == "messages":
            found = data[1]
            return found["lc_agent_name"], names(found["langgraph_checkpoint_ns"]), data[0].text
        if mode == "tools":
            return data["event"], data.get("input"), data.get("delta")
        return list(data) if mode == "updates" else len(data["messages"])

    chunks = team(lib).stream({"messages": ["Heavy?"]}, stream_mode=mode, subgraphs=True)
    return [(names(namespace), gist(data)) for namespace, data in chunks]
