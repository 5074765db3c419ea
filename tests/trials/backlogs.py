"""A message costs the same in a backlog of 200 as in one of 20,000. So does a step beside that
many open questions, in its own run or in others.

Each figure is the mean of 200 messages or steps. The calls of functions on the flow's thread must
be flat. `--timed 1` reports times instead, which include the database's work. `--checkpointer
postgres` starts a server.
"""

import asyncio
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from flowfn import continue_as_new, entrypoint, interrupt, receive, task
from flowfn._concurrency import background
from tests.savers import servers
from tests.trials.processes import Tally, main, new_id, open_saver

MOST_GROWTH = 1.25


class Meter:
    """Measures the work between `start` and `stop`: its time, or else its calls on one thread."""

    def __init__(self, counts_calls):
        self.counts_calls, self.total = counts_calls, 0

    def _count(self, frame, event, argument):
        self.total += event in ("call", "c_call")

    def start(self):
        self._began = time.perf_counter()
        if self.counts_calls:
            sys.setprofile(self._count)

    def stop(self):
        sys.setprofile(None)
        if not self.counts_calls:
            self.total = 1e6 * (time.perf_counter() - self._began)


@contextmanager
def measuring(meter):
    background.hold()  # A loop polls for the threads' end, as often as the scheduler makes it.
    meter.start()
    try:
        yield
    finally:
        meter.stop()
        background.release()


def write(saver, transaction):
    saver._saver.write(transaction, may_block=True).result()


def run(thread, on_loop, *args):
    return asyncio.run(thread.astart(*args)) if on_loop else thread.start(*args)


def flow_of(body, saver, on_loop):
    async def abody(*args):
        return body(*args)

    return entrypoint(abody if on_loop else body, checkpointer=saver, name=body.__name__)


def messages(saver, on_loop, backlog, count, meter, *, per_run):
    """Send `count` messages behind the backlog, and receive as many from its front."""

    def consume(seen):
        seen += [receive("job") for _ in range(per_run or count)]
        if len(seen) < count:
            continue_as_new(seen)
        return seen

    async def fill(tables):
        for number in range(backlog):
            await tables.add_message(thread.id, "job", None, dump(number, b"message"), 0)

    thread, dump = flow_of(consume, saver, on_loop).thread(new_id()), saver._codec.dump
    write(saver, fill)
    with measuring(meter):
        for number in range(count):
            thread.send("job", backlog + number)
        seen = run(thread, on_loop, []).value
    assert seen == list(range(count)), "the messages came in another order"


@task
async def aask(number):
    return interrupt(number)


@task
async def adouble(number):
    return 2 * number


@task(inline=True)
def double(number):
    return 2 * number


def steps(saver, on_loop, questions, count, meter):
    """Run `count` steps while that many tasks of the same run have asked and paused."""
    asked = threading.Semaphore(0)

    @task
    def note_and_ask(number):
        asked.release()
        return interrupt(number)

    def work():
        futures = [note_and_ask(number) for number in range(questions)]
        for _ in futures:
            asked.acquire()
        double(-1)
        with measuring(meter):
            for number in range(count):
                double(number)
        return [future.result() for future in futures]

    async def awork():
        futures = [aask(number) for number in range(questions)]
        await adouble(-1)
        with measuring(meter):
            for number in range(count):
                await adouble(number)
        return await asyncio.gather(*futures)

    thread = entrypoint(awork if on_loop else work, checkpointer=saver).thread(new_id())
    assert len(run(thread, on_loop).interrupts) == questions
    assert meter.total, "the run paused before its steps"
    thread.delete()


def steps_of_another_run(saver, on_loop, questions, count, meter):
    """Run `count` steps, and answer a question, while that many other runs have one open."""

    def question():
        return interrupt("go on?")

    async def copy_run(tables):
        model = await tables.current_run(first.id)
        [wait] = await tables.waits(model.id)
        for _ in range(questions - 1):
            await tables.add_run(copy := replace(model, uid=new_id(), thread=new_id()))
            await tables.put_wait(copy.id, wait)

    def work():
        return [double(number) for number in range(count)], interrupt("right?")

    async def awork():
        return [await adouble(number) for number in range(count)], interrupt("right?")

    run(first := flow_of(question, saver, on_loop).thread(new_id()), on_loop)
    write(saver, copy_run)
    thread = entrypoint(awork if on_loop else work, checkpointer=saver).thread(new_id())
    with measuring(meter):
        run(thread, on_loop)
        assert thread.answer(True).status == "queued"


WORK = {
    "a message": partial(messages, per_run=0),
    "a message with continue_as_new": partial(messages, per_run=1),
    "a step beside questions": steps,
    "a step beside other runs' questions": steps_of_another_run,
}


def backlogs(location, folder, *, small=200, large=20_000, count=200, on_loop=0, timed=0):
    tally, unit = Tally(), "µs" if timed else "calls"
    with ExitStack() as stack:
        if location == "postgres":
            location = stack.enter_context(servers.Postgres()).url()
        saver = stack.enter_context(open_saver(location))
        for name, work in WORK.items():
            work(saver, on_loop, 2, 2, Meter(counts_calls=False))  # It imports what it needs.
            meters = {size: Meter(counts_calls=not timed) for size in (small, large)}
            for size, meter in meters.items():
                work(saver, on_loop, size, count, meter)
                tally[f"{unit} for {name} at {size:,}"] = round(meter.total / count)
            with tally.case(name):
                assert timed or meters[large].total < MOST_GROWTH * meters[small].total, "it grows"
    return tally


if __name__ == "__main__":
    main(backlogs)
