"""Kill a run with SIGKILL at seeded moments. Nothing that the flow had seen may run again."""

import asyncio
import itertools
import random
import time

from flowfn import entrypoint, task
from tests.trials.processes import Child, Log, Tally, main, new_id, open_saver

WIDTHS = {"chain": 1, "fan-out": 20}


def mix(number, carried):
    """Each result depends on all of the layers before it, so one that is misplaced shows."""
    return (carried * 31 + number * number + 7) % 1_000_003


def layers(tasks, width):
    return [range(first, min(first + width, tasks)) for first in range(0, tasks, width)]


def expected(tasks, width):
    carried = 0
    for layer in layers(tasks, width):
        carried = sum(number * mix(number, carried) for number in layer) + 1
    return carried


def sync_flow(note):
    @task
    def work(number, carried):
        note("ran", number)
        return mix(number, carried)

    def see(number, future):
        value = future.result()
        note("saw", number)
        return number * value

    def flow(tasks, width):
        carried = 0
        for layer in layers(tasks, width):
            futures = {number: work(number, carried) for number in layer}
            carried = sum(itertools.starmap(see, futures.items())) + 1
        return carried

    return flow


def async_flow(note):
    @task
    async def work(number, carried):
        note("ran", number)
        for _ in range(number % 5):
            await asyncio.sleep(0)
        return mix(number, carried)

    async def see(number, carried):
        value = await work(number, carried)
        note("saw", number)
        return number * value

    async def flow(tasks, width):
        carried = 0
        for layer in layers(tasks, width):
            carried = sum(await asyncio.gather(*(see(number, carried) for number in layer))) + 1
        return carried

    return flow


def open_thread(saver, style, thread_id, note):
    flow = {"sync": sync_flow, "async": async_flow}[style](note)
    return entrypoint(checkpointer=saver)(flow).thread(thread_id)


def run(thread, style, *args):
    return asyncio.run(thread.arun(*args)) if style == "async" else thread.run(*args)


def victim(parent, checkpointer, style, thread_id, log, moment, args):
    events = itertools.count()

    def note(*words):
        log.add(*words)
        if next(events) == moment:
            parent.send("now")
            parent.recv()

    run(open_thread(open_saver(checkpointer), style, thread_id, note), style, *args)
    parent.recv()


def kill_once(checkpointer, folder, style, args, chance, tally):
    tasks, thread_id, before, after = args[0], new_id(), Log(folder), Log(folder)
    moment = chance.randrange(2 * tasks)
    # Half of the kills land on an event, and half in whatever follows, such as a commit.
    delay = chance.choice([0, chance.uniform(0, 0.002)])
    with open_saver(checkpointer) as saver:
        thread = open_thread(saver, style, thread_id, after.add)
        with Child(victim, checkpointer, style, thread_id, before, moment, args) as child:
            child.receive()
            assert thread.outcome().status == "running"
            if delay:
                child.send()
                time.sleep(delay)
            assert child.kill(), "it ended by itself"
        tally["kills"] += 1
        status, seen = thread.outcome().status, set(before.after("saw"))
        assert status == "crashed" or (status == "done" and len(seen) == tasks), status
        tally["shown as crashed"] += status == "crashed"
        # The lease has most of its 30 seconds left, so a takeover that waited would be refused.
        assert run(thread, style, *args).value == expected(*args)
        assert [step.status for step in thread.steps()] == ["done"] * tasks
    tally["right results"] += 1
    ran, again = set(before.after("ran")), after.after("ran")
    tally["seen tasks run again"] += len(seen.intersection(again))
    tally["tasks in flight run again"] += len((ran - seen).intersection(again))
    assert seen.isdisjoint(again), f"seen, but run again: {seen.intersection(again)}"
    assert len(again) == len(set(again)) and len(ran.union(again)) == tasks


def kills(checkpointer, folder, *, moments=50, tasks=200, seed=0, shapes=tuple(WIDTHS)):
    tally = Tally()
    for style, shape, number in itertools.product(["sync", "async"], shapes, range(moments)):
        name = f"{style} {shape}, seed {seed}, moment {number}"
        with tally.case(name):
            args = tasks, WIDTHS[shape]
            kill_once(checkpointer, folder, style, args, random.Random(name), tally)
    return tally


if __name__ == "__main__":
    main(kills)
