"""Features that meet: flows in LangGraph's graphs, `invoke` and workers, the cache and `redo`."""

import asyncio
import gc
from typing import Any, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver as TheirSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy
from langgraph.types import interrupt as their_interrupt

from flowfn import (
    CachePolicy,
    InMemoryCache,
    InMemorySaver,
    InMemoryStore,
    RunPaused,
    UsageError,
    Worker,
    check_runs,
    continue_as_new,
    entrypoint,
    interrupt,
    sleep,
    task,
)
from flowfn._adapter import embedding
from flowfn.testing import FakeClock

CONFIG = {"configurable": {"thread_id": "1"}}
BEGIN = {"value": None}


class State(TypedDict):
    value: Any


def flow(fn):
    return entrypoint(checkpointer=InMemorySaver())(fn)


def graph_of(node, **options):
    builder = StateGraph(State).add_node("work", node, **options).add_edge(START, "work")
    return builder.compile(checkpointer=TheirSaver())


def turn(graph, given):
    """The question that the graph then asks, or else its value."""
    result = graph.invoke(given, CONFIG)
    return result["__interrupt__"][0].value if "__interrupt__" in result else result["value"]


@pytest.mark.parametrize("too_late", [Command(resume="for the first"), None])
@pytest.mark.parametrize("ask", [interrupt, None])
def test_an_answer_that_is_too_late_goes_to_no_other_question(too_late, ask):
    @flow
    def survey():
        first = interrupt("First?", timeout=60, default="silence")
        return [first, ask("Second?")] if ask else [first]

    def node(state):
        answers = survey()
        return {"value": answers if ask else [*answers, their_interrupt("Second?")]}

    graph = graph_of(node)
    with FakeClock() as clock:
        assert turn(graph, BEGIN) == "First?"
        clock.advance(61)
        assert turn(graph, too_late) == "Second?"
        assert turn(graph, Command(resume="for the second")) == ["silence", "for the second"]


def test_answers_keep_their_places_through_continue_as_new():
    @flow
    def collect(answers=()):
        if len(answers) < 3:
            continue_as_new((*answers, interrupt(len(answers))))
        return list(answers)

    graph = graph_of(lambda state: {"value": collect()})
    inputs = [BEGIN, *(Command(resume=answer) for answer in "abc")]
    assert [turn(graph, each) for each in inputs] == [0, 1, 2, ["a", "b", "c"]]


async def test_flows_that_overlap_in_a_node_may_not_ask():
    @flow
    async def ask(question):
        return interrupt(question)

    async def node(state):
        both = ask.ainvoke("a"), ask.ainvoke("b")
        errors = await asyncio.gather(*both, return_exceptions=True)
        return {"value": [isinstance(error, UsageError) for error in errors]}

    assert await graph_of(node).ainvoke(BEGIN, CONFIG) == {"value": [True, True]}


async def test_equal_calls_from_several_coroutines_of_a_node_each_run():
    numbers = iter(range(9))

    @flow
    async def count(_):
        return await task(numbers.__next__, name="next")()

    async def node(state):
        first = await asyncio.create_task(count.ainvoke("x"))
        return {"value": [first, *await asyncio.gather(count.ainvoke("x"), count.ainvoke("x"))]}

    assert sorted((await graph_of(node).ainvoke(BEGIN, CONFIG))["value"]) == [0, 1, 2]


def test_a_node_that_is_retried_finds_its_finished_flow_and_leaves_nothing_behind():
    ran, faults = [], [ConnectionError]
    work = flow(lambda: ran.append("work"))

    def node(state):
        work()
        if faults:
            raise faults.pop()

    graph_of(node, retry_policy=RetryPolicy(initial_interval=0, jitter=False)).invoke(BEGIN, CONFIG)
    assert (ran, faults) == (["work"], [])
    gc.collect()
    assert not embedding._executions


def test_a_graph_does_not_go_on_while_its_flow_sleeps():
    nap = flow(lambda state: sleep(3600) or {"value": "rested"})
    graph = graph_of(lambda state: nap.invoke(state))
    with FakeClock() as clock:
        with pytest.raises(RunPaused, match="invoke the graph with None"):
            turn(graph, BEGIN)
        clock.advance(3601)
        assert turn(graph, None) == "rested"


def test_a_worker_goes_on_with_the_config_that_began_the_run():
    greet = flow(lambda _, config: (config["configurable"].get("user"), interrupt("Ready?")))
    greet.invoke("hi", {"configurable": {"thread_id": "1", "user": "ann"}})
    greet.thread("1").answer(True)
    Worker(greet).run(until_idle=True)
    assert greet.thread("1").outcome().value == ("ann", True)


def test_redo_runs_a_cached_task_and_replaces_its_entry():
    numbers = iter(range(9))

    @task(cache_policy=CachePolicy())
    def fetch():
        return next(numbers)

    report = entrypoint(checkpointer=InMemorySaver(), cache=InMemoryCache())(
        lambda: fetch().result()
    )
    thread = report.thread("1")
    assert thread.run().value == 0
    thread.redo("fetch")
    assert (thread.resume().value, report.thread("2").run().value) == (1, 1)


@pytest.mark.parametrize("effect", ["run", "enqueue", "put"])
def test_a_check_lets_no_flow_write_elsewhere(effect):
    ran, store = [], InMemoryStore()
    child = flow(lambda: task(ran.append)("charged").result())

    @flow
    def parent():
        task(abs)(1).result()
        interrupt("Go on?")
        if effect == "put":
            store.put(("notes",), "key", {})
        else:
            getattr(child.thread("child"), effect)()

    parent.thread("1").run()
    parent.thread("1").answer(True)
    assert [finding.verdict for finding in check_runs(parent)] == ["ok"]
    assert (ran, child.threads(), store.search(())) == ([], [], [])
