"""Backtests of graphs and agents."""

import asyncio
import operator
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from langchain.agents import middleware as theirs
from langchain_core.messages import AIMessage

from flowfn import (
    Command,
    FlowWarning,
    InMemorySaver,
    SqliteSaver,
    UsageError,
    entrypoint,
    interrupt,
    task,
)
from flowfn.agents import ScriptedModel, create_agent, create_deep_agent, create_react_agent
from flowfn.agents.middleware import HumanInTheLoopMiddleware, dynamic_prompt, wrap_tool_call
from flowfn.evals import abacktest, backtest
from flowfn.graph import END, START, StateGraph
from tests.compatibility import stored_programs
from tests.trials import graph_backtests

THREAD = {"configurable": {"thread_id": "t"}}


def model(order="A", opening=""):
    """It gives new ids each time, as a provider does."""

    def reply(messages):
        if messages[-1].type == "tool":
            return AIMessage(f"It costs {messages[-1].text}.", id=str(uuid4()))
        call = {"name": "price", "args": {"order": order}, "id": str(uuid4())}
        return AIMessage(opening, tool_calls=[call], id=str(uuid4()))

    return ScriptedModel(reply)


class Shop:
    """Two recorded turns of a chat, and the means to make its agent again with a change."""

    def __init__(self, kind, is_async=False, **options):
        self.kind, self.is_async, self.saver, self.asked = kind, is_async, InMemorySaver(), []
        agent = self.agent(**options)
        for given in ({"messages": [("user", "How much?")]}, {"messages": [("user", "Again?")]}):
            while "__interrupt__" in self.invoke(agent, given):
                given = Command(resume={"decisions": [{"type": "approve"}]})
        self.asked.clear()

    def invoke(self, agent, given):
        if self.is_async:
            return asyncio.run(agent.ainvoke(given, THREAD))
        return agent.invoke(given, THREAD)

    def agent(self, speaker=None, cost=5, prompt="Be brief.", more=(), middleware=()):
        def price(order: str) -> str:
            """Look up a price."""
            self.asked.append(order)
            return str(cost)

        self.price, self.model, tools = price, speaker or model(), [price, *more]
        if self.kind == "react":
            return create_react_agent(self.model, tools, prompt=prompt, checkpointer=self.saver)
        reviewers = [HumanInTheLoopMiddleware({"price": True})] * (self.kind == "reviewed")
        options = {"system_prompt": prompt, "middleware": [*middleware, *reviewers]}
        make = create_deep_agent if self.kind == "deep" else create_agent
        return make(self.model, tools, checkpointer=self.saver, **options)

    def backtest(self, agent, *rerun):
        if self.is_async:
            return asyncio.run(abacktest(agent, rerun=rerun))
        return backtest(agent, rerun=rerun)


@pytest.fixture(params=["plain", "reviewed", "react", "deep", "reviewed async", "react async"])
def shop(request):
    return Shop(request.param.split()[0], request.param.endswith("async"))


def test_an_unchanged_agent_is_the_same_whatever_is_named(shop):
    assert shop.backtest(shop.agent()).counts == {"same": 2}
    assert not shop.asked and not shop.model.requests
    assert shop.backtest(shop.agent(), shop.model).counts == {"same": 2}
    assert not shop.asked and len(shop.model.requests) == 4
    assert shop.backtest(shop.agent(), shop.price).counts == {"same": 2}
    assert shop.asked == ["A", "A"] and not shop.model.requests


def test_a_model_gets_no_record_that_answered_another_result(shop):
    report = shop.backtest(shop.agent(cost=6), "price")
    assert report.counts == {"diverged": 2} and not shop.model.requests
    first = report.results[0].first_difference
    assert (first.call, first.old, first.new) == ("price(order='A')", "tool: 5", "tool: 6")
    report = shop.backtest(shop.agent(cost=6), "price", "model")
    assert report.counts == {"changed": 2}
    assert "'It costs 5.'  'It costs 6.'" in str(report)


def test_only_the_same_call_gets_its_recorded_result_and_approval(shop):
    report = shop.backtest(shop.agent(model(opening="One moment.")), "model")
    assert report.counts == {"changed": 2}
    *_, asked, answered, last = report.results[0].output["messages"]
    assert (answered.tool_call_id, last.text) == (asked.tool_calls[0]["id"], "It costs 5.")
    assert shop.backtest(shop.agent(model("B")), "model").counts == {"diverged": 2}
    assert not shop.asked
    report = shop.backtest(shop.agent(model("B")), "model", "price")
    is_reviewed = shop.kind == "reviewed"
    assert report.counts == {"diverged" if is_reviewed else "changed": 2}
    assert shop.asked == ([] if is_reviewed else ["B", "B"])


def test_another_prompt_model_or_tool_list_is_noticed(shop):
    def other() -> str:
        """Do something else."""

    changes = {"prompt": "Be kind."}, {"speaker": ScriptedModel(["No."])}, {"more": [other]}
    for change in changes:
        report = shop.backtest(shop.agent(**change))
        assert report.counts == {"diverged": 2} and "has changed" in report.results[0].error
        assert not shop.model.requests


def test_named_middleware_runs_and_what_it_wraps_does_not():
    def prompting(text):
        return dynamic_prompt(lambda request: text)

    def ordering(order):
        @wrap_tool_call
        def reorder(request, handler):
            call = {**request.tool_call, "args": {"order": order}}
            return handler(request.override(tool_call=call))

        return reorder

    shop = Shop("plain", middleware=[prompting("One."), ordering("X")])
    for text, order, status in (
        ("One.", "X", "same"),
        ("Two.", "X", "diverged"),
        ("One.", "A", "diverged"),
    ):
        middleware = [prompting(text), ordering(order)]
        assert shop.backtest(shop.agent(middleware=middleware), *middleware).counts == {status: 2}
        assert not shop.asked and not shop.model.requests
    unnamed = shop.agent(middleware=[prompting("Two."), ordering("X")])
    assert shop.backtest(unnamed).counts == {"diverged": 2}


def test_a_model_that_the_agent_does_not_have_is_pointed_out():
    shop = Shop("plain")
    with pytest.warns(FlowWarning, match="ScriptedModel"):
        shop.backtest(shop.agent(), model("B"))


def test_a_node_goes_by_the_name_of_its_function_too():
    def three(state):
        return {"n": 3}

    counting(saver := InMemorySaver()).invoke({"n": 1}, THREAD)
    assert backtest(counting(saver, first=three), rerun=["three", "last"]).counts == {"changed": 1}


def test_a_misspelt_tool_is_refused():
    shop = Shop("plain")
    with pytest.raises(UsageError, match="Did you mean 'price'"):
        shop.backtest(shop.agent(), "pricee")


@pytest.mark.parametrize("around", ["flow", "graph", "deep"])
def test_an_agent_inside_something_else(around):
    saver, asked = InMemorySaver(), []

    def build(cost):
        def price(order: str) -> str:
            """Look up a price."""
            asked.append(order)
            return str(cost)

        agent = create_agent(model(), [price], name="clerk")
        if around == "flow":
            return entrypoint(checkpointer=saver, name="f")(lambda given: agent.invoke(given))
        if around == "graph":
            builder = StateGraph(agent._plan.schema.as_type()).add_node("clerk", agent)
            return builder.add_edge(START, "clerk").compile(saver)
        asking = "task", {"description": "How much?", "subagent_type": "clerk"}
        boss = ScriptedModel([asking, lambda messages: messages[-1].text])
        clerk = {"name": "clerk", "description": "Knows prices.", "runnable": agent}
        return create_deep_agent(boss, subagents=[clerk], checkpointer=saver)

    build(5).invoke({"messages": [("user", "How much?")]}, THREAD)
    assert backtest(build(5)).counts == backtest(build(5), rerun=["model"]).counts == {"same": 1}
    assert asked == ["A"]
    assert backtest(build(6), rerun=["price"]).counts == {"diverged": 1}
    [result] = backtest(build(6), rerun=["price", "model"]).results
    assert (result.status, result.output["messages"][-1].text) == ("changed", "It costs 6.")


def counting(saver, reducer=operator.add, router=lambda state: "last", first=lambda s: {"n": 2}):
    class State(TypedDict):
        n: Annotated[int, reducer]
        seen: int

    builder = (
        StateGraph(State).add_node("first", first).add_node("last", lambda s: {"seen": s["n"]})
    )
    return builder.add_edge(START, "first").add_conditional_edges("first", router).compile(saver)


def test_a_changed_reducer_gives_no_node_a_stale_record():
    counting(saver := InMemorySaver()).invoke({"n": 1}, THREAD)
    [result] = backtest(counting(saver, lambda a, b: max(a, b))).results
    assert result.status == "diverged" and "reducer" in result.error
    [result] = backtest(counting(saver, lambda a, b: max(a, b)), rerun=["first", "last"]).results
    assert (result.status, result.output) == ("changed", {"n": 2, "seen": 2})


def test_a_router_runs_but_its_tasks_and_its_model_do_not():
    speaker, ran = ScriptedModel(["last"]), []

    @task
    def choose():
        ran.append(1)
        return "last"

    counting(saver := InMemorySaver(), router=lambda s: choose()).invoke({"n": 1}, THREAD)
    assert backtest(counting(saver, router=lambda s: choose())).counts == {"same": 1}
    [result] = backtest(counting(saver, router=lambda state: END)).results
    assert (result.first_difference.old, result.first_difference.new) == (["last"], [])
    [result] = backtest(counting(saver, router=lambda state: speaker.invoke("?").text)).results
    assert result.status == "diverged" and not speaker.requests and ran == [1]


def test_an_edit_from_outside_holds_only_for_the_same_state():
    def asking(state):
        return {"n": interrupt("How many?")}

    graph = counting(InMemorySaver(), first=asking)
    graph.invoke({"n": 1}, THREAD)
    graph.invoke(Command(resume=2, update={"n": 10}), THREAD)
    assert backtest(graph).counts == backtest(graph, rerun=[asking]).counts == {"same": 1}


def test_a_keyed_answer_does_not_go_to_a_node_with_another_input():
    def build(amount):
        builder = StateGraph(TypedDict("State", {"n": int, "paid": bool}))
        builder.add_node("quote", lambda state: {"n": amount})
        builder.add_node("ask", lambda state: {"paid": interrupt(state["n"], key="pay")})
        return builder.add_edge(START, "quote").add_edge("quote", "ask").compile(saver)

    saver = InMemorySaver()
    build(5).invoke({"n": 0}, THREAD)
    build(5).invoke(Command(resume=True), THREAD)
    assert backtest(build(5), rerun=["quote", "ask"]).counts == {"same": 1}
    assert backtest(build(500), rerun=["quote", "ask"]).counts == {"diverged": 1}


def test_middleware_of_langchain():
    def made():
        return [theirs.HumanInTheLoopMiddleware({"price": True})]

    shop = Shop("plain", middleware=made())
    assert shop.backtest(shop.agent(middleware=made()), "model").counts == {"same": 2}
    wordy = shop.agent(model(opening="One moment."), middleware=made())
    assert shop.backtest(wordy, "model").counts == {"changed": 2} and not shop.asked


def test_a_failed_run_fails_alike_or_is_mended():
    with pytest.raises(ZeroDivisionError):
        (graph := counting(saver := InMemorySaver(), first=lambda s: 1 / 0)).invoke(
            {"n": 1}, THREAD
        )
    assert backtest(graph).counts == backtest(graph, rerun=["first"]).counts == {"same": 1}
    assert backtest(counting(saver), rerun=["first", "last"]).counts == {"changed": 1}


def test_a_subgraph_that_remembers():
    def build(step):
        inner = counting(True, first=lambda state: {"n": step})
        builder = StateGraph(TypedDict("Outer", {"seen": int})).add_node("inner", inner)
        return builder.add_edge(START, "inner").compile(saver)

    saver = InMemorySaver()
    assert [build(2).invoke({"seen": 0}, THREAD)["seen"] for _ in range(2)] == [2, 4]
    assert backtest(build(2)).counts == {"same": 2}
    assert backtest(build(3), rerun=["first"]).counts == {"diverged": 2}
    report = backtest(build(3), rerun=["first", "last"])
    assert [each.output["seen"] for each in report.results] == [5, 3]


@pytest.mark.parametrize(("name", "status"), [("graph", "same"), ("agent", "unchecked")])
def test_runs_of_the_first_release(name, status, tmp_path):
    source = Path(stored_programs.__file__).with_name("format_1") / f"{name}s.db"
    stored_programs.ran.clear()
    with SqliteSaver(shutil.copyfile(source, tmp_path / source.name)) as saver:
        report = backtest(getattr(stored_programs, name)(saver))
    assert set(report.counts) == {status} and not stored_programs.ran, str(report)
    assert name == "graph" or "the prompt, the model" in report.results[0].error


def test_async_nodes_and_a_node_that_is_a_task():
    def build(step):
        @task(name="first")
        async def first(state):
            return {"n": step}

        return counting(saver, first=first)

    saver = InMemorySaver()
    asyncio.run(build(2).ainvoke({"n": 1}, THREAD))
    assert asyncio.run(abacktest(build(3))).counts == {"same": 1}
    [result] = asyncio.run(abacktest(build(3), rerun=["first", "last"])).results
    assert (result.status, result.output) == ("changed", {"n": 4, "seen": 4})


def test_random_graphs():
    assert not graph_backtests.main(["--graphs", "20"])


@pytest.mark.slow
def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "refund_backtest.py"
    out = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, check=True
    ).stdout
    change = "Refunded 40 for A-17. -> Sorry, that refund was not approved."
    assert out.splitlines()[-2:] == [f"ticket-1: {change}", f"ticket-6: {change}"]
    assert "2 changed, 4 same" in out
