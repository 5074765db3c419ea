"""What may happen while a run waits for approval, or while an approved tool runs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage

from flowfn import Command, FlowWarning, InvalidAnswer, UsageError, interrupt
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import HumanInTheLoopMiddleware, before_model
from tests.agents.support import look_and_pay

THREAD = {"configurable": {"thread_id": "1"}}
APPROVE = {"decisions": [{"type": "approve"}]}
SCRIPT = [("look", {}), ("pay", {"amount": 5}), "Done"]


class Desk:
    """An agent that can be made anew, as after a deploy."""

    def __init__(self, saver, script=SCRIPT):
        self.saver, self.model, self.done = saver, ScriptedModel(script), []

    def agent(self, *tools, review=True, middleware=(), **options):
        middleware = [*middleware, HumanInTheLoopMiddleware({"pay": review})]
        options |= {"middleware": middleware, "checkpointer": self.saver}
        return create_agent(self.model, [*tools, *look_and_pay(self.done)], **options)


@pytest.fixture
def desk(saver):
    desk = Desk(saver)
    assert desk.agent(system_prompt="Old").invoke({"messages": "Pay"}, THREAD)["__interrupt__"]
    return desk


def said(state):
    return [message.text for message in state["messages"] if message.text]


def test_a_new_prompt_and_a_new_tool(desk):
    def ship() -> None:
        """Ship."""

    state = desk.agent(ship, system_prompt="New").invoke(Command(resume=APPROVE), THREAD)
    assert said(state) == ["Pay", "Looked", "Paid", "Done"]
    assert [request[0].text for request in desk.model.requests] == ["Old", "Old", "New"]
    assert desk.model.bindings[-1]["tools"] == ["ship", "look", "pay"]
    assert desk.done == ["look", 5]


def test_a_new_hook_runs_only_from_here_on(desk):
    seen = []
    hook = before_model(name="New")(lambda state, runtime: seen.append(len(state["messages"])))
    desk.agent(middleware=[hook]).invoke(Command(resume=APPROVE), THREAD)
    assert seen == [5]


def test_a_rejection_holds_if_the_tool_needs_no_review_any_more(desk):
    desk.agent(review=False).invoke(Command(resume={"decisions": [{"type": "reject"}]}), THREAD)
    assert desk.done == ["look"]


def test_mistyped_decisions_are_refused(desk):
    edit = {"name": "pay", "args": {"amount": 1}}
    wrong = [
        [{"type": "aprove"}],
        [],
        APPROVE["decisions"] * 2,
        ["approve"],
        [{"type": "edit"}],
        [{"type": "edit", "edited_action": {"args": {}}}],
        [{"type": "approve", "edited_action": edit}],
    ]
    agent = desk.agent()
    for answer in ["yes", *({"decisions": each} for each in wrong)]:
        with pytest.raises(InvalidAnswer):
            agent.invoke(Command(resume=answer), THREAD)
    agent.thread("1").resume({"decisions": [{"type": "edit", "edited_action": edit}]})
    assert desk.done == ["look", 1]


def test_a_new_message_keeps_the_turn_and_closes_its_calls(desk):
    state = desk.agent().invoke({"messages": "Never mind"}, THREAD)
    kinds = [message.type for message in state["messages"]]
    assert kinds == ["human", "ai", "tool", "ai", "tool", "human", "ai"]
    closed = state["messages"][4]
    assert (closed.tool_call_id, closed.status) == ("call_1_0", "error")
    assert desk.model.requests[-1] == state["messages"][:-1]
    assert desk.done == ["look"]


def test_several_new_messages_and_a_bad_one(saver):
    agent = Desk(saver, lambda messages: ("pay", {"amount": 5})).agent()
    agent.invoke({"messages": "One"}, THREAD)
    with pytest.raises(UsageError, match="takes a dict"):
        agent.invoke("Two", THREAD)
    with pytest.raises(Exception, match="nowhere"):
        agent.invoke({"messages": [RemoveMessage(id="nowhere")]}, THREAD)
    agent.invoke({"messages": "Three"}, THREAD)
    agent.thread("1").cancel()
    state = agent.invoke({"messages": "Four"}, THREAD)
    assert [each.type for each in state["messages"]] == (["human", "ai", "tool"] * 3)[:-1]
    assert agent.get_state(THREAD).values == {"messages": state["messages"]}


def test_a_new_message_keeps_the_results_of_a_turns_other_calls(saver):
    def ask() -> str:
        """Ask."""
        return interrupt("Sure?")

    agent = Desk(saver, [[("ask", {}), ("look", {})], "Done"]).agent(ask)
    agent.invoke({"messages": "Go"}, THREAD)
    own = ToolMessage("By hand", tool_call_id="call_0_0")
    assert said(agent.invoke({"messages": [own]}, THREAD)) == ["Go", "Looked", "By hand", "Done"]


def test_bad_input_leaves_the_question_waiting(desk):
    agent = desk.agent()
    for given in ("yes", APPROVE, {"message": "Hi"}, Command(resume=APPROVE, update={})):
        with pytest.raises(UsageError, match=r"Command\(resume="):
            agent.invoke(given, THREAD)
    agent.invoke(Command(resume=APPROVE), THREAD)
    assert desk.done == ["look", 5]


def test_a_call_is_closed_before_a_message_of_update_state(desk):
    agent = desk.agent()
    agent.update_state(THREAD, {"messages": ["A note"]})
    state = agent.invoke({"messages": "Go on"}, THREAD)
    assert [each.type for each in state["messages"][3:]] == ["ai", "tool", "human", "human", "ai"]


def test_a_call_that_the_input_removes_gets_no_result(desk):
    agent = desk.agent()
    asked = agent.get_state(THREAD).values["messages"][-1]
    state = agent.invoke({"messages": [RemoveMessage(id=asked.id), "Again"]}, THREAD)
    assert [each.type for each in state["messages"]] == ["human", "ai", "tool", "human", "ai"]


def test_calls_with_one_id_get_their_own_decisions(saver):
    calls = [{"name": "pay", "args": {"amount": n}, "id": "same"} for n in (5, 6, 7)]
    desk = Desk(saver, [AIMessage("", tool_calls=calls), "Done"])
    desk.agent().invoke({"messages": "Pay"}, THREAD)
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 1}}}
    answer = {"decisions": [edit, {"type": "reject"}, {"type": "approve"}]}
    desk.agent().invoke(Command(resume=answer), THREAD)
    assert sorted(desk.done) == [1, 7]


def test_a_mistyped_tool_name_is_reported(saver):
    def refund() -> None:
        """Refund."""

    review = HumanInTheLoopMiddleware({"refnud": True})
    with pytest.warns(FlowWarning, match="'refund' runs unreviewed"):
        create_agent(ScriptedModel([]), [refund], middleware=[review])


def test_breakpoints_are_refused_with_advice(desk):
    with pytest.raises(UsageError, match="HumanInTheLoopMiddleware"):
        desk.agent(interrupt_before=["tools"])
    with pytest.raises(UsageError, match="HumanInTheLoopMiddleware"):
        desk.agent().invoke(None, THREAD, interrupt_after=["model"])


def payer(folder, is_killed=False):
    def pay() -> str:
        """Pay."""
        with Path(folder, "payments").open("a") as payments:
            payments.write("x")
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        return "Paid"

    model, review = ScriptedModel([("pay", {}), "Done"]), HumanInTheLoopMiddleware({"pay": True})
    agent = create_agent(model, [pay], middleware=[review], checkpointer=Path(folder, "runs.db"))
    return agent.thread("1")


@pytest.mark.slow
def test_an_approved_tool_that_is_killed_does_not_run_again_unasked(tmp_path):
    thread, payments = payer(tmp_path), tmp_path / "payments"
    thread.run({"messages": "Pay"})
    command = [sys.executable, "-m", "tests.agents.test_approvals", tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL

    (question,) = thread.resume().interrupts
    assert "pay" in question.value["step"]
    assert payments.read_text() == "x"
    copy = thread.fork("2")
    assert said(thread.resume({"result": "It went out"}).value) == ["Pay", "It went out", "Done"]
    assert payments.read_text() == "x"
    copy.resume()
    assert said(copy.resume("retry").value) == ["Pay", "Paid", "Done"]
    assert payments.read_text() == "xx"


if __name__ == "__main__":
    payer(sys.argv[1], is_killed=True).resume(APPROVE)


def test_batch_returns_the_state_of_a_paused_run_as_invoke_does(saver):
    (state,) = Desk(saver).agent().batch([{"messages": "Pay"}], THREAD)
    assert (said(state), len(state["__interrupt__"])) == (["Pay", "Looked"], 1)
