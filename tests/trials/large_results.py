"""A run with 1,000 results of 1 MB is checked, forked and resumed, each in under 150 MB.

Each figure is the most that a new interpreter had resident. `--batch 20` gets the results from maps
of that many items, as a map returns all of its own at once. `--checkpointer postgres` starts a
server.
"""

import asyncio
import multiprocessing
import os
import random
import tracemalloc
from contextlib import ExitStack
from zlib import crc32

from flowfn import entrypoint, interrupt, task
from flowfn._checking.runs import acheck_runs, check_runs
from tests.savers import servers
from tests.trials.big_map import usage, wait_for_news
from tests.trials.processes import Child, Tally, main, new_id, open_saver

MB = 10**6
MOST_MB = 150


def content(number):
    return random.Random(number).randbytes(MB // 100) * 100


def make_flow(saver, on_loop, ran):
    def make(number):
        ran.append(number)
        return content(number)

    async def amake(number):
        return make(number)

    step = task(amake if on_loop else make, name="make")

    def digest(results, batch):
        total = 0
        for first in range(0, results, batch or 1):
            items = range(first, min(first + batch, results))
            for value in step.map(items) if batch else [step(first).result()]:
                total = crc32(value, total)
        interrupt("go on?")
        return total

    async def adigest(results, batch):
        total = 0
        for first in range(0, results, batch or 1):
            items = range(first, min(first + batch, results))
            for value in await step.amap(items) if batch else [await step(first)]:
                total = crc32(value, total)
        interrupt("go on?")
        return total

    return entrypoint(adigest if on_loop else digest, checkpointer=saver, name="digest")


def act(parent, action, location, key, thread_id, on_loop, arguments, is_traced):
    """Returns what came of it, how many tasks ran, and the peak in bytes."""
    ran = []
    with open_saver(location, encrypt=key) as saver:
        flow = make_flow(saver, on_loop, ran)
        thread, fork = flow.thread(thread_id), flow.thread(f"{thread_id} fork")

        def call(sync, on_asyncio, *args):
            return asyncio.run(on_asyncio(*args)) if on_loop else sync(*args)

        if is_traced:
            tracemalloc.start()
        if action == "run":
            outcome = call(thread.run, thread.arun, *arguments).status
        elif action == "check":
            findings = call(check_runs, acheck_runs, flow)
            outcome = [each.verdict for each in findings if each.thread_id == thread_id]
        elif action == "fork":
            call(thread.fork, thread.afork, fork.id)
            outcome = fork.outcome().status
        else:
            call(fork.resume, fork.aresume)
            outcome = call(fork.resume, fork.aresume, True).value
    return outcome, len(ran), tracemalloc.get_traced_memory()[1] if is_traced else usage()[1]


def large_results(location, folder, *, results=1000, on_loop=0, encrypt=0, batch=0, traced_mb=0):
    """With `traced_mb`, the limit is that, and it is on what Python allocates for the work."""
    tally, total = Tally(), 0
    for number in range(results):
        total = crc32(content(number), total)
    expected = {"run": "paused", "check": ["ok"], "fork": "queued", "replay": total}
    with ExitStack() as stack:
        if location == "postgres":
            location = stack.enter_context(servers.Postgres()).url()
        key = os.urandom(32) if encrypt else None
        how = {} if traced_mb else {"context": multiprocessing.get_context("spawn")}
        settings = location, key, new_id(), on_loop, (results, batch), bool(traced_mb)
        for action, wanted in expected.items():
            with Child(act, action, *settings, **how) as child:
                wait_for_news(child)
                outcome, ran, peak = child.receive()
            tally[f"MB to {action}"] = round(peak / MB)
            with tally.case(action):
                assert (outcome, ran) == (wanted, results if action == "run" else 0)
                assert peak < (traced_mb or MOST_MB) * MB, f"it took {peak / MB:.0f} MB"
    return tally


if __name__ == "__main__":
    main(large_results)
