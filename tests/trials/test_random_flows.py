"""Generated flows survive their stops, and the trial notices an engine that is broken."""

import pytest

from flowfn._engine import claims, journal, writer
from flowfn._model import records
from tests.trials.random_flows.trial import random_flows


def test_a_stopped_flow_ends_as_an_undisturbed_one_does():
    report = random_flows(300)
    assert report.failures == {}
    assert report.counts["stops"] >= 300
    assert report.counts["answers"] >= 100


def identify_steps_by_position(monkeypatch):
    monkeypatch.setattr(claims, "step_key", lambda scope, *_: journal.step_key(scope, "", b""))
    monkeypatch.setattr(claims.Claims, "_check_namesake", lambda *_: None)
    return "the wrong result"


def release_results_before_their_commit(monkeypatch):
    def defer(self, step):
        self._attempt.release(step)
        return self._durability == "sync"

    monkeypatch.setattr(writer.Writer, "defer", defer)
    return "saw an ending that was not committed"


def forget_recorded_failures(monkeypatch):
    def last(entry):
        return entry.cancel or (entry.end if entry.end and entry.end.kind == records.DONE else None)

    monkeypatch.setattr(journal.Entry, "last", property(last))
    return "though the journal held its failure"


@pytest.mark.parametrize(
    "damage",
    [identify_steps_by_position, release_results_before_their_commit, forget_recorded_failures],
)
def test_the_trial_notices_a_broken_engine(monkeypatch, damage):
    symptom = damage(monkeypatch)
    problems = (
        problem for seed in range(1000) for problem in random_flows(1, seed).failures.get(seed, ())
    )
    assert any(symptom in problem for problem in problems)
