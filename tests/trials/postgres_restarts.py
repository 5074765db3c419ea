"""Workers finish a queue of runs, while they are killed and PostgreSQL is crashed under them.

It starts a PostgreSQL of its own, so it takes no --checkpointer.
"""

import logging
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress

from flowfn import StorageError, Worker
from tests.savers import servers
from tests.trials.killed_workers import CONCURRENCY, STEPS, open_flows
from tests.trials.processes import Child, Log, Tally, main, wait_until


def serve(parent, url):
    logging.getLogger("flowfn").setLevel(logging.CRITICAL)
    flows = open_flows(url)
    while True:  # As a supervisor would, if the server is down just as the worker starts.
        with suppress(StorageError):
            Worker(*flows, concurrency=CONCURRENCY).run()
        time.sleep(0.1)


class Witness:
    """Notes how many times each step had run when the database was first seen to hold it."""

    def __init__(self, server, log):
        self._server, self._log, self.counts = server, log, {}

    def recorded(self):
        rows = self._server.sql(
            "SELECT thread, count(*) FROM flowfn_journal JOIN flowfn_runs ON id = place >> 28 "
            "WHERE kind = 2 AND step <> '' GROUP BY thread"
        )
        return {f"{thread} {place}" for thread, count in rows for place in range(count)}

    def look(self):
        executions = None
        for step in self.recorded() - self.counts.keys():
            executions = executions or Counter(self._log.after("ran"))
            self.counts[step] = executions[step]


def disturb_until_done(tally, server, log, witness, workers, seconds, kills_per_restart):
    choose, url = random.Random(0).randrange, server.url()
    unfinished = "SELECT 1 FROM flowfn_runs WHERE status IN ('queued', 'running') LIMIT 1"
    with ExitStack() as stack:
        children = [stack.enter_context(Child(serve, url)) for _ in range(workers)]
        while server.sql(unfinished):
            size = log.path.stat().st_size
            wait_until(
                lambda size=size: log.path.stat().st_size > size or not server.sql(unfinished),
                "the workers go on",
            )
            time.sleep(seconds)
            witness.look()
            if tally["kills"] % kills_per_restart == 0:
                server.crash_and_recover()
                tally["restarts"] += 1
            victim = choose(workers)
            assert children[victim].kill(), "a worker had ended by itself"
            children[victim] = stack.enter_context(Child(serve, url))
            tally["kills"] += 1
    witness.look()


def postgres_restarts(_, folder, *, runs=2000, workers=4, kill_every_ms=1000, kills_per_restart=4):
    tally, log = Tally(), Log(folder)
    with servers.Postgres(fsync=True) as server:
        flows, witness = open_flows(server.url()), Witness(server, log)
        threads = [flows[number % 2].thread(number) for number in range(runs)]
        for number, thread in enumerate(threads):
            thread.enqueue(log, number)
        with tally.case("working"):
            pace = kill_every_ms / 1000, kills_per_restart
            disturb_until_done(tally, server, log, witness, workers, *pace)
        for number, thread in enumerate(threads):
            with tally.case(f"run {number}"):
                assert thread.outcome().value == 27 * number + 5
                assert len(thread.runs()) == 1
                tally["right results"] += 1
        with tally.case("repeats"):
            check_repeats(tally, Counter(log.after("ran")), witness, server, runs)
    return tally


def check_repeats(tally, executions, witness, server, runs):
    tally["steps repeated"] = executions.total() - len(executions)
    tally["recorded steps repeated"] = sum(executions[s] > n for s, n in witness.counts.items())
    assert len(executions) == runs * STEPS
    assert not tally["recorded steps repeated"]
    # A step that ran again after its record would have left a second one.
    ends = "SELECT count(*) FROM flowfn_journal WHERE kind = 2 AND step <> ''"
    assert server.sql(ends) == [(runs * STEPS,)]
    assert tally["steps repeated"] <= tally["kills"] * CONCURRENCY, "more than were in flight"


if __name__ == "__main__":
    main(postgres_restarts)
