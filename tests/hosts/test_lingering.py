"""When the background threads end. Runs that come in quick succession share them."""

import gc
import os
import threading
import weakref
from contextlib import nullcontext

import anyio
import pytest
import trio.testing

from flowfn import InMemorySaver, entrypoint, task
from flowfn._concurrency import background
from tests.hosts.support import LOOPS, PATIENCE, on_loop


class Thing:
    pass


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "flowfn"}


@pytest.fixture
def lingering(monkeypatch):
    """The threads linger until the test ends, however slow the machine is."""
    monkeypatch.setattr(background, "_SOON", float("inf"))
    monkeypatch.setattr(background, "_BRIEF", float("inf"))
    monkeypatch.setattr(background, "_LINGER", 600)
    flow = entrypoint(lambda: None, checkpointer=InMemorySaver())
    for _ in range(background._STREAK + 2):
        flow.thread("t").start()
    yield our_threads()
    background._stop_lingering()


def test_the_next_run_starts_no_thread(lingering):
    seen = []
    entrypoint(lambda: seen.append(our_threads()), checkpointer=InMemorySaver()).thread("t").run()
    assert len(lingering) == 1
    assert seen == [lingering]


def test_they_end_by_themselves(lingering, monkeypatch):
    monkeypatch.setattr(background, "_LINGER", 0.001)
    entrypoint(lambda: None, checkpointer=InMemorySaver()).thread("t").run()
    for thread in lingering:
        thread.join(10)
    assert lingering
    assert not our_threads()


def test_they_end_at_once_after_a_long_user(lingering, monkeypatch):
    monkeypatch.setattr(background, "_BRIEF", 0)
    entrypoint(lambda: None, checkpointer=InMemorySaver()).thread("t").run()
    assert lingering
    assert not our_threads()


def test_steps_still_run_side_by_side(lingering):
    meet = task(threading.Barrier(2, timeout=10).wait)
    flow = entrypoint(lambda: sorted(each.result() for each in [meet(), meet()]))
    assert flow.thread("t").run().value == [0, 1]


def test_they_keep_no_value_alive(lingering):
    thing = Thing()
    left = weakref.ref(thing)
    entrypoint(lambda given: task(id)(given).result()).thread("t").run(thing)
    del thing
    gc.collect()
    assert left() is None


def test_they_end_before_a_fork(lingering):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    assert lingering
    assert not our_threads()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_goes_on_turning_while_its_run_waits_for_them_to_end(monkeypatch, loop, fails):
    monkeypatch.setattr(background, "LONGEST_JOIN", 2 * PATIENCE)
    has_turned, seen = threading.Event(), []

    @entrypoint
    async def flow():
        background.submit(lambda: seen.append(has_turned.wait(PATIENCE)))
        turning.start_soon(turn_once_they_are_ending)
        if fails:
            raise KeyError

    async def turn_once_they_are_ending():
        while not background._pool.over:
            await anyio.sleep(0)
        has_turned.set()

    async def main():
        nonlocal turning
        async with anyio.create_task_group() as turning:
            with pytest.raises(KeyError) if fails else nullcontext():
                await flow()
            assert not our_threads()

    turning = None
    on_loop(loop, main)
    assert seen == [True]


def test_a_loops_fake_clock_stands_still_while_its_run_waits_for_them_to_end(monkeypatch):
    monkeypatch.setattr(background, "LONGEST_JOIN", 0.05)
    clock, has_returned, stuck = trio.testing.MockClock(autojump_threshold=0), threading.Event(), []

    @entrypoint
    async def flow():
        background.submit(lambda: has_returned.wait(PATIENCE))
        stuck.extend(our_threads())

    trio.run(flow, clock=clock)
    has_returned.set()
    for thread in stuck:
        thread.join(PATIENCE)
    assert clock.current_time() == 0
