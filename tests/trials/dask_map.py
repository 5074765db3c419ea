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


def square(number, log, gates):
    for first, gate in gates.items():  # So that each kill finds the map unfinished.
        if number >= first:
            wait_until(gate.exists, "the kill is over")
    log.add("ran", current_step().id)
    time.sleep(0.01)
    return number * number


def open_thread(checkpointer, thread_id, address):
    def connect():
        from distributed import Client

        return Client(address)

    step = task(square, executor=connect, retry_policy=3)

    @entrypoint(checkpointer=open_saver(checkpointer))
    def squares(size, log, gates):
        return step.map(range(size), shared={"log": log, "gates": gates})

    return squares.thread(thread_id)


def run(parent, place, *arguments):
    return open_thread(*place).run(*arguments).value


def dask_map(checkpointer, folder, *, tasks=1000, workers=2):
    from distributed import Client, LocalCluster

    tally, log = Tally(), Log(folder)
    gates = {part * tasks // 3: log.path.with_suffix(f".{part}") for part in (1, 2)}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=2, **on_localhost()) as cluster,
        Client(cluster) as client,
    ):
        place = checkpointer, new_id(), cluster.scheduler_address
        thread, victim = open_thread(*place), min(client.run(os.getpid).values())
        with Child(run, place, tasks, log, gates) as child:
            kills = [lambda: os.kill(victim, signal.SIGKILL), child.kill]
            recorded = [
                strike(thread, log, *both) for both in zip(gates.items(), kills, strict=True)
            ]
        with tally.case("kills"):
            assert thread.outcome().status == "crashed"
            assert victim not in client.run(os.getpid).values()
        with Child(run, place, tasks, log, gates) as child, tally.case("results"):
            assert child.receive() == [number * number for number in range(tasks)]
            tally["right results"] = tasks
    with tally.case("repeats"):
        lines = log.after("ran")
        executions = Counter(lines)
        tally["steps repeated"] = len(lines) - len(executions)
        assert len(executions) == tasks
        for kill, (done, since) in zip(["worker's", "flow's"], recorded, strict=True):
            tally[f"recorded at the {kill} death"] = len(done)
            assert done, "nothing had been recorded"
            assert done.isdisjoint(lines[since:]), "a recorded step ran again"
        assert tally["steps repeated"] <= 2 * IN_FLIGHT, "more than were in flight"
    return tally


def strike(thread, log, gate, kill):
    """Kill shortly before a gate. Return the steps recorded by then, and the log's length."""
    first, path = gate
    wait_until(lambda: len(log.lines()) >= first - IN_FLIGHT, "the map has come far enough")
    kill()
    done = {step.id for step in thread.steps() if step.status == "done"}
    since = len(log.lines())
    path.touch()
    return done, since


if __name__ == "__main__":
    main(dask_map)
