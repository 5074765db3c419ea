import threading

import pytest

from flowfn import (
    InterruptClosed,
    ThreadConflict,
    UsageError,
    current_step,
    interrupt,
    race,
    task,
)
from tests.engine.support import PATIENCE, ask, questions


@pytest.fixture
def counted(ran):
    """Makes a task whose result says how often it has run."""

    def make(name):
        def body(*inputs):
            ran.append(name)
            return f"{name}{ran.count(name)}"

        return task(body, name=name)

    return make


@pytest.fixture
def chain(flow, counted):
    a, b, c = map(counted, "abc")

    @flow
    def main():
        first = a().result()
        second = b(first).result()
        return first, second, c(second).result()

    thread = main.thread("t")
    thread.run()
    return thread


@pytest.mark.parametrize("refer", [lambda s: s, lambda s: s.id, lambda s: s.name])
def test_redo_voids_a_step_and_what_came_after(chain, refer):
    assert chain.redo(refer(chain.steps()[1])).status == "queued"
    assert chain.run().value == ("a1", "b2", "c2")


def test_redo_refuses_an_unknown_step(chain):
    with pytest.raises(UsageError, match="no steps"):
        chain.redo("nothing")
    assert chain.outcome().status == "done"


def test_redo_keeps_a_step_that_ran_beside_it(flow, counted):
    a, b, both_called = counted("a"), counted("b"), threading.Event()

    @task
    def slow():
        assert both_called.wait(PATIENCE)
        return a().result()

    @flow
    def main():
        futures = slow(), b()
        both_called.set()
        return [future.result() for future in futures]

    main.thread("t").run()
    main.thread("t").redo("slow")
    assert main.thread("t").resume().value == ["a2", "b1"]


def test_redo_reaches_into_a_task_that_has_ended(flow, counted):
    a, b, c = map(counted, "abc")
    outer = task(lambda: (a().result(), b().result()))
    thread = flow(lambda: (*outer().result(), c().result())).thread("t")
    thread.run()
    for times in (2, 3):
        thread.redo("b")
        assert thread.resume().value == ("a1", f"b{times}", f"c{times}")


def test_a_redone_step_has_a_new_id(flow):
    charge = task(lambda: current_step().id, name="charge")
    thread = flow(lambda: charge().result()).thread("t")
    first = thread.run().value
    thread.redo("charge")
    assert thread.resume().value != first


def test_redo_asks_later_questions_anew(flow, counted):
    draft = counted("draft")
    thread = flow(lambda: (draft().result(), interrupt("ok?", key="ok"))).thread("t")
    (old,) = thread.run().interrupts
    thread.answer("for the first draft")
    thread.redo("draft")
    assert questions(thread.resume()) == ["ok?"]
    with pytest.raises(InterruptClosed):
        thread.resume("late", to=old)
    assert thread.resume("new", to="ok").value == ("draft2", "new")


def test_the_same_answer_may_be_given_to_a_redone_question(flow):
    thread = flow(lambda: interrupt("ok?", key="ok")).thread("t")
    thread.run()
    for _ in range(2):
        assert thread.resume(True, to="ok").value is True
        thread.redo("interrupt")
        assert questions(thread.resume()) == ["ok?"]


def test_redoing_the_winner_opens_a_race_again(flow):
    thread = flow(lambda: race(ask("a"), ask("b")).result()).thread("t")
    thread.run()
    thread.resume("A", to="a")
    thread.redo(thread.steps()[0])
    assert questions(thread.resume()) == ["a", "b"]
    assert thread.resume("B", to="b").value == "B"


def test_a_fork_goes_its_own_way_from_a_step(chain):
    assert chain.fork("other", before="b").resume().value == ("a1", "b2", "c2")
    assert chain.outcome().value == ("a1", "b1", "c1")


def test_a_fork_outlives_its_source(chain, ran):
    copy = chain.fork("copy")
    chain.delete()
    assert copy.resume().value == ("a1", "b1", "c1")
    assert len(ran) == 3


def test_a_fork_may_begin_inside_a_task(flow, counted):
    a, b = map(counted, "ab")
    outer = task(lambda: (a().result(), b().result()))
    thread = flow(lambda: outer().result()).thread("t")
    thread.run()
    assert thread.fork("other", before="b").resume().value == ("a1", "b2")


def test_a_fork_keeps_earlier_answers_and_has_its_own_questions(flow):
    thread = flow(lambda: (interrupt("one?"), interrupt("two?"))).thread("t")
    thread.run()
    (asked,) = thread.resume(1).interrupts
    other = thread.fork("other")
    assert other.resume().interrupts[0].id != asked.id
    assert other.resume("theirs").value == (1, "theirs")
    assert thread.resume("ours").value == (1, "ours")


def test_a_fork_does_not_replace_a_thread(chain):
    chain.fork("other")
    with pytest.raises(ThreadConflict, match="exists already"):
        chain.fork("other")
