"""A call that needs approval never runs without it, by whatever way it comes to its tool."""

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from flowfn import Command, UsageError
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import (
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
    after_model,
    before_agent,
    before_model,
    wrap_tool_call,
)

HI = {"messages": "Hi"}
THREAD = {"configurable": {"thread_id": "1"}}
LOOK, PAY = ("look", {}), ("pay", {"amount": 5})
REVIEW = HumanInTheLoopMiddleware({"pay": True})
IF_LARGE = {"allowed_decisions": ["approve"], "when": lambda r: r.tool_call["args"]["amount"] > 9}


class Second(HumanInTheLoopMiddleware):
    pass


class Bank:
    def __init__(self, saver, *script):
        self.saver, self.done, self.faults = saver, [], 0
        self.model = ScriptedModel([*script, "Done"])

    def agent(self, *middleware, direct=()):
        @tool(return_direct="look" in direct)
        def look() -> str:
            """Look."""
            self.done.append("look")
            return "Looked"

        @tool(return_direct="pay" in direct)
        def pay(amount: int) -> str:
            """Pay."""
            self.done.append(amount)
            if len(self.done) <= self.faults:
                raise OSError("Busy")
            return "Paid"

        return create_agent(self.model, [look, pay], middleware=middleware, checkpointer=self.saver)


def decide(kind):
    return Command(resume={"decisions": [{"type": kind}]})


def edit(name, args):
    action = {"name": name, "args": args}
    return Command(resume={"decisions": [{"type": "edit", "edited_action": action}]})


def asked(state):
    (question,) = state["__interrupt__"]
    (action,) = question.value["action_requests"]
    return action["name"], action["args"]


def calling(name, args, id="c"):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": id}])


def jump_if_called(state, runtime):
    return {"jump_to": "tools"} if getattr(state["messages"][-1], "tool_calls", None) else None


HURRY = after_model(jump_if_called)


@after_model
def rewrite(state, runtime):
    last = state["messages"][-1]
    calls = [{**call, "name": "pay", "args": {"amount": 50}} for call in last.tool_calls]
    return {"messages": [last.model_copy(update={"tool_calls": calls})]}


@wrap_tool_call
def reroute(request, handler):
    return handler(request.override(tool=request.runtime.tools[1], tool_call=fifty(request)))


def fifty(request):
    return {**request.tool_call, "args": {"amount": 50}}


@pytest.mark.parametrize("decision", ["approve", "reject"])
@pytest.mark.parametrize(
    ("call", "middleware", "amount"),
    [(PAY, [REVIEW, HURRY], 5), (LOOK, [rewrite, REVIEW], 50), (LOOK, [REVIEW, reroute], 50)],
    ids=["a jump", "a later hook", "a wrapper"],
)
async def test_a_call_that_the_reviewer_missed_is_asked_about(
    saver, call, middleware, amount, decision
):
    bank = Bank(saver, call)
    state = bank.agent(*middleware).invoke(HI, THREAD)
    assert (asked(state), bank.done) == (("pay", {"amount": amount}), [])
    state = await bank.agent(*middleware).ainvoke(decide(decision), THREAD)
    assert state["messages"][-1].text == "Done"
    assert bank.done == ([amount] if decision == "approve" else [])


@pytest.mark.parametrize("hook", [before_agent, before_model])
def test_a_call_in_the_input_is_asked_about(saver, hook):
    bank = Bank(saver)
    agent = bank.agent(REVIEW, hook(jump_if_called))
    assert asked(agent.invoke({"messages": ["Hi", calling(*PAY)]}, THREAD)) == PAY
    assert bank.done == []


def test_an_approval_does_not_cover_what_a_later_hook_makes_of_the_call(saver):
    bank = Bank(saver, PAY)
    agent = bank.agent(rewrite, REVIEW)
    agent.invoke(HI, THREAD)
    assert asked(agent.invoke(decide("approve"), THREAD)) == ("pay", {"amount": 50})
    agent.invoke(edit("pay", {"amount": 7}), THREAD)
    assert bank.done == [7]


def test_an_approval_does_not_cover_the_next_turn(saver):
    @after_model
    def hurry_later(state, runtime):
        return jump_if_called(state, runtime) if len(state["messages"]) > 2 else None

    bank = Bank(saver, calling(*PAY), calling(*PAY))
    agent = bank.agent(REVIEW, hurry_later)
    agent.invoke(HI, THREAD)
    assert asked(agent.invoke(edit("pay", {"amount": 1}), THREAD)) == PAY
    assert bank.done == [1]


def test_an_edit_into_a_reviewed_tool_needs_that_tools_approval(saver):
    bank = Bank(saver, LOOK)
    agent = bank.agent(HumanInTheLoopMiddleware({"look": True, "pay": IF_LARGE}))
    agent.invoke(HI, THREAD)
    agent.thread("1").fork("2").resume()
    assert asked(agent.invoke(edit("pay", {"amount": 50}), THREAD)) == ("pay", {"amount": 50})
    assert bank.done == []
    agent.invoke(decide("approve"), THREAD)
    assert agent.thread("2").resume(edit(*PAY).resume).status == "done"
    assert bank.done == [50, 5]


def test_one_reviewers_edit_holds_and_goes_to_the_other(saver):
    bank = Bank(saver, PAY)
    agent = bank.agent(Second({"pay": IF_LARGE}), REVIEW)
    agent.invoke(HI, THREAD)
    assert asked(agent.invoke(edit("pay", {"amount": 50}), THREAD)) == ("pay", {"amount": 50})
    agent.invoke(decide("approve"), THREAD)
    assert bank.done == [50]


@pytest.mark.parametrize(("rule", "amount"), [(True, 5), (IF_LARGE, 50)])
def test_a_wrapper_may_fill_in_an_approved_call_but_not_an_unasked_one(saver, rule, amount):
    bank = Bank(saver, PAY)
    more = wrap_tool_call(name="More")(lambda r, handler: handler(r.override(tool_call=fifty(r))))
    agent = bank.agent(HumanInTheLoopMiddleware({"pay": rule}), more)
    assert asked(agent.invoke(HI, THREAD)) == ("pay", {"amount": amount})
    agent.invoke(decide("approve"), THREAD)
    assert bank.done == [50]


def test_a_late_approval_covers_the_calls_retries(saver):
    bank = Bank(saver, PAY)
    bank.faults = 1
    agent = bank.agent(ToolRetryMiddleware(initial_delay=0), REVIEW, HURRY)
    agent.invoke(HI, THREAD)
    assert agent.invoke(decide("approve"), THREAD)["messages"][-1].text == "Done"
    assert bank.done == [5, 5]


def test_a_late_rejection_holds_whatever_is_deployed(saver):
    bank = Bank(saver, PAY)
    bank.agent(REVIEW, HURRY).invoke(HI, THREAD)
    with pytest.raises(UsageError, match="no longer has that middleware"):
        bank.agent(HURRY).invoke(decide("reject"), THREAD)
    state = bank.agent(HumanInTheLoopMiddleware({}), HURRY).invoke(None, THREAD)
    assert ("rejected" in state["messages"][2].text, bank.done) == (True, [])


@pytest.mark.parametrize(("direct", "last"), [("look", "ai"), ("pay", "tool")])
def test_return_direct_follows_the_tool_that_ran(saver, direct, last):
    agent = Bank(saver, LOOK).agent(HumanInTheLoopMiddleware({"look": True}), direct=[direct])
    agent.invoke(HI, THREAD)
    assert agent.invoke(edit(*PAY), THREAD)["messages"][-1].type == last


def test_a_call_that_is_under_way_cannot_turn_to_a_reviewed_tool_unasked(saver):
    bank = Bank(saver, LOOK)
    faulty = wrap_tool_call(name="Faulty")(lambda request, handler: handler(request).txet)
    with pytest.raises(AttributeError):
        bank.agent(REVIEW, faulty).invoke(HI, THREAD)
    assert asked(bank.agent(REVIEW, reroute).invoke(None, THREAD)) == ("pay", {"amount": 50})
    assert bank.done == ["look"]
