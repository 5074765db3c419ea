import asyncio
import sys
import threading
from contextlib import suppress
from functools import partial

import anyio
import pytest

from flowfn import ReplayMismatch, RunPaused, entrypoint, interrupt, is_pausing, task
from tests.engine.support import PATIENCE, aask, ask, questions, statuses, together


@pytest.fixture
def note(ran):
    @task
    def note(value):
        ran.append(value)
        return value

    return note


def test_parallel_tasks_ask_at_once_and_each_gets_its_own_answer(flow):
    @flow
    def main():
        return [future.result() for future in [ask(name) for name in "abc"]]

    thread = main.thread("t")
    first = thread.run()
    assert questions(first) == ["a", "b", "c"]
    second = thread.resume("B", to="b")
    assert second.interrupts == tuple(each for each in first.interrupts if each.key != "b")
    assert questions(thread.resume("A", to="a")) == ["c"]
    assert thread.resume("C").value == ["A", "B", "C"]


def test_questions_are_listed_in_the_order_of_their_calls(flow):
    second_asked = threading.Event()

    @task
    def approve(name):
        assert name == "second" or second_asked.wait(PATIENCE)
        try:
            return interrupt(name)
        finally:
            second_asked.set()

    @flow
    def main():
        return [future.result() for future in (approve("first"), approve("second"))]

    for outcome in (main.thread("t").run(), main.thread("t").outcome()):
        assert [each.value for each in outcome.interrupts] == ["first", "second"]


def test_nested_tasks_keep_what_they_did_before_the_pause(flow, note, ran):
    @task
    def nest(depth):
        note(depth).result()
        return nest(depth - 1).result() if depth else interrupt("bottom?")

    @flow
    def main():
        return nest(3).result()

    assert questions(main.thread("t").run()) == ["bottom?"]
    assert main.thread("t").resume("yes").value == "yes"
    assert ran == [3, 2, 1, 0]


def test_a_flow_inside_a_flow_pauses_the_outer_run(flow):
    @entrypoint
    def inner(name):
        return interrupt(name)

    @flow
    def main():
        return inner("a"), inner("b")

    assert questions(main.thread("t").run()) == ["a"]
    assert questions(main.thread("t").resume(1)) == ["b"]
    assert main.thread("t").resume(2).value == (1, 2)


def test_a_loop_asks_the_same_question_anew(flow):
    @flow
    def main():
        return [interrupt("next?") for _ in range(3)]

    thread = main.thread("t")
    paused = [thread.run(), thread.resume("x"), thread.resume("x")]
    assert len({outcome.interrupts[0].id for outcome in paused}) == 3
    assert thread.resume("y").value == ["x", "x", "y"]


def test_a_direct_call_raises_with_an_outcome_to_resume_by(flow):
    @flow
    def main():
        return interrupt("ok?")

    with pytest.raises(RunPaused) as raised:
        main()
    assert main.thread(raised.value.outcome.thread_id).resume(1).value == 1


def test_a_question_that_nobody_waits_for_still_pauses_the_run(flow):
    @flow
    def main():
        ask("forgotten")
        return "done"

    assert questions(main.thread("t").run()) == ["forgotten"]
    assert main.thread("t").resume(1).value == "done"


def test_a_pause_is_not_retried(flow, ran):
    @task(retry_policy=3)
    def approve():
        ran.append("approve")
        return interrupt("ok?")

    @flow
    def main():
        return approve().result()

    assert questions(main.thread("t").run()) == ["ok?"]
    assert ran == ["approve"]


def test_except_exception_does_not_catch_a_pause(flow, ran):
    @flow
    def main():
        try:
            return ask("ok?").result()
        except Exception:
            ran.append("caught")

    assert questions(main.thread("t").run()) == ["ok?"]
    assert ran == []


@pytest.mark.parametrize("pause", [interrupt, lambda text: ask(text).result()])
@pytest.mark.parametrize("then", ["return", "call", "raise"])
def test_a_bare_except_cannot_swallow_a_pause(flow, note, ran, pause, then):
    @flow
    def main():
        try:
            return pause("ok?")
        except:  # noqa: E722
            if then == "raise":
                raise RuntimeError("wrapped") from None
            return note("fallback").result() if then == "call" else "fallback"

    assert questions(main.thread("t").run()) == ["ok?"]
    assert main.thread("t").resume("yes").value == "yes"
    assert ran == []


def test_an_async_flow_cannot_swallow_a_pause(flow, note, ran, on_loop):
    @flow
    async def main():
        with suppress(BaseException):
            return await aask("ok?")
        return await note("fallback")

    assert questions(on_loop(main.thread("t").arun)) == ["ok?"]
    assert on_loop(main.thread("t").aresume, "yes").value == "yes"
    assert ran == []


def test_is_pausing_tells_a_pause_from_a_failure_and_an_end(flow, ran):
    @flow
    def main():
        try:
            ask("ok?").result()
            if len(ran) == 1:
                raise ValueError
        finally:
            ran.append(is_pausing())

    main.thread("t").run()
    with pytest.raises(ValueError):
        main.thread("t").resume(1)
    main.thread("t").resume()
    assert ran == [True, False, False]
    assert not is_pausing()


def test_a_task_in_finally_runs_at_the_end_and_not_at_a_pause(flow, note, ran):
    @flow
    def main():
        try:
            return interrupt("ok?")
        finally:
            note("release").result()

    main.thread("t").run()
    assert ran == []
    assert main.thread("t").resume(1).value == 1
    assert ran == ["release"]


@pytest.mark.parametrize("in_task", [False, True])
def test_async_cleanup_runs_to_its_end_at_a_pause(flow, ran, on_loop, in_task):
    @flow
    async def main():
        try:
            return await aask("ok?") if in_task else interrupt("ok?")
        finally:
            await anyio.sleep(0.01)
            ran.append(is_pausing())

    assert questions(on_loop(main.thread("t").arun)) == ["ok?"]
    assert on_loop(main.thread("t").aresume, 1).value == 1
    assert ran == [True, False]


def test_a_sync_step_in_flight_is_recorded_before_the_pause(flow, ran):
    pausing = threading.Event()

    @task
    def slow():
        assert pausing.wait(PATIENCE)
        ran.append("slow")

    @flow
    def main():
        slow()
        try:
            interrupt("ok?")
        finally:
            pausing.set()

    main.thread("t").run()
    assert statuses(main.thread("t")) == [("slow", "done"), ("interrupt", "waiting")]
    main.thread("t").resume(1)
    assert ran == ["slow"]


def test_a_step_in_flight_outlives_the_task_group_that_a_pause_cancels(flow, ran, on_loop):
    @task(inline=True)
    async def slow():
        ran.append("began")
        while "unwound" not in ran:
            await anyio.lowlevel.checkpoint()
        return "slow"

    async def bare():
        while not ran:
            await anyio.lowlevel.checkpoint()
        return interrupt("ok?")

    @flow
    async def main():
        try:
            return await together(slow, bare)
        finally:
            ran.append("unwound")

    assert questions(on_loop(main.thread("t").arun)) == ["ok?"]
    assert on_loop(main.thread("t").aresume, 1).value == ["slow", 1]
    assert ran.count("began") == 1


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_branch_that_a_pause_cancels_before_its_recorded_call_causes_no_mismatch(
    flow, note, ran, on_loop, is_edited
):
    attempts = []

    async def old():
        if len(attempts) == 2:
            await anyio.sleep_forever()
        await note("old")

    async def new():
        if len(attempts) == 1:
            await anyio.sleep_forever()
        try:
            await note("new")
        finally:
            with anyio.CancelScope(shield=True):
                for _ in range(30):
                    await anyio.lowlevel.checkpoint()

    async def asking():
        while not ran:
            await anyio.lowlevel.checkpoint()
        return interrupt("first?"), interrupt("second?")

    @flow(quiet_seconds=PATIENCE)
    async def main():
        attempts.append(None)
        if is_edited and len(attempts) == 3:
            note("new")
        else:
            await together(old, new, asking)

    thread = main.thread("t")
    assert questions(on_loop(thread.arun)) == ["first?"]
    assert questions(on_loop(thread.aresume, 1)) == ["second?"]
    if is_edited:
        with pytest.raises(ReplayMismatch, match="old"):
            on_loop(thread.aresume, 2)
    else:
        assert on_loop(thread.aresume, 2).status == "done"
    assert ran == (["old"] if is_edited else ["old", "new"])


def test_branches_of_a_task_group_go_on_while_one_is_paused(flow, note, ran, on_loop):
    async def approved(name):
        return await note(await aask(name))

    async def chain():
        return [await note(number) for number in range(3)]

    @flow
    async def main():
        return await together(partial(approved, "a"), partial(approved, "b"), chain)

    thread = main.thread("t")
    assert questions(on_loop(thread.arun)) == ["a", "b"]
    assert questions(on_loop(thread.aresume, "B", to="b")) == ["a"]
    assert ran == [0, 1, 2, "B"]
    assert on_loop(thread.aresume, "A").value == ["A", "B", [0, 1, 2]]


async def test_gather_does_not_return_a_pause_as_an_exception(flow, ran):
    @flow
    async def main():
        ran.append(await asyncio.gather(aask("a"), ask("b"), return_exceptions=True))

    thread = main.thread("t")
    assert questions(await thread.arun()) == ["a", "b"]
    await thread.aresume(1, to="a")
    await thread.aresume(2, to="b")
    assert ran == [[1, 2]]


async def gathered(*branches):
    return await asyncio.gather(*(branch() for branch in branches))


async def in_task_group(*branches):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(branch()) for branch in branches]
    return [each.result() for each in tasks]


JOINS = [gathered, together, *([in_task_group] if sys.version_info >= (3, 11) else [])]


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("answered", [slice(1), slice(-1, None), slice(None)], ids=str)
@pytest.mark.parametrize("script", ["qtq qtq", "tqq tqq", "qqt tq", "tqtq q ttq", "qq yyyq"])
async def test_branches_that_ask_bare_questions_reach_their_end(
    flow, note, ran, join, script, answered
):
    """Each word is a branch, which asks a question, calls a task or yields to the loop."""

    async def branch(number, acts):
        got = []
        for place, act in enumerate(acts):
            name = f"{number}.{place}"
            if act == "y":
                await asyncio.sleep(0)
            else:
                got.append((name, interrupt(name) if act == "q" else await note(name)))
        return got

    @flow(quiet_seconds=0.05)
    async def main():
        return await join(*(partial(branch, *each) for each in enumerate(script.split())))

    thread, asked = main.thread("t"), []
    outcome = await thread.arun()
    while outcome.status == "paused":
        for each in outcome.interrupts[answered]:
            asked.append(each.value)
            await thread.aanswer(each.value, to=each)
        outcome = await thread.aresume()
    assert all(name == got for results in outcome.value for name, got in results)
    assert (len(asked), len(ran)) == (script.count("q"), script.count("t"))
