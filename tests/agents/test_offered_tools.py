"""Tools that a wrapper offers the model, and results that answer no call."""

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool

from flowfn import Command, FlowWarning, UsageError
from flowfn.agents import ScriptedModel, ToolNode, create_agent
from flowfn.agents.middleware import wrap_model_call, wrap_tool_call

HI = {"messages": "Hi"}


@tool
def extra() -> str:
    """Do more."""
    return "Ran"


def told(offered, tools=(), middleware=()):
    @wrap_model_call
    def offer(request, handler):
        return handler(request.override(tools=[offered]))

    model = ScriptedModel([("extra", {}), "Done"])
    agent = create_agent(model, tools, middleware=[offer, *middleware])
    return agent.invoke(HI)["messages"][2].text


def test_offering_a_tool_that_nothing_can_run_is_warned_of():
    with pytest.warns(FlowWarning, match="the tool 'extra', which the agent cannot run"):
        assert "no tool is named 'extra'" in told(extra)


def test_there_is_no_warning_if_the_agent_a_wrapper_or_the_provider_can_run_it():
    @wrap_tool_call
    def bring(request, handler):
        return handler(request.override(tool=extra))

    assert told(extra.model_copy(update={"description": "Other words."}), [extra]) == "Ran"
    assert told(extra, middleware=[bring]) == "Ran"
    assert told({"type": "web_search"}, [extra]) == "Ran"


def test_a_wrapper_s_runtime_goes_by_the_public_name():
    @wrap_tool_call
    def name_it(request, handler):
        return ToolMessage(type(request.runtime).__name__, tool_call_id="")

    assert told(extra, middleware=[name_it]) == "ToolRuntime"


@pytest.mark.parametrize("wrapper", [None, lambda request, handler: handler(request)])
@pytest.mark.parametrize(
    "result",
    [
        Command(update={"messages": []}),
        [Command(update={"messages": []})],
        [ToolMessage("a", tool_call_id="1"), ToolMessage("b", tool_call_id="1")],
    ],
)
def test_handle_tool_errors_covers_a_result_that_does_not_answer_once(result, wrapper):
    def broken():
        """Answer badly."""
        return result

    def run(handling):
        node = ToolNode([broken], handle_tool_errors=handling, wrap_tool_call=wrapper)
        return node.invoke([AIMessage("", tool_calls=[{"name": "broken", "args": {}, "id": "1"}])])

    for handling in True, ValueError:
        (message,) = run(handling)
        assert (message.status, message.tool_call_id) == ("error", "1")
    for handling in False, KeyError:
        with pytest.raises(UsageError, match="tool broken"):
            run(handling)
