"""Editing a subgraph, going back into one, and edits that are refused."""

import threading
from typing import Annotated, TypedDict

import pytest

from flowfn import (
    Command,
    InMemorySaver,
    InterruptClosed,
    InvalidAnswer,
    SerializationError,
    UsageError,
    interrupt,
)
from flowfn.graph import InvalidUpdateError, StateUpdate
from tests.graph.support import THREAD, as_async, fails_once, wired


def ask(state):
    return {"log": [interrupt("?")]}


def nested(saver, edges="^>sub", calls=None, **actions):
    inner = wired("^>x x>y y>z", calls, **{"y": ask, **actions}).compile()
    return wired(edges, sub=inner, other=inner).compile(saver)


def at(namespace):
    return {"configurable": {"thread_id": "t", "checkpoint_ns": namespace}}


def inner_config(graph):
    return graph.get_state(THREAD, subgraphs=True).tasks[0].state.config


@pytest.mark.parametrize("action", [ask, as_async(ask)])
def test_an_answer_at_an_earlier_checkpoint_of_a_subgraph_branches(saver, action):
    graph = nested(saver, calls=(calls := []), y=action)
    graph.invoke({}, THREAD)
    config = inner_config(graph)
    graph.invoke(Command(resume="old"), THREAD)
    assert graph.invoke(Command(resume="new"), config) == {"log": ["x", "new", "z"]}
    assert calls == ["x", "z", "z"]
    assert graph.get_state(config).tasks[0].result == {"log": ["old"]}


def test_an_edit_withdraws_the_question_and_runs_nothing(saver):
    graph = nested(saver, calls=(calls := []))
    (asked,) = graph.invoke({}, THREAD)["__interrupt__"]
    graph.update_state(inner_config(graph), {"log": ["edit"]}, "y")
    assert (calls, graph.thread("t").outcome().status) == (["x"], "paused")
    with pytest.raises(InterruptClosed):
        graph.invoke(Command(resume={asked.id: "late"}), THREAD)
    assert graph.thread("t").resume().value == {"log": ["x", "edit", "z"]}


def test_parallel_subgraphs_are_edited_one_after_the_other():
    graph = nested(InMemorySaver(), "^>sub ^>other")
    graph.invoke({}, THREAD)
    for task in graph.get_state(THREAD).tasks:
        graph.update_state(task.state, {"log": [task.name]}, "y")
    assert graph.invoke(None, THREAD) == {"log": ["x", "other", "z", "x", "sub", "z"]}


def test_a_bare_answer_after_an_edit_does_not_go_to_another_subgraph():
    graph = nested(InMemorySaver(), "^>sub ^>other")
    graph.invoke({}, THREAD)
    graph.update_state(inner_config(graph), {"n": 1})
    with pytest.raises(InvalidAnswer):
        graph.invoke(Command(resume="whose?"), THREAD)


def test_an_edit_leads_past_a_subgraphs_failed_node():
    graph = nested(InMemorySaver(), y=fails_once({"log": ["retried"]}))
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    graph.update_state(inner_config(graph), {"log": ["by hand"]}, "y")
    assert graph.invoke(None, THREAD) == {"log": ["x", "by hand", "z"]}


def test_each_checkpoint_of_a_finished_subgraph_can_be_gone_on_from():
    graph = nested(InMemorySaver(), calls=(calls := []), y=None)
    graph.invoke({}, THREAD)
    ran = []
    for each in list(graph.get_state_history(at("sub"))):
        calls.clear()
        assert graph.invoke(None, each.config) == {"log": ["x", "y", "z"]}
        ran.append("".join(calls))
    assert ran == ["", "z", "yz", "xyz", "xyz"]


def test_a_subgraph_that_remembers_shows_and_keeps_its_whole_state():
    inner = wired("^>x x>y", y=ask).compile(checkpointer=True)

    def call(state):
        return {"n": len(inner.invoke({})["log"])}

    graph = wired("^>sub", sub=call).compile(InMemorySaver())
    for given in ({}, Command(resume="one"), {}):
        graph.invoke(given, THREAD)
    edited = graph.update_state(inner_config(graph), {"log": ["edit"]})
    assert graph.get_state(edited).values == {"log": ["x", "one", "x", "edit"]}
    assert graph.invoke(Command(resume="two"), THREAD)["n"] == 5


def test_wrong_calls_with_a_subgraphs_config_change_nothing():
    graph = nested(InMemorySaver())
    graph.invoke({}, THREAD)
    config, before = inner_config(graph), graph.get_state(THREAD, subgraphs=True)
    with pytest.raises(UsageError, match="pass None or Command"):
        graph.invoke({"n": 1}, config)
    with pytest.raises(InvalidUpdateError, match="'sub' is no node"):
        graph.update_state(config, {}, "sub")
    with pytest.raises(UsageError, match="nowhere"):
        graph.update_state(at("nowhere"), {})
    assert graph.get_state(THREAD, subgraphs=True) == before


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ([StateUpdate({}, "nowhere")], InvalidUpdateError),
        ([StateUpdate({"n": 1}, "a"), StateUpdate({"n": 2}, "b")], InvalidUpdateError),
        ([StateUpdate({}), StateUpdate({})], InvalidUpdateError),
        ([StateUpdate({"n": threading.Lock()}, "a")], SerializationError),
        ([{"n": 1}], UsageError),
        ([], ValueError),
    ],
)
def test_a_bad_superstep_stores_none_of_those_before_it(last, error):
    graph = wired("^>a a>b").compile(InMemorySaver())
    with pytest.raises(error):
        graph.bulk_update_state(THREAD, [[StateUpdate({"n": 0}, "a")], last])
    assert graph.checkpointer.get(THREAD) is None


def test_a_copy_of_the_first_checkpoint_waits():
    graph = wired("^>a", calls := []).compile(InMemorySaver())
    graph.invoke({"n": 1}, THREAD)
    copy = graph.update_state(list(graph.get_state_history(THREAD))[-1].config, None, "__copy__")
    assert calls == ["a"]
    assert graph.invoke(None, copy) == {"log": ["a"], "n": 1}


def test_a_subgraph_that_its_node_does_not_name_is_read_with_its_own_reducers(saver):
    class Inner(TypedDict):
        log: list
        n: Annotated[int, lambda old, new: old + new]

    def write(state):
        return {"log": ["x"], "n": 2}

    graphs = {"inner": wired("^>x x>y", schema=Inner, x=write, y=ask).compile()}
    graph = wired("^>a", a=lambda _: graphs["inner"].invoke({"log": ["in"], "n": 1})).compile(saver)
    graph.invoke({}, THREAD)
    inner = graph.get_state(THREAD, subgraphs=True).tasks[0].state
    assert (inner.values, inner.next) == ({"log": ["x"], "n": 3}, ("y",))
