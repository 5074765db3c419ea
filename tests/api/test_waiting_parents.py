"""A run that waits for another thread lends its place in the worker."""

import asyncio
import sys
import threading
import time
from contextlib import contextmanager

import anyio
import pytest

from flowfn import InMemorySaver, Worker, entrypoint, race, sleep, task
from flowfn._worker import places
from tests.api.test_worker import NEVER, on_each_loop, work, working
from tests.trials.processes import PATIENCE


class Crowd:
    """How many runs work at once."""

    def __init__(self):
        self.inside, self.most = [], 0

    @contextmanager
    def working(self):
        self.inside.append(1)
        self.most = max(self.most, len(self.inside))
        yield
        self.inside.pop()

    def work(self):
        with self.working():
            time.sleep(0.01)  # Time for another to come in, if it may.


def by_waiting(thread):
    return thread.wait(PATIENCE).value


def by_watching(thread):
    list(thread.watch(timeout=PATIENCE))
    return thread.outcome().value


@pytest.mark.parametrize("wait", [by_waiting, by_watching])
@pytest.mark.parametrize("in_task", [False, True])
def test_nested_waits_share_one_place(wait, in_task):
    crowd = Crowd()

    def delegate(name):
        flow.thread(name).enqueue(name)
        return wait(flow.thread(name))

    @entrypoint(checkpointer=InMemorySaver())
    def flow(name):
        crowd.work()
        if len(name) == 3:
            return 1
        depth = task(delegate)(name + "x").result() if in_task else delegate(name + "x")
        crowd.work()
        return depth + 1

    for name in "abc":
        flow.thread(name).enqueue(name)
    work(flow, concurrency=1, poll_interval=NEVER)
    assert [flow.thread(name).outcome().value for name in "abc"] == [3, 3, 3]
    assert crowd.most == 1


@on_each_loop
def test_many_async_waiters_at_once(backend):
    crowd, saver = Crowd(), InMemorySaver()

    @entrypoint(checkpointer=saver)
    async def child(number):
        with crowd.working():
            await anyio.sleep(0.005)
        return number

    @task
    async def delegate(name, number):
        await child.thread(name).aenqueue(number)
        return (await child.thread(name).await_()).value

    @entrypoint(checkpointer=saver)
    async def parent(name):
        futures = [delegate(f"{name} {number}", number) for number in range(5)]
        return [await future for future in futures]

    async def main():
        async with Worker(parent, child, concurrency=2):
            for name in "abcd":
                await parent.thread(name).aenqueue(name)
            return [(await parent.thread(name).await_(PATIENCE)).value for name in "abcd"]

    assert anyio.run(main, backend=backend) == [[0, 1, 2, 3, 4]] * 4
    assert crowd.most <= 2


def test_more_sync_waiters_than_a_run_has_threads(saver):
    child = entrypoint(abs, checkpointer=saver)

    @task
    def delegate(number):
        child.thread(number).enqueue(-number)
        return child.thread(number).wait(PATIENCE).value

    parent = entrypoint(checkpointer=saver)(lambda: delegate.map(range(40)))
    parent.thread("p").enqueue()
    work(parent, child, concurrency=1)
    assert parent.thread("p").outcome().value == list(range(40))


def test_a_run_keeps_its_place_while_another_of_its_steps_works_but_not_while_one_sleeps():
    saver, order = InMemorySaver(), []
    child = entrypoint(checkpointer=saver, name="child")(lambda: order.append("child"))
    wait = task(lambda: child.thread("c").wait(PATIENCE).status, name="wait")
    nap = task(lambda: sleep(20), name="nap")

    @task
    def labour():
        time.sleep(0.1)  # Time for the child to be taken, if it may be.
        order.append("labour")

    @entrypoint(checkpointer=saver)
    def parent():
        labour()
        return race(wait(), nap()).result()

    parent.thread("p").enqueue()
    child.thread("c").enqueue()
    work(parent, child, concurrency=1)
    assert (parent.thread("p").outcome().value, order) == ("done", ["labour", "child"])


def test_a_wait_times_out_though_the_child_holds_the_only_place():
    saver, began = InMemorySaver(), threading.Event()

    @entrypoint(checkpointer=saver)
    async def child():
        began.set()
        await asyncio.Event().wait()

    @task
    def supervise():
        while True:
            try:
                child.thread("c").wait(0.1)
            except TimeoutError:
                if began.is_set():
                    return child.thread("c").cancel().status

    parent = entrypoint(checkpointer=saver)(lambda: supervise().result())
    parent.thread("p").enqueue()
    child.thread("c").enqueue()
    with working(parent, child, concurrency=1):
        assert parent.thread("p").wait(PATIENCE).value == "cancelled"


def test_a_child_that_must_be_tried_alone_does_not_wait_for_its_parent_to_end():
    saver = InMemorySaver()
    child = entrypoint(checkpointer=saver, name="child")(lambda: sys.exit(1))
    parent = entrypoint(checkpointer=saver)(lambda: child.thread("c").wait(PATIENCE).status)
    parent.thread("p").enqueue()
    child.thread("c").enqueue()
    work(parent, child, concurrency=1, max_crashes=3)
    assert parent.thread("p").outcome().value == "failed"


def test_a_long_queue_of_parents_is_not_all_taken_at_once(monkeypatch):
    monkeypatch.setattr(places, "_MOST_LENDERS", 3)
    crowd, saver = Crowd(), InMemorySaver()
    child = entrypoint(abs, checkpointer=saver)

    @entrypoint(checkpointer=saver)
    def parent(number):
        with crowd.working():
            child.thread(f"child {number}", delay=0.03).enqueue(number)
            return child.thread(f"child {number}").wait(PATIENCE).value

    for number in range(12):
        parent.thread(number).enqueue(number)
    work(parent, child, concurrency=1, poll_interval=0.01)
    assert len(parent.threads(status="done")) == 12
    assert crowd.most <= 4
