"""What a workload is, and what every workload uses."""

import time
from collections.abc import Callable
from dataclasses import dataclass

TIMES = "\N{MULTIPLICATION SIGN}"
TIME_UNITS = ("µs", "ms")
WITH_DBOS = ("flowfn", "LangGraph", "DBOS", "floor")


@dataclass(frozen=True)
class Workload:
    title: str
    measure: Callable
    unit: str = "ms"
    on_disk: bool = True
    engines: tuple = ("flowfn", "LangGraph", "floor")  # The others have no such mode.
    too_slow: tuple = ()  # Engines that have the mode, and run it only with `--slow`.
    scale: float = 1  # Its size, as a multiple of `--size`.
    once: bool = False  # To save time, it has one sample unless `--slow` is given.

    def size_at(self, size):
        return max(1, round(size * self.scale))

    def title_at(self, size):
        size = self.size_at(size)
        return self.title.format(size=size, turns=chat_turns(size), long=size * 100)


def per_task(title, measure, **options):
    """A workload that returns the milliseconds of `size` tasks, shown as the µs of one."""

    def microseconds(engine, size, path):
        return 1000 * measure(engine, size, path) / size

    return Workload(title, microseconds, unit="µs", **options)


def chat_turns(size):
    return max(1, size * 2 // 5)


class Timer:
    def __enter__(self):
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.ms = 1000 * (time.perf_counter() - self._start)


def check(got, expected):
    if got != expected:
        raise AssertionError(f"The result is {got!r:.200}, not {expected!r:.200}.")


def invoke(method, given, thread="bench"):
    return method(given, {"configurable": {"thread_id": thread}}, durability="sync")


def timed_run(engine, path, body, size, expected):
    with engine.saver(path) as saver:
        flow = engine.entrypoint(checkpointer=saver)(body)
        invoke(flow.invoke, 1, "opening")  # Opens the file and makes its tables.
        with Timer() as timer:
            result = invoke(flow.invoke, size)
    check(result, expected)
    return timer.ms
