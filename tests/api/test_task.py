import asyncio
import concurrent.futures
import functools
import sqlite3
import threading
from dataclasses import dataclass

import pytest

from flowfn import LimitExceeded, current_step, entrypoint, interrupt, task
from tests.hosts.support import LOOPS, PATIENCE, on_loop


@task
def double(x):
    return 2 * x


@task
async def adouble(x):
    return 2 * x


def replayed(saver, body):
    """Run `body` in a flow, and once more after a pause. Give its value and the thread."""
    seen = []

    @entrypoint(checkpointer=saver)
    def flow():
        seen.append(body())
        interrupt("Go on?")

    thread = flow.thread("t")
    thread.run()
    thread.resume(True)
    assert seen[0] == seen[1]
    return seen[1], thread


def test_a_call_starts_the_task_without_being_waited_for():
    began = threading.Event()

    @entrypoint
    def flow():
        future = task(began.set)()
        assert isinstance(future, concurrent.futures.Future)
        return began.wait(PATIENCE)

    assert flow()


def test_a_flow_ends_after_the_tasks_that_it_did_not_wait_for(saver):
    @entrypoint(checkpointer=saver)
    def flow():
        for x in range(50):
            double(x)

    flow.thread("t").run()
    assert [step.status for step in flow.thread("t").steps()] == ["done"] * 50


def test_an_inline_task_may_use_its_callers_connection(saver):
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE t (x)")

    @task(inline=True)
    def insert(db, x):
        return db.execute("INSERT INTO t VALUES (?)", [x]).lastrowid

    assert replayed(saver, lambda: insert(db, 7))[0] == 1
    assert db.execute("SELECT x FROM t").fetchall() == [(7,)]
    db.close()


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "form", ["method", "bound", "class", "static", "lambda", "partial", "object", "wrapped"]
)
def test_any_callable_is_recorded_and_replayed(saver, form, inline):
    ran = []
    decorate = task(inline=inline)

    def add(x, y):
        ran.append(x)
        return x + y

    class Adder:
        amount = 10

        def __call__(self, x):
            return add(x, self.amount)

        @decorate
        def method(self, x):
            return add(x, self.amount)

        @decorate
        @classmethod
        def of_class(cls, x):
            return add(x, cls.amount)

        @staticmethod
        @decorate
        def static(x):
            return add(x, 10)

    made = {
        "method": lambda: Adder().method,
        "bound": lambda: decorate(Adder().__call__),
        "class": lambda: Adder.of_class,
        "static": lambda: Adder().static,
        "lambda": lambda: decorate(lambda x: add(x, 10)),
        "partial": lambda: decorate(functools.partial(add, y=10)),
        "object": lambda: decorate(Adder()),
        "wrapped": lambda: decorate(functools.lru_cache(0)(lambda x: add(x, 10))),
    }[form]
    assert replayed(saver, lambda: made()(1) if inline else made()(1).result())[0] == 11
    assert ran == [1]
    assert made().fn(2) == 12


@pytest.mark.parametrize("form", ["partial", "object", "bound"])
async def test_async_callables_are_awaited(form):
    class Adder:
        async def __call__(self, x, y=10):
            return x + y

    fn = {"partial": functools.partial(Adder(), y=10), "object": Adder(), "bound": Adder().__call__}

    @entrypoint
    async def flow():
        return await task(fn[form])(1), await task(fn[form], inline=True)(2)

    assert await flow() == (11, 12)


@pytest.mark.parametrize(
    ("fn", "argument", "value"), [(len, "abc", 3), (int, "3", 3), (max, [1, 3], 3), (str, 3, "3")]
)
def test_built_ins_can_be_tasks(saver, fn, argument, value):
    assert replayed(saver, lambda: task(fn)(argument).result())[0] == value


def test_classmethod_may_also_go_above_the_decorator(saver):
    class Adder:
        amount = 10

        @classmethod
        @task
        def add(cls, x):
            return x + cls.amount

    assert replayed(saver, lambda: Adder.add(1).result())[0] == 11


def test_methods_of_different_objects_keep_their_own_results(saver):
    @dataclass
    class Account:
        balance: int

        @task
        def read(self):
            return self.balance

    def body():
        return Account(1).read().result(), Account.read(Account(2)).result()

    assert replayed(saver, body)[0] == (1, 2)


def test_an_override_can_call_the_task_that_it_overrides(saver):
    class Base:
        @task(inline=True)
        def price(self):
            return 1

    class Child(Base):
        @task(inline=True)
        def price(self):
            return super().price() + 1

    assert replayed(saver, lambda: Child().price())[0] == 2


def test_parameters_may_have_any_name(saver):
    names = dict.fromkeys(["self", "fn", "args", "kwargs", "spec", "name", "key", "timeout"], 1)
    assert replayed(saver, lambda: task(lambda **given: given)(**names).result())[0] == names


def test_fn_is_not_recorded(saver):
    value, thread = replayed(saver, lambda: double.fn(2))
    assert value == 4
    assert [step.name for step in thread.steps()] == ["interrupt"]


def test_key_and_ignore_say_what_identifies_a_call(saver):
    ticks = iter(range(4))
    keyed = task(lambda x, tick: tick, name="keyed", key=lambda x, tick: x)
    ignoring = task(lambda x, tick: tick, name="ignoring", ignore=["tick"])

    def body():
        return keyed(1, next(ticks)).result(), ignoring(1, next(ticks)).result()

    assert replayed(saver, body)[0] == (0, 1)


def nest(kind):
    @task(inline=kind == "inline")
    def down(n):
        return 1 if n == 1 else 1 + (down(n - 1) if kind == "inline" else down(n - 1).result())

    @task
    async def adown(n):
        return 1 if n == 1 else 1 + await adown(n - 1)

    @task
    async def zig(n):
        return 1 if n == 1 else 1 + await zag(n - 1)

    @task
    def zag(n):
        return 1 if n == 1 else 1 + zig(n - 1).result()

    top = {"async": adown, "alternating": zig}.get(kind, down)
    return entrypoint(lambda n: top(n) if kind == "inline" else top(n).result(), name="nest")


@pytest.mark.parametrize("kind", ["future", "inline", "async", "alternating"])
@pytest.mark.slow
def test_tasks_nest_200_deep_and_no_deeper(kind):
    assert nest(kind).thread("deep").run(200).value == 200
    with pytest.raises(LimitExceeded, match="200"):
        nest(kind)(201)


def test_nested_fan_outs_wider_than_the_pool_finish(saver):
    @task
    def branch(x):
        futures = [double(x * 4 + y) for y in range(4)]
        # Unlike result(), wait() never runs a task on the waiting thread.
        done, _ = concurrent.futures.wait(futures, PATIENCE)
        return sum(future.result() for future in done)

    def body():
        return sum(future.result() for future in [branch(x) for x in range(70)])

    assert replayed(saver, body)[0] == 2 * sum(range(280))


@pytest.mark.parametrize("in_flow", [True, False])
def test_32_sync_tasks_run_at_the_same_time(in_flow):
    barrier = threading.Barrier(32, timeout=PATIENCE)
    meet = task(lambda: barrier.wait())

    def body():
        return sorted(future.result() for future in [meet() for _ in range(32)])

    assert (entrypoint(body) if in_flow else body)() == list(range(32))


def test_outside_a_flow_a_task_just_runs(tmp_path):
    lock = threading.Lock()
    assert double(2).result() == adouble(2).result() == 4
    assert task(lambda x: x)(lock).result() is lock
    assert task(lambda x: x, inline=True)(lock) is lock
    assert task(lambda: double(3).result())().result() == 6
    assert isinstance(task(lambda: 1 / 0)().exception(), ZeroDivisionError)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("loop", LOOPS)
def test_outside_a_flow_a_task_can_be_awaited(loop):
    async def main():
        return await double(1), await adouble(2), await task(adouble.fn, inline=True)(3)

    assert on_loop(loop, main) == (2, 4, 6)


async def test_a_task_may_leave_an_asyncio_task_that_calls_tasks_later():
    go = asyncio.Event()

    async def background():
        await go.wait()
        return await adouble(2)

    @task(inline=True)
    async def connect():
        return asyncio.create_task(background())

    later = await connect()
    go.set()
    assert await asyncio.wait_for(later, PATIENCE) == 4


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("kind", [KeyError, StopIteration, StopAsyncIteration, TimeoutError])
def test_a_tasks_exception_reaches_the_flow_as_it_is(saver, kind, inline):
    @task(inline=inline)
    def fail():
        raise kind("why")

    def body():
        with pytest.raises(kind) as caught:
            fail() if inline else fail().result()
        return caught.type, caught.value.args

    assert replayed(saver, body)[0] == (kind, ("why",))


def test_current_step_names_the_step_the_thread_and_the_run(saver):
    seen = []

    @task
    def ask():
        seen.append(current_step())
        interrupt("Go on?")

    @entrypoint(checkpointer=saver)
    def flow():
        ask().result()

    thread = flow.thread("t")
    thread.run()
    outcome = thread.resume(True)
    before, after = seen
    assert before == after
    assert (after.name, after.attempt, after.thread_id) == ("ask", 1, "t")
    assert (after.run_id, after.id) == (outcome.run_id, thread.steps()[0].id)


@pytest.mark.parametrize("stored", [True, False])
def test_step_ids_differ_between_calls_and_between_runs(saver, stored):
    step_id = task(lambda: current_step().id, inline=True)
    flow = entrypoint(lambda: [step_id(), step_id()], checkpointer=saver if stored else None)
    ids = [*flow(), *flow(), *flow.thread("t").start().value, *flow.thread("t").start().value]
    assert len({*ids, step_id(), step_id()}) == 10
