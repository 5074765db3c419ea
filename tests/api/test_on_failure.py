"""`@entrypoint(on_failure=)`."""

import asyncio
import os
import signal
import sys
from functools import partial

import pytest
import trio

from flowfn import FlowError, InMemorySaver, UsageError, Worker, entrypoint, interrupt
from tests.trials.processes import Child, Log


def fail(text="no stock"):
    raise ValueError(text)


@pytest.mark.parametrize("host", ["sync", "asyncio", "trio", "worker"])
@pytest.mark.parametrize("is_async", [False, True])
def test_the_handler_gets_each_failure_once_it_is_stored(saver, host, is_async):
    seen = []

    def handler(outcome):
        stored = thread.outcome()
        assert (stored.status, stored.run_id) == ("failed", outcome.run_id)
        seen.append((outcome.thread_id, outcome.status, repr(outcome.error), outcome.labels))

    async def handler_async(outcome):
        handler(outcome)

    flow = entrypoint(fail, checkpointer=saver, on_failure=handler_async if is_async else handler)
    thread = flow.thread("t", labels={"team": "a"})
    runs = {"sync": thread.run, "asyncio": lambda: asyncio.run(thread.arun())}
    for begin in (thread.enqueue, thread.retry):
        if host == "worker":
            begin()
            Worker(flow).run(until_idle=True)
        else:
            with pytest.raises(ValueError, match="no stock"):
                runs.get(host, partial(trio.run, thread.arun))()
    assert seen == [("t", "failed", "ValueError('no stock')", {"team": "a"})] * 2
    assert threads_of_handler(saver) == []


def threads_of_handler(saver):
    return entrypoint(fail, name="fail.on_failure", checkpointer=saver).threads()


def test_no_other_ending_calls_it():
    seen = []
    flow = entrypoint(lambda: interrupt("?"), checkpointer=InMemorySaver(), on_failure=seen.append)
    for name in "ab":
        flow.thread(name).run()
    flow.thread("a").resume(1)
    flow.thread("b").cancel()
    assert seen == []


def test_a_flow_with_no_checkpointer_calls_it_too():
    seen = []
    with pytest.raises(ValueError, match="no stock") as raised:
        entrypoint(fail, on_failure=seen.append)()
    assert [outcome.error for outcome in seen] == [raised.value]


@pytest.mark.parametrize("mishap", [lambda: 1 / 0, sys.exit])
def test_a_handler_that_raises_hides_nothing_and_is_not_called_again(mishap, caplog):
    seen, saver = [], InMemorySaver()
    flow = entrypoint(fail, checkpointer=saver, on_failure=lambda o: seen.append(o) or mishap())
    for count in (1, 2):
        with pytest.raises(ValueError, match="no stock"):
            flow.thread("t").run()
        Worker(flow).run(until_idle=True)
        assert len(seen) == count
    assert "The on_failure handler of thread 't' failed" in caplog.text
    assert [outcome.status for outcome in threads_of_handler(saver)] == ["failed"]


def test_a_run_that_a_worker_sets_aside_calls_it(saver):
    seen = []
    flow = entrypoint(lambda: sys.exit(1), checkpointer=saver, on_failure=seen.append)
    flow.thread("t").enqueue()
    Worker(flow, max_crashes=2).run(until_idle=True)
    [outcome] = seen
    assert isinstance(outcome.error, FlowError)
    assert "was set aside" in outcome.summary


@pytest.mark.parametrize("handler", ["alert", lambda: None])
def test_a_handler_that_cannot_take_the_outcome_is_refused(handler):
    with pytest.raises(UsageError, match="one argument"):
        entrypoint(fail, on_failure=handler)


def open_flow(path, log, kills):
    def handler(outcome):
        log.add(outcome.summary)
        if len(log.lines()) <= kills:
            os.kill(os.getpid(), signal.SIGKILL)

    def fail_once():
        return "well" if log.lines() else fail()

    return entrypoint(fail_once, name="fail", checkpointer=path, on_failure=handler)


def work(parent, *args):
    Worker(open_flow(*args), max_crashes=2).run(until_idle=True)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["worker", "resume"])
def test_a_call_that_a_kill_cut_off_is_made_again(tmp_path, by):
    args = str(tmp_path / "runs.db"), Log(tmp_path), 1
    thread = open_flow(*args).thread("t")
    thread.enqueue()
    with Child(work, *args) as child, pytest.raises(EOFError):
        child.receive()
    assert thread.outcome().status == "failed"
    work(None, *args) if by == "worker" else thread.resume()
    assert args[1].lines() == ["ValueError: no stock"] * 2


@pytest.mark.slow
def test_a_handler_that_always_kills_its_worker_is_set_aside(tmp_path):
    args = str(tmp_path / "runs.db"), Log(tmp_path), 1000
    open_flow(*args).thread("t").enqueue()
    for _ in range(2):
        with Child(work, *args) as child, pytest.raises(EOFError):
            child.receive()
    with Child(work, *args) as child:
        child.receive()
    assert len(args[1].lines()) == 2
    assert "was set aside" in threads_of_handler(args[0])[0].summary
