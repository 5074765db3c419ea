"""An agent that gets nowhere stops long before its recursion limit."""

from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage

from flowfn import Command, interrupt
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import after_agent, after_model, before_agent, before_model

HI = {"messages": "Hi"}
THREAD = {"configurable": {"thread_id": "1"}}
ADD, UNKNOWN = ("add", {"a": 1}), ("sub", {})
UNREADABLE = AIMessage("", invalid_tool_calls=[{"name": "add", "args": "{", "id": "c"}])


@dataclass
class Total:
    value: int


def add(a: int) -> int:
    """Add."""
    return a + 1


@pytest.mark.parametrize("hook", [before_agent, before_model, after_model, after_agent])
def test_a_jump_to_the_tools_with_no_open_call_is_no_jump(hook):
    seen = []
    jump = hook(name="Jump")(lambda state, runtime: {"jump_to": "tools"})
    others = [hook(name=name)(lambda state, runtime: seen.append(1)) for name in "AB"]
    agent = create_agent(ScriptedModel(["Done"]), [add], middleware=[others[0], jump, others[1]])
    assert [message.text for message in agent.invoke(HI)["messages"]] == ["Hi", "Done"]
    assert len(seen) == 2


@pytest.mark.parametrize(
    "reply",
    [UNKNOWN, ("add", {"a": "x"}), UNREADABLE, ("Total", {}), [("Total", {"value": 1})] * 2],
    ids=["unknown tool", "wrong arguments", "no JSON", "invalid response", "two responses"],
)
async def test_three_invalid_turns_in_a_row_end_the_run(saver, reply):
    model = ScriptedModel(lambda messages: reply)
    agent = create_agent(model, [add], response_format=Total, checkpointer=saver)
    state = agent.invoke(HI, THREAD)
    *_, told, last = state["messages"]
    assert (len(model.requests), state["structured_response"]) == (3, None)
    assert last.response_metadata == {"stop_reason": "invalid_calls"}
    assert "3 turns in a row" in last.text
    assert told.text in last.text
    await agent.ainvoke(HI, THREAD)
    assert len(model.requests) == 6


def test_a_valid_call_starts_the_count_over():
    script = [UNKNOWN, UNKNOWN, [UNKNOWN, ADD], UNKNOWN, UNKNOWN, "Done"]
    assert create_agent(ScriptedModel(script), [add]).invoke(HI)["messages"][-1].text == "Done"


def test_the_count_holds_across_pauses(saver):
    model = ScriptedModel(lambda messages: UNKNOWN)
    wait = before_model(name="Wait")(lambda state, runtime: interrupt("Go on?") and None)
    agent = create_agent(model, [add], middleware=[wait], checkpointer=saver)
    agent.invoke(HI, THREAD)
    states = [agent.invoke(Command(resume=True), THREAD) for _ in range(3)]
    assert ["__interrupt__" in state for state in states] == [True, True, False]
