"""A big map is killed halfway, and resumed with one item gone and one new.

Every result must be right, and only the items in flight may run again. The figures are of new
interpreters, with the default durability. "Back at work" is from the start of the second process
until it runs an item, which comes after all the finished ones.
"""

import asyncio
import multiprocessing
import resource
import sys
import threading
import time
from collections import Counter
from itertools import chain

from flowfn import entrypoint, task
from tests.trials.processes import Child, Log, Tally, main, new_id

CONCURRENCY = 32
GONE = 3


def numbers(items, edited):
    if not edited:
        return iter(range(items))
    return chain((number for number in range(items) if number != GONE), [items])


def usage():
    """CPU seconds, and the most bytes that were resident."""
    used = resource.getrusage(resource.RUSAGE_SELF)
    return used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def job(parent, checkpointer, thread_id, log, items, on_loop, resumed):
    unreported = threading.Lock()

    def work(number):
        ran.write(b"%d\n" % number)
        if (resumed or number == items // 2) and unreported.acquire(blocking=False):
            parent.send((time.time(), *usage()))
            if not resumed:
                threading.Event().wait()  # So that the kill finds at least this one in flight.
        return number * number

    async def awork(number):
        return work(number)

    def squares():
        return task(work).map(numbers(items, resumed), concurrency=CONCURRENCY)

    async def asquares():
        return await task(awork).amap(numbers(items, resumed), concurrency=CONCURRENCY)

    flow = entrypoint(checkpointer=checkpointer)(asquares if on_loop else squares)
    thread = flow.thread(thread_id)
    with open(log.path, "ab", buffering=0) as ran:
        results = (asyncio.run(thread.arun()) if on_loop else thread.run()).value
    ended = time.time(), *usage()
    pairs = zip(numbers(items, resumed), results, strict=True)
    return ended, sum(result != number * number for number, result in pairs)


def big_map(checkpointer, folder, items=100_000, on_loop=0):
    tally, log, spawn = Tally(), Log(folder), multiprocessing.get_context("spawn")
    settings = checkpointer, new_id(), log, items, on_loop
    with Child(job, *settings, False, context=spawn) as child:
        wait_for_news(child)
        _, _, first_peak = child.receive()
        assert child.kill()

    began = time.time()
    with Child(job, *settings, True, context=spawn) as child:
        wait_for_news(child)
        at_work, cpu_at_work, _ = child.receive()
        wait_for_news(child)
        (ended, cpu, peak), wrong = child.receive()

    runs = Counter(map(int, log.lines()))
    repeated = runs.total() - len(runs)
    with tally.case("results"):
        assert not wrong, f"{wrong} are wrong"
    with tally.case("work"):
        assert runs.keys() == set(range(items + 1)), "an item never ran"
        assert 1 <= repeated <= CONCURRENCY, f"{repeated} items ran again"
    tally["items"] = items
    tally["ran again"] = repeated
    tally["ms until back at work"] = round((at_work - began) * 1e3)
    tally["ms of CPU until then"] = round(cpu_at_work * 1e3)
    tally["µs an item to finish"] = round((ended - began) / items * 1e6)
    tally["µs of CPU an item"] = round(cpu / items * 1e6)
    tally["MB at the peak"] = round(max(first_peak, peak) / 1e6)
    return tally


def wait_for_news(child):
    """A million items may take longer than `receive` waits. A child's death is news too."""
    while not child.has_news():
        time.sleep(0.005)


if __name__ == "__main__":
    main(big_map)
