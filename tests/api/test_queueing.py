import asyncio
import threading
from datetime import datetime, timedelta, timezone

import pytest

from flowfn import (
    InMemorySaver,
    InterruptClosed,
    RunCancelled,
    ThreadConflict,
    UsageError,
    continue_as_new,
    entrypoint,
    interrupt,
    receive,
    rollback,
    sleep,
    task,
)
from flowfn._savers import due
from flowfn._worker import alarms
from flowfn.testing import FakeClock
from tests.api.test_worker import work, working
from tests.trials.processes import PATIENCE, wait_until

NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)
HOUR = timedelta(hours=1)
LATE = "its deadline passed at 2030-01-01 13:00:00 UTC"


@pytest.fixture
def clock():
    with FakeClock(NOON) as clock:
        yield clock


def noting(saver, name="noting", ran=None):
    ran = [] if ran is None else ran
    return entrypoint(checkpointer=saver, name=name)(lambda item: ran.append(item)), ran


def asking(saver):
    return entrypoint(checkpointer=saver, name="asking")(lambda item=None: (item, interrupt("?")))


def statuses(thread):
    return [run.status for run in thread.runs()]


def test_a_higher_priority_goes_first_across_flows_and_checkpointers(saver):
    ran = []
    flows = [
        noting(at, name, ran)[0]
        for at, name in [(saver, "a"), (saver, "b"), (InMemorySaver(), "c")]
    ]
    priorities = [0, -1, 5, 1_000_000, 0, 5, -1_000_000, 1, 0] * 3
    for number, priority in enumerate(priorities):
        flows[number % 3 if priority else 0].thread(number, priority=priority).enqueue(number)
    work(*flows, concurrency=1)
    assert [priorities[number] for number in ran] == sorted(priorities, reverse=True)
    ordinary = [number for number in ran if not priorities[number]]
    assert ordinary == sorted(ordinary)


def test_priority_survives_an_answer_a_sleep_a_delay_and_continue_as_new(saver, clock):
    ran = []

    @entrypoint(checkpointer=saver)
    def flow(how):
        if how == "answer":
            interrupt("?")
        elif how == "continue":
            continue_as_new("answer")
        elif how.startswith("sleep"):
            sleep(HOUR if how == "sleep" else HOUR / 2)
        ran.append(how)

    for number in range(20):  # More than a worker reads at once.
        flow.thread(f"early {number}").run("sleep less")
    flow.thread("delay", priority=1, delay=HOUR).enqueue("delay")
    flow.thread("low", priority=-1).enqueue("sleep less")
    for priority, how in enumerate(["sleep", "answer", "continue"], 2):
        flow.thread(how, priority=priority).enqueue(how)
    work(flow)
    clock.advance(HOUR)
    flow.thread("answer").answer(1)
    assert flow.thread("continue").answer(1).priority == 4
    work(flow, concurrency=1)
    assert ran[:5] == ["answer", "answer", "sleep", "delay", "sleep less"]
    assert len(ran) == 25


def test_a_queued_run_is_due_for_a_worker_whose_clock_is_behind(saver):
    flow, ran = noting(saver)
    with FakeClock(NOON):
        for priority in (-3, 0, 3):
            flow.thread(priority, priority=priority).enqueue(priority)
    with FakeClock(NOON - 1000 * HOUR):
        work(flow, concurrency=1)
    assert ran == [3, 0, -3]


def test_a_poll_costs_the_same_however_many_runs_have_these_options():
    saver = InMemorySaver()
    flow, _ = noting(saver)

    async def poll(tables):
        await alarms._first(tables)
        return await due.candidates(tables, ["noting"], 0, 2)

    def instructions_after_adding(numbers):
        for number in numbers:
            flow.thread(number, priority=number, deadline=HOUR).enqueue(1)
            flow.thread(f"later {number}", priority=number + 1, delay=HOUR).enqueue(1)
        counted, raw = [], saver._saver._reader._open[0]
        raw.set_progress_handler(lambda: counted.append(1), 1)
        found = saver._saver.read(poll, may_block=True).result()
        raw.set_progress_handler(None, 1)
        assert {run.priority for run in found} == set(numbers[-2:])
        return len(counted)

    instructions_after_adding(range(5))  # This one compiles the queries.
    assert instructions_after_adding(range(5, 10)) == instructions_after_adding(range(10, 100))


@pytest.mark.parametrize("delay", [3600, HOUR, NOON + HOUR])
def test_a_delayed_run_waits_even_if_a_message_comes(saver, clock, delay):
    flow = entrypoint(checkpointer=saver)(lambda: receive("news"))
    thread = flow.thread("t", delay=delay)
    queued = thread.enqueue()
    assert (queued.summary, queued.wake_at) == (
        "delayed until 2030-01-01 13:00:00 UTC",
        NOON + HOUR,
    )
    thread.send("news", 7)
    clock.advance(3599)
    work(flow)
    with pytest.raises(TimeoutError, match="delayed until"):
        thread.wait(0)
    clock.advance(1)
    work(flow)
    assert thread.outcome().value == 7


def test_a_run_keeps_its_delay_behind_another(saver, clock):
    flow, ran = noting(saver)
    for item, delay in [(1, None), (2, HOUR), (3, HOUR / 2)]:
        flow.thread("t", delay=delay).enqueue(item)
    work(flow)
    assert (ran, flow.thread("t").outcome().wake_at) == ([1], NOON + HOUR)
    clock.advance(HOUR)
    work(flow)
    assert ran == [1, 2, 3]


def test_resume_begins_a_delayed_run_now_and_its_alarm_wakes_nothing(saver, clock):
    flow = entrypoint(checkpointer=saver)(lambda: sleep(2 * HOUR))
    thread = flow.thread("t", delay=HOUR)
    thread.enqueue()
    began = thread.resume()
    clock.advance(HOUR)
    work(flow)
    assert (thread.outcome().status, thread.outcome().updated_at) == ("sleeping", began.updated_at)


def test_skip_does_nothing_while_a_run_is_unfinished(saver):
    flow = asking(saver)
    thread = flow.thread("t", if_unfinished="skip")
    first = thread.enqueue(1)
    assert asyncio.run(thread.aenqueue(2)).run_id == first.run_id
    work(flow)
    assert thread.enqueue(3).status == "paused"
    assert thread.resume("yes").value == (1, "yes")
    assert thread.enqueue(4).run_id != first.run_id
    assert statuses(thread) == ["done", "queued"]


def test_replace_with_a_delay_is_a_debounce(saver, clock):
    flow, ran = noting(saver)
    thread = flow.thread("t", if_unfinished="replace", delay=10, deadline=15)
    for item in range(5):
        thread.enqueue(item)
        clock.advance(9)
        work(flow)
    assert ran == []
    clock.advance(1)
    work(flow)
    assert (ran, statuses(thread)) == ([4], ["done"])


def test_replace_spares_a_run_that_has_begun_though_it_is_queued_again(saver):
    flow = asking(saver)
    thread = flow.thread("t", if_unfinished="replace")
    flow.thread("t").run(1)
    thread.answer("yes")
    for item in (2, 3, 4):
        thread.enqueue(item)
    work(flow)
    thread.resume("no")
    assert [run.value for run in thread.runs()] == [(1, "yes"), (4, "no")]


def test_past_its_deadline_a_waiting_run_is_cancelled(saver, clock):
    @entrypoint(checkpointer=saver)
    def flow(how):
        return {
            "paused": lambda: interrupt("?"),
            "sleeping": lambda: sleep(9 * HOUR),
            "failed": lambda: 1 / 0,
            "done": int,
        }[how]()

    for how in ("paused", "sleeping", "failed", "done"):
        flow.thread(how, deadline=HOUR).enqueue(how)
    flow.thread("behind").run("paused")
    flow.thread("behind", deadline=NOON + HOUR).enqueue("done")
    flow.thread("behind").enqueue("done")
    clock.advance(3599)
    work(flow)
    assert not flow.threads(status="cancelled")
    flow.thread("queued", deadline=1).enqueue("done")
    clock.advance(1)
    with pytest.raises(InterruptClosed, match="deadline"):
        flow.thread("paused").answer(1)
    work(flow)
    cancelled = {run.thread_id: run.summary for run in flow.threads(status="cancelled")}
    assert cancelled == dict.fromkeys(["paused", "queued", "sleeping"], LATE)
    assert statuses(flow.thread("behind")) == ["paused", "cancelled", "queued"]
    assert statuses(flow.thread("failed")) == ["failed"]
    with pytest.raises(RunCancelled, match=LATE):
        _ = flow.thread("queued").outcome().value
    flow.thread("behind").resume(1)
    work(flow)
    assert statuses(flow.thread("behind")) == ["done", "cancelled", "done"]


def test_a_deadline_holds_with_no_worker(saver, clock):
    flow = asking(saver)
    threads = [flow.thread(name, deadline=HOUR) for name in "abcd"]
    for thread in threads:
        assert thread.run().deadline == NOON + HOUR
    threads[0].answer("in time")
    clock.advance(HOUR)
    assert threads[0].resume().summary == threads[1].run().summary == LATE
    threads[2].start()
    flow.thread("d", if_unfinished="skip").enqueue()
    assert statuses(threads[2]) + statuses(threads[3]) == [
        "cancelled",
        "paused",
        "cancelled",
        "queued",
    ]


def test_a_run_that_is_late_from_the_start_runs_nothing(saver, clock):
    flow, ran = noting(saver)
    assert flow.thread("here", deadline=NOON).run(1).status == "cancelled"
    flow.thread("there", deadline=NOON).enqueue(2)
    work(flow)
    assert (ran, statuses(flow.thread("there"))) == ([], ["cancelled"])


def test_a_running_run_is_cancelled_at_its_deadline(saver):
    hang = task(lambda: None)

    @entrypoint(checkpointer=saver)
    async def flow():
        await hang()
        await asyncio.Event().wait()

    outcome = asyncio.run(flow.thread("t", deadline=0.05).arun())
    assert (outcome.status, outcome.summary[:19]) == ("cancelled", "its deadline passed")


def test_a_run_that_returns_too_late_is_cancelled(saver, clock):
    flow = entrypoint(checkpointer=saver)(lambda: clock.advance(HOUR))
    assert flow.thread("t", deadline=HOUR).run().summary == LATE


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("is_late_when", ["paused", "pausing"])
def test_a_deadline_rolls_back(saver, clock, is_late_when, durability):
    released = []
    release = task(lambda seat: released.append(seat), name="release")

    @entrypoint(checkpointer=saver)
    def flow():
        with rollback() as undo:
            undo(release, "seat")
            if is_late_when == "pausing":
                clock.advance(HOUR)
            interrupt("?")

    thread = flow.thread("t", deadline=HOUR, durability=durability)
    thread.run()
    clock.advance(HOUR)
    work(flow)
    assert (statuses(thread), thread.outcome().summary, released) == (["cancelled"], LATE, ["seat"])


def test_a_deadline_cancels_children(saver, clock):
    child = asking(saver)
    parent = entrypoint(checkpointer=saver)(lambda: child.spawn().result())
    parent.thread("p", deadline=HOUR).enqueue()
    work(parent, child)
    assert [run.status for run in child.threads()] == ["paused"]
    clock.advance(HOUR)
    work(parent, child)
    assert parent.thread("p").outcome().summary == LATE
    assert [run.status for run in child.threads()] == ["cancelled"]


def test_a_full_worker_enforces_deadlines(saver, clock):
    began, release = threading.Event(), threading.Event()
    flow = entrypoint(checkpointer=saver)(lambda: (began.set(), release.wait(PATIENCE)))
    flow.thread("first").enqueue()
    with working(flow, concurrency=1, poll_interval=0.01):
        assert began.wait(PATIENCE)
        flow.thread("second", deadline=HOUR).enqueue()
        clock.advance(HOUR)
        assert flow.thread("second").wait(PATIENCE).summary == LATE
        assert statuses(flow.thread("first")) == ["running"]
        release.set()
        wait_until(lambda: flow.threads(status="done"), "the first is done")


def test_a_run_that_met_its_deadline_can_be_redone_later(saver, clock):
    flow = entrypoint(checkpointer=saver)(lambda: task(abs)(-1).result())
    thread = flow.thread("t", deadline=HOUR)
    thread.run()
    clock.advance(2 * HOUR)
    thread.redo("abs")
    assert thread.resume().value == 1


def test_retry_hands_a_failed_run_back(saver, clock):
    divisors, ran = [0, 0, 1], []
    first = task(lambda: ran.append(1), name="first")
    flow = entrypoint(checkpointer=saver)(lambda: (first().result(), 1 / divisors.pop(0))[1])
    thread = flow.thread("t")
    flow.thread("t", priority=3, deadline=HOUR).enqueue()
    work(flow)
    retried = asyncio.run(thread.aretry())
    assert (retried.status, retried.priority, thread.retry().status) == ("queued", 3, "queued")
    work(flow)
    clock.advance(HOUR)
    with pytest.raises(ThreadConflict, match="later deadline="):
        thread.retry()
    assert flow.thread("t", deadline=HOUR, delay=60).retry().wake_at == clock.now() + HOUR / 60
    clock.advance(60)
    work(flow)
    assert (thread.outcome().value, ran) == (1, [1])
    with pytest.raises(ThreadConflict, match="is done, and has not failed"):
        thread.retry()


def test_retry_refuses_a_run_that_no_worker_could_take():
    thread = entrypoint(lambda lock: 1 / 0).thread("t")
    with pytest.raises(ZeroDivisionError):
        thread.run(threading.Lock())
    with pytest.raises(ThreadConflict, match="cannot be stored"):
        thread.retry()


@pytest.mark.parametrize(
    ("options", "call", "advice"),
    [
        *(({"priority": bad}, "enqueue", "whole number") for bad in (1.5, "1", True, 10**7)),
        ({"delay": -1}, "enqueue", "not negative"),
        ({"delay": float("nan")}, "enqueue", "finite"),
        ({"delay": "5m"}, "enqueue", "seconds, a timedelta or a datetime"),
        ({"deadline": datetime(2030, 1, 1)}, "enqueue", "no time zone"),
        ({"deadline": 1.9e9}, "enqueue", "timestamp"),
        ({"delay": 10, "deadline": 5}, "enqueue", "never begin"),
        ({"delay": 10}, "run", "delay= is for enqueue"),
        ({"if_unfinished": "skip"}, "start", '"skip" is for enqueue'),
        ({"if_unfinished": "replace"}, "run", '"replace" is for enqueue'),
    ],
)
def test_misuse_is_refused_before_anything_is_stored(options, call, advice):
    flow, _ = noting(InMemorySaver())
    with pytest.raises(UsageError, match=advice):
        getattr(flow.thread("t", **options), call)(1)
    assert flow.threads() == []
