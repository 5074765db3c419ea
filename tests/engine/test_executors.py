import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from flowfn import InterruptClosed, RunCancelled, ThreadBusy, ThreadConflict, interrupt, task
from tests.engine.support import PATIENCE, statuses


@pytest.fixture
def busy(flow, ran):
    """A thread that is inside its first task, and a function that lets it finish."""
    began, release = threading.Event(), threading.Event()

    @task
    def work(name):
        ran.append(name)
        began.set()
        assert release.wait(PATIENCE)

    def finish():
        release.set()
        return running.result(PATIENCE)

    thread = flow(lambda: [work(name).result() for name in "ab"]).thread("t")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(thread.run)
        assert began.wait(PATIENCE)
        yield thread, finish
        release.set()


@pytest.mark.parametrize(
    "intrude",
    [lambda t: t.run(), lambda t: t.resume(), lambda t: t.start(), lambda t: t.redo(failed=True)],
    ids=["run", "resume", "start", "redo"],
)
def test_a_second_executor_is_refused(busy, ran, intrude):
    thread, finish = busy
    assert thread.outcome().status == "running"
    with pytest.raises(ThreadBusy, match="'t'"):
        intrude(thread)
    assert finish().status == "done"
    assert ran == ["a", "b"]


def test_a_cancelled_run_records_nothing_more_and_starts_nothing(busy, ran):
    thread, finish = busy
    assert thread.cancel().status == "cancelled"
    with pytest.raises(RunCancelled):
        _ = finish().value
    assert ran == ["a"]
    assert ("work", "done") not in statuses(thread)
    assert thread.start().status == "done"


@pytest.mark.slow
def test_cancel_stops_an_async_task_that_would_never_end(flow, ran, on_loop):
    @task
    async def endless():
        try:
            await thread.acancel()
            await anyio.sleep_forever()
        finally:
            ran.append("unwound")

    @flow
    async def main():
        await endless()

    thread = main.thread("t")
    assert on_loop(thread.arun).status == "cancelled"
    assert ran == ["unwound"]


def test_cancelling_a_paused_run_closes_its_question(flow):
    thread = flow(lambda: interrupt("ok?")).thread("t")
    (asked,) = thread.run().interrupts
    assert thread.cancel().interrupts == ()
    with pytest.raises(InterruptClosed):
        thread.resume(True, to=asked)
    with pytest.raises(ThreadConflict, match="cancelled"):
        thread.resume()


def test_cancelling_a_run_that_is_done_keeps_its_value(flow):
    thread = flow(lambda: "kept").thread("t")
    thread.run()
    assert thread.cancel().value == "kept"
