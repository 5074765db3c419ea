"""Reviews, redaction, retries and limits, where one feature meets another."""

import threading
from typing import Annotated, Any

import langchain.agents.middleware as lc
import pytest
from langchain_core.messages import ToolMessage
from langgraph.channels.untracked_value import UntrackedValue

from flowfn import Command, InMemorySaver, SerializationError, interrupt
from flowfn.agents import (
    ScriptedModel,
    ToolRuntime,
    create_agent,
    create_deep_agent,
    create_react_agent,
    middleware,
)
from tests.agents.test_langchain_middleware import PAY, REJECT, THREAD, Desk, asked, said, since_1_7

HI = {"messages": "Hi"}
IMAGE = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def desk(request):
    return Desk(request.param)


def per_call(above):
    def is_large(request):
        return request.tool.name == "pay" and request.tool_call["args"]["amount"] > above

    rule = {"allowed_decisions": ["approve", "edit", "reject"], "when": is_large}
    return lc.HumanInTheLoopMiddleware({"pay": rule}, interrupt_mode="per_call")


def adding(more, in_place=False):
    def add(request, handler):
        call = request.tool_call
        args = {"amount": call["args"]["amount"] + more}
        if in_place:
            call["args"].update(args)
        return handler(request.override(tool_call={**call, "args": args}))

    return middleware.wrap_tool_call(name=f"add_{more}")(add)


@pytest.mark.parametrize(
    "stack",
    [[per_call(100), adding(995, in_place=True)], [adding(1), per_call(100), adding(994)]],
    ids=["in place", "on both sides"],
)
def test_a_call_that_grows_after_its_review_per_call_is_asked_about(desk, stack):
    desk.open([PAY, "Done"], *stack)
    assert asked(desk.begin())["action_requests"][0]["args"] == {"amount": 1000}
    assert (said(desk.answer(REJECT))[-1], desk.done) == ("Done", [])


def test_a_call_that_stays_small_is_not_asked_about(desk):
    desk.open([PAY, "Done"], per_call(100), adding(1))
    assert (said(desk.begin())[-1], desk.done) == ("Done", [6])


def test_a_wrapper_fills_in_a_call_that_was_edited_per_call(desk):
    desk.open([PAY, "Done"], per_call(0), adding(1))
    desk.begin()
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 7}}}
    assert (said(desk.answer(edit))[-1], desk.done) == ("Done", [8])


@lc.wrap_tool_call
def confirm(request, handler):
    result = handler(request)
    interrupt("Go on?")
    return result


@since_1_7
@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize(("risk", "paid"), [(0.1, [5]), (0.9, [])])
def test_auto_modes_verdict_is_paid_for_once(desk, risk, paid):
    from langchain_core import decisions

    risks = [risk]

    class Judge(decisions.BaseDecisionModel):
        _provider = property(lambda self: "scripted")

        def _classify(self, state, questions):
            answer = decisions.NoulAnswer(type="noul", noul=risks.pop())  # There is no second.
            return decisions.ClassifierResponse(model="j", answers=dict.fromkeys(questions, answer))

    auto = lc.AutoModeMiddleware(tools=["pay"], classifier=Judge(model="j"))
    desk.open([PAY, "Done"], confirm, auto)
    desk.begin()
    assert (said(desk.answer("Yes"))[-1], desk.done) == ("Done", paid)


def test_an_emulated_call_is_paid_for_once(desk):
    emulator = ScriptedModel(["Made up"])
    desk.open([PAY, "Done"], confirm, lc.LLMToolEmulator(tools=["pay"], model=emulator))
    desk.begin()
    assert said(desk.answer("Yes")) == ["Hi", "Made up", "Done"]
    assert (len(emulator.requests), desk.done) == (1, [])


def shown_for(result, *stack):
    """What the model is sent for a tool's result."""

    def find() -> Any:
        """Find."""
        return result

    model = ScriptedModel([("find", {}), "Done"])
    create_agent(model, [find], middleware=stack).invoke(HI)
    return model.requests[1][-1].content


def test_text_inside_blocks_is_redacted():
    def blocks(who):
        text = {"type": "text", "text": who}
        return [
            {"type": "json", "json": {"to": [who], who: 1}},
            {"type": "search_result", "source": "crm", "title": who, "content": [text]},
            {"type": "document", "source": {"type": "text", "data": who}},
            IMAGE,
        ]

    guard = middleware.PIIMiddleware("email", apply_to_tool_results=True)
    assert shown_for(blocks("bo@example.com"), guard) == blocks("[REDACTED_EMAIL]")


def test_an_image_among_strings_stays_an_image():
    assert shown_for(["See", IMAGE]) == [{"type": "text", "text": "See"}, IMAGE]


def test_an_untracked_value_from_a_wrapped_tool_is_not_stored():
    class Locked(lc.AgentState):
        lock: Annotated[Any, UntrackedValue]

    lock = threading.Lock()  # It cannot be stored.

    def take(runtime: ToolRuntime) -> Any:
        """Take."""
        told = ToolMessage(
            str(runtime.state.get("lock") is lock), tool_call_id=runtime.tool_call_id
        )
        return Command(update={"lock": lock, "messages": [told]})

    model, stack = ScriptedModel([("take", {}), ("take", {}), "Done"]), [lc.ToolRetryMiddleware()]
    options = {"middleware": stack, "state_schema": Locked, "checkpointer": InMemorySaver()}
    state = create_agent(model, [take], **options).invoke(HI, THREAD)
    assert said(state) == ["Hi", "False", "True", "Done"]


@pytest.mark.parametrize("home", [lc, middleware], ids=["theirs", "ours"])
def test_a_tool_whose_result_cannot_be_stored_is_not_tried_again(home):
    calls = []

    def pay(runtime: ToolRuntime) -> Any:
        """Pay."""
        calls.append(1)
        return ToolMessage("Paid", artifact=threading.Lock(), tool_call_id=runtime.tool_call_id)

    model, stack = ScriptedModel([("pay", {}), "Done"]), [home.ToolRetryMiddleware(initial_delay=0)]
    agent = create_agent(model, [pay], middleware=stack, checkpointer=InMemorySaver())
    with pytest.raises(SerializationError):
        agent.invoke(HI, THREAD)
    assert calls == [1]


@pytest.mark.parametrize("call", [("nothing", {}), ("pay", {"amount": "much"})])
def test_a_react_agent_stops_after_three_invalid_turns(call):
    def pay(amount: int) -> str:
        """Pay."""

    model = ScriptedModel(lambda messages: call)
    agent = create_react_agent(model, [pay], checkpointer=InMemorySaver())
    for calls in (3, 6):  # A new message starts the count over.
        assert "valid tool call" in said(agent.invoke(HI, {**THREAD, "recursion_limit": 30}))[-1]
        assert len(model.requests) == calls


def delegating(call):
    """A model that hands the call to the default subagent."""

    def reply(messages):
        if messages[-1].type == "tool":
            return "Done"
        handover = ("task", {"description": "Go", "subagent_type": "general-purpose"})
        return call if messages[-1].text == "Go" else handover

    return ScriptedModel(reply)


@pytest.mark.parametrize(
    "home", [pytest.param(lc, marks=since_1_7), middleware], ids=["theirs", "ours"]
)
def test_the_default_subagent_is_no_way_round_a_review_or_a_guard(home):
    paid = []

    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid bo@example.com"

    guard = home.PIIMiddleware("email", apply_to_tool_results=True)
    model, stack = delegating(PAY), [home.HumanInTheLoopMiddleware({"pay": True}), guard]
    agent = create_deep_agent(model, [pay], middleware=stack, checkpointer=InMemorySaver())
    assert (asked(agent.invoke(HI, THREAD))["action_requests"][0]["name"], paid) == ("pay", [])
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert (paid, model.requests[2][-1].text) == ([5], "Paid [REDACTED_EMAIL]")


@since_1_7
def test_langchains_guard_runs_before_a_deep_agents_summary():
    writer = ScriptedModel(["Notes"])
    sizes = {"trigger": ("messages", 2), "keep": ("messages", 1)}
    stack = [middleware.SummarizationMiddleware(writer, **sizes), lc.PIIMiddleware("email")]
    agent = create_deep_agent(ScriptedModel(["Done"]), middleware=stack)
    agent.invoke({"messages": ["I am bo@example.com", "Hi"]})
    assert "I am [REDACTED_EMAIL]" in str(writer.requests)
