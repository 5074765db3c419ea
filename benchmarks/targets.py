"""Hold flowfn against its targets for speed, each with the best of many interleaved rounds."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from operator import ge, le
from pathlib import Path

from benchmarks.__main__ import ROOT, positive
from benchmarks.measuring import Workload
from benchmarks.queues import QUEUES
from benchmarks.report import FAILED, line, show
from benchmarks.warm import RELEASE, WarmEngines
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Goal:
    """A bound on one number, which is made of our figure and the other engine's, if any."""

    against: str | None
    number: Callable
    bound: float
    holds: Callable
    words: str

    def cells(self, *figures):
        number = self.number(*figures)
        verdict = "met" if self.holds(number, self.bound) else "missed"
        return [self.words.format(show(number)), self.words.format(self.bound), verdict]


def as_fast(times, against):
    return Goal(against, lambda ours, theirs: theirs / ours, times, ge, "{} times as fast")


def as_slow(times, against):
    return Goal(against, lambda ours, theirs: ours / theirs, times, le, "{} times the cost")


def under(ms):
    return Goal(None, lambda ours: ours, ms, le, "{} ms")


@dataclass(frozen=True)
class Target:
    workload: Workload
    goal: Goal
    most_rounds: int | None = None  # For a workload that takes many seconds.

    @property
    def engines(self):
        return ["flowfn", self.goal.against] if self.goal.against else ["flowfn"]


TARGETS = {
    "chain-memory": Target(WORKLOADS["chain-memory"], as_fast(1.5, RELEASE)),
    "chain-memory-async": Target(WORKLOADS["chain-memory-async"], as_fast(1.5, RELEASE)),
    "whole-run-memory": Target(WORKLOADS["whole-run-memory"], as_fast(2, RELEASE)),
    "whole-run": Target(WORKLOADS["whole-run"], as_fast(1.5, RELEASE)),
    "drain": Target(QUEUES["drain"], as_fast(5, "DBOS")),
    "drain-postgres": Target(QUEUES["drain-postgres"], as_fast(2, "DBOS")),
    "wake-up": Target(QUEUES["wake-up"], under(25), most_rounds=3),
    "wake-up-postgres": Target(QUEUES["wake-up-postgres"], under(25), most_rounds=3),
    "array-argument": Target(WORKLOADS["array-argument"], as_slow(1.5, "LangGraph")),
    "frame-argument": Target(WORKLOADS["frame-argument"], as_slow(1.2, "LangGraph")),
    "import": Target(WORKLOADS["import"], as_fast(10, "LangGraph")),
    "graph-chat": Target(WORKLOADS["graph-chat"], as_fast(3, "LangGraph"), most_rounds=3),
    "chain": Target(WORKLOADS["chain"], as_slow(1.3, "floor")),
}


def parse_options(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.targets", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=positive, default=15, help="samples of each engine")
    parser.add_argument("--size", type=positive, default=1000, help="tasks in a workload")
    parser.add_argument("--folder", type=Path, default=ROOT, help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    return options


def best_figures(name, engines, options):
    """Return the lowest figure of each of the target's engines."""
    target = TARGETS[name]
    samples = {engine: [] for engine in target.engines}
    for turn in range(min(options.rounds, target.most_rounds or options.rounds)):
        for engine in target.engines[:: -1 if turn % 2 else 1]:  # Neither is always the first.
            samples[engine].append(engines.sample(engine, name, options.size))
    return [min(figures) for figures in samples.values()]


def cells(name, engines, options):
    target = TARGETS[name]
    title, against = target.workload.title_at(options.size), target.goal.against or ""
    try:
        figures = best_figures(name, engines, options)
    except (subprocess.SubprocessError, OSError) as error:
        print(f"The row {name} failed: {error}", file=sys.stderr)
        return [title, "", against, "", "", FAILED]
    ours, *theirs = (f"{show(figure)} {target.workload.unit}" for figure in figures)
    return [title, ours, ": ".join([against, *theirs]), *target.goal.cells(*figures)]


def main(arguments=None):
    options = parse_options(arguments)
    print(line(["Work", "flowfn", "Against", "Measured", "Target", "Verdict"]))
    print(line(["---"] * 6), flush=True)
    verdicts = []
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=options.folder.resolve()) as folder,
        WarmEngines(Path(folder)) as engines,
    ):
        for name in dict.fromkeys(options.rows):
            row = cells(name, engines, options)
            print(line(row), flush=True)
            verdicts.append(row[-1])
    if FAILED in verdicts:
        sys.exit("Some rows failed.")


if __name__ == "__main__":
    main()
