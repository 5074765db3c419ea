"""Workers that are signalled and killed."""

import os
import signal
import threading
import time
import warnings

import pytest

from flowfn import InMemorySaver, Worker, entrypoint, task
from flowfn._engine.scope import current_scope
from tests.trials.processes import PATIENCE, Child, Log, open_saver, wait_until


@task
def step(log, name):
    log.add("began", name)
    if name == "hang":
        threading.Event().wait()
    if name == "slow":
        wait_until(lambda: current_scope.get().attempt.draining, "the worker stops")
    if name == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "exit":
        os._exit(1)
    if name.startswith("kill once") and log.after("began").count(name) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    while name.startswith("bystander") and is_beside_a_killer(log):
        time.sleep(0.005)
    return name


def is_beside_a_killer(log):
    """A bystander stays in flight for as long as it shares its worker, and so dies with it."""
    return len(flow_on(log.path.with_name("runs.db")).threads(status="running")) > 1


def steps(log, *names):
    return [step(log, name).result() for name in names]


def flow_on(path):
    return entrypoint(checkpointer=open_saver(path, fsync=False, lease=3600))(steps)


def serve(parent, path, until_idle, options):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    Worker(flow_on(path), **options).run(until_idle)
    assert before == (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))
    return "returned"


def deaths_until_idle(path, **options):
    for deaths in range(20):
        with Child(serve, path, True, options) as child:
            try:
                child.receive()
            except EOFError:
                continue
        return deaths
    raise AssertionError("the workers keep dying")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_in_flight_and_hands_the_run_back(path, log, number):
    thread = flow_on(path).thread(1)
    thread.enqueue(log, "slow", "next")
    with Child(serve, path, False, {}) as child:
        wait_until(log.lines, "the step has begun")
        os.kill(child.pid, number)
        assert child.receive() == "returned"
    assert (thread.outcome().status, log.after("began")) == ("queued", ["slow"])
    assert thread.resume().value == log.after("began") == ["slow", "next"]


@pytest.mark.parametrize(
    ("grace", "signals"), [(0.05, [signal.SIGTERM]), (3600, [signal.SIGTERM, signal.SIGINT])]
)
def test_the_end_of_the_grace_or_a_second_signal_aborts(path, log, grace, signals):
    thread = flow_on(path).thread(1)
    thread.enqueue(log, "hang")
    with Child(serve, path, False, {"grace": grace}) as child:
        wait_until(log.lines, "the step has begun")
        for number in signals:
            os.kill(child.pid, number)
        assert child.receive() == "returned"
        assert thread.outcome().status == "queued"


@pytest.mark.parametrize("how", ["kill", "exit"])
def test_a_killer_is_set_aside_and_those_that_died_with_it_are_not(path, log, how):
    flow = flow_on(path)
    flow.thread("before").enqueue(log, "bystander 1")
    flow.thread("killer").enqueue(log, how)
    flow.thread("after").enqueue(log, "bystander 2")
    assert deaths_until_idle(path) == 5
    assert "killed its worker, or exited, 5 times" in str(flow.thread("killer").outcome().error)
    assert [each.thread_id for each in flow.threads(status="done")] == ["after", "before"]


def test_a_run_that_gets_further_between_kills_is_never_set_aside(path, log):
    names = [f"kill once {number}" for number in range(3)]
    thread = flow_on(path).thread(1)
    thread.enqueue(log, *names)
    assert deaths_until_idle(path, max_crashes=2) == 3
    assert thread.outcome().value == names


def test_a_busy_worker_makes_room_for_a_suspect_and_then_shares_again(path, log):
    flow = flow_on(path)
    flow.thread("busy").enqueue(log, "slow", "next")
    with Child(serve, path, False, {"max_crashes": 2, "poll_interval": 0.01}):
        wait_until(log.lines, "the worker is busy")
        with Child(run_suspect, path, log) as suspect, pytest.raises(EOFError):
            suspect.receive()
        wait_until(lambda: "next" in log.after("began"), "the busy run goes on")
        assert flow.thread("busy").wait(PATIENCE).value == ["slow", "next"]
        assert flow.thread("suspect").outcome().status == "running"
    assert log.after("began")[:3] == ["slow", "kill once", "kill once"]


def run_suspect(parent, path, log):
    flow_on(path).thread("suspect").run(log, "kill once", "hang")


def test_a_process_forked_under_a_worker_dies_of_sigterm():
    @entrypoint(checkpointer=InMemorySaver())
    def fork_and_terminate():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    thread = fork_and_terminate.thread("t")
    thread.enqueue()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # It forks with threads running.
        Worker(fork_and_terminate).run(until_idle=True)
    assert thread.outcome().value == -signal.SIGTERM
