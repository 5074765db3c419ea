import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypedDict

import pytest
from pydantic import BaseModel, Field

from flowfn import (
    Command,
    InterruptClosed,
    InvalidAnswer,
    ReplayMismatch,
    ThreadBusy,
    UnknownThread,
    as_completed,
    interrupt,
    task,
)
from tests.engine.support import PATIENCE, aask, ask, by_key, questions

CONFIG = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def two(flow):
    """A flow that asks "a" and "b" at once."""
    return flow(lambda _=None: [future.result() for future in (ask("a"), ask("b"))])


@dataclass
class Edit:
    text: str
    urgent: bool = False


class Verdict(TypedDict):
    ok: bool


class Refund(BaseModel):
    cents: int = Field(gt=0)


@pytest.mark.parametrize(
    ("schema", "bad", "good", "expected"),
    [
        (bool, "no", False, False),
        (int, True, 0, 0),
        (list[str], [1], ["a"], ["a"]),
        (Literal["yes", "no"], "maybe", "no", "no"),
        (Edit, {"urgent": True}, {"text": "hi"}, Edit("hi")),
        (Edit, {"text": 1}, Edit("hi"), Edit("hi")),
        (Verdict, {}, {"ok": True}, {"ok": True}),
        (Refund, {"cents": 0}, {"cents": 5}, Refund(cents=5)),
        ({"type": "string"}, 1, "a", "a"),
    ],
)
def test_an_answer_must_fit_its_schema(flow, ran, schema, bad, good, expected):
    @flow
    def main():
        ran.append("attempt")
        return interrupt("what?", response_schema=schema), interrupt("go?")

    thread = main.thread("t")
    assert thread.run().interrupts[0].response_schema
    with pytest.raises(InvalidAnswer, match="still waits"):
        thread.resume(bad)
    assert (ran, questions(thread.outcome())) == (["attempt"], ["what?"])
    thread.resume(good)
    answer, _ = thread.resume(1).value
    assert (answer, type(answer)) == (expected, type(expected))


def test_an_old_answer_that_no_longer_fits_is_a_mismatch(flow):
    def version(schema):
        return flow(lambda: (interrupt("n?", response_schema=schema), interrupt("go?"))).thread("t")

    version(str).run()
    version(str).resume("five")
    with pytest.raises(ReplayMismatch, match="no longer fits"):
        version(int).resume(1)


@pytest.mark.parametrize("answer", [None, False, 0, "", [], {}, {"not an id": 1}], ids=repr)
def test_any_value_is_an_answer(flow, answer):
    main = flow(lambda _: (interrupt("one?"), interrupt("two?")))
    main.thread("t").run(None)
    main.thread("t").resume(answer)
    assert repr(main.invoke(Command(resume=answer), CONFIG)) == repr((answer, answer))


def test_a_replayed_answer_is_not_changed_by_what_the_flow_did_to_it(flow):
    @flow
    def main():
        (items := interrupt("items?")).append("extra")
        return items, interrupt("go?")

    main.thread("t").run()
    main.thread("t").resume(["a"])
    assert main.thread("t").resume(1).value == (["a", "extra"], 1)


@pytest.mark.parametrize("address", [lambda i: i, lambda i: i.id, lambda i: i.key])
def test_to_takes_an_interrupt_its_id_or_its_key(two, address):
    thread = two.thread("t")
    second = by_key(thread.run().interrupts)["b"]
    assert questions(thread.resume("B", to=address(second), by="finance")) == ["a"]
    assert thread.resume("A").value == ["A", "B"]
    assert {step.answered_by for step in thread.steps()} == {None, "finance"}


@pytest.mark.parametrize("to", [None, "c", "0" * 32])
def test_an_answer_to_no_particular_question_is_refused(two, to):
    two.thread("t").run()
    with pytest.raises(InvalidAnswer, match=r"'a'.*'b'|'b'.*'a'"):
        two.thread("t").resume(1, to=to)
    assert questions(two.thread("t").outcome()) == ["a", "b"]


def test_an_unknown_thread_is_refused(two):
    with pytest.raises(UnknownThread):
        two.invoke(Command(resume=1), CONFIG)


def test_a_map_of_ids_answers_several_or_none(two):
    a, b = map(by_key(two.invoke("go", CONFIG)["__interrupt__"]).get, "ab")
    with pytest.raises(InvalidAnswer):
        two.invoke(Command(resume={a.id: "lost", "0" * 32: 2}), CONFIG)
    assert two.invoke(Command(resume={b.id: None, a.id: 0}), CONFIG) == [0, None]


def test_answer_commits_and_runs_nothing(flow, ran):
    thread = flow(lambda: ran.append(interrupt("ok?"))).thread("t")
    thread.run()
    assert thread.answer("yes").status == "queued"
    assert ran == []
    thread.resume()
    assert ran == ["yes"]


def test_an_answer_sent_twice_is_used_once(flow):
    thread = flow(lambda: [interrupt("ok?"), interrupt("ok?")]).thread("t")
    (first,) = thread.run().interrupts
    (second,) = thread.resume(True, to=first).interrupts
    assert thread.resume(True, to=first).interrupts == (second,)
    assert thread.resume(False, to=second).value == [True, False]
    assert thread.resume(False, to=second).value == [True, False]


def test_a_different_answer_is_refused(two):
    thread = two.thread("t")
    thread.run()
    thread.answer(True, to="a", by="finance")
    for other in (False, 1):
        with pytest.raises(InterruptClosed, match="by finance"):
            thread.answer(other, to="a")


def test_an_answer_to_an_earlier_run_does_not_reach_the_next(flow):
    thread = flow(lambda: interrupt("ok?")).thread("t", if_unfinished="cancel")
    (old,) = thread.start().interrupts
    thread.start()
    with pytest.raises(InterruptClosed):
        thread.resume(True, to=old)
    assert questions(thread.outcome()) == ["ok?"]


def test_an_answer_survives_a_failure(flow, ran):
    @flow
    def main():
        ran.append(interrupt("ok?"))
        return 1 / (len(ran) - 1)

    main.thread("t").run()
    with pytest.raises(ZeroDivisionError):
        main.thread("t").resume("yes")
    assert main.thread("t").resume().status == "done"
    assert ran == ["yes", "yes"]


def test_two_answers_at_once_both_count(two):
    with ThreadPoolExecutor(2) as pool:
        for id in range(20):
            thread = two.thread(id)
            thread.run()
            list(pool.map(lambda key, thread=thread: thread.resume(key * 2, to=key), "ab"))
            assert thread.outcome().value == ["aa", "bb"]


def test_an_answer_that_arrives_while_the_run_executes_is_not_missed(flow):
    began, answered = threading.Event(), threading.Event()

    @task
    def slow():
        began.set()
        assert answered.wait(PATIENCE)

    @flow
    def main():
        a, b = ask("a"), ask("b")
        return a.result(), slow().result(), b.result()

    thread = main.thread("t")
    thread.run()
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(thread.resume, "A", to="a")
        assert began.wait(PATIENCE)
        with pytest.raises(ThreadBusy):
            thread.resume("lost")
        thread.answer("B", to="b")
        answered.set()
        assert resumed.result().value == ("A", None, "B")


def approve_sync():
    votes = [ask("legal"), ask("finance")]
    approved = all(vote.result() for vote in as_completed(votes))
    for vote in votes:
        vote.cancel()
    return approved, interrupt("file it?")


async def approve_async():
    votes, approved = [aask("legal"), aask("finance")], True
    async for vote in as_completed(votes):
        if not (approved := await vote):
            break
    for vote in votes:
        vote.cancel()
    return approved, interrupt("file it?")


@pytest.mark.parametrize("approve", [approve_sync, approve_async])
@pytest.mark.parametrize(("rejects", "other"), [("legal", "finance"), ("finance", "legal")])
def test_one_rejection_withdraws_the_other_question(flow, on_loop, approve, rejects, other):
    thread = flow(approve).thread("t")
    assert questions(on_loop(thread.arun)) == ["finance", "legal"]
    assert questions(on_loop(thread.aresume, False, to=rejects)) == ["file it?"]
    with pytest.raises(InterruptClosed, match="withdrawn"):
        thread.answer(True, to=other)
    assert on_loop(thread.aresume, 1).value == (False, 1)
