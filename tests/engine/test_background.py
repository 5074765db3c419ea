"""The background threads, on which every timer depends."""

import threading

from flowfn._concurrency.signal import Wakeup
from tests.engine.support import PATIENCE


def test_a_timeout_that_runs_out_as_the_wait_begins_ends_the_wait():
    woken = []

    def wait_often():
        for number in range(10_000):
            woken.append(Wakeup().wait(1e-7 * (number % 20)))

    thread = threading.Thread(target=wait_often, daemon=True)
    thread.start()
    thread.join(6 * PATIENCE)
    assert woken == [False] * 10_000


def test_wakeups_that_come_before_a_wait_end_that_wait_alone():
    wakeup = Wakeup()
    wakeup.set()
    wakeup.set()
    assert [wakeup.wait(PATIENCE), wakeup.wait(-1)] == [True, False]
