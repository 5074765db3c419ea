"""Means of scores, with 95% intervals.

The unit is the case: its repetitions are not independent, so they are averaged first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import pstdev, stdev

Scored = Iterable[tuple[str, Mapping[str, float | bool]]]
"""The id of a case, and the scores of one of its repetitions."""

_Z = 1.959963984540054


@dataclass(frozen=True)
class Mean:
    """A mean over `count` cases, and its 95% interval. Numbers that are all equal give none."""

    value: float
    low: float | None
    high: float | None
    count: int


def by_score(scored: Scored) -> dict[str, dict[str, list[float | bool]]]:
    """For each score, the values that each case got."""
    found: dict[str, dict[str, list[float | bool]]] = {}
    for id, scores in scored:
        for name, value in scores.items():
            found.setdefault(name, {}).setdefault(id, []).append(value)
    return found


def average(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def means_of(scored: Scored) -> dict[str, Mean]:
    return {name: mean_of(list(cases.values())) for name, cases in by_score(scored).items()}


def mean_of(cases: Sequence[Sequence[float]]) -> Mean:
    """The mean of the cases, each given as the values of its repetitions."""
    values = list(map(average, cases))
    return _wilson(values) if _are_yes_or_no(cases) else _student(values)


def difference_of(before: Sequence[Sequence[float]], after: Sequence[Sequence[float]]) -> Mean:
    """The mean of each case's change. Pairing takes out how hard the cases are."""
    changes = [average(new) - average(old) for old, new in zip(before, after, strict=True)]
    return _bonett_price(changes) if _are_yes_or_no([*before, *after]) else _student(changes)


def is_close(left: float, right: float) -> bool:
    """Whether two means differ by rounding alone."""
    return math.isclose(left, right, rel_tol=1e-12, abs_tol=1e-15)


def _are_yes_or_no(cases: Sequence[Sequence[float]]) -> bool:
    return all(value in (0, 1) for case in cases for value in case)


def _wilson(values: Sequence[float]) -> Mean:
    """A case's share of passes varies no more than one pass does, so this holds for shares too."""
    share, pull = average(values), _Z**2 / len(values)
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    low, high = 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach
    return Mean(share, low, high, len(values))


def _bonett_price(changes: Sequence[float]) -> Mean:
    """One gain and one loss are added, so that a few cases that did not change prove little."""
    padded = [*changes, 1.0, -1.0]
    centre, reach = average(padded), _Z * pstdev(padded) / math.sqrt(len(padded))
    return Mean(average(changes), max(centre - reach, -1.0), min(centre + reach, 1.0), len(changes))


def _student(values: Sequence[float]) -> Mean:
    mean, count = average(values), len(values)
    # With no spread to go by, an interval of no width would claim certainty.
    if not math.isfinite(mean) or is_close(min(values), max(values)):
        return Mean(mean, None, None, count)
    reach = t_quantile(count - 1) * stdev(values) / math.sqrt(count)
    return Mean(mean, mean - reach, mean + reach, count)


@lru_cache(maxsize=256)
def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t distribution."""
    if freedom > 200:  # Fisher's expansion, which by here is right to seven digits.
        second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
        third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / (384 * freedom**3)
        return _Z + (_Z**3 + _Z) / (4 * freedom) + second + third
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_within(angle, freedom) < 0.95 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _t_within(angle: float, freedom: int) -> float:
    """The chance that |t| < sqrt(freedom) * tan(angle), which is a finite series."""
    is_odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total
