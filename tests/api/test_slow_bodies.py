"""A wait does not park while its caller may yet start a step to race it."""

import asyncio
import threading
from datetime import timedelta

import pytest

from flowfn import asleep, entrypoint, interrupt, race, rollback, sleep, task
from flowfn._engine import sleeping
from flowfn._engine.step import RUNNING
from tests.hosts.support import LOOPS, PATIENCE, call
from tests.trials.processes import wait_until

HOUR = timedelta(hours=1)


@task
def nap(duration=HOUR):
    sleep(duration)
    return "timer"


@task
def prepare():
    pass


def is_running(future):
    """To ask the future itself would count as waiting for it."""
    return future._step.state is RUNNING


@pytest.fixture
def dawdle(monkeypatch):
    """Stay in a body until a step has parked, or the engine has twice had the chance to park it."""
    looks, look_after = [], sleeping._Sleepers._look_after

    def counted(self, delay):
        looks.append(delay)
        return look_after(self, delay)

    def dawdle(future):
        looks.clear()
        wait_until(lambda: len(looks) > 2 or not is_running(future), "a look at the waits")

    monkeypatch.setattr(sleeping._Sleepers, "_look_after", counted)
    return dawdle


@pytest.fixture
def racing():
    return threading.Event()


@pytest.fixture
def child(saver, racing):
    @entrypoint(checkpointer=saver)
    def child():
        assert racing.wait(PATIENCE)
        return "child"

    return child


@pytest.mark.parametrize("between", [None, prepare])
@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_a_child_wins_against_a_task_that_is_called_much_later(
    saver, dawdle, child, racing, caller, between
):
    @task
    def timer():
        racing.set()
        sleep(10)  # Too short to park the run.
        return "timer"

    def parent():
        spawned = child.spawn()
        if between:
            between().result()
        dawdle(spawned)
        return race(spawned, timer()).result()

    async def aparent():
        spawned = child.spawn()
        if between:
            await between()
        if caller == "trio":
            import trio

            await trio.to_thread.run_sync(dawdle, spawned)
        else:
            await asyncio.to_thread(dawdle, spawned)
        return await race(spawned, timer())

    thread = entrypoint(checkpointer=saver)(parent if caller == "sync" else aparent).thread("t")
    assert call(caller, thread, "run").value == "child"


def test_a_rival_counts_as_working_before_a_busy_loop_has_begun_it(saver, dawdle, child, racing):
    @task
    async def timer():
        racing.set()
        await asleep(10)
        return "timer"

    @entrypoint(checkpointer=saver)
    async def parent():
        spawned = child.spawn()
        await asyncio.to_thread(dawdle, spawned)
        asyncio.get_running_loop().call_soon(dawdle, spawned)
        return await race(spawned, timer())

    assert asyncio.run(parent.thread("t").arun()).value == "child"


def test_a_long_sleep_parks_only_once_the_body_waits(saver, dawdle):
    was_running = []

    @entrypoint(checkpointer=saver)
    def flow():
        timer = nap()
        dawdle(timer)
        was_running.append(is_running(timer))
        timer.result()

    assert flow.thread("t").run().status == "sleeping"
    assert was_running == [True]


def polls(timer):
    wait_until(timer.done, "the sleep to park")
    timer.result()


def polls_running(timer):
    wait_until(lambda: not timer.running(), "the sleep to park")
    timer.result()


def asks(timer):
    interrupt("Go on?")


def asks_in_a_task(timer):
    task(interrupt)("Go on?").result()


def returns(timer):
    pass


@pytest.mark.parametrize(
    ("then", "status"),
    [
        (polls, "sleeping"),
        (polls_running, "sleeping"),
        (returns, "sleeping"),
        (asks, "paused"),
        (asks_in_a_task, "paused"),
    ],
)
def test_a_body_that_calls_no_more_lets_the_sleep_park(saver, monkeypatch, then, status):
    monkeypatch.setattr(sleeping, "LONGEST_IN_PLACE", 1800)  # It does not come to the limit.

    @entrypoint(checkpointer=saver)
    def flow():
        then(nap())

    assert flow.thread("t").run().status == status


@pytest.mark.parametrize("caller", LOOPS)
def test_an_undo_call_that_sleeps_parks_at_once(saver, monkeypatch, caller):
    monkeypatch.setattr(sleeping, "LONGEST_IN_PLACE", 1800)

    @entrypoint(checkpointer=saver)
    async def flow():
        async with rollback() as undo:
            undo(nap)
            raise KeyError

    assert call(caller, flow.thread("t"), "run").status == "sleeping"


def test_a_body_that_waits_for_its_task_in_another_way_is_parked_in_the_end(saver, monkeypatch):
    monkeypatch.setattr(sleeping, "LONGEST_IN_PLACE", 0.05)

    @entrypoint(checkpointer=saver)
    async def flow():
        nap()
        await asyncio.Event().wait()

    assert asyncio.run(flow.thread("t").arun()).status == "sleeping"
