import asyncio
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager

import anyio
import pytest

from flowfn import (
    InMemorySaver,
    ReplayMismatch,
    Schedule,
    SqliteSaver,
    StorageError,
    UsageError,
    Worker,
    entrypoint,
    get_runtime,
    interrupt,
    receive,
    sleep,
    task,
)
from flowfn._engine.scope import current_scope
from flowfn._savers import due
from flowfn._worker import dispatcher
from flowfn.testing import FakeClock
from tests.trials.processes import PATIENCE, wait_until

NEVER = 3600
on_each_loop = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@task
def double(number):
    return 2 * number


def doubling(saver, name="doubling"):
    return entrypoint(checkpointer=saver, name=name)(lambda number: double(number).result())


def is_draining():
    return current_scope.get().attempt.draining


def work(*flows, **options):
    Worker(*flows, **options).run(until_idle=True)


@contextmanager
def working(*flows, **options):
    worker = Worker(*flows, **options)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield worker
    finally:
        while thread.is_alive():
            worker.stop()
            thread.join(0.01)


def test_it_runs_its_own_flows_oldest_first_across_checkpointers(saver):
    order = []
    first = entrypoint(checkpointer=saver, name="first")(lambda n: order.append(n))
    second = entrypoint(checkpointer=InMemorySaver(), name="second")(lambda n: order.append(n))
    other = doubling(saver)
    other.thread("other").enqueue(1)
    with FakeClock() as clock:
        for number, flow in enumerate([second, first, first, second, first]):
            flow.thread(9 - number).enqueue(number)
            clock.advance(1)
    work(first, second, concurrency=1)
    assert order == [0, 1, 2, 3, 4]
    assert other.thread("other").outcome().status == "queued"


def test_the_runs_of_one_thread_go_in_turn(saver):
    flow = entrypoint(checkpointer=saver)(lambda word, previous="": previous + word)
    for word in "abc":
        flow.thread(1).enqueue(word)
    work(flow)
    assert [run.value for run in flow.thread(1).runs()] == ["a", "ab", "abc"]


def test_it_continues_runs_at_an_answer_a_message_a_wake_time_and_a_deadline(saver):
    @entrypoint(checkpointer=saver)
    def flow():
        answer, message = interrupt("Go?"), receive("news")
        sleep(3600)
        return answer, message, interrupt("More?", timeout=60, default="late")

    thread = flow.thread(1)
    with FakeClock() as clock:
        for cause, status in [
            (thread.enqueue, "paused"),
            (lambda: thread.answer("yes"), "paused"),
            (lambda: thread.send("news", 7), "sleeping"),
            (lambda: clock.advance(3599), "sleeping"),
            (lambda: clock.advance(2), "paused"),
            (lambda: clock.advance(61), "done"),
        ]:
            cause()
            work(flow)
            assert thread.outcome().status == status
    assert thread.outcome().value == ("yes", 7, "late")


def test_it_executes_as_many_runs_at_once_as_it_may_and_no_more(saver):
    together, running = threading.Barrier(3, timeout=PATIENCE), []

    @entrypoint(checkpointer=saver)
    def flow():
        together.wait()
        running.append(len(flow.threads(status="running")))
        together.wait()

    for number in range(9):
        flow.thread(number).enqueue()
    work(flow, concurrency=3)
    assert running == [3] * 9


def test_it_serves_bound_methods_with_their_context_from_the_given_checkpointer(saver):
    class Shop:
        def __init__(self, price):
            self.price = price

        def total(self, count):
            return self.price * count, get_runtime().context

        stored = entrypoint(checkpointer=saver, name="total")(total)
        bare = entrypoint(name="total", context=lambda: "client")(total)

    Shop(0).stored.thread(1).enqueue(2)
    work(Shop(5).bare, checkpointer=saver)
    assert Shop(0).stored.thread(1).outcome().value == (10, "client")
    with pytest.raises(UsageError, match=r"instance\.total"):
        Worker(Shop.bare)
    with pytest.raises(UsageError, match="Two flows"):
        Worker(Shop(1).bare, Shop(2).bare)


def test_async_flows_share_one_loop_in_a_blocking_worker(saver):
    loops = []

    @entrypoint(checkpointer=saver)
    async def flow():
        loops.append(asyncio.get_running_loop())

    for number in range(3):
        flow.thread(number).enqueue()
    work(flow)
    assert loops == loops[:1] * 3


@on_each_loop
def test_an_embedded_worker_is_woken_by_its_own_process(saver, backend):
    @entrypoint(checkpointer=saver)
    async def flow(number):
        return await double(number) + interrupt("How much more?"), threading.get_ident()

    async def main():
        thread, plain = flow.thread(1), doubling(saver)
        async with Worker(flow, plain, poll_interval=NEVER):
            await thread.aenqueue(2)
            assert (await thread.await_(PATIENCE)).status == "paused"
            await thread.aanswer(1)
            assert (await thread.await_(PATIENCE)).value == (5, threading.get_ident())
            await plain.thread(2).aenqueue(4)
            assert (await plain.thread(2).await_(PATIENCE)).value == 8

    anyio.run(main, backend=backend)


@on_each_loop
@pytest.mark.parametrize("cancelled", [False, True])
def test_leaving_finishes_the_step_in_flight_and_hands_the_run_back(saver, backend, cancelled):
    ran = []

    async def main():
        began = anyio.Event()

        @task
        async def step(name):
            began.set()
            while name == "first" and not is_draining():
                await anyio.sleep(0.001)
            ran.append(name)

        @entrypoint(checkpointer=saver)
        async def flow():
            await step("first")
            await step("second")

        with anyio.CancelScope() as scope:
            async with Worker(flow):
                await flow.thread(1).aenqueue()
                await began.wait()
                if cancelled:
                    scope.cancel()
                    await anyio.sleep_forever()
        assert (ran, (await flow.thread(1).aoutcome()).status) == (["first"], "queued")
        await flow.thread(1).aresume()
        assert ran == ["first", "second"]

    anyio.run(main, backend=backend)


@on_each_loop
def test_past_the_grace_an_async_step_is_cancelled(saver, backend, monkeypatch):
    # A stall must not use up the time that the step has to unwind.
    monkeypatch.setattr(dispatcher, "_UNWIND_SECONDS", 30 * dispatcher._UNWIND_SECONDS)

    async def main():
        began, unwound = anyio.Event(), anyio.Event()

        @task
        async def hang():
            began.set()
            try:
                await anyio.sleep_forever()
            finally:
                unwound.set()

        @entrypoint(checkpointer=saver)
        async def flow():
            await hang()

        async with Worker(flow, grace=0):
            await flow.thread(1).aenqueue()
            await began.wait()
        assert unwound.is_set()
        assert (await flow.thread(1).aoutcome()).status == "queued"

    anyio.run(main, backend=backend)


def test_a_failure_is_logged_once_and_not_tried_again(saver, caplog):
    flow = entrypoint(checkpointer=saver)(lambda: 1 / 0)
    flow.thread(1).enqueue()
    work(flow)
    work(flow)
    assert isinstance(flow.thread(1).outcome().error, ZeroDivisionError)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_a_mismatch_fails_the_run_and_the_old_code_still_continues_it(saver):
    def version(number):
        body = lambda: double(number).result() + interrupt("More?")  # noqa: E731
        return entrypoint(checkpointer=saver, name="flow")(body)

    thread = version(1).thread(1)
    thread.run()
    thread.answer(5)
    work(version(2))
    assert isinstance(thread.outcome().error, ReplayMismatch)
    assert thread.resume().value == 7


def test_a_run_with_unstorable_arguments_is_left_to_its_caller(saver, caplog):
    flow = entrypoint(checkpointer=saver)(lambda lock: interrupt("Go?"))
    lock, thread = threading.Lock(), flow.thread(1)
    thread.run(lock)
    thread.answer("yes")
    work(flow)
    work(flow)
    assert ["cannot be stored" in message for message in caplog.messages] == [True]
    assert thread.run(lock).value == "yes"


def test_a_run_that_keeps_exiting_is_set_aside_and_can_be_resumed(saver):
    tries = []

    @task
    def leave():
        tries.append(1)
        return sys.exit(1) if len(tries) <= 3 else "stayed"

    flow = entrypoint(checkpointer=saver)(lambda: leave().result())
    flow.thread(1).enqueue()
    work(flow, max_crashes=3)
    assert len(tries) == 3
    assert "killed its worker, or exited, 3 times" in str(flow.thread(1).outcome().error)
    assert flow.thread(1).resume().value == "stayed"


def test_a_database_fault_does_not_end_it(tmp_path, caplog):
    flow = doubling(SqliteSaver(tmp_path / "runs.db", timeout=0))
    flow.thread(1).enqueue(2)
    with closing(sqlite3.connect(tmp_path / "runs.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with working(flow, poll_interval=0.01):
            wait_until(lambda: "tries again" in caplog.text, "it has met the fault")
            other.rollback()
            assert flow.thread(1).wait(PATIENCE).value == 4


def test_a_run_whose_step_could_not_be_committed_is_taken_again(tmp_path, caplog):
    other = sqlite3.connect(tmp_path / "runs.db", check_same_thread=False)

    @task
    def step():
        if not caplog.records:
            other.execute("BEGIN IMMEDIATE")
        return "stored"

    saver = SqliteSaver(tmp_path / "runs.db", timeout=0)
    flow = entrypoint(checkpointer=saver)(lambda: step().result())
    flow.thread(1).enqueue()
    with closing(other), working(flow, poll_interval=0.01):
        wait_until(lambda: "let go of thread '1'" in caplog.text, "the attempt has broken off")
        other.rollback()
        assert flow.thread(1).wait(PATIENCE).value == "stored"


def test_an_idle_worker_takes_no_write_lock(tmp_path, caplog):
    saver = SqliteSaver(tmp_path / "runs.db", timeout=0)
    flow = entrypoint(checkpointer=saver)(lambda: sleep(NEVER))
    flow.thread(1).run()
    with closing(sqlite3.connect(tmp_path / "runs.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        work(flow)
    assert not caplog.records


def test_a_poll_costs_the_same_however_many_runs_there_are():
    saver = InMemorySaver()
    parked = entrypoint(checkpointer=saver, name="parked")(lambda: sleep(NEVER))
    mine, other = doubling(saver, "mine"), doubling(saver, "other")

    def instructions_after_adding(numbers):
        for number in numbers:
            parked.thread(f"parked {number}").run()
            mine.thread(f"mine {number}").enqueue(1)
            other.thread(f"other {number}").enqueue(1)
        counted, raw = [], saver._saver._reader._open[0]
        raw.set_progress_handler(lambda: counted.append(1), 1)
        poll = saver._saver.read(
            lambda tables: due.candidates(tables, ["mine", "parked"], 0, 2), may_block=True
        )
        raw.set_progress_handler(None, 1)
        assert [run.thread for run in poll.result()] == ["mine 0", "mine 1"]
        return len(counted)

    instructions_after_adding(range(5))  # This one compiles the query.
    assert instructions_after_adding(range(5, 10)) == instructions_after_adding(range(10, 100))


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda flow: Worker(), "needs a flow"),
        (lambda flow: Worker([flow]), "under @entrypoint"),
        (lambda flow: Worker(double), "under @entrypoint"),
        (lambda flow: Worker(flow, concurrency=0), "from 1 up"),
        (lambda flow: Worker(flow, max_crashes=True), "from 1 up"),
        (lambda flow: Worker(flow, poll_interval=0), "longer than zero"),
        (lambda flow: Worker(flow, grace=-1), "not negative"),
        (lambda flow: Worker(schedules=Schedule(flow, "* * * * *", 1)), "schedules= takes"),
        (lambda flow: Worker(flow, doubling(flow.checkpointer)), "Two flows"),
    ],
)
def test_misuse_is_refused(make, advice):
    with pytest.raises(UsageError, match=advice):
        make(doubling(InMemorySaver()))


async def test_a_worker_is_entered_once_at_a_time(saver):
    worker = Worker(doubling(saver))
    for _ in range(2):
        async with worker:
            with pytest.raises(UsageError, match="at work already"):
                await worker.__aenter__()


def test_a_checkpointer_that_cannot_be_opened_is_raised_at_the_start(tmp_path):
    with pytest.raises(StorageError, match="is a folder"):
        work(doubling(tmp_path))


@pytest.mark.parametrize(("choice", "value"), [("reuse", 2), ("run", 4)])
def test_on_mismatch_settles_the_runs_that_it_takes(saver, choice, value):
    def version(number):
        def body():
            found = double(number).result()
            interrupt("Go on?")
            return found

        return entrypoint(body, checkpointer=saver, name="edited")

    version(1).thread("t").run()
    version(1).thread("t").answer(True)
    work(version(2), on_mismatch=choice)
    assert version(2).thread("t").outcome().value == value


@pytest.mark.parametrize(("durability", "stored"), [("sync", 1), ("exit", 0)])
def test_durability_says_when_results_are_committed(saver, durability, stored):
    @entrypoint(checkpointer=saver)
    def job():
        double(1).result()
        return len(job.thread("t").steps())

    job.thread("t").enqueue()
    work(job, durability=durability)
    assert (job.thread("t").outcome().value, len(job.thread("t").steps())) == (stored, 1)


@pytest.mark.parametrize("option", ["durability", "on_mismatch"])
def test_an_unknown_choice_is_refused(option):
    with pytest.raises(UsageError, match=option):
        Worker(doubling(None), **{option: "never"})
