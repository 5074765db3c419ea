"""Try a change before it is deployed: backtests of recorded runs, and evaluations on cases."""

from flowfn.evals._backtest import abacktest, backtest
from flowfn.evals._comparing import Comparison, compare
from flowfn.evals._evaluating import aevaluate, evaluate
from flowfn.evals._recorded_cases import recorded_cases
from flowfn.evals._results import Case, Report, Result
from flowfn.evals._statistics import Mean
from flowfn.evals._steps import Step
from flowfn.evals._stored import evaluations

__all__ = [
    "Case",
    "Comparison",
    "Mean",
    "Report",
    "Result",
    "Step",
    "abacktest",
    "aevaluate",
    "backtest",
    "compare",
    "evaluate",
    "evaluations",
    "recorded_cases",
]
