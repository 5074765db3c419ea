"""Run the same work on each engine, and print the medians as a Markdown table."""

import argparse
import json
import os
import platform
import sqlite3
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks import chart, report
from benchmarks.engines import DURABILITY, ENGINES, PACKAGES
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
    parser.add_argument("--rounds", type=positive, default=3, help="samples for each median")
    parser.add_argument("--folder", type=Path, default=ROOT, help="a folder on the disk to measure")
    parser.add_argument("--slow", action="store_true", help="leave out no engine or round")
    parser.add_argument("--timeout", type=positive, default=300, help="seconds for one sample")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the results as SVG")
    kept = parser.add_mutually_exclusive_group()
    kept.add_argument("--json", type=Path, metavar="FILE", help="keep every sample in a file")
    kept.add_argument("--from-json", type=kept_results, metavar="FILE", help="show kept results")
    options = parser.parse_args()
    options.engines = [engine for engine in ENGINES if engine in options.engines]
    for folder in [
        options.folder,
        *(file.parent for file in (options.chart, options.json) if file),
    ]:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    for engine, package in PACKAGES.items():
        if engine in options.engines and not options.from_json and not find_spec(package):
            parser.error(f'{engine} is missing: pip install -e ".[bench]", or choose --engines')
    return options


def kept_results(name):
    try:
        results = json.loads(Path(name).read_text(encoding="utf-8"))
        return {key: results[key] for key in ("machine", "rounds", "durability", "rows")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"give a file that --json wrote ({error!r})") from None


def sample(engine, name, options):
    """Return one figure from a fresh process, or None if it failed."""
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.folder.resolve()) as folder:
        arguments = "-m", "benchmarks.sample", engine, name, str(options.size), folder
        try:
            output = subprocess.check_output(
                [sys.executable, *arguments],
                cwd=ROOT,
                env={**os.environ, **NO_TRACING},
                timeout=options.timeout,
            )
            return float(output)
        except (subprocess.SubprocessError, ValueError) as error:
            print(f"The workload {name} failed on {engine}: {error}", file=sys.stderr)
            return None


def take_samples(name, options):
    workload, samples = WORKLOADS[name], {engine: [] for engine in options.engines}
    for engine in samples:
        if engine not in workload.engines:
            samples[engine] = report.NO_SUCH_MODE
        elif engine in workload.too_slow and not options.slow:
            samples[engine] = report.NOT_RUN
    for turn in range(1 if workload.once and not options.slow else options.rounds):
        engines = [engine for engine in samples if isinstance(samples[engine], list)]
        first = turn % max(1, len(engines))  # No engine is always the first.
        for engine in engines[first:] + engines[:first]:
            figure = sample(engine, name, options)
            samples[engine] = report.FAILED if figure is None else [*samples[engine], figure]
    return samples


def describe_machine(engines):
    peers = [f"{peer} {version(PACKAGES[peer])}" for peer in engines if peer in PACKAGES]
    software = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}", *peers]
    hardware = [f"{platform.system()} {platform.machine()}", f"{os.cpu_count()} cores"]
    return ", ".join(software + hardware)


def measure(results, options):
    """Yield each row as it is measured, and keep it at once: a run may be cut short."""
    for name in dict.fromkeys(options.workloads):
        workload = WORKLOADS[name]
        row = {"name": name, "title": workload.title_at(options.size), "unit": workload.unit}
        row["samples"] = take_samples(name, options)
        results["rows"].append(row)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        yield row


def main():
    options = parse_options()
    results = options.from_json or {
        "machine": describe_machine(options.engines),
        "rounds": options.rounds,
        "durability": {engine: DURABILITY[engine] for engine in options.engines},
        "rows": [],
    }
    print(report.header(results), flush=True)
    for row in results["rows"] if options.from_json else measure(results, options):
        print(report.table_row(row, results["rounds"]), flush=True)
    print(report.footer(results))
    if options.chart:
        options.chart.write_text(chart.draw(results), encoding="utf-8")
    if any(report.FAILED in row["samples"].values() for row in results["rows"]):
        sys.exit("Some workloads failed.")


if __name__ == "__main__":
    main()
