"""`rollback()`: what is undone, when, and what a run does afterwards."""

import asyncio
import os
import signal
import threading
from contextlib import suppress

import pytest
import trio

import flowfn
from flowfn import (
    FlowError,
    FlowWarning,
    RetryPolicy,
    TaskTimeout,
    ThreadConflict,
    UsageError,
    Worker,
    continue_as_new,
    current_step,
    entrypoint,
    interrupt,
    rollback,
    task,
)
from flowfn._lowlevel import CalledStep, running_step
from flowfn.testing import FakeClock
from tests.trials.processes import Child, Log


class Declined(Exception):
    pass


class Agency:
    """Tasks that book and release, and what they have done."""

    def __init__(self):
        self.log, self.ids, self.faults, self.hooks = [], [], {}, {}

        def act(what):
            self.hooks.pop(what, lambda: None)()
            if self.faults.get(what):
                self.faults[what] -= 1
                raise ConnectionError(what)
            self.log.append(what)
            self.ids.append(current_step().id)

        def book(thing):
            act(f"+{thing}")
            return thing

        self.book = task(book, name="book")
        self.release = task(lambda thing: act(f"-{thing}"), name="release")

    def __str__(self):
        return " ".join(self.log)


@pytest.fixture
def agency():
    return Agency()


class Trip:
    """A flow that books a and b, asks, and books c, and its thread under one host."""

    def __init__(self, host, saver, agency):
        def trip():
            with rollback() as undo:
                for thing in "ab":
                    undo(agency.release, agency.book(thing).result())
                if not interrupt("Confirm?"):
                    raise Declined
                undo(agency.release, agency.book("c").result())
            return "booked"

        async def trip_async():
            async with rollback() as undo:
                for thing in "ab":
                    undo(agency.release, await agency.book(thing))
                if not interrupt("Confirm?"):
                    raise Declined
                undo(agency.release, await agency.book("c"))
            return "booked"

        self.host = host
        self.flow = entrypoint(trip if host == "sync" else trip_async, checkpointer=saver)
        self.thread = self.flow.thread("t")

    def run(self):
        return self._do("run")

    def resume(self, *answer):
        return self._do("resume", *answer)

    def _do(self, name, *args):
        if self.host == "trio":
            return trio.run(getattr(self.thread, f"a{name}"), *args)
        return getattr(self.thread, name)(*args)


@pytest.fixture(params=["sync", "asyncio", "trio"])
def trip(request, saver, agency):
    return Trip(request.param, saver, agency)


def thread_of(body, **options):
    return entrypoint(body, checkpointer=flowfn.InMemorySaver(), **options).thread("t")


def from_outside(call):
    """Make the call as another program would, and not as a step."""

    def hook():
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    return hook


def ctrl_c():
    raise KeyboardInterrupt


def test_a_pause_undoes_nothing_and_nor_does_success(trip, agency):
    assert trip.run().status == "paused"
    assert trip.resume(True).value == "booked"
    assert str(agency) == "+a +b +c"


def test_an_exception_undoes_in_reverse_and_a_continued_run_books_anew(trip, agency):
    trip.run()
    with pytest.raises(Declined):
        trip.resume(False)
    assert str(agency) == "+a +b -b -a"
    assert [step.name for step in trip.thread.steps()][-3:] == ["undo", "release", "release"]
    assert trip.resume().status == "paused"
    assert trip.resume(True).value == "booked"
    assert str(agency) == "+a +b -b -a +a +b +c"
    assert len(set(agency.ids)) == 7


def test_a_failed_undo_stops_no_other_and_is_made_again_before_the_block_starts_over(trip, agency):
    agency.faults = {"+c": 1, "-b": 1}
    trip.run()
    with pytest.raises(ConnectionError, match=r"\+c") as raised:
        trip.resume(True)
    assert "release(thing='b') failed with ConnectionError" in raised.value.__notes__[0]
    assert str(agency) == "+a +b -a"
    assert [s.args for s in trip.thread.steps() if s.name == "release" and s.status == "failed"]
    with pytest.raises(FlowError, match="cannot go on"):
        trip.resume()
    assert str(agency) == "+a +b -a -b"
    assert trip.resume().status == "paused"
    assert str(agency) == "+a +b -a -b +a +b"


def test_a_parked_run_that_is_cancelled_is_continued_only_to_undo(trip, agency):
    trip.run()
    trip.thread.answer(True)
    for _ in range(2):
        outcome = trip.thread.cancel()
        assert (outcome.status, outcome.summary) == ("queued", "cancelled, and yet to roll back")
    assert trip.resume().status == "cancelled"
    assert str(agency) == "+a +b -b -a"


@pytest.mark.parametrize(
    ("during", "expected"), [("+a", "+a -a"), ("+b", "+a +b -b -a"), ("+c", "+a +b +c -c -b -a")]
)
def test_a_step_in_flight_at_a_cancel_ends_and_is_undone(trip, agency, during, expected):
    agency.hooks[during] = from_outside(trip.thread.cancel)
    outcome = trip.run()
    assert (trip.resume(True) if during == "+c" else outcome).status == "cancelled"
    assert str(agency) == expected


def test_a_step_in_flight_at_a_crash_runs_again_to_be_undone(trip, agency):
    agency.hooks["+b"] = ctrl_c
    with pytest.raises(KeyboardInterrupt):
        trip.run()
    assert str(agency) == "+a"
    trip.thread.cancel()
    Worker(trip.flow).run(until_idle=True)
    assert (trip.thread.outcome().status, str(agency)) == ("cancelled", "+a +b -b -a")


def test_an_operator_gives_up_and_the_next_run_waits_until_then(saver, agency):
    trip = Trip("sync", saver, agency)
    trip.run()
    trip.thread.enqueue()
    trip.thread.cancel()
    assert trip.thread.outcome().run_id == trip.thread.runs()[0].run_id
    assert trip.thread.cancel(rollback=False).status == "cancelled"
    Worker(trip.flow).run(until_idle=True)
    assert str(agency) == "+a +b +a +b"


def test_a_cancelled_run_says_which_undo_failed(saver, agency):
    trip, agency.faults = Trip("sync", saver, agency), {"-b": 1}
    trip.run()
    trip.thread.cancel()
    outcome = trip.resume()
    assert (outcome.status, outcome.summary) == (
        "cancelled",
        "rollback incomplete: release() failed",
    )
    assert str(agency) == "+a +b -a"


def test_start_rolls_back_the_run_that_it_cancels(saver, agency):
    trip = Trip("sync", saver, agency)
    trip.run()
    assert trip.flow.thread("t", if_unfinished="cancel").start().status == "paused"
    assert str(agency) == "+a +b -b -a +a +b"
    assert [run.status for run in trip.thread.runs()] == ["cancelled", "paused"]


def test_a_deadline_rolls_back(saver, agency):
    with FakeClock() as clock:
        trip = Trip("sync", saver, agency)
        trip.flow.thread("t", deadline=60).run()
        clock.advance(61)
        Worker(trip.flow).run(until_idle=True)
    assert "its deadline passed" in trip.thread.outcome().summary
    assert (trip.thread.outcome().status, str(agency)) == ("cancelled", "+a +b -b -a")


def test_a_cancel_with_no_calls_pending_is_at_once(agency):
    def flow():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
        with rollback():
            interrupt("More?")

    thread = thread_of(flow)
    thread.run()
    assert (thread.cancel().status, str(agency)) == ("cancelled", "+a")


def test_a_cancel_undoes_the_open_blocks_at_any_depth_but_not_those_that_ended(agency):
    @task
    def inner():
        with rollback() as undo:
            undo(agency.release, agency.book("c").result())
            interrupt("Confirm?")

    def flow():
        with rollback() as outer:
            outer(agency.release, agency.book("a").result())
            with rollback() as undo:
                undo(agency.release, agency.book("b").result())
            try:
                inner().result()
            finally:
                agency.book("d").result()

    thread = thread_of(flow)
    thread.run()
    thread.cancel()
    assert (thread.resume().status, str(agency)) == ("cancelled", "+a +b +c -c -a")


@pytest.mark.parametrize("is_async", [False, True])
def test_an_undo_may_ask_and_the_earlier_ones_wait_for_it(agency, is_async):
    ask = task(lambda: agency.log.append(interrupt("Refund?")), name="ask")

    def flow():
        with rollback() as outer:
            outer(agency.release, agency.book("a").result())
            with rollback() as undo:
                undo(ask)
                interrupt("Confirm?")

    async def flow_async():
        async with rollback() as outer:
            outer(agency.release, await agency.book("a"))
            async with rollback() as undo:
                undo(ask)
                interrupt("Confirm?")

    body, saver = flow_async if is_async else flow, flowfn.InMemorySaver()
    thread = entrypoint(body, checkpointer=saver, quiet_seconds=0.05).thread(
        "t", if_unfinished="cancel"
    )
    thread.run()
    thread.cancel()
    assert [each.value for each in thread.resume().interrupts] == ["Refund?"]
    assert thread.cancel().status == "paused"
    with pytest.raises(ThreadConflict, match="its last is cancelled"):
        thread.start()
    assert (thread.resume("yes").status, str(agency)) == ("cancelled", "+a yes -a")


def test_a_long_retry_wait_of_an_undo_parks_the_run(agency):
    policy = RetryPolicy(initial_interval=100, jitter=False)
    release = task(agency.release.fn, name="release", retry_policy=policy)

    @entrypoint(checkpointer=flowfn.InMemorySaver())
    def flow():
        with rollback() as undo:
            undo(release, agency.book("a").result())
            raise Declined

    agency.faults["-a"] = 1
    with FakeClock() as clock:
        flow.thread("t").enqueue()
        Worker(flow).run(until_idle=True)
        assert flow.thread("t").outcome().status == "sleeping"
        clock.advance(101)
        Worker(flow).run(until_idle=True)
    assert isinstance(flow.thread("t").outcome().error, Declined)
    assert str(agency) == "+a -a"


@pytest.mark.parametrize("checkpointer", [None, flowfn.InMemorySaver])
def test_each_try_of_a_task_books_anew(agency, checkpointer):
    @task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def both():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            agency.book("b").result()

    agency.faults["+b"] = 2
    entrypoint(lambda: both().result(), checkpointer=checkpointer and checkpointer())()
    assert str(agency) == "+a -a +a -a +a +b"


def test_a_failure_that_the_flow_has_handled_replays_until_it_is_redone(agency):
    def flow():
        try:
            with rollback() as undo:
                undo(agency.release, agency.book("a").result())
                agency.book("b").result()
        except ConnectionError:
            agency.book("c").result()
        return interrupt("Done?")

    agency.faults["+b"], thread = 1, thread_of(flow)
    thread.run()
    assert (thread.resume().status, str(agency)) == ("paused", "+a -a +c")
    thread.redo(failed=True)
    thread.resume()
    assert (thread.resume(1).value, str(agency)) == (1, "+a -a +c +a +b")


def test_a_block_that_was_undone_does_not_go_on_when_the_cause_is_gone(agency):
    def flow():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            undo(agency.release, agency.book("b").result())
            if not agency.log.count("-b"):
                raise Declined

    agency.hooks["-a"], thread = ctrl_c, thread_of(flow)
    with pytest.raises(KeyboardInterrupt):
        thread.run()
    with pytest.raises(FlowError, match="cannot go on"):
        thread.run()
    assert str(agency) == "+a +b -b -a"


def test_a_fork_of_a_run_that_rolled_back_books_anew(agency):
    trip = Trip("sync", flowfn.InMemorySaver(), agency)
    trip.run()
    with pytest.raises(Declined):
        trip.resume(False)
    trip.thread.fork("u").resume()
    assert str(agency) == "+a +b -b -a +a +b"


def test_a_booking_from_before_a_block_that_starts_over_is_a_doubt(agency):
    def flow():
        seat = agency.book("a").result()
        with rollback() as undo:
            undo(agency.release, seat)
            agency.book("b").result()

    agency.faults["+b"], thread = 1, thread_of(flow)
    with pytest.raises(ConnectionError):
        thread.run()
    with pytest.warns(FlowWarning, match="What was made before the block is not made again"):
        thread.run()


def test_a_branch_in_flight_adds_its_call_before_the_block_rolls_back(agency):
    begun, failed = threading.Event(), threading.Event()

    async def flow():
        async def book(thing):
            undo(agency.release, await agency.book(thing))
            await agency.book("more")

        async with rollback() as undo:
            try:
                await asyncio.gather(book("a"), book("b"))
            finally:
                failed.set()

    agency.faults["+a"] = 1
    agency.hooks = {"+a": begun.wait, "+b": lambda: (begun.set(), failed.wait())}
    with pytest.raises(ConnectionError):
        thread_of(flow).run()
    assert str(agency) == "+b -b"


def test_a_step_that_has_not_begun_when_its_block_fails_leaves_nothing(agency):
    async def flow():
        async def book(thing):
            undo(agency.release, await agency.book(thing))

        async with rollback() as undo:
            booking = asyncio.ensure_future(book("a"))
            booking.add_done_callback(lambda it: it.cancelled() or it.exception())
            await asyncio.sleep(0)
            raise Declined

    with pytest.raises(Declined):
        thread_of(flow).run()
    assert str(agency) in ("", "+a -a")


def test_the_block_of_a_branch_whose_flow_fails_is_rolled_back(agency):
    async def flow():
        booked = asyncio.Event()

        async def branch():
            async with rollback() as undo:
                undo(agency.release, await agency.book("a"))
                booked.set()
                await asyncio.Event().wait()

        running = asyncio.ensure_future(branch())
        await booked.wait()
        raise Declined(running.done())

    with pytest.raises(Declined):
        thread_of(flow).run()
    assert str(agency) == "+a -a"


@pytest.mark.parametrize("is_task", [False, True])
def test_a_task_or_a_branch_that_is_cancelled_rolls_back(agency, is_task):
    async def flow():
        booked = asyncio.Event()

        async def hold():
            async with rollback() as undo:
                undo(agency.release, await agency.book("a"))
                booked.set()
                await asyncio.Event().wait()

        holding = task(hold)() if is_task else asyncio.ensure_future(hold())
        await booked.wait()
        holding.cancel()
        with suppress(asyncio.CancelledError):
            await holding

    assert (thread_of(flow).run().status, str(agency)) == ("done", "+a -a")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("has_paused_again", [False, True])
def test_a_paused_task_that_is_cancelled_rolls_back(agency, is_async, crashes, has_paused_again):
    def hold():
        with rollback() as undo:
            for thing in "ab":
                undo(agency.release, agency.book(thing).result())
            interrupt("Confirm?")

    async def hold_async():
        async with rollback() as undo:
            for thing in "ab":
                undo(agency.release, await agency.book(thing))
            interrupt("Confirm?")

    def flow():
        holding = task(hold_async if is_async else hold)()
        interrupt("Give up?", key="up")
        if has_paused_again and not paused.is_set():
            CalledStep.of(holding).on_end(paused.set)
            assert paused.wait(60)
        holding.cancel()
        return interrupt("Done?")

    thread, paused = thread_of(flow, quiet_seconds=0.05), threading.Event()
    thread.run()
    thread.answer(True, to="up")
    if crashes:
        agency.hooks["-a"] = ctrl_c
        with pytest.raises(KeyboardInterrupt):
            thread.resume()
    thread.resume()
    assert (thread.resume(1).value, str(agency), thread.doubts()) == (1, "+a +b -b -a", [])


def test_a_failure_in_replay_does_not_undo_half_of_a_block(agency):
    is_broken = False

    def flow():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            assert not is_broken
            undo(agency.release, agency.book("b").result())
            interrupt("Confirm?")

    thread = thread_of(flow)
    thread.run()
    is_broken = True
    with pytest.raises(AssertionError) as raised:
        thread.resume()
    assert "nothing was rolled back" in raised.value.__notes__[0]
    is_broken = False
    thread.cancel()
    assert (thread.resume().status, str(agency)) == ("cancelled", "+a +b -b -a")


def test_a_failure_in_replay_does_not_forget_a_step_in_flight(agency):
    is_broken = False

    def flow():
        with rollback() as undo:
            assert not is_broken
            undo(agency.release, agency.book("a").result())

    agency.hooks["+a"], thread = ctrl_c, thread_of(flow)
    with pytest.raises(KeyboardInterrupt):
        thread.run()
    is_broken = True
    with pytest.raises(AssertionError):
        thread.resume()
    is_broken = False
    thread.cancel()
    assert (thread.resume().status, str(agency)) == ("cancelled", "+a -a")


def test_a_task_that_times_out_rolls_back_though_its_body_hangs(agency):
    hang = threading.Event()

    @task(timeout=3600)
    def hold():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            running_step().time_out()  # As its timer would.
            hang.wait()

    try:
        with pytest.raises(TaskTimeout):
            thread_of(lambda: hold().result()).run()
        assert str(agency) == "+a -a"
    finally:
        hang.set()


def test_continue_as_new_is_refused_in_a_block_and_a_cancel_still_undoes(agency):
    def flow():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            continue_as_new()

    thread = thread_of(flow)
    with pytest.raises(UsageError, match="Call it after the block"):
        thread.run()
    thread.cancel()
    assert (thread.resume().status, str(agency)) == ("cancelled", "+a -a")


def test_a_cancelled_run_that_no_longer_reaches_its_block_fails(agency):
    is_broken = False

    def flow():
        assert not is_broken
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            interrupt("Confirm?")

    thread = thread_of(flow)
    thread.run()
    thread.cancel()
    is_broken = True
    with pytest.raises(FlowError, match="did not reach that block"):
        thread.resume()
    is_broken = False
    assert (thread.resume().status, str(agency)) == ("cancelled", "+a -a")


@pytest.mark.parametrize("child_is_done", [False, True])
def test_a_cancelled_parent_and_its_child_both_roll_back(saver, agency, child_is_done):
    @entrypoint(checkpointer=saver)
    def child():
        with rollback() as undo:
            undo(agency.release, agency.book("b").result())
            interrupt("Confirm?")
        return "b"

    @entrypoint(checkpointer=saver)
    def parent():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            undo(agency.release, child.spawn().result())

    parent.thread("t").run()
    [spawned] = (child.thread(each.thread_id) for each in child.threads())
    if child_is_done:
        spawned.resume(True)
    parent.thread("t").cancel()
    Worker(parent, child).run(until_idle=True)
    assert (parent.thread("t").outcome().status, str(agency)) == ("cancelled", "+a +b -b -a")


def test_a_cancel_ends_a_wait_in_place(agency):
    def flow():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            waiting = task(flowfn.sleep)(25)
            agency.book("b").result()
            waiting.result()

    thread = thread_of(flow)
    agency.hooks["+b"] = from_outside(thread.cancel)
    assert (thread.run().status, str(agency)) == ("cancelled", "+a +b -a")
    assert "done" not in [step.status for step in thread.steps() if step.name == "sleep"]


def test_a_cancel_asks_about_an_at_most_once_step_that_was_cut_off(agency):
    book = task(agency.book.fn, at_most_once=True)

    def flow():
        with rollback() as undo:
            for thing in "ab":
                undo(agency.release, book(thing).result(timeout=3600))

    agency.hooks["+b"], thread = ctrl_c, thread_of(flow)
    with pytest.raises(KeyboardInterrupt):
        thread.run()
    thread.cancel()
    assert (thread.resume().status, str(agency)) == ("paused", "+a")
    assert (thread.resume({"result": "b"}).status, str(agency)) == ("cancelled", "+a -b -a")


def test_the_work_of_a_thread_pool_shares_a_block(agency):
    def flow():
        with rollback() as undo, flowfn.ThreadPoolExecutor(1) as pool:
            list(pool.map(lambda thing: undo(agency.release, agency.book(thing).result()), "ab"))
            interrupt("Confirm?")

    thread = thread_of(flow)
    thread.run()
    thread.cancel()
    assert (thread.resume().status, sorted(agency.log)) == ("cancelled", ["+a", "+b", "-a", "-b"])


def test_a_shutdown_undoes_nothing(saver, agency):
    trip = Trip("sync", saver, agency)
    worker = Worker(trip.flow)
    agency.hooks["+a"] = worker.stop
    trip.thread.enqueue()
    worker.run()
    assert (trip.resume().status, str(agency)) == ("paused", "+a +b")


def test_misuse_is_refused(agency):
    def flow():
        with rollback() as undo:
            with pytest.raises(UsageError, match="under @task"):
                undo(print, "a")
            with pytest.raises(UsageError, match="wrong arguments"):
                undo(agency.release)
            with pytest.raises(UsageError, match="does not run in a replay"):
                task(lambda: undo(agency.release, "a"))().result()
        with pytest.raises(UsageError, match="outside its"):
            undo(agency.release, "a")

    async def flow_async():
        with pytest.raises(UsageError, match="async with"), rollback():
            pass

    entrypoint(flow)()
    asyncio.run(entrypoint(flow_async)())
    with pytest.raises(UsageError, match="outside a flow"), rollback():
        pass


@task
def note(log, what):
    if what == "-a" and "killed" not in log.lines():
        log.add("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    log.add(what)


def noting(log):
    with rollback() as undo:
        for thing in "ab":
            note(log, f"+{thing}").result()
            undo(note, log, f"-{thing}")
        interrupt("Confirm?")


def resume_noting(parent, path):
    entrypoint(noting, checkpointer=path).thread("t").resume()


@pytest.mark.slow
def test_a_kill_in_the_middle_of_undoing_repeats_no_finished_call(tmp_path):
    log, path = Log(tmp_path), str(tmp_path / "runs.db")
    thread = entrypoint(noting, checkpointer=path).thread("t")
    thread.run(log)
    thread.cancel()
    with Child(resume_noting, path) as child, pytest.raises(EOFError):
        child.receive()
    assert thread.resume().status == "cancelled"
    assert log.lines() == ["+a", "+b", "-b", "killed", "-a"]
