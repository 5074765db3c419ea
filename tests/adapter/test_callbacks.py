"""LangChain's callbacks and events, and what a step's config says of its place."""

import asyncio
import copy
import pickle
from functools import partial
from typing import TypedDict

import pytest
import trio
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.context import collect_runs
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

from flowfn import (
    Command,
    InMemorySaver,
    RetryPolicy,
    UsageError,
    entrypoint,
    get_config,
    interrupt,
    task,
)
from flowfn._lowlevel import running_step
from flowfn.agents import ScriptedModel, create_agent
from flowfn.graph import START, GraphCallbackHandler, StateGraph, TracePolicy

THREAD = {"configurable": {"thread_id": "t"}}


class Count(TypedDict):
    n: int


def one_node(node, **options):
    return StateGraph(Count).add_node("only", node, **options).add_edge(START, "only")


def shape(run):
    name = run.name + ("!" if run.error else "") + ("" if run.end_time else " (open)")
    return {name: list(map(shape, run.child_runs))} if run.child_runs else name


def tree(call, input, config=None):
    collector = RunCollectorCallbackHandler()
    call(input, {**(config or {}), "callbacks": [collector]})
    [root] = collector.traced_runs
    return shape(root)


@task
def ask_model(text):
    return ScriptedModel(["hi"]).invoke(text).text


def test_a_task_and_a_subagent_lie_under_the_tool_that_calls_them():
    helper = create_agent(ScriptedModel(["done"]), name="helper")

    def delegate() -> str:
        """Delegate."""
        ask_model("x").result()
        return helper.invoke({"messages": ["go"]})["messages"][-1].text

    lead = create_agent(ScriptedModel([("delegate", {}), "ok"]), [delegate], name="lead")
    turn = {"model": ["ScriptedModel"]}
    tool = {"delegate": [{"ask_model": ["ScriptedModel"]}, {"helper": [turn]}]}
    assert tree(lead.invoke, {"messages": ["hi"]}) == {"lead": [turn, {"tools": [tool]}, turn]}


def test_each_try_is_a_run_and_a_replayed_step_is_none():
    failures = [ConnectionError()]

    @task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def flaky():
        if failures:
            raise failures.pop()

    @entrypoint(checkpointer=InMemorySaver())
    def flow(_):
        flaky().result()
        return ask_model(interrupt("?")).result()

    assert tree(flow.invoke, 0, THREAD) == {"LangGraph": [{"flow!": ["flaky!", "flaky"]}]}
    resumed = tree(flow.invoke, Command(resume="a"), {**THREAD, "run_name": "again"})
    assert resumed == {"again": [{"flow": [{"ask_model": ["ScriptedModel"]}]}]}


def test_handlers_around_a_thread_hear_of_it():
    @entrypoint(checkpointer=InMemorySaver())
    def flow(text):
        return ask_model(text).result(), interrupt("?")

    with collect_runs() as collector:
        flow.thread("t").run("x")
    assert list(map(shape, collector.traced_runs)) == [{"flow": [{"ask_model": ["ScriptedModel"]}]}]


def test_a_flow_lies_under_the_chain_that_calls_it():
    graph = one_node(lambda state: None).compile(name="g")
    chain = RunnableLambda(lambda state: graph.invoke(state), name="chain")
    assert tree(chain.invoke, {"n": 1}) == {"chain": [{"g": ["only"]}]}


def test_the_handlers_of_an_inner_flow_hear_only_of_that():
    inner, trees = entrypoint(lambda text: ask_model(text).result(), name="inner"), []

    @entrypoint
    def outer(text):
        trees.append(tree(inner.invoke, text))
        ask_model("later").result()

    outer("x")
    assert trees == [{"inner": [{"ask_model": ["ScriptedModel"]}]}]


def test_without_handlers_no_step_is_wrapped():
    wrappers = []
    graph = one_node(lambda state: wrappers.append(running_step().attempt._attempt.around))
    list(graph.compile().stream({"n": 1}, {"tags": ["t"]}, stream_mode=["messages", "tools"]))
    assert wrappers == [()]


def test_a_cancelled_task_ends_its_run_also_under_trio():
    began = trio.Event()

    @task
    async def forever():
        began.set()
        await trio.sleep_forever()

    @entrypoint
    async def flow(_):
        future = forever()
        await began.wait()
        future.cancel()

    found = tree(lambda *call: trio.run(flow.ainvoke, *call), 0)
    assert found == {"LangGraph": [{"flow": ["forever!"]}]}


def test_an_async_handler_runs_on_the_callers_loop():
    loops = set()

    class Handler(AsyncCallbackHandler):
        async def on_chain_start(self, *args, **more):
            loops.add(asyncio.get_running_loop())

    async def node(state):
        loops.add(asyncio.get_running_loop())

    asyncio.run(one_node(node).compile().ainvoke({"n": 1}, {"callbacks": [Handler()]}))
    assert len(loops) == 1


@pytest.mark.parametrize("method", ["on_chain_start", "on_chain_end"])
def test_a_handler_that_fails_does_not_repeat_finished_work(method):
    def refuse(self, *args, tags=(), **more):
        if any(tag.startswith("graph:step") for tag in tags):
            raise PermissionError

    ran = []
    handler = type("Handler", (BaseCallbackHandler,), {method: refuse, "raise_error": True})()
    graph = one_node(lambda state: ran.append(1)).compile(InMemorySaver())
    with pytest.raises(PermissionError):
        graph.invoke({"n": 1}, {**THREAD, "callbacks": [handler]})
    assert graph.invoke(None, THREAD) == {"n": 1}
    assert ran == [1]


def test_a_config_that_is_passed_to_a_task_counts_without_its_place():
    ran = []

    @task
    def use(config):
        ran.append(1)
        return config

    @entrypoint(checkpointer=InMemorySaver())
    def flow(_, config):
        # The second attempt makes the call with plain dicts, which say nothing of a place.
        plain = {**THREAD, "metadata": {"thread_id": "t", "langgraph_node": "flow"}}
        kept = use(plain if ran else config).result()
        return kept == plain or kept, interrupt("?")

    with collect_runs():
        flow.invoke(0, THREAD)
    assert flow.invoke(Command(resume=1), THREAD) == (True, 1)
    assert len(ran) == 1


def test_a_change_to_a_config_counts():
    @entrypoint
    def flow(_):
        config = get_config()
        config["configurable"]["user"] = "ann"
        del config["metadata"]
        assert copy.copy(config["configurable"])["checkpoint_ns"].startswith("flow:")
        return pickle.loads(pickle.dumps(config))

    assert flow.invoke(0, THREAD) == {"configurable": {"thread_id": "t", "user": "ann"}}


def test_a_node_passes_its_config_on_to_another_thread():
    other = one_node(lambda state: {"n": 5}).compile(InMemorySaver(), name="other")

    def node(state, config):
        there = {"configurable": {**config["configurable"], "thread_id": "elsewhere"}}
        other.invoke(state, there)
        return other.get_state(there).values

    assert one_node(node).compile(InMemorySaver()).invoke({"n": 1}, THREAD) == {"n": 5}


def test_a_trace_policy_changes_what_tracers_get_and_not_the_events():
    policy = TracePolicy(lambda state: {"keys": list(state)}, lambda update: {})
    graph = one_node(lambda state: {"n": 2}, trace_policy=policy).compile()
    collector = RunCollectorCallbackHandler()

    async def ends():
        events = graph.astream_events({"n": 1}, {"callbacks": [collector]}, include_names=["only"])
        return [each["data"] async for each in events if each["event"] == "on_chain_end"]

    assert [each["output"] for each in asyncio.run(ends())] == [{"n": 2}]
    [node] = collector.traced_runs[0].child_runs
    assert (node.inputs, node.outputs) == ({"keys": ["n"]}, {})


def test_a_handler_hears_of_pauses_and_resumes():
    heard = []

    class Handler(GraphCallbackHandler):
        def on_interrupt(self, event):
            heard.append((event.checkpoint_id, event.interrupts[0].value))

        async def on_resume(self, event):
            heard.append((event.checkpoint_id, "resumed"))

    graph = one_node(lambda state: {"n": interrupt("?")}).compile(InMemorySaver())
    config = {**THREAD, "callbacks": [Handler()]}
    graph.invoke({"n": 1}, config)
    at = graph.get_state(THREAD).config["configurable"]["checkpoint_id"]
    graph.invoke(Command(resume=2), config)
    assert heard == [(at, "?"), (at, "resumed")]


def test_wrong_calls_are_refused_at_once():
    graph = one_node(lambda state: None).compile()
    with pytest.raises(UsageError, match='only version="v2"'):
        graph.astream_events({}, version="v1")
    with pytest.raises(UsageError, match="takes a list"):
        graph.astream_events({}, include_names="only")
    with pytest.raises(TypeError, match="no option include_name="):
        graph.astream_events({}, include_name=["only"])
    with pytest.raises(UsageError, match="list of handlers"):
        graph.invoke({}, {"callbacks": BaseCallbackHandler()})


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
@pytest.mark.parametrize("call", ["__call__", "invoke"])
def test_a_handlers_failure_at_the_end_of_a_flow_is_raised(saver, call):
    class Handler(BaseCallbackHandler):
        raise_error = True

        def on_chain_end(self, outputs, **more):
            if outputs == "secret":
                raise PermissionError

    flow = entrypoint(lambda _: "secret", checkpointer=saver)
    run = partial(flow.invoke, config=THREAD) if call == "invoke" else flow
    chain = RunnableLambda(lambda given: len(run(given)))
    with pytest.raises(PermissionError):
        chain.invoke(0, {"callbacks": [Handler()]})
