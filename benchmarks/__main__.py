"""Run the same work on each engine, and print the medians as a Markdown table."""

import argparse
import os
import platform
import sqlite3
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.engines import ENGINES
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
NO_TRACING = {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--size", type=positive, default=1000, help="tasks in a workload")
    parser.add_argument("--rounds", type=positive, default=5, help="samples for each median")
    parser.add_argument("--folder", type=Path, default=ROOT, help="a folder on the disk to measure")
    options = parser.parse_args()
    options.engines = list(dict.fromkeys(options.engines))
    if not options.folder.is_dir():
        parser.error(f"--folder {options.folder} is not a folder")
    if "LangGraph" in options.engines and not find_spec("langgraph"):
        parser.error('LangGraph is missing: pip install -e ".[test]", or choose other --engines')
    return options


def sample(engine, workload, options):
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.folder.resolve()) as folder:
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "benchmarks.sample",
                engine,
                workload,
                str(options.size),
                folder,
            ],
            cwd=ROOT,
            env={**os.environ, **NO_TRACING},
            stdout=subprocess.PIPE,
        )
    if done.returncode:
        sys.exit(f"The workload {workload} failed on {engine}.")
    return float(done.stdout)


def medians(workload, options):
    engines = options.engines
    samples = {engine: [] for engine in engines}
    for turn in range(options.rounds):
        first = turn % len(engines)  # No engine always follows the same one.
        for engine in engines[first:] + engines[:first]:
            samples[engine].append(sample(engine, workload, options))
    return [median(samples[engine]) for engine in engines]


def show(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    options = parse_options()
    first, *others = options.engines
    print_row(["Workload", first, *others, *(f"{first} / {other}" for other in others)])
    print_row(["---", *["---:"] * (1 + 2 * len(others))])
    for name in options.workloads:
        workload, figures = WORKLOADS[name], medians(name, options)
        amounts = [f"{show(figure)} {workload.unit}" for figure in figures]
        ratios = [show(figures[0] / other) if other else "n/a" for other in figures[1:]]
        print_row([workload.title.format(size=options.size), *amounts, *ratios])
    peer = f", LangGraph {version('langgraph')}" if "LangGraph" in options.engines else ""
    print(
        f"\nMedians of {options.rounds}. Python {platform.python_version()}, SQLite "
        f"{sqlite3.sqlite_version}{peer}, {platform.system()} {platform.machine()}, "
        f"{os.cpu_count()} cores."
    )


if __name__ == "__main__":
    main()
