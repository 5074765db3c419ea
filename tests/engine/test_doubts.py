"""Doubts are raised once and recorded, and an answer that edited code passes by is one."""

import asyncio
import threading
import warnings
from contextlib import nullcontext
from typing import TypedDict

import pytest

import flowfn
from flowfn import Doubt, FlowWarning, check_runs, entrypoint, interrupt, task
from flowfn import interrupt as put_question
from flowfn._engine.scope import current_scope
from flowfn.graph import START, StateGraph

paid = []
is_small = True


@task
def pay():
    paid.append(1)


@task
def log():
    return "logged"


@task(name="approval")
def review():
    return interrupt("Pay?")


@pytest.fixture
def thread_of(saver):
    paid.clear()

    def make(fn, **options):
        return entrypoint(fn, name="job", checkpointer=saver).thread("t", **options)

    return make


@pytest.fixture
def check(saver):
    def run(fn):
        [finding] = check_runs(entrypoint(fn, name="job", checkpointer=saver))
        return finding.verdict, " ".join(finding.reasons)

    return run


def doubt(place="here"):
    current_scope.get().attempt.doubt(place, f"Unsure {place}.", ("app.py", 7))


def doubting():
    doubt()
    doubt()
    return interrupt("Go on?")


def test_a_doubt_is_raised_once_for_a_run_and_a_place(thread_of):
    thread = thread_of(doubting)
    with pytest.warns(FlowWarning) as caught:
        thread.run()
    assert [(each.filename, each.lineno) for each in caught] == [("app.py", 7)]
    assert thread.resume(1).value == 1
    assert thread.doubts() == [Doubt("Unsure here.", "app.py", 7)]
    assert [step.name for step in thread.steps()] == ["interrupt"]
    thread.redo("interrupt")
    assert thread.resume().status == "paused"
    assert thread.fork("other").doubts() == thread.doubts()
    thread.cancel()
    with pytest.warns(FlowWarning):
        thread.start()


def test_as_an_error_it_comes_each_time(thread_of):
    for _ in range(2):
        with pytest.raises(FlowWarning):
            thread_of(doubting).run()
    assert thread_of(doubting).doubts() == []


def test_an_unstored_run_only_warns():
    with pytest.warns(FlowWarning) as caught:
        entrypoint(lambda: (doubt("unstored"), doubt("unstored")))()
    assert len(caught) == 1


def test_threads_raise_it_once(thread_of):
    def job():
        arguments = "shared", "Unsure.", None
        raise_it = current_scope.get().attempt.doubt
        threads = [threading.Thread(target=raise_it, args=arguments) for _ in range(4)]
        for each in threads:
            each.start()
        for each in threads:
            each.join()

    with pytest.warns(FlowWarning) as caught:
        thread_of(job).run()
    assert (len(caught), thread_of(job).doubts()) == (1, [Doubt("Unsure.", None, None)])


def test_check_has_the_recorded_doubts_and_its_own(thread_of, check):
    with pytest.warns(FlowWarning):
        thread_of(doubting).run()
    found = check(lambda: (doubt("there"), interrupt("Go on?")))
    assert found == ("doubts", "app.py:7: Unsure here. app.py:7: Unsure there.")
    assert len(thread_of(doubting).doubts()) == 1


class Count(TypedDict):
    n: int


def test_a_doubt_leaves_a_graphs_history_as_it_is(saver):
    def history(thread_id, before):
        def add(state):
            before()
            return {"n": state["n"] + 1}

        builder = StateGraph(Count).add_node(add).add_edge(START, "add")
        graph, config = builder.compile(saver), {"configurable": {"thread_id": thread_id}}
        for n in (1, 5):
            graph.invoke({"n": n}, config)
        states = graph.get_state_history(config)
        return [(each.values, each.next, each.metadata["step"]) for each in states]

    with pytest.warns(FlowWarning):
        assert history("doubted", doubt) == history("plain", lambda: None)


# Answers that go unread


def asks():
    if interrupt("Pay?"):
        pay().result()


def refuse(thread):
    thread.run()
    thread.answer(False, by="cfo")


def answers(thread):
    return [(step.result, step.answered_by) for step in thread.steps() if step.name == "interrupt"]


def short_circuit():
    if is_small or interrupt("Pay?"):
        pay().result()
    return log().result()


def other_branch():
    if is_small:
        pay().result()
    elif interrupt("Pay?"):
        log().result()


def early_return():
    if is_small:
        return pay().result()
    return interrupt("Pay?")


def guarded():
    try:
        with nullcontext():
            pay().result()
    except KeyError:
        log().result()


def unawaited():
    pay()


async def awaited():
    if is_small or interrupt("Pay?"):
        await pay()


EDITS = [short_circuit, other_branch, early_return, guarded, unawaited, awaited]


@pytest.mark.parametrize("edited", EDITS)
def test_a_skipped_answer_is_told_before_the_task_runs(thread_of, check, edited):
    refuse(thread_of(asks))
    verdict, reason = check(edited)
    assert verdict == "skips"
    assert "got the answer False from cfo for interrupt(value='Pay?')" in reason
    with pytest.raises(FlowWarning, match=r"now calls pay\(\) without reading it"):
        thread_of(edited).resume()
    assert paid == []
    with pytest.warns(FlowWarning) as caught:
        assert thread_of(edited).resume().status == "done"
    assert [each.filename for each in caught] == [__file__]
    assert len(thread_of(edited).doubts()) == 1
    assert answers(thread_of(edited)) == [("False", "cfo")]


def in_a_loop():
    for _ in range(1):
        if is_small or interrupt("Pay?"):
            pay().result()


def test_where_the_question_may_yet_come_the_end_tells(thread_of, check):
    refuse(thread_of(asks))
    assert check(in_a_loop) == (
        "unchecked",
        "pay() would run first, so replay did not get to interrupt(value='Pay?').",
    )
    with pytest.raises(FlowWarning, match="now ends without reading it"):
        thread_of(in_a_loop).resume()
    with pytest.warns(FlowWarning):
        assert thread_of(in_a_loop).resume().status == "done"
    assert answers(thread_of(asks)) == [("False", "cfo")]


def test_an_answer_inside_a_task_that_is_not_called(thread_of, check):
    refuse(thread_of(lambda: review().result()))
    assert check(lambda: (log().result(), review().result()))[0] == "unchecked"
    assert check(short_circuit)[0] == "skips"
    with pytest.warns(FlowWarning, match="from cfo"):
        thread_of(short_circuit).resume()
    assert answers(thread_of(asks)) == [("False", "cfo")]


def test_an_answer_that_was_read_and_a_skip_that_is_past(thread_of, check):
    def edited():
        pay().result()
        flowfn.sleep(3600)

    thread = thread_of(lambda: (asks(), flowfn.sleep(3600)))
    refuse(thread)
    thread.resume()
    assert check(edited)[0] == "skips"
    with pytest.warns(FlowWarning, match="False from cfo"):
        thread_of(edited).resume()
    assert check(edited)[0] == "doubts"


def test_a_received_message(thread_of, check):
    thread = thread_of(lambda: (flowfn.receive("stop"), interrupt("Go on?")))
    thread.run()
    thread.send("stop", "now")
    thread.resume()
    verdict, reason = check(lambda: None)
    assert (verdict, "got the message 'now' for receive(" in reason) == ("skips", True)


def test_a_run_that_continues_as_new(thread_of, check):
    refuse(thread_of(asks))
    assert check(lambda: flowfn.continue_as_new())[0] == "skips"


class Desk:
    def confirm(self):
        return put_question("Pay?")


HANDLERS = {"confirm": asks}


def added_step():
    log().result()
    return interrupt("Pay?")


def through_a_method():
    desk = Desk()
    log().result()
    return desk.confirm()


def through_a_table():
    log().result()
    return HANDLERS["confirm"]()


def through_an_import():
    log().result()
    from flowfn import interrupt as later

    return later("Pay?")


def in_a_handler():
    try:
        log().result()
        raise KeyError
    except KeyError:
        return flowfn.interrupt("Pay?")


def in_a_generator():
    def items():
        yield 1
        asks()

    for _ in items():
        log().result()


async def in_a_branch():
    async def branch():
        await logged.wait()
        asks()

    logged = asyncio.Event()
    asking = asyncio.create_task(branch())
    await log()
    logged.set()
    await asking


@pytest.mark.parametrize(
    "edited",
    [
        added_step,
        through_a_method,
        through_a_table,
        through_an_import,
        in_a_handler,
        in_a_generator,
        pytest.param(in_a_branch, marks=pytest.mark.slow),
    ],
)
def test_a_step_added_ahead_of_the_question_is_no_alarm(thread_of, check, edited):
    refuse(thread_of(asks))
    assert check(edited)[0] == "unchecked"
    assert thread_of(edited).resume().status == "done"


def test_a_redone_question_is_no_alarm(thread_of, check):
    refuse(thread_of(asks))
    thread_of(asks).redo("interrupt")
    assert check(short_circuit) == ("ok", "")
    assert thread_of(short_circuit).resume().status == "done"


def test_a_cancelled_task_is_no_alarm(thread_of, check):
    @task
    def twice():
        return interrupt("First?"), interrupt("Second?")

    def job():
        asking = twice()
        flowfn.receive("give up")
        asking.cancel()
        flowfn.sleep(3600)

    thread = thread_of(job)
    thread.run()
    thread.resume(False)
    thread.send("give up", None)
    assert thread.resume().status == "sleeping"
    assert check(job) == check(lambda: (flowfn.receive("give up"), flowfn.sleep(3600)))
    assert check(job) == ("ok", "")


def test_items_that_are_done_and_gone_are_no_alarm(thread_of):
    inbox = ["a", "b"]

    @task
    def handle(name):
        interrupt(name, key=name)
        inbox.remove(name)

    thread = thread_of(lambda: handle.map(list(inbox)))
    thread.run()
    thread.resume(True, to="a")
    assert thread.resume(True, to="b").status == "done"


def test_a_question_that_is_asked_anew_keeps_its_old_answer(thread_of):
    def reworded():
        return interrupt("Shall we pay?")

    refuse(thread_of(asks))
    with warnings.catch_warnings(record=True) as caught:
        thread_of(reworded, on_mismatch="run").resume()
        thread_of(reworded).resume(True)
    assert (caught, answers(thread_of(asks))) == ([], [("False", "cfo"), ("True", None)])
