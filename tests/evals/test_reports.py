"""Tables, the JSON form, comparisons and thresholds."""

import json
from dataclasses import replace
from datetime import date

import pytest

from flowfn._model.errors import UsageError
from flowfn.evals import Report, Result, compare
from flowfn.evals._results import ABSENT, Difference
from tests.cli.support import NASTY, is_harmless


def evaluation(*results, name=None):
    return Report("evaluation", "answer", results, name)


def scored(*values, score="correct"):
    return [Result(str(id), "ok", scores={score: x}, inputs=id) for id, x in enumerate(values)]


def first_column(text):
    return [line.split()[0] for line in text.split("\n\n")[0].split("\n")[1:] if line[0] != " "]


def test_a_table_lists_the_changed_and_the_worst_first():
    results = [
        Result("good", "same", scores={"s": 0.9}),
        Result("poor", "same", scores={"s": 0.1}),
        Result("unscored", "same", score_errors={"s": "KeyError: 1"}),
        Result("moved", "changed", 2, expected=1, first_difference=Difference("price()", 10, 20)),
        Result("broken", "failed", error="ValueError: no"),
    ]
    report = Report("backtest", "order", results)
    assert first_column(str(report)) == ["broken", "moved", "unscored", "poor", "good"]
    assert first_column(report.table(lower_is_better=["s"]))[-1] == "poor"
    for part in ("at price(): 10 -> 20", "ValueError: no", "5 runs: 1 failed, 1 changed, 3 same"):
        assert part in str(report)
    assert "... and 3 more" in report.table(2)


def test_users_text_stays_text():
    own = {"scores": {NASTY: 0.5}, "score_errors": {NASTY: NASTY}, "error": NASTY + "\nx"}
    result = Result(NASTY, "ok", NASTY, first_difference=Difference(NASTY, reason=NASTY), **own)
    report = evaluation(result, name=NASTY)
    other = evaluation(replace(result, output=1), Result(NASTY * 2, "ok"))
    with pytest.raises(AssertionError) as failure:
        report.check(at_least={NASTY: 1})
    for text in map(str, (report, compare(report, other), failure.value)):
        assert is_harmless(text) and "[red]x[/]" in text


def test_the_json_form_is_strict_and_loads_back():
    report = evaluation(
        Result("a", "ok", {"x": [1]}, expected=None, scores={"b": True, "n": 0.5}, repetition=1),
        Result("b", "failed", error="E", first_difference=Difference("f()", new=None)),
        name="v1",
    )
    loaded = Report.from_json(json.dumps(report.to_json(), allow_nan=False))
    assert loaded == report and loaded.results[1].expected is ABSENT
    odd = evaluation(Result("a", "ok", [float("nan"), date(2030, 1, 31), b"x"]))
    assert odd.to_json()["results"][0]["output"] == ["NaN", "2030-01-31", "b'x'"]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2}', json.dumps(evaluation(Result("a", "fine")).to_json())]
)
def test_other_json_is_refused(text):
    with pytest.raises(UsageError, match="not a report"):
        Report.from_json(text)


def test_a_mean_on_its_threshold_passes():
    evaluation(*scored(0.7, 0.7, 0.7)).check(at_least={"correct": 0.7}, at_most={"correct": 0.7})


@pytest.mark.parametrize(
    ("results", "bounds", "reason"),
    [
        (scored(True, False), {"at_least": {"correct": 0.6}}, "is 0.5, which is below 0.6"),
        (scored(3.0), {"at_most": {"correct": 2}}, "above 2"),
        (scored(float("nan")), {"at_least": {"correct": 0}}, "is nan"),
        (scored(True), {"at_least": {"corect": 0}}, "no score 'corect'. The scores: correct"),
        ([], {}, "has no results"),
        ([*scored(True), Result("x", "failed", error="Boom")], {}, "x: failed, Boom"),
        ([*scored(True), Result("x", "paused")], {"at_least": {"correct": 1}}, "x: paused"),
        ([Result("x", "ok", score_errors={"judge": "Boom"})], {}, "judge raised Boom"),
    ],
)
def test_what_falls_short_or_was_not_judged_does_not_pass(results, bounds, reason):
    with pytest.raises(AssertionError, match=reason):
        evaluation(*results).check(**bounds)


def test_errors_and_changes_can_be_allowed():
    report = Report("backtest", "f", [Result(x, x) for x in ("same", "changed", "diverged")])
    report.check(max_errors=1, max_changed=2)
    with pytest.raises(AssertionError, match="2 of 3 runs differ"):
        report.check(max_errors=1, max_changed=1)


def test_cases_are_paired_by_id():
    before = evaluation(*scored(True, False, True, True, True, True))
    new = scored(True, True, False, True, True)
    new[3:] = Result("3", "failed"), replace(new[4], inputs="other"), Result("9", "ok")
    found = compare(before, evaluation(*reversed(new)))
    verdicts = [(pair.id, pair.verdict) for pair in found.pairs]
    assert verdicts == [("3", "worse"), ("2", "worse"), ("1", "better"), ("0", "same")]
    assert (found.only_before, found.only_after, found.other_inputs) == (["5"], ["9"], ["4"])
    assert (found.differences["correct"].value, found.differences["correct"].count) == (0, 3)
    assert first_column(str(found)) == ["3", "2", "1"]
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["counts"]["worse"] == 2
    with pytest.raises(AssertionError, match="3 earlier cases could not be judged"):
        found.check(max_drop={"correct": 0})
    found.check(max_drop={"correct": 0}, max_errors=3)


def test_a_comparison_has_thresholds():
    before, after = (evaluation(*scored(*costs, score="cost")) for costs in ([2, 4], [3, 4]))
    found = compare(before, after, lower_is_better=["cost"])
    assert found.counts == {"worse": 1, "same": 1}
    found.check(max_rise={"cost": 0.5})
    with pytest.raises(AssertionError, match=r"change of cost is 0\.5, which is above 0\.4"):
        found.check(max_rise={"cost": 0.4})
    with pytest.raises(AssertionError, match=r"is -0\.5, which is below -0\.4"):
        compare(after, before).check(max_drop={"cost": 0.4})
    with pytest.raises(AssertionError, match="no case in common"):
        compare(before, evaluation()).check()
