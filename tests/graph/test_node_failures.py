"""What a node's failure does to its siblings and its caller, and what may handle it."""

import asyncio
import threading

import pytest

from flowfn import Command, InMemorySaver, RetryPolicy, TaskTimeout, UsageError, interrupt, task
from flowfn.graph import (
    START,
    GraphBubbleUp,
    GraphInterrupt,
    NodeCancelledError,
    NodeInterrupt,
    ParentCommand,
    Send,
    StateGraph,
)
from tests.graph.support import THREAD, Log, as_async, fails_once, wired

either = pytest.mark.parametrize("kind", [lambda f: f, as_async], ids=["sync", "async"])


def asks(state):
    return {"log": [interrupt("?")]}


def questions(result):
    return [each.value for each in result["__interrupt__"]]


# Siblings


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_failure_cancels_an_async_sibling_and_continuing_runs_both(saver, is_nested):
    seen, begun, fail = [], asyncio.Event(), fails_once({"log": ["b"]})

    async def slow(state):
        try:
            if not begun.is_set():
                begun.set()
                await asyncio.Event().wait()
        finally:
            seen.append("left")
        return {"log": ["a"]}

    async def broken(state):
        await begun.wait()
        return fail()

    a = wired("^>x", x=slow).compile() if is_nested else slow
    graph = wired("^>a ^>b", a=a, b=broken).compile(saver)
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert seen == ["left"]
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}


def test_a_sibling_is_cancelled_only_once_its_sync_task_is_recorded():
    charges, charging, failed = [], threading.Event(), threading.Event()

    @task
    def charge():
        charging.set()
        failed.wait()
        charges.append(1)

    async def pays(state):
        is_first = not charges
        await charge()
        if is_first:
            await asyncio.Event().wait()

    def broken(state, fail=fails_once(None)):  # noqa: B008
        charging.wait()
        return fail()

    graph = wired("^>a ^>b", a=pays, b=broken).compile(InMemorySaver())
    with pytest.raises(ConnectionError):
        for chunk in graph.stream({}, THREAD, stream_mode="tasks"):
            if chunk.get("error"):
                failed.set()
    graph.invoke(None, THREAD)
    assert charges == [1]


# step_timeout


@pytest.mark.parametrize("is_async", [False, True])
def test_a_superstep_times_out_and_can_be_continued(is_async):
    calls, over = [], threading.Event()

    async def hangs(state):
        if not over.is_set():
            await asyncio.Event().wait()

    slow = hangs if is_async else lambda state: over.wait() and None
    builder = wired("^>a a>b", calls, b=slow)
    graph, other = builder.compile(InMemorySaver(), interrupt_before=["b"]), builder.compile()
    graph.invoke({}, THREAD)
    graph.step_timeout = 0.01
    with pytest.raises(TaskTimeout, match=r"b\(superstep=2\) took longer"):
        graph.invoke(None, THREAD)
    over.set()
    graph.step_timeout = None
    assert graph.invoke(None, THREAD) == {"log": ["a"]}
    assert (calls, other.step_timeout) == (["a"], None)
    with pytest.raises(UsageError, match="step_timeout"):
        graph.step_timeout = "soon"


def test_a_sends_timeout_replaces_its_nodes_and_is_stored():
    async def hangs(state):
        await asyncio.Event().wait()

    builder = StateGraph(Log).add_node(hangs, timeout=600)
    builder.add_conditional_edges(START, lambda state: Send("hangs", {}, timeout=0.01))
    graph = builder.compile(InMemorySaver(), interrupt_before=["hangs"])
    graph.invoke({}, THREAD)
    with pytest.raises(TaskTimeout, match=r"0\.01"):
        graph.invoke(None, THREAD)


# CancelledError


@either
def test_a_node_that_raises_cancelled_error_fails(kind):
    def leaks(state):
        raise asyncio.CancelledError

    graph = wired("^>a", a=kind(leaks)).compile(InMemorySaver())
    with pytest.raises(NodeCancelledError) as caught:
        asyncio.run(graph.ainvoke({}, THREAD))
    assert caught.value.node == "a"
    assert graph.thread("t").outcome().status == "failed"


def test_a_caller_that_is_cancelled_gets_no_failure():
    async def main():
        begun, handled = asyncio.Event(), []

        async def waits(state):
            begun.set()
            await asyncio.Event().wait()

        call = asyncio.ensure_future(guarded(waits, handled.append).compile().ainvoke({}))
        await begun.wait()
        call.cancel()
        await asyncio.wait([call])
        return call.cancelled(), handled

    assert asyncio.run(main()) == (True, [])


# error_handler


def guarded(node, handler, **options):
    builder = StateGraph(Log).add_node("a", node, error_handler=handler, **options)
    return builder.add_node("b", lambda state: {"log": ["b"]}).add_edge(START, "a")


def test_a_handler_runs_after_the_retries_and_resumes_without_the_node(saver):
    tries, fail = [], fails_once(None)

    def node(state):
        tries.append(1)
        raise TimeoutError("slow")

    def handler(state, error):
        fail()
        return Command(update={"log": [error.node, str(error.error), interrupt("?")]}, goto="b")

    retry = RetryPolicy(initial_interval=0.001, max_attempts=2)
    graph = guarded(node, handler, retry_policy=retry).compile(saver)
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert questions(graph.invoke(None, THREAD)) == ["?"]
    assert [each.value for each in graph.get_state(THREAD).interrupts] == ["?"]
    assert graph.invoke(Command(resume="!"), THREAD) == {"log": ["a", "slow", "!", "b"]}
    assert len(tries) == 2
    assert [each.next for each in graph.get_state_history(THREAD)][:3] == [(), ("b",), ("a",)]


def test_a_handled_failure_spares_its_siblings_and_gets_the_input_of_its_send():
    handled = asyncio.Event()

    async def divide(n):
        if n:
            await handled.wait()
        asyncio.get_running_loop().call_later(0.01, handled.set)
        return {"log": [1 / n]}

    builder = StateGraph(Log).add_node(divide, error_handler=lambda n: {"log": [f"bad {n}"]})
    builder.add_conditional_edges(START, lambda state: [Send("divide", n) for n in (1, 0, 2)])
    assert builder.compile().invoke({}) == {"log": [1, "bad 0", 0.5]}


def test_a_paused_run_outlives_the_removal_of_a_handler_that_ran():
    saver = InMemorySaver()

    def graph(handler):
        return guarded(lambda state: 1 / 0, handler).add_node(asks).compile(saver)

    graph(lambda state: Command(update={"log": ["saved"]}, goto="asks")).invoke({}, THREAD)
    assert graph(None).invoke(Command(resume="!"), THREAD) == {"log": ["saved", "!"]}


# The exceptions of a pause


@either
def test_a_node_interrupt_pauses_until_the_node_no_longer_raises_it(kind):
    def checks(state):
        if state["n"] > 5:
            raise NodeInterrupt(f"{state['n']} is too many")
        return {"log": ["checked"]}

    graph = guarded(kind(checks), lambda state: {"log": ["handled"]}).compile(InMemorySaver())
    for given in ({"n": 9}, None, Command(resume=True)):
        assert questions(graph.invoke(given, THREAD)) == ["9 is too many"]
    assert graph.invoke(Command(resume=True, update={"n": 1}), THREAD)["log"] == ["checked"]


def test_a_wrapper_sees_pauses_and_commands_and_passes_them_on():
    seen = []
    leaves = wired("^>x x>y", x=asks, y=lambda s: Command(graph=Command.PARENT, goto="b")).compile()

    def wrapper(state):
        try:
            return leaves.invoke(state)
        except GraphInterrupt as pause:
            seen.extend(each.value for each in pause.args[0])
            raise
        except GraphBubbleUp as other:
            seen.append(type(other))
            raise

    graph = guarded(wrapper, None).compile(InMemorySaver())
    assert questions(graph.invoke({}, THREAD)) == ["?"]
    assert graph.invoke(Command(resume="!"), THREAD) == {"log": ["b"]}
    assert seen == ["?", ParentCommand]


@either
def test_a_graph_interrupt_with_no_question_pauses(saver, kind):
    def stop(state):
        if not state.get("n"):
            raise GraphInterrupt

    graph = wired("^>a a>b", a=kind(stop)).compile(saver)
    assert [each.value for each in graph.invoke({}, THREAD)["__interrupt__"]] == [None]
    assert graph.invoke(Command(update={"n": 1}, resume=True), THREAD) == {"log": ["b"], "n": 1}
