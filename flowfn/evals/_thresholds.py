"""Whether a report is good enough. What could not be judged never passes unless it is allowed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real

from flowfn._drawing.diagram import printable
from flowfn._model.errors import UsageError
from flowfn.evals._results import JUDGED, Report, Result
from flowfn.evals._statistics import Mean, is_close


def require(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise AssertionError("\n".join(map(printable, found)))


def shortfalls(
    report: Report,
    at_least: Mapping[str, float],
    at_most: Mapping[str, float],
    max_changed: int | None,
    max_errors: int,
) -> Iterator[str]:
    """A sentence for each way in which the report falls short."""
    if max_changed is not None and report.kind != "backtest":
        raise UsageError("max_changed= is for a backtest. For two evaluations, use compare().")
    unit = "runs" if report.kind == "backtest" else "results"
    if not report.results:
        yield f"The {report.kind} has no {unit}, so it shows nothing."
        return
    total = f"of {len(report.results):,} {unit}"
    spoilt = [each for each in report.results if each.status not in JUDGED or each.score_errors]
    if len(spoilt) > max_errors:
        first = (report.kind == "backtest" and spoilt[0].thread_id) or spoilt[0].id
        yield (
            f"{len(spoilt):,} {total} could not be judged, and max_errors= allows {max_errors:,}. "
            f"The first is {first}: {_why(spoilt[0])}"
        )
    if max_changed is not None:
        changed = sum(each.status not in ("same", "unchecked") for each in report.results)
        if changed > max_changed:
            yield f"{changed:,} {total} differ, and max_changed= allows {max_changed:,}."
    yield from out_of_bounds("The mean of", report.means, at_least, at_most)


def out_of_bounds(
    subject: str,
    means: Mapping[str, Mean],
    at_least: Mapping[str, float],
    at_most: Mapping[str, float],
) -> Iterator[str]:
    for bounds, sign, side in ((at_least, 1, "below"), (at_most, -1, "above")):
        if not isinstance(bounds, Mapping):
            raise UsageError(f"A threshold names its score, as in {{'correct': {bounds!r}}}.")
        for name, bound in bounds.items():
            if not (isinstance(bound, Real) and math.isfinite(bound)):
                raise UsageError(f"The threshold of {name!r} must be a number, not {bound!r}.")
            if name not in means:
                yield f"There is no score {name!r}. The scores: {', '.join(means) or 'none'}."
            elif not (sign * (value := means[name].value) > sign * bound or is_close(value, bound)):
                yield f"{subject} {name} is {value:.6g}, which is {side} {bound:.12g}."


def _why(result: Result) -> str:
    if result.status in JUDGED:
        return "the scorer {} raised {}".format(*next(iter(result.score_errors.items())))
    return f"{result.status}, {result.error}" if result.error else f"{result.status}."
