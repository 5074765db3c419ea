"""A flow's `context=`."""

from contextlib import asynccontextmanager, contextmanager

import pytest

from flowfn import UsageError, entrypoint, get_runtime, interrupt, task
from tests.hosts.support import LOOPS, call


@task
def look(_):
    return get_runtime().context


def ask_between_looks():
    return [look(0).result(), interrupt("Go on?"), *look.map([1])]


def test_each_attempt_opens_a_context_and_a_pause_closes_it_cleanly(saver):
    events = []

    @contextmanager
    def connect():
        events.append("open")
        yield len(events)
        events.append("close")

    thread = entrypoint(checkpointer=saver, context=connect)(ask_between_looks).thread("t")
    thread.run()
    assert events == ["open", "close"]
    assert thread.resume("yes").value == [1, "yes", 3]
    thread.run()
    assert events == ["open", "close"] * 2


def test_the_callers_context_wins_and_is_not_stored(saver):
    flow = entrypoint(checkpointer=saver, context=lambda: "the flow's")(ask_between_looks)
    flow.thread("t", context="the caller's").run()
    assert flow.thread("t").resume(1).value == ["the caller's", 1, "the flow's"]


def test_it_stays_open_for_tasks_that_nothing_waits_for(saver):
    events = []

    @contextmanager
    def connect():
        yield
        events.append("close")

    def flow():
        task(events.append)("task")

    entrypoint(checkpointer=saver, context=connect)(flow).thread("t").run()
    assert events == ["task", "close"]


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_an_async_flow_may_have_an_async_context(saver, caller):
    events = []

    @asynccontextmanager
    async def connect():
        yield "client"
        events.append("close")

    @entrypoint(checkpointer=saver, context=connect)
    async def flow():
        return await look(0), interrupt("Go on?")

    call(caller, flow.thread("t"), "run")
    assert call(caller, flow.thread("t"), "resume", 1).value == ("client", 1)
    assert events == ["close"] * 2


def test_a_sync_flow_refuses_an_async_context(saver):
    async def connect():
        return "client"

    with pytest.raises(UsageError, match="must be sync too"):
        entrypoint(checkpointer=saver, context=connect)(ask_between_looks).thread("t").run()


@pytest.mark.parametrize("when", ["opening", "closing"])
def test_a_context_that_fails_leaves_the_run_resumable(saver, when):
    broken, ran = [when], []

    @contextmanager
    def connect():
        if "opening" in broken:
            raise ConnectionError
        yield
        if "closing" in broken:
            raise ConnectionError

    note = task(lambda n: ran.append(n))
    flow = entrypoint(checkpointer=saver, context=connect)(lambda: note(1).result())
    with pytest.raises(ConnectionError):
        flow.thread("t").run()
    broken.clear()
    assert (flow.thread("t").run().status, ran) == ("done", [1])


def test_a_context_itself_is_refused_with_the_fix():
    with pytest.raises(UsageError, match=r"thread\(id, context="):
        entrypoint(context={"key": 1})(ask_between_looks)
