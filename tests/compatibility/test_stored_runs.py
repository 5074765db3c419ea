"""What any released version stored must open, and resume without redoing finished work."""

import shutil
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from flowfn import Command, DatabaseStore, ReplayMismatch, SqliteSaver
from flowfn.testing import FakeClock
from tests.compatibility import stored_programs as programs

RELEASED_FORMATS = [1, 2]
STATUSES = ["paused", "sleeping", "failed", "done"]


@contextmanager
def copies_of(format, folder, options):
    def open_copy(name):
        source = Path(__file__).with_name(f"format_{format}") / f"{name}.db"
        path = shutil.copyfile(source, folder / source.name)
        return stack.enter_context(SqliteSaver(path, **options.get(name, {})))

    programs.ran.clear()
    with ExitStack() as stack, FakeClock(programs.WRITTEN_AT + timedelta(days=2)):
        yield open_copy


@pytest.fixture(params=RELEASED_FORMATS)
def stored(request, tmp_path):
    with copies_of(request.param, tmp_path, programs.OPTIONS) as open_copy:
        yield open_copy


def finish(flow, status):
    """The run's value, and what its wait gave it."""
    thread = flow.thread(status)
    outcome = thread.outcome()
    assert outcome.status == status
    assert "done" in {step.status for step in thread.steps()}
    if status == "paused":
        assert [asked.value for asked in outcome.interrupts] == [{"ask": "Go on?"}]
        return thread.resume(True).value, True
    if status == "failed":
        assert isinstance(outcome.error, ConnectionError)
    return (outcome if status == "done" else thread.resume()).value, status


@pytest.mark.parametrize("status", STATUSES)
def test_flows(stored, status):
    value, answer = finish(programs.flows(stored("flows"))[0], status)
    assert value == (programs.Size.LARGE, Decimal(3), 7, programs.WRITTEN_AT, ("L3", answer))
    assert programs.ran == ([] if status == "done" else ["dispatch"])


def test_a_chat_and_its_store(stored):
    saver, lines = stored("flows"), [letter * 400 for letter in "abcdef"]
    thread = programs.flows(saver)[1].thread("chat")
    assert thread.start(lines[-1]).value == lines
    assert [run.value for run in thread.runs()] == [lines[:count] for count in range(1, 7)]
    assert DatabaseStore(saver).get(("lines",), "b").value == {"text": lines[1]}


def test_our_classes_are_found_under_their_stored_names(stored):
    loaded = programs.classes(stored("flows")).outcome().value
    assert {Command, ReplayMismatch} < set(loaded) <= set(programs.named_in_pickles())


@pytest.mark.parametrize("name", ["flows", "signed"])
def test_answers_and_messages(stored, name):
    listening = programs.flows(stored(name))[2]
    [outcome] = listening.threads(labels={"desk": "north"}, status="queued")
    value = listening.thread(outcome.thread_id).resume().value
    assert value == ["L0", (1, b"one"), date(2026, 3, 1), {2}]
    assert programs.ran == []


@pytest.mark.parametrize("status", STATUSES)
def test_graphs(stored, status):
    state, answer = finish(programs.graph(stored("graphs")), status)
    assert state == {"how": status, "parts": [1, 2, 3, answer]}
    assert programs.ran == ([] if status == "done" else ["total"])


@pytest.mark.parametrize("status", STATUSES)
def test_agents(stored, status):
    state, answer = finish(programs.agent(stored("agents")), status)
    said = [message.content for message in state["messages"]]
    assert said == [status, "", f"refunded: {answer}", f"refunded: {answer}"]
    left = {"done": [], "failed": ["last model call"]}
    assert programs.ran == left.get(status, ["refund", "last model call"])
