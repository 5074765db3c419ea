"""An executor loses its thread, to a takeover, cancel() or delete(). It must do nothing more."""

import itertools
import os
import threading

from flowfn import FlowError, entrypoint, task
from tests.trials.processes import (
    Child,
    Log,
    Tally,
    main,
    new_id,
    open_saver,
    wait_until,
)

SHORT_LEASE = 0.15


def open_thread(saver, thread_id, style, durability, log, reach=lambda place: None):
    """Three steps, each of which returns the id of the process that ran it."""

    def step(number):
        log.add(os.getpid(), number)
        if number == 1:
            reach("in a step")
        return os.getpid()

    async def step_async(number):
        return step(number)

    def steps():
        first = [task(step)(0).result(), task(step)(1).result()]
        reach("between steps")
        return [*first, task(step)(2).result()]

    async def steps_async():
        first = [await task(step_async)(0), await task(step_async)(1)]
        reach("between steps")
        return [*first, await task(step_async)(2)]

    flow = entrypoint(checkpointer=saver)(steps if style == "sync" else steps_async)
    return flow.thread(thread_id, durability=durability)


def status_or_error(call):
    try:
        return call().status
    except FlowError as error:
        return type(error).__name__


def executor(parent, checkpointer, options, place, *thread_args):
    def reach(here):
        if here == place:
            parent.send("there")
            parent.recv()

    thread = open_thread(open_saver(checkpointer, **options), *thread_args, reach)
    try:
        return status_or_error(thread.run)
    finally:
        for worker in threading.enumerate():  # Give a stray step every chance to start.
            if worker.name == "flowfn":
                worker.join()


def frozen(checkpointer, place, thread, log, start):
    async def freeze(tables):
        child.freeze()

    with start(place, lease=SHORT_LEASE) as child:
        child.receive()
        with open_saver(checkpointer) as other:
            # Frozen inside a commit, it would keep the file locked. So it is frozen during ours.
            other._saver.write(freeze, may_block=True).result()
        wait_until(lambda: thread.outcome().status == "crashed", "the lease has run out")
        value, steps = thread.run().value, thread.steps()
        child.send()
        child.thaw()
        assert child.receive() == "LeaseLost"
    assert log.after(str(child.pid)) == ["0", "1"], "it started another step"
    assert value[2] == os.getpid() and (place != "in a step" or value[1] == os.getpid())
    assert (thread.outcome().value, thread.steps()) == (value, steps), "it wrote something"


def cancelled(checkpointer, place, thread, log, start):
    with start(place) as child:
        child.receive()
        assert status_or_error(thread.resume) == "ThreadBusy"
        assert thread.cancel().status == "cancelled"
        steps = thread.steps()
        child.send()
        assert child.receive() == "cancelled"
    assert (thread.outcome().status, thread.steps()) == ("cancelled", steps)


def deleted(checkpointer, place, thread, log, start):
    with start(place) as child:
        child.receive()
        thread.delete()
        assert status_or_error(thread.outcome) == "UnknownThread"
        value, steps = thread.run().value, thread.steps()  # The id is free for a new run.
        child.send()
        assert child.receive() == "LeaseLost"
    assert value == [os.getpid()] * 3
    assert (thread.outcome().value, thread.steps()) == (value, steps), "it wrote something"


def stop_once(checkpointer, folder, stop, style, durability, place):
    log = Log(folder)
    thread_args = new_id(), style, durability, log
    children = []

    def start(place, **options):
        children.append(Child(executor, checkpointer, options, place, *thread_args))
        return children[0]

    with open_saver(checkpointer) as saver:
        stop(checkpointer, place, open_thread(saver, *thread_args), log, start)
    if durability == "sync" and place == "in a step":  # Its next commit tells it.
        assert log.after(str(children[0].pid)) == ["0", "1"], "it started another step"


def stopped_executors(checkpointer, folder, *, rounds=5, stops=(frozen, cancelled, deleted)):
    tally = Tally()
    for _, stop, *case in itertools.product(
        range(rounds),
        stops,
        ["sync", "async"],
        ["sync", "async", "exit"],
        ["in a step", "between steps"],
    ):
        with tally.case(f"{stop.__name__} {case}"):
            stop_once(checkpointer, folder, stop, *case)
            tally[stop.__name__] += 1
    return tally


if __name__ == "__main__":
    main(stopped_executors)
