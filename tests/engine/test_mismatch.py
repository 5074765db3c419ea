import asyncio
import re

import anyio
import pytest

from flowfn import ReplayMismatch, entrypoint, interrupt, patched, task
from flowfn._engine.spec import task_names
from tests.engine.support import Crash, aask, ask, questions


@pytest.fixture
def uploader(flow, ran):
    """Makes a flow that uploads some days, and then asks."""

    def make(*days, task_says=None, **options):
        @task(on_mismatch=task_says)
        def upload(bucket, day):
            ran.append(day)
            return day

        @flow(**options)
        def main():
            return [upload("logs", day).result() for day in days], interrupt("go?")

        return main

    return make


def test_the_message_says_what_changed_where_and_what_to_do(uploader):
    uploader("mon").thread("nightly").run()
    with pytest.raises(ReplayMismatch) as raised:
        uploader("tue").thread("nightly").resume(1)
    message = str(raised.value)
    assert "thread 'nightly' recorded upload(bucket='logs', day='mon')" in message
    assert re.search(r"test_mismatch.py:\d+ now calls upload\(bucket='logs', day='tue'\)", message)
    assert "What differs is `day`." in message
    assert 'on_mismatch="run"' in message


def test_the_run_and_its_answer_are_unharmed(uploader, ran):
    uploader("mon").thread("t").run()
    with pytest.raises(ReplayMismatch):
        uploader("tue").thread("t").resume("yes")
    assert uploader("mon").thread("t").resume().value == (["mon"], "yes")
    assert ran == ["mon"]


@pytest.mark.parametrize(
    ("task_says", "thread_says", "flow_says", "result"),
    [
        (None, None, "run", "tue"),
        (None, None, "reuse", "mon"),
        (None, "reuse", "run", "mon"),
        ("run", "reuse", "reuse", "tue"),
        ("reuse", "error", "error", "mon"),
        (None, "error", "run", None),
        ("error", "run", "run", None),
    ],
)
def test_the_task_wins_over_the_thread_and_that_over_the_flow(
    uploader, task_says, thread_says, flow_says, result
):
    uploader("mon").thread("t").run()
    edited = uploader("tue", task_says=task_says, on_mismatch=flow_says)
    thread = edited.thread("t", on_mismatch=thread_says)
    if result is None:
        with pytest.raises(ReplayMismatch):
            thread.resume(1)
    else:
        assert thread.resume(1).value == ([result], 1)


def test_reuse_goes_by_place_and_runs_the_rest(uploader):
    uploader("a", "b").thread("t").run()
    thread = uploader("x", "y", "z").thread("t", on_mismatch="reuse")
    assert thread.resume(1).value == (["a", "b", "z"], 1)


def test_a_new_call_after_the_recorded_ones_runs(uploader):
    uploader("a").thread("t").run()
    assert uploader("a", "b").thread("t").resume(1).value == (["a", "b"], 1)


@pytest.mark.parametrize("choice", ["run", "reuse"])
def test_a_mismatch_that_was_settled_does_not_come_back(flow, choice):
    day, upload = ["mon"], task(lambda day: day)

    @flow
    def main():
        first = upload(day[-1]).result()
        interrupt("one?")
        interrupt("two?")
        return first, upload("index").result()

    main.thread("t").run()
    day.append("tue")
    main.thread("t", on_mismatch=choice).resume(1)
    assert main.thread("t").resume(2).value == ("tue" if choice == "run" else "mon", "index")


def test_a_mismatch_cannot_be_caught(flow, ran):
    days, upload = ["tue", "mon"], task(lambda day: day)

    @task(retry_policy=3)
    def nested():
        try:
            return upload(days.pop()).result(), interrupt("go?")
        except Exception:
            ran.append("caught")

    @flow
    def main():
        try:
            return nested().result()
        except BaseException:
            return "swallowed"

    main.thread("t").run()
    with pytest.raises(ReplayMismatch):
        main.thread("t").resume(1)
    assert ran == []


@pytest.mark.parametrize("inline", [False, True])
def test_an_async_flow_mismatches_after_the_quiet_time(flow, ran, on_loop, inline):
    days = ["tue", "mon"]

    @task(inline=inline)
    async def upload(day):
        ran.append(day)

    @flow(quiet_seconds=0.05)
    async def main():
        await upload(days.pop())
        interrupt("go?")

    on_loop(main.thread("t").arun)
    with pytest.raises(ReplayMismatch, match="`day`"):
        on_loop(main.thread("t").aresume, 1)
    assert ran == ["mon"]


async def test_a_new_call_is_held_until_a_slow_branch_claims_its_record(flow, ran):
    @task
    async def fetch(name):
        ran.append(name)
        return name

    async def slow():
        await anyio.sleep(0.05)
        ran.append("claims")
        return await fetch("old")

    @flow
    async def before():
        return await fetch("old"), interrupt("go?")

    @flow
    async def after():
        return await asyncio.gather(fetch("new"), slow()), interrupt("go?")

    await before.thread("t").arun()
    assert (await after.thread("t").aresume(1)).value == (["new", "old"], 1)
    assert ran == ["old", "claims", "new"]


def test_a_held_future_runs_once_the_record_is_claimed(flow):
    names, fetch = ["old"], task(lambda name: name)

    @flow
    def main():
        return [future.result() for future in list(map(fetch, names))], interrupt("go?")

    main.thread("t").run()
    names.insert(0, "new")
    assert main.thread("t").resume(1).value == (["new", "old"], 1)


@pytest.mark.parametrize("ending", [Crash, ValueError])
def test_the_arguments_of_a_step_that_has_no_result_may_be_corrected(flow, ending):
    paths = ["right", "wrong"]

    @task
    def read(path):
        if path == "wrong":
            raise ending
        return path

    @flow
    def main():
        return read(paths.pop()).result()

    with pytest.raises(ending):
        main.thread("t").run()
    assert main.thread("t").run().value == "right"


def test_a_renamed_task_is_noticed(flow, ran):
    def version(name):
        charge = task(lambda total: ran.append(total), name=name)
        return flow(lambda: (charge(5).result(), interrupt("go?"))).thread("t")

    version("charge_card").run()
    task_names.discard("charge_card")  # As in a new process.
    with pytest.raises(ReplayMismatch, match=r"@task\(name='charge_card'\)"):
        version("bill").resume(1)
    assert version("charge_card").resume().status == "done"
    assert ran == [5]


@pytest.mark.parametrize("choice", [None, "run", "reuse"])
def test_an_answer_is_not_given_to_another_question(flow, choice):
    flow(lambda: interrupt("Pay 5?")).thread("t").run()
    edited = flow(lambda: interrupt("Pay 500?")).thread("t", on_mismatch=choice)
    if choice == "run":
        assert questions(edited.resume(True)) == ["Pay 500?"]
    elif choice == "reuse":
        assert edited.resume(True).value is True
    else:
        with pytest.raises(ReplayMismatch, match=r"Pay 5\?.*Pay 500\?.*key="):
            edited.resume(True)


def test_a_changed_question_in_an_async_flow_is_a_mismatch(flow, on_loop):
    totals = [500, 5]

    @flow(quiet_seconds=0.05)
    async def main():
        return interrupt(f"Pay {totals.pop()}?")

    on_loop(main.thread("t").arun)
    with pytest.raises(ReplayMismatch):
        on_loop(main.thread("t").aresume, True)


def test_a_changed_argument_of_a_paused_task_is_a_mismatch(flow):
    flow(lambda: ask("Pay 5?").result()).thread("t").run()
    with pytest.raises(ReplayMismatch, match="`question`"):
        flow(lambda: ask("Pay 500?").result()).thread("t").resume(True)


def test_a_keyed_question_may_be_reworded(flow):
    flow(lambda: interrupt("Pay?", key="pay")).thread("t").run()
    assert flow(lambda: interrupt("Pay now?", key="pay")).thread("t").resume(1).value == 1


def test_an_inner_flow_has_its_own_setting(flow):
    days, upload = ["tue", "mon"], task(lambda day: day)

    @entrypoint(on_mismatch="run")
    def inner():
        return upload(days.pop()).result(), interrupt("go?")

    main = flow(lambda: inner())
    main.thread("t").run()
    assert main.thread("t").resume(1).value == ("tue", 1)


def test_patched_is_false_only_in_runs_that_passed_it(flow):
    work = task(lambda name: name)

    @flow
    def before():
        return interrupt("one?"), work("old").result(), interrupt("two?"), interrupt("three?")

    @flow
    def after():
        interrupt("one?")
        result = work("new" if patched("new-work") else "old").result()
        interrupt("two?")
        interrupt("three?")
        return result, patched("new-work")

    for id in ("early", "late"):
        before.thread(id).run()
    before.thread("late").resume(1)
    after.thread("fresh").run()
    for id, expected in [("early", True), ("late", False), ("fresh", True)]:
        while (outcome := after.thread(id).resume(1)).status == "paused":
            pass
        assert outcome.value == ("new" if expected else "old", expected)


def test_patched_is_true_where_only_another_branch_went_further(flow):
    """The branch has not passed the point, as it waits for its answer."""
    work = task(lambda name: name)

    async def other():
        return [await work(number) for number in range(3)]

    def version(branch):
        async def main():
            return (await asyncio.gather(branch(), other()))[0]

        return flow(main).thread("t")

    async def before():
        await aask("go?")

    async def after():
        await aask("go?")
        return patched("edit")

    version(before).run()
    assert version(after).resume(1).value is True
