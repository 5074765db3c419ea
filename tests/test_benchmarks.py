"""The benchmark, at sizes too small to say anything about speed."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import sample
from benchmarks.engines import ENGINES
from benchmarks.workloads import WORKLOADS

X = "\N{MULTIPLICATION SIGN}"

# DBOS is slow to start and stop, so it has a test of its own on two workloads.
PAIRS = [
    (engine, name)
    for name, workload in WORKLOADS.items()
    for engine in workload.engines
    if engine != "DBOS" and (name != "import" or engine == "flowfn")
]


@pytest.fixture
def benchmark(tmp_path, monkeypatch, capsys):
    """Run the command in this process, and return its lines and its complaint."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--folder", ".", *arguments.split()])
        try:
            command.main()
        except SystemExit as stop:
            output = capsys.readouterr()
            return output.out.splitlines(), f"{output.err}{stop}"
        return capsys.readouterr().out.splitlines(), ""

    return run


@pytest.mark.parametrize(("engine", "workload"), PAIRS)
def test_every_engine_gets_the_right_results(engine, workload, tmp_path, capsys):
    sample.main(engine, workload, 2, tmp_path)  # A workload checks its own results.
    assert float(capsys.readouterr().out) >= 0


@pytest.mark.parametrize("workload", ["replay", "concurrent"])
def test_dbos_gets_the_right_results_with_the_same_journal(workload, tmp_path):
    arguments = "-m", "benchmarks.sample", "DBOS", workload, "2", tmp_path
    assert float(subprocess.check_output([sys.executable, *arguments], cwd=command.ROOT)) > 0
    with closing(sqlite3.connect(tmp_path / "measured" / "runs.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_kept_results_give_the_same_table_and_chart(benchmark, tmp_path):
    work = "--size 2 --rounds 1 --workloads chain-memory --engines flowfn DBOS floor"
    lines, complaint = benchmark(f"{work} --json kept.json --chart a.svg")
    assert not complaint
    assert lines[0] == "| Workload | flowfn | DBOS | floor | Against DBOS | Against floor |"
    assert lines[2].startswith("| Chain of 2, in memory |")
    assert " µs | n/a | " in lines[2]
    assert benchmark("--from-json kept.json --chart b.svg") == (lines, "")
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"kept.json", "a.svg", "b.svg"}


def test_the_table_and_the_chart_show_medians(benchmark, tmp_path):
    samples = {
        "flowfn": [900, 100, 50],
        "LangGraph": [2000] * 3,
        "DBOS": [25] * 3,
        "floor": [80] * 3,
    }
    row = {"name": "chain", "title": "A <chain>", "unit": "µs", "samples": samples}
    results = {"machine": "", "rounds": 3, "durability": dict.fromkeys(ENGINES, ""), "rows": [row]}
    (tmp_path / "kept.json").write_text(json.dumps(results))
    lines, _ = benchmark("--from-json kept.json --chart a.svg")
    assert lines[2] == (
        "| A <chain> | 100 µs | 2,000 µs | 25 µs | 80 µs "
        f"| 20.0{X} faster | 4.0{X} slower | 1.25{X} the floor |"
    )
    chart = ElementTree.parse(tmp_path / "a.svg")
    assert [bar.get("width") for bar in chart.iterfind("{*}rect")] == ["11", "220", "3", "9"]
    assert chart.findtext("{*}text") == "A <chain>"


def test_a_failure_loses_no_other_figure(benchmark, tmp_path, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "unknown-to-samples", WORKLOADS["chain"])
    work = "--size 2 --rounds 2 --engines floor --workloads unknown-to-samples chain"
    lines, complaint = benchmark(f"{work} --json kept.json")
    assert "The workload unknown-to-samples failed on floor" in complaint
    assert lines[2].endswith("| failed |")
    assert lines[3].endswith(" µs |")
    rows = json.loads((tmp_path / "kept.json").read_text())["rows"]
    assert len(rows[1]["samples"]["floor"]) == 2


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [("--from-json none.json", "that --json wrote"), ("--chart no/a.svg", "no is not a folder")],
)
def test_bad_options_are_refused_before_any_work(benchmark, arguments, advice):
    lines, complaint = benchmark(arguments)
    assert not lines
    assert advice in complaint


def test_the_postgres_benchmark_prints_a_table(postgres, capsys):
    from benchmarks.postgres import report

    report(postgres.url(), 4, 1)  # A workload checks its own results.
    assert "| Fan-out of 4, PostgreSQL | " in capsys.readouterr().out


def test_the_benchmark_of_objects_prints_a_line_for_each(capsys):
    from benchmarks.objects import HOLDINGS, report

    report(1, 2, 1)
    assert capsys.readouterr().out.count("ms a call") == len(HOLDINGS)


def test_the_benchmark_of_backtests_prints_times_and_memory(capsys):
    from benchmarks.backtest import report

    report(3, 2)
    printed = capsys.readouterr().out
    assert (printed.count("s of CPU"), printed.count(" MB")) == (2, 2)
