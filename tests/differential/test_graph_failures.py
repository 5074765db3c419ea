"""A graph's error handlers, and subgraphs that remember or stop, on both libraries."""

import itertools

import pytest

from tests.differential.graphs import THREAD, asks, build, logs, outline, saved
from tests.differential.harness import same


@same
def test_a_handler_stands_in_for_its_node_but_not_for_its_edges(lib):
    failing = (lambda state: 1 / 0, {"error_handler": logs("handled")})
    graph = saved(lib, build(lib, "^>a a>b", a=failing))
    return list(graph.stream({"n": 1}, THREAD)), outline(graph)


@same
def test_a_subgraph_remembers(lib):
    inner = build(lib, "^>x x>y", y=asks(lib, "?")).compile(checkpointer=True)
    graph = saved(lib, build(lib, "^>a", a=lambda state: {"log": [inner.invoke({"n": 1})]}))
    for given in ({"n": 1}, lib.Command(resume="one"), {"n": 2}):
        graph.invoke(given, THREAD)
    return graph.invoke(lib.Command(resume="two"), THREAD)


@same
def test_a_subgraphs_input_is_worded_anew(lib):
    inner, words = build(lib, "^>x", x=asks(lib, "?")).compile(), itertools.count()
    graph = saved(lib, build(lib, "^>a", a=lambda state: inner.invoke({"log": [next(words)]})))
    graph.invoke({"n": 1}, THREAD)
    return graph.invoke(lib.Command(resume="!"), THREAD)


@same
def test_only_the_outer_graph_tells_of_a_breakpoint(lib):
    inner = build(lib, "^>x x>y").compile(interrupt_before=["y"])
    graph = saved(lib, build(lib, "^>a", a=inner))
    return [(len(at), chunk) for at, chunk in graph.stream({"n": 1}, THREAD, subgraphs=True)]


@same
def test_the_errors_of_a_wrong_call(lib):
    graph = saved(lib, build(lib, "^>a ^>b", a=asks(lib, "a?"), b=asks(lib, "b?")))
    with pytest.raises(ValueError, match="thread_id"):
        graph.invoke({"n": 1})
    graph.invoke({"n": 1}, THREAD)
    with pytest.raises(RuntimeError):
        graph.invoke(lib.Command(resume="!"), THREAD)
    return repr(lib.Command(goto="a"))


@same
def test_each_try_knows_when_the_first_began(lib):
    seen = []

    def flaky(state, runtime):
        seen.append(runtime.execution_info)
        return {"n": 1 // (len(seen) - 1)}

    retry = lib.RetryPolicy(initial_interval=0.001, jitter=False, retry_on=ZeroDivisionError)
    build(lib, "^>a", a=(flaky, {"retry_policy": retry})).compile().invoke({"n": 0})
    (began,) = {each.node_first_attempt_time for each in seen}
    return type(began).__name__, [(each.node_attempt, each.checkpoint_ns[:2]) for each in seen]
