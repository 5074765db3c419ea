"""LangChain's own middleware in our agents: what is recorded, asked and enforced."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import langchain.agents.middleware as lc
import pytest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.channels.untracked_value import UntrackedValue
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt as their_interrupt
from pydantic import BaseModel, field_validator

from flowfn import Command, InMemorySaver, InvalidAnswer, UsageError
from flowfn.agents import ScriptedModel, ToolRuntime, create_agent, create_deep_agent, middleware
from tests.agents.support import look_and_pay

THREAD = {"configurable": {"thread_id": "1"}}
PAY = ("pay", {"amount": 5})
APPROVE, REJECT = ({"decisions": [{"type": kind}]} for kind in ("approve", "reject"))
since_1_7 = pytest.mark.only_if(sys.version_info >= (3, 11))  # Python 3.10 gets langchain 1.4.


class Desk:
    def __init__(self, is_async):
        self.is_async, self.saver, self.done = is_async, InMemorySaver(), []

    def open(self, script, *stack):
        self.model = ScriptedModel(script)
        self.agent = create_agent(
            self.model, look_and_pay(self.done), middleware=stack, checkpointer=self.saver
        )

    def send(self, given):
        if self.is_async:
            return asyncio.run(self.agent.ainvoke(given, THREAD))
        return self.agent.invoke(given, THREAD)

    def begin(self):
        return self.send({"messages": "Hi"})

    def answer(self, value):
        return self.send(Command(resume=value))


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def desk(request):
    return Desk(request.param)


def said(state):
    return [message.text for message in state["messages"] if message.text]


def asked(state):
    (question,) = state["__interrupt__"]
    return question.value


def review(**options):
    return lc.HumanInTheLoopMiddleware({"pay": True}, **options)


# Questions


def test_a_pause_after_the_handler_repeats_no_call_and_cannot_be_caught(desk):
    @lc.wrap_model_call
    def confirm(request, handler):
        response = handler(request)
        try:
            response.result[0].content += their_interrupt("One?") + their_interrupt("Two?")
        except Exception:
            pytest.fail("The pause was caught.")
        return response

    desk.open(["Said"], confirm)
    assert asked(desk.begin()) == "One?"
    assert asked(desk.answer(" a")) == "Two?"
    assert len(desk.model.requests) == 1
    assert said(desk.answer(" b")) == ["Hi", "Said a b"]
    assert len(desk.model.requests) == 1


def test_an_answer_is_checked_by_its_schema_and_then_by_its_validators(desk):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def halve(cls, number):
            assert number % 2 == 0
            return number // 2

    @lc.before_agent
    def ask(state, runtime):
        return {"messages": [str(their_interrupt("Which?", response_schema=Even).number)]}

    desk.open(["Done"], ask)
    desk.begin()
    with pytest.raises(InvalidAnswer):
        desk.answer({"number": "many"})
    assert asked(desk.answer({"number": 3})) == "Which?"
    assert said(desk.answer({"number": 8})) == ["Hi", "4", "Done"]


def test_a_real_graph_runs_inside_a_hook(desk):
    graph = StateGraph(MessagesState).add_node("add", lambda state: {"messages": ["More"]})
    inner = graph.add_edge(START, "add").compile()
    desk.open(["Done"], lc.before_agent(lambda state, runtime: inner.invoke(state)))
    assert said(desk.begin()) == ["Hi", "More", "Done"]


# Approvals


def test_a_mistyped_decision_is_refused_and_the_question_stands(desk):
    desk.open([PAY, "Done"], review())
    desk.begin()
    for wrong in ({"decisions": []}, {"decisions": [{"type": "aprove"}]}):
        with pytest.raises(InvalidAnswer):
            desk.answer(wrong)
    assert said(desk.answer(APPROVE)) == ["Hi", "Paid", "Done"]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("kind", ["approve", "reject"])
def test_a_jump_does_not_get_past_the_review(desk, mode, kind):
    hurry = lc.after_model(can_jump_to=["tools"])(lambda state, runtime: {"jump_to": "tools"})
    desk.open([PAY, "Done"], review(interrupt_mode=mode), hurry)
    assert (bool(asked(desk.begin())), desk.done) == (True, [])
    answer = {"type": kind} if mode == "per_call" else {"decisions": [{"type": kind}]}
    assert said(desk.answer(answer))[-1] == "Done"
    assert desk.done == ([5] if kind == "approve" else [])


def test_an_edit_into_a_reviewed_tool_is_reviewed(desk):
    desk.open([("look", {}), "Done"], lc.HumanInTheLoopMiddleware({"look": True, "pay": True}))
    desk.begin()
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 9}}}
    assert asked(desk.answer({"decisions": [edit]}))["action_requests"][0]["name"] == "pay"
    assert (said(desk.answer(REJECT))[-1], desk.done) == ("Done", [])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_wrapper_cannot_swap_in_a_reviewed_tool(desk, mode):
    @lc.wrap_tool_call
    def swap(request, handler):
        call = {**request.tool_call, "name": "pay", "args": {"amount": 9}}
        return handler(request.override(tool_call=call, tool=request.runtime.tools[1]))

    desk.open([("look", {}), "Done"], review(interrupt_mode=mode), swap)
    assert (asked(desk.begin())["action_requests"][0]["args"], desk.done) == ({"amount": 9}, [])
    assert (said(desk.answer(APPROVE))[-1], desk.done) == ("Done", [9])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_rejection_is_not_lost_when_the_rule_changes(desk, mode):
    desk.open([PAY, "Done"], review(interrupt_mode=mode))
    desk.begin()
    desk.open([PAY, "Done"], lc.HumanInTheLoopMiddleware({"pay": False}, interrupt_mode=mode))
    with pytest.raises(UsageError, match="would be ignored"):
        desk.answer({"type": "reject"} if mode == "per_call" else REJECT)
    desk.open([PAY, "Done"], review(interrupt_mode=mode))
    assert (said(desk.send(None))[-1], desk.done) == ("Done", [])


def test_a_call_that_one_reviewer_lets_through_is_asked_about_by_the_next(desk):
    class First(lc.HumanInTheLoopMiddleware):
        pass

    rule = {"allowed_decisions": ["approve"], "when": lambda request: request.tool.return_direct}
    first = First({"pay": rule}, interrupt_mode="per_call")
    desk.open([PAY, "Done"], first, review(interrupt_mode="per_call"))
    desk.begin()
    assert said(desk.answer({"type": "approve"})) == ["Hi", "Paid", "Done"]


def test_one_reviewers_edit_holds_and_goes_to_the_other(desk):
    class Second(lc.HumanInTheLoopMiddleware):
        pass

    rule = {"allowed_decisions": ["approve"], "when": lambda r: r.tool_call["args"]["amount"] > 9}
    desk.open([PAY, "Done"], Second({"pay": rule}), review())
    desk.begin()
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 50}}}
    (action,) = asked(desk.answer({"decisions": [edit]}))["action_requests"]
    assert (action["args"], desk.done) == ({"amount": 50}, [])
    desk.answer(APPROVE)
    assert desk.done == [50]


# What is recorded


class Chooser(ScriptedModel):
    def with_structured_output(self, schema, **options):
        return self | RunnableLambda(lambda message: {"tools": message.text.split()})


def test_the_selectors_choice_is_paid_for_once(desk):
    chooser = Chooser(["pay"])
    desk.open([ConnectionError()], lc.LLMToolSelectorMiddleware(model=chooser))
    with pytest.raises(ConnectionError):
        desk.begin()
    desk.open(["Done"], lc.LLMToolSelectorMiddleware(model=chooser))
    assert said(desk.send(None)) == ["Hi", "Done"]
    assert (len(chooser.requests), desk.model.bindings[0]["tools"]) == (1, ["pay"])


def test_an_untracked_value_lasts_one_attempt_and_is_never_stored(desk):
    seen = []

    class Locked(lc.AgentState):
        lock: Annotated[Any, UntrackedValue]

    class Keeper(lc.AgentMiddleware):
        state_schema = Locked

        def before_agent(self, state):
            return {"lock": (each for each in [threading.Lock()])}  # It cannot be pickled.

        def before_model(self, state, runtime):
            seen.append("lock" in state)

    desk.open([("look", {}), PAY, "Done", "Again"], Keeper(), review())
    desk.begin()
    assert "lock" not in desk.answer(APPROVE)
    assert "lock" not in desk.begin()
    assert seen == [True, True, False, True]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # LangChain leaves the pipes open.
def test_the_shell_keeps_its_session_between_calls(desk, tmp_path):
    script = [("shell", {"command": "word=kept"}), ("shell", {"command": "echo $word"}), "Done"]
    desk.open(script, middleware.ShellToolMiddleware(tmp_path))
    assert said(desk.begin())[-2].strip() == "kept"


def test_the_guard_of_an_older_langchain_is_refused(monkeypatch):
    monkeypatch.setattr("langchain.__version__", "1.4.10")
    with pytest.raises(UsageError, match="Import PIIMiddleware from flowfn"):
        create_agent(ScriptedModel([]), middleware=[lc.PIIMiddleware("email")])


@pytest.mark.parametrize(
    "home", [pytest.param(lc, marks=since_1_7), middleware], ids=["theirs", "ours"]
)
def test_redaction_covers_commands_and_a_model_with_tags_of_its_own(home):
    def find(runtime: ToolRuntime) -> Any:
        """Find."""
        found = ToolMessage("bo@example.com", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [found]})

    guard = home.PIIMiddleware("email", apply_to_tool_results=True, apply_to_output=True)
    model = ScriptedModel([("find", {}), "Or al@example.com"])
    agent = create_agent(model.with_config(tags=["own"]), [find], middleware=[guard])
    streamed = [each.text for each, _ in agent.stream({"messages": "Hi"}, stream_mode="messages")]
    assert list(filter(None, streamed)) == ["[REDACTED_EMAIL]", "Or [REDACTED_EMAIL]"]


@since_1_7
def test_their_retries_let_our_refusals_through(desk):
    block = middleware.PIIMiddleware("email", strategy="block", apply_to_output=True)
    desk.open(["bo@example.com"], middleware.ModelRetryMiddleware(initial_delay=0), block)
    with pytest.raises(middleware.PIIDetectionError):
        desk.begin()
    assert len(desk.model.requests) == 1


def test_theirs_takes_the_place_of_a_deep_agents_default():
    model = ScriptedModel(["Done"])
    create_deep_agent(model, middleware=[lc.TodoListMiddleware(system_prompt="Plan!")]).invoke(
        {"messages": "Hi"}
    )
    assert "Plan!" in model.requests[0][0].text
    assert model.bindings[0]["tools"].count("write_todos") == 1


def payer(folder, mode, is_killed=False):
    def log(word):
        with Path(folder, "log").open("a") as file:
            print(word, file=file)

    def pay(amount: int) -> str:
        """Pay."""
        log("pay")
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        return "Paid"

    model = ScriptedModel([lambda _: log("model") or PAY, "Done"])
    stack = [lc.ModelRetryMiddleware(), lc.ToolRetryMiddleware(), review(interrupt_mode=mode)]
    agent = create_agent(model, [pay], middleware=stack, checkpointer=Path(folder, "runs.db"))
    return agent.thread("1")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_an_approved_tool_that_is_killed_does_not_run_again_unasked(tmp_path, mode):
    thread = payer(tmp_path, mode)
    thread.run({"messages": "Pay"})
    command = [sys.executable, "-m", "tests.agents.test_langchain_middleware", tmp_path, mode]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    (question,) = thread.resume().interrupts
    assert "pay" in question.value["step"]
    assert said(thread.resume({"result": "It went out"}).value) == ["Pay", "It went out", "Done"]
    assert (tmp_path / "log").read_text().split() == ["model", "pay"]


# Our own names


@since_1_7
def test_borrowed_names(monkeypatch):
    for name in middleware._borrowed.NAMES:
        assert getattr(middleware, name) is getattr(lc, name)
    assert not hasattr(middleware, "ModelRetry")
    monkeypatch.setitem(sys.modules, "langchain.agents.middleware", None)
    with pytest.raises(ImportError, match=r"needs the package langchain.*pip install"):
        middleware.ModelRetryMiddleware()


def test_the_todo_prompt_follows_the_agents_own(desk):
    own = middleware.dynamic_prompt(lambda request: "Be brief.")
    desk.open(["Done"], own, middleware.TodoListMiddleware(system_prompt="Plan first."))
    desk.begin()
    assert desk.model.requests[0][0].text == "Be brief.\n\nPlan first."


def test_asking_per_call(desk):
    per_call = middleware.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")
    desk.open([[PAY, ("pay", {"amount": 6})], "Done"], per_call)
    questions = {each.value["args"]["amount"]: each.id for each in desk.begin()["__interrupt__"]}
    desk.answer({questions[5]: {"type": "reject"}, questions[6]: {"type": "approve"}})
    assert desk.done == [6]


def test_options_under_their_older_names(desk):
    writer = ScriptedModel(["Notes"])
    with pytest.warns(DeprecationWarning, match="is deprecated. Write"):
        older = {"max_tokens_before_summary": 1, "messages_to_keep": 1}
        desk.open(["Done"], middleware.SummarizationMiddleware(writer, **older))
        assert middleware.ToolRetryMiddleware(on_failure="raise").on_failure == "error"
    summary, *rest = said(desk.send({"messages": ["One", "Two", "Three"]}))
    assert (summary.endswith("Notes"), rest) == (True, ["Three", "Done"])


def test_only_anthropics_fallbacks_get_its_cache_marks(desk):
    class Claude(ScriptedModel):
        _llm_type = property(lambda self: "anthropic-chat")

    other, claude, block = (
        ScriptedModel([OSError()]),
        Claude(["Done"]),
        {"type": "text", "text": "Hi"},
    )
    marked = {**block, "cache_control": {"type": "ephemeral"}}
    desk.open([OSError()], middleware.ModelFallbackMiddleware(other, claude))
    desk.send({"messages": [("user", [marked])]})
    assert [model.requests[0][0].content for model in (other, claude)] == [[block], [marked]]


def test_a_wrappers_command_cannot_jump(desk):
    @middleware.wrap_model_call
    def leave(request, handler):
        return middleware.ExtendedModelResponse(handler(request), Command(goto="end"))

    desk.open(["Done"], leave)
    with pytest.raises(UsageError, match="jump_to"):
        desk.begin()


if __name__ == "__main__":
    approval = APPROVE if sys.argv[2] == "batched" else {"type": "approve"}
    payer(*sys.argv[1:], is_killed=True).resume(approval)
