"""After a failure anywhere in a superstep, continuing does only what is left."""

from typing import Annotated, TypedDict

import pytest

from flowfn import Command, InMemorySaver, ReplayMismatch, UsageError, check_runs, interrupt
from flowfn.graph import GraphRecursionError, InvalidGraphError, InvalidUpdateError
from tests.graph.support import THREAD, as_async, fails_once, wired

either = pytest.mark.parametrize("kind", [lambda f: f, as_async], ids=["sync", "async"])


def asks(state):
    return {"log": [interrupt("?")]}


@either
def test_a_node_fails(saver, kind):
    calls = []
    graph = wired("^>a ^>b a+b>c", calls, b=kind(fails_once({"log": ["b"]}))).compile(saver)
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert graph.get_state(THREAD).next == ("b",)
    assert graph.invoke(None, THREAD) == {"log": ["a", "b", "c"]}
    assert calls == ["a", "c"]


@either
def test_a_node_fails_while_another_waits(kind):
    builder = wired("^>a ^>b", a=kind(asks), b=kind(fails_once({"log": ["b"]})))
    graph = builder.compile(InMemorySaver())
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD)["log"] == ["b"]
    assert graph.invoke(Command(resume="a"), THREAD) == {"log": ["a", "b"]}


@either
@pytest.mark.parametrize("source", ["a", "__start__"])
def test_a_router_fails(kind, source):
    calls = []
    builder = wired("^>a ^>z b>c", calls).add_conditional_edges(source, kind(fails_once("b")))
    graph = builder.compile(InMemorySaver())
    with pytest.raises(ConnectionError):
        graph.invoke({"n": 1}, THREAD)
    assert graph.get_state(THREAD).next == (source,)
    result = graph.invoke(None, THREAD)
    assert (sorted(result["log"]), result["n"]) == (sorted(calls), 1) == (list("abcz"), 1)


def test_a_reducer_fails():
    calls, add = [], fails_once(None)

    class State(TypedDict):
        log: Annotated[list, lambda old, new: add() or old + new]

    graph = wired("^>a a>b", calls, State).compile(InMemorySaver())
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert graph.get_state(THREAD)[:2] == ({"log": []}, ("a",))
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}
    assert calls == ["a", "b"]
    assert [each.next for each in graph.get_state_history(THREAD)][:3] == [(), ("b",), ("a",)]


def test_a_conflict_is_settled_by_an_edit():
    builder = wired("^>a ^>b b>c", a=lambda s: {"n": 1}, b=lambda s: {"n": 2})
    graph = builder.compile(InMemorySaver())
    with pytest.raises(InvalidUpdateError, match="'a' and 'b' both set the key 'n'"):
        graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"n": 3}, as_node="b")
    assert graph.invoke(None, THREAD) == {"log": ["c"], "n": 3}


def test_a_failed_edit_leaves_the_run_waiting():
    builder = wired("^>a a>b", b=asks)
    builder.add_conditional_edges("a", lambda state: "ghost" if state.get("n") else [])
    graph = builder.compile(InMemorySaver())
    graph.invoke({}, THREAD)
    with pytest.raises(InvalidGraphError, match="after 'a' leads to 'ghost'"):
        graph.update_state(THREAD, {"n": 1})
    assert graph.invoke(Command(resume="b"), THREAD) == {"log": ["a", "b"]}


def test_the_recursion_limit_counts_anew_in_each_call():
    calls = []
    graph = wired("^>a a>b b>c c>d", calls).compile(InMemorySaver())
    with pytest.raises(GraphRecursionError):
        graph.invoke({}, {**THREAD, "recursion_limit": 2})
    assert graph.invoke(None, {**THREAD, "recursion_limit": 2}) == {"log": calls}
    assert calls == list("abcd")


def test_a_node_that_a_run_waits_in_is_removed():
    saver = InMemorySaver()
    old, new = wired("^>a a>b", b=asks).compile(saver), wired("^>a a>c").compile(saver)
    old.invoke({}, THREAD)
    assert [each.verdict for each in check_runs(old)] == ["unchecked"]
    assert "no longer has" in str(check_runs(new))
    with pytest.raises(ReplayMismatch, match="node 'b' next"):
        new.invoke(Command(resume="yes"), THREAD)
    assert old.invoke(None, THREAD) == {"log": ["a", "yes"]}


def test_bad_input_leaves_the_run_waiting():
    graph = wired("^>a", a=asks).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    with pytest.raises(InvalidUpdateError, match="The input is 'yes'"):
        graph.invoke("yes", THREAD)
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["yes"]}


def test_an_answer_is_not_taken_for_input():
    with pytest.raises(UsageError, match="resume"):
        wired("^>a").compile(InMemorySaver()).thread("t").start(Command(resume="yes"))


def test_a_generator_is_no_node():
    def chatty(state):
        yield {}

    with pytest.raises(UsageError, match=r"^A node cannot be the generator chatty\(\)"):
        wired("^>a", []).add_node(chatty)


def test_a_graph_is_shown_by_its_name():
    assert repr(wired("^>a", []).compile(name="orders")) == "<graph orders>"
