"""The longest that a writer in another process waits while many runs are pruned.

`--checkpointer` must name an empty database, or be `postgres` for a server of the trial's own.
"""

import itertools
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

from flowfn import entrypoint, prune, task
from flowfn._runs import history, runs
from tests.savers import servers
from tests.trials.processes import Child, Tally, main, open_saver


def write_meanwhile(parent, location):
    """Returns the longest time that one `enqueue` took."""
    flow, longest = entrypoint(abs, checkpointer=open_saver(location)), 0.0
    flow.thread("first").enqueue(0)
    parent.send(None)
    (told := threading.Thread(target=parent.recv)).start()
    for number in itertools.count():
        began = time.monotonic()
        flow.thread(f"new {number}").enqueue(number)
        longest = max(longest, time.monotonic() - began)
        told.join(0.01)
        if not told.is_alive():
            break
    return longest


def pruning(location, folder, *, threads=10_000, steps=100):
    async def copy_first(tables):
        source = await tables.current_run("0")
        new = await history.again(tables, source)
        for number in range(1, threads):
            address = runs.Address(str(number), source.flow)
            run = await runs.add(tables, address, replace(new, uid=runs.new_uid()), None)
            await history.branch(tables, source, run, float("inf"))
            await runs.store_done(tables, run, await tables.result(source.id), source.summary)

    tally = Tally()
    with ExitStack() as stack:
        if location == "postgres":
            location = stack.enter_context(servers.Postgres(fsync=True)).url()
        saver = stack.enter_context(open_saver(location))
        flow = entrypoint(lambda: sum(task(abs).map(range(steps))), checkpointer=saver)
        flow.thread("0", durability="exit").run()
        saver._saver.write(copy_first, may_block=True).result()
        writer = stack.enter_context(Child(write_meanwhile, location))
        writer.receive()
        began = time.monotonic()
        tally["runs pruned"] = prune(saver, older_than=0).runs
        tally["ms to prune"] = round(1000 * (time.monotonic() - began))
        writer.send()
        tally["ms for the slowest write"] = round(1000 * writer.receive())
        with tally.case("pruning"):
            assert (tally["runs pruned"], flow.threads()) == (threads, [])
    return tally


if __name__ == "__main__":
    main(pruning)
