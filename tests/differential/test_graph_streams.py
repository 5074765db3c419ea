"""A graph's streams, on both libraries."""

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from tests.differential.graphs import THREAD, asks, build, saved
from tests.differential.harness import same

MODES = ["values", "updates", "custom", "tasks", "checkpoints", "debug"]


def writes(lib):
    def a(state, writer):
        writer("given")
        lib.get_stream_writer()("fetched")
        return {"log": ["a"]}

    return a


@pytest.mark.parametrize("mode", MODES)
@same
def test_a_mode(lib, mode):
    graph = saved(lib, build(lib, "^>a a>b", a=writes(lib)))
    return [list(graph.stream({"n": n}, THREAD, stream_mode=mode)) for n in (1, 2)]


@pytest.mark.parametrize("mode", ["values", "updates", "tasks"])
@same
def test_a_mode_across_a_pause(lib, mode):
    graph = saved(lib, build(lib, "^>a a>b b>c", b=asks(lib, "?")))
    inputs = {"n": 1}, lib.Command(resume="!")
    return [list(graph.stream(given, THREAD, stream_mode=mode)) for given in inputs]


@pytest.mark.parametrize("version", ["v1", "v2"])
@same
def test_modes_are_interleaved(lib, version):
    graph = build(lib, "^>a a>b", a=writes(lib)).compile()
    return list(graph.stream({"n": 1}, stream_mode=MODES[:3], version=version))


@same
async def test_modes_are_interleaved_under_asyncio(lib):
    async def b(state):
        lib.get_stream_writer()("async")
        return {"n": 2}

    graph = build(lib, "^>a a>b", b=b).compile()
    return [chunk async for chunk in graph.astream({"n": 1}, stream_mode=MODES[:3])]


@same
def test_a_step_that_writes_nothing_has_no_values(lib):
    graph = build(lib, "^>a a>b", a=lambda state: None).compile()
    return list(graph.stream({"n": 1}, stream_mode="values"))


@same
def test_invoke_in_other_forms(lib):
    graph = saved(lib, build(lib, "^>a a>b", b=asks(lib, "?")))
    paused = graph.invoke({}, THREAD, version="v2")
    return paused, graph.invoke(lib.Command(resume="!"), THREAD, stream_mode="updates")


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("mode", MODES[:3])
@same
def test_the_chunks_of_subgraphs(lib, mode, subgraphs):
    innermost = build(lib, "^>a", a=writes(lib)).compile()
    inner = build(lib, "^>x x>deep", deep=innermost).compile()
    graph = build(lib, "^>sub sub>b", sub=inner).compile()
    return list(graph.stream({"n": 1}, stream_mode=mode, subgraphs=subgraphs))


@same
def test_tokens_and_whole_messages(lib):
    model = GenericFakeChatModel(messages=iter(["two words"]))
    nodes = {
        "a": lambda state: {"messages": [model.invoke(state["messages"])]},
        "b": lambda state: {"messages": [*state["messages"], AIMessage("whole")]},
    }
    graph = build(lib, "^>a a>b", lib.MessagesState, **nodes).compile()
    return [
        (type(message).__name__, message.content, about["langgraph_node"], about["langgraph_step"])
        for message, about in graph.stream({"messages": ["hi"]}, stream_mode="messages")
    ]


@same
def test_a_stream_that_fails(lib):
    graph, chunks = build(lib, "^>a a>b", b=lambda state: 1 / 0).compile(), []
    with pytest.raises(ZeroDivisionError):
        chunks.extend(graph.stream({"n": 1}, stream_mode=["updates", "values"]))
    return chunks
