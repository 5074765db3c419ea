"""An agent that talks to the local OpenAI server. Run this file to have a process to kill."""

import sys
from pathlib import Path

from tests.models.openai_server import Call

ANSWER = ["The ", "sum ", "is ", "6."]
SCRIPT = [*(Call("add", a=turn, b=1) for turn in range(3)), "".join(ANSWER)]


def adder(model, folder):
    from flowfn.agents import create_agent

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        with Path(folder, "calls").open("a") as calls:
            calls.write(str(a))
        return a + b

    return create_agent(model, [add], checkpointer=Path(folder, "runs.db"))


def client(url, **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="m", base_url=url, api_key="dummy", **options)


THREAD = {"configurable": {"thread_id": "1"}}

if __name__ == "__main__":
    agent = adder(client(sys.argv[1]), sys.argv[2])
    list(agent.stream({"messages": "Add"}, THREAD, stream_mode="messages"))
