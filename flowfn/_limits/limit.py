"""`Limit`, and the checks of what it is given."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.options import check_at_least

_LONGEST_NAME = 200
_MOST = 10**15  # The database counts in floating point.


@dataclass(frozen=True)
class Limit:
    """A bound on calls, for `limit=` of tasks and flows. It holds across all the runs, processes
    and machines that share a checkpointer.

    Args:
        name: Limits of one name are one limit.
        concurrency: The most calls that run at once.
        rate: The most calls that start in any `per` seconds.
        per: Seconds, or a timedelta.
        key: Gets the call's arguments. Each value that it returns has an allowance of its own.
        cost: Gets the call's arguments, and returns how many calls this one counts as.
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    rate: float | None = None
    per: Duration = 1
    key: Callable[..., object] | None = None
    cost: Callable[..., float] | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise UsageError(
                f"A Limit's name is printable text of 1 to {_LONGEST_NAME} characters, not "
                f"{name!r:.100}."
            )
        if self.concurrency is None and self.rate is None:
            raise UsageError(
                f"Limit({name!r}) limits nothing. Give it concurrency=, rate= or both."
            )
        if self.concurrency is not None:
            check_at_least("concurrency", self.concurrency, 1)
        if self.rate is not None and not to_amount(self.rate):
            raise UsageError(f"rate= takes a finite number above zero, not {self.rate!r}.")
        if max(self.concurrency or 0, self.rate or 0) > _MOST:
            raise UsageError(f"The numbers of Limit({name!r}) must be at most {_MOST:,}.")
        self._check_window()
        for option, fn in (("key", self.key), ("cost", self.cost)):
            if fn is not None and (not callable(fn) or inspect.iscoroutinefunction(fn)):
                raise UsageError(
                    f"{option}= takes a plain function of the call's arguments, as in "
                    f"`{option}=lambda order: ...`, not {fn!r}."
                )

    def _check_window(self) -> None:
        per = to_seconds(self.per, "per=")
        if not per:
            raise UsageError("per= must be above zero.")
        if self.rate is None and per != 1:
            raise UsageError(f"Limit({self.name!r}) has per= but no rate=. Add one, or drop per=.")
        if self.rate is not None and self.rate < 1 and self.cost is None:
            raise UsageError(
                f"Limit({self.name!r}) would let no call start, as its rate is below 1. Write "
                f"rate=1, per={per / self.rate:g}."
            )


def to_amount(given: object) -> float | None:
    """None unless it is a finite number that is not negative."""
    number: Any = given if isinstance(given, Real) and not isinstance(given, bool) else -1
    return float(min(number, 2 * _MOST)) if 0 <= number < math.inf else None


def to_limits(given: object) -> list[Limit]:
    limits: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    names = set()
    for limit in limits:
        if not isinstance(limit, Limit):
            raise UsageError(
                'limit= takes a Limit, such as Limit("vendor", concurrency=5), or a list of them, '
                f"not {limit!r}."
            )
        if limit.name in names:
            raise UsageError(
                f"limit= has two limits named {limit.name!r}. Give each a name of its own."
            )
        names.add(limit.name)
    return limits
