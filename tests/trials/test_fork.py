"""A saver that a child inherits through fork(), as under a pre-forking web server."""

import multiprocessing
import sqlite3
import threading
import warnings
from contextlib import ExitStack, closing

import pytest

from flowfn import ThreadBusy, entrypoint, task
from tests.trials.processes import Child, call_in_child, open_saver, wait_until, write_lock


def fork(function, *args):
    with warnings.catch_warnings():  # Python 3.12 warns of any fork that has other threads.
        warnings.simplefilter("ignore", DeprecationWarning)
        return Child(function, *args, context=multiprocessing.get_context("fork"))


@task
def square(number):
    return number * number


def squares(count):
    return sum(future.result() for future in [square(number) for number in range(count)])


def serve(parent, flow):
    while thread_id := parent.recv():
        parent.send(flow.thread(thread_id).run(4).value)


def stored(parent, path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    flow = entrypoint(checkpointer=path)(squares)
    return {outcome.thread_id for outcome in flow.threads(status="done")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def saver(path):
    with open_saver(path) as saver:
        yield saver


@pytest.fixture
def flow(saver):
    flow = entrypoint(checkpointer=saver)(squares)
    flow.thread("before").run(4)
    return flow


def test_parent_and_children_use_one_saver_at_once(flow, path):
    with ExitStack() as stack:
        children = [stack.enter_context(fork(serve, flow)) for _ in range(3)]
        for turn in range(5):
            for child in children:
                child.send(f"{child.pid}-{turn}")
            assert flow.thread(f"parent-{turn}").run(4).value == 14
            assert [child.receive() for child in children] == [14] * 3
    assert len(call_in_child(stored, path)) == 1 + 5 * 4


def test_a_child_loses_nothing_when_its_parent_closes_the_saver(flow, saver, path):
    with fork(serve, flow) as child:
        child.send("first")
        assert child.receive() == 14
        saver.close()
        child.send("second")
        assert child.receive() == 14
    assert call_in_child(stored, path) == {"before", "first", "second"}


def hold_write_lock(parent, path):
    with write_lock(path):
        parent.send("locked")
        parent.recv()


def test_a_fork_while_another_thread_is_committing(flow, saver, path):
    writer = threading.Thread(target=flow.thread("parent").run, args=[4])
    with Child(hold_write_lock, path) as locker:
        locker.receive()
        writer.start()
        wait_until(lambda: saver._saver._leader, "the thread waits for the lock")
        with fork(serve, flow) as child:
            locker.send()
            writer.join()
            child.send("child")
            assert child.receive() == 14
    assert call_in_child(stored, path) == {"before", "parent", "child"}


def test_a_child_does_not_inherit_the_lease(saver):
    def intrude(parent):
        with pytest.raises(ThreadBusy):
            forking.thread("t").resume()
        return forking.thread("t").outcome().status

    @task
    def ask_child():
        with fork(intrude) as child:
            return child.receive()

    @entrypoint(checkpointer=saver)
    def forking():
        return ask_child().result(), square(3).result()

    assert forking.thread("t").run().value == ("running", 9)
