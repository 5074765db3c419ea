"""Map CPU-bound tasks over a process pool, through flowfn and bare, and compare their speeds."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.__main__ import ROOT, positive
from benchmarks.workloads import Timer, check
from flowfn import SqliteSaver, entrypoint, task

CPU_SECONDS = 0.02


def crunch(number):
    end = time.process_time() + CPU_SECONDS
    while time.process_time() < end:
        sum(range(1000))
    return number + 1


def timed(run, size):
    run(os.cpu_count())  # Starts the workers, and makes the tables.
    with Timer() as timer:
        results = run(size)
    check(results, list(range(1, size + 1)))
    return timer.ms


def bare(size, path):
    with ProcessPoolExecutor() as pool:
        return timed(lambda size: list(pool.map(crunch, range(size))), size)


def durable(size, path):
    with ProcessPoolExecutor() as pool, SqliteSaver(path) as saver:
        step = task(crunch, executor=pool)
        return timed(entrypoint(checkpointer=saver)(lambda size: step.map(range(size))), size)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.process_pool", description=__doc__)
    parser.add_argument("--size", type=positive, default=1000, help="tasks in a map")
    parser.add_argument("--rounds", type=positive, default=5, help="samples for each median")
    parser.add_argument("--folder", type=Path, default=ROOT, help="a folder on the disk to measure")
    options = parser.parse_args()
    samples = {durable: [], bare: []}
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.folder) as folder:
        for turn in range(options.rounds):
            for measure in (bare, durable) if turn % 2 else (durable, bare):
                samples[measure].append(measure(options.size, Path(folder, f"{turn}.db")))
    ours, theirs = median(samples[durable]), median(samples[bare])
    print(
        f"{options.size:,} tasks of {1000 * CPU_SECONDS:.0f} ms on {os.cpu_count()} processes: "
        f"flowfn {ours:,.0f} ms, a bare pool {theirs:,.0f} ms. "
        f"flowfn has {theirs / ours:.0%} of its speed. Medians of {options.rounds}."
    )


if __name__ == "__main__":
    main()
