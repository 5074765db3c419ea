"""Cases, and the report of an evaluation or a backtest."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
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
JUDGED = ("changed", "same", "ok")
"""The statuses of a run that went to its end, so that there is something to judge."""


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
    results: Sequence[Result] = field(repr=False)
    name: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "results", list(self.results))

    @property
    def counts(self) -> dict[str, int]:
        """How many results have each status."""
        return dict(Counter(result.status for result in self.results))

    @property
    def means(self) -> dict[str, Mean]:
        """The mean of each score over the cases that have it."""
        return means_of((result.id, result.scores) for result in self.results)

    # The modules below are about reports, so they import this one.

    def __str__(self) -> str:
        return self.table()

    def table(self, limit: int | None = 20, *, lower_is_better: Collection[str] = ()) -> str:
        """The first `limit` results, the changed and the worst first, and then the means."""
        from flowfn.evals._tables import report_lines

        return "\n".join(report_lines(self, limit, lower_is_better))

    def check(
        self,
        *,
        at_least: Mapping[str, float] | None = None,
        at_most: Mapping[str, float] | None = None,
        max_changed: int | None = None,
        max_errors: int = 0,
    ) -> None:
        """Raise `AssertionError` if a mean is out of bounds, or too many results changed.

        It also does if there is no result, or more than `max_errors` could not be judged.
        """
        from flowfn.evals._thresholds import require, shortfalls

        require(shortfalls(self, at_least or {}, at_most or {}, max_changed, max_errors))

    def to_json(self) -> dict[str, Any]:
        """The report as JSON's types. A value that has no JSON form becomes text."""
        from flowfn.evals._json import report_json

        return report_json(self)

    @staticmethod
    def from_json(data: Mapping[str, Any] | str | bytes) -> Report:
        """Load what `to_json` gave, or its text. Inputs and outputs stay as JSON has them."""
        from flowfn.evals._json import load_report

        return load_report(data)
