import asyncio
import pickle
import threading

import anyio
import pytest

from flowfn import (
    InMemorySaver,
    ReplayMismatch,
    RunCancelled,
    RunPaused,
    SerializationError,
    UnknownThread,
    UsageError,
    check_runs,
    continue_as_new,
    entrypoint,
    interrupt,
    prune,
    race,
    receive,
    rollback,
    sleep,
    task,
)
from flowfn._model import clock as flowfn_clock
from flowfn._savers import due
from flowfn.graph import START, StateGraph
from flowfn.testing import FakeClock, check_replay, run_flow
from tests.api.test_worker import work, working
from tests.limits.support import read
from tests.trials.processes import PATIENCE, wait_until


class Family:
    """A child that doubles, asks or fails as its argument says, and the calls that it has had."""

    def __init__(self, saver):
        self.flow, self.ran, self.broken = entrypoint(checkpointer=saver), [], {"bad", "worse"}

        @task
        def double(x):
            self.ran.append(x)
            if x in self.broken:
                raise ValueError(x)
            return 2 * x

        @self.flow
        def child(x):
            return interrupt("How much?") if x == "ask" else double(x).result()

        @self.flow
        def parent(*xs):
            return [future.result() for future in [child.spawn(x) for x in xs]]

        self.child, self.parent, self.thread = child, parent, parent.thread("p")

    def statuses(self, thread=None):
        return [each.status for each in (thread or self.thread).outcome().children]

    def of(self, place, thread=None):
        return self.child.thread((thread or self.thread).outcome().children[place].thread_id)


@pytest.fixture
def family(saver):
    return Family(saver)


@pytest.fixture
def quick():
    """For what does not depend on the database."""
    return Family(InMemorySaver())


def test_a_lone_parent_executes_its_children(family):
    outcome = family.thread.run(1, 2, 1)
    assert outcome.value == [2, 4, 2]
    assert [(c.value, c.parent) for c in outcome.children] == [(2, "p"), (4, "p"), (2, "p")]
    assert outcome.parent is None
    assert sorted(family.ran) == [1, 1, 2]
    assert [c.value for c in pickle.loads(pickle.dumps(outcome)).children] == [2, 4, 2]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_children_run_at_once_on_the_callers_loop(quick, backend):
    arrived = []

    async def main():
        all_here = anyio.Event()

        @quick.flow
        async def meet(n):
            arrived.append(threading.current_thread())
            if len(arrived) == 3:
                all_here.set()
            await all_here.wait()
            return n

        @quick.flow
        async def parent():
            futures = [meet.spawn(n) for n in range(3)]
            return (
                await asyncio.gather(*futures)
                if backend == "asyncio"
                else [await f for f in futures]
            )

        return (await parent.thread("p").arun()).value

    assert anyio.run(main, backend=backend) == [0, 1, 2]
    assert arrived == [threading.current_thread()] * 3


def test_a_parent_parks_and_leaves_the_only_place_to_its_children(family):
    family.thread.enqueue(1, 2)
    work(family.parent)
    outcome = family.thread.outcome()
    assert (outcome.status, family.statuses()) == ("paused", ["queued", "queued"])
    assert f"child(x=1) on thread {outcome.children[0].thread_id}, and 1 more" in outcome.summary
    with pytest.raises(TimeoutError, match="still waiting for the child"):
        family.thread.wait(0)
    events = family.thread.watch(timeout=PATIENCE)
    assert next(e for e in events if e.kind == "status" and e.status == "paused")
    with working(family.parent, family.child, concurrency=1):
        assert family.thread.wait(PATIENCE).value == [2, 4]
    assert list(events)[-1].status == "done"


def test_a_childs_question_pauses_the_parent_which_names_that_child(family):
    outcome = family.thread.run(1, "ask")
    done, asking = outcome.children
    assert (outcome.status, done.status, asking.interrupts[0].value) == (
        "paused",
        "done",
        "How much?",
    )
    assert outcome.summary.endswith(asking.thread_id)
    assert family.thread.wait(PATIENCE).status == "paused"
    with pytest.raises(RunPaused, match="`children`"):
        _ = outcome.value
    family.of(1).answer(7)
    assert family.thread.resume().value == [2, 7]
    assert family.ran == [1]


def test_continuing_a_failed_parent_continues_its_failed_children(family):
    family.thread.enqueue("bad", "worse", 1)
    work(family.parent)
    with pytest.raises(ValueError, match="bad"):
        family.of(0).resume()
    work(family.parent)
    work(family.child)  # The second child fails when its parent has failed already.
    assert family.statuses() == ["failed", "failed", "done"]
    error = family.thread.outcome().error
    assert type(error) is ValueError
    assert family.of(0).id in error.__notes__[0]
    family.broken.clear()
    assert family.thread.resume().value == ["badbad", "worseworse", 2]
    assert sorted(map(str, family.ran)) == ["1", "bad", "bad", "worse", "worse"]


def test_a_caught_error_replays_and_its_child_stays_failed(quick):
    @quick.flow
    def parent():
        error = quick.child.spawn("bad").exception()
        return repr(error), quick.child.spawn("ask").result()

    thread = parent.thread("p")
    thread.run()
    quick.of(1, thread).answer(1)
    assert thread.resume().value == ("ValueError('bad')", 1)
    assert (quick.ran, quick.statuses(thread)) == (["bad"], ["failed", "done"])


def test_a_retry_of_the_task_around_a_spawn_continues_the_child(quick):
    @task(retry_policy=2)
    def insist():
        try:
            return quick.child.spawn("bad").result()
        except ValueError as error:
            quick.broken.clear()
            raise ConnectionError from error

    with FakeClock():
        outcome = quick.flow(lambda: insist().result()).thread("p").run()
    assert (outcome.value, len(outcome.children)) == ("badbad", 1)


def nest(family):
    @family.flow
    def level(depth):
        return level.spawn(depth - 1).result() + 1 if depth else interrupt("How deep?")

    return level


def test_cancelling_a_parent_cancels_all_below_it(family):
    level = nest(family)
    level.thread("p").run(3)
    level.thread("p").cancel()
    assert [each.status for each in level.threads()] == ["cancelled"] * 4


def test_a_resume_finds_the_grandchild_whose_question_was_answered(family):
    level = nest(family)
    outcome = level.thread("p").run(3)
    while outcome.children:
        [outcome] = outcome.children
    level.thread(outcome.thread_id).answer(10)
    with pytest.raises(TimeoutError):
        level.thread("p").wait(0)
    assert level.thread("p").resume().value == 13


def test_the_loser_of_a_race_is_cancelled_while_its_parent_goes_on(family):
    @task
    def in_a_task():
        return family.child.spawn("ask").result()

    @task
    def wait_for_losers():
        wait_until(lambda: len(family.child.threads()) == 2, "both losers are spawned")

    @family.flow
    def wins():
        wait_for_losers().result()
        return 8

    @family.flow
    def parent():
        winner = race(family.child.spawn("ask"), in_a_task(), wins.spawn()).result()
        return winner, interrupt("Go on?")

    thread = parent.thread("p")
    thread.run()
    assert sorted(family.statuses(thread)) == ["cancelled", "cancelled", "done"]
    assert thread.resume(True).value == (8, True)


def test_the_child_that_ended_first_wins_a_race_that_is_decided_later(quick):
    @quick.flow
    def parent():
        return race(*(quick.child.spawn("ask") for _ in range(3))).result()

    thread = parent.thread("p")
    with FakeClock() as clock:
        thread.run()
        for place in (1, 2, 0):
            clock.advance(60)  # So long is the head start, which a stall must not use up.
            quick.of(place, thread).resume(place)
        assert thread.resume().value == 1


def test_a_child_runs_while_its_parents_task_does(quick):
    wait = task(lambda: wait_until(lambda: quick.ran, "the child has run"), name="wait")

    @quick.flow
    def parent():
        future = quick.child.spawn(1)
        wait().result()
        return future.result()

    assert parent.thread("p").run().value == 2


@pytest.mark.parametrize(("end", "error"), [("cancel", RunCancelled), ("delete", UnknownThread)])
def test_a_child_that_is_cancelled_or_deleted_fails_its_parent_until_a_redo(family, end, error):
    family.thread.run("ask")
    first = family.of(0)
    getattr(first, end)()
    assert family.thread.outcome().status == "queued"
    with pytest.raises(error, match=f"redo..{first.id}"):
        family.thread.resume()
    family.thread.redo(first.id)
    family.thread.resume()
    family.of(-1).answer(5)
    assert family.thread.resume().value == [5]


def test_a_redo_cancels_the_child_that_it_replaces(quick):
    quick.thread.run("ask")
    quick.thread.redo("spawn")
    quick.thread.resume()
    assert quick.statuses() == ["cancelled", "paused"]


def test_parent_and_child_may_continue_as_new(family):
    @family.flow
    def countdown(n):
        return continue_as_new(n - 1) if n else "lift-off"

    @family.flow
    def parent(said):
        family.child.spawn(len(said))  # It is not waited for.
        said = [*said, countdown.spawn(2).result()]
        return said if len(said) == 2 else continue_as_new(said)

    assert parent.thread("p").run([]).value == ["lift-off"] * 2
    assert family.ran == [0, 1]


def test_a_childs_thread_is_there_at_once_and_its_arguments_are_copied(family):
    seen = []

    @family.flow
    def listener(words):
        return [*words, receive("word")]

    @family.flow
    def parent():
        future = listener.spawn(words := ["a"])
        words.clear()
        seen.append(future.thread.outcome().thread_id)
        future.thread.send("word", "b")
        return future.result(), interrupt("Go on?")

    parent.thread("p").run()
    assert parent.thread("p").resume(1).value == (["a", "b"], 1)
    assert parent.thread("p").fork("copy").resume().value == (["a", "b"], 1)
    assert len(set(seen)) == 1


def test_a_fork_keeps_finished_children_and_spawns_the_others_anew(quick):
    quick.thread.run(1, "ask")
    fork = quick.thread.fork("fork")
    [own] = fork.resume().children
    quick.child.thread(own.thread_id).answer(3)
    assert (fork.resume().value, quick.ran, quick.statuses()) == ([2, 3], [1], ["done", "paused"])
    assert quick.of(1).fork("orphan").outcome().parent is None


def test_deleting_a_parent_deletes_all_below_it(family):
    level = nest(family)
    level.thread("p").run(2)
    level.thread("p").delete()
    assert level.threads() == []


def test_a_spawn_with_other_arguments_is_a_mismatch_and_starts_nothing(quick):
    arguments = ["ask"]
    parent = quick.flow(lambda: quick.child.spawn(arguments[0]).result())
    parent.thread("p").run()
    assert [each.verdict for each in check_runs(parent)] == ["ok"]
    arguments[0] = 5
    assert [each.verdict for each in check_runs(parent)] == ["mismatch"]
    with pytest.raises(ReplayMismatch):
        parent.thread("p").resume()
    assert len(quick.child.threads()) == 1


def test_a_sleeping_child_goes_on_when_its_parent_is_resumed_in_time(quick):
    napper = entrypoint(lambda: sleep(3600), name="napper")
    thread = quick.flow(lambda: napper.spawn().result()).thread("p")
    with FakeClock() as clock:
        assert thread.run().children[0].status == "sleeping"
        clock.advance(3600)
        assert thread.resume().status == "done"


def test_a_worker_finds_a_child_that_names_no_checkpointer(quick):
    graph = StateGraph(dict).add_node("up", lambda state: {"n": state["n"] + 1})
    child = graph.add_edge(START, "up").compile()
    parent = quick.flow(lambda: child.spawn({"n": 1}).result())
    parent.thread("p", labels={"team": "a"}, priority=3).enqueue()
    work(parent, child)
    outcome = parent.thread("p").outcome()
    assert outcome.value == {"n": 2}
    assert (outcome.children[0].labels, outcome.children[0].priority) == ({"team": "a"}, 3)


def test_ctrl_c_in_a_child_stops_the_script_which_can_be_run_again(quick):
    stops = [KeyboardInterrupt]

    @quick.flow
    def child():
        if stops:
            raise stops.pop()
        return 1

    thread = quick.flow(lambda: child.spawn().result()).thread("p")
    with pytest.raises(KeyboardInterrupt):
        thread.run()
    assert thread.run().value == 1
    assert len(child.threads()) == 1


def test_a_large_parent_lets_news_gather_but_wakes_at_once_for_the_last(family):
    pad = task(abs)

    @family.flow
    def parent():
        pad.map(range(200))
        return [future.result() for future in [family.child.spawn(x) for x in (1, 2, 3)]]

    def is_due():
        saver, now = parent.checkpointer, flowfn_clock.current.now()
        return read(saver, lambda tables: due.candidates(tables, [parent.name], now, 1))

    thread = parent.thread("p")
    with FakeClock() as clock:
        thread.enqueue()
        work(parent)
        family.of(0, thread).resume()
        assert not is_due()
        assert thread.outcome().summary.endswith("and 2 more")
        clock.advance(1)
        assert is_due()
        work(parent)
        assert thread.outcome().summary.endswith("and 1 more")
        work(family.child)
        assert thread.outcome().status == "queued"


def test_bad_use_is_refused_before_anything_is_stored(quick):
    with pytest.raises(UsageError, match="outside a flow"):
        quick.child.spawn(1)
    with pytest.raises(UsageError, match="no checkpointer"):
        entrypoint(lambda: quick.child.spawn(1))()
    elsewhere = entrypoint(lambda: 1, checkpointer=InMemorySaver())

    @quick.flow
    def parent():
        with pytest.raises(UsageError, match="another checkpointer"):
            elsewhere.spawn()
        with pytest.raises(SerializationError, match=r"arguments of child\.spawn"):
            quick.child.spawn(threading.Lock())
        with pytest.raises(TypeError):
            quick.child.spawn(1, 2)

    assert parent.thread("p").run().children == ()
    assert parent.thread("p").steps() == quick.child.threads() == elsewhere.threads() == []


def test_pruning_keeps_the_children_of_an_unfinished_parent(family):
    saver = family.parent.checkpointer
    family.thread.run(1, "ask")
    assert prune(saver, older_than=0).runs == 0
    family.of(1).resume(2)
    family.thread.resume()
    assert prune(saver, older_than=0).runs == 3
    family.thread.run("ask")
    assert prune(saver, older_than=0, status="paused").threads == ("p",)
    assert [each.status for each in family.child.threads()] == ["cancelled"]


@pytest.mark.parametrize("play", [lambda *a, **k: run_flow(*a, **k).value, check_replay])
def test_the_helpers_for_tests_keep_a_family_in_memory_and_answer_its_questions(quick, play):
    assert play(nest(quick), 2, answers=[10]) == 12
    assert play(quick.parent, 1, "ask", 2, answers={"How much?": 5}) == [2, 5, 4]
    assert quick.child.threads() == []


def test_a_lone_parent_lets_the_child_that_it_cancels_roll_back(quick):
    released = []
    release = task(released.append, name="release")

    @quick.flow
    def booking():
        with rollback() as undo:
            undo(release, "seat")
            interrupt("Confirm?")

    @quick.flow
    def parent():
        return race(booking.spawn(), quick.child.spawn("ask")).result()

    thread = parent.thread("p")
    thread.run()
    quick.of(1, thread).answer(1)
    assert thread.resume().value == 1
    assert (released, quick.statuses(thread)) == (["seat"], ["cancelled", "done"])


def test_a_parent_that_is_cancelled_in_a_rollback_block_cancels_its_children_first(quick):
    seen = []
    look = task(lambda: seen.extend(quick.statuses(thread)), name="look")

    @quick.flow
    def parent():
        with rollback() as undo:
            undo(look)
            quick.child.spawn("ask").result()

    thread = parent.thread("p")
    thread.run()
    thread.cancel()
    assert (thread.resume().status, seen) == ("cancelled", ["cancelled"])
