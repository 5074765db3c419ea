"""What a backtest says of each run."""

import asyncio
import threading
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import numpy
import pandas
import pytest

import flowfn
from flowfn import InMemorySaver, UsageError, entrypoint, task
from flowfn.evals import abacktest, backtest
from flowfn.testing import FakeClock

code = SimpleNamespace()
"""Stands for the program's text, which a test edits between the real runs and the backtest."""


@pytest.fixture(autouse=True)
def first_version():
    vars(code).update(rate=1, is_new=False, ran=[])


@task
def price(n):
    code.ran.append("price")
    return n * code.rate


@task
def charge(amount):
    code.ran.append("charge")
    return f"charged {amount}"


def recorded(body, *inputs, **options):
    flow = entrypoint(body, checkpointer=InMemorySaver(), **options)
    for n, each in enumerate(inputs or [1]):
        try:
            flow.thread(n).run(each)
        except ValueError:
            continue
    code.ran.clear()
    return flow


def only(flow, **options):
    [result] = backtest(flow, **options).results
    return result


def checkout(n):
    amount = price(n).result()
    return charge(amount).result() if n > 1 else amount


async def acheckout(n):
    amount = await price(n)
    return await charge(amount) if n > 1 else amount


@pytest.mark.parametrize("body", [checkout, acheckout])
@pytest.mark.parametrize("is_awaited", [False, True])
def test_only_named_tasks_run(body, is_awaited):
    flow, code.rate = recorded(body, 0, 1, 2), 3

    def run(**options):
        report = (
            asyncio.run(abacktest(flow, **options)) if is_awaited else backtest(flow, **options)
        )
        return report.results

    assert ([each.status for each in run()], code.ran) == (["same"] * 3, [])
    diverged, changed, same = run(rerun=[price])
    assert (diverged.status, changed.status, same.status) == ("diverged", "changed", "same")
    assert "charge(amount=6)" in diverged.error
    assert (changed.thread_id, changed.inputs, changed.expected, changed.output) == ("1", 1, 1, 3)
    assert vars(changed.first_difference) == {
        "call": "price(n=1)",
        "old": 1,
        "new": 3,
        "reason": "",
    }
    assert code.ran == ["price"] * 3
    assert run(rerun=[price, "charge"])[0].output == "charged 6"


def test_choosing_runs():
    flow = entrypoint(checkout, checkpointer=InMemorySaver())
    with FakeClock(datetime(2030, 1, 1, tzinfo=timezone.utc)) as clock:
        for n in range(4):
            flow.thread("t", labels={"odd": str(n % 2)}).start(n)
            clock.advance(timedelta(days=1))
        flow.thread("queued").enqueue(9)

        def inputs(**options):
            return [each.inputs for each in backtest(flow, **options).results]

        assert inputs() == [3, 2, 1, 0]
        assert (inputs(limit=1), inputs(limit=0)) == ([3], [])
        assert inputs(labels={"odd": "1"}) == [3, 1]
        assert inputs(since=timedelta(days=2.5)) == [3, 2]


def test_a_name_that_matches_nothing_is_refused_before_anything_runs():
    flow = recorded(checkout)
    with pytest.raises(UsageError, match=r"'pricce'.*Did you mean 'price'"):
        backtest(flow, rerun=[price, "pricce"])
    with pytest.raises(UsageError, match="under @task"):
        backtest(flow, rerun=[price.fn])
    assert code.ran == []


def test_a_namesake_of_a_named_task_does_not_run():
    other = task(lambda n: 0, name="price")
    with pytest.warns(Warning, match="none of the runs came to a call of it"):
        only(recorded(checkout), rerun=[other])
    assert code.ran == []


@task
def quote(n):
    return price(n).result() + len(charge(0).result())


def test_a_named_task_inside_another_needs_that_one():
    flow = recorded(lambda n: quote(n).result())
    result = only(flow, rerun=[price])
    assert (result.status, code.ran) == ("diverged", [])
    assert "price(n=1) was called inside it" in result.error
    assert (only(flow, rerun=[quote]).status, code.ran) == ("same", [])
    code.rate = 2
    assert (only(flow, rerun=[quote, price]).output, code.ran) == (11, ["price"])


def test_a_named_task_in_a_grandchild_run_diverges():
    grandchild = entrypoint(lambda n: price(n).result(), name="grandchild")
    child = entrypoint(lambda n: grandchild.spawn(n).result(), name="child")
    flow = recorded(lambda n: child.spawn(n).result())
    assert only(flow, rerun=["charge"]).status == "same"
    assert "price(n=1), of a child run," in only(flow, rerun=[price]).error


def test_the_body_of_an_inner_flow_runs():
    inner = entrypoint(lambda n: price(n).result() + code.is_new, name="inner")
    flow = recorded(lambda n: inner(n))
    code.is_new = True
    assert (only(flow).status, only(flow).output, code.ran) == ("changed", 2, [])


@pytest.mark.parametrize("choice", [None, "reuse", "run"])
def test_a_changed_call_diverges_whatever_the_flow_catches_or_allows(choice):
    lenient = task(charge.fn, name="lenient", on_mismatch=choice)

    def body(n):
        try:
            lenient(n * code.rate).result()
        except BaseException:
            return "done"
        return "done"

    flow, code.rate = recorded(body, on_mismatch=choice), 2
    result = only(flow)
    assert (result.status, result.first_difference.call) == ("diverged", "lenient(amount=2)")
    assert code.ran == []
    assert (only(flow, rerun=[lenient]).status, code.ran) == ("changed", ["charge"])


def test_a_call_that_is_no_longer_made():
    flow = recorded(lambda n: code.is_new or bool(charge(n).result()))
    code.is_new = True
    result = only(flow)
    assert (result.status, result.output, result.expected) == ("changed", True, True)
    assert (result.first_difference.call, result.first_difference.old) == (
        "charge(amount=1)",
        "charged 1",
    )


def test_maps():
    flow = recorded(lambda n: price.map(range(n + code.is_new)), 50)
    assert only(flow, rerun=[price]).status == "same"
    code.is_new, code.ran = True, []
    assert (only(flow).error.partition(":")[0], code.ran) == ("price(n=50)", [])
    assert only(flow, rerun=[price]).output == list(range(51))


def test_a_failing_map_need_not_start_as_many_items_again():
    all_begun = threading.Barrier(3)

    @task
    def item(n):
        all_begun.wait(10)
        return n or int("none")

    assert only(recorded(lambda n: item.map(range(n)), 3)).status == "same"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_task_that_runs_anew_ends_in_its_old_turn(is_async):
    seen, called = threading.Event(), threading.Event()

    @task
    def first():
        return called.wait(10)

    @task
    def second():
        return seen.wait(10) and "second"

    def start():
        futures = first(), second()
        called.set()
        return flowfn.as_completed(futures)

    def body(n):
        return [(future.result(), seen.set())[0] for future in start()]

    async def abody(n):
        return [(await future, seen.set())[0] async for future in start()]

    flow = recorded(abody if is_async else body)
    called.clear()
    result = only(flow, rerun=[first])
    assert (result.status, result.output) == ("same", [True, "second"])


def test_answers_messages_timers_and_chance_come_from_the_journal():
    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        flowfn.sleep(86400)
        given = flowfn.interrupt("Why?" if code.is_new else "Go?"), flowfn.receive("news")
        return given, flowfn.now(), flowfn.uuid(), flowfn.random()

    with FakeClock() as clock:
        (thread := flow.thread("t")).run()
        thread.send("news", "fine")
        clock.advance(86401)
        thread.resume()
        thread.resume("yes")
    assert only(flow).status == "same"
    code.is_new = True
    assert only(flow).first_difference.call == "interrupt(value='Why?')"


def test_a_new_now_gives_the_time_of_the_run_and_a_new_patch_is_tried():
    def body(n):
        year = flowfn.now().year if code.is_new and flowfn.patched("year") else None
        return year, price(n).result()

    with FakeClock(datetime(2001, 5, 1, tzinfo=timezone.utc)):
        flow = recorded(body)
    code.is_new = True
    assert only(flow).output == (2001, 1)


def test_previous_and_continue_as_new():
    @entrypoint(checkpointer=InMemorySaver())
    def flow(n, *, previous=0):
        if n == 1:
            flowfn.continue_as_new(2 * code.rate)
        return entrypoint.final(value=previous, save=previous + n * code.rate)

    flow.thread("t").start(5)
    flow.thread("t").start(1)
    assert backtest(flow).counts == {"same": 3}
    code.rate = 2
    last, continued, first = backtest(flow).results
    assert {last.status, continued.status, first.status} == {"changed"}
    assert (last.output, last.first_difference.old, last.first_difference.new) == (5, 7, 9)
    assert (continued.expected.args, continued.output.args) == ((2,), (4,))


def test_a_run_whose_previous_was_pruned_is_unchecked():
    flow = entrypoint(lambda n, *, previous=0: previous + n, checkpointer=InMemorySaver())
    with FakeClock() as clock:
        for n in range(1, 4):
            clock.advance(timedelta(days=1))
            flow.thread("t").start(n)
        flowfn.prune(flow.checkpointer, older_than=timedelta(hours=1))
    assert [each.status for each in backtest(flow).results] == ["same", "unchecked"]


def test_changes_to_arguments():
    @task(changes="cart")
    def fill(cart):
        cart.append(code.rate)

    def body(n):
        fill(cart := []).result()
        return len(cart)

    flow = recorded(body)
    assert only(flow).status == only(flow, rerun=[fill]).status == "same"
    code.rate = 2
    assert "changes its arguments" in only(flow, rerun=[fill]).first_difference.reason


@task(retry_policy=flowfn.RetryPolicy(0, max_attempts=2, retry_on=ValueError))
def check(n):
    code.ran.append("check")
    if n >= code.rate:
        raise ValueError(f"over {code.rate}")
    return n


def test_old_errors_against_new():
    flow = recorded(lambda n: check(n).result(), 0, 1, 5)
    assert (backtest(flow).counts, code.ran) == ({"same": 3}, [])
    assert backtest(flow, rerun=[check]).counts == {"same": 3}
    code.rate = 2
    other, mended, _ = backtest(flow, rerun=[check]).results
    assert (other.status, other.expected_error, other.error) == (
        "failed",
        "ValueError: over 1",
        "ValueError: over 2",
    )
    assert (mended.status, mended.output) == ("changed", 1)


@pytest.mark.parametrize("catches", [False, True])
def test_a_rollback(catches):
    def body(n):
        try:
            with flowfn.rollback() as undo:
                price(n).result()
                undo(charge, -n - code.is_new)
                return check(n).result()
        except ValueError:
            if not catches:
                raise

    flow = recorded(body)
    assert (only(flow).status, code.ran) == ("same", [])
    code.is_new = True
    assert only(flow).first_difference.call == "charge(amount=-2)"
    code.rate = 2
    result = only(flow, rerun=[check])
    assert (result.status, result.output, code.ran) == ("changed", 1, ["check"])


class Box:
    def __init__(self, held):
        self.held = held


@pytest.mark.parametrize(
    "make",
    [
        lambda n: numpy.array([n, numpy.nan]),
        lambda n: {"rows": pandas.DataFrame({"a": [n, None]})},
        lambda n: [float("nan"), n],
        lambda n: Box({n}),
        lambda n: True if n == 1 else 1,
    ],
)
def test_values_that_equality_cannot_compare(make):
    flow = recorded(lambda n: make(code.rate))
    assert only(flow).status == "same"
    code.rate = 2
    assert only(flow).status == "changed"


def test_a_run_that_needs_its_context():
    flow = entrypoint(lambda n, *, runtime: runtime.context["rate"], checkpointer=InMemorySaver())
    flow.thread("t", context={"rate": 2}).run(1)
    assert (only(flow).status, only(flow).error[-14:]) == ("unchecked", "Pass context=.")
    assert only(flow, context={"rate": 2}).status == "same"


def test_scorers_get_the_new_steps():
    flow, code.rate = recorded(checkout, 2), 2

    def seen(inputs, output, old_output, steps):
        code.ran.append((inputs, output, old_output, [(s.call, s.result) for s in steps]))
        return True

    assert only(flow, rerun=[price, charge], scorers=[seen]).scores == {"seen": True}
    steps = [("price(n=2)", 4), ("charge(amount=4)", "charged 4")]
    assert code.ran[-1] == (2, "charged 4", "charged 2", steps)
