"""The work. To add some, write a function of (engine, size, path) and list it in `WORKLOADS`.

The function checks its results, and returns one figure in the workload's unit.
"""

import asyncio
import os
import random
import string
import subprocess
import sys
from statistics import median
from typing import TypedDict

from benchmarks.agents import AGENTS
from benchmarks.measuring import (
    TIMES,
    WITH_DBOS,
    Timer,
    Workload,
    chat_turns,
    check,
    invoke,
    per_task,
    timed_run,
)
from benchmarks.payloads import PAYLOADS


def increment(number):
    return number + 1


async def aincrement(number):
    return number + 1


def count_up(step, size):
    number = 0
    for _ in range(size):
        number = step(number).result()
    return number


def chain(engine, size, path):
    step = engine.task(increment)

    def body(size):
        return count_up(step, size)

    return timed_run(engine, path, body, size, size)


def later_chain(engine, size, path):
    """SQLite's write-ahead log grows for the first 1,000 commits, which makes them slower."""
    step = engine.task(increment)

    def body(size):
        count_up(step, size)
        with Timer() as timer:
            result = count_up(step, size)
        times.append(timer.ms)
        return result

    times = []
    timed_run(engine, path, body, size, size)
    return times[-1]


def async_chain(engine, size, path):
    step = engine.task(aincrement)

    async def body(size):
        number = 0
        for _ in range(size):
            number = await step(number)
        return number

    async def main():
        async with engine.asaver(path) as saver:
            flow = engine.entrypoint(checkpointer=saver)(body)
            await invoke(flow.ainvoke, 1, "opening")
            with Timer() as timer:
                result = await invoke(flow.ainvoke, size)
        check(result, size)
        return timer.ms

    return asyncio.run(main())


def fan_out(engine, size, path):
    step = engine.task(increment)

    def body(size):
        futures = [step(number) for number in range(size)]
        return [future.result() for future in futures]

    return timed_run(engine, path, body, size, list(range(1, size + 1)))


def replay(engine, size, path):
    calls = []

    @engine.task
    def step(number):
        calls.append(number)
        return number + 1

    def body(size):
        return [count_up(step, size), engine.interrupt("Go on?")]

    with engine.saver(path) as saver:
        flow = engine.entrypoint(checkpointer=saver)(body)
        check(list(invoke(flow.invoke, size)), ["__interrupt__"])
        with Timer() as timer:
            result = invoke(flow.invoke, engine.Command(resume="yes"))
    check(result, [size, "yes"])
    check(len(calls), size)
    return timer.ms - getattr(flow, "queued_ms", 0)  # DBOS polls a queue, which is no replay.


def whole_run(engine, runs, path):
    step = engine.task(increment)

    def body(number):
        return step(number).result()

    with engine.saver(path) as saver:
        flow = engine.entrypoint(checkpointer=saver)(body)
        invoke(flow.invoke, 0, "opening")
        with Timer() as timer:
            results = [invoke(flow.invoke, number, f"run-{number}") for number in range(runs)]
    check(results, list(range(1, runs + 1)))
    return timer.ms


def concurrent_runs(engine, runs, path):
    """Return the microseconds per task of runs that all start at once."""
    step, tasks = engine.task(aincrement), 10

    async def body(number):
        for _ in range(tasks):
            number = await step(number)
        return number

    async def run(flow, number):
        return await invoke(flow.ainvoke, number, f"run-{number}")

    async def main():
        async with engine.asaver(path) as saver:
            flow = engine.entrypoint(checkpointer=saver)(body)
            await invoke(flow.ainvoke, 0, "opening")
            with Timer() as timer:
                results = await asyncio.gather(*(run(flow, number) for number in range(runs)))
        check(results, list(range(tasks, runs + tasks)))
        return 1000 * timer.ms / (runs * tasks)

    return asyncio.run(main())


def slowdown(engine, size, path):
    """Return what a task costs in a chain 100 times as long, as a multiple."""

    def cost(tasks, name):
        return chain(engine, tasks, path and path.with_name(f"{name}.db")) / tasks

    before = [cost(size, f"before-{turn}") for turn in range(2)]
    long = cost(100 * size, "long")
    after = [cost(size, f"after-{turn}") for turn in range(2)]
    return long / median(before + after)


def import_time(engine, size, path):
    """Time the import in a new interpreter. The warm-up has written the bytecode."""
    source = (
        f"from time import perf_counter as now; start = now(); import {engine.IMPORT}; "
        "print(1000 * (now() - start))"
    )
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", source], env=env))


def stored_bytes(path):
    return sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*"))


def bytes_per_task(engine, size, path):
    def file_size(tasks, name):
        file = path.with_name(name)
        chain(engine, tasks, file)
        return stored_bytes(file)

    return (file_size(size + 1, "long.db") - file_size(1, "short.db")) / size


class Count(TypedDict):
    left: int


def graph_loop(engine, size, path):
    builder = engine.StateGraph(Count)
    builder.add_node("step", lambda state: {"left": state["left"] - 1})
    builder.set_entry_point("step")
    builder.add_conditional_edges("step", lambda state: "step" if state["left"] else "__end__")
    with engine.saver(path) as saver:
        graph = builder.compile(checkpointer=saver)
        invoke(graph.invoke, {"left": 1}, "opening")
        with Timer() as timer:
            result = invoke(graph.invoke, {"left": size})
    check(result, {"left": 0})
    return timer.ms


def text(seed):
    return "".join(random.Random(seed).choices(string.ascii_letters + " ", k=200))


def graph_chat(engine, size, path):
    """Hold a chat, and return the time of its last turn."""
    from langchain_core.messages import AIMessage, HumanMessage

    def reply(state):
        return {"messages": [AIMessage(text(state["messages"][-1].content))]}

    builder = engine.StateGraph(engine.MessagesState)
    builder.add_node("reply", reply)
    builder.set_entry_point("reply")
    said = []
    with engine.saver(path) as saver:
        graph = builder.compile(checkpointer=saver)
        for turn in range(chat_turns(size)):
            question = text(turn)
            with Timer() as timer:
                result = invoke(graph.invoke, {"messages": [HumanMessage(question)]})
            said += [question, text(question)]
    check([message.content for message in result["messages"]], said)
    return timer.ms


def graph_chat_size(engine, size, path):
    graph_chat(engine, size, path)
    return stored_bytes(path) / 1e6


WORKLOADS = {
    "chain-memory": per_task("Chain of {size:,}, in memory", chain, on_disk=False),
    "chain-memory-async": per_task(
        "Chain of {size:,}, in memory, async", async_chain, on_disk=False
    ),
    "chain": per_task("Chain of {size:,}, SQLite", chain, engines=WITH_DBOS),
    "chain-later": per_task("The next {size:,} of that chain, SQLite", later_chain),
    "chain-async": per_task("Chain of {size:,}, SQLite, async", async_chain, engines=WITH_DBOS),
    "fan-out": per_task("Fan-out of {size:,}, SQLite", fan_out, engines=WITH_DBOS),
    "replay": per_task("Replay of {size:,}, SQLite", replay, engines=WITH_DBOS),
    "whole-run-memory": per_task(
        "A whole run of one task, in memory", whole_run, scale=0.1, on_disk=False
    ),
    "whole-run": per_task(
        "A whole run of one task, SQLite", whole_run, scale=0.1, engines=WITH_DBOS
    ),
    "concurrent": Workload(
        "{size:,} concurrent async runs of 10 tasks, SQLite",
        concurrent_runs,
        unit="µs",
        engines=WITH_DBOS,
        too_slow=("DBOS",),
        once=True,
    ),
    "long-chain-memory": Workload(
        "Chain of {long:,} against {size:,}, per task, in memory",
        slowdown,
        unit=TIMES,
        on_disk=False,
        engines=("flowfn",),
        once=True,
    ),
    "long-chain": Workload(
        "Chain of {long:,} against {size:,}, per task, SQLite",
        slowdown,
        unit=TIMES,
        engines=("flowfn",),
        once=True,
    ),
    "bytes": Workload(
        "Storage per task, SQLite", bytes_per_task, unit="bytes", engines=WITH_DBOS, once=True
    ),
    "import": Workload("Import", import_time, engines=WITH_DBOS),
    **PAYLOADS,
    "graph-loop-memory": per_task("Graph loop of {size:,}, in memory", graph_loop, on_disk=False),
    "graph-loop": per_task("Graph loop of {size:,}, SQLite", graph_loop),
    "graph-chat": Workload("Graph chat, turn {turns:,}, SQLite", graph_chat, once=True),
    "graph-chat-size": Workload(
        "Graph chat of {turns:,} turns, stored", graph_chat_size, unit="MB", once=True
    ),
    **AGENTS,
}
