"""`changes=`: what a task did to its arguments is there again after a resume."""

import asyncio
import functools
import queue
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from flowfn import (
    CachePolicy,
    File,
    FlowWarning,
    InMemorySaver,
    JsonSerializer,
    ReplayMismatch,
    RetryPolicy,
    SqliteSaver,
    TooManyFailures,
    UsageError,
    check_runs,
    entrypoint,
    identify,
    interrupt,
    task,
)

pytestmark = pytest.mark.filterwarnings("error::flowfn.FlowWarning")

AT_ONCE = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=ValueError)
ran = []


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


class Ledger:
    def __init__(self):
        self.rows, self.total = [], 0

    def enter(self, n):
        ran.append(n)
        self.rows.append(row := {"n": n})
        self.total += n
        return row

    add = task(enter, inline=True, changes="self", name="add")
    start = task(enter, changes="self", name="start")

    @task(changes="self")
    async def add_soon(self, n):
        await asyncio.sleep(0)
        return self.enter(n)

    @property
    def numbers(self):
        return [row["n"] for row in self.rows]


def resumed(body, **options):
    """What the body returns after a pause at its end, which must be what it first returned."""
    seen = []

    @entrypoint(**options)
    def job():
        seen.append(body())
        interrupt("go?")

    job.thread("t").run()
    assert job.thread("t").resume(True).status == "done"
    assert seen[0] == seen[-1]
    return seen[-1]


def test_the_body_sees_what_it_first_saw(saver):
    def body():
        ledger = Ledger()
        rows, sizes = ledger.rows, []
        for n in (1, 1, 2):
            assert ledger.add(n) is rows[-1]
            rows[-1]["by"] = "body"
            sizes.append(len(rows))
        return sizes, ledger.total, ledger.start(3).result() is rows[3]

    assert resumed(body, checkpointer=saver) == ([1, 2, 3], 4, True)
    assert ran == [1, 1, 2, 3]


def test_json_and_a_secret(tmp_path):
    def body():
        ledger = Ledger()
        return ledger.add(1) is ledger.rows[0], ledger.total

    with SqliteSaver(tmp_path / "json.db", serializer=JsonSerializer(), secret="s") as saver:
        assert resumed(body, checkpointer=saver) == (True, 1)


def test_every_way_to_pass_an_argument():
    def fill(n, first, *rest, last):
        ran.append(n)
        for rows in (first, *rest, last):
            rows.append(n)
        return first

    def body():
        lists, ledger = [[], [], [], []], Ledger()
        names = ["first", "rest", "last"]
        step = task(functools.partial(fill, last=lists[2]), changes=names, inline=True)
        assert step(1, lists[0], lists[1], lists[3]) is lists[0]
        task(ledger.enter, changes="self")(2).result()
        return lists, ledger.total

    assert resumed(body) == ([[1]] * 4, 2)
    assert ran == [1, 2]


def test_an_argument_that_cannot_be_stored_can_be_returned():
    @task(inline=True, changes="ledger")
    def chain(ledger):
        ledger.enter(1)
        return ledger

    def body():
        ledger = Ledger()
        ledger.lock = threading.Lock()
        return chain(ledger) is ledger, ledger.total

    assert resumed(body) == (True, 1)


def test_a_generator_is_advanced():
    @task(inline=True, changes="lines")
    def take(lines, n):
        ran.append(n)
        return [next(lines) for _ in range(n)]

    def body():
        lines = (n * n for n in range(6))
        return take(lines, 2), next(lines), take(lines, 1), list(lines)

    assert resumed(body) == ([0, 1], 4, [9], [16, 25])
    assert ran == [2, 1]


def test_the_changes_of_every_try_are_kept_when_it_fails():
    @task(inline=True, changes="ledger", retry_policy=AT_ONCE)
    def flaky(ledger):
        ledger.enter(1)
        raise ValueError

    def body():
        with pytest.raises(ValueError):
            flaky(ledger := Ledger())
        return ledger.total

    assert resumed(body) == 3
    assert ran == [1, 1, 1]


def test_a_failure_that_ends_the_run_is_run_again_from_the_start():
    @task(inline=True, changes="ledger")
    def flaky(ledger):
        ledger.enter(1)
        assert len(ran) > 1

    @entrypoint
    def job():
        flaky(ledger := Ledger())
        return ledger.total

    with pytest.raises(AssertionError):
        job.thread("t").run()
    assert job.thread("t").resume().value == 1


def test_nested_tasks_that_pause_change_things_once():
    @task(inline=True, changes="ledger")
    def outer(ledger):
        ledger.add(1)
        ledger.rows.append({"n": 0})
        ledger.add(interrupt("how much?"))

    @entrypoint
    def job():
        outer(ledger := Ledger())
        interrupt("go?")
        return ledger.numbers

    job.thread("t").run()
    job.thread("t").resume(2)
    assert job.thread("t").resume(True).value == [1, 0, 2]
    assert ran == [1, 2]


@pytest.mark.parametrize("where", ["outside", "inside", "reset"])
@pytest.mark.parametrize("in_flow", [True, False])
def test_a_retry_around_it_does_not_apply_it_twice(where, in_flow):
    tries = []

    @task(inline=True, changes="ledger", retry_policy=AT_ONCE)
    def outer(ledger):
        ledger = Ledger() if where == "inside" else ledger
        if where == "reset":
            ledger.__init__()
        tries.append([ledger.add(1), ledger.add(2)])
        if len(tries) < 3:
            raise ValueError
        return ledger.numbers

    def body():
        return outer(Ledger())

    assert (resumed(body) if in_flow else body()) == [1, 2]
    assert ran == [1, 2] and tries == [[{"n": 1}, {"n": 2}]] * 3


def test_an_object_that_outlives_the_attempt_is_not_changed_twice():
    ledger, rows = Ledger(), []
    add = task(ledger.enter, inline=True, changes="self", ignore=["self"])
    append = task(lambda rows, n: rows.append(n), inline=True, changes="rows", ignore=["rows"])
    resumed(lambda: [(add(n), append(rows, n)) for n in (1, 2)])
    assert (ledger.numbers, ledger.total, rows) == ([1, 2], 3, [1, 2])


def test_branches_see_each_change_at_the_same_moment():
    seen = []

    @task
    async def tick(n):
        await asyncio.sleep(0)

    @entrypoint
    async def job():
        ledger, turn = Ledger(), asyncio.Lock()

        async def add(n):
            await tick(n)
            async with turn:
                await ledger.add_soon(n)

        first = ledger.add_soon(9)
        before = ledger.total
        await first
        await asyncio.gather(add(1), add(2), add(3))
        await ledger.add_soon.amap([4, 5])
        seen.append((before, ledger.numbers))
        interrupt("go?")

    asyncio.run(job.thread("t").arun())
    asyncio.run(job.thread("t").aresume(True))
    assert seen == [(0, ran)] * 2 and len(ran) == 6


@pytest.mark.parametrize("shares", ["the argument", "a part"])
def test_two_at_once_are_refused(shares):
    begun, go = threading.Event(), threading.Event()

    @task(changes="ledger")
    def slow(ledger):
        begun.set()
        go.wait(10)

    @entrypoint
    def job():
        ledger = other = Ledger()
        if shares == "a part":
            other = Ledger()
            other.rows = ledger.rows
        slow(ledger)
        begun.wait(10)
        try:
            other.add(1)
        finally:
            go.set()

    with pytest.raises(UsageError, match=r"both change `self(.rows)?` at once"):
        job.thread("t").run()


def test_a_map_takes_turns_only_over_what_its_items_share():
    together = threading.Barrier(3, timeout=10)

    @task(changes="row")
    def mark(row):
        row["done"] = together.wait() >= 0

    def body():
        ledger = Ledger()
        ledger.start.map(range(3))
        mark.map(ledger.rows)
        return ledger.rows

    assert resumed(body) == [{"n": n, "done": True} for n in range(3)]
    with pytest.raises(UsageError, match="changes `self`, so they cannot run at once"):
        Ledger().start.map([1], concurrency=2)


def test_a_map_goes_on_after_a_pause_and_after_too_many_failures():
    down = {1, 3}

    @task(changes="ledger")
    def load(n, ledger):
        if n in down:
            raise ValueError
        ledger.enter(interrupt("how much?") if n == 4 else n)

    @entrypoint
    def job():
        load.map(range(6), shared={"ledger": (ledger := Ledger())}, **options)
        return ledger.numbers

    options = {"max_failures": 1, "return_exceptions": True}
    with pytest.raises(TooManyFailures):
        job.thread("t").run()
    down.clear()
    job.thread("t").resume()
    assert job.thread("t").resume(40).value == ran == [0, 2, 3, 40, 5]


def test_fork_redo_and_check():
    @entrypoint
    def job():
        ledger = Ledger()
        ledger.add(1), ledger.start(2).result()
        interrupt(f"pay {ledger.total}?")
        return ledger.numbers

    (thread := job.thread("t")).run()
    assert [found.verdict for found in check_runs(job)] == ["ok"]
    assert thread.fork("copy").resume().interrupts[0].value == "pay 3?"
    thread.redo("start")
    thread.resume()
    assert thread.resume(True).value == [1, 2] and ran == [1, 2, 2]


@pytest.mark.parametrize(("choice", "rows"), [("run", [0, 1]), ("reuse", [0])])
def test_changes_that_do_not_fit_stop_the_run(choice, rows):
    start, made = [], []

    @task(inline=True, changes=["rows", "counts"], ignore=["rows", "counts"])
    def add(counts, rows):
        counts["n"] = 1
        rows.append(1)

    @entrypoint
    def job():
        made[:] = {}, list(start)
        add(*made)
        interrupt("go?")
        return made[1]

    job.thread("t").run()
    start.append(0)
    with pytest.raises(ReplayMismatch, match="`rows` has length 1, where it had 0"):
        job.thread("t").resume(True)
    assert made == [{}, [0]]
    assert job.thread("t", on_mismatch=choice).resume().value == rows


def test_a_counter_that_stands_elsewhere_is_a_doubt():
    starts = [0, 5]
    bump = task(lambda it: it.update(n=it["n"] + 1), inline=True, changes="it", ignore=["it"])
    with pytest.warns(FlowWarning, match=r"`it\['n'\]` from another value"):
        resumed(lambda: bump({"n": starts.pop()}))


def test_dropping_the_option_stops_a_run_that_needs_it():
    options = [{}, {"changes": "rows"}]
    with pytest.raises(ReplayMismatch, match="no longer has changes="):
        resumed(
            lambda: task(lambda rows: rows.append(1), ignore=["rows"], **options.pop())([]).result()
        )


def test_a_part_that_cannot_be_stored_is_a_doubt_unless_it_is_ignored():
    class Client(Ledger):
        @task(inline=True, changes="self")
        def connect(self):
            self.lock, self.total = threading.Lock(), 1

    def body():
        (client := Client()).connect()
        return client.total

    with pytest.warns(FlowWarning, match="changed `self.lock` in a way that cannot") as caught:
        assert resumed(body) == 1
    assert [each.filename for each in caught] == [__file__]
    identify(Client, ignore=["lock"])
    assert entrypoint(body).thread("other").run().value == 1


def test_a_cancelled_task_that_changed_something_is_a_doubt():
    @task(changes="rows")
    async def stuck(rows, begun):
        rows.append(1)
        begun.set()
        await asyncio.Event().wait()

    @entrypoint
    async def job():
        future = stuck([], begun := asyncio.Event())
        await begun.wait()
        future.cancel()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        asyncio.run(job.thread("t").arun())
    assert any("cancelled after it had changed `rows`" in str(each.message) for each in caught)


def test_options_that_cannot_work_are_refused():
    def add(rows):
        rows.append(1)

    with pytest.raises(UsageError, match=r"names 'row', which add\(\) does not take.*: rows"):
        task(add, changes="row")
    with pytest.raises(UsageError, match="takes a parameter's name"):
        task(add, changes=True)
    with pytest.raises(UsageError, match="a parameter of its own"):
        task(lambda **more: None, changes="more")
    with pytest.raises(UsageError, match="cache_policy="):
        task(add, changes="rows", cache_policy=CachePolicy())
    with ProcessPoolExecutor(1) as pool:
        with pytest.raises(UsageError, match="copies of its arguments"):
            task(add, changes="rows", executor=pool)
        with pytest.raises(UsageError, match="copies of its arguments"):
            task(add, changes="rows", executor=lambda: pool)([]).result()
    with ThreadPoolExecutor(1) as threads:
        step = task(add, changes="rows", executor=threads)
        assert resumed(lambda: (step(rows := []).result(), rows)) == (None, [1])


SCRIPT = """
import os, random, sys
from flowfn import RetryPolicy, entrypoint, task

class Index:
    def __init__(self):
        self.rows, self.rng, self.tries = [], random.Random(1), 0

    @task(inline=True, changes="self", retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def read(self, n):
        self.tries += 1
        self.rows.append((n, self.rng.random()))
        if self.tries == int(sys.argv[2]):
            os.kill(os.getpid(), 9)
        if self.tries == 4:
            raise ConnectionError

@entrypoint
def job():
    index = Index()
    index.read.map(range(6))
    return index.rows

print(job.thread(sys.argv[1]).run().value)
"""


@pytest.mark.slow
def test_killed_between_tasks_and_between_tries(tmp_path):
    (script := tmp_path / "app.py").write_text(SCRIPT)

    def run(thread, kill_at):
        command = [sys.executable, script, thread, str(kill_at)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert [run("killed", at).returncode for at in (3, 5)] == [-9, -9]
    last, undisturbed = run("killed", 4), run("calm", 0)  # It would die if try 4 ran again.
    assert (last.stdout, last.stderr) == (undisturbed.stdout, "") and last.stdout.count("(") == 7


@pytest.mark.slow
def test_a_program_without_the_option_does_not_import_it():
    code = "import sys, flowfn; flowfn.task(len)([]).result(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "flowfn._engine.perform" in loaded.stdout and ".changes" not in loaded.stdout


@pytest.mark.parametrize("serializer", [None, JsonSerializer()])
def test_what_is_taken_from_another_argument_stays_the_callers_own(serializer, tmp_path):
    @task(inline=True, changes="book")
    def keep(book, row, batch):
        book["rows"] += [row, {"first": batch[0]}]
        book["last"] = row

    @task(inline=True, changes="book")
    def stamp(book, row):
        row["stamped"] = True
        book["rows"].append(row)
        return row

    def body():
        book, row, batch = {"rows": []}, {"n": 1}, [[2], [3]]
        keep(book, row, batch)
        row["done"] = True
        batch[0].append(4)
        stamp(book, {"n": 5})
        return book["rows"], book["last"] is row

    with SqliteSaver(tmp_path / "runs.db", serializer=serializer) as saver:
        rows, is_own = resumed(body, checkpointer=saver)
    assert is_own
    assert rows == [{"n": 1, "done": True}, {"first": [2, 4]}, {"n": 5, "stamped": True}]


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, asyncio.Queue])
def test_a_change_to_a_queue_is_a_doubt(kind):
    put = task(lambda todo: todo.put_nowait(1), inline=True, changes="todo", name="put")
    with pytest.warns(FlowWarning, match="changed `todo` .* keep them in a deque"):
        entrypoint(checkpointer=InMemorySaver())(lambda: put(kind())).thread("t").run()


@pytest.mark.parametrize(("method", "place"), [("note", "self.seen"), ("count", "cls.total")])
def test_a_change_to_a_class_is_a_doubt_unless_it_is_ignored(method, place):
    class Crawler:
        seen, total = set(), 0

        @task(inline=True, changes="self")
        def note(self):
            self.seen.add(len(self.seen))

        @classmethod
        @task(inline=True)
        def count(cls):
            cls.total += 1

    job = entrypoint(checkpointer=InMemorySaver())(lambda: getattr(Crawler(), method)())
    with pytest.warns(FlowWarning, match=f"`{place}`, which belongs to the class"):
        job.thread("first").run()
    identify(Crawler, ignore=["seen", "total"])
    assert job.thread("second").run().status == "done"


@pytest.mark.parametrize("form", ["closure", "method", "built-in", "partial"])
def test_what_a_named_callback_changes_is_put_back(form):
    report = task(lambda tell, n: tell(n), inline=True, changes="tell", name="report")

    def body():
        ledger, numbers, count = Ledger(), [], 0

        def note(n):
            nonlocal count
            count += 1
            numbers.append(n)

        forms = {"closure": note, "method": ledger.enter, "built-in": numbers.append}
        for n in 1, 2:
            report(forms.get(form, functools.partial(Ledger.enter, ledger)), n)
        return numbers + ledger.numbers, count

    assert resumed(body, checkpointer=InMemorySaver()) == ([1, 2], 2 if form == "closure" else 0)


def test_a_task_that_writes_its_file_is_told_to_take_a_path(tmp_path):
    (path := tmp_path / "notes").write_text("old")
    write = task(lambda file: file.path.write_text("newer"), inline=True, name="write")
    with pytest.warns(FlowWarning, match="Pass a plain path"):
        entrypoint(checkpointer=InMemorySaver())(lambda: write(File(path))).thread("t").run()
