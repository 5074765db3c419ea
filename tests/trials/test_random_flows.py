"""Generated flows survive their stops, and the trial notices an engine that is broken."""

import asyncio

import anyio
import pytest

from flowfn import InMemorySaver, entrypoint, interrupt, race, task
from flowfn._engine import calls, catching_up, journal, mail, sleeping, writer
from flowfn._model import records
from flowfn._runs import history
from tests.trials.random_flows.trial import random_flows


def test_a_stopped_flow_ends_as_an_undisturbed_one_does():
    report = random_flows(150)
    assert report.failures == {}
    assert report.counts["stops"] >= 300
    assert report.counts["answers"] >= 100
    assert min(report.counts[name] for name in ("messages", "races", "redos")) >= 50


def identify_steps_by_position(monkeypatch):
    monkeypatch.setattr(calls, "step_key", lambda scope, *_: journal.step_key(scope, "", b""))
    monkeypatch.setattr(calls, "warn", lambda *_: None)
    return "the wrong result"


def release_results_before_their_commit(monkeypatch):
    def defer(self, release):
        release()
        return self._durability == "sync"

    monkeypatch.setattr(writer.Writer, "defer", defer)
    return "saw an ending that was not committed"


def forget_recorded_failures(monkeypatch):
    def last(entry):
        return entry.cancel or (entry.end if entry.end and entry.end.kind == records.DONE else None)

    monkeypatch.setattr(journal.Entry, "last", property(last))
    return "though the journal held its failure"


def let_losers_keep_messages(monkeypatch):
    monkeypatch.setattr(mail.Mail, "give_back", lambda *_: None)
    return "these messages were lost"


def let_redo_keep_messages(monkeypatch):
    monkeypatch.setattr(history, "receipt_of", lambda *_: None)
    return "these messages were lost"


def ignore_what_came_first(monkeypatch):
    monkeypatch.setattr(catching_up, "end_in_turn", lambda *_: False)
    monkeypatch.setattr(sleeping, "_is_timed", lambda step: True)
    return "not won by what came first"


@pytest.mark.parametrize(
    "damage",
    [
        identify_steps_by_position,
        release_results_before_their_commit,
        forget_recorded_failures,
        let_losers_keep_messages,
        let_redo_keep_messages,
        ignore_what_came_first,
    ],
)
def test_the_trial_notices_a_broken_engine(monkeypatch, damage):
    symptom = damage(monkeypatch)
    problems = (
        problem for seed in range(1000) for problem in random_flows(1, seed).failures.get(seed, ())
    )
    assert any(symptom in problem for problem in problems)


# Faults that the trial found, reduced


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_new_question_is_no_mismatch_if_its_group_cut_an_answered_branch_short():
    answers, lateness = {}, iter([0, 5, 0])

    async def slow():
        await turns(next(lateness))
        answers["slow"] = interrupt("a")

    async def quick():
        answers["quick"] = interrupt("b"), interrupt("c")

    @entrypoint(checkpointer=InMemorySaver())
    async def flow():
        async with anyio.create_task_group() as group:
            group.start_soon(slow)
            group.start_soon(quick)
        return answers

    thread = flow.thread("t")
    for question in thread.run().interrupts:
        thread.answer(question.value.upper(), to=question)
    assert [question.value for question in thread.resume().interrupts] == ["c"]
    assert thread.resume("C").value == {"slow": "A", "quick": ("B", "C")}


def test_a_race_replays_in_a_branch_after_its_sibling_has_paused():
    raced, lateness = asyncio.Event(), iter([0, 5, 0])

    @task
    async def quick():
        return 1

    @task
    async def endless():
        await asyncio.Event().wait()

    async def racer():
        await turns(next(lateness))
        winner = await race(endless(), quick())
        raced.set()
        return winner

    async def asker():
        await raced.wait()
        return interrupt("a"), interrupt("b")

    @entrypoint(checkpointer=InMemorySaver())
    async def flow():
        return await asyncio.gather(racer(), asker())

    thread = flow.thread("t")
    thread.run()
    assert thread.resume("A").interrupts[0].value == "b"
    assert thread.resume("B").value == [1, ("A", "B")]
