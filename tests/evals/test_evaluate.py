import asyncio
import operator
import os
import signal
import sys
import threading
import types
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage

from flowfn import (
    CachePolicy,
    FlowWarning,
    InMemoryCache,
    InMemorySaver,
    Limit,
    RunPaused,
    SqliteSaver,
    UsageError,
    Worker,
    entrypoint,
    get_runtime,
    interrupt,
    sleep,
    task,
)
from flowfn._checking.runs import check_runs
from flowfn._savers.questions import open_questions
from flowfn.agents import ScriptedModel, create_agent, create_react_agent
from flowfn.evals import Case, aevaluate, evaluate, evaluations, recorded_cases
from flowfn.graph import START, StateGraph


def exact(output, expected):
    return output == expected


@task
def double(n):
    return 2 * n


@entrypoint
def doubling(n):
    return double(n).result()


@entrypoint
async def doubling_async(n):
    return await double(n)


def outputs(report):
    return [result.output for result in report.results]


def read(saver, look):
    return saver._saver.read(look, may_block=True).result()


@pytest.fixture(params=["sync", "async"])
def run(request):
    """`evaluate` or `aevaluate`, in memory unless it is told otherwise."""

    def call(*args, **options):
        options.setdefault("checkpointer", InMemorySaver())
        if request.param == "sync":
            return evaluate(*args, **options)
        return asyncio.run(aevaluate(*args, **options))

    return call


@pytest.mark.parametrize("flow", [doubling, doubling_async])
def test_each_case_is_run_scored_and_stored(run, flow, saver):
    cases = [Case(1, 2, "one"), Case(2, 5, "two")]
    report = run(flow, cases, [exact], repetitions=2, name="first", checkpointer=saver)
    assert [(x.id, x.repetition, x.output, x.scores["exact"]) for x in report.results] == [
        ("one", 0, 2, True),
        ("one", 1, 2, True),
        ("two", 0, 4, False),
        ("two", 1, 4, False),
    ]
    [stored] = evaluations(saver)
    assert (stored.flow, stored.name, stored.status) == (flow.name, "first", "done")
    assert (stored.total, stored.counts, stored.means) == (4, {"ok": 4}, report.means)
    assert stored.report() == report
    runs = [read(saver, lambda t, x=x: t.current_run(x.thread_id)) for x in report.results]
    assert [each.uid for each in runs] == [x.run_id for x in report.results]
    assert len({each.thread for each in runs}) == 4


def test_a_stored_report_loads_no_value(tmp_path):
    path = tmp_path / "runs.db"
    evaluate(lambda n: Order(n), [Case(1)], checkpointer=SqliteSaver(path, secret="not shared"))
    assert outputs(evaluations(path)[0].report()) == [{"total": 1}]


def test_a_finished_evaluation_is_made_anew_and_uses_no_cache(run):
    factor, saver = [2], InMemorySaver()
    scale = task(lambda n: n * factor[0], cache_policy=CachePolicy())
    flow = entrypoint(lambda n: scale(n).result(), cache=InMemoryCache())
    assert flow(1) == 2
    for factor[0] in (3, 4):
        assert outputs(run(flow, [Case(1)], checkpointer=saver)) == factor
    assert [outputs(each.report()) for each in evaluations(saver)] == [[4], [3]]
    assert len(evaluations(saver, limit=1)) == 1
    assert evaluations(saver, flow="other") == []
    assert flow(1) == 2


def test_a_case_that_fails_or_pauses_spoils_only_itself(run):
    failures = []

    @entrypoint(on_failure=failures.append)
    def flow(kind):
        if kind == "sleep":
            sleep(86_400)
        if kind == "unstorable":
            return (x for x in "ab")
        return interrupt("sure?") if kind == "ask" else 1 / len(kind)

    kinds = ["", "ask", "sleep", "unstorable", "ok"]
    report = run(flow, list(map(Case, kinds)), [lambda output: output])
    statuses = [x.status for x in report.results]
    assert statuses == ["failed", "paused", "paused", "failed", "ok"]
    assert report.results[0].error.startswith("ZeroDivisionError")
    assert "sure?" in report.results[1].error
    assert all(x.run_id for x in report.results)
    assert failures == []


def test_a_case_scripts_its_answers(run):
    @entrypoint
    def flow(_):
        return [interrupt("a", key="a"), interrupt("b", key="b", response_schema=int)]

    scripts = [[1, 2], {"b": 4, "a": 3}, [1], [1, "no number"]]
    report = run(flow, [Case(0, metadata={"answers": each}) for each in scripts])
    assert [x.status for x in report.results] == ["ok", "ok", "paused", "failed"]
    assert outputs(report)[:2] == [[1, 2], [3, 4]]


def interrupted(saver):
    """A flow and its calls, once Ctrl-C has cut its evaluation short at the third case."""
    calls = []

    @task(inline=True)
    def work(n):
        calls.append(n)
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        return n

    flow, cases = entrypoint(lambda n: work(n), checkpointer=saver), list(map(Case, range(4)))
    with pytest.raises(KeyboardInterrupt):
        evaluate(flow, cases, concurrency=1)
    return flow, cases, calls


def test_an_unfinished_evaluation_goes_on(saver, caplog):
    flow, cases, calls = interrupted(saver)
    assert outputs(evaluations(saver)[0].report()) == [0, 1]
    assert check_runs(flow, others=True) == []
    Worker(flow).run(until_idle=True)
    assert calls == [0, 1, 2]
    assert outputs(evaluate(flow, cases)) == [0, 1, 2, 3]
    assert "unfinished evaluation" in caplog.text
    assert sorted(calls) == [0, 1, 2, 2, 3]
    assert len(evaluations(saver)) == 1


def test_other_cases_or_resume_false_begin_anew():
    flow, cases, calls = interrupted(saver := InMemorySaver())
    assert outputs(evaluate(flow, [Case(9), *cases[1:]])) == [9, 1, 2, 3]
    calls[:] = [None]
    evaluate(flow, cases, resume=False)
    assert sorted(calls[1:]) == [0, 1, 2, 3]
    assert [each.status for each in evaluations(saver)] == ["done", "done", "cancelled"]


def test_going_on_after_an_edit_warns(tmp_path, monkeypatch):
    flow, cases, _ = interrupted(InMemorySaver())
    module = types.ModuleType("prompts")
    module.__file__ = str(file := tmp_path / "prompts.py")
    file.touch()
    os.utime(file, (2**32, 2**32))
    monkeypatch.setitem(sys.modules, "prompts", module)
    with pytest.warns(FlowWarning, match="prompts.py has changed.*resume=False"):
        evaluate(flow, cases)


def test_a_cancelled_aevaluate_goes_on():
    began, saver = [], InMemorySaver()

    async def main():
        arrived = asyncio.Event()

        @entrypoint(checkpointer=saver)
        async def flow(n):
            began.append(n)
            if began == [0, 1]:
                arrived.set()
                await asyncio.Event().wait()
            return n

        cases = [Case(0), Case(1)]
        first = asyncio.ensure_future(aevaluate(flow, cases, concurrency=1))
        await arrived.wait()
        first.cancel()
        await asyncio.wait([first])
        return await aevaluate(flow, cases)

    assert outputs(asyncio.run(main())) == [0, 1]
    assert began == [0, 1, 1]


def test_cases_and_their_children_pass_for_no_real_runs(run):
    production, failures = InMemorySaver(), []

    @entrypoint(checkpointer=production, on_failure=failures.append)
    def child(n):
        return interrupt("sure?") if n == 2 else 1 / n

    @entrypoint(checkpointer=production)
    def parent(n):
        return child.spawn(n).result()

    for saver in (production, InMemorySaver()):
        report = run(parent, [Case(0), Case(1), Case(2)], checkpointer=saver)
        assert [x.status for x in report.results] == ["failed", "ok", "paused"]
    assert parent.threads() == child.threads() == failures == []
    assert recorded_cases(parent) == recorded_cases(child) == []
    assert read(production, lambda tables: open_questions(tables, 0)) == []


def test_concurrency_is_reached_and_kept(run):
    barrier, inside, most = threading.Barrier(3, timeout=30), [], []

    @entrypoint
    def flow(n):
        inside.append(n)
        barrier.wait()
        most.append(len(inside))
        barrier.wait()
        inside.remove(n)

    assert run(flow, list(map(Case, range(6))), concurrency=3).counts == {"ok": 6}
    assert max(most) == 3


def test_cases_wait_for_a_limit(run):
    limited = task(lambda n: n, limit=Limit("api", concurrency=1))
    flow = entrypoint(lambda n: limited(n).result())
    assert outputs(run(flow, list(map(Case, range(4))))) == [0, 1, 2, 3]


def test_async_cases_and_scorers_share_one_loop():
    loops = set()

    @entrypoint
    async def flow(n):
        loops.add(asyncio.get_running_loop())

    async def scorer():
        loops.add(asyncio.get_running_loop())
        return True

    evaluate(flow, [Case(1), Case(2)], [scorer])
    assert len(loops) == 1


def test_a_scorer_may_ask_a_person():
    @task
    def person(output):
        return interrupt(output)

    saver = InMemorySaver()
    with pytest.raises(RunPaused, match="A scorer waits") as caught:
        evaluate(doubling, [Case(1)], [person], checkpointer=saver)
    own = entrypoint(lambda: None, name="flowfn.evaluate", checkpointer=saver)
    own.thread(caught.value.outcome.thread_id).answer(0.5)
    report = evaluate(doubling, [Case(1)], [person], checkpointer=saver)
    assert report.results[0].scores == {"person": 0.5}


@dataclass
class Order:
    total: int


class Shop:
    rate = 2

    @entrypoint
    def price(self, order: Order, count: int = 1):
        order.total *= self.rate
        return order.total * count + get_runtime().context


def test_inputs_become_arguments(run):
    inputs = [Order(1), {"order": Order(2)}, {"order": Order(3), "count": 10}]
    report = run(Shop().price, list(map(Case, inputs)), repetitions=2, context=100)
    assert outputs(report) == [102, 102, 104, 104, 160, 160]
    assert inputs[0] == Order(1)
    assert outputs(run(entrypoint(lambda a, b: a - b), [Case((3, 1))])) == [2]


class Log(TypedDict):
    input: Annotated[list, operator.add]


def graph(saver=None):
    builder = StateGraph(Log).add_node("add", lambda state: {"input": ["seen"]})
    return builder.add_edge(START, "add").compile(checkpointer=saver)


def test_the_cases_of_a_graph_share_no_state(run):
    def path(steps):
        return "add" in [step.name for step in steps]

    cases = [Case({"input": [n]}) for n in (1, 2)]
    report = run(graph(InMemorySaver()), cases, [path])
    assert outputs(report) == [{"input": [1, "seen"]}, {"input": [2, "seen"]}]
    assert report.means["path"].value == 1


def test_an_agent(run):
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"rain in {city}"

    call = {"name": "weather", "args": {"city": "Oslo"}, "id": "1"}
    model = ScriptedModel([AIMessage("", tool_calls=[call]), "It rains."])
    agent, seen = create_agent(model, [weather]), []

    def answers(output, steps):
        seen.extend(step.name for step in steps if step.depth == 0)
        return output["messages"][-1].text == "It rains."

    report = run(agent, [Case({"messages": "Weather?"})], [answers])
    assert report.results[0].scores == {"answers": True}
    assert seen[-3:] == ["model", "weather", "model"]


@pytest.mark.parametrize(
    ("flow", "cases", "scorers", "options", "message"),
    [
        (print, [Case(1)], [], {}, "Wrap anything else"),
        (Shop.price, [Case(1)], [], {}, "is a method"),
        (doubling, [Case(1)], [lambda result: 1], {}, "`result`, which nothing fills"),
        (doubling, [Case(1)], [], {"repetitions": 0}, "repetitions="),
        (doubling, [Case(1)], [], {"concurrency": 0}, "concurrency="),
        (doubling, [Case(1, metadata={"answers": "yes"})], [], {}, "answers"),
        (entrypoint(lambda a, b: 1), [Case((1, 2)), Case({"a": 1})], [], {}, "Case 2.*'b'"),
    ],
)
def test_what_cannot_work_is_refused_first(flow, cases, scorers, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        evaluate(flow, cases, scorers, checkpointer=tmp_path / "new.db", **options)
    assert not (tmp_path / "new.db").exists()


def test_recorded_runs_become_cases(saver):
    @entrypoint(checkpointer=saver)
    def flow(order, tip=0):
        return [order, tip, interrupt("sure?")]

    calls = [((1,), {}), ((2,), {"tip": 3}), (({"order": 4},), {}), (({"total": 5},), {})]
    for n, (args, kwargs) in enumerate(calls):
        thread = flow.thread(n, labels={"odd": str(n % 2)})
        thread.run(*args, **kwargs)
        thread.resume(f"yes {n}")
    flow.thread("unfinished").run(6)
    cases = recorded_cases(flow)
    assert sorted(case.expected[2] for case in cases) == [f"yes {n}" for n in range(4)]
    assert [x.scores for x in evaluate(flow, cases, [exact]).results] == [{"exact": True}] * 4
    assert recorded_cases(flow) == cases
    assert len(recorded_cases(flow, labels={"odd": "1"})) == 2
    assert [case.inputs for case in recorded_cases(flow, limit=1)] == [{"total": 5}]
    assert recorded_cases(flow, since=3600) == cases
    assert recorded_cases(flow, since=0) == []


def test_a_later_turn_of_a_conversation_is_no_case():
    chat = graph(InMemorySaver())
    for n in (1, 2):
        chat.invoke({"input": [n]}, {"configurable": {"thread_id": "a"}})
    assert [case.inputs for case in recorded_cases(chat)] == [{"input": [1]}]


@pytest.mark.parametrize("make", [create_agent, create_react_agent])
def test_a_tool_call_is_a_step_in_its_tools_name(make):
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    asked = [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})]
    agent, seen = make(ScriptedModel([asked, "Done."]), [add]), []
    cases = [Case({"messages": "Add"})]
    evaluate(agent, cases, lambda steps: seen.extend(steps) or {}, checkpointer=InMemorySaver())
    assert [step.call for step in seen if step.name == "add"] == ["add(a=1, b=2)", "add(a=3, b=4)"]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exit_spoils_only_its_case_or_its_score(run, is_async):
    leave = task(lambda n: sys.exit(3) if n == 2 else n)

    def flow(n):
        return sys.exit(0) if n == 1 else leave(n).result()

    async def flow_async(n):
        return sys.exit(0) if n == 1 else await leave(n)

    cases, scorers = list(map(Case, range(4))), {"fine": lambda output: output or sys.exit(0)}
    report = run(flow_async if is_async else flow, cases, scorers, checkpointer=InMemorySaver())
    assert [each.error for each in report.results] == [None, "SystemExit: 0", "SystemExit: 3", None]
    assert report.results[0].score_errors == {"fine": "SystemExit: 0"}
    assert report.results[3].scores == {"fine": 3}


def test_the_exit_of_a_signal_handler_stops_the_evaluation():
    def stop(*_):
        sys.exit(0)

    before, saver = signal.signal(signal.SIGTERM, stop), InMemorySaver()
    try:
        for flow, scorer in (lambda n: stop(), lambda: 1), (lambda n: n, lambda: stop()):
            with pytest.raises(SystemExit):
                evaluate(flow, [Case(1)], scorer, checkpointer=saver)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_flow_that_a_case_calls_leaves_its_own_cache_alone():
    factor = [2]
    scale = task(lambda n: n * factor[0], cache_policy=CachePolicy())
    inner = entrypoint(lambda n: scale(n).result(), cache=InMemoryCache(), name="inner")
    assert inner(1) == 2
    factor[0] = 3
    report = evaluate(lambda n: inner(n), [Case(1), Case(2)], checkpointer=InMemorySaver())
    factor[0] = 2
    assert (outputs(report), inner(2)) == ([3, 6], 4)


@pytest.mark.parametrize("by", ["context", "partial"])
def test_another_variant_does_not_take_over_an_unfinished_evaluation(by):
    saver = InMemorySaver()

    def reply(n, prompt=None):
        prompt = prompt or get_runtime().context
        if (n, prompt) == (2, "old"):
            raise KeyboardInterrupt
        return prompt

    def run(prompt):
        flow, context = (
            (partial(reply, prompt=prompt), None) if by == "partial" else (reply, prompt)
        )
        return evaluate(
            flow, [Case(1), Case(2)], checkpointer=saver, concurrency=1, context=context
        )

    with pytest.raises(KeyboardInterrupt):
        run("old")
    assert outputs(run("new")) == ["new", "new"]


def test_steps_come_in_the_order_of_their_callers():
    second_is_done = threading.Event()

    @task
    def inner(n):
        return n

    @task
    def outer(n):
        assert n == 2 or second_is_done.wait(30)
        inner(n).result()
        second_is_done.set()

    @entrypoint(checkpointer=InMemorySaver())
    def both(_):
        return [each.result() for each in [outer(1), outer(2)]]

    seen = []
    evaluate(both, [Case(0)], lambda steps: seen.extend(steps) or {})
    assert [(step.name, step.result, step.depth) for step in seen] == [
        ("outer", None, 0),
        ("inner", 1, 1),
        ("outer", None, 0),
        ("inner", 2, 1),
    ]
