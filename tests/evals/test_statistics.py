"""The intervals, against SciPy and by how often they hold the true mean."""

import random

import pytest
from scipy import stats

from flowfn.evals._statistics import difference_of, mean_of, t_quantile


def coverage(draw, truth, trials=600):
    rng = random.Random(1)
    return sum((mean := draw(rng)).low <= truth <= mean.high for _ in range(trials)) / trials


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 200, 201, 5000])
def test_the_t_quantile(freedom):
    assert t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-7)


@pytest.mark.parametrize(("passed", "count"), [(0, 1), (0, 10), (7, 10), (10, 10), (181, 200)])
def test_booleans_get_wilsons_interval(passed, count):
    mean = mean_of([[case < passed] for case in range(count)])
    assert (mean.low, mean.high) == pytest.approx(
        stats.binomtest(passed, count).proportion_ci(method="wilson")
    )


def test_numbers_get_students_interval_over_the_means_of_the_cases():
    mean = mean_of([[1.0, 3.0], [4.5], [7.0, 8.0, 9.0]])
    assert (mean.value, mean.count) == (pytest.approx(14.5 / 3), 3)
    assert (mean.low, mean.high) == pytest.approx(
        stats.ttest_1samp([2, 4.5, 8], 0).confidence_interval()
    )


def test_a_change_of_numbers_gets_the_paired_interval():
    before, after = [3.0, 50.0, 7.5, 20.0], [3.5, 50.2, 8.4, 20.1]
    mean = difference_of([[x] for x in before], [[x] for x in after])
    assert (mean.low, mean.high) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )


def test_repeating_the_same_answers_does_not_narrow_an_interval():
    once = [[case % 3 > 0] for case in range(12)]
    assert mean_of([case * 20 for case in once]) == mean_of(once)


def test_few_or_equal_values_claim_no_certainty():
    assert mean_of([[0.7]]).low is mean_of([[0.7]] * 5).high is None
    unchanged = difference_of([[True]] * 5, [[True]] * 5)
    assert unchanged.low < -0.3 and unchanged.high > 0.3


@pytest.mark.parametrize("repetitions", [1, 5])
def test_intervals_cover_the_truth_though_cases_differ_in_how_hard_they_are(repetitions):
    def passes(rng, chances):
        return [[rng.random() < chance for _ in range(repetitions)] for chance in chances]

    def hardness(rng):
        return [rng.betavariate(0.8, 0.2) for _ in range(20)]

    def change(rng):
        chances = hardness(rng)
        return difference_of(passes(rng, chances), passes(rng, [0.9 * x for x in chances]))

    def numbers(rng):
        levels = [rng.gauss(5, 2) for _ in range(8)]
        return mean_of([[rng.gauss(x, 0.5) for _ in range(repetitions)] for x in levels])

    assert coverage(lambda rng: mean_of(passes(rng, hardness(rng))), 0.8) > 0.93
    assert coverage(change, -0.08) > 0.93
    assert 0.93 < coverage(numbers, 5) < 0.975
