"""Paused and sleeping runs hold no thread and no memory, and cost an idle worker little."""

import gc
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

from flowfn import Worker, entrypoint, interrupt, sleep, task
from tests.trials.processes import PATIENCE, Child, Tally, main, new_id, open_saver

ROUND = 2000


@task
def double(number):
    return 2 * number


def parked(number):
    doubled = double(number).result()
    if number % 2:
        return sleep(timedelta(days=365))
    return doubled + interrupt(f"How much more than {doubled}?")


def open_flow(checkpointer):
    return entrypoint(checkpointer=open_saver(checkpointer, fsync=False))(parked)


def resident_kb():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") // 1024


def holdings():
    gc.collect()
    return threading.active_count(), sys.getallocatedblocks(), resident_kb()


def park(parent, checkpointer, prefix, runs):
    """Report what the process holds after each round. The first round fills its caches."""
    flow, size = open_flow(checkpointer), min(ROUND, runs // 2)
    for start in range(0, runs, size):
        for number in range(start, min(start + size, runs)):
            flow.thread(f"{prefix}-{number}", labels={"trial": prefix}).enqueue(number)
        Worker(flow).run(until_idle=True)
        parent.send(holdings())


def idle(parent, checkpointer):
    def report():
        while True:
            parent.recv()
            parent.send((time.process_time(), time.monotonic(), resident_kb()))

    threading.Thread(target=report, daemon=True).start()
    Worker(open_flow(checkpointer)).run()


def check_holdings(tally, checkpointer, prefix, runs):
    with Child(park, checkpointer, prefix, runs) as child:
        first, *_, last = iter(child.receive, None)
    tally["threads left"] = last[0] - 1
    tally["more objects than after the first round"] = last[1] - first[1]
    tally["more KB than after the first round"] = last[2] - first[2]
    assert last[0] == 1, "threads are left"
    assert last[1] - first[1] < runs / 2, "objects are held for each run"


def check_idle_worker(tally, checkpointer, prefix, seconds):
    def wake(number):
        thread = open_flow(checkpointer).thread(f"{prefix}-{number}")
        thread.answer(1)
        assert thread.wait(PATIENCE).value == 2 * number + 1
        thread.start(number)  # As many stay parked as before.

    with Child(idle, checkpointer) as child:
        wake(0)  # It has started.
        child.send()
        time.sleep(seconds)
        child.send()
        (cpu, began, _), (cpu_after, ended, kb) = child.receive(), child.receive()
        wake(2)  # It was at work all along.
        os.kill(child.pid, signal.SIGTERM)
        child.receive()
    if seconds:
        share = (cpu_after - cpu) / (ended - began)
        tally["millionths of a core when idle"] = round(share * 1e6)
        tally["KB in the idle worker"] = kb
        assert share < 0.01, f"the idle worker used {share:.2%} of a core"


def parked_runs(checkpointer, folder, *, runs=100_000, idle_seconds=30):
    tally, prefix = Tally(), new_id()[:8]
    with tally.case("parking"):
        check_holdings(tally, checkpointer, prefix, runs)
    with tally.case("the idle worker"):
        check_idle_worker(tally, checkpointer, prefix, idle_seconds)
    with tally.case("afterwards"):
        for status in ("paused", "sleeping"):
            found = open_flow(checkpointer).threads(status=status, labels={"trial": prefix})
            tally[status] = len(found)
        assert (tally["paused"], tally["sleeping"]) == (runs - runs // 2, runs // 2)
    return tally


if __name__ == "__main__":
    main(parked_runs)
