"""Workers finish a queue of runs, each with the right result, while one after another is killed."""

import logging
import random
import time
from collections import Counter
from contextlib import ExitStack

from flowfn import Worker, entrypoint, task
from tests.trials.processes import PATIENCE, Child, Log, Tally, main, new_id, open_saver

CONCURRENCY = 10
STEPS = 3


@task
def stage(log, number, place, value):
    log.add("ran", number, place)
    time.sleep(0.05)  # So that a kill finds steps in flight.
    return 3 * value + place


def in_stages(log, number):
    value = number
    for place in range(STEPS):
        value = stage(log, number, place, value).result()
    return value


async def in_stages_async(log, number):
    value = number
    for place in range(STEPS):
        value = await stage(log, number, place, value)
    return value


def open_flows(checkpointer):
    saver = open_saver(checkpointer)
    return [entrypoint(checkpointer=saver)(body) for body in (in_stages, in_stages_async)]


def serve(parent, checkpointer):
    logging.getLogger("flowfn").setLevel(logging.ERROR)  # Each recovery is a warning.
    # The kills come by the clock, so on a slow machine they may hit one step many times in a row.
    Worker(*open_flows(checkpointer), concurrency=CONCURRENCY, max_crashes=1000).run()


def kill_until_done(tally, checkpointer, log, is_done, workers, seconds, serve=serve):
    choose, executed, give_up = random.Random(0).randrange, 0, time.monotonic() + PATIENCE
    with ExitStack() as stack:
        children = [stack.enter_context(Child(serve, checkpointer)) for _ in range(workers)]
        while not is_done():
            time.sleep(seconds)
            if (size := log.path.stat().st_size) > executed:
                executed, give_up = size, time.monotonic() + PATIENCE
                victim = choose(workers)
                assert children[victim].kill(), "a worker had ended by itself"
                children[victim] = stack.enter_context(Child(serve, checkpointer))
                tally["kills"] += 1
            assert time.monotonic() < give_up, "the workers have stalled"


def killed_workers(checkpointer, folder, *, runs=2000, workers=4, kill_every_ms=1000):
    tally, log, prefix, flows = Tally(), Log(folder), new_id(), open_flows(checkpointer)
    labels = {"trial": prefix}
    threads = [flows[n % 2].thread(f"{prefix}-{n}", labels=labels) for n in range(runs)]
    for number, thread in enumerate(threads):
        thread.enqueue(log, number)

    def is_done():
        unfinished = ["queued", "running", "crashed"]
        return not any(flow.threads(status=unfinished, labels=labels, limit=1) for flow in flows)

    with tally.case("working"):
        kill_until_done(tally, checkpointer, log, is_done, workers, kill_every_ms / 1000)
    for number, thread in enumerate(threads):
        with tally.case(f"run {number}"):
            assert thread.outcome().value == 27 * number + 5
            tally["right results"] += 1
    with tally.case("repeats"):
        executions = Counter(log.after("ran"))
        tally["steps repeated"] = executions.total() - len(executions)
        assert len(executions) == runs * STEPS
        assert tally["steps repeated"] <= tally["kills"] * CONCURRENCY, "more than were in flight"
    return tally


if __name__ == "__main__":
    main(killed_workers)
