import asyncio
import concurrent.futures
import threading
from functools import partial

import anyio
import pytest

import flowfn
from flowfn import UsageError, as_completed, interrupt, race, task
from tests.engine.support import PATIENCE, Turns, aask, ask, questions, together

ENDS = list("cadb")
STARTS = sorted(ENDS)


@pytest.fixture
def turns():
    return Turns(ENDS)


@pytest.fixture
def fetch(turns, ran):
    @task
    async def fetch(name):
        await turns.wait_for(name)
        ran.append(name)
        return name

    return fetch


async def by_wait(futures):
    while futures:
        done, futures = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        (only,) = done
        yield only.result()


async def by_asyncio_as_completed(futures):
    for future in asyncio.as_completed(futures):
        yield await future


async def by_our_as_completed(futures):
    async for future in as_completed(futures):
        yield future.result()


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("results", [by_wait, by_asyncio_as_completed, by_our_as_completed])
async def test_results_come_in_the_recorded_order(flow, fetch, turns, ran, results, durability):
    @flow
    async def main():
        order = []
        async for name in results([fetch(name) for name in STARTS]):
            order.append(name)
            turns.seen(name)
        interrupt("go?")
        return order

    thread = main.thread("t", durability=durability)
    await thread.arun()
    assert (await thread.aresume(1)).value == ran == ENDS


def test_branches_fill_a_shared_list_in_the_same_order(flow, fetch, turns, on_loop):
    @flow
    async def main():
        shared = []

        async def branch(name):
            await fetch(name)
            shared.append((name, flowfn.uuid()))
            turns.seen(name)

        await together(*(partial(branch, name) for name in STARTS))
        interrupt(shared, key="go")
        return shared

    (asked,) = on_loop(main.thread("t").arun).interrupts
    assert [name for name, _ in asked.value] == ENDS
    assert on_loop(main.thread("t").aresume, 1).value == asked.value


async def test_a_pool_of_workers_shares_its_queue_in_the_same_way(flow, ran):
    @task
    async def work(worker, item):
        ran.append((worker, item))
        for _ in range(item * 37 % 50):
            await asyncio.sleep(0)

    @flow
    async def main():
        items, done = iter(range(12)), []

        async def worker(name):
            for item in items:
                await work(name, item)
                done.append((name, item))

        await asyncio.gather(*map(worker, "xyz"))
        interrupt(done)
        return done

    (asked,) = (await main.thread("t").arun()).interrupts
    assert (await main.thread("t").aresume(1)).value == asked.value
    assert sorted(ran) == sorted(asked.value)


async def test_a_removed_step_does_not_hold_up_later_results(flow, fetch, turns):
    names = list(ENDS)

    @flow
    async def main():
        for name in names:
            turns.seen(await fetch(name))
        return interrupt("go?")

    await main.thread("t").arun()
    del names[1]
    assert (await main.thread("t").aresume(1)).value == 1


def test_as_completed_repeats_its_order_in_sync_code(flow, ran):
    may_end = {name: threading.Event() for name in ENDS}
    may_end[ENDS[0]].set()

    @task
    def fetch(name):
        assert may_end[name].wait(PATIENCE)
        ran.append(name)
        return name

    @flow
    def main():
        order = []
        for future in as_completed([fetch(name) for name in STARTS]):
            order.append(future.result())
            may_end[ENDS[len(order) % len(ENDS)]].set()
        interrupt("go?")
        return order

    main.thread("t").run()
    assert main.thread("t").resume(1).value == ran == ENDS


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_as_completed_repeats_the_order_of_a_real_race(flow, durability):
    everyone = threading.Barrier(16)

    @task
    def fetch(number):
        everyone.wait(PATIENCE)
        return number

    @flow
    def main():
        order = [future.result() for future in as_completed(map(fetch, range(16)))]
        interrupt(order, key="go")
        return order

    thread = main.thread("t", durability=durability)
    (asked,) = thread.run().interrupts
    assert thread.resume(1).value == asked.value


def test_as_completed_pauses_only_when_all_that_remain_are_paused(flow, ran):
    @task
    def note(value):
        ran.append(value)
        return value

    @flow
    def main():
        futures = [ask("a"), ask("b"), note("plain")]
        return [note(each.result().upper()).result() for each in as_completed(futures)]

    thread = main.thread("t")
    assert questions(thread.run()) == ["a", "b"]
    assert ran == ["plain", "PLAIN"]
    assert questions(thread.resume("bee", to="b")) == ["a"]
    assert thread.resume("ay").value == ["PLAIN", "BEE", "AY"]
    assert ran == ["plain", "PLAIN", "BEE", "AY"]


def test_a_result_that_timed_out_times_out_again(flow):
    release = threading.Event()
    slow = task(lambda: release.wait(PATIENCE))

    @flow
    def main():
        future = slow()
        try:
            got = future.result(timeout=0.01)
        except concurrent.futures.TimeoutError:
            got = "late"
        release.set()
        return got, future.result(), interrupt("go?")

    main.thread("t").run()
    assert main.thread("t").resume(1).value == ("late", True, 1)


def test_the_same_task_wins_a_race_in_every_attempt(flow, fetch, ran, on_loop):
    @flow
    async def main():
        futures = [fetch(name) for name in STARTS]
        winner = await race(*futures)
        interrupt("go?")
        return winner, [future.cancelled() for future in futures]

    on_loop(main.thread("t").arun)
    assert on_loop(main.thread("t").aresume, 1).value == ("c", [True, True, False, True])
    assert ran == ["c"]


def test_a_task_beats_a_question_in_a_sync_race(flow):
    @task
    def guess():
        return "guessed"

    @flow
    def main():
        return race(ask("what?"), guess()).result(), interrupt("go?")

    assert questions(main.thread("t").run()) == ["go?"]
    assert main.thread("t").resume(1).value == ("guessed", 1)


def test_a_race_of_questions_is_won_by_the_answered_one(flow, on_loop):
    @flow
    async def main():
        return await race(aask("a"), aask("b")), interrupt("go?")

    thread = main.thread("t")
    assert questions(on_loop(thread.arun)) == ["a", "b"]
    assert questions(on_loop(thread.aresume, "bee", to="b")) == ["go?"]
    assert on_loop(thread.aresume, 1).value == ("bee", 1)


def test_a_race_raises_what_its_winner_raised(flow):
    @task
    def fail():
        raise KeyError("first")

    @flow
    def main():
        with pytest.raises(KeyError, match="first"):
            race(ask("never"), fail()).result()
        return interrupt("go?")

    main.thread("t").run()
    assert main.thread("t").resume(1).value == 1


async def test_blocking_on_a_race_under_a_loop_is_refused(flow):
    @task
    async def soon():
        await anyio.lowlevel.checkpoint()

    @flow
    async def main():
        return race(soon()).result()

    with pytest.raises(UsageError, match="await race"):
        await main.thread("t").arun()
