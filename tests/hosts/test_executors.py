"""`executor=`, on real pools and a real Dask cluster."""

import asyncio
import contextvars
import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import trio

import flowfn
from flowfn import (
    RetryPolicy,
    SerializationError,
    TaskTimeout,
    UsageError,
    WorkerDied,
    current_step,
    entrypoint,
    interrupt,
    task,
)
from flowfn.testing import fake
from tests.hosts.support import output_of
from tests.trials.dask_map import on_localhost
from tests.trials.processes import wait_until

ROOT = Path(__file__).parents[2]
NO_DASK = "Dask is not installed: pip install -e '.[dask]'"
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def process_pool(method="fork", workers=2):
    return ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context(method))


def dask_client(processes=True, **options):
    distributed = pytest.importorskip("distributed", reason=NO_DASK)
    shape = {"n_workers": 1, "threads_per_worker": 2, "processes": processes, "protocol": "tcp"}
    return distributed.Client(**shape, **on_localhost(**options))


@pytest.fixture(scope="module", params=["fork", "spawn", "dask"])
def remote(request):
    with dask_client() if request.param == "dask" else process_pool(request.param) as executor:
        yield executor


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1, thread_name_prefix="mine") as pool:
        yield pool


@pytest.fixture
def new_pool():
    """A function for `executor=`, whose `made` lists its pools."""

    def new_pool():
        new_pool.made.append(process_pool())
        return new_pool.made[-1]

    new_pool.made = []
    yield new_pool
    for pool in new_pool.made:
        pool.shutdown()


def in_flow(step, *args):
    @entrypoint
    def flow():
        return step(*args).result()

    return flow.thread(os.urandom(8).hex()).run().value


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Odd(Exception):
    def __init__(self, code, *, who):
        super().__init__(f"{who} said {code}")
        self.code, self.lock = code, threading.Lock()


LOCK = threading.Lock()


@task
def importable(number):
    with LOCK:  # It could not travel by value.
        return number + 1


@task
@functools.cache
def importable_and_cached(number):
    with LOCK:
        return number + 1


@entrypoint
def importable_flow():
    return 1


def test_a_result_is_recorded_by_the_flow_and_replayed(remote, saver):
    secret = 40

    @task(executor=remote)
    def work(number):
        return secret + number, os.getpid(), os.urandom(8)

    seen = []

    @entrypoint(checkpointer=saver)
    def flow():
        seen.append(work(2).result())
        interrupt("Go on?")

    flow.thread("t").run()
    flow.thread("t").resume(True)
    assert seen[0] == seen[1]
    assert seen[0][0] == 42
    assert seen[0][1] != os.getpid()


def test_a_function_of_a_module_is_imported_and_not_copied(remote):
    assert task(importable.fn, executor=remote, inline=True)(1) == 2
    assert task(importable_and_cached.fn, executor=remote, inline=True)(1) == 2


def test_cached_functions_and_properties_travel(remote):
    @functools.lru_cache(maxsize=5)
    def fibonacci(number):
        return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

    class Table:
        @functools.cached_property
        def large(self):
            return fibonacci(80), fibonacci.cache_info().maxsize

    assert in_flow(task(lambda it: it.large, executor=remote), Table()) == Table().large


def test_a_pool_that_is_forked_under_trio_runs_async_tasks():
    with process_pool() as pool:

        @task(executor=pool)
        async def double(number):
            await trio.sleep(0)
            return 2 * number

        @entrypoint
        async def flow():
            return await double(2)

        assert trio.run(flow) == 4


@pytest.mark.parametrize("library", [asyncio, trio], ids=["asyncio", "trio"])
def test_async_tasks_and_flows(remote, library):
    name = library.__name__

    @task(executor=remote)
    async def pid(_):
        await __import__(name).sleep(0)
        return os.getpid()

    @entrypoint
    async def flow():
        return [await pid(0), *await pid.amap([1, 2])]

    pids = trio.run(flow) if library is trio else asyncio.run(flow())
    assert len(pids) == 3
    assert os.getpid() not in pids


def test_methods_and_local_classes(remote):
    @dataclass
    class Scale:
        factor: int

        @task(executor=remote, inline=True)
        def times(self, number):
            return Scale(self.factor * number)

        @task(executor=remote, inline=True)
        @classmethod
        def unit(cls):
            return cls(1)

    before = dict(vars(Scale))
    assert Scale(2).times(3) == Scale(6)
    assert Scale.unit().times.map([4, 5]) == [Scale(4), Scale(5)]
    assert all(vars(Scale)[name] is value for name, value in before.items())


def test_retries_and_current_step(remote):
    @task(executor=remote, retry_policy=AT_ONCE)
    def flaky():
        if current_step().attempt < 3:
            raise ConnectionError
        return current_step()

    thread = entrypoint(lambda: flaky().result()).thread("t")
    outcome = thread.run()
    assert outcome.value == flowfn.CurrentStep(
        thread.steps()[0].id, "flaky", 3, "t", outcome.run_id
    )


def test_an_odd_error_comes_back_whole_with_its_traceback(remote):
    @task(executor=remote)
    def fail():
        raise Odd(7, who="Ann") from KeyError("why")

    with pytest.raises(Odd, match="Ann said 7") as caught:
        in_flow(fail)
    assert caught.value.code == 7
    assert isinstance(caught.value.__cause__, KeyError)
    printed = "".join(traceback.format_exception(caught.value))
    assert 'in fail\n    raise Odd(7, who="Ann")' in printed
    assert in_flow(task(abs, executor=remote), -1) == 1


def test_what_cannot_travel_is_named(remote):
    lock = threading.Lock()
    with pytest.raises(SerializationError, match=r"its argument 2, of type .*lock"):
        in_flow(task(lambda a, b: a, executor=remote), 1, lock)
    with pytest.raises(SerializationError, match="enclosed variable `lock`"):
        in_flow(task(lambda: lock.locked(), executor=remote))

    def helper():
        return lock.locked() and helper()

    with pytest.raises(SerializationError, match="enclosed variable `lock`"):
        in_flow(task(lambda: helper(), executor=remote))
    with pytest.raises(SerializationError, match=r"its result, of type .*lock, cannot be sent"):
        in_flow(task(lambda: threading.Lock(), executor=remote))


def test_what_cannot_be_loaded_does_not_break_the_pool(remote):
    class Fragile:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(SerializationError, match="cannot be loaded in its worker"):
        task(lambda it: 1, executor=remote, inline=True)(Fragile())
    with pytest.raises(SerializationError, match="sent back cannot be loaded"):
        task(lambda: Fragile(), executor=remote, inline=True)()


@pytest.mark.parametrize(
    "call",
    [
        lambda: interrupt("Yes?"),
        lambda: importable(1),
        lambda: importable.map([1]),
        lambda: importable_flow(),
        lambda: flowfn.now(),
        lambda: flowfn.sleep(0),
        lambda: flowfn.patched("edit"),
        lambda: flowfn.get_stream_writer(),
        lambda: flowfn.get_store(),
    ],
)
def test_a_worker_says_why_it_cannot_reach_the_run(remote, call):
    with pytest.raises(UsageError, match=r"called in outer\(\), which runs in a worker"):
        in_flow(task(call, name="outer", executor=remote))


def test_a_local_task_is_refused_in_a_worker_but_its_function_works(remote):
    @task(executor=remote)
    def factorial(number, as_task=False):
        again = factorial if as_task else factorial.fn
        return number * again(number - 1) if number else 1

    assert in_flow(factorial, 4) == 24
    with pytest.raises(UsageError, match=r"factorial\(\) was called in factorial\(\)"):
        in_flow(factorial, 4, True)


def test_a_timeout_leaves_the_try_behind(remote, tmp_path):
    @task(executor=remote, timeout=0.05)
    def slow():
        wait_until((tmp_path / "go").exists, "the test ends")

    with pytest.raises(TaskTimeout):
        in_flow(slow)
    (tmp_path / "go").touch()
    assert in_flow(task(abs, executor=remote), -1) == 1


def test_a_timeout_cancels_a_try_that_has_not_begun(threads):
    go, ran = threading.Event(), []
    threads.submit(go.wait)
    with pytest.raises(TaskTimeout):
        in_flow(task(ran.append, executor=threads, timeout=0.05), 1)
    go.set()
    threads.shutdown()
    assert not ran


def test_a_try_that_a_process_pool_has_sent_ahead_does_not_begin_late(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with process_pool(workers=1) as pool:
        pool.submit(wait_until, (tmp_path / "go").exists, "the timeout")
        with pytest.raises(TaskTimeout):
            in_flow(task(Path.touch, executor=pool, timeout=0.2), tmp_path / "ran")
        (tmp_path / "go").touch()
    assert not (tmp_path / "ran").exists()
    assert not list(temporary.iterdir())


def test_a_try_that_timed_out_while_its_executor_started_is_not_submitted():
    class Watched(ThreadPoolExecutor):
        def submit(self, job):
            jobs.append(job)
            return super().submit(job)

    def slow_start():
        timed_out.wait(30)
        return pool

    jobs, timed_out = [], threading.Event()
    with Watched() as pool:
        with pytest.raises(TaskTimeout):
            in_flow(late := task(abs, executor=slow_start, timeout=0.05), 1)
        timed_out.set()
        assert in_flow(task(late.fn, executor=slow_start), -1) == 1
    assert len(jobs) == 1


def test_a_closed_dask_client_is_replaced_and_never_waited_for():
    def connect():
        clients.append(type(cluster)(cluster.scheduler.address, set_as_default=False))
        return clients[-1]

    def close_before_it_is_sent(future):
        """As when the client's loop stops between two callbacks."""
        clients[0].close()
        return Future()

    clients = []
    with dask_client(processes=False) as cluster:
        first = connect().get_executor()
        first._wrap_future = close_before_it_is_sent
        with pytest.raises(WorkerDied, match="client was closed"):
            in_flow(task(abs, executor=first), -1)
        with pytest.raises(UsageError, match="client is closed"):
            in_flow(task(abs, executor=clients[0]), -1)
        work = task(abs, executor=connect)
        for _ in range(2):
            assert in_flow(work, -1) == 1
            clients[-1].close()
    assert len(clients) == 3


def test_an_executor_does_not_cross_a_fork(tmp_path):
    source = """
        import os, signal
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from flowfn import UsageError, task

        used, shared = ThreadPoolExecutor(1), ProcessPoolExecutor(1)
        given = [used, lambda: used, shared, ThreadPoolExecutor(1), lambda: ThreadPoolExecutor(1)]
        tasks = [task(abs, executor=each, inline=True) for each in given]
        tasks[0](0), tasks[1](0), tasks[4](0)
        if not os.fork():
            signal.alarm(20)
            for each in tasks:
                try:
                    print(each(-1), flush=True)
                except UsageError as error:
                    print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(tmp_path, source).split() == ["True", "True", "True", "1", "1"]


def test_nesting_in_one_thread_pool_under_two_names(threads):
    inner = task(abs, executor=lambda: threads, timeout=10)
    assert in_flow(task(lambda: inner(-1).result(), executor=threads)) == 1


def test_a_dead_worker_is_retried_on_a_new_pool(new_pool):
    @task(executor=new_pool, retry_policy=AT_ONCE)
    def work(number):
        return die() if number == 3 and current_step().attempt == 1 else number

    assert not new_pool.made
    assert entrypoint(lambda: work.map(range(10)))() == list(range(10))
    assert in_flow(task(abs, executor=new_pool), -1) == 1
    assert len(new_pool.made) == 2


def test_a_fixed_pool_stays_broken():
    with process_pool() as pool:
        with pytest.raises(WorkerDied, match="lost with its worker"):
            in_flow(task(die, executor=pool))
        with pytest.raises(UsageError, match="Give executor= a function"):
            in_flow(task(abs, executor=pool, retry_policy=AT_ONCE), 1)


def test_dask_giving_up_on_a_task_is_a_dead_worker():
    with dask_client(allowed_failures=0) as client:
        with pytest.raises(WorkerDied):
            in_flow(task(lambda: os._exit(1), executor=client))
        with pytest.raises(UsageError, match="cannot be at_most_once on Dask"):
            in_flow(task(abs, executor=client, at_most_once=True), 1)
        client.wait_for_workers(1)


def test_a_finished_future_is_let_go_at_once():
    """Dask would compute it again after a worker's death."""

    class Watched(ThreadPoolExecutor):
        def submit(self, job):
            futures.add(future := super().submit(job))
            return future

    futures = weakref.WeakSet()
    gc.disable()
    try:
        with Watched() as pool:
            assert task(abs, executor=pool).map([-1, -2]) == [1, 2]
        assert not futures
    finally:
        gc.enable()


def test_at_most_once_asks_after_a_death(new_pool):
    charge = task(die, executor=new_pool, at_most_once=True, retry_policy=AT_ONCE)
    thread = entrypoint(lambda: charge().result()).thread("t")
    assert thread.run().status == "paused"
    assert thread.resume({"result": "paid"}).value == "paid"


def test_a_map_fills_a_large_pool():
    everyone = threading.Barrier(50, timeout=30)
    with ThreadPoolExecutor(50) as pool:
        meet = task(lambda _: everyone.wait(), executor=lambda: pool, inline=True)
        assert sorted(meet.map(range(50))) == list(range(50))


def test_neither_a_replay_nor_a_fake_starts_the_executor(new_pool):
    def flow_on(executor):
        double = task(lambda number: 2 * number, name="double", executor=executor)
        return double, entrypoint(name="flow")(lambda: [double.map([1, 2]), interrupt("Go on?")])

    with process_pool() as pool:
        flow_on(pool)[1].thread("t").run()
    double, flow = flow_on(new_pool)
    assert flow.thread("t").resume(True).value == [[2, 4], True]
    with fake(double, lambda number: os.getpid()):
        assert double.map([1]) == [os.getpid()]
    assert not new_pool.made


@pytest.mark.parametrize("is_async", [False, True])
def test_a_thread_pool_has_the_context_and_the_run(threads, is_async):
    user, calls = contextvars.ContextVar("user"), []

    @task(executor=threads)
    def inner():
        calls.append(user.get())
        return current_step().name

    def sync_outer():
        return threading.current_thread().name, inner().result(), interrupt("Go on?")

    async def async_outer():
        return threading.current_thread().name, await inner(), interrupt("Go on?")

    outer = task(async_outer if is_async else sync_outer, executor=threads, timeout=60)
    thread = entrypoint(lambda: outer().result()).thread("t")
    user.set("Ann")
    assert thread.run().status == "paused"
    assert thread.resume("yes").value == ("mine_0", "inner", "yes")
    assert calls == ["Ann"]


def test_what_is_no_executor_is_refused():
    with pytest.raises(UsageError, match="executor= takes"):
        task(abs, executor="processes")
    with pytest.raises(UsageError, match="must return"):
        task(abs, executor=lambda: None).map([1])


SCRIPT = """
import enum, functools, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from flowfn import entrypoint, interrupt, task

@functools.cache
def pool():
    if sys.argv[1] != "dask":
        return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context(sys.argv[1]))
    from distributed import Client
    from tests.trials.dask_map import on_localhost
    return Client(n_workers=1, **on_localhost())

class Side(enum.Enum):
    LEFT = 1

@dataclass(frozen=True)
class Point:
    x: int
    side: Side

    def shifted(self):
        return Point(self.x + shift(SHIFT), self.side)

@functools.cache
def shift(key):
    return SHIFT

class OffMap(Exception):
    def __init__(self, *, point):
        self.point = point

@task(executor=pool)
def move(point):
    assert isinstance(point, Point) and point.side is Side.LEFT
    if point.x > 1:
        raise OffMap(point=point)
    return point.shifted()

@entrypoint(checkpointer="runs.db")
def flow():
    moved = move(Point(1, Side.LEFT)).result()
    assert moved == Point(11, Side.LEFT)
    try:
        move(moved).result()
    except OffMap as error:
        assert error.point == moved and "in move" in str(error.__cause__)
        return interrupt("Go on?")

if __name__ == "__main__":
    SHIFT = 10
    assert flow.thread("t").run().status == "paused"
    assert flow.thread("t").resume("yes").value == "yes"
    SHIFT = 20
    assert Point(1, Side.LEFT).shifted().x == move(Point(1, Side.LEFT)).result().x == 21
"""


@pytest.mark.parametrize(
    ("kind", "as_file"), [("fork", True), ("spawn", True), ("spawn", False), ("dask", False)]
)
def test_tasks_and_classes_of_a_script(kind, as_file, tmp_path):
    if kind == "dask":
        pytest.importorskip("distributed", reason=NO_DASK)
    (tmp_path / "job.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, *(["job.py"] if as_file else ["-c", SCRIPT]), kind],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
