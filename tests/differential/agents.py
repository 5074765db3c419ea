"""Run one agent on flowfn and on LangChain, and compare its messages and interrupts."""

import re
from collections.abc import Iterator

from langchain_core.messages import BaseMessage

from flowfn.agents import ScriptedModel
from tests.differential import harness

_HOMES = {
    ("langchain.agents", "flowfn.agents"): "AgentState create_agent",
    ("langchain.tools", "flowfn.agents"): "InjectedState InjectedStore ToolRuntime",
    ("langgraph.prebuilt", "flowfn.agents"): "ToolNode tools_condition",
    ("langchain.agents.structured_output", "flowfn.agents"): "ProviderStrategy ToolStrategy",
    ("langchain.agents.middleware", "flowfn.agents.middleware"): "AgentMiddleware "
    "ExtendedModelResponse HumanInTheLoopMiddleware ModelResponse after_agent after_model "
    "before_agent before_model dynamic_prompt hook_config wrap_model_call wrap_tool_call",
}
for (theirs, ours), names in _HOMES.items():
    for name in names.split():
        harness.add_name(name, langgraph=theirs, flowfn=ours)

HI = {"messages": [("user", "Hi")]}
THREAD = harness.on("1")

# Each library words its own feedback to the model.
_FEEDBACK = re.compile(r"Error\b|User rejected|A reviewer rejected")
_OWN_KEYS = {"approved_tool_calls", "hitl_edited_tool_calls"}
_EDIT_NOTICE = re.compile(r"^(Note: a human reviewer|A reviewer changed).*:\n", re.DOTALL)


def agent(lib, script, tools=(), **options):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    return lib.create_agent(model, tools, **{"checkpointer": lib.InMemorySaver(), **options})


def plain(value):
    """Without ids, the wording of feedback, and what each library keeps of a review."""
    if isinstance(value, BaseMessage):
        text = _EDIT_NOTICE.sub("<edited> ", value.text)
        text = "<feedback>" if value.type == "tool" and _FEEDBACK.match(text) else text
        fields = ("name", "tool_calls", "tool_call_id", "status", "artifact")
        return [value.type, text, *(getattr(value, field, None) for field in fields)]
    if type(value).__name__ == "Interrupt":
        return {"interrupt": plain(value.value)}
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key not in _OWN_KEYS}
    return [plain(each) for each in value] if isinstance(value, list | tuple | Iterator) else value
