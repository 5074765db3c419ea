"""`flowfn.ThreadPoolExecutor`."""

import asyncio
import concurrent.futures
import inspect
import logging
import signal
import subprocess
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path

import pytest

import flowfn
from flowfn import FlowWarning, InMemorySaver, ThreadPoolExecutor, entrypoint, interrupt, task
from flowfn.testing import check_replay

ran = []


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    ran.clear()
    yield
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING] == []


@task
def double(n):
    ran.append(n)
    return 2 * n


def durable(fn):
    return entrypoint(checkpointer=InMemorySaver())(fn).thread("t")


def test_outside_a_flow_it_is_the_plain_pool():
    with ThreadPoolExecutor(2, "mine") as pool:
        future = pool.submit(lambda: threading.current_thread().name)
        assert type(future) is concurrent.futures.Future
        assert future.result().startswith("mine")
        assert list(pool.map(double, [1, 2])) == [2, 4]


def test_tasks_are_submitted_as_plain_functions_are():
    local = threading.local()

    @task(ignore=["token"])
    def greet(name, token):
        return f"{local.greeting} {name}"

    @durable
    def thread():
        with ThreadPoolExecutor(2, initializer=setattr, initargs=(local, "greeting", "hi")) as pool:
            found = [*pool.map(double, [1, 1, 2]), pool.submit(lambda: double(3)).result()]
            found.append(pool.submit(greet, "you", token=len(ran) + len(attempts)).result())
        attempts.append(found)
        interrupt("Go on?")

    attempts = []
    thread.run()
    steps = len(thread.steps())
    thread.resume(True)
    assert attempts == [[2, 2, 4, 6, "hi you"]] * 2
    assert (sorted(ran), len(thread.steps())) == ([1, 1, 2, 3], steps)


def test_equal_calls_keep_their_results_when_the_threads_swap_their_order():
    attempts, order = [], ["a", "b"]

    def work(name, found):
        assert name == order[0] or first_is_done.wait(30)
        found[name] = flowfn.uuid()
        first_is_done.set()

    @durable
    def thread():
        first_is_done.clear()
        found = {}
        with ThreadPoolExecutor(2) as pool:
            for name in order:
                pool.submit(work, name, found)
        attempts.append(found)
        interrupt("Go on?")

    first_is_done = threading.Event()
    thread.run()
    order.reverse()
    thread.resume(True)
    assert attempts[0] == attempts[1]
    assert [list(found) for found in attempts] == [["a", "b"], ["b", "a"]]


def test_each_thread_asks_its_question_and_the_body_waits_for_all():
    together, after = threading.Barrier(2), []

    def review(name):
        together.wait(30)
        return name if interrupt(name) else None

    @durable
    def thread():
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(review, name) for name in "ab"]
        after.append(True)
        return [future.result() for future in futures]

    asked = {each.value: each.id for each in thread.run().interrupts}
    assert [each.value for each in thread.resume(False, to=asked["b"]).interrupts] == ["a"]
    assert not after
    assert thread.resume(True).value == ["a", None]


def test_a_pause_is_not_taken_for_a_failure():
    seen = []

    @durable
    def thread():
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(interrupt, "Go on?")
            future.add_done_callback(lambda done: double(done.result()))
            later = pool.submit(double, 5)
            seen.append(future.exception())
            return later.result()

    assert (thread.run().status, seen, ran) == ("paused", [], [])
    assert (thread.resume(1).value, seen, sorted(ran)) == (10, [None], [1, 5])


@task
def flaky(n):
    ran.append(n)
    if ran.count(n) == 1 and n == 2:
        raise OSError("down")
    return n


def test_a_failure_that_ends_the_run_is_tried_again():
    @durable
    def thread():
        with ThreadPoolExecutor(1) as pool:
            return [double(10 * n).result() for n in pool.map(flaky, [1, 2])]

    with pytest.raises(OSError, match="down"):
        thread.run()
    assert thread.run().value == [20, 40]
    assert Counter(ran) == {1: 1, 2: 2, 10: 1, 20: 1}


def test_a_failure_that_the_flow_acted_on_is_replayed():
    @durable
    def thread():
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(flaky, 2).exception()
        double(len(str(error))).result()
        ran.append("end")
        assert ran.count("end") == 2
        return str(error)

    with pytest.raises(AssertionError):
        thread.run()
    assert (thread.run().value, ran) == ("down", [2, 4, "end", "end"])


def test_the_flow_waits_for_work_that_nobody_waits_for():
    pool, returning = ThreadPoolExecutor(1), threading.Event()

    @durable
    def thread():
        pool.submit(double, 1)
        assert pool.submit(double, 2).cancel()
        returning.set()

    with pool:
        pool.submit(returning.wait, 30)
        assert (thread.run().status, ran) == ("done", [1])


def test_a_loop_runs_work_in_it():
    def work(n):
        return double(n).result() + interrupt("Add?") if n else 0

    @durable
    async def thread():
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(2) as pool:
            return await asyncio.gather(*(loop.run_in_executor(pool, work, n) for n in (0, 1)))

    assert thread.run().status == "paused"
    assert (thread.resume(5).value, ran) == ([0, 7], [1])


def test_new_work_in_the_place_of_recorded_work_is_a_doubt():
    items = [1]

    @durable
    def thread():
        with ThreadPoolExecutor() as pool:
            pool.map(double, items)
        interrupt("Go on?")

    thread.run()
    items[:] = [2]
    with pytest.warns(FlowWarning, match="submitted new work"):
        thread.run()


def test_arguments_are_not_kept_once_their_work_is_done():
    class Batch:
        pass

    alive = weakref.WeakSet()

    @durable
    def thread():
        with ThreadPoolExecutor(1) as pool:
            for _ in range(50):
                alive.add(batch := Batch())
                pool.submit(bool, batch).result()
            return len(alive)

    assert thread.run().value < 10


@pytest.mark.slow
def test_the_checks_follow_work_into_the_pool(tmp_path):
    factor = [1]

    def work(n, file):
        print(double(n * factor[0]).result(), file=file)

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        with open(tmp_path / "out", "w") as file, ThreadPoolExecutor(1) as pool:
            for n in 1, 2:
                pool.submit(lambda n: work(n, file), n)
        return interrupt("Go on?")

    assert check_replay(flow, answers=[7]) == 7
    assert ((tmp_path / "out").read_text(), ran) == ("2\n4\n", [1, 2])
    flow.thread("t").run()
    assert [each.verdict for each in flowfn.check_runs(flow)] == ["ok"]
    factor[0] = 5
    assert [each.verdict for each in flowfn.check_runs(flow)] != ["ok"]


KILLED = """
    import os, sys
    from concurrent.futures import as_completed
    from flowfn import ThreadPoolExecutor, entrypoint, task

    @task(inline=True)
    def step(stage, n):
        os.write(log, f"{stage}{n} ".encode())
        if f"{stage}{n}" == sys.argv[1]:
            os.kill(os.getpid(), 9)
        return {"n": n}

    def parse(page, found):
        found.append(step("parse", page["n"])["n"])

    @entrypoint(checkpointer="runs.db")
    def crawl():
        found = []
        with ThreadPoolExecutor(4) as pool:
            for page in as_completed([pool.submit(step, "fetch", n) for n in range(40)]):
                pool.submit(parse, page.result(), found)
        return sorted(found)

    log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    assert crawl.thread("t").run().value == list(range(40))
"""


@pytest.mark.slow
def test_a_killed_pool_repeats_only_what_was_in_flight(tmp_path):
    (tmp_path / "crawl.py").write_text(inspect.cleandoc(KILLED))
    for victim, code in ("fetch20", -signal.SIGKILL), ("parse25", -signal.SIGKILL), ("", 0):
        done = subprocess.run(
            [sys.executable, "crawl.py", victim],
            cwd=tmp_path,
            env={"PYTHONPATH": str(Path(flowfn.__file__).parents[1])},
            capture_output=True,
        )
        assert (done.returncode, done.stderr) == (code, b"")
    calls = (tmp_path / "log").read_text().split()
    assert len(set(calls)) == 80
    assert len(calls) <= 80 + 2 * 4


def test_a_task_is_not_blamed_for_what_the_body_collects_meanwhile():
    began, collected = threading.Event(), threading.Event()

    class Job:
        def __init__(self):
            self.found = []

        @task(inline=True)
        def fetch(self):
            began.set()
            assert collected.wait(10)

    def body():
        job = Job()
        with ThreadPoolExecutor() as pool:
            future = pool.submit(job.fetch)
            assert began.wait(10)
            job.found.append(1)
            collected.set()
            future.result()

    thread = durable(body)
    assert thread.run().status == "done"
    assert not thread.doubts()


class Page:
    def __init__(self, n):
        self.n = n

    @task(inline=True)
    def fetch(self):
        ran.append(self.n)
        return self.n

    def visit(self):
        return self.fetch()


@pytest.mark.parametrize("method", ["fetch", "visit"])
def test_the_methods_of_several_objects_keep_their_results_when_some_are_gone(method):
    todo = [0, 1, 2]

    def body():
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(getattr(Page(n), method)) for n in todo]
        interrupt("go?")
        return [future.result() for future in futures]

    thread = durable(body)
    thread.run()
    del todo[0]
    logging.disable(logging.WARNING)  # It says that a recorded step was not called again.
    try:
        assert thread.resume(True).value == [1, 2]
    finally:
        logging.disable(logging.NOTSET)
    assert sorted(ran) == [0, 1, 2]
    assert not thread.doubts()


def test_an_only_object_in_another_state_keeps_its_submissions():
    starts = [1, 2]

    def body():
        with ThreadPoolExecutor() as pool:
            future = pool.submit(Page(starts.pop()).fetch)
        interrupt("go?")
        return future.result()

    thread = durable(body)
    thread.run()
    with pytest.warns(FlowWarning, match="`self.n` is not what the run recorded"):
        assert thread.resume(True).value == 2
    assert ran == [2]
