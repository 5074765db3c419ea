import asyncio
from functools import partial

import numpy as np
import pytest

from flowfn import InMemorySaver, UsageError, entrypoint, task
from flowfn._hosts.calling import awaiting, blocking
from flowfn.evals import Case, Step, evaluate
from flowfn.evals._scoring import Scorers


@pytest.fixture(params=["sync", "async"])
def score(request):
    """Score outside any flow, as a backtest does."""

    def call(scorers, **offered):
        work = partial(Scorers(scorers).score, **{"inputs": 1, "output": 2, **offered})
        return blocking(work) if request.param == "sync" else asyncio.run(awaiting(work))

    return call


def plain(output):
    return output


async def waiting(output):
    await asyncio.sleep(0)
    return output


class Judge:
    def __call__(self, output):
        return output

    @task
    def method(self, output):
        return output


KINDS = {
    "plain": plain,
    "async": waiting,
    "task": task(plain),
    "async task": task(waiting),
    "inline task": task(plain, inline=True),
    "inline async task": task(waiting, inline=True),
    "object": Judge(),
    "method": Judge().method,
    "partial": partial(lambda weight, output: weight * output, 1),
    "positional": lambda output, /: output,
    "gives a future": lambda output: task(plain)(output),
    "gives a coroutine": lambda output: waiting(output),
}


def test_any_kind_of_function_scores(score):
    assert score(KINDS) == (dict.fromkeys(KINDS, 2), {})


@pytest.mark.parametrize("left_out", [(), ("async", "async task", "inline async task")])
def test_any_kind_of_function_scores_in_an_evaluation(left_out):
    kinds = {name: fn for name, fn in KINDS.items() if name not in left_out}
    [result] = evaluate(entrypoint(plain), [Case(2)], kinds, checkpointer=InMemorySaver()).results
    assert (result.scores, result.score_errors) == (dict.fromkeys(kinds, 2), {})


def test_scorers_of_one_name_are_numbered(score):
    assert list(score([plain] * 3).scores) == ["plain", "plain_2", "plain_3"]


def test_a_scorer_gets_what_it_names(score):
    def scorer(metadata, old_output, inputs, *, outputs, reference_outputs, steps, own=7, **rest):
        given = [metadata, old_output, inputs, outputs, reference_outputs, steps, own, rest]
        return given == [{"a": 1}, 3, 1, 2, 3, ["step"], 7, {}]

    scored = score(scorer, expected=3, metadata={"a": 1}, steps=lambda: ["step"])
    assert scored.scores == {"scorer": True}


def test_an_absent_expectation_is_not_none(score):
    scorers = {"needs": lambda expected: expected is None, "may": lambda expected=5: expected}
    scores, errors = score(scorers)
    assert scores == {"may": 5}
    assert "no `expected`" in errors["needs"]
    assert score(scorers, expected=None).scores == {"needs": True}


@pytest.mark.parametrize(
    ("returned", "scores"),
    [
        (np.bool_(True), {"it": True}),
        (np.float32(0.5), {"it": 0.5}),
        ({"a": 1, "b": False}, {"a": 1.0, "b": False}),
        ({}, {}),
        ({"key": "k", "score": 1, "comment": "fine"}, {"k": 1.0}),
        ({"score": True, "comment": "fine"}, {"it": True}),
        ({"f1": 0.5, "comment": "fine"}, {"f1": 0.5}),
        ([{"key": "a", "score": 1}, {"key": "b", "score": 0}], {"a": 1.0, "b": 0.0}),
    ],
)
def test_what_a_scorer_may_return(score, returned, scores):
    scored = score({"it": lambda: returned})
    assert repr(scored.scores) == repr(scores)
    assert scored.errors == {}


def test_a_bad_scorer_spoils_only_its_own_score(score):
    nonsense = [None, "good", float("nan"), 10**400, [1], {1: 1}, {"a": 1, "b": "x"}, {"first": 0}]
    bad = {f"bad {n}": lambda value=value: value for n, value in enumerate(nonsense)}
    bad |= {"raises": lambda: 1 / 0, "stops": lambda: next(iter(())), "task": task(lambda: 1 / 0)}
    scores, errors = score({"first": plain, **bad, "last": plain})
    assert scores == {"first": 2, "last": 2}
    assert errors.keys() == bad.keys()
    assert errors["task"].startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("scorers", "message"),
    [
        ([lambda run, example: 1], "`run`, which nothing fills"),
        (["exact"], "list of functions"),
        ([Judge], "list of functions"),
    ],
)
def test_scorers_that_cannot_work_are_refused(scorers, message):
    with pytest.raises(UsageError, match=message):
        Scorers(scorers)


def test_steps_have_their_values():
    @task
    def invert(n):
        return 1 / n

    @task
    def outer(n):
        return invert(n).result()

    @entrypoint
    def flow(n):
        outer(n).result()
        invert(0).exception()

    seen = []
    evaluate(flow, [Case(2)], lambda steps: seen.extend(steps) or {}, checkpointer=InMemorySaver())
    assert seen == [
        Step("outer", "outer(n=2)", result=0.5),
        Step("invert", "invert(n=2)", result=0.5, depth=1),
        Step("invert", "invert(n=0)", "failed", error="ZeroDivisionError: division by zero"),
    ]


def test_what_a_scorer_changes_reaches_no_other(score):
    output = [2, 1]
    scorers = {
        "top": lambda output: output.sort() or output.pop(),
        "size": lambda output: len(output),
    }
    assert (score(scorers, output=output).scores, output) == ({"top": 2, "size": 2}, [2, 1])
