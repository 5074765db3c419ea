"""Runs that come in quick succession share the background threads."""

import gc
import os
import threading
import weakref

import pytest

from flowfn import InMemorySaver, entrypoint, task
from flowfn._concurrency import background


class Thing:
    pass


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "flowfn"}


@pytest.fixture
def lingering(monkeypatch):
    """The threads linger until the test ends, however slow the machine is."""
    monkeypatch.setattr(background, "_SOON", float("inf"))
    monkeypatch.setattr(background, "_BRIEF", float("inf"))
    monkeypatch.setattr(background, "_LINGER", 600)
    flow = entrypoint(lambda: None, checkpointer=InMemorySaver())
    for _ in range(background._STREAK + 2):
        flow.thread("t").start()
    yield our_threads()
    background._stop_lingering()


def test_the_next_run_starts_no_thread(lingering):
    seen = []
    entrypoint(lambda: seen.append(our_threads()), checkpointer=InMemorySaver()).thread("t").run()
    assert len(lingering) == 1
    assert seen == [lingering]


def test_they_end_by_themselves(lingering, monkeypatch):
    monkeypatch.setattr(background, "_LINGER", 0.001)
    entrypoint(lambda: None, checkpointer=InMemorySaver()).thread("t").run()
    for thread in lingering:
        thread.join(10)
    assert lingering
    assert not our_threads()


def test_they_end_at_once_after_a_long_user(lingering, monkeypatch):
    monkeypatch.setattr(background, "_BRIEF", 0)
    entrypoint(lambda: None, checkpointer=InMemorySaver()).thread("t").run()
    assert lingering
    assert not our_threads()


def test_steps_still_run_side_by_side(lingering):
    meet = task(threading.Barrier(2, timeout=10).wait)
    flow = entrypoint(lambda: sorted(each.result() for each in [meet(), meet()]))
    assert flow.thread("t").run().value == [0, 1]


def test_they_keep_no_value_alive(lingering):
    thing = Thing()
    left = weakref.ref(thing)
    entrypoint(lambda given: task(id)(given).result()).thread("t").run(thing)
    del thing
    gc.collect()
    assert left() is None


def test_they_end_before_a_fork(lingering):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    assert lingering
    assert not our_threads()
