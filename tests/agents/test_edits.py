"""An agent's code is edited while its run waits, or after it has failed."""

import pytest
from langchain_core.tools import tool

from flowfn import Command, UsageError, interrupt, task
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
    after_model,
    wrap_model_call,
)

HI = {"messages": "Hi"}
THREAD = {"configurable": {"thread_id": "1"}}
LOOK, PAY, ASK = ("look", {}), ("pay", {}), ("ask", {})
REVIEW = HumanInTheLoopMiddleware({"pay": True})


class Shop:
    def __init__(self, saver, script):
        self.saver, self.model, self.done = saver, ScriptedModel(script), []

    def agent(self, *middleware, direct=False):
        @task
        def prepare():
            self.done.append("prepare")

        @tool(return_direct=direct)
        def look() -> str:
            """Look."""
            self.done.append("look")
            return "Looked"

        def pay() -> str:
            """Pay."""
            self.done.append("pay")
            return "Paid"

        def ask() -> str:
            """Ask."""
            prepare().result()
            return interrupt("Sure?")

        tools = [look, pay, ask]
        return create_agent(self.model, tools, middleware=middleware, checkpointer=self.saver)


def decide(kind):
    return Command(resume={"decisions": [{"type": kind}]})


def said(state):
    return [message.text for message in state["messages"] if message.text]


def test_an_answer_is_not_ignored_when_its_middleware_is_gone(saver):
    shop = Shop(saver, [PAY, "Done"])
    shop.agent(REVIEW).invoke(HI, THREAD)
    with pytest.raises(UsageError, match="no longer has that middleware"):
        shop.agent().invoke(decide("reject"), THREAD)
    assert "rejected" in said(shop.agent(REVIEW).invoke(None, THREAD))[1]
    assert shop.done == []


def test_an_earlier_rejection_outlasts_its_middleware(saver):
    shop = Shop(saver, [[PAY, LOOK], ASK, "Done"])
    shop.agent(REVIEW).invoke(HI, THREAD)
    before = shop.agent(REVIEW).invoke(decide("reject"), THREAD)
    after = shop.agent().invoke(Command(resume="Yes"), THREAD)
    assert said(after) == [*said(before), "Yes", "Done"]
    assert shop.done == ["look", "prepare"]


async def test_a_call_that_a_removed_limit_refused_stays_refused(saver):
    shop = Shop(saver, [[LOOK, LOOK], PAY, "Done"])
    limit = ToolCallLimitMiddleware(tool_name="look", run_limit=1)
    await shop.agent(REVIEW, limit).ainvoke(HI, THREAD)
    await shop.agent(REVIEW).ainvoke(decide("approve"), THREAD)
    assert shop.done == ["look", "pay"]


def test_a_failed_hook_can_be_removed(saver):
    shop = Shop(saver, [PAY, "Done"])
    with pytest.raises(ZeroDivisionError):
        shop.agent(REVIEW, after_model(name="Bad")(lambda *_: 1 / 0)).invoke(HI, THREAD)
    assert shop.agent(REVIEW).invoke(None, THREAD)["__interrupt__"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [ToolRetryMiddleware()]),
        ([ToolRetryMiddleware()], []),
        ([], [HumanInTheLoopMiddleware({"ask": True})]),
    ],
)
def test_a_call_that_is_under_way_goes_on(saver, before, after):
    shop = Shop(saver, [ASK, "Done"])
    shop.agent(*before).invoke(HI, THREAD)
    assert said(shop.agent(*after).invoke(Command(resume="Yes"), THREAD)) == ["Hi", "Yes", "Done"]
    assert shop.done == ["prepare"]


def test_a_reply_outlasts_the_wrapper_that_failed_on_it(saver):
    shop = Shop(saver, ["Done"])
    bad = wrap_model_call(name="Bad")(lambda request, handler: handler(request).txet)
    with pytest.raises(AttributeError):
        shop.agent(bad).invoke(HI, THREAD)
    assert said(shop.agent().invoke(None, THREAD)) == ["Hi", "Done"]
    assert len(shop.model.requests) == 1


def test_return_direct_does_not_end_a_turn_that_is_over(saver):
    shop = Shop(saver, [LOOK, PAY, "Done"])
    shop.agent(REVIEW).invoke(HI, THREAD)
    state = shop.agent(REVIEW, direct=True).invoke(decide("approve"), THREAD)
    assert said(state) == ["Hi", "Looked", "Paid", "Done"]


def test_a_summary_can_be_added_to_mend_a_failed_model_call(saver):
    def reply(messages):
        return OSError("Too long") if len(messages) == 3 else PAY if len(messages) < 3 else "Done"

    shop = Shop(saver, reply)
    passing = wrap_model_call(name="Pass")(lambda request, handler: handler(request))
    with pytest.raises(OSError, match="Too long"):
        shop.agent(passing, REVIEW).invoke({"messages": ["A", "B", "C"]}, THREAD)
    sizes = {"trigger": ("messages", 3), "keep": ("messages", 1)}
    agent = shop.agent(passing, REVIEW, SummarizationMiddleware(ScriptedModel(["AB"]), **sizes))
    messages = agent.invoke(None, THREAD)["messages"]
    assert [each.type for each in messages] == ["human", "human", "ai"]
    assert agent.get_state(THREAD).values["messages"] == messages
    state = shop.agent(passing, REVIEW).invoke(decide("approve"), THREAD)
    assert state["messages"][:3] == messages
