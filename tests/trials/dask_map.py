"""A map on Dask loses a worker and then its own process, and repeats only what was in flight."""

import logging
import os
import signal
import time
from collections import Counter

from flowfn import current_step, entrypoint, task
from tests.trials.processes import Child, Log, Tally, main, new_id, open_saver, wait_until

IN_FLIGHT = 32  # The default of a map on a small cluster.


def on_localhost(**scheduler):
    """A cluster's options. Even with no dashboard, Dask would serve HTTP on every interface."""
    return {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", **scheduler},
        "silence_logs": logging.CRITICAL,
    }


def square(number, last, log, gate):
    if number == last:  # So that the kills find the map unfinished.
        wait_until(gate.exists, "the kills are over")
    log.add("ran", current_step().id)
    time.sleep(0.01)
    return number * number


def open_thread(checkpointer, thread_id, address):
    def connect():
        from distributed import Client

        return Client(address)

    step = task(square, executor=connect, retry_policy=3)

    @entrypoint(checkpointer=open_saver(checkpointer))
    def squares(size, log, gate):
        return step.map(range(size), shared={"last": size - 1, "log": log, "gate": gate})

    return squares.thread(thread_id)


def run(parent, place, *arguments):
    return open_thread(*place).run(*arguments).value


def dask_map(checkpointer, folder, *, tasks=1000, workers=2):
    from distributed import Client, LocalCluster

    tally, log = Tally(), Log(folder)
    gate = log.path.with_suffix(".gate")
    with (
        LocalCluster(n_workers=workers, threads_per_worker=2, **on_localhost()) as cluster,
        Client(cluster) as client,
    ):
        place = checkpointer, new_id(), cluster.scheduler_address
        thread, victim = open_thread(*place), min(client.run(os.getpid).values())
        with Child(run, place, tasks, log, gate) as child:
            wait_for_lines(log, tasks // 4)
            before_worker = recorded_steps(thread, log)
            # Dask is told to forget a result in the background, but ahead of later submissions.
            wait_for_lines(log, min(before_worker[1] + IN_FLIGHT + 1, tasks // 2))
            os.kill(victim, signal.SIGKILL)
            wait_for_lines(log, 3 * tasks // 4)
            child.kill()
            recorded = [before_worker, recorded_steps(thread, log)]
        gate.touch()
        with tally.case("kills"):
            assert thread.outcome().status == "crashed"
            assert victim not in client.run(os.getpid).values()
        with Child(run, place, tasks, log, gate) as child, tally.case("results"):
            assert child.receive() == [number * number for number in range(tasks)]
            tally["right results"] = tasks
    with tally.case("repeats"):
        lines = log.after("ran")
        executions = Counter(lines)
        tally["steps repeated"] = len(lines) - len(executions)
        assert len(executions) == tasks
        for kill, (done, since) in zip(["worker's", "flow's"], recorded, strict=True):
            tally[f"recorded before the {kill} death"] = len(done)
            assert done, "nothing had been recorded"
            assert done.isdisjoint(lines[since:]), "a recorded step ran again"
        assert tally["steps repeated"] <= 2 * IN_FLIGHT, "more than were in flight"
    return tally


def wait_for_lines(log, count):
    wait_until(lambda: len(log.lines()) >= count, f"{count} steps have run")


def recorded_steps(thread, log):
    """Their ids, and the log's length by then."""
    return {step.id for step in thread.steps() if step.status == "done"}, len(log.lines())


if __name__ == "__main__":
    main(dask_map)
