"""Two reports, case by case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flowfn._codec.answers.json_values import value_json
from flowfn._drawing.diagram import printable
from flowfn._model.errors import UsageError
from flowfn._model.wording import counted
from flowfn.evals._json import as_json, means_json, record_json
from flowfn.evals._results import ABSENT, JUDGED, Report, Result
from flowfn.evals._statistics import Mean, average, by_score, difference_of, is_close
from flowfn.evals._tables import SEVERITY, grid, interval, more, number, shown
from flowfn.evals._thresholds import out_of_bounds, require

_VERDICTS = ("worse", "mixed", "better", "changed", "same")


@dataclass(frozen=True)
class Pair:
    """A case that both reports have, with its repetitions in each."""

    id: str
    verdict: str
    """`worse`, `mixed` or `better` by status and scores, else `changed` or `same` by output."""
    scores: Mapping[str, tuple[float, float]]
    """The case's mean before and after, for each score that it has in both."""
    before: Sequence[Result]
    after: Sequence[Result]


@dataclass(frozen=True)
class Comparison:
    """What changed from one report to another."""

    before: Report
    after: Report
    pairs: Sequence[Pair] = field(repr=False)
    """The cases that got worse come first."""
    differences: Mapping[str, Mean]
    """For each score, the mean of after less before, over the cases that have it in both."""
    only_before: Sequence[str]
    only_after: Sequence[str]
    other_inputs: Sequence[str]
    """The ids that stand for other inputs in each report. They are not paired."""

    @property
    def counts(self) -> dict[str, int]:
        """How many pairs have each verdict."""
        return dict(Counter(pair.verdict for pair in self.pairs))

    def __str__(self) -> str:
        return self.table()

    def table(self, limit: int | None = 20) -> str:
        """The first `limit` cases that are not the same, and then the change of each score."""
        return "\n".join(map(printable, _lines(self, limit)))

    def check(
        self,
        *,
        max_drop: Mapping[str, float] | None = None,
        max_rise: Mapping[str, float] | None = None,
        max_errors: int = 0,
    ) -> None:
        """Raise `AssertionError` if a mean fell or rose by more than is allowed.

        It also does if nothing is paired, or more than `max_errors` earlier cases are now missing,
        failed or without a score that they had.
        """
        require(regressions(self, max_drop or {}, max_rise or {}, max_errors))

    def to_json(self) -> dict[str, Any]:
        return {
            "before": {"flow": self.before.flow, "name": self.before.name},
            "after": {"flow": self.after.flow, "name": self.after.name},
            "counts": self.counts,
            "differences": means_json(self.differences),
            "only_before": list(self.only_before),
            "only_after": list(self.only_after),
            "other_inputs": list(self.other_inputs),
            "pairs": [
                {
                    "id": pair.id,
                    "verdict": pair.verdict,
                    "scores": value_json(pair.scores),
                    "before": list(map(record_json, pair.before)),
                    "after": list(map(record_json, pair.after)),
                }
                for pair in self.pairs
            ],
        }


def compare(before: Report, after: Report, *, lower_is_better: Collection[str] = ()) -> Comparison:
    """Pair the cases of two reports by their ids, and tell how each score changed."""
    for report in (before, after):
        if not isinstance(report, Report):
            raise UsageError(
                f"compare() takes two reports, not {shown(report)}. Load a saved one with "
                "Report.from_json()."
            )
    lower = {lower_is_better} if isinstance(lower_is_better, str) else set(lower_is_better)
    old, new = _by_case(before), _by_case(after)
    is_paired = {id: _has_same_inputs(old[id][0], new[id][0]) for id in new if id in old}
    was, now = (
        by_score((each.id, each.scores) for each in report.results if is_paired.get(each.id))
        for report in (before, after)
    )
    scores: dict[str, dict[str, tuple[float, float]]] = {x: {} for x in new if is_paired.get(x)}
    differences = {}
    for name, cases in now.items():
        if ids := [id for id in cases if id in was.get(name, ())]:
            differences[name] = difference_of([was[name][x] for x in ids], [cases[x] for x in ids])
            for id in ids:
                scores[id][name] = average(was[name][id]), average(cases[id])
    ranked = [_pair(id, scores[id], old[id], new[id], lower) for id in scores]
    return Comparison(
        before=before,
        after=after,
        pairs=[pair for _, pair in sorted(ranked, key=lambda each: each[0])],
        differences=differences,
        only_before=[id for id in old if id not in new],
        only_after=[id for id in new if id not in old],
        other_inputs=[id for id, is_same in is_paired.items() if not is_same],
    )


def _by_case(report: Report) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for result in report.results:
        found.setdefault(result.id, []).append(result)
    return found


def _has_same_inputs(old: Result, new: Result) -> bool:
    return old.inputs is ABSENT or new.inputs is ABSENT or _is_same(old.inputs, new.inputs)


def _is_same(old: Any, new: Any) -> bool:
    """As JSON too, since either report may have been loaded from it."""
    with suppress(Exception):  # `==` is the user's code, and an array's has no truth.
        if old == new:
            return True
    was, now = value_json(old), value_json(new)
    return bool(was == now or as_json(old) == now or was == as_json(new))


def _pair(
    id: str,
    scores: Mapping[str, tuple[float, float]],
    old: Sequence[Result],
    new: Sequence[Result],
    lower: Collection[str],
) -> tuple[tuple[float, ...], Pair]:
    """A pair, and its place among the others."""
    recovery = _unfinished(old) - _unfinished(new)
    gains = [
        (was - now if name in lower else now - was) / max(abs(was), abs(now))
        for name, (was, now) in scores.items()
        if not is_close(was, now)
    ]
    if signs := {gain > 0 for gain in [recovery, *gains] if gain}:
        verdict = "mixed" if len(signs) > 1 else "better" if True in signs else "worse"
    else:
        outputs = ((x.output, y.output) for x, y in zip(old, new, strict=False))
        verdict = "same" if all(_is_same(*both) for both in outputs) else "changed"
    return (_VERDICTS.index(verdict), recovery, sum(gains)), Pair(id, verdict, scores, old, new)


def _unfinished(results: Sequence[Result]) -> float:
    return average([each.status not in JUDGED for each in results])


def regressions(
    comparison: Comparison,
    max_drop: Mapping[str, float],
    max_rise: Mapping[str, float],
    max_errors: int,
) -> Iterator[str]:
    """A sentence for each way in which the later report is too much worse."""
    if not comparison.pairs:
        yield "The reports have no case in common, so the comparison shows nothing."
        return
    bounded = {*max_drop, *max_rise}
    lost = [*comparison.only_before, *comparison.other_inputs] + [
        pair.id
        for pair in comparison.pairs
        if _unfinished(pair.after) > _unfinished(pair.before)
        or any(each.score_errors for each in pair.after)
        or any(bounded & each.scores.keys() - pair.scores.keys() for each in pair.before)
    ]
    if len(lost) > max_errors:
        yield (
            f"{counted(len(lost), 'earlier case')} could not be judged again, and max_errors= "
            f"allows {max_errors:,}. The first is {lost[0]}."
        )
    floors = {name: -abs(drop) for name, drop in max_drop.items()}
    yield from out_of_bounds("The change of", comparison.differences, floors, max_rise)


def _lines(comparison: Comparison, limit: int | None) -> Iterator[str]:
    differences, counts = comparison.differences, comparison.counts
    if changed := [pair for pair in comparison.pairs if pair.verdict != "same"]:
        rows = [
            [
                *(pair.id, pair.verdict),
                *(_change(*pair.scores[x]) if x in pair.scores else "-" for x in differences),
                *(_outcome(pair.before), _outcome(pair.after)),
            ]
            for pair in changed[:limit]
        ]
        yield from grid(["CASE", "VERDICT", *differences, "BEFORE", "AFTER"], rows)
        yield from (*more(len(changed) - len(rows)), "")
    if differences:
        rows = []
        for name, mean in differences.items():
            both = [pair.scores[name] for pair in comparison.pairs if name in pair.scores]
            means = (number(average(side)) for side in zip(*both, strict=True))
            change = number(mean.value, "+"), interval(mean, "+")
            rows.append([name, *means, *change, f"{mean.count:,}"])
        yield from (
            *grid(["SCORE", "BEFORE", "AFTER", "CHANGE", "95% INTERVAL", "CASES"], rows),
            "",
        )
    old, new = comparison.before.name or "before", comparison.after.name or "after"
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items()) or "none"
    yield f"From {old} to {new}, {counted(len(comparison.pairs), 'case')} in both: {verdicts}."
    for why, ids in (
        (f"Only in {old}", comparison.only_before),
        (f"Only in {new}", comparison.only_after),
        ("Not paired, as the inputs differ (give each case an id)", comparison.other_inputs),
    ):
        if ids:
            yield " ".join([f"{why}: {', '.join(ids[:5])}", *more(len(ids[5:]))])


def _change(was: float, now: float) -> str:
    return number(now) if is_close(was, now) else f"{number(was)} -> {number(now)}"


def _outcome(results: Sequence[Result]) -> str:
    worst = min(results, key=lambda each: SEVERITY[each.status])
    return shown(worst.output) if worst.status in JUDGED else worst.status
