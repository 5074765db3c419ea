"""`map` and `amap`, from sync code and under each event loop."""

import itertools
import threading
from collections import Counter

import pytest

from flowfn import (
    InMemorySaver,
    ReplayMismatch,
    RetryPolicy,
    TooManyFailures,
    UsageError,
    current_step,
    entrypoint,
    interrupt,
    sleep,
    task,
)
from flowfn.testing import FakeClock
from tests.hosts.support import LOOPS, PATIENCE, call, on_loop


class Job:
    """A thread whose flow maps a function over `items()`, and hands the results to `then`."""

    def __init__(self, saver, caller, is_async):
        self.saver, self.caller, self.is_async = saver, caller, is_async
        self.ran = []

    def of(self, fn, items, then=lambda results: results, **options):
        def work(item, **shared):
            self.ran.append(item)
            return fn(item, **shared)

        async def awork(item, **shared):
            return work(item, **shared)

        retries = options.pop("retry_policy", None)
        self.task = task(retry_policy=retries)(awork if self.is_async else work)

        def flow():
            return then(self.task.map(items(), **options))

        async def aflow():
            return then(await self.task.amap(items(), **options))

        body = flow if self.caller == "sync" else aflow
        self.thread = entrypoint(checkpointer=self.saver)(body).thread("t")
        return self

    def run(self):
        self.ran.clear()
        return call(self.caller, self.thread, "run")


@pytest.fixture(params=["sync", "sync-async", "asyncio", "asyncio-async", "trio", "trio-async"])
def job(request):
    """The caller, and whether the task is async."""
    caller, _, is_async = request.param.partition("-")
    with InMemorySaver() as saver:
        yield Job(saver, caller, bool(is_async)).of


def double(number):
    return 2 * number


def failing_for(broken):
    def work(number):
        if number in broken:
            raise ValueError(number)
        return 2 * number

    return work


def ask_first(results):
    interrupt("Go on?")
    return results


def test_results_are_in_order_and_shared_arguments_reach_every_item(job):
    job = job(lambda n, by: n * by, lambda: iter(range(100)), shared={"by": 3})
    assert job.run().value == [3 * n for n in range(100)]


def test_no_items(job):
    assert job(double, list).run().value == []


def test_items_are_read_as_they_are_needed(job):
    finished, ahead = [], []

    def items():
        for number in range(50):
            ahead.append(number - len(finished))
            yield number

    job(finished.append, items, concurrency=3).run()
    assert max(ahead) <= 2


def test_a_failure_stops_an_endless_iterable(job):
    job = job(failing_for({5}), itertools.count, concurrency=1)
    with pytest.raises(ValueError, match="5"):
        job.run()
    assert job.ran == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
@pytest.mark.parametrize("concurrency", [2, 70])
def test_as_many_items_run_at_once_as_is_asked(saver, caller, concurrency):
    together, running, most = threading.Barrier(concurrency, timeout=PATIENCE), set(), []

    def meet(number):
        running.add(number)
        together.wait()
        most.append(len(running))
        running.remove(number)

    items = range(2 * concurrency)
    Job(saver, caller, False).of(meet, lambda: items, concurrency=concurrency).run()
    assert max(most) == concurrency


def test_the_rate_counts_retries_and_not_replays(job):
    def flaky(number):
        if number < 3 and current_step().attempt == 1:
            raise ConnectionError

    policy = RetryPolicy(initial_interval=0, jitter=False)
    job = job(flaky, lambda: range(8), ask_first, rate=0.5, retry_policy=policy)
    with FakeClock() as clock:
        began = clock.now()
        job.run()
        assert len(job.ran) == 11
        assert (clock.now() - began).total_seconds() == pytest.approx(20)
        job.thread.answer(True)
        assert job.run().status == "done"
        assert (clock.now() - began).total_seconds() == pytest.approx(20)


def test_a_failed_map_goes_on_with_what_is_left(job):
    broken = {4}
    job = job(failing_for(broken), lambda: range(8), concurrency=1)
    with pytest.raises(ValueError, match="4"):
        job.run()
    broken.clear()
    assert job.run().value == [2 * n for n in range(8)]
    assert job.ran == [4, 5, 6, 7]


def test_redo_retries_just_the_failed_items(job):
    broken = {1, 40}
    job = job(failing_for(broken), lambda: range(60), return_exceptions=True)
    results = job.run().value
    assert [(n, type(r)) for n, r in enumerate(results) if r != 2 * n] == [
        (1, ValueError),
        (40, ValueError),
    ]
    broken.clear()
    job.thread.redo(failed=True)
    assert job.run().value == [2 * n for n in range(60)]
    assert sorted(job.ran) == [1, 40]


@pytest.mark.parametrize("return_exceptions", [False, True])
def test_an_outage_does_not_burn_through_the_items(job, return_exceptions):
    broken = set(range(10, 100))
    options = {"max_failures": 3, "concurrency": 4, "return_exceptions": return_exceptions}
    job = job(failing_for(broken), lambda: range(100), **options)
    with pytest.raises(TooManyFailures, match=r"max_failures=3 .* ValueError: 13"):
        job.run()
    assert 4 <= len(broken.intersection(job.ran)) <= 3 + 4
    broken.clear()
    assert job.run().value == [2 * n for n in range(100)]
    assert sorted(job.ran) == list(range(10, 100))


def test_failures_within_the_limit_are_raised_at_the_end(job):
    job = job(failing_for({2, 7}), lambda: range(50), max_failures=2, concurrency=2)
    with pytest.raises(ValueError, match="2"):
        job.run()
    assert len(job.ran) == 50


def test_failures_are_retried_though_the_iterable_went_on_to_call_tasks(job):
    @task(inline=True)
    def page(number):
        return [2 * number, 2 * number + 1]

    broken = {0, 3}
    pages = lambda: (item for number in range(3) for item in page(number))  # noqa: E731
    job = job(failing_for(broken), pages, max_failures=1, concurrency=1)
    with pytest.raises(TooManyFailures):
        job.run()
    broken.clear()
    assert job.run().value == [0, 2, 4, 6, 8, 10]


def test_a_failure_that_the_flow_acted_on_replays(job):
    broken = {1}
    job = job(failing_for(broken), lambda: range(3), ask_first, return_exceptions=True)
    job.run()
    broken.clear()
    job.thread.answer(True)
    assert isinstance(job.run().value[1], ValueError)
    assert job.ran == []


def test_items_come_go_move_and_repeat(job):
    items, serial = ["a", "b", "a", "c"], itertools.count()
    job = job(lambda item: (item, next(serial)), lambda: items, ask_first, concurrency=1)
    job.run()
    items[:] = ["new", "c", "a", "a", "a"]
    job.thread.answer(True)
    assert job.run().value == [("new", 4), ("c", 3), ("a", 0), ("a", 2), ("a", 5)]


class Row:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: [row]], ids=["bare", "wrapped"])
def test_a_new_row_is_not_taken_for_the_one_that_went(job, wrap):
    numbers = [1]

    def work(item):
        return (item if isinstance(item, Row) else item[0]).number

    job = job(work, lambda: (wrap(Row(n)) for n in numbers), ask_first)
    job.run()
    numbers[:] = [2, 3]
    job.thread.answer(True)
    assert job.run().value == [2, 3]


def test_a_row_that_the_iterable_fills_again_is_a_new_item(job):
    numbers = [1, 2, 3]

    def rows():
        row = Row(0)
        for row.number in numbers:
            yield row

    job = job(lambda row: row.number, rows, ask_first, concurrency=1)
    job.run()
    del numbers[1]
    job.thread.answer(True)
    assert job.run().value == [1, 3]


def test_only_the_key_of_an_item_is_looked_at(saver):
    class Detached(Row):
        def __flowfn_key__(self):
            raise RuntimeError("its session is closed")

    work = task(key=lambda row: row.number)(lambda row: row.number)
    assert entrypoint(checkpointer=saver)(lambda: work.map([Detached(1)]))() == [1]


def test_an_item_that_went_is_no_mismatch_for_a_later_call(saver):
    items, work = [1, 2], task(double)

    @entrypoint(checkpointer=saver)
    def flow():
        results = work.map(items)
        interrupt("Go on?")
        return results, work(99).result()

    flow.thread("t").run()
    items.pop()
    assert flow.thread("t").resume(True).value == ([2], 198)


def test_a_task_can_refuse_changed_items(saver):
    items, work = [1, 2], task(on_mismatch="error")(double)
    thread = entrypoint(checkpointer=saver)(lambda: ask_first(work.map(items))).thread("t")
    thread.run()
    items[:] = [3, 2]
    with pytest.raises(ReplayMismatch):
        thread.resume(True)
    items[:] = [3, 1, 2]
    assert thread.resume().value == [6, 2, 4]


def test_items_that_ask_do_not_hold_up_the_others(job):
    job = job(
        lambda n: interrupt(n, key=f"q{n}") if n % 3 == 0 else n, lambda: range(9), concurrency=2
    )
    assert [asked.value for asked in job.run().interrupts] == [0, 3, 6]
    assert sorted(job.ran) == list(range(9))
    job.thread.answer("three", to="q3")
    assert [asked.value for asked in job.run().interrupts] == [0, 6]
    job.thread.answer("six", to="q6")
    job.thread.answer("zero", to="q0")
    assert job.run().value == ["zero", 1, 2, "three", 4, 5, "six", 7, 8]
    assert sorted(job.ran) == [0, 6]


def test_items_that_sleep_long_all_begin_before_the_run_parks(job):
    job = job(lambda hours: sleep(3600 * hours) or hours, lambda: range(1, 7), concurrency=2)
    with FakeClock() as clock:
        outcome = job.run()
        assert outcome.status == "sleeping"
        assert (outcome.wake_at - clock.now()).total_seconds() == pytest.approx(3600)
        clock.advance(6 * 3600)
        assert job.run().value == [1, 2, 3, 4, 5, 6]


def test_items_in_flight_are_kept_if_the_iterable_fails(job):
    problems = [OSError("cursor lost")]

    def items():
        yield from range(5)
        if problems:
            raise problems.pop()
        yield 5

    job = job(double, items)
    with pytest.raises(OSError, match="cursor lost"):
        job.run()
    assert job.run().value == [0, 2, 4, 6, 8, 10]
    assert job.ran == [5]


def test_the_iterable_may_ask(job):
    def items():
        yield 1
        yield interrupt("And?")

    job = job(double, items)
    assert job.run().status == "paused"
    job.thread.answer(5)
    assert (job.run().value, job.ran) == ([2, 10], [5])


def test_maps_nest(saver):
    ran = Counter()

    @task
    def cell(column, row):
        ran[row, column] += 1
        return interrupt("Which?") if (row, column) == (7, 1) else row * column

    @task
    def line(row):
        return cell.map(range(3), shared={"row": row})

    thread = entrypoint(checkpointer=saver)(lambda: line.map(range(40))).thread("t")
    assert thread.run().status == "paused"
    assert thread.resume(7).value == [[0, row, 2 * row] for row in range(40)]
    assert [place for place, times in ran.items() if times > 1] == [(7, 1)]


def test_an_inline_task_stays_on_the_thread_of_its_caller(saver):
    where = task(inline=True)(lambda _: threading.get_ident())
    flow = entrypoint(checkpointer=saver)(lambda: where.map(range(5)))
    assert set(flow()) == {threading.get_ident()}


def test_methods_map_and_so_do_tasks_outside_a_flow():
    class Scale:
        factor = 3

        @task
        def apply(self, number):
            return self.factor * number

    assert Scale().apply.map([1, 2]) == [3, 6]
    for loop in LOOPS:
        assert on_loop(loop, lambda: Scale().apply.amap([1, 2])) == [3, 6]
    with pytest.raises(ValueError, match="1"):
        task(failing_for({1})).map([0, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": 2.5},
        {"max_failures": -1},
        {"rate": 0},
        {"rate": True},
        {"rate": "5/s"},
        {"rate": float("nan")},
        {"shared": [1]},
        {"shared": 0},
        {"concurency": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((UsageError, TypeError), match=next(iter(options))):
        task(double).map([1], **options)


def test_what_is_not_iterable_is_refused():
    with pytest.raises(UsageError, match="iterable"):
        task(double).map(5)
