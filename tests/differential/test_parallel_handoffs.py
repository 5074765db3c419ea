"""Two handoffs in one turn of the model, on both libraries."""

import pytest
from langchain_core.tools import tool

from flowfn.agents import ScriptedModel
from tests.differential import harness
from tests.differential.graphs import START, Log
from tests.differential.harness import differs

harness.add_name("create_react_agent", langgraph="langgraph.prebuilt", flowfn="flowfn.agents")


@pytest.mark.filterwarnings("ignore:create_react_agent")
@differs("Handoffs in parallel", flowfn=2, langgraph=1)
def test_each_handoff_of_a_turn_runs(lib):
    @tool
    def hand_over(job: str):
        """Give a job to the worker."""
        return lib.Command(graph=lib.Command.PARENT, goto=[lib.Send("worker", job)])

    model = ScriptedModel([[("hand_over", {"job": "a"}), ("hand_over", {"job": "b"})]])
    lead = lib.create_react_agent(model, [hand_over])
    builder = lib.StateGraph(Log).add_node("lead", lambda state: lead.invoke({"messages": "Go"}))
    builder.add_node("worker", lambda job: {"log": [job]}).add_edge(START, "lead")
    return len(builder.compile().invoke({"log": []})["log"])
