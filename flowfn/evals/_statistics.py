"""Means of scores, with 95% intervals.

The unit is the case: its repetitions are not independent, so they are averaged first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Scored = Iterable[tuple[str, Mapping[str, float | bool]]]
"""The id of a case, and the scores of one of its repetitions."""

_Z = 1.959963984540054


@dataclass(frozen=True)
class Mean:
    """A mean over `count` cases, and its 95% interval. One number gives no interval."""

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
    values = list(map(average, cases))
    mean, count = average(values), len(values)
    if all(value in (0, 1) for case in cases for value in case):
        return Mean(mean, *_wilson(mean, count), count)
    return Mean(mean, None, None, count)


def _wilson(share: float, count: int) -> tuple[float, float]:
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach
