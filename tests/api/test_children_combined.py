"""Child runs together with limits, workers' places and agents."""

import threading

import pytest

from flowfn import (
    InterruptClosed,
    Limit,
    UsageError,
    Worker,
    entrypoint,
    interrupt,
    race,
    sleep,
    task,
)
from flowfn._children import spawning
from flowfn._concurrency.signal import Signal
from flowfn._runs import family
from flowfn.agents import ScriptedModel, create_agent
from flowfn.testing import FakeClock


@pytest.fixture
def flow(saver):
    return entrypoint(checkpointer=saver)


def test_a_task_that_waits_for_a_child_gives_up_the_place_that_the_child_needs(flow):
    one = Limit("one", concurrency=1)

    @task(limit=one)
    def inner(n):
        return n

    @flow
    def child(n):
        return inner(n).result()

    @task(limit=one)
    def outer(n):
        return child.spawn(n).result()

    @flow
    def parent():
        return list(outer.map(range(3)))

    assert parent.thread("p", deadline=60).run().value == [0, 1, 2]


def test_a_child_that_could_never_start_is_not_stored(saver, flow):
    def open_parent(most):
        limit = Limit("few", concurrency=most, cost=lambda n: n)

        @entrypoint(checkpointer=saver, limit=limit)
        def child(n):
            return n

        @flow
        def parent(n):
            return child.spawn(n).result(), interrupt("Go on?")

        return parent

    thread = open_parent(2).thread("costly")
    with pytest.raises(UsageError, match="could never start"):
        thread.run(3)
    assert thread.outcome().children == ()
    assert open_parent(3).thread("costly").resume().status == "paused"
    # A child that has run is replayed, whatever the limit is now.
    assert open_parent(2).thread("costly").resume(True).value == (3, True)


def test_a_parent_that_races_a_child_with_a_timer_lends_it_its_place(flow):
    @flow
    def child():
        return "child"

    @task
    def timer():
        sleep(25)  # Too short to park the run.
        return "timer"

    @flow
    def parent():
        return race(child.spawn(), timer()).result()

    parent.thread("p").enqueue()
    Worker(parent, child, concurrency=1).run(until_idle=True)
    assert parent.thread("p").outcome().value == "child"


def test_a_worker_is_not_idle_while_a_parent_lets_results_gather(flow, monkeypatch):
    monkeypatch.setattr(family, "_DELAY_PER_RECORD", 1000)

    @flow
    def child(n):
        return n or interrupt("How many?")

    @flow
    def parent():
        return race(child.spawn(0), child.spawn(1)).result()

    with FakeClock():
        parent.thread("p").enqueue()
        Worker(parent).run(until_idle=True)
        Worker(parent, child).run(until_idle=True)
    assert parent.thread("p").outcome().value == 1


def test_an_agent_is_a_child_that_is_answered_on_its_own_thread(saver, flow):
    def price(item: str) -> int:
        """Look up a price."""
        return interrupt(f"What does the {item} cost?")

    model = ScriptedModel([("price", {"item": "lamp"}), "It costs 40."])
    agent = create_agent(model, [price], checkpointer=saver)

    @flow
    def parent():
        return [each.text for each in agent.spawn({"messages": "Lamp?"}).result()["messages"]]

    [asking] = parent.thread("p").run().children
    with pytest.raises(InterruptClosed, match="answer on the child's own thread"):
        parent.thread("p").resume(40)
    agent.thread(asking.thread_id).answer(40)
    assert parent.thread("p").resume().value == ["Lamp?", "", "40", "It costs 40."]


def test_a_parent_parks_at_once_after_a_burst_of_children(flow, monkeypatch):
    lingers, wait, all_wait = [], spawning._wait, threading.Event()
    all_came = Signal()

    async def note(running, sighting, linger):
        lingers.append(linger / spawning._LINGER_PER_CALL)
        if len(lingers) == 50:
            all_came.set()
            all_wait.set()
        await running.host.wait(all_came)  # It is one burst, however slow the machine is.
        return await wait(running, sighting, linger)

    monkeypatch.setattr(spawning, "_wait", note)

    @flow
    def child(n):
        assert all_wait.wait(30)  # One that has ended rightly makes the later calls linger.
        return n

    @flow
    def parent():
        return [future.result() for future in [child.spawn(n) for n in range(50)]]

    parent.thread("p").enqueue()
    Worker(parent).run(until_idle=True)
    assert len(lingers) == 50
    assert max(lingers) < 5
