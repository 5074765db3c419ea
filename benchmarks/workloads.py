"""The work. To add some, write a function of (engine, size, path) and list it in `WORKLOADS`.

The function checks its results, and returns one figure in the workload's unit.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    title: str
    measure: Callable
    unit: str = "ms"
    on_disk: bool = True


class Timer:
    def __enter__(self):
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.ms = 1000 * (time.perf_counter() - self._start)


def check(got, expected):
    if got != expected:
        raise AssertionError(f"The result is {got!r}, not {expected!r}.")


def invoke(method, given, thread="bench"):
    return method(given, {"configurable": {"thread_id": thread}}, durability="sync")


def increment(number):
    return number + 1


async def aincrement(number):
    return number + 1


def count_up(step, size):
    number = 0
    for _ in range(size):
        number = step(number).result()
    return number


def timed_run(engine, path, body, size, expected):
    with engine.saver(path) as saver:
        flow = engine.entrypoint(checkpointer=saver)(body)
        invoke(flow.invoke, 1, "opening")  # Opens the file and makes its tables.
        with Timer() as timer:
            result = invoke(flow.invoke, size)
    check(result, expected)
    return timer.ms


def chain(engine, size, path):
    step = engine.task(increment)

    def body(size):
        return count_up(step, size)

    return timed_run(engine, path, body, size, size)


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
    return timer.ms


def whole_run(engine, size, path):
    step, runs = engine.task(increment), max(1, size // 10)

    def body(number):
        return step(number).result()

    with engine.saver(path) as saver:
        flow = engine.entrypoint(checkpointer=saver)(body)
        invoke(flow.invoke, 0, "opening")
        with Timer() as timer:
            results = [invoke(flow.invoke, number, f"run-{number}") for number in range(runs)]
    check(results, list(range(1, runs + 1)))
    return timer.ms / runs


def bytes_per_task(engine, size, path):
    def file_size(tasks, name):
        file = path.with_name(name)
        chain(engine, tasks, file)
        return sum(part.stat().st_size for part in file.parent.glob(f"{name}*"))

    return (file_size(size + 1, "long.db") - file_size(1, "short.db")) / size


WORKLOADS = {
    "chain-memory": Workload("Chain of {size:,}, in memory", chain, on_disk=False),
    "chain-memory-async": Workload(
        "Chain of {size:,}, in memory, async", async_chain, on_disk=False
    ),
    "chain": Workload("Chain of {size:,}, SQLite", chain),
    "chain-async": Workload("Chain of {size:,}, SQLite, async", async_chain),
    "fan-out": Workload("Fan-out of {size:,}, SQLite", fan_out),
    "replay": Workload("Replay of {size:,}, SQLite", replay),
    "whole-run": Workload("A whole run of one task, SQLite", whole_run),
    "bytes": Workload("Storage per task, SQLite", bytes_per_task, unit="bytes"),
}
