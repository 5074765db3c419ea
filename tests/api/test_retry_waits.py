"""The wait between two tries is recorded, and a long one frees a worker."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from typing import TypedDict

import pytest

from flowfn import RetryPolicy, TaskTimeout, Worker, current_step, entrypoint, task
from flowfn.graph import START, StateGraph
from flowfn.testing import FakeClock

NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)
HOUR = timedelta(hours=1)
HOURLY = RetryPolicy(HOUR, backoff_factor=1, max_interval=HOUR, jitter=False)


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture
def clock():
    with FakeClock(NOON) as clock:
        yield clock


class Service:
    """It fails twice, and notes the hour and the number of each try."""

    def __init__(self, clock):
        self.clock, self.tries = clock, []

    def call(self):
        self.tries.append(((self.clock.now() - NOON) / HOUR, current_step().attempt))
        if len(self.tries) < 3:
            raise ConnectionError("down")
        return "up"


class State(TypedDict):
    reply: str


def shapes(service, db, pool):
    flow, retried = entrypoint(checkpointer=db), task(retry_policy=HOURLY)
    plain = retried(lambda: service.call())
    inline = task(retry_policy=HOURLY, inline=True, name="inline")(lambda: service.call())
    pooled = task(retry_policy=HOURLY, executor=pool, name="pooled")(lambda: service.call())
    once = task(retry_policy=HOURLY, at_most_once=True, name="once")(lambda: service.call())
    item = task(retry_policy=HOURLY, name="item")(lambda _: service.call())
    outer = task(name="outer")(lambda: plain().result())
    other = task(name="other")(lambda: "up")

    @retried
    async def awaited():
        return service.call()

    @task
    async def awaited_other():
        return "up"

    async def gathering(_):
        return (await asyncio.gather(awaited(), other()))[0]

    async def blocking_the_loop(_):
        beside = awaited_other()
        return [inline(), await beside][0]

    graph = StateGraph(State)
    graph.add_node("call", lambda state: {"reply": service.call()}, retry_policy=HOURLY)
    graph.add_edge(START, "call")
    return {
        "task": flow(lambda _: plain().result()),
        "inline": flow(lambda _: inline()),
        "executor": flow(lambda _: pooled().result()),
        "at most once": flow(lambda _: once().result()),
        "nested": flow(lambda _: outer().result()),
        "map": flow(lambda _: item.map([1])[0]),
        "async": flow(gathering),
        "on the loop": flow(blocking_the_loop),
        "flow": entrypoint(checkpointer=db, retry_policy=HOURLY)(lambda _: service.call()),
        "node": graph.compile(checkpointer=db),
    }


@pytest.fixture(
    params=[
        *("task", "inline", "executor", "at most once", "nested", "map"),
        *("async", "on the loop", "flow", "node"),
    ]
)
def shape(request, db, clock):
    service = Service(clock)
    with ThreadPoolExecutor(1) as pool:
        yield shapes(service, db, pool)[request.param], service


def test_a_worker_parks_the_run_and_tries_only_when_it_is_time(shape, clock):
    flow, service = shape
    thread = flow.thread("t")
    thread.enqueue({"reply": ""})
    for hours in (1, 2):
        for _ in range(2):
            Worker(flow).run(until_idle=True)
            outcome = thread.outcome()
            assert (outcome.status, outcome.wake_at) == ("sleeping", NOON + hours * HOUR)
            clock.advance(HOUR / 2)
    Worker(flow).run(until_idle=True)
    assert thread.outcome().value in ("up", {"reply": "up"})
    assert service.tries == [(0, 1), (1, 2), (2, 3)]


def test_a_caller_waits_out_the_rest_and_gets_the_result(shape, clock):
    flow, service = shape
    flow.thread("t").enqueue({"reply": ""})
    Worker(flow).run(until_idle=True)
    clock.advance(HOUR / 4)
    assert flow.thread("t").resume().value in ("up", {"reply": "up"})
    assert service.tries == [(0, 1), (1, 2), (2, 3)]


def test_a_map_starts_no_item_in_the_place_of_one_that_waits(db, clock):
    tried = []

    @task(retry_policy=HOURLY)
    def fetch(page):
        tried.append(page)
        if clock.now() == NOON:
            raise ConnectionError("down")
        return page

    flow = entrypoint(checkpointer=db)(lambda: fetch.map(range(20), concurrency=3))
    flow.thread("t").enqueue()
    Worker(flow).run(until_idle=True)
    assert (flow.thread("t").outcome().status, sorted(tried)) == ("sleeping", [0, 1, 2])
    clock.advance(HOUR)
    Worker(flow).run(until_idle=True)
    assert flow.thread("t").outcome().value == list(range(20))
    assert len(tried) == 23


def test_a_body_that_may_run_only_once_is_not_unwound_for_the_wait(db, clock):
    service, charges = Service(clock), []
    confirm = task(retry_policy=HOURLY)(lambda: service.call())

    @task(at_most_once=True)
    def pay():
        charges.append(1)
        return confirm().result()

    flow = entrypoint(checkpointer=db)(lambda: pay().result())
    flow.thread("t").enqueue()
    Worker(flow).run(until_idle=True)
    assert (flow.thread("t").outcome().value, charges) == ("up", [1])


def test_a_timeout_around_the_wait_still_ends_it(db):
    @task(retry_policy=HOURLY)
    def fetch():
        raise ConnectionError("down")

    flow = entrypoint(checkpointer=db, timeout=0.2)(lambda: fetch().result())
    flow.thread("t").enqueue()
    Worker(flow).run(until_idle=True)
    assert isinstance(flow.thread("t").outcome().error, TaskTimeout)


def test_stopping_a_worker_does_not_hasten_the_flows_own_retry(db):
    tried, tries = threading.Event(), []

    @entrypoint(checkpointer=db, retry_policy=RetryPolicy(25, jitter=False))
    def flow():
        tries.append(current_step().attempt)
        tried.set()
        raise ConnectionError("down")

    flow.thread("t").enqueue()
    worker = Worker(flow)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(worker.run)
        tried.wait()
        worker.stop()
        running.result()
    assert (flow.thread("t").outcome().status, tries) == ("queued", [1])


KILLED = """
import sys, time
from flowfn import RetryPolicy, current_step, entrypoint, now, task
from flowfn.testing import FakeClock

@task(retry_policy=RetryPolicy(3600, max_interval=3600, max_attempts=2, jitter=False))
def fetch():
    if current_step().attempt == 1:
        print("failing", flush=True)
        raise ConnectionError("down")
    return round((now().timestamp() - time.time()) / 3600)

@entrypoint(checkpointer=sys.argv[1])
def flow():
    return fetch().result()

if sys.argv[2] == "first":
    flow.thread("t").run()
with FakeClock():
    print(flow.thread("t").run().value)
"""


@pytest.mark.slow
def test_a_kill_neither_cuts_the_wait_short_nor_spends_a_try(db, tmp_path):
    (script := tmp_path / "script.py").write_text(KILLED)
    command = [sys.executable, script, db]
    with subprocess.Popen([*command, "first"], stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"failing\n"
            thread = entrypoint(checkpointer=db, name="flow")(print).thread("t")
            next(event for event in thread.watch(timeout=60) if event.kind == "retried")
        finally:
            first.send_signal(signal.SIGKILL)
    assert subprocess.check_output([*command, "second"], timeout=60) == b"1\n"


@pytest.mark.parametrize("option", ["retry_on", "retry_after"])
def test_a_rule_that_raises_fails_the_step(db, option):
    tries = []

    @task(retry_policy=RetryPolicy(**{option: lambda error: error.status}))
    def book():
        tries.append(1)
        raise ValueError("no such room")

    @entrypoint(checkpointer=db)
    def flow():
        try:
            book().result()
        except AttributeError as error:
            return repr(error.__context__)

    assert flow.thread("t").run().value == "ValueError('no such room')"
    assert ([step.status for step in flow.thread("t").steps()], tries) == (["failed"], [1])
