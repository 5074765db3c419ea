"""A Ctrl-C may come at any moment of a step, in flowfn's own code too."""

import asyncio
import gc
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from flowfn import InMemorySaver, entrypoint, task
from flowfn._concurrency import background, locks
from flowfn._hosts.turns import Turns
from tests.trials.processes import wait_until


class CtrlC:
    """Raises where Python looks for signals: as a function begins, and after a built-in one."""

    def __init__(self, moment):
        self.left, self.place = moment, None

    def __call__(self, frame, event, _):
        if event in ("call", "c_return"):
            self.left -= 1
            if not self.left:
                self.place = f"{frame.f_code.co_name}, line {frame.f_lineno}"
                raise KeyboardInterrupt


# A Ctrl-C may well come between the making of a coroutine and its start.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_the_run_stops_and_can_continue(saver):
    ran, presses = [], []

    @task
    def step(number):
        ran.append(number)
        return number + 1

    @entrypoint(checkpointer=saver)
    def flow():
        number = step(0).result()
        sys.setprofile(presses.pop() if presses else None)
        try:
            number = step(number).result()
        finally:
            sys.setprofile(None)
        return step(number).result()

    for moment in itertools.count(1):
        presses.append(press := CtrlC(moment))
        ran.clear()
        thread = flow.thread(moment)
        try:
            thread.run()
        except KeyboardInterrupt:
            assert 2 not in ran, press.place
        assert (thread.run().value, ran.count(0), ran.count(2)) == (3, 1, 1), press.place
        if press.place is None:
            break
    assert moment > 30
    gc.collect()  # Here, where those warnings are expected.


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_write_is_committed_twice(saver):
    def send(moment):
        return lambda tables: tables.add_message("t", str(moment), None, b"", 0)

    db = saver._saver
    db.write(send(0), may_block=True).result()
    background.hold()
    try:
        for moment in itertools.count(1):
            press = CtrlC(moment)
            with suppress(KeyboardInterrupt):
                sys.setprofile(press)
                try:
                    db.write(send(moment), may_block=True)
                finally:
                    sys.setprofile(None)
            wait_until(lambda: db._leader is None, "the queue is empty")
            sent = db.read(lambda tables: tables.messages("t"), may_block=True).result()
            assert [each.topic for each in sent].count(str(moment)) <= 1, press.place
            if press.place is None:
                break
    finally:
        background.release()
    assert len(sent) > 20
    gc.collect()


@pytest.mark.parametrize("keeps_loop", [False, True])
def test_a_ctrl_c_that_costs_the_loop_a_turn_strands_no_run(monkeypatch, keeps_loop):
    count = Turns._count

    def interrupted(*_):
        monkeypatch.setattr(Turns, "_count", count)
        raise KeyboardInterrupt

    @entrypoint(checkpointer=InMemorySaver())
    async def flow():
        return await task(abs)(-1)

    monkeypatch.setattr(Turns, "_count", interrupted)
    if keeps_loop:
        loop = asyncio.new_event_loop()
        running = loop.create_task(flow.thread("t").arun())
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(running)
        assert loop.run_until_complete(running).value == 1
        loop.close()
    else:
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(flow.thread("t").arun())
        assert flow.thread("t").run().value == 1


@pytest.mark.parametrize("make", [locks.Lock, locks.RLock])
def test_a_real_signal_leaves_no_lock_held(make):
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as other:
            for _ in range(30):
                lock = make()
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                    while True:
                        with lock:
                            pass
                except KeyboardInterrupt:
                    assert other.submit(lock.acquire, blocking=False).result()
    finally:
        signal.signal(signal.SIGVTALRM, before)
