"""Pruning deletes what is old, and leaves the rest whole."""

import random
import sqlite3
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

import flowfn
from flowfn import SqliteSaver, StorageError, UsageError, entrypoint, interrupt, task
from flowfn._checkpointers import pruning
from flowfn._checkpointers.pruning import Pruned, aprune, prune
from flowfn._runs import scratch
from flowfn.testing import FakeClock

DAY = 86400


@pytest.fixture
def clock():
    with FakeClock() as clock:
        yield clock


def chat(text, *, previous=None):
    task(len)(text).result()
    if text == "ask":
        interrupt("Go on?")
    if text == "fail":
        raise ValueError(text)
    return [*(previous or []), text]


def ids(flow):
    return [each.thread_id for each in flow.threads()]


def test_by_age_status_and_flow(saver, clock):
    flow = entrypoint(chat, checkpointer=saver)
    for text in ("done", "ask", "fail"):
        with suppress(ValueError):
            flow.thread(text).run(text)
    clock.advance(2 * DAY)
    flow.thread("new").run("new")
    assert prune(saver, older_than=DAY, flow="another") == Pruned(0, (), ())
    assert prune(saver, older_than=DAY, dry_run=True) == Pruned(1, ("done",), ())
    assert ids(flow) == ["ask", "done", "fail", "new"]
    assert prune(saver, older_than=DAY, flow="chat") == Pruned(1, ("done",), ())
    assert prune(saver, older_than=DAY, status=["failed", "crashed"]).threads == ("fail",)
    assert ids(flow) == ["ask", "new"]


@pytest.mark.parametrize("last", ["ask", "cancelled", "more"])
def test_what_remains_loads_and_has_its_previous(saver, clock, last):
    thread = entrypoint(chat, checkpointer=saver).thread("t")
    texts = [random.Random(n).randbytes(200).hex() for n in range(20)]
    for text in texts[:15]:
        thread.start(text)
    clock.advance(2 * DAY)
    for text in texts[15:]:
        thread.start(text)
    assert prune(saver, older_than=DAY) == Pruned(14, (), ("t",))
    assert [run.value for run in thread.runs()] == [texts[:n] for n in range(15, 21)]
    clock.advance(2 * DAY)
    thread.start("more" if last == "more" else "ask")
    if last == "cancelled":
        thread.cancel()
    assert prune(saver, older_than=DAY).runs == 5
    if last == "ask":
        assert thread.resume(True).value == [*texts, "ask"]
    elif last == "cancelled":
        assert thread.start("next").value == [*texts, "next"]
    else:
        thread.redo("len")
        assert thread.resume().value == [*texts, "more"]


def test_a_new_message_keeps_its_thread(saver, clock):
    thread = entrypoint(lambda: flowfn.receive("news"), checkpointer=saver).thread("t")
    thread.send("news", 1)
    thread.run()
    clock.advance(2 * DAY)
    thread.send("news", 2)
    assert prune(saver, older_than=DAY).runs == 0
    assert thread.start().value == 2


def test_a_run_that_is_executing_stays(saver):
    flow = entrypoint(lambda: prune(saver, older_than=0, status="crashed").runs, checkpointer=saver)
    assert flow.thread("t").run().value == 0


@pytest.fixture
def between_batches(monkeypatch):
    """Each batch makes one deletion, and the next of these functions is called before it."""
    hooks, commit = [], scratch.commit

    async def hooked(*arguments):
        if hooks:
            hooks.pop(0)()
        return await commit(*arguments)

    monkeypatch.setattr(pruning, "scratch", SimpleNamespace(**{**vars(scratch), "commit": hooked}))
    monkeypatch.setattr(pruning, "_BATCH_SECONDS", 0)
    monkeypatch.setattr(pruning, "_THREADS_PER_PLAN", 2)
    return hooks


@pytest.mark.parametrize("batches", range(4))
def test_a_thread_that_goes_on_between_batches_keeps_what_it_needs(
    saver, clock, between_batches, batches
):
    flow = entrypoint(chat, checkpointer=saver)
    for text in ("a", "b", "c", "ask"):
        flow.thread("t").start(text)
    for name in "suv":
        flow.thread(name).run(name)
    clock.advance(2 * DAY)
    between_batches += [*[lambda: None] * batches, lambda: flow.thread("t").answer(True)]
    pruned = prune(saver, older_than=DAY, status=["done", "paused"])
    assert pruned == Pruned(5, ("s", "u", "v"), ("t",))
    assert flow.thread("t").resume().value == ["a", "b", "c", "ask"]


def test_a_branch_that_begins_after_the_plan_keeps_its_previous(saver, clock, between_batches):
    flow, config = entrypoint(chat, checkpointer=saver), {"configurable": {"thread_id": "t"}}
    flow.invoke("a", config)
    first = flow.get_state(config).config
    for word in "bcd":
        flow.invoke(word, config)
    clock.advance(2 * DAY)
    between_batches.append(lambda: flow.invoke("ask", first))
    assert prune(saver, older_than=DAY) == Pruned(1, (), ("t",))
    assert flow.thread("t").resume(True).value == ["a", "ask"]


async def test_each_run_goes_whole_or_not_at_all(tmp_path, between_batches):
    with SqliteSaver(tmp_path / "runs.db") as saver:
        flow = entrypoint(chat, checkpointer=saver)
        for name in "abc":
            await flow.thread(name).arun(name)
        with closing(sqlite3.connect(saver.path, isolation_level=None)) as other:
            other.execute(
                "CREATE TRIGGER fault BEFORE DELETE ON flowfn_results WHEN old.run = 3 "
                "BEGIN SELECT raise(FAIL, 'disk trouble'); END"
            )
            with pytest.raises(StorageError, match="disk trouble"):
                await aprune(saver, older_than=0)
            assert [each.value for each in flow.threads()] == [["c"]]
            assert len(await flow.thread("c").asteps()) == 1
            other.execute("DROP TRIGGER fault")
            assert (await aprune(saver, older_than=0)).runs == 1
            for table in ("runs", "journal", "results", "waits"):
                assert other.execute(f"SELECT * FROM flowfn_{table}").fetchall() == []


@pytest.mark.parametrize(
    "options", [{"status": "running"}, {"status": []}, {"status": "old"}, {"older_than": -1}]
)
def test_bad_options_are_refused(saver, options):
    with pytest.raises(UsageError):
        prune(saver, **{"older_than": 0, **options})


def test_no_branch_begins_where_previous_was_pruned(saver, clock):
    flow, config = entrypoint(chat, checkpointer=saver), {"configurable": {"thread_id": "t"}}
    for word in "abc":
        flow.invoke(word, config)
    clock.advance(2 * DAY)
    flow.invoke("d", config)
    prune(saver, older_than=DAY)
    with pytest.raises(flowfn.ThreadConflict, match="was pruned"):
        flow.invoke(None, list(flow.get_state_history(config))[-1].config)
    assert flow.invoke("e", config) == list("abcde")
