"""One suite over every cache, and what may and may not be answered from one."""

import asyncio
import io
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial, wraps

import pytest

from flowfn import (
    CachePolicy,
    DatabaseCache,
    InMemoryCache,
    InMemorySaver,
    PostgresCache,
    SqliteCache,
    SqliteSaver,
    UsageError,
    entrypoint,
    interrupt,
    receive,
    task,
)
from flowfn.testing import FakeClock

cached = task(cache_policy=CachePolicy())
ran = []


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


@pytest.fixture(params=["memory", "sqlite", "postgres", "checkpointer"])
def cache(request, tmp_path):
    if request.param == "postgres":
        return PostgresCache(request.getfixturevalue("postgres_url"))
    if request.param == "checkpointer":
        return DatabaseCache(SqliteSaver(tmp_path / "c.db", fsync=False, secret="s"))
    return InMemoryCache() if request.param == "memory" else SqliteCache(tmp_path / "c.db")


def call(cache, step, *args, **kwargs):
    return entrypoint(cache=cache)(lambda: step(*args, **kwargs).result())()


def listed(x=None):
    ran.append(x)
    return [x]


def test_get_set_and_clear(cache):
    a, b = (("a",), "k"), (("a", "b"), "k")
    cache.set({a: (None, None), b: (2, None)})
    assert cache.get([a, b, (("a",), "other")]) == {a: None, b: 2}
    cache.clear([("a",)])
    assert cache.get([a, b]) == {b: 2}
    cache.clear([])
    assert cache.get([b])
    cache.clear()
    assert cache.get([b]) == {}


def test_a_hit_is_a_copy(cache):
    for _ in range(3):
        result = call(cache, cached(listed), 1)
        assert result == [1]
        result.append(2)
    assert call(cache, cached(listed), x=1) == [1]
    assert ran == [1]


def test_equal_looking_arguments_differ(cache):
    values = [1, 1.0, True, "1", (1,), [1]]
    assert repr([call(cache, cached(listed), v) for v in values]) == repr([[v] for v in values])


async def test_async_tasks_and_maps(cache):
    @cached
    async def note(x):
        ran.append(x)

    @entrypoint(cache=cache)
    async def flow():
        return await asyncio.gather(note(1), note(2)), await note.amap([2, 3])

    assert await flow() == await flow() == ([None, None], [None, None])
    await note.aclear_cache(cache)
    await flow()
    assert sorted(ran) == [1, 1, 2, 2, 3, 3]


def test_entries_expire_and_do_not_pile_up(cache):
    brief = task(cache_policy=CachePolicy(ttl=10))(listed)
    with FakeClock() as clock:
        for x, wait in [(1, 9), (1, 0), (2, 2), (1, 11), (3, 0)]:
            call(cache, brief, x)
            clock.advance(wait)
    assert ran == [1, 2, 1, 3]
    rows = cache._saver.read(lambda t: t.rows("SELECT key FROM flowfn_cache"), may_block=True)
    assert len(rows.result()) == 1


def test_a_hit_is_recorded(cache, saver):
    step = cached(listed)
    call(cache, step, 1)
    flow = entrypoint(checkpointer=saver, cache=cache)(lambda: (step(1).result(), interrupt("?")))
    flow.thread("t").run()
    cache.clear()
    assert flow.thread("t").resume(2).value == ([1], 2)
    assert ran == [1]


def test_a_failure_is_not_cached(cache):
    @cached
    def flaky():
        ran.append(1)
        return 1 / (len(ran) - 1)

    with pytest.raises(ZeroDivisionError):
        call(cache, flaky)
    assert call(cache, flaky) == call(cache, flaky) == 1


def test_each_thread_asks_for_itself(cache, saver):
    ask = task(lambda: interrupt("Pay?"))
    approve = cached(lambda: ask().result())
    flow = entrypoint(checkpointer=saver, cache=cache)(lambda: approve().result())
    assert flow.thread("a").run().status == flow.thread("b").run().status == "paused"
    assert flow.thread("a").resume("yes").value == "yes"
    assert flow.thread("b").resume("no").value == "no"
    assert flow.thread("c").run().status == "paused"


def test_a_message_is_not_cached():
    read = cached(lambda: receive("mail"))
    flow = entrypoint(checkpointer=InMemorySaver(), cache=InMemoryCache())(
        lambda: interrupt("Ready?") and read().result()
    )
    for name in "ab":
        flow.thread(name).run()
        flow.thread(name).send("mail", name)
        assert flow.thread(name).resume(True).value == name


def test_functions_of_one_name_share_nothing():
    def defined_in(module, source):
        scope = {"__name__": module, "NAME": module}
        exec(source, scope)
        return scope["f"]

    def times(n):
        return lambda: 2 * n

    def plus(n, fn):
        return wraps(fn)(lambda: fn() + n)

    functions = {
        7: plus(5, times(1)),
        8: plus(6, times(1)),
        "one": defined_in("one", "def f(): return NAME"),
        "two": defined_in("two", "def f(): return NAME"),
        "ONE": defined_in("one", "def f(): return NAME.upper()"),
        "x": defined_in("one", "def f(a='x'): return a"),
        "y": defined_in("one", "def f(a='y'): return a"),
        2: times(1),
        4: times(2),
        5: partial(abs, 5),
        6: partial(abs, 6),
    }
    cache = InMemoryCache()
    assert [call(cache, cached(fn)) for fn in functions.values()] == list(functions)
    keyed = task(cache_policy=CachePolicy(key_func=lambda: "same"))
    assert [call(cache, keyed(fn)) for fn in functions.values()] == list(functions)


def adder(n):
    def add(x):
        return x + n if x < 10 else add(x - 10)

    return add


class Holder:
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, x):
        return self.fn(x)


@pytest.mark.parametrize("wrap", [lambda fn: fn, partial, Holder])
def test_a_function_counts_by_its_code_and_what_it_closes_over(wrap):
    @cached
    def apply(fn, x):
        ran.append(x)
        return fn(x)

    cache, functions = InMemoryCache(), [lambda x: x + 1, lambda x: x * 10, adder(3), adder(4)]
    assert [call(cache, apply, wrap(fn), 1) for fn in functions] == [2, 10, 4, 5]
    assert (call(cache, apply, wrap(adder(4)), 1), len(ran)) == (5, 4)


def test_tasks_that_a_factory_makes_of_two_lambdas_share_nothing():
    def make(fn):
        return cached(lambda x: fn(x))

    cache = InMemoryCache()
    assert [call(cache, make(fn), 1) for fn in (lambda x: x + 1, lambda x: x * 10)] == [2, 10]


def test_an_object_counts_by_its_state_at_each_call():
    class Account:
        balance = 0

        @cached
        def read(self):
            return self.balance

    @entrypoint(cache=InMemoryCache())
    def flow():
        account = Account()
        before = account.read().result()
        account.balance = 5
        return before, account.read().result()

    assert flow() == (0, 5)


@pytest.mark.parametrize("source", [lambda text: (c for c in text), io.StringIO])
def test_an_argument_with_hidden_state_is_not_cached(source, caplog):
    cache, join = InMemoryCache(), cached(lambda parts: "".join(parts))
    assert [call(cache, join, source(text)) for text in "ab"] == ["a", "b"]
    assert "key_func=" in caplog.text


def test_a_result_that_cannot_be_stored_is_still_returned(caplog):
    lock = threading.Lock()
    assert call(InMemoryCache(), cached(lambda: lock)) is lock
    assert "is not cached" in caplog.text


@pytest.mark.parametrize(
    "damage", ["UPDATE flowfn_cache SET value = x'7000'", "DROP TABLE flowfn_cache"]
)
def test_a_damaged_cache_is_a_miss(tmp_path, caplog, damage):
    cache = SqliteCache(tmp_path / "c.db")
    call(cache, cached(listed), 1)
    with closing(sqlite3.connect(tmp_path / "c.db")) as db, db:
        db.execute(damage)
    assert call(cache, cached(listed), 1) == [1]
    assert ran == [1, 1]
    assert caplog.records


def test_a_cached_flow_heeds_previous(cache, saver):
    @entrypoint(checkpointer=saver, cache=cache, cache_policy=CachePolicy())
    def total(x, *, previous):
        ran.append(x)
        return entrypoint.final(value=previous, save=x + (previous or 0))

    for name in "ab":
        assert [total.thread(name).start(1).value for _ in range(3)] == [None, 1, 2]
    assert ran == [1, 1, 1]


def test_a_cached_flow_heeds_self():
    class Greeter:
        def __init__(self, name):
            self.name = name

        @entrypoint(cache=InMemoryCache(), cache_policy=CachePolicy())
        def greet(self):
            return self.name

    assert [Greeter(name).greet() for name in "ab"] == ["a", "b"]


@pytest.mark.slow
def test_a_script_finds_its_own_entries_and_no_others(tmp_path):
    script = """
import flowfn
@flowfn.task(cache_policy=flowfn.CachePolicy())
def name(letters):
    print("ran", end=" ")
    return NAME if "a" in {"a", "b", "c"} else None
NAME = __file__[-4]
print(flowfn.entrypoint(cache=flowfn.SqliteCache(CACHE))(lambda: name({"x", "y"}).result())())
""".replace("CACHE", repr(str(tmp_path / "c.db")))
    printed = []
    for name in "aab":
        (tmp_path / f"{name}.py").write_text(script)
        printed.append(
            subprocess.check_output([sys.executable, tmp_path / f"{name}.py"], text=True)
        )
    assert printed == ["ran a\n", "a\n", "ran b\n"]


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda: CachePolicy(ttl="1h"), "seconds or a timedelta"),
        (lambda: CachePolicy(key_func="x"), "takes a function"),
        (lambda: task(cache_policy=True)(listed), r"CachePolicy\(ttl=60\)"),
        (lambda: call({}, cached(listed)), r"InMemoryCache\(\)"),
    ],
)
def test_bad_input(mistake, hint):
    with pytest.raises(UsageError, match=hint):
        mistake()
