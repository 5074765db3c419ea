"""What `create_react_agent` and `ToolNode` do in their own way."""

from dataclasses import dataclass
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import InjectedToolCallId, tool

from flowfn import Command, SqliteSaver
from flowfn.agents import ScriptedModel, ToolNode, create_react_agent
from flowfn.agents.chat_agent_executor import AgentStatePydantic
from flowfn.graph import START, InvalidGraphError, MessagesState, StateGraph, add_messages

HI = {"messages": "Hi"}
THREAD = {"configurable": {"thread_id": "1"}}
ADD = ("add", {"a": 1, "b": 2})


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def said(state):
    return [each.text for each in state["messages"]]


def calling(name):
    return {"messages": [AIMessage("", tool_calls=[{"name": name, "args": {}, "id": "1"}])]}


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_only_the_failed_call_runs_again(tmp_path, version):
    ran = []

    def pay(to: str) -> str:
        """Pay."""
        ran.append(to)
        if to == "Bob" and ran.count(to) == 1:
            raise OSError
        return to

    model = ScriptedModel([[("pay", {"to": "Ada"}), ("pay", {"to": "Bob"})], "Paid"])

    def agent():
        saver = SqliteSaver(tmp_path / "flows.db")
        return create_react_agent(model, [pay], checkpointer=saver, version=version)

    with pytest.raises(OSError):
        agent().invoke(HI, THREAD)
    assert said(agent().invoke(None, THREAD)) == ["Hi", "", "Ada", "Bob", "Paid"]
    assert (sorted(ran), len(model.requests)) == (["Ada", "Bob", "Bob"], 2)


def test_it_apologizes_when_the_steps_run_out():
    agent = create_react_agent(ScriptedModel(lambda messages: ADD), [add])
    *earlier, last = said(agent.invoke(HI, {"recursion_limit": 6}))
    assert earlier == ["Hi", "", "3", "", "3"]
    assert "ran out of steps" in last


def test_it_stops_after_three_unreadable_calls():
    call = {"name": "add", "args": "{", "id": None, "error": None}
    model = ScriptedModel(lambda messages: AIMessage("", invalid_tool_calls=[call]))
    assert "valid tool call" in said(create_react_agent(model, [add]).invoke(HI))[-1]
    assert len(model.requests) == 3


def test_a_hooks_input_is_for_one_turn():
    def hook(state):
        return {"llm_input_messages": ["Other"]} if len(state["messages"]) == 1 else {}

    model = ScriptedModel([ADD, "Done"])
    create_react_agent(model, [add], pre_model_hook=hook).invoke(HI, {"recursion_limit": 9})
    assert [[each.text for each in seen] for seen in model.requests] == [["Other"], ["Hi", "", "3"]]


def test_a_wrapped_model_keeps_its_settings_and_gets_the_tools_once():
    model = ScriptedModel(["Done"])
    for given in (model.bind(seed=1), model.bind_tools([add], seed=1)):
        create_react_agent(given | RunnableLambda(lambda message: message), [add]).invoke(HI)
    assert model.bindings == [{"tools": ["add"], "seed": 1}] * 2


def test_mistakes_are_named():
    model = ScriptedModel(["Done"])
    with pytest.raises(InvalidGraphError, match=r"has the tools \['add'\] bound"):
        create_react_agent(model.bind_tools([add]), [])
    with pytest.raises(InvalidGraphError, match="needs the key 'structured_response'"):
        create_react_agent(model, [], state_schema=MessagesState, response_format=dict)
    with pytest.raises(ValueError, match=r"no ToolMessage.*add \(1\)"):
        create_react_agent(model, [add]).invoke(calling("add"))
    assert not model.requests


def test_a_call_gets_one_result():
    def twice(id: Annotated[str, InjectedToolCallId]):
        """Answer twice."""
        return [ToolMessage(text, tool_call_id=id) for text in "ab"]

    with pytest.raises(ValueError, match="more than one result"):
        ToolNode([twice]).invoke(calling("twice"))


def test_a_command_from_a_graph_in_a_tool_is_no_error():
    def only(node):
        return StateGraph(MessagesState).add_node("only", node).add_edge(START, "only").compile()

    inner = only(lambda state: Command(graph=Command.PARENT, update={"messages": ["Up"]}))

    def descend():
        """Run a graph."""
        return inner.invoke(HI)

    graph = only(ToolNode([descend], handle_tool_errors=True))
    assert said(graph.invoke(calling("descend"))) == ["", "Up"]


def test_a_command_that_edits_or_answers_waiting_calls_is_obeyed(tmp_path):
    options = {"checkpointer": SqliteSaver(tmp_path / "flows.db"), "interrupt_before": ["tools"]}
    agent = create_react_agent(ScriptedModel([[ADD, ADD], "Done"]), [add], **options)
    asked = agent.invoke(HI, THREAD)["messages"][-1]
    asked.tool_calls[1]["args"]["b"] = 40
    refusal = ToolMessage("No", tool_call_id=asked.tool_calls[0]["id"])
    state = agent.invoke(Command(update={"messages": [asked, refusal]}), THREAD)
    assert said(state) == ["Hi", "", "No", "41", "Done"]


def test_an_error_is_told_with_its_class():
    def fail():
        """Fail."""
        raise KeyError("city")

    state = ToolNode([fail], handle_tool_errors=True).invoke(calling("fail"))
    assert said(state) == ["Error: KeyError: 'city'\nTry again."]


@dataclass(frozen=True)
class Frozen:
    messages: Annotated[list, add_messages]


@pytest.mark.parametrize("schema", [AgentStatePydantic, Frozen])
def test_a_prompt_sees_a_hooks_input_in_a_state_of_its_class(schema):
    agent = create_react_agent(
        ScriptedModel(lambda messages: messages[0].text),
        [],
        state_schema=schema,
        pre_model_hook=lambda state: {"llm_input_messages": ["Other"]},
        prompt=lambda state: f"{isinstance(state, schema)} {state.messages}",
    )
    assert said(agent.invoke(HI)) == ["Hi", "True ['Other']"]
