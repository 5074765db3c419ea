import asyncio
import inspect
import itertools
from datetime import datetime, timedelta, timezone
from unittest.mock import Mock

import pytest

import flowfn
from flowfn import ReplayMismatch, RetryPolicy, RunPaused, UsageError, entrypoint, interrupt, task
from flowfn.testing import FakeClock, acheck_replay, arun_flow, check_replay, fake, run_flow

NEW_YEAR = datetime(2030, 1, 1, tzinfo=timezone.utc)


@task
def double(n):
    return 2 * n


@task
async def triple(n):
    return 3 * n


@entrypoint
def survey(n):
    return [double(n).result(), interrupt("Colour?"), interrupt("Size?", key="size")]


def next_line():
    return f"test_testing.py:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.parametrize(
    "answers",
    [
        ["red", None],
        {"size": None, "Colour?": "red"},
        lambda asked: None if asked.key == "size" else "red",
    ],
)
def test_scripted_answers(answers):
    assert run_flow(survey, 2, answers=answers).value == [4, "red", None]


async def test_the_paused_outcome_comes_back_when_the_script_runs_out():
    outcome = await arun_flow(survey, 2, answers=["red"])
    assert [asked.key for asked in outcome.interrupts] == ["size"]


def test_unused_and_malformed_scripts_are_refused():
    with pytest.raises(UsageError, match="unused: \\[3\\]"):
        run_flow(survey, 2, answers=[1, 2, 3])
    with pytest.raises(UsageError, match="a list, a dict or a function"):
        run_flow(survey, 2, answers="yes")


def test_the_flows_own_checkpointer_is_left_alone(tmp_path):
    flow = entrypoint(survey.fn, checkpointer=tmp_path / "real.db")
    assert run_flow(flow, 1, answers=[1, 2]).value == [2, 1, 2]
    assert not (tmp_path / "real.db").exists()


def test_fakes_last_for_their_block():
    @entrypoint
    async def both(n):
        return await double(n), await triple(n)

    with fake(double, Mock(return_value=-1)) as mock, fake(triple, lambda n: -n):
        assert run_flow(both, 5).value == (-1, -5)
    mock.assert_called_once_with(5)
    assert run_flow(both, 5).value == (10, 15)
    with pytest.raises(UsageError, match="must be sync"), fake(double, triple.fn):
        pass


def test_a_fake_reaches_bound_methods():
    class Till:
        @task
        def total(self):
            return 1

    bound = Till().total
    with fake(Till.total, lambda self: 2):
        assert bound().result() == 2


def test_the_fake_clock_skips_waits_between_retries():
    failures = [ConnectionError(), ConnectionError()]

    @task(retry_policy=RetryPolicy(initial_interval=3600, max_interval=9000, jitter=False))
    def flaky():
        if failures:
            raise failures.pop()

    @entrypoint
    def patient():
        flaky().result()
        return flowfn.now()

    with FakeClock(NEW_YEAR):
        assert run_flow(patient).value == NEW_YEAR + timedelta(hours=3)
    assert flowfn.now() != NEW_YEAR + timedelta(hours=3)


def test_the_fake_clock_passes_deadlines():
    @entrypoint
    def approval():
        return interrupt("Ship?", timeout=timedelta(days=2), default="late")

    with FakeClock(NEW_YEAR) as clock:
        thread = approval.thread("t")
        assert thread.run().wake_at == NEW_YEAR + timedelta(days=2)
        clock.advance(timedelta(days=2))
        assert thread.resume().value == "late"
        assert run_flow(approval).value == "late"


async def test_check_replay_passes_a_sound_flow_and_runs_each_task_once():
    ran, attempts = [], []

    @task
    async def leaf(n):
        ran.append(n)
        return n

    @task
    async def branch(n):
        return await leaf(n) + await leaf(n + 10)

    @entrypoint
    async def tree():
        attempts.append(None)
        total = await leaf(100) + sum(await asyncio.gather(branch(1), branch(2)))
        return total, interrupt("Sure?"), flowfn.uuid().version

    assert await acheck_replay(tree, answers=[True]) == (126, True, 4)
    assert sorted(ran) == [1, 2, 11, 12, 100]
    assert len(attempts) > 14


def test_check_replay_names_the_line_whose_argument_drifts():
    ticks, lines = itertools.count(), []

    @entrypoint
    def drifting():
        double(-1).result()
        lines.append(next_line())
        return double(next(ticks)).result()

    with pytest.raises(ReplayMismatch, match="`n`") as caught:
        check_replay(drifting)
    assert lines[0] in str(caught.value)


def test_check_replay_names_a_call_that_only_some_attempts_make():
    coin, lines = itertools.cycle([True, False]), []

    @entrypoint
    def fickle():
        if next(coin):
            lines.append(next_line())
            double(1).result()
        return triple(2).result()

    with pytest.raises(ReplayMismatch, match=r"double\(n=1\) in one attempt") as caught:
        check_replay(fickle)
    assert lines[0] in str(caught.value)


def test_check_replay_notices_a_result_that_drifts():
    ticks = itertools.count()
    with pytest.raises(ReplayMismatch, match=r"returned 0, but .* returned 1"):
        check_replay(entrypoint(lambda: next(ticks)))


def test_check_replay_says_when_an_answer_is_missing():
    with pytest.raises(RunPaused, match=r"Colour.*Pass answers="):
        check_replay(survey, 1)


def test_check_replay_says_when_it_needs_a_fake_clock():
    with pytest.raises(RunPaused, match=r"its timer.*FakeClock"):
        check_replay(entrypoint(lambda: flowfn.sleep(timedelta(days=1))))


def test_the_fake_clock_starts_only_from_a_datetime():
    with pytest.raises(UsageError, match="takes a datetime"):
        FakeClock("2030-01-01")
