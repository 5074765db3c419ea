import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio

from flowfn import (
    CachePolicy,
    InMemoryCache,
    InMemorySaver,
    Limit,
    RetryPolicy,
    SqliteSaver,
    TaskTimeout,
    TimeoutPolicy,
    UsageError,
    entrypoint,
    interrupt,
    race,
    sleep,
    task,
)
from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._engine.scope import Scope
from flowfn._limits import report
from flowfn._savers.copying import copy
from flowfn.testing import FakeClock
from tests.api.test_worker import work, working
from tests.limits.support import count_waiting, read, rows, wait_for_waiters, wait_until_parked
from tests.trials.processes import PATIENCE, Child, wait_until

ONE = Limit("one", concurrency=1)
EACH = Limit("each", concurrency=1, key=lambda item: item[0])
HOURLY = Limit("hourly", rate=2, per=3600)
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


def calling(saver, body, limit, name="calling", **options):
    """A flow that passes its item to a limited task."""
    step = task(lambda item: body(item), name="step", limit=limit, **options)
    return entrypoint(lambda item: step(item).result(), checkpointer=saver, name=name)


def begin(pool, flow, item):
    return pool.submit(lambda: flow.thread(item).run(item).value)


def starts(saver):
    return sum(use.starts for limit in read(saver, report.limits) for use in limit.keys.values())


# Places


def test_runs_share_the_places_and_get_them_in_turn(saver, door, pool):
    flow = calling(saver, door, ONE)
    runs = [begin(pool, flow, "a")]
    door.wait_for("a")
    for count, item in enumerate("bcd", 1):
        runs.append(begin(pool, flow, item))
        wait_for_waiters(saver, count)
    assert [each.thread for each in read(saver, lambda t: report.waiters(t, "one"))] == list("bcd")
    door.open()
    assert [run.result() for run in runs] == door.came == list("abcd")
    assert door.peak == 1
    assert rows(saver, "tickets") == []


@pytest.mark.parametrize("run", [asyncio.run, lambda main: trio.run(lambda: main)])
@pytest.mark.parametrize("checkpointer", [InMemorySaver, lambda: None])
def test_async_tasks_keep_to_a_limit(run, checkpointer, door):
    @task(limit=Limit("three", concurrency=3))
    async def step(item):
        with door.visit(item):
            while len(door.came) < 3:
                await anyio.sleep(0.001)
        return item

    @entrypoint(checkpointer=checkpointer())
    async def flow():
        return await step.amap(range(12))

    assert run(flow()) == list(range(12))
    assert door.peak == 3


def test_a_limit_holds_outside_any_flow(door):
    step = task(lambda item: door(item), limit=Limit("alone", concurrency=2, key=lambda i: i[0]))
    calls = [step(item) for item in ("a1", "a2")]
    wait_until(lambda: len(door.came) == 2, "two have come")
    calls += step("a3"), step("b1")
    door.wait_for("b1")
    assert "a3" not in door.came
    door.open()
    assert [call.result() for call in calls] == ["a1", "a2", "a3", "b1"]


def test_a_paused_step_holds_no_place(saver):
    flow = calling(saver, interrupt, ONE)
    assert [flow.thread(item).run(item).status for item in "ab"] == ["paused"] * 2
    assert flow.thread("a").resume("yes").value == "yes"


def test_no_place_is_held_between_tries(saver, pool):
    tried = []

    def fail(item):
        tried.append(item)
        raise ConnectionError

    slow = RetryPolicy(initial_interval=3600, max_interval=3600)
    failing = calling(saver, fail, ONE, "failing", retry_policy=slow)
    run = pool.submit(failing.thread("a").run, "a")
    wait_until(lambda: tried, "it has failed")
    assert calling(saver, str, ONE)("b") == "b"
    failing.thread("a").cancel()
    assert run.result().status == "cancelled"


@pytest.mark.parametrize("timeout", [10, TimeoutPolicy(idle_timeout=10)])
def test_a_timeout_does_not_count_the_wait(timeout, door, pool, monkeypatch):
    saver, monotonic = InMemorySaver(), time.monotonic
    begin(pool, calling(saver, door, ONE), "a")
    door.wait_for("a")
    run = begin(pool, calling(saver, str, ONE, "timed", timeout=timeout), "b")
    wait_for_waiters(saver, 1)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 10)
    with pytest.raises(TaskTimeout):  # By its end, every earlier timer has gone off.
        task(door, timeout=0.01)("stuck").result()
    door.open()
    assert run.result() == "b"


@pytest.mark.parametrize("in_pool", [False, True])
def test_a_body_that_timed_out_keeps_its_place_until_it_ends(
    saver, door, pool, in_pool, monkeypatch
):
    def once_begun(scope, time_out=Scope.time_out):
        """A try that times out before a pool has begun it never runs."""
        time_out(scope) if door.came else background.after(0.01, scope.time_out)

    monkeypatch.setattr(Scope, "time_out", once_begun)
    with ThreadPoolExecutor(2) as executor:
        timed = calling(
            saver, door, ONE, "timed", timeout=0.1, executor=executor if in_pool else None
        )
        with pytest.raises(TaskTimeout):
            timed("a")
        run = begin(pool, calling(saver, door, ONE), "b")
        wait_for_waiters(saver, 1)
        door.open()
        assert run.result() == "b"
    assert door.peak == 1


@pytest.mark.parametrize("limited", ["task", "flow"])
def test_a_body_of_a_cancelled_run_keeps_its_place_until_it_ends(saver, door, pool, limited):
    step = task(lambda item: door(item), limit=ONE if limited == "task" else None)

    @entrypoint(checkpointer=saver, limit=ONE if limited == "flow" else None)
    async def flow(item):
        return await step(item)

    first = pool.submit(flow.thread("a").run, "a")
    door.wait_for("a")
    flow.thread("a").cancel()
    assert first.result().status == "cancelled"
    run = begin(pool, flow, "b")
    wait_for_waiters(saver, 1)
    door.open()
    assert (run.result(), door.peak) == ("b", 1)


def test_a_cancelled_waiter_leaves_the_line(saver, door, pool):
    begin(pool, calling(saver, door, ONE), "a")
    door.wait_for("a")
    step = task(lambda item: door(item), limit=ONE)

    @entrypoint(checkpointer=saver)
    def flow():
        call = step("b")
        wait_for_waiters(saver, 1)
        call.cancel()
        wait_for_waiters(saver, 0)

    flow()
    door.open()
    assert calling(saver, door, ONE)("c") == "c"
    assert door.came == ["a", "c"]


def hold_for_good(parent, path):
    calling(SqliteSaver(path, lease=3600), lambda item: parent.send(None) or parent.recv(), ONE)(
        "a"
    )


@pytest.mark.slow
def test_a_killed_holder_frees_its_place_before_its_lease_ends(tmp_path, pool):
    with (
        SqliteSaver(tmp_path / "runs.db") as saver,
        Child(hold_for_good, tmp_path / "runs.db") as child,
    ):
        child.receive()
        run = begin(pool, calling(saver, str, ONE), "b")
        wait_for_waiters(saver, 1)
        child.kill()
        assert run.result(PATIENCE) == "b"


def test_the_lease_of_a_place_is_renewed(tmp_path, door, pool):
    with SqliteSaver(tmp_path / "runs.db", lease=1.5) as saver:
        run = begin(pool, calling(saver, door, ONE), "a")
        door.wait_for("a")
        first = rows(saver, "tickets")
        wait_until(lambda: rows(saver, "tickets") not in (first, []), "it is renewed")
        door.open()
        run.result()


# Rates


def test_a_start_counts_until_it_leaves_the_window(saver, skip, pool):
    flow = calling(saver, str, HOURLY)
    flow("a")
    skip(1800)
    flow("b")
    saver._lease_seconds = 10 * 3600  # The skips must not end the runs' leases.
    runs = []
    for count, item in enumerate("cd", 1):
        runs.append(begin(pool, flow, item))
        wait_for_waiters(saver, count)
    skip(1700)
    assert calling(saver, str, ONE, "other")("x") == "x"  # Its commit sees to all that is due.
    assert count_waiting(saver) == 2
    skip(200)
    assert (runs[0].result(), count_waiting(saver)) == ("c", 1)
    skip(1800)
    assert runs[1].result() == "d"


def test_a_start_does_not_age_before_its_body_begins(skip, door, pool):
    saver = InMemorySaver()
    saver._lease_seconds = 3600
    with ThreadPoolExecutor(1) as executor:
        executor.submit(door, "in the way")
        limit = Limit("quick", rate=1, per=0.05)
        first = begin(pool, calling(saver, str, limit, executor=executor), "a")
        wait_until(lambda: starts(saver), "it has its start")
        skip(60)
        second = begin(pool, calling(saver, str, limit, "other"), "b")
        wait_for_waiters(saver, 1)
        door.open()
        assert (first.result(), second.result()) == ("a", "b")


@pytest.mark.parametrize("in_pool", [False, True])
def test_a_start_ages_while_its_body_runs(door, pool, in_pool):
    limit = Limit("quick", rate=1, per=0.05)
    flow = calling(InMemorySaver(), door, limit, executor=pool if in_pool else None)
    runs = [begin(pool, flow, item) for item in "ab"]
    wait_until(lambda: door.peak == 2, "both run")
    door.open()
    assert [run.result() for run in runs] == ["a", "b"]


def test_retries_count_but_replays_and_cache_hits_do_not(saver):
    tries = []

    @task(limit=Limit("a", rate=9, per=60), retry_policy=AT_ONCE, cache_policy=CachePolicy())
    def step():
        tries.append(1)
        return 1 / (len(tries) - 1)

    flow = entrypoint(
        lambda: (step().result(), interrupt("?")), checkpointer=saver, cache=InMemoryCache()
    )
    flow.thread("a").run()
    flow.thread("a").resume("yes")
    flow.thread("b").run()
    assert starts(saver) == len(tries) == 2


def test_a_flow_starts_again_after_a_failure_but_not_after_a_pause(saver):
    failures = [ValueError]

    @entrypoint(checkpointer=saver, limit=Limit("a", rate=9, per=60))
    def flow():
        interrupt("one"), interrupt("two")
        if failures:
            raise failures.pop()

    thread = flow.thread("t")
    thread.run(), thread.resume(1)
    with pytest.raises(ValueError):
        thread.resume(2)
    assert starts(saver) == 1
    assert (thread.resume().status, starts(saver)) == ("done", 2)


def test_old_rows_are_removed(saver, skip):
    calling(saver, str, Limit("old", rate=5, key=lambda item: item))("a")
    skip(8 * 24 * 3600)
    calling(saver, str, HOURLY, "other")("b")
    assert (len(rows(saver, "starts")), rows(saver, "tickets")) == (1, [])
    [limit] = read(saver, report.limits)
    assert limit[:4] == ("hourly", None, 2, 3600)
    assert list(limit.keys.values()) == [report.KeyUse(places=0, starts=1, waiting=0)]


def test_a_clock_that_is_set_back_costs_one_window(saver, skip):
    flow = calling(saver, str, Limit("quick", rate=1, per=0.05))
    flow("a")
    skip(-24 * 3600)
    assert flow("b") == "b"


# Fairness


def test_a_large_cost_is_not_overtaken(saver, door, pool):
    flow = calling(saver, door, Limit("three", concurrency=3, cost=len))
    runs = [begin(pool, flow, "a")]
    door.wait_for("a")
    for count, item in enumerate(["big", "c"], 1):
        runs.append(begin(pool, flow, item))
        wait_for_waiters(saver, count)
    door.open()
    assert [run.result() for run in runs] == door.came


def test_a_call_that_waits_for_its_key_holds_nothing_of_its_other_limit(saver, door, pool):
    two = Limit("two", concurrency=2)
    flow, reversed_flow = calling(saver, door, [two, EACH]), calling(saver, door, [EACH, two], "r")
    runs = [begin(pool, flow, "a1")]
    door.wait_for("a1")
    runs += begin(pool, flow, "a2"), begin(pool, reversed_flow, "a3")
    wait_for_waiters(saver, 4)  # Each is in two lines.
    runs.append(begin(pool, flow, "b1"))
    door.wait_for("b1")
    door.open()
    assert len({run.result() for run in runs}) == 4
    assert door.peak == 2


def test_a_call_with_two_limits_that_are_never_free_together_gets_its_turn(door, pool, monkeypatch):
    monkeypatch.setattr("flowfn._limits.ledger._FIRST_INSISTING", 3600)
    saver, limits = InMemorySaver(), [Limit(name, concurrency=1) for name in "xy"]
    flows = [calling(saver, door, limit, limit.name) for limit in limits]
    holders = [begin(pool, flow, str(n)) for n, flow in enumerate(flows)]
    wait_until(lambda: len(door.came) == 2, "both are held")
    both = begin(pool, calling(saver, str, limits, "both"), "both")
    wait_for_waiters(saver, 2)
    for n in range(2, 10):
        door.open(str(n - 2))
        holders[n - 2].result()
        holders.append(begin(pool, flows[n % 2], str(n)))
        wait_until(lambda n=n: str(n) in door.came or count_waiting(saver) == 3, "it has asked")
        if str(n) not in door.came:
            break
    door.open(str(n - 1))
    assert both.result(PATIENCE) == "both"


@pytest.mark.parametrize("in_map", [False, True])
def test_the_waiters_of_a_busy_key_hold_no_threads(door, in_map):
    step = task(lambda item: door.open() if item == "b" else door(item), limit=EACH)
    items, most_threads = [*(f"a{n}" for n in range(100)), "b"], []

    def flow():
        step.map(items) if in_map else [call.result() for call in list(map(step, items))]
        most_threads.append(threading.active_count())

    entrypoint(flow, checkpointer=InMemorySaver())()
    assert (len(door.came), door.peak) == (100, 1)
    assert most_threads[0] < 80


def test_later_steps_that_wait_for_a_limited_one_do_not_keep_it_from_a_thread(door, pool):
    saver = InMemorySaver()
    begin(pool, calling(saver, door, ONE), "a")
    door.wait_for("a")
    has_run, waiting = Signal(), []

    @entrypoint(checkpointer=saver)
    def flow():
        task(has_run.set, limit=ONE)()
        follow = task(lambda n: waiting.append(n) or has_run.block(PATIENCE))
        calls = [follow(n) for n in range(40)]
        wait_until(lambda: len(waiting) >= 32, "the threads are all taken")
        door.open()
        return all(call.result() for call in calls)

    assert flow()


# Nesting


def test_a_nested_use_that_can_only_deadlock_is_an_error(saver):
    inner = task(lambda: 1, limit=ONE)
    with pytest.raises(UsageError, match="would wait for the limit 'one' for ever"):
        entrypoint(lambda: inner().result(), checkpointer=saver, limit=ONE)()
    assert rows(saver, "tickets") == []


def test_a_nested_use_works_until_all_holders_wait(saver, door, pool):
    two = Limit("two", concurrency=2)
    inner = task(lambda item: item, limit=two)
    flow = entrypoint(lambda item: inner(door(item)).result(), checkpointer=saver, limit=two)
    door.open("alone")
    assert flow("alone") == "alone"
    runs = [begin(pool, flow, item) for item in "ab"]
    wait_until(lambda: door.peak == 2, "both hold a place")
    door.open()
    assert sorted(type(run.exception()).__name__ for run in runs) == ["NoneType", "UsageError"]


# Under a worker


@pytest.mark.parametrize("limited", ["task", "flow"])
def test_a_long_wait_parks_the_run(saver, door, pool, parks_at_once, limited):
    flow = calling(saver, door, EACH)
    if limited == "flow":
        flow = entrypoint(lambda item: door(item), checkpointer=saver, limit=EACH)
    begin(pool, flow, "a0")
    door.wait_for("a0")
    threads = [flow.thread(item) for item in ("a1", "a2", "a3", "b")]
    door.open("b")
    with working(flow, concurrency=1):
        for thread, item in zip(threads, ("a1", "a2", "a3", "b"), strict=True):
            thread.enqueue(item)
            thread.wait(PATIENCE) if item == "b" else wait_until_parked(thread)
        outcome = threads[0].outcome()
        assert (outcome.status, outcome.summary) == ("queued", "waiting for the limit 'each'")
        with pytest.raises(TimeoutError, match="It is waiting for the limit 'each'"):
            threads[0].wait(0)
        watched = pool.submit(list, threads[0].watch())
        door.open("a0")
        door.wait_for("a1")
        assert threads[1].outcome().summary == outcome.summary  # It was not woken in vain.
        door.open()
        assert [thread.wait(PATIENCE).value for thread in threads] == ["a1", "a2", "a3", "b"]
    assert watched.result()[-1].status == "done"
    assert door.came == ["a0", "b", "a1", "a2", "a3"]


def test_a_run_that_may_not_park_lends_its_place(saver, door):
    step = task(lambda item: door(item), limit=EACH)
    flow = entrypoint(lambda item: step(item).result(), checkpointer=saver, timeout=PATIENCE)
    with working(flow, concurrency=2):
        for item in ("a1", "a2", "a3", "b"):
            flow.thread(item).enqueue(item)
        door.wait_for("b")
        door.open()
        assert [flow.thread(item).wait(PATIENCE).status for item in ("a1", "a2", "a3")] == [
            "done"
        ] * 3


def test_a_new_worker_wakes_a_run_when_the_window_has_moved_on(saver, skip, parks_at_once):
    flow = calling(saver, str, HOURLY)
    for item in "abc":
        flow.thread(item).enqueue(item)
    work(flow)
    assert sorted(each.status for each in flow.threads()) == ["done", "done", "queued"]
    skip(3700)
    work(flow)
    assert [each.value for each in flow.threads()] == list("abc")


def test_a_worker_is_not_idle_while_room_is_about_to_come(saver, parks_at_once):
    step = task(lambda n: n, limit=Limit("quick", rate=20, per=0.1))
    flow = entrypoint(lambda: sum(step.map(range(70))), checkpointer=saver)
    flow.thread("t").enqueue()
    work(flow)
    assert flow.thread("t").outcome().value == sum(range(70))


def test_a_parked_map_does_not_put_all_its_items_in_line(parks_at_once):
    saver, step = InMemorySaver(), task(lambda n: n, limit=HOURLY)
    flow = entrypoint(lambda: step.map(range(1000), concurrency=4), checkpointer=saver)
    flow.thread("t").enqueue()
    work(flow)
    assert count_waiting(saver) == 4


@pytest.fixture
def parked(saver, parks_at_once):
    """A flow whose hourly rate is used up, and for which the threads c and d are parked."""
    flow = calling(saver, str, HOURLY)
    flow("a"), flow("b")
    for item in "cd":
        flow.thread(item).enqueue(item)
        work(flow)
    return flow


@pytest.mark.parametrize("limit", [None, ONE, Limit("hourly", rate=9, per=3600)])
def test_changing_the_limit_breaks_no_waiting_run(saver, parked, skip, limit):
    changed = calling(saver, str, limit)
    changed("e")
    if getattr(limit, "name", None) != "hourly":  # Otherwise the new number lets them in.
        skip(3700)
    work(changed)
    assert [changed.thread(item).outcome().value for item in "cd"] == ["c", "d"]


def test_adding_a_limit_breaks_no_waiting_run(saver):
    calling(saver, interrupt, None).thread("t").run("?")
    assert calling(saver, interrupt, [ONE, HOURLY]).thread("t").resume("yes").value == "yes"


@pytest.mark.parametrize("end", ["cancel", "delete"])
def test_a_parked_run_that_is_gone_takes_no_room(saver, parked, skip, end):
    getattr(parked.thread("c"), end)()
    skip(3700)
    work(parked)
    assert (parked.thread("d").outcome().value, starts(saver)) == ("d", 1)
    assert rows(saver, "tickets") == []


def test_room_that_no_worker_comes_for_goes_to_the_next(saver, parked, skip, pool):
    skip(3700)
    run = begin(pool, calling(saver, str, HOURLY, "other"), "e")
    wait_until(lambda: parked.thread("d").outcome().summary is None, "both are woken")
    skip(5)
    assert run.result(PATIENCE) == "e"


def test_a_higher_priority_goes_first(parked, skip):
    for item in "ef":
        parked.thread(item, priority=1).enqueue(item)
    work(parked)
    skip(3700)
    work(parked)
    assert [parked.thread(item).outcome().status for item in "cdef"] == ["queued"] * 2 + [
        "done"
    ] * 2


def test_a_copy_keeps_the_line(saver, parked, skip):
    target = InMemorySaver()
    copy(saver._saver, target._saver)
    flow = calling(target, str, HOURLY)
    assert (starts(target), count_waiting(target)) == (2, 2)
    skip(3700)
    work(flow)
    assert flow.thread("d").outcome().value == "d"


def test_a_timer_wins_a_race_with_a_limit(saver, parked):
    step, nap = (
        task(lambda: "called", name="step", limit=HOURLY),
        task(lambda: sleep(600) or "gave up"),
    )
    flow = entrypoint(lambda: race(step(), nap()).result(), checkpointer=saver, name="racing")
    with FakeClock() as clock:
        flow.thread("t").enqueue()
        work(flow)
        assert flow.thread("t").outcome().summary == "waiting for the limit 'hourly'"
        clock.advance(601)
        work(flow)
    assert flow.thread("t").outcome().value == "gave up"


def test_a_parent_goes_on_through_the_wait_of_its_children(saver, parks_at_once):
    child = entrypoint(lambda n: n, name="child", limit=Limit("quick", rate=1, per=0.05))
    parent = entrypoint(
        lambda: [c.result() for c in list(map(child.spawn, range(4)))], checkpointer=saver
    )
    parent.thread("t").enqueue()
    with working(parent, child):
        assert parent.thread("t").wait(PATIENCE).value == [0, 1, 2, 3]


def test_limits_work_under_encryption(tmp_path, parks_at_once):
    with SqliteSaver(tmp_path / "runs.db", encrypt=os.urandom(32)) as saver:
        flow = calling(saver, len, Limit("quick", rate=1, per=0.05, key=lambda item: item))
        for id in "abc":
            flow.thread(id).enqueue("top secret")
        work(flow)
        assert [each.value for each in flow.threads()] == [10] * 3
        assert not any(b"top secret" in file.read_bytes() for file in tmp_path.iterdir())
