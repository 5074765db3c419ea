import asyncio
import concurrent.futures as cf
import threading

import pytest

from flowfn import entrypoint, task
from tests.hosts.support import PATIENCE


@task
def invert(x):
    return 1 / x


@task
async def ainvert(x):
    await asyncio.sleep(0)
    return 1 / x


@task
async def never():
    await asyncio.Event().wait()


@pytest.fixture(params=[invert, ainvert], ids=["sync", "async"])
def work(request):
    return request.param


@pytest.fixture(params=["stored", "unstored", "outside"])
def run(request, tmp_path):
    """Call a function as a flow with a checkpointer, as one without, or as it is."""
    checkpointer = tmp_path / "runs.db" if request.param == "stored" else None
    if request.param == "outside":
        return lambda body: body()
    return lambda body: entrypoint(body, checkpointer=checkpointer)()


async def test_gather(run, work):
    async def body():
        assert await asyncio.gather(work(1), work(2), work(4)) == [1, 0.5, 0.25]
        one, error = await asyncio.gather(work(1), work(0), return_exceptions=True)
        assert (one, type(error)) == (1, ZeroDivisionError)
        with pytest.raises(ZeroDivisionError):
            await asyncio.gather(work(1), work(0))
        twice = work(2)
        assert await asyncio.gather(twice, twice) == [0.5, await twice]

    await run(body)


@pytest.mark.parametrize(("x", "when"), [(1, "FIRST_COMPLETED"), (0, "FIRST_EXCEPTION")])
async def test_asyncio_wait(run, work, x, when):
    async def body():
        slow, quick = never(), work(x)
        assert await asyncio.wait([slow, quick], return_when=when) == ({quick}, {slow})
        assert slow.cancel()
        with pytest.raises(asyncio.CancelledError):
            await slow

    await run(body)


async def test_wait_for(run, work):
    async def body():
        slow = never()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(slow, 0.001)
        assert slow.cancelled()
        assert await asyncio.wait_for(work(2), PATIENCE) == 0.5

    await run(body)


async def test_asyncio_as_completed(run, work):
    async def body():
        return [await each for each in asyncio.as_completed([work(1), work(2), work(4)])]

    assert sorted(await run(body)) == [0.25, 0.5, 1]


async def test_asyncio_wrappers(run, work):
    async def body():
        wrappers = asyncio.shield, asyncio.ensure_future, asyncio.wrap_future
        return [await wrap(work(2)) for wrap in wrappers]

    assert await run(body) == [0.5] * 3


async def test_a_task_can_await_a_future_that_it_is_given(run, work):
    @task
    async def add_one(future):
        return await future + 1

    async def body():
        return await add_one(work(2))

    assert await run(body) == 1.5


def test_concurrent_as_completed_mixes_with_a_pools_futures(run, work):
    def body():
        with cf.ThreadPoolExecutor(1) as pool:
            futures = [work(1), work(2), pool.submit(lambda: 0.25)]
            return sorted(future.result() for future in cf.as_completed(futures, PATIENCE))

    assert run(body) == [0.25, 0.5, 1]


@pytest.mark.parametrize(("x", "when"), [(1, cf.FIRST_COMPLETED), (0, cf.FIRST_EXCEPTION)])
def test_concurrent_wait(run, work, x, when):
    def body():
        slow, quick = never(), work(x)
        assert cf.wait([slow, quick], PATIENCE, when) == ({quick}, {slow})
        assert slow.cancel()
        assert cf.wait([slow, quick], PATIENCE).not_done == set()
        with pytest.raises(cf.CancelledError):
            slow.result()

    run(body)


def test_a_result_that_times_out_can_be_asked_for_again(run):
    go = threading.Event()

    def body():
        future = task(lambda: go.wait(PATIENCE))()
        for ask in (future.result, future.exception):
            with pytest.raises(cf.TimeoutError):
                ask(timeout=0.001)
        assert not future.done()
        go.set()
        assert future.result() is True
        assert (future.done(), future.running(), future.exception()) == (True, False, None)
        assert not future.cancel()

    run(body)


def test_callbacks_run_once_whether_added_early_or_late(run):
    go, called, seen = threading.Event(), threading.Event(), []

    def body():
        future = task(lambda: go.wait(PATIENCE))()
        future.add_done_callback(lambda done: (seen.append(done.result()), called.set()))
        go.set()
        assert called.wait(PATIENCE)
        future.add_done_callback(lambda done: seen.append("late"))

    run(body)
    assert seen == [True, "late"]


def test_a_sync_task_can_wait_for_a_future_that_it_is_given(run, work):
    add_one = task(lambda future: future.result() + 1)

    def body():
        future = work(1)
        for _ in range(50):
            future = add_one(future)
        return future.result()

    assert run(body) == 51


def test_wait_for_on_a_sync_flows_own_loop(run):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(never(), 0.001)

    run(lambda: asyncio.run(main()))


async def test_concurrent_wait_for_sync_tasks_in_async_code(run):
    async def body():
        futures = [invert(1), invert(2)]
        assert cf.wait(futures, PATIENCE).done == set(futures)

    await run(body)
