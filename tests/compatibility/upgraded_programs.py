"""Programs that the first release begins and this version goes on with. Both import this module."""

import os
import signal
import threading
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import partial
from types import SimpleNamespace

import numpy

import flowfn
from flowfn import CachePolicy, SqliteCache, Worker, entrypoint, interrupt, task
from flowfn.testing import FakeClock

LONG_AGO = datetime(2026, 1, 1, tzinfo=timezone.utc)
STATUSES = ["paused", "crashed", "queued", "sleeping"]

ran = Counter()
here = SimpleNamespace(dies=False, saver=None, worker=None)


class Account:
    def __init__(self, rate):
        self.rate = rate

    @task
    def interest(self, thread, amount):
        ran[thread, "method"] += 1
        return amount * self.rate


@dataclass
class Order:
    amount: int
    notes: list = field(default_factory=list)


def times(factor):
    return lambda amount: amount * factor


@task
def use(thread, kind, value=None, scale=2):
    ran[thread, kind] += 1
    return f"{kind} {scale}"


@task
def stop(thread, status):
    if status == "crashed" and here.dies:
        os.kill(os.getpid(), signal.SIGKILL)
    if status == "sleeping":
        flowfn.sleep(timedelta(days=1))
    if status == "paused":
        assert interrupt({"pay": Order(10), "from": Account(1)}) == "yes"
    ran[thread, "stop"] += 1


def arguments():
    return {
        "object": {"value": Account(3)},
        # It differs at the resume, but format 1 goes by its type alone.
        "namespace": {"value": SimpleNamespace(path="in.csv", pid=os.getpid())},
        "dataclass": {"value": Order(5, ["urgent"])},
        "default left out": {},
        "default passed": {"scale": 2},
        "closure": {"value": times(4)},
        "partial": {"value": partial(round, ndigits=1)},
        "array": {"value": numpy.arange(6.0).reshape(2, 3)},
        "large array": {"value": numpy.arange(300_000)},
        "dict": {"value": {"b": {2, 1}, "a": (b"x", None)}},
    }


BEFORE_THE_STOP = [*arguments(), "method"]
RESULT = [[f"{kind} 2" for kind in arguments()], 15, "last 2"]


def varied(thread, status, order, grid, retries=3):
    used = [use(thread, kind, **given).result() for kind, given in arguments().items()]
    interest = Account(int(grid.sum())).interest(thread, order.amount).result()
    stop(thread, status).result()
    return [used, interest, use(thread, "last").result()]


def plain(thread, steps=1, asks=False):
    done = len([use(thread, str(step)).result() for step in range(steps)])
    return interrupt("Go on?") if asks else done


def flows(saver):
    return entrypoint(varied, checkpointer=saver), entrypoint(plain, checkpointer=saver)


def call_for(status):
    return status, status, Order(5), numpy.ones(3), 3


# The rest is for the first release to call.


def use_database(location):
    """From here on, the process is one that has checked the database's format."""
    if here.saver is not None:
        here.saver.close()
    here.saver = entrypoint(print, checkpointer=location).checkpointer
    ran.clear()
    here.saver.delete_thread("none")
    flows(here.saver)[1].threads()


def thread(name):
    return flows(here.saver)[1].thread(name)


def leave_a_run_of_each_status():
    flow = flows(here.saver)[0]
    if not (child := os.fork()):
        here.dies = True
        try:
            flow.thread("crashed").run(*call_for("crashed"))
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    with FakeClock(LONG_AGO):
        flow.thread("queued").enqueue(*call_for("queued"))
        for status in ("paused", "sleeping"):
            flow.thread(status).run(*call_for(status))
    return [flow.thread(status).outcome().status for status in STATUSES]


def leave_copies(count, steps):
    """One paused run of so many steps, and forks of it."""
    first = thread("0")
    first.run("0", steps, asks=True)
    for number in range(1, count):
        first.fork(str(number))


def work_until_idle():
    Worker(*flows(here.saver), concurrency=1).run(until_idle=True)


def start_working():
    worker = Worker(*flows(here.saver), poll_interval=0.005)
    here.worker = worker, threading.Thread(target=worker.run)
    here.worker[1].start()


def stop_working():
    here.worker[0].stop()
    here.worker[1].join()


def command(name, operation, *args):
    """Change a thread as the commands do, which know no flow."""
    from flowfn._api.operations import Address, Answer, Records  # Every version has them here.
    from flowfn._hosts.calling import blocking

    args = ([Answer(*args)],) if operation == "answer" else args
    return blocking(getattr(Records(here.saver, Address(name)), operation), *args)


def threads_that_ran():
    return sorted(name for name, _ in ran.elements())


def cached_by(version, path):
    """For each of several calls with plain arguments, the version that worked out its result."""

    def scaled(factor, offset):
        return lambda value, label, n=1: (factor, offset) and label

    def look_up(value, label, n=1):
        return label

    cached = task(cache_policy=CachePolicy(), ignore=["label"])
    values = [1, "a", "x" * 50_000, None, LONG_AGO, (1, "a"), [[1], [2]], {1, 2}, {"a": [0.5] * 50}]

    @entrypoint(cache=SqliteCache(path))
    def flow():
        steps = cached(look_up), cached(scaled(2, 3))
        return [
            step(each, version, n).result() for step in steps for each in values for n in (1, 2)
        ]

    return flow()
