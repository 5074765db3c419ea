"""The targets for speed, at sizes too small to say whether they are met."""

import pytest

from benchmarks import targets
from benchmarks.targets import TARGETS, as_fast, as_slow, under


def rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]


@pytest.mark.slow
def test_every_row_is_measured(tmp_path, capsys):
    targets.main(["--size", "2", "--rounds", "1", "--folder", str(tmp_path)])
    assert [row[-1] in ("met", "missed") for row in rows(capsys)] == [True] * len(TARGETS)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failure_loses_no_other_row(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(TARGETS, "unknown-to-engines", TARGETS["chain"])
    with pytest.raises(SystemExit, match="Some rows failed"):
        targets.main(
            ["--size", "2", "--folder", str(tmp_path), "--rows", "unknown-to-engines", "chain"]
        )
    assert [row[-1] == "failed" for row in rows(capsys)] == [True, False]


@pytest.mark.parametrize(
    ("goal", "figures", "cells"),
    [
        (as_fast(2, "DBOS"), (10, 30), ["3 times as fast", "2 times as fast", "met"]),
        (as_fast(2, "DBOS"), (10, 15), ["1.5 times as fast", "2 times as fast", "missed"]),
        (as_slow(1.3, "floor"), (12, 10), ["1.2 times the cost", "1.3 times the cost", "met"]),
        (under(25), (30,), ["30 ms", "25 ms", "missed"]),
    ],
)
def test_a_goal_is_met_or_missed(goal, figures, cells):
    assert goal.cells(*figures) == cells
