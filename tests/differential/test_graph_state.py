"""A graph's pauses, states, history and edits, on both libraries."""

import itertools
import operator
import threading
from typing import Annotated

import pytest

from tests.differential.graphs import (
    END,
    THREAD,
    asks,
    before,
    brief,
    build,
    history,
    outline,
    questions,
    saved,
)
from tests.differential.harness import on, raised, same


def counting(lib, **options):
    """Each run of a node logs a new number."""
    count = itertools.count()
    nodes = {name: lambda state, name=name: {"log": [f"{name}{next(count)}"]} for name in "abc"}
    return saved(lib, build(lib, "^>a a>b b>c", **nodes), **options)


def asking(lib):
    return saved(lib, build(lib, "^>a a>b b>c", b=asks(lib, "?")))


@same
def test_an_unknown_thread(lib):
    graph = counting(lib)
    return (
        graph.get_state(THREAD),
        history(graph),
        type(raised(graph.invoke, None, THREAD)).__name__,
    )


@same
def test_the_whole_history_of_two_runs(lib):
    graph = counting(lib)
    return [graph.invoke({"n": n}, THREAD) for n in (1, 2)], history(graph)


@same
def test_the_whole_history_of_a_fan_out(lib):
    builder = build(lib, "^>a a>b w>$").add_conditional_edges(
        "a", lambda s: [lib.Send("w", {})] * 2
    )
    graph = saved(lib, builder)
    return graph.invoke({}, THREAD), history(graph)


@same
def test_history_is_narrowed(lib):
    graph = counting(lib)
    graph.invoke({}, THREAD)
    middle = before(graph, "b")
    options = {"limit": 2}, {"before": middle}, {"filter": {"source": "input"}}
    return [list(map(brief, history(graph, **each))) for each in options], graph.get_state(middle)


@same
def test_continuing_a_finished_run_does_nothing(lib):
    graph = counting(lib)
    return graph.invoke({}, THREAD), graph.invoke(None, THREAD), outline(graph)


@same
def test_the_whole_state_of_a_pause(lib):
    graph = asking(lib)
    paused = graph.invoke({}, THREAD), graph.get_state(THREAD), graph.invoke(None, THREAD)
    return paused, graph.invoke(lib.Command(resume="!"), THREAD), outline(graph)


@same
@pytest.mark.parametrize(
    ("schema", "update"), [(Annotated[list, operator.add], [1]), (dict, {"n": 1})]
)
def test_the_results_of_tasks_where_the_state_has_no_keys(lib, schema, update):
    builder = lib.StateGraph(schema).add_node("a", lambda state: update)
    graph = saved(lib, builder.set_entry_point("a"))
    graph.invoke(update, THREAD)
    results = [[task.result for task in each.tasks] for each in graph.get_state_history(THREAD)]
    stored = list(graph.checkpointer.list(THREAD))[1].pending_writes
    return results, [write[1:] for write in stored]


@same
def test_two_questions_in_one_node(lib):
    node = {"a": lambda state: {"log": [lib.interrupt(1), lib.interrupt(2)]}}
    graph = saved(lib, build(lib, "^>a", **node))
    results = [
        graph.invoke(given, THREAD) for given in ({}, *(lib.Command(resume=x) for x in "xy"))
    ]
    return [(result["log"], questions(result)) for result in results]


@same
def test_a_pause_beside_a_finished_node(lib):
    graph = saved(lib, build(lib, "^>a ^>b a+b>c", a=asks(lib, "?")))
    paused = graph.invoke({}, THREAD), graph.get_state(THREAD)
    return paused, graph.invoke(lib.Command(resume="!"), THREAD), outline(graph)


@same
def test_parallel_questions_are_answered_by_id(lib):
    graph = saved(lib, build(lib, "^>a ^>b a+b>c", a=asks(lib, "a?"), b=asks(lib, "b?")))
    ids = {each.value: each.id for each in graph.invoke({}, THREAD)["__interrupt__"]}
    raised(graph.invoke, lib.Command(resume="which?"), THREAD)
    half = graph.invoke(lib.Command(resume={ids["b?"]: "B"}), THREAD)
    return half, graph.invoke(lib.Command(resume={ids["a?"]: "A"}), THREAD)


@same
def test_a_router_is_not_asked_again(lib):
    routes = iter("bc")
    builder = build(lib, "^>a b>d c>d", d=asks(lib, "?"))
    graph = saved(lib, builder.add_conditional_edges("a", lambda state: next(routes)))
    graph.invoke({}, THREAD)
    return graph.invoke(lib.Command(resume="!"), THREAD), outline(graph), list(routes)


@pytest.mark.parametrize("edited", ["^>z z>a a>y y>b b>c", "^>b"])
@same
def test_a_paused_run_outlives_an_edit_of_the_graph(lib, edited):
    saver = lib.InMemorySaver()
    old, new = (build(lib, edges, b=asks(lib, "?")).compile(saver) for edges in ("^>a a>b", edited))
    old.invoke({}, THREAD)
    return new.invoke(lib.Command(resume="!"), THREAD)


@same
def test_new_input_drops_an_update_that_the_reducer_refused(lib):
    updates = iter([5, ["right"]])
    graph = saved(lib, build(lib, "^>a a>b", b=lambda state: {"log": next(updates)}))
    return type(raised(graph.invoke, {}, THREAD)).__name__, graph.invoke({"n": 1}, THREAD)


@same
def test_changing_a_result_leaves_the_thread_alone(lib):
    graph = saved(lib, build(lib, "^>a"))
    graph.invoke({"log": [{"k": 1}]}, THREAD)["log"][0].clear()
    graph.get_state(THREAD).values["log"].clear()
    return graph.invoke({}, THREAD)


@same
def test_with_no_checkpointer_the_state_may_hold_anything(lib):
    lock = threading.Lock()
    return build(lib, "^>a a>b", a=lambda state: {"n": lock}).compile().invoke({})["n"] is lock


@same
def test_an_answer_with_an_update(lib):
    node = {"b": lambda state: {"log": [lib.interrupt("?"), state["n"]]}}
    graph = saved(lib, build(lib, "^>a a>b", **node))
    graph.invoke({"n": 1}, THREAD)
    return graph.invoke(lib.Command(resume="!", update={"n": 2, "log": ["edit"]}), THREAD)


@same
def test_a_command_as_input(lib):
    graph = counting(lib)
    graph.invoke({}, THREAD)
    return graph.invoke(lib.Command(update={"n": 2}, goto="c"), THREAD)


@same
def test_new_input_supersedes_a_pause(lib):
    graph = asking(lib)
    results = [graph.invoke(given, THREAD) for given in ({"n": 1}, {"n": 2}, lib.Command(resume=3))]
    return results, outline(graph)


@pytest.mark.parametrize(
    "options",
    [
        {"interrupt_before": ["a", "c"]},
        {"interrupt_after": ["a", "c"]},
        {"interrupt_after": ["a"], "interrupt_before": ["b"]},
        {"interrupt_before": "*"},
    ],
    ids=str,
)
@same
def test_breakpoints(lib, options):
    graph = counting(lib, **options)
    inputs = {"n": 1}, None, None, None
    stops = [(graph.invoke(given, THREAD), graph.get_state(THREAD).next) for given in inputs]
    return stops, outline(graph)


@same
def test_the_whole_state_of_a_breakpoint(lib):
    graph = counting(lib, interrupt_before=["b"])
    return list(graph.stream({}, THREAD)), graph.get_state(THREAD), list(graph.stream(None, THREAD))


@same
def test_a_breakpoint_for_one_call(lib):
    graph = counting(lib)
    return graph.invoke({}, THREAD, interrupt_before=["b"]), graph.invoke(None, THREAD)


@same
def test_an_edit_at_a_breakpoint(lib):
    graph = counting(lib, interrupt_before=["b"])
    graph.invoke({}, THREAD)
    config = graph.update_state(THREAD, {"log": ["edit"], "n": 1})
    return brief(graph.get_state(config)), graph.invoke(None, THREAD), outline(graph)


@same
def test_an_edit_stands_in_for_a_paused_node(lib):
    graph = asking(lib)
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"log": ["by hand"]}, as_node="b")
    return brief(graph.get_state(THREAD)), graph.invoke(None, THREAD)


@same
def test_an_edit_and_then_an_answer(lib):
    graph = asking(lib)
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"n": 7})
    return brief(graph.get_state(THREAD)), graph.invoke(lib.Command(resume="!"), THREAD)


@pytest.mark.parametrize("as_node", [None, "a", "c", "__start__"])
@same
def test_an_edit_of_a_finished_run(lib, as_node):
    graph = counting(lib)
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"log": ["edit"]}, as_node=as_node)
    return graph.invoke(None, THREAD), outline(graph)


@pytest.mark.parametrize("as_node", [None, "a"])
@same
def test_an_edit_of_a_new_thread(lib, as_node):
    graph = counting(lib)
    graph.update_state(THREAD, {"log": ["seed"]}, as_node=as_node)
    return brief(graph.get_state(THREAD)), graph.invoke(None, THREAD)


@same
def test_an_edit_as_the_end_drops_what_was_next(lib):
    graph = counting(lib, interrupt_before=["b"])
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, None, as_node=END)
    return brief(graph.get_state(THREAD)), graph.invoke(None, THREAD)


@same
def test_an_edit_must_know_its_node(lib):
    graph = saved(lib, build(lib, "^>a ^>b"))
    graph.invoke({}, THREAD)
    errors = [raised(graph.update_state, THREAD, {"n": 1}, as_node=n) for n in (None, "ghost")]
    return [isinstance(error, lib.InvalidUpdateError) for error in errors]


@same
def test_replay_from_a_checkpoint(lib):
    graph = counting(lib)
    graph.invoke({}, THREAD)
    return graph.invoke(None, before(graph, "b")), graph.invoke({}, THREAD), outline(graph)


@same
def test_replay_asks_again(lib):
    graph = asking(lib)
    graph.invoke({}, THREAD)
    graph.invoke(lib.Command(resume="first"), THREAD)
    again = questions(graph.invoke(None, before(graph, "b")))
    return again, graph.invoke(lib.Command(resume="second"), THREAD)


@same
def test_new_input_at_an_earlier_checkpoint(lib):
    graph = counting(lib)
    graph.invoke({}, THREAD)
    return graph.invoke({"log": ["in"]}, before(graph, "b")), outline(graph)


@same
def test_a_fork_is_routed_afresh(lib):
    builder = build(lib, "^>a b>$ c>$").add_conditional_edges("a", lambda state: "bc"[state["n"]])
    graph = saved(lib, builder)
    graph.invoke({"n": 0}, THREAD)
    last, origin = graph.get_state(THREAD).config, before(graph, "b")
    fork = graph.update_state(origin, {"n": 1})
    linked = graph.get_state(fork).parent_config == origin
    return graph.invoke(None, fork), linked, graph.get_state(last).values, outline(graph)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@same
def test_another_graph_object_continues_from_sqlite(lib, tmp_path, durability):
    def call(given):
        with lib.SqliteSaver.from_conn_string(str(tmp_path / "runs.db")) as saver:
            graph = build(lib, "^>a a>b", b=asks(lib, "?")).compile(checkpointer=saver)
            return graph.invoke(given, on(1), durability=durability), brief(graph.get_state(on(1)))

    return [call(given) for given in ({}, lib.Command(resume="!"), {"n": 1})]
