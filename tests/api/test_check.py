"""check_runs tells what a deploy would break, and is silent about code that has not changed."""

import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest

import flowfn
from flowfn import ReplayMismatch, SqliteSaver, UsageError, entrypoint, interrupt, task
from flowfn._checking.runs import acheck_runs, check_runs
from flowfn._engine.spec import task_names

ran = []


@task
def work(n=0):
    ran.append(n)
    return n


@task
def review(n):
    ran.append("review")
    return work(n).result(), interrupt(f"Is {n} fine?")


@task
def broken(n):
    ran.append("broken")
    raise ValueError(n)


@pytest.fixture
def flow_of(saver):
    return lambda fn, **options: entrypoint(fn, name="job", checkpointer=saver, **options)


def verdict(flow):
    ran.clear()
    [finding] = check_runs(flow)
    assert ran == []
    return finding.verdict, " ".join(finding.reasons)


def asks():
    return work(1).result(), flowfn.now(), interrupt("Go on?"), work(2).result()


def sleeps():
    work(1).result()
    flowfn.sleep(3600)


def receives():
    return work(1).result(), flowfn.receive("news")


def fails():
    return work(1).result(), broken(2).result()


def compensates():
    try:
        broken(1).result()
    except ValueError:
        work(2).result()
        raise


async def branches():
    async def branch(n):
        return await work(await work(n) + 10)

    await asyncio.gather(branch(1), branch(2))
    return interrupt("Go on?")


async def races():
    return await flowfn.race(work(1), task(flowfn.asleep)(3600)), interrupt("Go on?")


@entrypoint
def inner(n):
    return work(n).result(), interrupt("Inner?")


def nests():
    return work(1).result(), inner(2)


@pytest.mark.parametrize("fn", [asks, sleeps, receives, fails, compensates, branches, races, nests])
def test_unchanged_code_is_ok(flow_of, fn):
    flow = flow_of(fn)
    with suppress(ValueError):
        flow.thread("t").run()
    assert verdict(flow) == ("ok", "")


def test_a_run_that_will_raise_for_its_answer_is_ok(flow_of):
    def job():
        if not interrupt("Go on?"):
            raise ValueError("declined")

    flow = flow_of(job, retry_policy=flowfn.RetryPolicy(initial_interval=600, retry_on=ValueError))
    flow.thread("t").run()
    flow.thread("t").answer(False)
    assert verdict(flow) == ("ok", "")


def test_steps_inside_a_task_are_named_as_unchecked(flow_of):
    flow = flow_of(lambda: review.map(range(3)))
    flow.thread("t").run()
    assert verdict(flow) == (
        "unchecked",
        "The steps inside review(n=0) and 2 more were not replayed, as no task is run.",
    )


def crash_in_map(flow_of):
    @task(name="item")
    def item(n, scale=1):
        ran.append(n)
        if n == 20:
            raise KeyboardInterrupt
        return n

    with pytest.raises(KeyboardInterrupt):
        flow_of(lambda: item.map(range(50), concurrency=4)).thread("t").run()
    return item


@pytest.mark.parametrize(
    ("items", "shared", "expected"),
    [
        (range(50), {}, "ok"),
        (range(49, -1, -1), {}, "ok"),
        (range(1, 51), {}, "unchecked"),
        (range(50), {"scale": 2}, "repeats"),
    ],
)
def test_a_run_that_crashed_in_a_map(flow_of, items, shared, expected):
    item = crash_in_map(flow_of)
    [finding] = check_runs(flow_of(lambda: item.map(items, shared=shared)))
    assert finding.verdict == expected


def reworded():
    return work(1).result(), flowfn.now(), interrupt("Shall we?")


def other_argument():
    return work(5).result(), flowfn.now(), interrupt("Go on?")


@pytest.mark.parametrize("edited", [reworded, other_argument])
def test_a_mismatch_is_foretold(flow_of, edited):
    flow_of(asks).thread("t").run()
    found, reason = verdict(flow_of(edited))
    with pytest.raises(ReplayMismatch) as raised:
        flow_of(edited).thread("t").resume("yes")
    assert (found, reason) == ("mismatch", str(raised.value))


def test_a_mismatch_in_an_inner_flow(flow_of):
    flow_of(nests).thread("t").run()
    edited = entrypoint(lambda n: work(n + 1).result(), name="inner")
    assert verdict(flow_of(lambda: (work(1).result(), edited(2))))[0] == "mismatch"


def test_a_renamed_task_without_arguments_would_repeat(flow_of):
    def job(name):
        return flow_of(lambda: (task(lambda: ran.append(1), name=name)().result(), interrupt("?")))

    job("bill").thread("t").run()
    task_names.discard("bill")  # As after a restart.
    found, reason = verdict(job("charge"))
    assert found == "repeats"
    assert "charge() would run anew, while the record of bill() goes unused" in reason


def test_other_arguments_repeat_where_they_may_run(flow_of):
    flow_of(asks).thread("t").run()
    assert verdict(flow_of(other_argument, on_mismatch="run"))[0] == "repeats"


def test_a_sleep_of_another_length_would_begin_again(flow_of):
    flow_of(sleeps).thread("t").run()
    assert verdict(flow_of(lambda: (work(1).result(), flowfn.sleep(7200))))[0] == "repeats"


def test_an_added_step_hides_the_rest_unless_it_is_patched(flow_of):
    flow_of(asks).thread("t").run()
    found, reason = verdict(flow_of(lambda: (broken(1).result(), asks())))
    assert found == "unchecked"
    assert reason.startswith("broken(n=1) would run first")
    guarded = flow_of(lambda: (flowfn.patched("new") and broken(1).result(), asks()))
    assert verdict(guarded) == ("ok", "")


@pytest.mark.parametrize("edited", [lambda: 1 / 0, lambda required: None])
def test_code_that_cannot_get_there_fails(flow_of, edited):
    flow_of(asks).thread("t").run()
    assert verdict(flow_of(edited))[0] == "fails"


def test_what_only_the_caller_has_is_no_alarm(flow_of):
    flow = flow_of(lambda: (flowfn.get_runtime().context["user"], asks()))
    flow.thread("t", context={"user": 1}).run()
    assert verdict(flow)[0] == "unchecked"
    flow.thread("t").delete()
    flow = flow_of(lambda connection: asks())
    with closing(sqlite3.connect(":memory:")) as connection:
        flow.thread("t").run(connection)
    assert verdict(flow)[0] == "unchecked"


async def test_only_unfinished_runs_count_and_other_flows_on_request(flow_of, saver):
    flow, other = flow_of(asks), entrypoint(asks, name="other", checkpointer=saver)
    for thread in (flow.thread("open"), flow.thread("done"), other.thread("other")):
        await thread.arun()
    await flow.thread("done").aresume(True)
    assert [each.thread_id for each in await acheck_runs(flow)] == ["open"]
    assert [each.verdict for each in await acheck_runs(flow, others=True)] == ["ok", "unchecked"]
    with pytest.raises(UsageError, match="@entrypoint"):
        await acheck_runs(asks)


def test_nothing_is_written(tmp_path):
    with SqliteSaver(tmp_path / "runs.db") as saver:
        flows = [entrypoint(fn, checkpointer=saver) for fn in (asks, receives, nests)]
        for flow in flows:
            flow.thread(flow.name).run()
        flows[0].thread("asks").answer(True)
        flows[1].thread("receives").send("news", 1)
        with closing(sqlite3.connect(saver.path)) as watcher:
            before = watcher.execute("PRAGMA data_version").fetchall()
            assert [each.verdict for each in check_runs(*flows)] == ["ok"] * 3
            assert watcher.execute("PRAGMA data_version").fetchall() == before
