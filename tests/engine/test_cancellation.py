import asyncio
import sys
import threading
from concurrent.futures import CancelledError

import anyio
import pytest

from flowfn import ReplayMismatch, TaskTimeout, interrupt, task
from flowfn.testing import FakeClock
from tests.engine.support import PATIENCE, aask, questions, statuses


@pytest.fixture
def stuck(ran):
    """A task that never ends the first time, and ends at once after that."""

    @task
    async def stuck():
        ran.append("stuck")
        if ran.count("stuck") == 1:
            await anyio.sleep_forever()
        return "finished"

    return stuck


@pytest.fixture
def times_out(stuck, ran):
    """Awaits `stuck` in a cancel scope, whose time runs only once the body has begun."""

    async def times_out():
        future = stuck()
        while "stuck" not in ran:
            await anyio.lowlevel.checkpoint()
        with anyio.move_on_after(0.05) as scope:
            await future
        return scope.cancelled_caught

    return times_out


async def test_wait_for_times_out_again_without_running_the_task(flow, stuck, ran):
    @flow
    async def main():
        try:
            got = await asyncio.wait_for(stuck(), 0.05)
        except asyncio.TimeoutError:
            got = "timed out"
        return got, interrupt("go?")

    thread = main.thread("t")
    await thread.arun()
    assert statuses(thread) == [("stuck", "cancelled"), ("interrupt", "waiting")]
    assert (await thread.aresume(1)).value == ("timed out", 1)
    assert ran == ["stuck"]


def test_a_cancel_scope_cancels_again(flow, times_out, ran, on_loop):
    @flow
    async def main():
        return await times_out(), interrupt("go?")

    thread = main.thread("t")
    on_loop(thread.arun)
    assert on_loop(thread.aresume, 1).value == (True, 1)
    assert ran == ["stuck"]


def test_one_timeout_over_several_steps_replays(flow, stuck, ran, on_loop):
    """In replay the first step takes no time, so the second waits for all of the timeout."""

    @task
    async def slow():
        clock.advance(PATIENCE)

    @flow(quiet_seconds=0.01)
    async def main():
        with anyio.CancelScope() as scope:
            await slow()
            future = stuck()
            while not ran:
                await anyio.lowlevel.checkpoint()
            # Longer than the quiet time, and far shorter than the first step took.
            scope.deadline = anyio.current_time() + 0.2
            await future
        return scope.cancelled_caught, interrupt("go?")

    thread = main.thread("t")
    with FakeClock() as clock:
        on_loop(thread.arun)
    assert on_loop(thread.aresume, 1).value == (True, 1)


async def test_a_result_keeps_its_place_after_an_earlier_timeout(flow, stuck):
    timed_out = asyncio.Event()

    @task
    async def later():
        await timed_out.wait()
        clock.advance(PATIENCE)  # Replay holds a result back for no longer than it took.

    @flow
    async def main():
        seen = []

        async def impatient():
            with anyio.move_on_after(0.05):
                await stuck()
            seen.append("timeout")
            timed_out.set()

        async def patient():
            await later()
            seen.append("result")

        await asyncio.gather(patient(), impatient())
        interrupt(seen)
        return seen

    with FakeClock() as clock:
        await main.thread("t").arun()
    assert (await main.thread("t").aresume(1)).value == ["timeout", "result"]


async def test_a_timeout_that_fails_the_flow_is_not_replayed(flow, stuck, ran):
    @flow
    async def main():
        seconds = PATIENCE if ran else 0.05
        return await asyncio.wait_for(stuck(), seconds)

    with pytest.raises(asyncio.TimeoutError):
        await main.thread("t").arun()
    assert (await main.thread("t").aresume()).value == "finished"


async def test_waiting_for_a_step_that_was_cancelled_is_a_mismatch(flow, stuck, times_out):
    @flow
    async def before():
        await times_out()
        interrupt("go?")

    @flow(quiet_seconds=0.05)
    async def after():
        return await stuck(), interrupt("go?")

    await before.thread("t").arun()
    with pytest.raises(ReplayMismatch, match=r"stuck\(\) was cancelled.*on_mismatch=\"run\""):
        await after.thread("t").aresume(1)
    assert (await after.thread("t", on_mismatch="run").aresume()).value == ("finished", 1)


def test_a_cancelled_sync_task_stays_cancelled(flow, ran):
    began, release = threading.Event(), threading.Event()

    @task
    def slow():
        ran.append("slow")
        began.set()
        release.wait(PATIENCE)

    @flow
    def main():
        future = slow()
        began.wait(PATIENCE)
        cancelled = future.cancel()
        release.set()
        with pytest.raises(CancelledError):
            future.result()
        return cancelled, interrupt("go?")

    main.thread("t").run()
    assert main.thread("t").resume(1).value == (True, 1)
    assert ran == ["slow"]


def test_a_task_group_that_a_failure_ends_runs_its_tasks_again(flow, stuck, ran, on_loop):
    @task
    async def flaky():
        while "stuck" not in ran:
            await anyio.lowlevel.checkpoint()
        ran.append("flaky")
        if ran.count("flaky") == 1:
            raise ConnectionError

    async def wait(call):
        await call()

    @flow
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(wait, stuck)
            group.start_soon(wait, flaky)
        return "done"

    with pytest.raises(Exception) as raised:
        on_loop(main.thread("t").arun)
    assert isinstance(raised.value.exceptions[0], ConnectionError)
    assert on_loop(main.thread("t").aresume).value == "done"
    assert sorted(ran) == ["flaky", "flaky", "stuck", "stuck"]


def test_cancelling_the_caller_records_no_cancellation(flow, stuck, ran, on_loop):
    @flow(quiet_seconds=0.05)
    async def main():
        return await stuck()

    async def give_up():
        async with anyio.create_task_group() as group:
            group.start_soon(main.thread("t").arun)
            while not ran:
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()

    on_loop(give_up)
    assert on_loop(main.thread("t").aresume).value == "finished"


def test_a_loop_that_shuts_down_records_no_cancellation(flow, stuck, ran):
    @flow(quiet_seconds=0.05)
    async def main():
        return await stuck()

    async def serve():
        background = asyncio.create_task(main.thread("t").arun())
        while not ran:
            await asyncio.sleep(0)
        return background

    asyncio.run(serve())
    assert main.thread("t").resume().value == "finished"


async def test_a_pause_under_wait_for_is_no_timeout(flow):
    @flow
    async def main():
        return await asyncio.wait_for(aask("ok?"), PATIENCE)

    assert questions(await main.thread("t").arun()) == ["ok?"]
    assert (await main.thread("t").aresume("yes")).value == "yes"


def test_a_tasks_own_timeout_replays_as_a_failure(flow, ran, on_loop):
    @task(timeout=0.05)
    async def slow():
        ran.append("slow")
        await anyio.sleep_forever()

    @flow
    async def main():
        with pytest.raises(TaskTimeout, match="slow"):
            await slow()
        return interrupt("go?")

    on_loop(main.thread("t").arun)
    assert on_loop(main.thread("t").aresume, 1).value == 1
    assert ran == ["slow"]


if sys.version_info >= (3, 11):

    async def test_a_caught_failure_of_a_task_group_replays(flow, ran):
        @task(inline=True)
        async def work(name):
            ran.append(name)
            if name == "bad":
                raise ValueError(name)
            await asyncio.Event().wait()

        @flow
        async def main():
            with pytest.raises(Exception) as raised:
                async with asyncio.TaskGroup() as group:
                    endless = group.create_task(work("endless"))
                    group.create_task(work("bad"))
            return repr(raised.value.exceptions), endless.cancelled(), interrupt("go?")

        await main.thread("t").arun()
        assert (await main.thread("t").aresume(1)).value == ("(ValueError('bad'),)", True, 1)
        assert ran == ["endless", "bad"]
