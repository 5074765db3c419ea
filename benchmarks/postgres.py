"""Run a chain and a fan-out on one PostgreSQL server: flowfn, LangGraph and a bare loop."""

import argparse
import pickle
from contextlib import contextmanager, nullcontext
from statistics import median
from types import SimpleNamespace
from uuid import uuid4

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver as LangGraphSaver
from psycopg.rows import dict_row

from benchmarks.__main__ import positive
from benchmarks.engines import on_flowfn, on_langgraph
from benchmarks.measuring import Timer, check
from benchmarks.report import show
from benchmarks.workloads import chain, fan_out, increment
from flowfn import PostgresSaver
from tests.savers import servers


@contextmanager
def new_schema(url):
    """Its name, and a connection that has it as its default."""
    name = f"bench_{uuid4().hex}"
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    with psycopg.connect(url, **options) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
        try:
            connection.execute(f"SET search_path = {name}")
            yield name, connection
        finally:
            connection.execute(f"DROP SCHEMA {name} CASCADE")


def on(module, saver):
    return SimpleNamespace(task=module.task, entrypoint=module.entrypoint, saver=lambda _: saver)


def flowfn(workload, size, url):
    with new_schema(url) as (name, _):
        return workload(on(on_flowfn, PostgresSaver(url, schema=name)), size, None)


def langgraph(workload, size, url):
    with new_schema(url) as (_, connection):
        saver = LangGraphSaver(connection)
        saver.setup()
        return workload(on(on_langgraph, nullcontext(saver)), size, None)


def floor(workload, size, url):
    """One pickled row and one commit per task, in a table with no index."""
    with new_schema(url) as (_, connection):
        connection.execute("CREATE TABLE steps (thread TEXT, place BIGINT, value BYTEA)")
        cursor, number = connection.cursor(), 0
        with Timer() as timer:
            for place in range(size):
                number = increment(number)
                row = "bench", place, pickle.dumps(number)
                cursor.execute("INSERT INTO steps VALUES (%s, %s, %s)", row)
    check(number, size)
    return timer.ms


def medians(workload, url, size, rounds):
    engines = [flowfn, langgraph, floor]
    samples = {engine: [] for engine in engines}
    for turn in range(rounds):
        for engine in engines[turn % 3 :] + engines[: turn % 3]:
            samples[engine].append(engine(workload, size, url))
    return [median(samples[engine]) for engine in engines]


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def report(url, size, rounds):
    print_row(["Workload", "flowfn", "LangGraph", "floor", "flowfn / LangGraph", "flowfn / floor"])
    print_row(["---", *["---:"] * 5])
    for title, workload in [("Chain", chain), ("Fan-out", fan_out)]:
        ours, *others = medians(workload, url, size, rounds)
        times = [f"{show(each)} ms" for each in (ours, *others)]
        print_row([f"{title} of {size:,}, PostgreSQL", *times, *(show(ours / x) for x in others)])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.postgres", description=__doc__)
    parser.add_argument("--url", help="a server to use (default: start one, with fsync on)")
    parser.add_argument("--size", type=positive, default=1000, help="tasks in a workload")
    parser.add_argument("--rounds", type=positive, default=5, help="samples for each median")
    options = parser.parse_args()
    if options.url:
        return report(options.url, options.size, options.rounds)
    if reason := servers.why_missing():
        parser.error(reason)
    with servers.Postgres(fsync=True) as server:
        return report(server.url(), options.size, options.rounds)


if __name__ == "__main__":
    main()
