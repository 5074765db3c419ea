"""Subgraphs' checkpoints, edits in bulk and what a saver shows, on both libraries."""

import pytest

from tests.differential.graphs import (
    START,
    THREAD,
    asks,
    brief,
    build,
    history,
    outline,
    questions,
    saved,
)
from tests.differential.harness import add_name, differs, on, same

add_name("StateUpdate", langgraph="langgraph.types", flowfn="flowfn.graph")


def nested(lib, ran=None, **options):
    """The subgraph `sub` logs "x", asks twice and logs "z"."""

    def first(state):
        (ran if ran is not None else []).append("x")
        return {"log": ["x"]}

    inner = build(lib, "^>x x>p p>q q>z", x=first, p=asks(lib, "p?"), q=asks(lib, "q?"))
    return saved(lib, build(lib, "^>sub sub>end", sub=inner.compile(**options)))


def inner_state(graph):
    return graph.get_state(THREAD, subgraphs=True).tasks[0].state


@same
def test_the_history_of_a_subgraph(lib):
    graph = nested(lib)
    graph.invoke({}, THREAD)
    config = graph.get_state(THREAD).tasks[0].state
    graph.invoke(lib.Command(resume="P"), THREAD)
    found = history(graph, config)
    older = history(graph, config, before=found[2].config, limit=1)
    return found, brief(graph.get_state(config)), brief(graph.get_state(found[1].config)), older


@same
@pytest.mark.parametrize("as_node", [None, "p", "z"])
def test_a_waiting_subgraph_is_edited_where_it_is(lib, as_node):
    graph = nested(lib)
    graph.invoke({}, THREAD)
    config = graph.get_state(THREAD).tasks[0].state
    graph.update_state(config, {"log": ["one"]}, as_node or "x")
    added = graph.update_state(config, {"log": ["two"]}, as_node)
    edited = brief(graph.get_state(added)), brief(inner_state(graph)), outline(graph)
    result = graph.invoke(None, THREAD)
    return edited, result["log"], questions(result)


@same
def test_an_answer_follows_an_edit_of_a_subgraph(lib):
    graph = nested(lib)
    graph.invoke({}, THREAD)
    graph.update_state(inner_state(graph).config, {"log": ["edit"]})
    return [graph.invoke(lib.Command(resume=answer), THREAD) for answer in "PQ"][-1]


@same
@pytest.mark.parametrize("edits", [False, True])
def test_going_back_into_a_subgraph_keeps_what_came_before(lib, edits):
    graph = nested(lib, ran := [], checkpointer=True)
    graph.invoke({}, THREAD)
    graph.invoke(lib.Command(resume="P"), THREAD)
    config = inner_state(graph).config
    graph.invoke(lib.Command(resume="Q"), THREAD)
    again = graph.invoke(None, graph.update_state(config, {"log": ["edit"]}) if edits else config)
    return questions(again), graph.invoke(lib.Command(resume="R"), THREAD), ran


@differs("Going back into a subgraph", flowfn=["q?"], langgraph=["p?"])
def test_going_back_into_a_subgraph_that_does_not_remember(lib):
    graph = nested(lib)
    graph.invoke({}, THREAD)
    graph.invoke(lib.Command(resume="P"), THREAD)
    config = inner_state(graph).config
    graph.invoke(lib.Command(resume="Q"), THREAD)
    return questions(graph.invoke(None, config))


@same
async def test_an_async_subgraph_is_edited_beside_its_finished_node(lib):
    async def done(state):
        return {"n": 1}

    inner = build(lib, "^>p ^>done", p=asks(lib, "p?"), done=done).compile()
    graph = saved(lib, build(lib, "^>sub", sub=inner))
    await graph.ainvoke({}, THREAD)
    config = (await graph.aget_state(THREAD)).tasks[0].state
    await graph.aupdate_state(config, {"log": ["edit"]}, "p")
    return (await graph.ainvoke(None, THREAD))["log"]


@same
def test_updates_in_bulk(lib):
    graph, update = saved(lib, build(lib, "^>a a>b a>c b+c>d")), lib.StateUpdate
    supersteps = [
        [update({"n": 1}, "__input__")],
        [update({"n": 1}, START)],
        [update({"log": ["A"]}, "a")],
        [update({"log": ["B"]}, "b"), update({"log": ["C"]}, "c")],
    ]
    added = graph.bulk_update_state(THREAD, supersteps)
    return outline(graph), added == graph.get_state(THREAD).config, graph.invoke(None, THREAD)


@same
def test_a_stream_has_the_checkpoints_of_subgraphs(lib):
    graph = saved(lib, build(lib, "^>sub", sub=build(lib, "^>x").compile()))
    chunks = list(graph.stream({}, THREAD, stream_mode="checkpoints", subgraphs=True))
    ids = [chunk["config"]["configurable"]["checkpoint_id"] for _, chunk in chunks]
    stored = [graph.get_state(chunk["config"]).config for _, chunk in chunks]
    assert [each["configurable"]["checkpoint_id"] for each in stored] == ids
    return [(at, each["values"], each["metadata"], each["tasks"]) for at, each in chunks]


def stored(found):
    values = found.checkpoint["channel_values"]
    state = {key: values[key] for key in ("log", "n") if values.get(key)}
    return found.config, found.parent_config, found.metadata, state


@same
def test_what_a_saver_shows(lib):
    graph = saved(lib, build(lib, "^>a a>b", b=asks(lib, "?")))
    saver, nothing = graph.checkpointer, graph.checkpointer.get_tuple(THREAD)
    graph.invoke({"n": 1}, THREAD)
    graph.invoke({"n": 2}, on("other"))
    newest = saver.get_tuple(THREAD)
    return (
        (nothing, saver.get(on("none")), list(saver.list(on("none")))),
        [stored(each) for each in saver.list(THREAD)],
        stored(saver.get_tuple(newest.parent_config)),
        [stored(each) for each in saver.list(THREAD, before=newest.config, limit=1)],
        [(key, value[0].value) for _, key, value in newest.pending_writes],
        sorted(each.config["configurable"]["thread_id"] for each in saver.list(None)),
        len(list(saver.list(None, filter={"source": "input"}))),
        saver.get(THREAD)["id"] == graph.get_state(THREAD).config["configurable"]["checkpoint_id"],
    )


@same
async def test_what_a_saver_shows_of_an_entrypoint(lib):
    saver = lib.InMemorySaver()
    flow = lib.entrypoint(checkpointer=saver)(lambda n: lib.entrypoint.final(value=n, save=-n))
    await flow.ainvoke(1, THREAD)
    metadata = [each.metadata async for each in saver.alist(THREAD)]
    return metadata, (await saver.aget(THREAD))["channel_values"]


@differs("A saver shows the outermost graph", flowfn=[""], langgraph=["", "sub"])
def test_a_savers_list_and_subgraphs(lib):
    graph = nested(lib)
    graph.invoke({}, THREAD)
    found = (each.config["configurable"] for each in graph.checkpointer.list(THREAD))
    return sorted({each["checkpoint_ns"].partition(":")[0] for each in found})
