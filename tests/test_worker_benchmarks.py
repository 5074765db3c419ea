"""The benchmarks of workers, at sizes too small to say anything about speed."""

import subprocess
import sys

import pytest

from benchmarks import queues
from benchmarks.__main__ import ROOT
from benchmarks.engines import on_flowfn


def output_of(*arguments):
    return subprocess.check_output([sys.executable, "-m", *arguments], cwd=ROOT, text=True)


@pytest.mark.parametrize("measure", [queues.drain, queues.wake_up])
def test_a_queue_is_measured(measure, tmp_path):
    assert measure(on_flowfn, 2, tmp_path / "runs.db") > 0  # It checks its own results.


@pytest.mark.slow
def test_the_fleets_tables_have_a_row_for_each_case(postgres):
    lines = output_of("benchmarks.fleet", "--runs", "4").splitlines()
    titles = [line.split(" | ")[0].removeprefix("| ") for line in lines]
    assert {"1 working", "2 working", "4 working", "4 enqueueing"} <= set(titles)
    assert titles.count("Inside the transaction") == 2
