import threading
from datetime import datetime, timedelta

import pytest

from flowfn import (
    InMemorySaver,
    Schedule,
    SerializationError,
    SqliteSaver,
    UsageError,
    Worker,
    entrypoint,
    interrupt,
)
from flowfn._worker.schedules import Ticker
from flowfn.testing import FakeClock

HOUR = timedelta(hours=1)
HOURLY = "0 * * * *"


def at(moment):
    return FakeClock(datetime.fromisoformat(f"{moment}+00:00"))


@pytest.fixture
def clock():
    with at("2030-01-01T00:30") as clock:
        yield clock


def work(*schedules):
    Worker(schedules=schedules).run(until_idle=True)


def ticks(flow):
    return sorted(run.labels["tick"] for run in flow.threads(status="done"))


def test_each_tick_has_one_run_and_missed_ticks_share_one(saver, clock):
    flow = entrypoint(checkpointer=saver, name="add")(lambda a, b: a + b)
    schedule = Schedule(flow, HOURLY, 1, b=2)
    for hours in (0, 0.25, 0.25, 0, 1, 24 * 400, 0.5):
        clock.advance(hours * HOUR)
        work(schedule)
    assert ticks(flow) == [
        "2030-01-01T01:00:00+00:00",
        "2030-01-01T02:00:00+00:00",
        "2031-02-05T02:00:00+00:00",
    ]
    assert [run.value for run in flow.threads()] == [3, 3, 3]


def test_a_tick_does_not_come_again_when_its_thread_is_deleted(saver, clock):
    flow = entrypoint(checkpointer=saver)(lambda: None)
    work(schedule := Schedule(flow, HOURLY))
    clock.advance(HOUR)
    work(schedule)
    [run] = flow.threads()
    flow.thread(run.thread_id).delete()
    work(schedule)
    assert flow.threads() == []


def test_schedules_that_differ_in_their_arguments_are_apart(saver, clock):
    flow = entrypoint(checkpointer=saver)(lambda region: region)
    for _ in range(2):
        work(*(Schedule(flow, HOURLY, region) for region in ["east", "west", "east"]))
        clock.advance(HOUR)
    assert sorted(run.value for run in flow.threads()) == ["east", "west"]


def test_many_running_workers_make_one_run_per_tick(tmp_path, clock):
    ran = threading.Semaphore(0)

    def make_flow():
        saver = SqliteSaver(tmp_path / "runs.db", fsync=False)
        return entrypoint(checkpointer=saver, name="flow")(lambda: ran.release())

    work(Schedule(make_flow(), HOURLY))
    workers = [
        Worker(schedules=[Schedule(make_flow(), HOURLY)], poll_interval=0.005) for _ in range(4)
    ]
    threads = [threading.Thread(target=worker.run) for worker in workers]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            clock.advance(HOUR)
            assert ran.acquire(timeout=30)
    finally:
        for worker, thread in zip(workers, threads, strict=True):
            while thread.is_alive():
                worker.stop()
                thread.join(0.01)
    assert not ran.acquire(blocking=False)
    flow = make_flow()
    assert [len(flow.thread(run.thread_id).runs()) for run in flow.threads()] == [1] * 10


@pytest.mark.parametrize(
    ("start", "cron", "expected"),
    [
        ("2030-03-30T23:00", "30 2 * * *", ["03:00+02:00"]),
        ("2030-10-26T23:00", "30 2 * * *", ["02:30+02:00"]),
        ("2030-03-30T23:10", HOURLY, ["01:00+01:00", "03:00+02:00", "04:00+02:00", "05:00+02:00"]),
        ("2030-10-26T23:10", HOURLY, ["02:00+01:00", "02:00+02:00", "03:00+01:00", "04:00+01:00"]),
        ("2030-10-27T01:10", "30 2 * * *", []),
    ],
)
def test_when_the_clocks_change(start, cron, expected):
    flow = entrypoint(checkpointer=InMemorySaver())(lambda: None)
    with at(start) as clock:
        for _ in range(17):
            work(Schedule(flow, cron, timezone="Europe/Paris"))
            clock.advance(HOUR / 4)
    assert [tick[11:16] + tick[19:] for tick in ticks(flow)] == expected


def test_on_one_thread_a_tick_skips_an_unfinished_run_and_continues_a_failed_one(saver, clock):
    faults = [OSError("down")]

    @entrypoint(checkpointer=saver)
    def count(_, previous=0):
        if previous == 1:
            interrupt("Go on?")
        if previous == 2 and faults:
            raise faults.pop()
        return previous + 1

    schedule, thread = Schedule(count, HOURLY, None, thread_id="job"), count.thread("job")

    def after_a_tick():
        clock.advance(HOUR)
        work(schedule)
        return [run.status for run in thread.runs()]

    work(schedule)
    assert after_a_tick() == ["done"]
    assert after_a_tick() == after_a_tick() == ["done", "paused"]
    thread.resume("yes")
    assert after_a_tick() == ["done", "done", "failed"]
    assert after_a_tick() == ["done"] * 3
    assert after_a_tick() == ["done"] * 4
    assert thread.outcome().value == 4


def test_a_thread_of_another_flow_is_reported_and_left_alone(saver, clock, caplog):
    other = entrypoint(checkpointer=saver, name="other")(lambda: None)
    other.thread("job").run()
    schedule = Schedule(entrypoint(checkpointer=saver)(lambda: None), HOURLY, thread_id="job")
    for _ in range(2):
        work(schedule)
        clock.advance(HOUR)
    assert ["belongs to the flow 'other'" in message for message in caplog.messages] == [True]
    assert len(other.thread("job").runs()) == 1


@pytest.mark.parametrize(
    ("make", "error", "advice"),
    [
        (lambda flow: Schedule(print, HOURLY), UsageError, "under @entrypoint"),
        (lambda flow: Schedule(flow, "daily", 1), UsageError, "no cron expression"),
        (lambda flow: Schedule(flow, "61 * * * *", 1), UsageError, "bad minute"),
        (lambda flow: Schedule(flow, "0 0 30 2 *", 1), UsageError, "no cron expression"),
        (lambda flow: Schedule(flow, 60, 1), UsageError, "not text"),
        (lambda flow: Schedule(flow, HOURLY, 1, timezone="Mars"), UsageError, "not known"),
        (lambda flow: Schedule(flow, HOURLY, 1, timezone=None), UsageError, "not known"),
        (lambda flow: Schedule(flow, HOURLY), TypeError, "value"),
        (lambda flow: Schedule(flow, HOURLY, 1, tz="UTC"), TypeError, "tz"),
        (lambda flow: work(Schedule(flow, HOURLY, threading.Lock())), SerializationError, "stored"),
    ],
)
def test_misuse_is_refused(make, error, advice):
    with pytest.raises(error, match=advice):
        make(entrypoint(checkpointer=InMemorySaver())(lambda value: None))


def ticks_at(saver, moments, **options):
    """A worker starts at each moment. Returns those at which an hourly schedule had a run."""
    seen = []
    flow = entrypoint(checkpointer=saver)(lambda: seen.append(moment))
    for moment in moments:
        with at(moment):
            work(Schedule(flow, HOURLY, **options))
    return seen


@pytest.mark.parametrize("thread_id", [None, "job"])
def test_a_start_with_the_clock_ahead_does_not_silence_a_schedule(saver, caplog, thread_id):
    moments = ["2030-01-01T00:30", "2031-01-01T00:30", "2030-01-01T00:40", "2030-01-01T01:10"]
    assert ticks_at(saver, moments, thread_id=thread_id) == moments[1::2]
    assert ["as far as 2031-01-01T00:00" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("thread_id", [None, "job"])
@pytest.mark.parametrize("wrong", ["1970-01-02T00:30", "2030-01-01T00:35"])
def test_a_start_with_the_clock_behind_repeats_no_tick(saver, thread_id, wrong):
    moments = [
        "2030-01-01T00:30",
        "2030-01-01T01:10",
        wrong,
        "2030-01-01T01:20",
        "2030-01-01T02:00",
    ]
    assert ticks_at(saver, moments, thread_id=thread_id) == moments[1::3]


def test_hours_that_come_again_have_no_second_run(saver):
    moments = [f"2030-01-01T0{hour}:10" for hour in (0, 1, 2, 6, 0, 1, 2, 6, 7)]
    assert ticks_at(saver, moments) == [*moments[1:4], moments[-1]]


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_running_worker_outlasts_a_clock_that_was_ahead(saver, clock, is_its_own):
    schedule = Schedule(flow := entrypoint(checkpointer=saver)(lambda: None), HOURLY)
    ticker = Ticker(schedule, saver)
    ticker.advance()
    with at("2031-01-01T00:30"):
        (ticker if is_its_own else Ticker(schedule, saver)).advance()
    for _ in range(2):
        ticker.advance()
        clock.advance(HOUR)
    assert sorted(run.labels["tick"][:13] for run in flow.threads()) == [
        "2030-01-01T01",
        "2031-01-01T00",
    ]
