"""A parent gets the results of all its children, while one worker after another is killed."""

import logging
import os
import random
import re
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from flowfn import Worker, current_step, entrypoint, task
from tests.trials.processes import PATIENCE, Child, Log, Tally, main, new_id, open_saver

CONCURRENCY = 10
# Ten times the children may cost this many times as much. Kills land by chance, and so do replays.
MOST_GROWTH = 20


def open_flows(checkpointer, log):
    flow = entrypoint(checkpointer=open_saver(checkpointer))

    @task
    def square(number):
        log.add("ran", number, current_step().run_id)
        return number * number

    @flow
    def child(number):
        return square(number).result()

    @flow
    def parent(count):
        log.add("attempt")
        return [future.result() for future in [child.spawn(n) for n in range(count)]]

    return parent, child


def serve(link, checkpointer, log):
    logging.getLogger("flowfn").setLevel(logging.ERROR)  # Each recovery is a warning.
    worker = Worker(*open_flows(checkpointer, log), concurrency=CONCURRENCY, max_crashes=1000)
    link.send(usage(os.getpid()))
    worker.run()


class Usage(NamedTuple):
    seconds: float  # Of CPU time.
    kilobytes: int  # At the peak.


def usage(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    return Usage(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak))


def kill_until_done(checkpointer, thread, log, workers, seconds):
    """Returns what each worker used after it had started."""
    choose, used, size = random.Random(0).randrange, [], 0
    give_up = time.monotonic() + 5 * PATIENCE

    def end(worker):
        first, last = worker.receive(), usage(worker.pid)
        used.append(Usage(last.seconds - first.seconds, last.kilobytes - first.kilobytes))
        assert worker.kill(), "a worker had ended by itself"

    with ExitStack() as stack:
        serving = [stack.enter_context(Child(serve, checkpointer, log)) for _ in range(workers)]
        while not has_ended(thread, seconds):
            if log.path.stat().st_size > size:
                size, give_up = log.path.stat().st_size, time.monotonic() + 5 * PATIENCE
            assert time.monotonic() < give_up, "the workers have stalled"
            end(serving[victim := choose(workers)])
            serving[victim] = stack.enter_context(Child(serve, checkpointer, log))
        for worker in serving:
            end(worker)
    return used


def has_ended(thread, seconds):
    try:
        assert thread.wait(seconds).status != "paused", "wait() came back too soon"
    except TimeoutError:
        return False
    return True


def one_family(tally, checkpointer, folder, count, workers, seconds):
    log, labels = Log(folder), {"trial": new_id()}
    parent, child = open_flows(checkpointer, log)
    thread, began = parent.thread(labels["trial"], labels=labels), time.monotonic()
    thread.enqueue(count)
    used = kill_until_done(checkpointer, thread, log, workers, seconds)
    took, kills = time.monotonic() - began, len(used) - workers
    assert thread.outcome().value == [n * n for n in range(count)]
    executions = Counter(log.after("ran"))  # Each is a number and the id of a run.
    assert len(executions) == len(child.threads(labels=labels)) == count, "one was started twice"
    assert executions.total() - count <= kills * CONCURRENCY, "more were repeated than in flight"
    total = Usage(sum(each.seconds for each in used), max(each.kilobytes for each in used))
    figures = {
        "seconds": took,
        "CPU seconds": total.seconds,
        "MB": total.kilobytes / 1024,
        "kills": kills,
        "attempts of the parent": len(log.after("attempt")),
    }
    tally.update({f"{name} for {count:,}": round(value) for name, value in figures.items()})
    return total


def many_children(checkpointer, folder, *, children=10_000, workers=4, kill_every_ms=1000):
    tally = Tally()
    with tally.case("families"):
        small, large = (
            one_family(tally, checkpointer, folder, count, workers, kill_every_ms / 1000)
            for count in (children // 10, children)
        )
        if children >= 10_000:  # For fewer, the figures are mostly noise.
            assert large.seconds <= MOST_GROWTH * small.seconds, "time grows too fast"
            assert large.kilobytes <= MOST_GROWTH * small.kilobytes, "memory grows too fast"
    return tally


if __name__ == "__main__":
    main(many_children)
