"""A tool of `create_react_agent` cannot change the conversation, though few get a copy of it."""

from typing import Annotated, Any

import pytest

from flowfn import InMemorySaver
from flowfn.agents import InjectedState, ScriptedModel, create_react_agent


def spoil_arguments(rows: Any) -> str:
    """Change the arguments."""
    rows.append("spoiled")
    return "ok"


def spoil_state(rows: Any, state: Annotated[Any, InjectedState]) -> str:
    """Change the state."""
    state["messages"][0].content = "spoiled"
    return "ok"


@pytest.mark.parametrize("tool", [spoil_arguments, spoil_state])
def test_a_tool_changes_only_its_own_copy(tool):
    model = ScriptedModel(lambda seen: "Done" if seen[1:] else (tool.__name__, {"rows": [1]}))
    agent = create_react_agent(model, [tool], checkpointer=InMemorySaver())
    result = agent.invoke({"messages": "Hi"}, {"configurable": {"thread_id": "t"}})
    question, asked, answer, _ = result["messages"]
    assert (question.content, answer.content) == ("Hi", "ok")
    assert asked.tool_calls[0]["args"] == {"rows": [1]}
