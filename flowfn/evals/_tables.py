"""Reports as lines of text, in which users' text cannot steer a terminal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from flowfn._codec.preview import clip, preview
from flowfn._drawing.diagram import printable
from flowfn._model.wording import counted
from flowfn.evals._results import ABSENT, JUDGED, Report, Result, Status
from flowfn.evals._statistics import Mean, average

SEVERITY = {status: rank for rank, status in enumerate(get_args(Status))}
"""The worst status has the lowest number."""
_WIDEST_VALUE = 36
_WIDEST_NOTE = 200


def worst_first(results: Sequence[Result], lower_is_better: Collection[str] = ()) -> list[Result]:
    """Order by status, then by scorers' errors, then by the scores, each scaled to its range."""
    ranges: dict[str, tuple[float, float]] = {}
    for result in results:
        for name, value in result.scores.items():
            low, high = ranges.get(name, (value, value))
            ranges[name] = min(low, value), max(high, value)

    def goodness(name: str, value: float) -> float:
        low, high = ranges[name]
        lead = high - value if name in lower_is_better else value - low
        return lead / (high - low) if high > low else 1.0

    def badness_first(result: Result) -> tuple[int, bool, float]:
        scaled = [goodness(*score) for score in result.scores.items()]
        return SEVERITY[result.status], not result.score_errors, average(scaled or [1.0])

    return sorted(results, key=badness_first)


def report_lines(
    report: Report, limit: int | None, lower_is_better: Collection[str] = ()
) -> Iterator[str]:
    is_backtest, means = report.kind == "backtest", report.means
    listed = worst_first(report.results, lower_is_better)[:limit]
    is_repeated = any(result.repetition for result in report.results)
    threads = Counter(result.thread_id for result in report.results)

    def name_of(result: Result) -> str:
        """People know a run by its thread, and need its own id only if that has several."""
        if is_backtest and result.thread_id:
            return result.thread_id + f" {result.id[:8]}" * (threads[result.thread_id] > 1)
        return result.id + f" #{result.repetition + 1}" * is_repeated

    heads = ["RUN" if is_backtest else "CASE", "STATUS", *means, "INPUTS"]
    heads += ["OLD", "NEW"] if is_backtest else ["EXPECTED", "OUTPUT"]
    rows = [
        [
            name_of(result),
            result.status,
            *(number(result.scores[name]) if name in result.scores else "-" for name in means),
            shown(result.inputs),
            clip(result.expected_error or shown(result.expected), _WIDEST_VALUE),
            shown(result.output) if result.status in JUDGED else "",
        ]
        for result in listed
    ]
    if listed:
        head, *lines = grid(heads, rows)
        yield head
        for result, line in zip(listed, lines, strict=True):
            yield line
            yield from (f"  {printable(clip(note, _WIDEST_NOTE))}" for note in _notes(result))
        yield from more(len(report.results) - len(listed))
        yield ""
    if means:
        scored = [[name, number(x.value), interval(x), f"{x.count:,}"] for name, x in means.items()]
        yield from grid(
            ["SCORE", "MEAN", "95% INTERVAL", "RUNS" if is_backtest else "CASES"], scored
        )
        yield ""
    yield printable(_summary(report))
    raised = Counter(name for result in report.results for name in result.score_errors)
    for name, count in raised.items():
        yield printable(f"The scorer {name} raised {counted(count, 'time')}, which no mean counts.")


def _summary(report: Report) -> str:
    total = counted(len(report.results), "run")
    if report.kind == "evaluation":
        cases = len({result.id for result in report.results})
        total = counted(cases, "case") + f" in {total}" * (cases < len(report.results))
    name = f" {report.name}" if report.name else ""
    return f"{report.kind.title()}{name} of {report.flow}, {total}: {tally(report.counts)}."


def _notes(result: Result) -> Iterator[str]:
    if result.error:
        yield result.error
    if step := result.first_difference:
        change = f"{shown(step.old) or 'new'} -> {shown(step.new) or 'not run'}"
        if step.reason and (step.old is ABSENT or step.new is ABSENT):
            change = step.reason
        yield f"at {clip(step.call, 80)}: {change}"
    for name, error in result.score_errors.items():
        yield f"the scorer {name} raised {error}"


def grid(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """A line for the heads and one for each row. A column with nothing in it is left out."""
    from rich.cells import cell_len

    columns = [list(map(printable, x)) for x in zip(heads, *rows, strict=True) if any(x[1:])]
    for column in columns:
        width = min(max(map(cell_len, column)), _WIDEST_VALUE + 4)
        column[:] = [cell + " " * (width - cell_len(cell)) for cell in column]
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def shown(value: Any) -> str:
    return "" if value is ABSENT else preview(_last_said(value), _WIDEST_VALUE)


def _last_said(value: Any) -> Any:
    """A conversation shows as its structured response, or else as its last message's text."""
    if not (isinstance(value, dict) and "messages" in value):
        return value
    if (response := value.get("structured_response")) is not None:
        return response
    last = value["messages"]
    last = last[-1] if isinstance(last, list) and last else last
    if isinstance(last, dict | tuple) and last:
        return last.get("content", last) if isinstance(last, dict) else last[-1]
    return last if isinstance(last, str) else getattr(last, "content", value)


def number(value: float, sign: str = "") -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if math.isfinite(value) and 1000 <= abs(value) < 1e15:
        return f"{value:{sign},.0f}"
    return f"{value:{sign if value else ''}.4g}"


def interval(mean: Mean, sign: str = "") -> str:
    if mean.low is None or mean.high is None:
        return "-"
    return f"{number(mean.low, sign)} to {number(mean.high, sign)}"


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[x]:,} {x}" for x in SEVERITY if counts.get(x)) or "none"


def more(count: int) -> list[str]:
    return [f"... and {count:,} more"] if count else []
