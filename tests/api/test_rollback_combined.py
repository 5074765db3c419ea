"""`rollback()` and `on_failure` together with child runs, limits, transactions and graphs."""

import asyncio
import sqlite3
from contextlib import closing
from typing import TypedDict

import pytest
import trio

from flowfn import (
    InMemorySaver,
    Limit,
    Worker,
    current_transaction,
    entrypoint,
    interrupt,
    rollback,
    task,
)
from flowfn._engine.scope import Scope, current_scope
from flowfn._engine.undoing.guard import RollbackGuard
from flowfn.graph import START, StateGraph
from tests.api.test_rollback import Agency, Declined, from_outside
from tests.trials.processes import wait_until


@pytest.fixture
def agency():
    return Agency()


def work(*flows):
    Worker(*flows, poll_interval=0.01).run(until_idle=True)


def statuses_of_children(thread):
    return [child.status for child in thread.outcome().children]


@pytest.mark.parametrize("by_worker", [False, True])
def test_a_block_that_fails_cancels_its_children(saver, agency, by_worker):
    @entrypoint(checkpointer=saver)
    def child(thing):
        with rollback() as undo:
            undo(agency.release, agency.book(thing).result())
            interrupt("Confirm?")

    @entrypoint(checkpointer=saver)
    def referee():
        interrupt("Fail now?")
        raise Declined

    @entrypoint(checkpointer=saver)
    def parent():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            child.spawn("b")
            referee.spawn().result()

    thread = parent.thread("t")
    referee.thread(thread.run().children[1].thread_id).answer(True)
    if by_worker:
        work(parent, child, referee)
    else:
        with pytest.raises(Declined):
            thread.resume()
    assert sorted(agency.log) == ["+a", "+b", "-a", "-b"]
    # A failed one could be retried, beside the child that takes its place.
    assert statuses_of_children(thread) == ["cancelled", "cancelled"]


def test_a_child_that_is_done_as_its_block_fails_is_undone(saver, agency):
    @entrypoint(checkpointer=saver)
    def child():
        return agency.book("b").result()

    @task
    def fail_once_the_child_is_done():
        from_outside(lambda: work(child))()
        raise Declined

    @entrypoint(checkpointer=saver)
    async def parent():
        async def branch():
            undo(agency.release, await future)

        async with rollback() as undo:
            future = child.spawn()
            await asyncio.gather(branch(), fail_once_the_child_is_done())

    parent.thread("t").enqueue()
    work(parent)
    assert (parent.thread("t").outcome().status, str(agency)) == ("failed", "+b -b")


@pytest.mark.parametrize("in_task", [False, True])
def test_a_child_that_is_done_is_undone_though_its_spawn_has_parked(
    saver, agency, in_task, monkeypatch
):
    failures, scopes = [], []

    async def park_at_once(*_):
        pass

    @entrypoint(checkpointer=saver)
    def child():
        return agency.book("b").result()

    @task
    async def delegate():
        return await child.spawn()

    @task
    def fail_once_the_child_is_done():
        wait_until(lambda: scopes[-1].parked, "the spawn has parked")
        from_outside(lambda: work(child))()
        failures.append(True)
        raise Declined

    @entrypoint(checkpointer=saver)
    async def parent():
        async def branch():
            undo(agency.release, await future)

        scopes.append(current_scope.get())
        async with rollback() as undo:
            future = delegate() if in_task else child.spawn()
            await asyncio.gather(branch(), fail_once_the_child_is_done())

    monkeypatch.setattr("flowfn._children.spawning._wait", park_at_once)
    parent.thread("t").enqueue()
    work(parent)
    assert (parent.thread("t").outcome().status, str(agency)) == ("failed", "+b -b")
    assert failures == [True]


@pytest.mark.parametrize("cancelled", ["parent", "grandparent"])
def test_a_cancel_spares_the_child_of_an_undo_call(saver, agency, cancelled):
    @entrypoint(checkpointer=saver)
    def refund(thing):
        interrupt("Refund?")
        agency.release(thing).result()

    @task
    def start_refund(thing):
        refund.spawn(thing).result()

    @entrypoint(checkpointer=saver)
    def parent():
        with rollback() as undo:
            undo(start_refund, agency.book("a").result())
            raise Declined

    @entrypoint(checkpointer=saver)
    def grandparent():
        parent.spawn().result()

    thread = (parent if cancelled == "parent" else grandparent).thread("t")
    thread.run()
    thread.cancel()
    [asking] = refund.threads()
    refund.thread(asking.thread_id).answer(True)
    work(grandparent, parent, refund)
    assert ([each.status for each in parent.threads()], str(agency)) == (["cancelled"], "+a -a")


def test_a_handler_sees_the_family(saver):
    seen = []

    def handle(outcome):
        seen.append((outcome.parent, outcome.priority, [c.status for c in outcome.children]))

    @entrypoint(checkpointer=saver, on_failure=handle)
    def child():
        raise Declined

    @entrypoint(checkpointer=saver, on_failure=handle)
    def parent():
        child.spawn().result()

    with pytest.raises(Declined):
        parent.thread("t", priority=3).run()
    assert seen == [("t", 3, []), (None, 3, ["failed"])]


def test_a_cancelled_run_goes_on_undoing_without_a_quiet_time(agency, monkeypatch):
    waits = []
    end_quiet = Scope._end_quiet
    monkeypatch.setattr(Scope, "_end_quiet", lambda scope: (waits.append(scope), end_quiet(scope)))

    @task
    async def ask(question):
        return interrupt(question)

    @entrypoint(checkpointer=InMemorySaver())
    async def flow():
        async with rollback() as undo:
            undo(agency.release, await agency.book("a"))
            undo(ask, "Release?")
            await ask("Confirm?")

    thread = flow.thread("t")
    thread.run()
    thread.cancel()
    assert thread.resume().summary == "'Release?'"
    assert (thread.resume(True).status, str(agency), waits) == ("cancelled", "+a -a", [])


def test_a_cancel_does_not_start_a_step_that_waits_for_a_limit(agency):
    book = task(agency.book.fn, limit=Limit("agency", rate=1, per=3600))

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        with rollback() as undo:
            for thing in "ab":
                undo(agency.release, book(thing).result())

    thread = flow.thread("t")
    thread.enqueue()
    work(flow)
    assert thread.outcome().summary == "waiting for the limit 'agency'"
    thread.cancel()
    assert (thread.resume().status, str(agency)) == ("cancelled", "+a -a")


def test_limited_transactions_are_undone_and_start_over(saver, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.execute("CREATE TABLE entries (amount)")

        @task(transaction=tmp_path / "shop.db", limit=Limit("shop", concurrency=1))
        def enter(amount):
            current_transaction().execute("INSERT INTO entries VALUES (?)", [amount])
            return amount

        @entrypoint(checkpointer=saver)
        def flow():
            with rollback() as undo:
                undo(enter, -enter(5).result())
                if not interrupt("Confirm?"):
                    raise Declined

        thread = flow.thread("t")
        thread.run()
        with pytest.raises(Declined):
            thread.resume(False)
        thread.resume()
        thread.cancel()
        thread.resume()
        assert db.execute("SELECT amount FROM entries").fetchall() == [(5,), (-5,), (5,), (-5,)]


def test_trio_branches_with_keys_are_each_undone_once(agency):
    async def branch(thing):
        async with rollback(thing) as undo:
            undo(agency.release, await agency.book(thing))
            interrupt(thing)

    @entrypoint(checkpointer=InMemorySaver())
    async def flow():
        async with trio.open_nursery() as nursery:
            for thing in "abc":
                nursery.start_soon(branch, thing)

    thread = flow.thread("t")
    trio.run(thread.arun)
    thread.cancel()
    assert trio.run(thread.aresume).status == "cancelled"
    assert sorted(agency.log) == ["+a", "+b", "+c", "-a", "-b", "-c"]


def test_a_paused_nodes_block_stays_open_until_the_failed_run_is_cancelled(agency):
    class State(TypedDict, total=False):
        note: str

    def node_for(thing):
        def node(state):
            with rollback() as undo:
                undo(agency.release, agency.book(thing).result())
                if not interrupt(thing, key=thing):
                    raise Declined

        return node

    graph = StateGraph(State)
    for thing in "ab":
        graph.add_node(thing, node_for(thing))
        graph.add_edge(START, thing)
    thread = graph.compile(checkpointer=InMemorySaver()).thread("t")
    thread.run({})
    with pytest.raises(Declined):
        thread.resume(False, to="a")
    assert sorted(agency.log) == ["+a", "+b", "-a"]
    thread.cancel()
    assert (thread.resume().status, agency.log[3:]) == ("cancelled", ["-b"])


def test_a_cancel_undoes_a_child_that_is_the_first_step_of_its_block(saver, agency):
    @entrypoint(checkpointer=saver)
    def child():
        return agency.book("a").result()

    @entrypoint(checkpointer=saver)
    def parent():
        with rollback() as undo:
            undo(agency.release, child.spawn().result())

    thread = parent.thread("t")
    thread.enqueue()
    work(parent)
    work(child)
    thread.cancel()
    work(parent)
    assert (thread.outcome().status, str(agency)) == ("cancelled", "+a -a")


@pytest.mark.parametrize("is_quick", [False, True])
def test_a_child_that_is_spawned_just_after_a_cancel_is_stopped_or_undone(
    saver, agency, is_quick, monkeypatch
):
    """An attempt that heard of the cancel first, by a poll or by the step, would start no child."""
    monkeypatch.setattr(RollbackGuard, "poll", lambda self: None)

    @entrypoint(checkpointer=saver)
    def child():
        return agency.book("b").result()

    @entrypoint(checkpointer=saver)
    def parent():
        with rollback() as undo:
            undo(agency.release, agency.book("a").result())
            from_outside(between.pop(0))()
            with current_scope.get().attempt.lock:
                spawned = child.spawn()
            undo(agency.release, spawned.result())

    thread = parent.thread("t")
    between = [thread.cancel, lambda: is_quick and work(child)]
    thread.enqueue()
    work(parent)
    assert thread.outcome().status == "cancelled"
    assert statuses_of_children(thread) == ["done" if is_quick else "cancelled"]
    assert str(agency) == ("+a +b -b -a" if is_quick else "+a -a")
