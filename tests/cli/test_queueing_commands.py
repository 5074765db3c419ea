import os
from datetime import datetime, timedelta, timezone

import pytest

from flowfn import Worker, entrypoint, interrupt
from flowfn._cli.database import open_database
from flowfn._hosts.calling import blocking
from flowfn._runs import bulk
from flowfn.testing import FakeClock
from tests.cli.support import NASTY, Terminal, copy, flowfn, is_harmless, write


def body(how):
    return 1 / 0 if how == "failed" else interrupt("?") if how == "paused" else how


job = entrypoint(body, name="job")


def leave(flow=job, **threads):
    for name, how in threads.items():
        flow.thread(name, labels={"team": name[0]}).enqueue(how)
    Worker(flow).run(until_idle=True)


def statuses(flow=job):
    return {run.thread_id: run.status for run in flow.threads()}


def test_retry_takes_one_thread(cli):
    leave(a="failed", b="done")
    ran = cli("retry", "a", "--priority", "-2", "--delay", "1h", "--deadline", "2100-01-01T00:00Z")
    assert ran.out.startswith("Retried its run. Thread a is queued: delayed until ")
    shown = cli("show", "a", "--json").json
    assert (shown["priority"], shown["deadline"]) == (-2, "2100-01-01T00:00:00+00:00")
    assert "Priority: -2\nDeadline: " in cli("show", "a").out
    assert "Nothing to retry" in cli("retry", "a").out
    assert cli("retry", "b").code == cli("retry", "nobody").code == 2


def test_filters_choose_the_runs(cli):
    other = entrypoint(body, name="other")
    leave(a1="failed", a2="paused", a3="done", b1="failed", b2="paused", b3="paused")
    leave(other, a4="failed")
    ran = cli("retry", "--flow", "job", "-l", "team=a", "--yes")
    assert (ran.err, ran.out) == ("1 run matches (1 failed): a1\n", "Retried 1 run.\n")
    ran = cli("cancel", "-s", "paused", "--limit", 2, "-y", "--json")
    assert ran.json == {"matched": 2, "done": 2, "changed": [], "refused": {}}
    assert list(statuses().values()) == ["queued", "paused", "done", "failed", *["cancelled"] * 2]
    assert statuses(other) == {"a4": "failed"}
    assert cli("cancel", "--flow", "none").err == "No runs match.\n"


def test_families_are_chosen_and_cancelled_together(cli):
    parent = entrypoint(lambda: job.spawn("paused").result(), name="parent")
    for name in "pq":
        parent.thread(name).run()
    assert cli("cancel", "--parent", "p").err.startswith("1 run matches")
    assert cli("cancel", "--no-children").err.startswith("2 runs match (2 paused): p, q")
    assert cli("cancel", "-s", "paused", "--yes").out == "Cancelled 4 runs.\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("cancel --yes", "Give a THREAD"),
        ("retry --limit 1 --yes", "Give a THREAD"),
        ("cancel a --flow job", "not both"),
        ("cancel --flow job", "add --yes"),
        ("retry -s failed", "add --yes"),
        ("retry -s paused --yes", "Only runs that are failed"),
        ("retry a --delay 30", "neither a duration nor a time"),
        ("retry a --delay 2h --deadline 1h", "a later --deadline"),
        ("run app.py --delay 1h", "go with --enqueue"),
        ("run app.py --enqueue --if-unfinished skip", "--thread"),
    ],
)
def test_a_refusal_changes_nothing(cli, words, advice):
    leave(a="failed")
    ran = cli(*words.split())
    assert (ran.code, advice in ran.err, statuses()) == (2, True, {"a": "failed"})


def test_a_run_past_its_deadline_is_reported_and_the_rest_are_retried(cli):
    with FakeClock() as clock:
        job.thread(NASTY, deadline=60).enqueue("failed")
        leave(a="failed")
        clock.advance(60)
        ran = cli("retry", "-s", "failed", "--yes")
    assert (ran.code, ran.out, "later --deadline" in ran.err) == (2, "Retried 1 run.\n", True)
    assert is_harmless(ran.err)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_what_changed_since_the_count_is_left_alone(kind, request, monkeypatch):
    monkeypatch.setattr(bulk, "_PER_PAGE", 2)
    monkeypatch.setattr(bulk, "_PER_BATCH", 2)
    location = request.getfixturevalue("postgres_url") if kind == "postgres" else "runs.db"
    flow = entrypoint(body, checkpointer=location)
    leave(flow, **dict.fromkeys("abcde", "paused"))
    saver = open_database(location)._saver
    matches = blocking(bulk.find, saver, ["paused"])
    flow.thread("a").answer(1)
    flow.thread("b").delete()
    flow.thread("c", if_unfinished="cancel").start("paused")
    report = blocking(bulk.cancel, saver, matches)
    assert (report.done, report.changed) == (2, ["a", "b", "c"])
    assert statuses(flow) == {"a": "queued", "c": "paused", "d": "cancelled", "e": "cancelled"}
    saver.close()


@pytest.mark.slow
def test_it_asks_at_a_terminal():
    leave(a="paused", b="paused")
    for typed, code, status in [("\n", 2, "paused"), ("y\n", 0, "cancelled")]:
        terminal = Terminal("cancel", "--flow", "job")
        terminal.type(typed)
        ended, seen = terminal.finish()
        assert (ended, "Cancel 2 runs? [y/N]" in seen) == (code, True)
        assert set(statuses().values()) == {status}


@pytest.mark.slow
def test_run_enqueues_with_the_options():
    write("app.py", "@entrypoint\ndef echo(word): return word")
    options = "--enqueue", "-t", "t", "--priority", "-4", "--delay", "1h", "--deadline", "1d"
    assert "is queued: delayed until" in flowfn("run", "app.py", "a", *options).err
    assert "keeps its priority" in flowfn("run", "app.py", "a", *options).err
    shown = flowfn("run", "app.py", "b", *options, "--if-unfinished", "replace", "--json").json
    assert (shown["args"], shown["priority"]) == ("word='b'", -4)
    assert datetime.fromisoformat(shown["deadline"]) > datetime.now(timezone.utc) + timedelta(0.9)


def test_a_copy_keeps_delays_and_deadlines():
    with FakeClock() as clock:
        job.thread("delayed", delay=60).enqueue("done")
        job.thread("late", deadline=60).run("paused")
        copied = entrypoint(body, name="job", checkpointer="copy.db")
        leave(copied, first="done")
        copy(os.environ["FLOWFN_CHECKPOINTER"], "copy.db")
        clock.advance(60)
        leave(copied)
    assert statuses(copied) == {"delayed": "done", "first": "done", "late": "cancelled"}
