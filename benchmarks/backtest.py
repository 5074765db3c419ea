"""Backtest many recorded runs on a SQLite file, and see that memory stays flat."""

import argparse
import gc
import os
import tempfile
import time
import tracemalloc

from benchmarks.__main__ import positive
from benchmarks.measuring import check
from flowfn import SqliteSaver, entrypoint, task
from flowfn.evals import backtest


@task
def add(total, n):
    return total + n


@task
def round_off(total):
    return total // 10


def total(start, steps):
    for n in range(steps - 1):
        start = add(start, n).result()
    return round_off(start).result()


def working_memory(flow, runs):
    """The most bytes that were in use at once, beyond those of the report."""
    gc.collect()
    tracemalloc.start()
    found = backtest(flow, limit=runs)
    gc.collect()
    kept, peak = tracemalloc.get_traced_memory()
    del found
    gc.collect()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return peak - (kept - left)


def report(runs, steps):
    with (
        tempfile.TemporaryDirectory() as folder,
        SqliteSaver(os.path.join(folder, "runs.db")) as saver,
    ):
        flow = entrypoint(total, checkpointer=saver)
        for n in range(runs):
            flow.thread(n, durability="exit").run(n, steps)
        for about, rerun in ("no task", []), ("one task in each", [round_off]):
            start, cpu = time.perf_counter(), time.process_time()
            check(backtest(flow, rerun=rerun).counts, {"same": runs})
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
            what = f"{runs:,} runs of {steps} steps, with {about} rerun"
            print(f"{what}: {seconds:.1f} s, and {cpu:.1f} s of CPU.", flush=True)
        for count in max(runs // 10, 1), runs:
            megabytes = working_memory(flow, count) / 1e6
            print(f"Memory for {count:,} runs, the report apart: {megabytes:.1f} MB.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.backtest", description=__doc__)
    parser.add_argument("--runs", type=positive, default=10_000, help="recorded runs")
    parser.add_argument("--steps", type=positive, default=10, help="steps in each")
    report(**vars(parser.parse_args()))
