"""A model that calls a tool in each round: flowfn's `create_agent` against LangChain's."""

import random
import string
from functools import partial
from importlib import import_module

from benchmarks.measuring import Timer, Workload, check, invoke

ENGINES = ("flowfn", "LangGraph")


def look_up(page: int) -> str:
    """Read a page."""
    return "".join(random.Random(page).choices(string.ascii_letters + " ", k=200))


def model_for(rounds):
    from flowfn.agents import ScriptedModel

    def reply(messages):
        page = len(messages) // 2
        return ("look_up", {"page": page}) if page < rounds else "Done"

    return ScriptedModel(reply)


def agent_loop(engine, rounds, path):
    home = "flowfn" if engine.IMPORT == "flowfn" else "langchain"
    create_agent = import_module(f"{home}.agents").create_agent
    with engine.saver(path) as saver:
        invoke(create_agent(model_for(0), checkpointer=saver).invoke, {"messages": "Hi"}, "opening")
        agent = create_agent(model_for(rounds), [look_up], checkpointer=saver)
        with Timer() as timer:
            result = invoke(agent.invoke, {"messages": "Read"})
    check([each.text for each in result["messages"][2::2]], list(map(look_up, range(rounds))))
    return timer.ms


def bare_loop(rounds):
    """The same calls of the model and the tool, with no agent."""
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool

    reader, messages = tool(look_up), [HumanMessage("Read")]
    model = model_for(rounds).bind_tools([reader])
    with Timer() as timer:
        while (reply := model.invoke(list(messages))).tool_calls:
            messages += reply, reader.invoke(reply.tool_calls[0])
    return timer.ms


def overhead(engine, rounds, path):
    return 1000 * (agent_loop(engine, rounds, path) - bare_loop(rounds)) / rounds


def bytes_per_round(engine, rounds, path):
    agent_loop(engine, rounds, path)
    return sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*")) / rounds


_workload = partial(Workload, engines=ENGINES, scale=0.2)
_OVERHEAD, _STORED = "Agent of {size:,} rounds, overhead per round", "Agent of {size:,} rounds"

AGENTS = {
    "agent-memory": _workload(f"{_OVERHEAD}, in memory", overhead, "µs", on_disk=False),
    "agent": _workload(f"{_OVERHEAD}, SQLite", overhead, "µs"),
    "agent-size": _workload(f"{_STORED}, stored per round", bytes_per_round, "bytes", once=True),
}
