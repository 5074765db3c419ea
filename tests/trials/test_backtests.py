"""Backtests of generated flows agree with real runs, and the trial notices a broken backtest."""

from flowfn.evals import _retrial
from tests.trials.backtests import backtests


def test_just_the_affected_runs_are_reported():
    counts, failures = backtests(25)
    assert failures == {}
    assert min(counts["affected"], counts["not affected"]) >= 3


def test_the_trial_notices_a_backtest_that_finds_everything_the_same(monkeypatch):
    monkeypatch.setattr(_retrial, "is_same", lambda old, new: True)
    problems = (each for seed in range(100) for each in backtests(1, seed)[1].get(seed, ()))
    assert any("is affected" in problem for problem in problems)
