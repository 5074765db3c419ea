"""Workers: how fast one drains a queue, and how soon an idle one starts a run."""

import atexit
import multiprocessing
import random
import threading
import time
from contextlib import contextmanager
from functools import cache
from statistics import median
from uuid import uuid4

from benchmarks.measuring import Workload, check
from benchmarks.workloads import increment

PATIENCE = 120
DBOS_POLL = 0.01


def open_saver(url):
    from flowfn import PostgresSaver, SqliteSaver

    return PostgresSaver(url) if "://" in url else SqliteSaver(url)


def drain_with_flowfn(body, runs, url, is_over):
    from flowfn import Worker, entrypoint, task

    step = task(increment)
    with open_saver(url) as saver:
        flow = entrypoint(checkpointer=saver)(lambda n: body(lambda: step(n).result()))
        threads = [flow.thread(f"run-{number}") for number in range(runs)]
        for number, thread in enumerate(threads):
            thread.enqueue(number)
        Worker(flow).run(until_idle=True)
        return [thread.outcome().value for thread in threads]


def drain_with_dbos(body, runs, url, is_over):
    """Its queue has no bound on concurrency, which is its default."""
    from dbos import DBOS, DBOSClient

    from benchmarks.engines import on_dbos

    step = DBOS.step()(increment)
    DBOS.workflow(name="short")(lambda n: body(lambda: step(n)))
    with on_dbos.saver(url):
        client = DBOSClient(system_database_url=on_dbos.url_of(url))
        options = {"queue_name": "short", "workflow_name": "short", "app_version": "1"}
        handles = [client.enqueue(options, number) for number in range(runs)]
        DBOS.register_queue("short", polling_interval_sec=DBOS_POLL)  # Nothing runs until now.
        check(is_over.wait(PATIENCE), True)
        results = [handle.get_result(polling_interval_sec=DBOS_POLL) for handle in handles]
        client.destroy()
    return results


def drain(engine, runs, url):
    """Return the time from the start of the first run's body to the end of the last one's."""
    began, ended, is_over = [], [], threading.Event()

    def body(call_step):
        began.append(time.perf_counter())
        result = call_step()
        ended.append(time.perf_counter())
        if len(ended) == runs:
            is_over.set()
        return result

    work = {"flowfn": drain_with_flowfn, "dbos": drain_with_dbos}[engine.IMPORT]
    check(work(body, runs, str(url), is_over), list(range(1, runs + 1)))
    return 1000 * (max(ended) - min(began))


def reporting_flow(saver, pipe):
    from flowfn import entrypoint

    @entrypoint(checkpointer=saver)
    def report():
        pipe.send(time.time())

    return report


def serve_reports(url, pipe):
    from flowfn import Worker

    Worker(reporting_flow(open_saver(url), pipe)).run()


def wake_up(engine, runs, url):
    """Return the median time from a call of `enqueue` to the body's start in another process."""
    context, delays = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe()
    worker = context.Process(target=serve_reports, args=(str(url), theirs))
    with open_saver(str(url)) as saver:
        flow = reporting_flow(saver, None)
        worker.start()
        try:
            for number in range(runs + 1):  # The first waits for the worker's start.
                called = time.time()
                flow.thread(f"run-{number}").enqueue()
                check(ours.poll(PATIENCE), True)
                delays.append(1000 * (ours.recv() - called))
                time.sleep(random.uniform(0.03, 0.06))  # Until it is idle, and out of step.
        finally:
            worker.terminate()
            worker.join()
    return median(delays[1:])


@cache
def _server():
    """One for the whole process, with fsync on."""
    from tests.savers.servers import Postgres

    server = Postgres(fsync=True).__enter__()
    atexit.register(server.__exit__)
    return server


@contextmanager
def new_database(server):
    from tests.savers.servers import PASSWORD

    name = f"bench_{uuid4().hex}"
    server.sql(f"CREATE DATABASE {name}")
    try:
        yield f"postgresql://tester:{PASSWORD}@/{name}?host={server.folder}"
    finally:
        server.sql(f"DROP DATABASE {name} WITH (FORCE)")


def on_postgres(measure):
    def measure_there(engine, size, path):
        with new_database(_server()) as url:
            return measure(engine, size, url)

    return measure_there


_DRAIN = "A worker drains {size:,} short runs, "
_WAKE_UP = "From enqueue to the start in another process's idle worker, "
QUEUES = {
    "drain": Workload(_DRAIN + "SQLite", drain, scale=0.2),
    "drain-postgres": Workload(_DRAIN + "PostgreSQL", on_postgres(drain), scale=0.2),
    "wake-up": Workload(_WAKE_UP + "SQLite", wake_up, scale=0.02),
    "wake-up-postgres": Workload(_WAKE_UP + "PostgreSQL", on_postgres(wake_up), scale=0.02),
}
