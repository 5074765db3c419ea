"""A queue of mixed priorities: what a poll costs, debounces that race, and cancelling it all.

`--checkpointer` must name an empty database, or be `postgres` for a server of the trial's own.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from flowfn import Worker, entrypoint
from flowfn._hosts.calling import blocking
from flowfn._model.queueing import Turn
from flowfn._runs import bulk, history, runs
from flowfn._savers import due
from tests.savers import servers
from tests.trials.processes import Child, Log, Tally, main, open_saver
from tests.trials.pruning import write_meanwhile

NAMES = ["first", "second", "third"]


def priority_of(number):
    return number * 7919 % 1001 - 500


async def add_copies(tables, numbers):
    new = await history.again(tables, await tables.current_run("model"))
    for number in numbers:
        copy = replace(new, uid=runs.new_uid(), turn=Turn(priority_of(number)))
        address = runs.Address(str(number), NAMES[number % len(NAMES)])
        await runs.add(tables, address, replace(copy, labels={"of": "queue"}), None)


def fastest_poll(saver):
    """The microseconds that it takes, and the highest priority that it finds."""
    times = []
    for _ in range(20):
        began = time.perf_counter()
        poll = partial(due.candidates, flows=NAMES, now=time.time(), limit=10)
        found = saver.read(poll, may_block=True).result()
        times.append(time.perf_counter() - began)
    return round(1e6 * min(times)), max(run.priority for run in found)


def noting(location, log):
    return entrypoint(checkpointer=open_saver(location), name="noting")(lambda x: log.add(x))


def debounce(parent, location, log, name, times):
    thread = noting(location, log).thread("debounced", if_unfinished="replace", delay=3600)
    parent.send(None)
    parent.recv()
    return {thread.enqueue(f"{name} {number}").run_id for number in range(times)}


def check_debounce(location, folder, times):
    log = Log(folder)
    with ExitStack() as stack:
        children = [stack.enter_context(Child(debounce, location, log, x, times)) for x in "abcd"]
        for act in (Child.receive, Child.send):
            list(map(act, children))
        assert len(set().union(*map(Child.receive, children))) == 1
    flow = noting(location, log)
    flow.thread("debounced", if_unfinished="replace").enqueue("last")
    Worker(flow).run(until_idle=True)
    assert (log.lines(), len(flow.thread("debounced").runs())) == (["last"], 1)
    flow.checkpointer.close()


def long_queue(location, folder, *, queued=100_000, debounces=200):
    tally = Tally()
    with ExitStack() as stack:
        if location == "postgres":
            location = stack.enter_context(servers.Postgres(fsync=True)).url()
        checkpointer = stack.enter_context(open_saver(location))
        saver = checkpointer._saver
        entrypoint(abs, checkpointer=checkpointer).thread("model").run(0)
        for numbers in range(queued // 10), range(queued // 10, queued):
            saver.write(partial(add_copies, numbers=numbers), may_block=True).result()
            tally[f"microseconds for a poll of {numbers.stop}"], highest = fastest_poll(saver)
            with tally.case("polling"):
                assert highest == max(map(priority_of, range(numbers.stop)))
        with tally.case("debouncing"):
            check_debounce(location, folder, debounces)
        writer = stack.enter_context(Child(write_meanwhile, location))
        writer.receive()
        began = time.monotonic()
        matches = blocking(bulk.find, saver, bulk.CANCELLABLE, labels={"of": "queue"})
        tally["ms to count"] = round(1000 * (time.monotonic() - began))
        tally["runs cancelled"] = blocking(bulk.cancel, saver, matches).done
        tally["ms to count and cancel"] = round(1000 * (time.monotonic() - began))
        writer.send()
        tally["ms for the slowest write"] = round(1000 * writer.receive())
        with tally.case("cancelling"):
            assert tally["runs cancelled"] == queued
            assert not blocking(bulk.find, saver, bulk.CANCELLABLE, labels={"of": "queue"})
    return tally


if __name__ == "__main__":
    main(long_queue)
