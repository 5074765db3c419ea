import pickle
import threading
import uuid
from functools import partial

import pytest

from flowfn import (
    RunCancelled,
    RunPaused,
    SerializationError,
    SqliteSaver,
    ThreadConflict,
    UnknownThread,
    entrypoint,
    interrupt,
    task,
)
from tests.hosts.support import LOOPS, PATIENCE, call


@pytest.fixture
def ran():
    return []


@pytest.fixture
def order(saver, ran):
    @task(name="quote")
    def quote(qty):
        ran.append(qty)
        return 12 // qty

    @entrypoint(checkpointer=saver, name="order")
    def order(item, qty=1):
        total = quote(qty).result()
        return (item, interrupt(f"Charge {total}?")) if item != "free" else total

    return order


@pytest.fixture(params=["sync", *LOOPS])
def do(request, order):
    """Call a method of the thread "t", or its async twin."""
    return partial(call, request.param, order.thread("t"))


def test_run_starts_continues_or_returns_what_is_recorded(do, ran):
    first, again = do("run", "book", 2), do("run", qty=2, item="book")
    assert (again.run_id, again.interrupts) == (first.run_id, first.interrupts)
    assert do("answer", "yes").status == "queued"
    assert do("run", "book", 2).value == do("run", "book", 2).value == ("book", "yes")
    assert ran == [2]


def test_run_refuses_other_arguments(do):
    do("run", "free")
    with pytest.raises(ThreadConflict, match=r"`qty`.*start\(\)"):
        do("run", "free", 2)
    assert do("run", "free", 1).value == 12


def test_a_failed_run_is_stored_and_tried_again(do, ran):
    for method, args in (("run", ["book", 0]), ("run", ["book", 0]), ("resume", [])):
        with pytest.raises(ZeroDivisionError):
            do(method, *args)
    outcome = do("outcome")
    assert (outcome.status, type(outcome.error), ran) == ("failed", ZeroDivisionError, [0] * 3)
    with pytest.raises(ZeroDivisionError):
        _ = outcome.value


def test_start_adds_a_run(do, ran):
    started = [do("start", "free", qty) for qty in (1, 1, 2)]
    assert [(r.run_id, r.value) for r in do("runs")] == [(r.run_id, r.value) for r in started]
    assert do("outcome").run_id == started[-1].run_id
    assert ran == [1, 1, 2]


def test_steps_show_the_journal(do):
    do("run", "book", 2)
    shown = [(step.name, step.args, step.status, step.result) for step in do("steps")]
    assert shown[0] == ("quote", "qty=2", "done", "6")
    assert (shown[1][0], shown[1][2]) == ("interrupt", "waiting")
    do("resume", False, by="finance")
    assert (do("steps")[1].result, do("steps")[1].answered_by) == ("False", "finance")


def test_delete_removes_one_thread(do, order, ran):
    order.thread("t2").run("book", 3)
    do("run", "book")
    do("delete")
    do("delete")
    with pytest.raises(UnknownThread):
        do("outcome")
    assert do("run", "free").value == 12
    assert order.thread("t2").resume(None).value == ("book", None)
    assert ran == [3, 1, 1]


def test_if_unfinished_decides_what_start_does(order):
    first = order.thread("t").start("book")
    with pytest.raises(ThreadConflict, match="if_unfinished"):
        order.thread("t").start("free")
    assert order.thread("t", if_unfinished="continue").start("free").run_id == first.run_id
    assert order.thread("t", if_unfinished="cancel").start("free").value == 12
    cancelled, _ = order.thread("t").runs()
    assert (cancelled.status, cancelled.interrupts) == ("cancelled", ())
    with pytest.raises(RunCancelled):
        _ = cancelled.value
    assert order.thread("t", if_unfinished="continue").start("free", 2).value == 6


def test_a_paused_outcome(order):
    for outcome in (order.thread("t").run("book"), order.thread("t").outcome()):
        assert (outcome.thread_id, outcome.status) == ("t", "paused")
        assert (outcome.error, outcome.wake_at) == (None, None)
        assert "Charge 12?" in repr(outcome)
        with pytest.raises(RunPaused, match="resume") as caught:
            _ = outcome.value
        assert pickle.loads(pickle.dumps(caught.value)).outcome.interrupts == outcome.interrupts


def test_a_listed_outcome_can_be_pickled(order):
    order.thread("t").run("free")
    assert pickle.loads(pickle.dumps(order.threads()))[0].value == 12


def test_an_argument_that_cannot_be_stored_continues_only_through_run(saver):
    flow = entrypoint(lambda lock: interrupt("Sure?"), checkpointer=saver)
    with pytest.raises(SerializationError, match=r"run\(\)"):
        flow.thread("t").start(threading.Lock())
    flow.thread("t").run(threading.Lock())
    flow.thread("t").answer("yes")
    with pytest.raises(ThreadConflict, match=r"run\("):
        flow.thread("t").resume()
    assert flow.thread("t").run(threading.Lock()).value == "yes"


def test_any_text_number_or_uuid_is_an_id(order):
    ids = [0, uuid.UUID(int=1), "'; DROP TABLE flowfn_runs; --", "é" * 512, "a\nb", "%", "T", "t"]
    for each in ids:
        order.thread(each).run("free")
    assert [outcome.thread_id for outcome in order.threads()] == sorted(map(str, ids))


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_threads_filters_and_pages(order, saver, caller):
    order.thread("c", labels={"team": "a"}).run("free")
    order.thread("b", labels={"team": "ab", "rush": ""}).run("book")
    order.thread("a", labels={"team": "a", "rush": ""}).run("book")
    entrypoint(lambda: 1, checkpointer=saver)()

    def listed(**options):
        return "".join(each.thread_id for each in call(caller, order, "threads", **options))

    assert listed() == listed(status=["done", "paused"]) == "abc"
    assert (listed(status="paused"), listed(status="crashed")) == ("ab", "")
    assert (listed(labels={"team": "a"}), listed(labels={"team": "a", "rush": ""})) == ("ac", "a")
    assert (listed(limit=2), listed(limit=1, after="a"), listed(limit=0)) == ("ab", "b", "")
    assert listed(status="done", limit=1) == "c"


def test_the_default_checkpointer_is_the_variable_or_else_a_local_file(tmp_path, monkeypatch):
    flow = entrypoint(lambda x: x, name="flow")
    flow.thread("t").run("variable")
    monkeypatch.delenv("FLOWFN_CHECKPOINTER")
    monkeypatch.chdir(tmp_path)
    flow.thread("t").run("local")
    for value, path in {"variable": "default.db", "local": ".flowfn/runs.db"}.items():
        for given in (path, f"sqlite:///{path}", tmp_path / path, SqliteSaver(path)):
            assert entrypoint(abs, name="flow", checkpointer=given).threads()[0].value == value


def test_a_task_that_changes_folder_does_not_move_the_checkpointer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    move = task(lambda: monkeypatch.chdir("work"), inline=True)
    flow = entrypoint(lambda: move(), checkpointer="runs.db")
    flow.thread("t").run()
    assert flow.thread("t").outcome().status == "done"
    assert list((tmp_path / "work").iterdir()) == []


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_durability_says_when_a_result_is_committed(saver, durability, caller):
    seen = []

    def committed():
        return [step.result for step in thread.steps() if step.status == "done"]

    @entrypoint(checkpointer=saver)
    def flow():
        task(abs)(-1).result()
        for _ in range(PATIENCE * 100 if durability == "async" else 0):
            if committed():
                break
            threading.Event().wait(0.01)  # A commit has no event to wait on.
        seen.append((thread.outcome().status, committed()))
        task(abs)(-2).result()
        interrupt("Go on?")

    thread = flow.thread("t", durability=durability)
    assert call(caller, thread, "run").status == "paused"
    assert seen == [("running", [] if durability == "exit" else ["1"])]
    assert committed() == ["1", "2"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_no_durability_loses_a_result_to_an_exception(saver, ran, durability, kind):
    @entrypoint(checkpointer=saver)
    def flow():
        task(lambda: ran.append(1))().result()
        raise kind

    for _ in range(2):
        with pytest.raises(kind):
            flow.thread("t", durability=durability).run()
    assert ran == [1]
