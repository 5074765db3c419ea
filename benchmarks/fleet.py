"""Find the ceiling of a fleet on one PostgreSQL, and whether NOTIFY makes commits take turns."""

import argparse
import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

import psutil
import psycopg

from benchmarks.__main__ import positive
from benchmarks.measuring import check
from benchmarks.queues import PATIENCE, new_database
from benchmarks.report import line, show
from flowfn import PostgresSaver, Worker, entrypoint, task
from flowfn._savers.postgres.dialect import channel, dialect_of
from tests.savers import servers

FLEETS = (1, 2, 4)
PRODUCERS = 4
SLOW_FLUSH_MS = 5
SAMPLE_SECONDS = 0.02

# What each session of the database waits for. A session that is idle waits for its client.
WAITS = """
    SELECT CASE
        WHEN wait_event_type = 'Lock' AND wait_event = 'object' THEN 'notify'
        WHEN wait_event_type = 'Lock' THEN 'lock'
        WHEN wait_event ILIKE 'wal%' THEN 'log' END
    FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
"""
NOTIFY_INSIDE = f"""
    CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN NOTIFY {channel("public")}; RETURN NULL; END $$;
    CREATE TRIGGER tell AFTER INSERT ON flowfn_runs EXECUTE FUNCTION tell()
"""


# In the fleet's processes


@task
def increment(number):
    return number + 1


def short(number):
    return increment(number).result()


def timed(barrier, job, url, *arguments):
    """Do a job at the same time as the others, and return the CPU seconds that it took."""
    with PostgresSaver(url) as saver:
        flow = entrypoint(checkpointer=saver)(short)
        barrier.wait(PATIENCE)
        began = time.process_time()
        job(flow, *arguments)
        return time.process_time() - began


def enqueue(flow, numbers, notifies):
    dialect = dialect_of("public")
    notify = dialect.notify
    object.__setattr__(dialect, "notify", notify if notifies else None)  # It is no user's option.
    try:
        for number in numbers:
            flow.thread(f"run-{number}").enqueue(number)
    finally:
        object.__setattr__(dialect, "notify", notify)


def work(flow, concurrency):
    Worker(flow, concurrency=concurrency).run(until_idle=True)


# In the measuring process


@dataclass
class Usage:
    """What some processes and the server used for a job. Times are in seconds."""

    wall: float
    clients: float
    server: float
    machine: float
    log_bytes: float
    commits: int
    waiting: dict
    """How many sessions were waiting for each thing, on average."""


class Bench:
    def __init__(self, server, pool, manager):
        self.server, self._pool, self._manager = server, pool, manager
        pid = (server.folder / "data" / "postmaster.pid").read_text().split()[0]
        self._postmaster = psutil.Process(int(pid))

    def _server_seconds(self, sampler):
        """CPU time, but for the `sampler`'s. A process that ends leaves its own to its parent."""
        while True:
            children = self._postmaster.children()
            with suppress(psutil.NoSuchProcess):
                own = sum(self._postmaster.cpu_times()[:4])
                theirs = sum(sum(each.cpu_times()[:2]) for each in children if each.pid != sampler)
                if self._postmaster.children() == children:
                    return own + theirs

    def _totals(self, connection):
        server = self._server_seconds(connection.info.backend_pid)
        machine = psutil.cpu_times()
        query = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8"
        [(log,)] = connection.execute(query)
        return server, machine.user + machine.nice + machine.system, log

    def _commits(self, connection):
        """Of all but this session, which stays in one transaction. Others report as they end."""
        give_up = time.monotonic() + PATIENCE
        while self._sample(connection):
            check(time.monotonic() < give_up, True)
            time.sleep(SAMPLE_SECONDS)
        query = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()"
        return connection.execute(query).fetchone()[0]

    def _sample(self, connection):
        connection.execute("SELECT pg_stat_clear_snapshot()")
        return [kind for (kind,) in connection.execute(WAITS)]

    def measure(self, url, job, shares):
        """Have one process do the job for each share of arguments."""
        barrier, waits, samples = self._manager.Barrier(len(shares) + 1), Counter(), 1
        with psycopg.connect(url) as connection:
            commits = self._commits(connection)
            futures = [self._pool.submit(timed, barrier, job, url, *share) for share in shares]
            while barrier.n_waiting < len(shares) and not wait(futures, SAMPLE_SECONDS).done:
                pass
            before = self._totals(connection)
            barrier.wait(PATIENCE)
            began = time.perf_counter()
            while wait(futures, SAMPLE_SECONDS).not_done:
                waits.update(self._sample(connection))
                samples += 1
            wall, clients = time.perf_counter() - began, sum(each.result() for each in futures)
            commits = self._commits(connection) - commits
            used = [now - then for now, then in zip(self._totals(connection), before, strict=True)]
        waiting = {kind: waits[kind] / samples for kind in ("lock", "notify", "log")}
        return Usage(wall, clients, *used, commits, waiting)

    def fill(self, url, runs, notifies=True):
        shares = [(range(first, runs, PRODUCERS), notifies) for first in range(PRODUCERS)]
        return self.measure(url, enqueue, shares)


def set_up(url, *statements):
    with PostgresSaver(url) as saver:
        saver.setup()
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def check_all(url, runs, status):
    with psycopg.connect(url) as connection:
        found = connection.execute("SELECT status, count(*) FROM flowfn_runs GROUP BY 1").fetchall()
    check(found, [(status, runs)])


def print_head(*titles):
    print(f"\n{line(titles)}\n{line(['---', *['---:'] * (len(titles) - 1)])}")


def print_usage(title, usage, runs):
    ours = usage.clients + usage.server
    cells = [
        show(runs / usage.wall),
        f"{show(1000 * usage.clients / runs)} ms",
        f"{show(1000 * usage.server / runs)} ms",
        show(usage.log_bytes / runs),
        show(usage.commits / runs),
        f"{usage.waiting['lock'] + usage.waiting['notify']:.2f}",
        f"{usage.waiting['log']:.2f}",
        f"{ours / usage.wall:.2f}",
        f"{max(0, usage.machine - ours) / usage.wall:.2f}",
    ]
    print(line([title, *cells]), flush=True)


def report_fleets(bench, runs, concurrency):
    print_head(
        *["Processes", "Runs a second", "Their CPU a run", "Server's CPU a run", "WAL bytes a run"],
        *["Commits a run", "Sessions waiting for a lock", "For the WAL", "Cores used", "By others"],
    )
    for count in FLEETS:
        with new_database(bench.server) as url:
            set_up(url)
            filling = bench.fill(url, runs)
            print_usage(f"{count} working", bench.measure(url, work, [[concurrency]] * count), runs)
            check_all(url, runs, "done")
    print_usage(f"{PRODUCERS} enqueueing", filling, runs)


def report_notify(bench, runs):
    print_head("NOTIFY", "Flush", "Enqueues a second", "Sessions waiting for NOTIFY's lock")
    ways = [
        ("None", False, []),
        ("After the commit, as flowfn does", True, []),
        ("Inside the transaction", False, [NOTIFY_INSIDE]),
    ]
    for delay in (0, SLOW_FLUSH_MS):
        for title, notifies, statements in ways:
            with new_database(bench.server) as url, psycopg.connect(bench.server.url()) as admin:
                name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
                admin.execute(f"ALTER DATABASE {name} SET commit_siblings = 0")
                admin.execute(f"ALTER DATABASE {name} SET commit_delay = {1000 * delay}")
                admin.commit()
                set_up(url, *statements)
                usage = bench.fill(url, runs, notifies)
                check_all(url, runs, "queued")
            flush = f"{delay} ms slower" if delay else "This disk's"
            cells = [title, flush, show(runs / usage.wall), f"{usage.waiting['notify']:.2f}"]
            print(line(cells), flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--runs", type=positive, default=2000, help="runs that each fleet drains")
    parser.add_argument("--concurrency", type=positive, default=50, help="of each worker")
    options = parser.parse_args(arguments)
    if reason := servers.why_missing():
        parser.error(reason)
    context = multiprocessing.get_context("spawn")
    with (
        servers.Postgres(fsync=True) as server,
        context.Manager() as manager,
        ProcessPoolExecutor(max(PRODUCERS, *FLEETS), context) as pool,
    ):
        [(version,)] = server.sql("SHOW server_version")
        print(f"PostgreSQL {version} with fsync, on the same {os.cpu_count()} cores as the fleet.")
        print(f"Each run has one task. Workers have a concurrency of {options.concurrency}.")
        bench = Bench(server, pool, manager)
        report_fleets(bench, options.runs, options.concurrency)
        report_notify(bench, max(1, options.runs // 5))


if __name__ == "__main__":
    main()
