"""What keeps limits and workers quick when many runs wait."""

import sys
import time

import pytest

from flowfn import InMemorySaver, entrypoint
from flowfn._limits import desk, steps
from flowfn._limits.desk import Desk
from flowfn._worker import claiming
from tests.api.test_worker import working
from tests.limits.support import rows
from tests.limits.test_limits import HOURLY, ONE, begin, calling
from tests.trials.processes import PATIENCE, wait_until


def test_a_start_ages_from_its_arrival_though_the_database_hears_later(saver, monkeypatch):
    monkeypatch.setattr(steps, "_TIME_TO_ARRIVE", 0)
    monkeypatch.setattr(steps, "_LONGEST_UNTOLD", PATIENCE)

    def take_ten_minutes(_):
        [request] = steps._around.get()
        wait_until(lambda: request.arrived, "it has had its time to arrive")
        [line] = request.arrived
        request.arrived[line] -= 600

    began = time.time()
    calling(saver, take_ten_minutes, HOURLY)("a")
    [(_, until, *_)] = rows(saver, "starts")
    assert began + 3000 <= until <= time.time() + 3000 + 36  # It is rounded up to its slot.


def test_a_run_behind_a_waiter_lends_its_place_before_its_ticket_is_stored(door, pool, monkeypatch):
    flow = calling(saver := InMemorySaver(), door, ONE)
    free, commit = entrypoint(lambda: "free", checkpointer=saver, name="free"), Desk._commit
    begin(pool, flow, "a")
    door.wait_for("a")
    begin(pool, flow, "b")
    waiting = desk._desks[saver._saver]._waiting
    wait_until(lambda: any(each.stored.is_set for each in waiting.copy().values()), "b waits")
    monkeypatch.setattr(Desk, "_commit", lambda *args: (door("commit"), commit(*args)))
    with working(flow, free, concurrency=1):
        flow.thread("c").enqueue("c")
        door.wait_for("commit")
        free.thread("d").enqueue()
        assert free.thread("d").wait(PATIENCE / 2).value == "free"
        door.open()
        assert flow.thread("c").wait(PATIENCE).value == "c"


def test_a_worker_that_has_many_runs_still_recovers_one_that_crashes(saver, door, monkeypatch):
    monkeypatch.setattr(claiming, "_MANY_RUNNING", 1)
    exits = [sys.exit]
    flow = entrypoint(
        lambda item: door(item) if item else exits and exits.pop()(), checkpointer=saver
    )
    with working(flow):
        flow.thread("a").enqueue("a")
        door.wait_for("a")
        flow.thread("b").enqueue("b")  # The poll that finds this one sees that all is well.
        door.wait_for("b")
        with pytest.raises(SystemExit):
            flow.thread("crash").run("")
        wait_until(lambda: flow.thread("crash").outcome().status == "done", "it is recovered")
        door.open()


def test_a_write_can_go_last_in_a_shared_commit(saver):
    order, queued = [], []

    async def queue_behind(tables):
        for name in ("last", "a", "b"):

            async def note(tables, name=name):
                order.append(name)

            queued.append(saver._saver.write(note, may_block=False, last=name == "last"))

    saver._saver.write(queue_behind, may_block=True).result()
    assert all(write.block(PATIENCE) for write in queued)
    assert order == ["a", "b", "last"]
