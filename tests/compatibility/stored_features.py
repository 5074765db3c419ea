"""Programs that use what format 2 added. Editing them spoils the test of its databases.

`stored_programs` writes these databases along with its own.
"""

import hashlib
import operator
from argparse import Namespace
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, TypedDict

from flowfn import (
    DatabaseStore,
    Limit,
    current_transaction,
    entrypoint,
    interrupt,
    rollback,
    task,
)
from flowfn.evals import Case, evaluate
from flowfn.graph import START, StateGraph
from tests.compatibility.stored_programs import broken, on, work

OPTIONS = {"encrypted": {"encrypt": hashlib.sha256(b"not so secret").hexdigest()}}
APPROVE = {"decisions": [{"type": "approve"}]}


class Basket:
    def __init__(self):
        self.items = []

    @task(changes="self")
    def add(self, item, options):
        work("add")
        self.items.append(item * options.count)


def fill():
    basket, options = Basket(), Namespace(count=2)
    for item in "ab":
        basket.add(item, options).result()
    basket.add(interrupt("What else?"), options).result()
    return basket.items


@task(limit=Limit("carrier", concurrency=1, rate=100))
def book(seat):
    work("book")
    return seat


@task
def release(seat):
    work(f"release {seat}")


def trip(seat):
    with rollback() as undo:
        undo(release, book(seat).result())
        if not interrupt("Confirm?"):
            raise LookupError("declined")
    return seat


def service(saver):
    """The flows, by their names."""
    flows = {fn.__name__: entrypoint(fn, checkpointer=saver) for fn in (fill, trip)}

    @entrypoint(checkpointer=saver, name="tour")
    def tour(seats):
        return [child.result() for child in [flows["trip"].spawn(seat) for seat in seats]]

    @entrypoint(checkpointer=saver, name="ship")
    def ship(parcel):
        work(parcel)

    @task(transaction=Path(saver.path), name="pay")
    def pay(total):
        work("pay")
        current_transaction().execute("CREATE TABLE payments AS SELECT ? AS total", [total])
        return total

    @entrypoint(checkpointer=saver, name="checkout")
    def checkout(total):
        return pay(total).result(), interrupt("Receipt?")

    @entrypoint(checkpointer=saver, name="script", resumable=True)
    def script(seat):
        booked = book(seat).result()
        work("report")
        return booked

    return flows | {flow.name: flow for flow in (tour, ship, checkout, script)}


def notes(saver):
    def embed(texts):
        return [[text.count("tea"), text.count("rain")] for text in texts]

    return DatabaseStore(saver, index={"embed": embed, "fields": ["text"]})


def doubled(number):
    return 2 * number


def correct(output, expected):
    return output == expected


def write_service(saver):
    flows = service(saver)
    flows["fill"].thread("fill").run()
    flows["trip"].thread("trip").run("7A")
    flows["tour"].thread("tour").run(["8B"])
    flows["checkout"].thread("checkout").run(30)
    flows["ship"].thread("slow", priority=-1).enqueue("catalogue")
    flows["ship"].thread("urgent", priority=5).enqueue("medicine")
    flows["ship"].thread("later", delay=timedelta(days=1)).enqueue("gift")
    flows["ship"].thread("too late", deadline=timedelta(days=1)).enqueue("cake")
    broken.add("report")
    with suppress(ConnectionError):
        flows["script"]("9C")
    broken.clear()
    notes(saver).put(("notes",), "weather", {"text": "rain again", "stars": 1})
    notes(saver).put(("notes",), "taste", {"text": "green tea", "stars": 5})
    cases = [Case(1, expected=2), Case(2, expected=5)]
    evaluate(doubled, cases, [correct], name="sums", checkpointer=saver)


class Log(TypedDict):
    lines: Annotated[list, operator.add]


def remembering(saver):
    def hear(state):
        return {"lines": [interrupt("Say?")]}

    inner = StateGraph(Log).add_node(hear).add_edge(START, "hear").compile(checkpointer=True)

    def ask(state):
        return {"lines": ["".join(inner.invoke({"lines": []})["lines"])]}

    return StateGraph(Log).add_node(ask).add_edge(START, "ask").compile(saver)


def find_order() -> str:
    """Find the order."""
    work("find_order")
    return "a lamp"


def refund() -> str:
    """Pay the money back."""
    work("refund")
    return "paid"


def turn(results):
    """The tool that a model calls after so many results, or None if it has done."""
    work(f"turn {results}")
    return ["find_order", "refund", None][results]


def our_agent(saver):
    from flowfn.agents import ScriptedModel, create_agent
    from flowfn.agents.middleware import HumanInTheLoopMiddleware

    def reply(messages):
        tool = turn(sum(message.type == "tool" for message in messages))
        return [(tool, {})] if tool else messages[-1].text

    review = HumanInTheLoopMiddleware({"refund": True})
    agent = create_agent(ScriptedModel(reply), [find_order, refund], middleware=[review])

    @entrypoint(checkpointer=saver, name="ours")
    def ours(text):
        return agent.invoke({"messages": text})["messages"][-1].text

    return ours


def pydantic_agent(saver):
    from pydantic_ai import Agent, ModelResponse, TextPart, Tool, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from flowfn.integrations.pydantic_ai import FlowfnDurability

    def reply(messages, info):
        tool = turn(len(messages) // 2)
        part = ToolCallPart(tool, {}) if tool else TextPart(messages[-1].parts[0].content)
        return ModelResponse([part])

    tools = [Tool(find_order), Tool(refund, requires_approval=True)]
    agent = Agent(FunctionModel(reply), name="a", tools=tools, capabilities=[FlowfnDurability()])

    @entrypoint(checkpointer=saver, name="pydantic")
    async def pydantic(text):
        return (await agent.run(text)).output

    return pydantic


def openai_agent(saver):
    from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
    from agents.testing import assistant_message, function_call

    from flowfn.integrations.openai_agents import durable

    class Stored(Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *_, **__):
            tool = turn(len(input) // 2)
            if tool:
                return ModelResponse([function_call(tool, {}, call_id=tool)], Usage(), None)
            return ModelResponse([assistant_message(input[-1]["output"])], Usage(), None)

    tools = [function_tool(find_order), function_tool(refund, needs_approval=True)]
    agent = durable(Agent("Clerk", model=Stored(), tools=tools))

    @entrypoint(checkpointer=saver, name="openai")
    async def openai(text):
        config = RunConfig(tracing_disabled=True)
        return (await Runner.run(agent, text, run_config=config)).final_output

    return openai


AGENTS = {"ours": our_agent, "pydantic": pydantic_agent, "openai": openai_agent}


def write_frameworks(saver):
    graph = remembering(saver)
    graph.invoke({"lines": []}, on("memory"))
    graph.thread("memory").resume("a")
    graph.invoke({"lines": []}, on("memory"))
    for name, make in AGENTS.items():
        make(saver).thread(name).run("My lamp is broken")


WRITERS = {"service": write_service, "encrypted": write_service, "frameworks": write_frameworks}
