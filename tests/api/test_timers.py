"""Sleeps and deadlines."""

import asyncio
import threading
import time
from datetime import timedelta

import pytest

from flowfn import (
    InterruptClosed,
    InterruptTimeout,
    SqliteSaver,
    UsageError,
    asleep,
    entrypoint,
    interrupt,
    now,
    race,
    receive,
    sleep,
    task,
)
from flowfn.testing import FakeClock
from tests.hosts.support import LOOPS, PATIENCE, call
from tests.trials.processes import Child, call_in_child, wait_until

HOUR = timedelta(hours=1)


@pytest.fixture
def clock():
    with FakeClock() as clock:
        yield clock


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_a_long_sleep_parks_until_its_first_wake_up_time(saver, clock, caller):
    def nap():
        for _ in range(2):
            sleep(HOUR)
        return now()

    async def anap():
        for _ in range(2):
            await asleep(HOUR)
        return now()

    thread = entrypoint(checkpointer=saver)(nap if caller == "sync" else anap).thread("t")
    began = clock.now()
    for wakes_after in (1, 1, 2, 2):
        outcome = call(caller, thread, "run")
        assert outcome.status == "sleeping"
        assert abs(outcome.wake_at - began - wakes_after * HOUR) < timedelta(seconds=0.001)
        clock.advance(HOUR / 2)
    assert call(caller, thread, "run").value == clock.now()


def test_a_short_sleep_waits_in_place_and_not_again_on_replay(saver, clock):
    @entrypoint(checkpointer=saver)
    def flow():
        sleep(0)
        sleep(20)
        return interrupt("Awake?")

    began = clock.now()
    assert flow.thread("t").run().status == "paused"
    assert flow.thread("t").resume(True).value
    assert (clock.now() - began).total_seconds() == pytest.approx(20)


def test_with_nothing_to_store_in_a_long_sleep_waits_in_place(clock):
    began = clock.now()
    entrypoint()(lambda: sleep(HOUR))()
    sleep(HOUR)
    assert (clock.now() - began).total_seconds() == pytest.approx(7200)


def napper(path):
    def nap():
        sleep(25)
        return now().timestamp()

    return entrypoint(checkpointer=path)(nap).thread("t")


def take_a_nap(parent, path):
    napper(path).run()


@pytest.mark.slow
def test_a_short_sleep_keeps_its_wake_up_time_through_a_kill(tmp_path):
    thread = napper(tmp_path / "runs.db")
    thread.enqueue()
    with Child(take_a_nap, tmp_path / "runs.db") as child:
        wait_until(thread.steps, "it sleeps")
        assert child.kill()
    began = thread.steps()[0].started_at
    with FakeClock(began + timedelta(seconds=20)):
        assert thread.run().value == pytest.approx(began.timestamp() + 25, abs=0.001)


def park_many(parent, path):
    flow = entrypoint(checkpointer=SqliteSaver(path, fsync=False))(lambda: sleep(HOUR))
    statuses = {flow.thread(number).run().status for number in range(50)}
    wait_until(lambda: threading.active_count() == 1, "no thread is left")
    return statuses


@pytest.mark.slow
def test_parked_runs_hold_no_thread(tmp_path):
    assert call_in_child(park_many, tmp_path / "runs.db") == {"sleeping"}


def test_steps_in_flight_finish_before_a_sleep_parks_the_run(saver):
    @task
    def slow():
        wait_until(lambda: len(thread.steps()) == 2, "the flow sleeps")

    @entrypoint(checkpointer=saver)
    def flow():
        slow()
        sleep(HOUR)

    thread = flow.thread("t")
    assert thread.run().status == "sleeping"
    assert [step.status for step in thread.steps()] == ["done", "waiting"]


@pytest.mark.parametrize("winner", ["yes", "too late"])
def test_a_sleep_races_a_question(saver, clock, winner):
    ask = task(name="ask")(lambda: interrupt("Well?"))
    alarm = task(name="alarm")(lambda: sleep(HOUR) or "too late")
    thread = entrypoint(checkpointer=saver)(lambda: race(ask(), alarm()).result()).thread("t")
    outcome = thread.run()
    assert (outcome.status, outcome.wake_at is not None) == ("paused", True)
    if winner == "yes":
        thread.answer("yes")
    else:
        clock.advance(HOUR)
    assert thread.resume().value == winner


def test_parallel_sleeps_count_from_the_same_moment(saver, clock):
    @entrypoint(checkpointer=saver)
    async def flow():
        await asyncio.gather(asleep(HOUR), asleep(2 * HOUR), asleep(HOUR))

    assert flow.thread("t").run().status == "sleeping"
    clock.advance(2 * HOUR)
    assert flow.thread("t").run().status == "done"


@pytest.mark.parametrize(
    "wait",
    [sleep, lambda t: interrupt("Well?", timeout=t), lambda t: receive("news", timeout=t)],
    ids=["sleep", "interrupt", "receive"],
)
def test_a_wait_may_be_for_ever(saver, wait):
    flow = entrypoint(checkpointer=saver)(lambda: wait(timedelta.max))
    assert flow.thread("t").run().wake_at.year == 9999
    assert len(flow.threads()) == 1


@pytest.mark.parametrize("duration", [-1, float("nan"), "5s", None, True])
def test_a_bad_duration_is_refused(duration):
    with pytest.raises(UsageError, match=r"sleep\(\)"):
        sleep(duration)


def approval(checkpointer, **options):
    def approve():
        return interrupt("Approve?", key="approval", **{"timeout": HOUR, **options})

    return entrypoint(checkpointer=checkpointer)(approve)


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_a_deadline_counts_from_the_first_asking_and_fires_at_the_next_attempt(
    saver, clock, caller
):
    thread = approval(saver, default=None, response_schema=bool).thread("t")
    deadline = call(caller, thread, "run").interrupts[0].deadline
    clock.advance(HOUR / 2)
    assert call(caller, thread, "run").interrupts[0].deadline == deadline
    clock.advance(100 * HOUR)
    with pytest.raises(InterruptClosed, match="timed out"):
        thread.answer(True)
    assert call(caller, thread, "run").value is None


def test_an_answer_in_time_counts_however_late_the_run_goes_on(saver, clock):
    thread = approval(saver).thread("t")
    thread.run()
    thread.answer("yes")
    clock.advance(100 * HOUR)
    assert thread.resume().value == "yes"


def test_a_timeout_of_zero_does_not_wait(saver):
    assert approval(saver, timeout=0, default="no").thread("t").run().value == "no"


def test_a_timeout_replays_and_the_question_can_be_asked_again(saver, clock):
    @entrypoint(checkpointer=saver)
    def flow():
        for reminders in range(5):
            try:
                return reminders, interrupt("Approve?", timeout=HOUR)
            except InterruptTimeout:
                continue
        return None

    for _ in range(2):
        flow.thread("t").run()
        clock.advance(10 * HOUR)
    flow.thread("t").run()
    assert flow.thread("t").resume("yes").value == (2, "yes")


def test_a_run_that_failed_by_a_timeout_asks_again_after_a_redo(saver, clock):
    thread = approval(saver).thread("t")
    thread.run()
    clock.advance(HOUR)
    for _ in range(2):
        with pytest.raises(InterruptTimeout):
            thread.run()
    thread.redo("interrupt")
    assert thread.run().status == "paused"
    assert thread.resume("yes").value == "yes"


def answer_when_told(parent, path):
    """Its clock is behind, so for it the deadline has never passed."""
    with FakeClock():
        parent.send("ready")
        while thread_id := parent.recv():
            try:
                approval(path).thread(thread_id).answer("yes", to="approval")
                parent.send("yes")
            except InterruptClosed:
                parent.send("no")


@pytest.mark.slow
def test_an_answer_that_races_its_deadline_has_one_winner(tmp_path, clock):
    flow = approval(tmp_path / "runs.db", default="no")
    with Child(answer_when_told, tmp_path / "runs.db") as child:
        child.receive()
        for round in range(1, 41):
            flow.thread(round).run()
            clock.advance(HOUR)
            child.send(round)
            time.sleep(round % 8 / 4000)  # This only varies who is first.
            assert flow.thread(round).resume().value == child.receive()


@pytest.mark.slow
def test_a_short_sleep_ends_when_the_thread_is_cancelled(saver):
    thread = entrypoint(checkpointer=saver)(lambda: sleep(29)).thread("t")
    thread.enqueue()
    outcomes = []
    runner = threading.Thread(target=lambda: outcomes.append(thread.run()))
    runner.start()
    wait_until(thread.steps, "it sleeps")
    thread.cancel()
    runner.join(PATIENCE)
    assert [outcome.status for outcome in outcomes] == ["cancelled"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_long_sleep_that_stops_a_loop_parks_though_other_tasks_are_on_that_loop(is_async):
    nap = task(lambda: sleep(3600), inline=True, name="nap")
    has_begun = threading.Event()

    @task
    async def bystander():
        has_begun.set()
        await asyncio.sleep(0.05)

    @task
    async def sleeper():
        while not has_begun.is_set():
            await asyncio.sleep(0)
        nap()

    def body():
        return [each.result() for each in (sleeper(), bystander())]

    async def async_body():
        beside = bystander()
        await sleeper.fn()
        await beside

    assert entrypoint(async_body if is_async else body).thread("t").run().status == "sleeping"
