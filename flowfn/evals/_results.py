"""Cases, and the report of an evaluation or a backtest."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from flowfn.evals._statistics import Mean, means_of


class _Absent(enum.Enum):
    ABSENT = "absent"

    def __repr__(self) -> str:
        return "<absent>"


ABSENT: Any = _Absent.ABSENT
"""Stands for no value where None is one. It is an enum, so that it is still itself once stored."""

Kind = Literal["evaluation", "backtest"]
Status = Literal["failed", "diverged", "changed", "paused", "unchecked", "same", "ok"]
"""The worst first, as a table lists them."""


@dataclass(frozen=True)
class Case:
    """What a flow is given in an evaluation, and what it should return, if that is known."""

    inputs: Any
    expected: Any = ABSENT
    id: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    """The first step at which a backtested run left its record."""

    call: str
    """The call, as in `price('tea', 2)`."""
    old: Any = ABSENT
    """The step's recorded result, or its error as text. It is absent if the call is new."""
    new: Any = ABSENT
    """The step's new result, or its error as text. It is absent if the step did not run."""
    reason: str = ""
    """A sentence that says what happened, where `old` and `new` do not."""


@dataclass(frozen=True)
class Result:
    """What came of one repetition of a case, or of one backtested run."""

    id: str
    status: Status
    output: Any = None
    error: str | None = None
    """Why there is no output, as in `ValueError: no such order`."""
    expected: Any = ABSENT
    """In a backtest, the old output."""
    expected_error: str | None = None
    """In a backtest, the error that the old run failed with."""
    first_difference: Difference | None = None
    scores: Mapping[str, float | bool] = field(default_factory=dict)
    score_errors: Mapping[str, str] = field(default_factory=dict)
    """What each scorer raised, by the scorer's name."""
    inputs: Any = ABSENT
    repetition: int = 0
    thread_id: str | None = None
    run_id: str | None = None


@dataclass(frozen=True)
class Report:
    """The results of an evaluation or a backtest."""

    kind: Kind
    flow: str
    results: Sequence[Result]
    name: str | None = None

    @property
    def counts(self) -> dict[str, int]:
        """How many results have each status."""
        return dict(Counter(result.status for result in self.results))

    @property
    def means(self) -> dict[str, Mean]:
        """The mean of each score over the cases that have it."""
        return means_of((result.id, result.scores) for result in self.results)
