import asyncio
import threading

import httpx
import pytest

from flowfn import InvalidAnswer, RetryPolicy, current_step, interrupt, now, task
from tests.engine.support import PATIENCE, Crash, questions, statuses

AT_ONCE = RetryPolicy(initial_interval=0, max_attempts=3, retry_on=Exception)


@pytest.fixture
def step(ran):
    """Makes a task that raises each of `errors` in turn, and then returns its name."""

    def make(name, *errors, **options):
        left = list(errors)

        def body():
            ran.append(name)
            if left:
                raise left.pop(0)
            return name

        return task(body, name=name, **options)

    return make


def test_a_caught_failure_takes_the_same_branch(flow, step, ran):
    primary, backup = step("primary", OSError()), step("backup")

    @flow
    def main():
        try:
            source = primary().result()
        except OSError:
            source = backup().result()
        return source, interrupt("go?")

    main.thread("t").run()
    assert main.thread("t").resume(1).value == ("backup", 1)
    assert ran == ["primary", "backup"]


def test_gathered_failures_replay(flow, step, ran):
    good, bad = step("good"), step("bad", KeyError("k"))

    @flow
    async def main():
        return repr(await asyncio.gather(good(), bad(), return_exceptions=True)), interrupt("go?")

    main.thread("t").run()
    assert main.thread("t").resume(1).value == ("['good', KeyError('k')]", 1)
    assert len(ran) == 2


def test_a_failure_that_was_not_acted_on_runs_again(flow, step, ran, on_loop):
    first, flaky = step("first"), step("flaky", OSError("down"))

    @task
    async def outer():
        return await first(), await flaky()

    @flow
    async def main():
        try:
            return await outer()
        except OSError as error:
            raise RuntimeError("wrapped") from error

    with pytest.raises(RuntimeError, match="wrapped"):
        on_loop(main.thread("t").arun)
    assert isinstance(main.thread("t").outcome().error, RuntimeError)
    assert on_loop(main.thread("t").arun).value == ("first", "flaky")
    assert ran == ["first", "flaky", "flaky"]


def test_all_failures_of_parallel_tasks_run_again(flow, step, ran):
    tasks = [step("a", OSError()), step("b"), step("c", OSError())]

    @flow
    def main():
        return [future.result() for future in [each() for each in tasks]]

    with pytest.raises(OSError):
        main.thread("t").run()
    assert main.thread("t").run().value == ["a", "b", "c"]
    assert sorted(ran) == list("aabcc")


@pytest.mark.parametrize("nested", [False, True])
def test_a_failure_that_was_acted_on_stays_until_it_is_redone(flow, step, ran, nested):
    charge, release, ship = step("charge", OSError("declined")), step("release"), step("ship")

    def order():
        try:
            charge().result()
        except OSError:
            release().result()
            raise
        return ship().result()

    thread = flow(lambda: task(order)().result() if nested else order()).thread("t")
    for _ in range(2):
        with pytest.raises(OSError, match="declined") as raised:
            thread.run()
        (note,) = raised.value.__notes__
        assert "redo(" in note
    assert ran == ["charge", "release"]
    thread.redo(failed=True)
    assert thread.run().value == "ship"


async def test_another_branch_going_on_is_not_acting_on_a_failure(flow, ran):
    @task
    async def work(name):
        ran.append(name)
        if ran.count(name) == 1 and name == "bad":
            raise OSError
        return name

    async def chain(*names):
        return [await work(name) for name in names]

    @flow
    async def main():
        return await asyncio.gather(chain("bad"), chain("a", "b", "c"))

    with pytest.raises(OSError):
        await main.thread("t").arun()
    assert (await main.thread("t").arun()).value == [["bad"], ["a", "b", "c"]]


async def test_any_branchs_step_after_a_failure_was_seen_acts_on_it(flow, step):
    """One branch may compensate for another."""
    bad, work = step("bad", OSError()), task(lambda name: name)

    async def other(unwinding):
        await unwinding.wait()
        return await work("other")

    @flow
    async def main():
        unwinding = asyncio.Event()
        branch = asyncio.create_task(other(unwinding))
        try:
            return await bad()
        finally:
            unwinding.set()
            await branch

    for _ in range(2):
        with pytest.raises(OSError) as raised:
            await main.thread("t").arun()
        assert "redo(" in raised.value.__notes__[0]
    await main.thread("t").aredo(failed=True)
    assert (await main.thread("t").arun()).value == "bad"


def test_reading_the_clock_is_not_acting_on_a_failure(flow, step):
    flaky = step("flaky", OSError())

    @flow
    def main():
        try:
            return flaky().result()
        finally:
            now()

    with pytest.raises(OSError):
        main.thread("t").run()
    assert main.thread("t").run().value == "flaky"


def test_a_hand_written_retry_loop_replays_its_failures(flow, step, ran):
    flaky = step("flaky", OSError(1), OSError(2))

    @flow
    def main():
        errors = []
        while error := flaky().exception():
            errors += error.args
        return errors, interrupt("go?")

    main.thread("t").run()
    assert main.thread("t").resume("ok").value == ([1, 2], "ok")
    assert len(ran) == 3


def test_a_resume_brings_fresh_retries(flow, step, ran):
    flaky = step("flaky", *[OSError()] * 5, retry_policy=AT_ONCE)
    thread = flow(lambda: flaky().result()).thread("t")
    with pytest.raises(OSError):
        thread.run()
    assert len(ran) == 3
    assert thread.run().value == "flaky"


def test_the_count_of_tries_survives_a_crash(flow, ran):
    @task(retry_policy=AT_ONCE)
    def flaky():
        ran.append(current_step().attempt)
        raise Crash if len(ran) == 2 else OSError

    thread = flow(lambda: flaky().result()).thread("t")
    for error in (Crash, OSError):
        with pytest.raises(error):
            thread.run()
    assert ran == [1, 2, 2, 3]


def test_a_retried_scope_keeps_its_results_and_answers(flow, step, ran):
    first, flaky = step("first"), step("flaky", OSError())

    @flow(retry_policy=AT_ONCE)
    def main():
        return first().result(), interrupt("go?"), flaky().result()

    main.thread("t").run()
    assert main.thread("t").resume(1).value == ("first", 1, "flaky")
    assert ran == ["first", "flaky", "flaky"]


class Declined(Exception):
    def __init__(self, *, code, card):
        super().__init__(f"{card}: {code}")
        self.code, self.lock = code, threading.Lock()


def status_error():
    request = httpx.Request("GET", "https://shop.invalid/")
    response = httpx.Response(429, request=request, json={"wait": 3})
    return httpx.HTTPStatusError("slow down", request=request, response=response)


@pytest.mark.parametrize(
    ("error", "look"),
    [
        (Declined(code=51, card="visa"), lambda error: error.code),
        (FileNotFoundError(2, "gone", "a.txt"), lambda error: (error.errno, error.filename)),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), lambda error: error.start),
        (StopIteration(3), lambda error: error.value),
        (status_error(), lambda error: (error.response.status_code, error.response.json())),
        (status_error(), lambda error: str(error.request.url)),
    ],
    ids=["keywords", "errno", "unicode", "stop", "httpx-response", "httpx-request"],
)
def test_a_failure_replays_as_the_same_exception(flow, step, error, look):
    fail, seen = step("fail", error), []

    @flow
    def main():
        try:
            fail().result()
        except Exception as caught:
            seen.append((type(caught), str(caught), look(caught)))
        interrupt("go?")

    main.thread("t").run()
    main.thread("t").resume(1)
    assert seen == [(type(error), str(error), look(error))] * 2


def test_a_failure_that_nothing_looked_at_is_logged(flow, step, caplog):
    fail = step("fail", OSError("lost"))

    @flow
    def main():
        fail()

    assert main.thread("t").run().status == "done"
    assert "OSError('lost')" in caplog.text


@pytest.fixture
def in_doubt(flow, step):
    """Makes a thread whose `at_most_once` step was cut off."""

    def make(crashes=1, **options):
        pay = step("pay", *[Crash()] * crashes, at_most_once=True)
        thread = flow(lambda: pay().result()).thread("t", **options)
        with pytest.raises(Crash):
            thread.run()
        return thread

    return make


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize(
    ("answer", "value", "runs"),
    [("retry", "pay", 2), ({"result": "paid"}, "paid", 1), ({"result": None}, None, 1)],
)
def test_at_most_once_asks_after_a_crash(in_doubt, ran, durability, answer, value, runs):
    thread = in_doubt(durability=durability)
    (question,) = questions(thread.run())
    assert question["step"] == "pay()"
    assert thread.resume(answer).value == value
    assert len(ran) == runs


def test_at_most_once_refuses_another_answer(in_doubt, ran):
    thread = in_doubt()
    thread.run()
    with pytest.raises(InvalidAnswer):
        thread.resume(True)
    assert ran == ["pay"]


def test_at_most_once_asks_again_after_another_crash(in_doubt, ran):
    thread = in_doubt(crashes=2)
    thread.run()
    with pytest.raises(Crash):
        thread.resume("retry")
    assert thread.run().status == "paused"
    assert len(ran) == 2


def test_at_most_once_does_not_ask_after_a_plain_failure(flow, step):
    pay = step("pay", OSError(), at_most_once=True)
    thread = flow(lambda: pay().result()).thread("t")
    with pytest.raises(OSError):
        thread.run()
    assert statuses(thread) == [("pay", "failed")]
    assert thread.run().value == "pay"


def test_at_most_once_asks_after_a_timeout_left_its_fate_unknown(flow, ran):
    began, release = threading.Event(), threading.Event()

    @task(at_most_once=True, timeout=0.05)
    def pay():
        ran.append("pay")
        began.set()
        release.wait(PATIENCE)

    thread = flow(lambda: pay().result()).thread("t")
    with pytest.raises(TimeoutError):
        thread.run()
    assert began.wait(PATIENCE)  # Its thread may get going only after the timeout.
    release.set()
    assert thread.run().status == "paused"
    assert ran == ["pay"]
