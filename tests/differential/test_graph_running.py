"""Supersteps, sends, commands, failures and subgraphs, on both libraries."""

import asyncio
import threading

import pytest

from tests.differential.graphs import (
    END,
    START,
    THREAD,
    asks,
    brief,
    build,
    logs,
    outline,
    questions,
    saved,
)
from tests.differential.harness import allows_late_task_result, differs, on, raised, same


def fails(times, ran, name):
    def node(state):
        ran.append(name)
        if ran.count(name) <= times:
            raise ConnectionError(name)
        return {"log": [name]}

    return node


@same
def test_a_superstep_is_parallel_and_reads_one_snapshot(lib):
    barrier = threading.Barrier(3, timeout=20)

    def node(name):
        return lambda state: (barrier.wait(), {"log": [(name, len(state["log"]))]})[1]

    return build(lib, "^>z ^>a ^>m", **{name: node(name) for name in "zam"}).compile().invoke({})


@pytest.mark.parametrize("edges", ["b2>d c>d", "b2+c>d"])
@same
def test_uneven_branches_meet(lib, edges):
    return build(lib, f"^>a a>b a>c b>b2 {edges}").compile().invoke({})


@same
def test_a_join_in_a_cycle(lib):
    builder = build(lib, "^>a a>b a>c c>c2 b+c2>d")
    builder.add_conditional_edges("d", lambda state: "a" if len(state["log"]) < 8 else END)
    return builder.compile().invoke({})


@same
def test_a_join_remembers_between_runs(lib):
    builder = build(lib, "a+b>c").add_conditional_edges(START, lambda state: "ab"[state["n"]])
    graph = saved(lib, builder)
    return graph.invoke({"n": 0}, THREAD), graph.invoke({"n": 1}, THREAD)


@same
def test_a_deferred_node_waits_for_all_else(lib):
    graph = saved(lib, build(lib, "^>a ^>b b>c c>d a>z c>z z>y", z=(logs("z"), {"defer": True})))
    return graph.invoke({}, THREAD), outline(graph)


@same
def test_a_deferred_node_beside_a_send(lib):
    builder = build(lib, "^>z w>$", z=(logs("z"), {"defer": True}))
    builder.add_conditional_edges(START, lambda state: lib.Send("w", {}))
    return builder.compile().invoke({})["log"]


@same
def test_two_writes_to_a_plain_key(lib):
    graph = build(lib, "^>a ^>b", a=lambda s: {"n": 1}, b=lambda s: {"n": 1}).compile()
    error = raised(graph.invoke, {})
    return isinstance(error, lib.InvalidUpdateError), "'n'" in str(error)


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
@same
def test_the_edge_of_the_recursion_limit(lib, limit):
    graph = saved(lib, build(lib, "^>a a>b b>c"))
    try:
        result = graph.invoke({}, {**THREAD, "recursion_limit": limit})
    except lib.GraphRecursionError as error:
        result = isinstance(error, RecursionError)
    return result, brief(graph.get_state(THREAD))


@same
def test_continuing_gets_a_fresh_recursion_limit(lib):
    graph, config = saved(lib, build(lib, "^>a a>a")), {**THREAD, "recursion_limit": 3}
    errors = [type(raised(graph.invoke, given, config)).__name__ for given in ({}, None, None)]
    return errors, brief(graph.get_state(THREAD))


@same
def test_a_long_loop_needs_no_setting(lib):
    builder = build(lib, "^>a", a=lambda state: {"n": state["n"] + 1})
    builder.add_conditional_edges("a", lambda state: "a" if state["n"] < 120 else END)
    return builder.compile().invoke({"n": 0})


@same
def test_sends_merge_in_their_order_after_plain_nodes(lib):
    builder = build(lib, "^>a a>z w>d", w=lambda item: {"log": [item]})
    builder.add_conditional_edges("a", lambda s: [lib.Send("w", n % 11) for n in range(13, 0, -1)])
    graph = saved(lib, builder)
    return graph.invoke({}, THREAD), outline(graph)


@same
def test_sends_from_the_start_and_among_names(lib):
    builder = build(lib, "a>$ w>$", w=lambda state: {"log": [state]})
    builder.add_conditional_edges(START, lambda state: [lib.Send("w", {"k": 1}), "a", "w"])
    return builder.compile().invoke({"n": 1})


@same
def test_a_command_updates_and_goes_beside_the_edges(lib):
    def a(state):
        return lib.Command(update={"n": 1}, goto=["c", lib.Send("d", {})])

    graph = build(lib, "^>a a>b c>$ d>$", a=a).compile()
    return graph.invoke({}), next(graph.stream({}))


@same
def test_a_list_of_commands(lib):
    def a(state):
        return [lib.Command(update={"log": [1]}), lib.Command(update=[("log", [2])], goto="b")]

    graph = build(lib, "^>a b>$", a=a).compile()
    return graph.invoke({}), list(graph.stream({}))


@same
def test_a_command_to_the_end(lib):
    return list(build(lib, "^>a", a=lambda state: lib.Command(goto=END)).compile().stream({}))


@same
def test_a_retry_policy(lib):
    ran = []
    policy = lib.RetryPolicy(max_attempts=3, initial_interval=0.001, jitter=False)
    graph = build(lib, "^>a", a=(fails(4, ran, "a"), {"retry_policy": policy})).compile()
    return raised(graph.invoke, {}), graph.invoke({}), ran


@same
def test_a_cached_node(lib):
    ran = []
    node = fails(0, ran, "a"), {"cache_policy": lib.CachePolicy()}
    graph = build(lib, "^>a a>b", a=node).compile(cache=lib.InMemoryCache())
    chunks = [list(graph.stream({"n": n})) for n in (1, 1, 2)]
    graph.clear_cache()
    return chunks, graph.invoke({"n": 1}), ran


@same
def test_a_cache_key_function(lib):
    ran = []
    policy = lib.CachePolicy(key_func=lambda state: str(state["n"] % 2))
    builder = build(lib, "^>a", a=(fails(0, ran, "a"), {"cache_policy": policy}))
    graph = builder.compile(cache=lib.InMemoryCache())
    return [graph.invoke({"n": n}) for n in range(4)], ran


@same
def test_continuing_a_failed_superstep(lib):
    ran = []
    graph = saved(lib, build(lib, "^>a ^>b a+b>c", a=fails(0, ran, "a"), b=fails(1, ran, "b")))
    error = raised(graph.invoke, {}, {**THREAD, "max_concurrency": 1})  # So "a" ends first.
    state = graph.get_state(THREAD)
    tasks = [(task.name, task.result, bool(task.error)) for task in state.tasks]
    return error, brief(state), tasks, graph.invoke(None, THREAD), ran, outline(graph)


@differs("A router that fails", flowfn={"log": ["a", "b"]}, langgraph={"log": ["a"]})
def test_continuing_after_a_router_failed(lib):
    ran = []
    builder = build(lib, "^>a b>$")
    graph = saved(lib, builder.add_conditional_edges("a", lambda s: fails(1, ran, "r")(s) and "b"))
    raised(graph.invoke, {}, THREAD)
    return graph.invoke(None, THREAD)


@same
def test_new_input_after_a_failure_keeps_the_state(lib):
    graph = saved(lib, build(lib, "^>a a>b", b=fails(1, [], "b")))
    raised(graph.invoke, {"log": [1]}, THREAD)
    return graph.invoke({"log": [2]}, THREAD), outline(graph)


@same
@allows_late_task_result
def test_tasks_in_a_node_do_not_run_again(lib):
    ran = []

    @lib.task
    def double(x):
        ran.append(x)
        return 2 * x

    def a(state):
        return {"log": [double(1).result(), lib.interrupt("?"), double(2).result()]}

    graph = saved(lib, build(lib, "^>a", a=a))
    return list(graph.stream({}, THREAD)), graph.invoke(lib.Command(resume="!"), THREAD), ran


@same
def test_the_store_is_shared_by_threads(lib):
    def a(state, runtime):
        found = runtime.store.get(("visits",), "k")
        runtime.store.put(("visits",), "k", {"n": found.value["n"] + 1 if found else 1})

    def b(state, *, store):
        return {"n": store.get(("visits",), "k").value["n"]}

    graph = saved(lib, build(lib, "^>a a>b", a=a, b=b), store=lib.InMemoryStore())
    return [graph.invoke({}, on(thread)) for thread in "xy"]


@same
def test_a_subgraph_as_a_node(lib):
    graph = build(lib, "^>a a>sub sub>b", sub=build(lib, "^>x x>y").compile()).compile()
    return graph.invoke({"n": 1}), list(graph.stream({"n": 1}))


@same
def test_a_subgraph_called_twice_in_a_node(lib):
    inner = build(lib, "^>x x>y", y=asks(lib, "?")).compile()
    node = {"a": lambda state: {"log": [inner.invoke({"log": [n]})["log"] for n in (1, 2)]}}
    graph = saved(lib, build(lib, "^>a", **node))
    inputs = {}, lib.Command(resume="one"), lib.Command(resume="two")
    return [graph.invoke(given, THREAD) for given in inputs]


@same
def test_a_subgraph_resumes_where_it_paused(lib):
    ran = []
    inner = build(lib, "^>x x>y", x=fails(0, ran, "x"), y=asks(lib, "?")).compile()
    graph = saved(lib, build(lib, "^>a a>sub", sub=inner))
    paused = graph.invoke({}, THREAD)
    inside = graph.get_state(THREAD, subgraphs=True).tasks[0].state
    return paused, inside.values, inside.next, graph.invoke(lib.Command(resume=1), THREAD), ran


@same
def test_a_breakpoint_in_a_subgraph(lib):
    inner = build(lib, "^>x x>y").compile(interrupt_before=["y"])
    graph = saved(lib, build(lib, "^>a a>sub", sub=inner))
    return graph.invoke({}, THREAD), graph.get_state(THREAD).next, graph.invoke(None, THREAD)


@same
def test_an_edit_inside_a_subgraph(lib):
    inner = build(lib, "^>x x>y").compile(interrupt_before=["y"])
    graph = saved(lib, build(lib, "^>sub", sub=inner))
    graph.invoke({}, THREAD)
    inside = graph.get_state(THREAD, subgraphs=True).tasks[0].state
    graph.update_state(inside.config, {"log": ["edit"]})
    return graph.invoke(None, THREAD)


@same
def test_a_command_to_the_parent(lib):
    def y(state):
        return lib.Command(update={"log": ["up"]}, goto="b", graph=lib.Command.PARENT)

    inner = build(lib, "^>x x>y y>z", y=y).compile()
    graph = saved(lib, build(lib, "^>sub b>$", sub=inner))
    return list(graph.stream({}, THREAD)), outline(graph)


@same
def test_a_command_to_the_parent_through_a_function(lib):
    command = lib.Command(update={"n": 1}, goto="b", graph=lib.Command.PARENT)
    inner = build(lib, "^>x", x=lambda state: command).compile()
    graph = saved(lib, build(lib, "^>a b>$", a=lambda state: inner.invoke({}), b=asks(lib, "?")))
    return graph.invoke({}, THREAD), graph.invoke(lib.Command(resume="!"), THREAD)


@same
def test_a_flow_as_a_node(lib):
    @lib.entrypoint()
    def flow(state):
        return {"log": [lib.interrupt(state["n"])]}

    graph = saved(lib, build(lib, "^>a a>flow", flow=flow))
    return questions(graph.invoke({"n": 3}, THREAD)), graph.invoke(lib.Command(resume=4), THREAD)


@same
def test_a_graph_called_from_a_flow(lib):
    ran = []
    graph = build(lib, "^>a a>b", a=fails(0, ran, "a"), b=asks(lib, "?")).compile()

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def flow(n):
        return graph.invoke({"n": n})

    return questions(flow.invoke(1, THREAD)), flow.invoke(lib.Command(resume="!"), THREAD), ran


@same
async def test_async_nodes_and_routers_beside_sync_ones(lib):
    met = asyncio.Event()

    async def a(state):
        await asyncio.wait_for(met.wait(), 20)
        return {"log": ["a"]}

    async def b(state):
        met.set()
        return {"log": ["b"]}

    async def route(state):
        return [lib.Send("d", {})] * 2

    builder = build(lib, "^>a ^>b ^>c d>$", a=a, b=b).add_conditional_edges("c", route)
    return await builder.compile().ainvoke({})


@same
async def test_async_pausing_editing_and_history(lib):
    @lib.task
    async def double(x):
        return 2 * x

    async def y(state):
        return {"log": [await double(lib.interrupt("?"))]}

    graph = saved(lib, build(lib, "^>a a>sub", sub=build(lib, "^>y", y=y).compile()))
    paused = await graph.ainvoke({}, THREAD)
    chunks = [chunk async for chunk in graph.astream(lib.Command(resume=2), THREAD)]
    await graph.aupdate_state(THREAD, {"n": 1})
    return paused, chunks, [brief(each) async for each in graph.aget_state_history(THREAD)]
