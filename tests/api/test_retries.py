import threading
from datetime import timedelta
from itertools import pairwise

import anyio
import pytest

from flowfn import RetryPolicy, TaskTimeout, current_step, entrypoint, interrupt, task
from flowfn.testing import FakeClock
from tests.hosts.support import CALLERS, PATIENCE, call


@pytest.fixture(autouse=True)
def clock():
    with FakeClock() as clock:
        yield clock


class Flaky(Exception):
    pass


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_task_is_tried_until_it_succeeds(saver, is_async, caller):
    tries = []

    def work():
        tries.append(current_step())
        return 1 / (len(tries) // 3)

    async def awork():
        return work()

    step = task(awork if is_async else work, retry_policy=3)
    thread = entrypoint(lambda: step().result(), checkpointer=saver).thread("t")
    assert call(caller, thread, "run").value == 1
    [info] = thread.steps()
    assert [(each.id, each.attempt) for each in tries] == [(info.id, n) for n in (1, 2, 3)]
    assert info.attempts == 3


@pytest.mark.parametrize(
    ("policy", "error", "expected"),
    [
        (None, Flaky, 1),
        (1, Flaky, 1),
        (4, ValueError, 4),
        (RetryPolicy(), Flaky, 3),
        (RetryPolicy(), ConnectionError, 3),
        (RetryPolicy(), ValueError, 1),
        (RetryPolicy(retry_on=LookupError), KeyError, 3),
        (RetryPolicy(retry_on=[KeyError, OSError]), Flaky, 1),
        (RetryPolicy(retry_on=lambda error: error.args[0] < 2), Flaky, 2),
        ([RetryPolicy(retry_on=KeyError), RetryPolicy(max_attempts=5)], Flaky, 5),
        ([RetryPolicy(max_attempts=2), RetryPolicy(max_attempts=5)], Flaky, 2),
    ],
)
def test_the_policy_says_how_often_and_the_last_error_is_raised(policy, error, expected):
    @task(retry_policy=policy)
    def fail():
        raise error(current_step().attempt)

    for body in (entrypoint(lambda: fail().result()), lambda: fail().result()):
        with pytest.raises(error) as caught:
            body()
        assert caught.value.args == (expected,)


def test_the_waits_grow_up_to_the_longest(clock):
    times = []
    policy = RetryPolicy(timedelta(seconds=1), 3, 10, max_attempts=5, jitter=False)

    @task(retry_policy=policy)
    def fail():
        times.append(clock.now())
        raise Flaky

    assert isinstance(fail().exception(), Flaky)
    assert [round((b - a).total_seconds(), 3) for a, b in pairwise(times)] == [1, 3, 9, 10]


def test_a_resume_gives_fresh_retries(saver):
    tries = []

    @task(retry_policy=2)
    def fail():
        tries.append(current_step().attempt)
        raise Flaky

    for _ in range(2):
        with pytest.raises(Flaky):
            entrypoint(lambda: fail().result(), checkpointer=saver).thread("t").run()
    assert tries == [1, 2, 1, 2]


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("retried", [task(inline=True, retry_policy=2), entrypoint(retry_policy=2)])
def test_a_retry_repeats_only_what_failed_inside(saver, retried, stored):
    ran = []

    @task(inline=True)
    def work(name):
        ran.append(name)
        if ran == ["good", "bad"]:
            raise Flaky

    body = retried(lambda: [work("good"), work("bad")])
    entrypoint(lambda: body(), checkpointer=saver if stored else None, name="outer")()
    assert ran == ["good", "bad", "bad"]


def test_a_flow_is_retried_and_a_pause_is_no_try(saver):
    @entrypoint(checkpointer=saver, retry_policy=2)
    def flow():
        answer = interrupt("Sure?")
        if current_step().attempt == 1:
            raise Flaky
        return answer

    flow.thread("t").run()
    assert flow.thread("t").resume("yes").value == "yes"


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_fails_the_step_and_is_replayed(saver, is_async, caller):
    release, errors = threading.Event(), []

    async def hang():
        await anyio.sleep_forever()

    step = task(hang if is_async else lambda: release.wait(PATIENCE), timeout=0.01, name="slow")

    @entrypoint(checkpointer=saver)
    def flow():
        errors.append(step().exception())
        interrupt("Go on?")

    call(caller, flow.thread("t"), "run")
    release.set()
    call(caller, flow.thread("t"), "resume", True)
    assert [type(error) for error in errors] == [TaskTimeout] * 2
    assert "slow()" in str(errors[1])


def test_a_try_that_timed_out_cannot_give_the_result():
    release = threading.Event()

    @task(timeout=0.2, retry_policy=RetryPolicy(max_attempts=50))
    def slow():
        if current_step().attempt == 1:
            release.wait(PATIENCE)
            return "late"
        release.set()
        return "fresh"

    assert entrypoint(lambda: slow().result())() == "fresh"


@pytest.mark.parametrize("caller", CALLERS)
def test_a_flow_can_time_out(saver, caller):
    @entrypoint(checkpointer=saver, timeout=timedelta(milliseconds=10))
    async def flow():
        await task(anyio.sleep_forever)()

    with pytest.raises(TaskTimeout, match="timeout"):
        call(caller, flow.thread("t"), "run")
    assert flow.thread("t").outcome().status == "failed"
