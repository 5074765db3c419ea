"""No message is lost to a step whose result is not used, and what came first wins a race."""

import asyncio
import concurrent.futures
import itertools
import threading
from contextlib import suppress
from typing import TypedDict

import anyio
import pytest

from flowfn import (
    InMemorySaver,
    TaskTimeout,
    asleep,
    continue_as_new,
    entrypoint,
    interrupt,
    race,
    receive,
    sleep,
    task,
)
from flowfn._concurrency import background
from flowfn._engine.scope import current_scope
from flowfn.graph import START, StateGraph
from flowfn.testing import FakeClock


@task
def listen(topic):
    return receive(topic)


@task
def echo(value):
    return value


def drain(topic):
    return list(iter(lambda: receive(topic, timeout=0, default=None), None))


def thread_with(body, saver=None, **messages):
    thread = entrypoint(checkpointer=saver or InMemorySaver())(body).thread("t")
    for topic, values in messages.items():
        for value in values:
            thread.send(topic, value)
    return thread


def test_a_loser_that_has_ended_gives_its_message_back(saver):
    is_first = iter([True])

    def flow():
        futures = listen("a"), listen("b")
        for future in futures if next(is_first, False) else ():
            future._step.block()
        first = race(*futures).result()
        interrupt("go on?")
        return first, drain("a") + drain("b")

    thread = thread_with(flow, saver, a=["a1", "a2"], b=["b1", "b2"])
    thread.run()
    assert thread.resume(True).value in [("a1", ["a2", "b1", "b2"]), ("b1", ["a1", "a2", "b2"])]


def test_a_loser_that_was_waited_for_replays_and_gives_back_at_the_end():
    def flow(is_first=True):
        if not is_first:
            return len(drain("a"))
        futures = listen("a"), listen("a")
        concurrent.futures.wait(futures)
        race(*futures).result()
        interrupt("go on?")
        return continue_as_new(False)

    thread = thread_with(flow, a=[1, 2])
    thread.run()
    assert thread.resume(True).value == 1


async def by_race(future, has_received):
    await has_received.wait()
    await race(future, echo(0))


async def by_wait(future, has_received):
    await has_received.wait()
    await asyncio.wait([future, echo(0)], return_when=asyncio.FIRST_COMPLETED)
    future.cancel()


async def by_wait_for(future, has_received):
    await has_received.wait()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(future, 0.001)


async def by_group(future, has_received):
    async def wait():
        await future

    async with anyio.create_task_group() as group:
        group.start_soon(wait)
        await has_received.wait()
        group.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [by_race, by_wait, by_wait_for, by_group])
def test_a_cancelled_task_gives_back_all_that_it_has_collected(cancel):
    has_received = asyncio.Event()

    @task
    async def collect():
        await echo([await listen("a"), receive("a")])
        has_received.set()
        await asyncio.Event().wait()

    async def flow():
        await cancel(collect(), has_received)
        return drain("a")

    assert thread_with(flow, a=[1, 2, 3]).run().value == [1, 2, 3]


def test_a_loop_that_loses_keeps_the_messages_that_it_is_done_with(saver):
    @task
    def consume():
        while True:
            if echo(receive("job")).result() == 3:
                sleep(3600)

    def flow():
        race(consume(), listen("stop")).result()
        return drain("job")

    thread = thread_with(flow, saver, job=[1, 2, 3, 4])
    thread.run()
    thread.send("stop", True)
    assert thread.resume().value == [3, 4]


def test_a_task_that_times_out_gives_back_its_message_and_repeats_no_step():
    charged, is_slow = [], [True]

    @task
    async def charge(order):
        charged.append(order)

    @task(timeout=60)
    async def handle():
        await charge(order := receive("order"))
        if is_slow:
            current_scope.get().time_out()
            await asyncio.Event().wait()
        return order

    async def catching():
        with suppress(TaskTimeout):
            await handle()
        return drain("order")

    async def failing():
        return await handle(), drain("order")

    assert thread_with(catching, order=[1, 2]).run().value == [1, 2]
    charged.clear()
    thread = thread_with(failing, order=[1, 2])
    with pytest.raises(TaskTimeout):
        thread.run()
    is_slow.clear()
    assert (thread.resume().value, charged) == ((1, [2]), [1])


def test_a_task_that_fails_keeps_its_own_message_but_not_its_losers():
    @task
    async def choose():
        futures = listen("a"), listen("b")
        raise ValueError(await race(*futures))

    async def flow():
        return (await asyncio.gather(choose(), return_exceptions=True))[0].args[0], drain(
            "a"
        ) + drain("b")

    first, rest = thread_with(flow, a=["a"], b=["b"]).run().value
    assert sorted([first, *rest]) == ["a", "b"]


def test_a_task_that_runs_to_its_end_has_used_its_message_though_nothing_reads_the_result():
    @task
    def log():
        receive("log")

    def flow(is_first=True):
        if is_first:
            listen("a"), log()
            continue_as_new(False)
        return drain("a"), drain("log")

    assert thread_with(flow, a=[1, 2], log=[1, 2]).run().value == ([2], [2])


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_message_that_was_worked_on_stays_used_though_nothing_reads_the_result(is_replayed):
    paid = []
    pay = task(lambda order: paid.append(order))

    @task
    def handle():
        pay(receive("orders")).result()
        return "ok"

    def flow():
        concurrent.futures.wait([handle()])
        if is_replayed:
            interrupt("go on?")

    thread = thread_with(flow, orders=[1, 2])
    for _ in range(2):
        if thread.start().status == "paused":
            thread.resume(True)
    assert paid == [1, 2]


def test_a_node_keeps_its_message():
    class State(TypedDict):
        got: int

    builder = StateGraph(State).add_node("read", lambda state: {"got": receive("a")})
    graph = builder.add_edge(START, "read").compile()

    def flow():
        return graph.invoke({"got": 0})["got"], drain("a")

    assert thread_with(flow, a=[1, 2]).run().value == (1, [2])


def test_redo_gives_messages_back_in_order_to_a_thread_and_to_its_fork(saver):
    def flow():
        return receive("a"), echo(0).result(), listen("a").result(), receive("a")

    thread = thread_with(flow, saver, a=[1, 2, 3, 4])
    thread.run()
    fork = thread.fork("fork")
    for each in (thread, fork, thread):
        each.redo("echo")
        assert each.resume().value == (1, 0, 2, 3)


def test_redo_gives_back_nothing_of_an_earlier_run():
    def flow(turn=0):
        echo(0).result()
        message = receive("a")
        return message if turn else continue_as_new(1)

    thread = thread_with(flow, a=[1, 2, 3])
    assert thread.run().value == 2
    thread.redo("echo")
    assert thread.resume().value == 2


WAITS = {
    "answer": lambda seconds: interrupt("ok?"),
    "message": lambda seconds: receive("topic"),
    "sleep": sleep,
    "deadline": lambda seconds: receive("nothing", timeout=seconds, default=None),
}


@pytest.mark.parametrize("threads", [32, 1])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(WAITS, 2)))
def test_what_came_first_wins_however_late_the_run_goes_on(first, second, threads, monkeypatch):
    monkeypatch.setattr("flowfn._engine.lanes.THREADS", threads)
    has_ended = threading.Event()

    @task
    def wait(kind, seconds):
        WAITS[kind](seconds)
        if kind == second:
            has_ended.set()
        else:
            has_ended.wait(0.02)
        return kind

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        return race(wait(second, 200), wait(first, 100)).result()

    with FakeClock() as clock:
        (thread := flow.thread("t")).run()
        for kind in (first, second):
            clock.advance(100)
            if kind == "answer":
                thread.answer(True)
            elif kind == "message":
                thread.send("topic", 1)
        clock.advance(1000)
        assert thread.resume().value == first


@pytest.mark.parametrize(("answered_after", "effect"), [(60, "pay"), (4000, "escalate")])
@pytest.mark.parametrize("stall", [0, 0.3])
def test_the_late_side_of_a_timer_starts_no_task(answered_after, effect, stall):
    effects = []

    @task
    async def act(name):
        effects.append(name)
        await asyncio.sleep(0.03)

    @task
    async def approve():
        interrupt("ok?")
        await act("pay")

    @task
    async def escalate():
        await asleep(3600)
        await act("escalate")

    async def flow():
        _, pending = await asyncio.wait([escalate(), approve()], return_when="FIRST_COMPLETED")
        threading.Event().wait(stall)  # As on a busy machine, just before the flow can cancel.
        for _ in range(3 if stall else 0):
            await asyncio.sleep(0)
        pending.pop().cancel()

    with FakeClock() as clock:
        (thread := thread_with(flow)).run()
        clock.advance(answered_after)
        thread.answer(True)
        clock.advance(7200)
        assert (thread.resume().status, effects) == ("done", [effect])


@pytest.mark.parametrize("slow_job", ["_work", "_look"])
def test_the_late_side_of_a_timer_starts_no_task_though_a_thread_is_slow(slow_job, monkeypatch):
    """The early side waits for a thread: to begin, or to be given its turn to end."""
    effects, submit = [], background.submit
    act = task(lambda name: effects.append(name), name="act", inline=True)
    approve = task(lambda: interrupt("ok?") and act("pay"), name="approve")
    escalate = task(lambda: sleep(3600) or act("escalate"), name="escalate")

    def submit_slowly(job):
        is_slow = getattr(job, "func", job).__name__ == slow_job
        background.after(0.25, lambda: submit(job)) if is_slow else submit(job)

    with FakeClock() as clock:
        (thread := thread_with(lambda: race(approve(), escalate()).result())).run()
        clock.advance(4000)
        thread.answer(True)
        monkeypatch.setattr(background, "submit", submit_slowly)
        assert (thread.resume().status, effects) == ("done", ["escalate"])


def test_a_racer_that_is_called_late_wins_beside_a_branch_that_has_paused():
    @task
    def timer(seconds):
        sleep(seconds)
        return seconds

    @task
    def ask():
        return interrupt("late")

    async def racing():
        late = ask()
        late._step.block(0.1)
        return await race(late, timer(100))

    async def asking():
        return interrupt("first", key="first"), interrupt("second")

    is_first = iter([True])

    async def flow():
        if next(is_first, False):
            return await asyncio.gather(racing(), asking())
        return (await asyncio.gather(asking(), racing()))[1]

    with FakeClock() as clock:
        questions = (thread := thread_with(flow)).run().interrupts
        clock.advance(200)
        for question in questions:
            thread.answer("yes", to=question)
        thread.resume()
        assert thread.resume("yes").value == 100


def test_redoing_a_step_that_never_ended_voids_what_followed_its_caller():
    @task
    def pick():
        return race(listen("never"), listen("go")).result()

    def flow():
        return pick().result(), echo("after").result()

    thread = thread_with(flow)
    thread.run()
    thread.send("go", 1)
    assert thread.run().value == (1, "after")
    [unanswered] = [s for s in thread.steps() if s.name == "receive" and "never" in s.args]
    thread.redo(unanswered)
    assert "echo" not in [step.name for step in thread.steps()]
    assert thread.run().value == (1, "after")


def test_a_racer_that_is_no_longer_called_holds_up_the_other_only_briefly():
    topics = ["a", "b"]

    def flow():
        return race(*map(listen, topics)).result()

    thread = entrypoint(checkpointer=InMemorySaver(), quiet_seconds=0.05)(flow).thread("t")
    thread.run()
    thread.send("a", 1)
    topics.remove("b")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(thread.run).result(timeout=20).value == 1


def test_a_race_that_outlives_its_paused_scope_unwinds_like_any_future():
    seen = []

    async def flow():
        racing = race(listen("a"), listen("b"))

        async def branch():
            try:
                await is_over.wait()
                await racing
            except BaseException as error:
                seen.append(type(error))

        branches.append(asyncio.ensure_future(branch()))
        interrupt("go on?")

    async def main():
        await thread_with(flow).arun()
        is_over.set()
        await branches[0]

    branches, is_over = [], asyncio.Event()
    asyncio.run(main())
    assert seen == [asyncio.CancelledError]


@pytest.mark.parametrize("in_block", [False, True])
def test_an_answer_in_a_group_that_a_pause_cut_short_is_no_mismatch(in_block):
    is_slow = False

    async def asks_twice():
        return interrupt("first"), interrupt("second")

    async def asks():
        if is_slow:
            await asyncio.sleep(60)
        answers.append(interrupt("in the group"))

    async def calls():
        await asyncio.sleep(0)
        await echo(1)

    async def in_group():
        async with anyio.create_task_group() as group:
            group.start_soon(asks)
            await calls() if in_block else group.start_soon(calls)

    async def flow():
        return (await asyncio.gather(asks_twice(), in_group()))[0]

    thread, answers = thread_with(flow), []
    for question in thread.run().interrupts:
        thread.answer(question.value, to=question)
    is_slow = True
    assert [question.value for question in thread.run().interrupts] == ["second"]
    is_slow = False
    assert (thread.resume(2).value, answers) == (("first", 2), ["in the group"])
