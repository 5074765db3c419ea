"""Messages, `continue_as_new`, queued runs and labels."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowfn import (
    InterruptTimeout,
    SerializationError,
    UnknownThread,
    UsageError,
    continue_as_new,
    current_step,
    entrypoint,
    interrupt,
    receive,
    task,
)
from flowfn.testing import FakeClock
from tests.hosts.support import LOOPS, PATIENCE, call

each_caller = pytest.mark.parametrize("caller", ["sync", *LOOPS])


@pytest.fixture
def clock():
    with FakeClock() as clock:
        yield clock


@pytest.fixture
def inbox(saver):
    @entrypoint(checkpointer=saver)
    def inbox(count):
        return [receive("mail") for _ in range(count)]

    return inbox


@each_caller
def test_messages_arrive_in_order_whenever_they_were_sent(inbox, caller):
    thread = inbox.thread("t")
    call(caller, thread, "send", "mail", "before the run")
    call(caller, thread, "send", "other", "not for it")
    inbox.thread("u").send("mail", "nor this")
    outcome = call(caller, thread, "run", 3)
    assert (outcome.status, outcome.interrupts) == ("paused", ())
    thread.send("other", "wakes nothing")
    assert thread.outcome().status == "paused"
    thread.send("mail", None)
    assert thread.outcome().status == "queued"
    for text in ("last", "left over"):
        thread.send("mail", text)
    assert call(caller, thread, "resume").value == ["before the run", None, "last"]
    assert thread.start(1).value == ["left over"]


def test_a_repeated_id_does_nothing_even_after_the_message_was_received(inbox):
    thread = inbox.thread("t")
    for text in ("first", "again"):
        thread.send("mail", text, id="m1")
    assert thread.run(1).value == ["first"]
    thread.send("mail", "once more", id="m1")
    assert thread.start(1).status == "paused"
    inbox.thread("u").send("mail", "another thread's", id="m1")
    assert inbox.thread("u").run(1).value == ["another thread's"]


def test_a_message_sent_during_an_attempt_is_not_missed(saver):
    @entrypoint(checkpointer=saver)
    def flow():
        task(lambda: thread.send("mail", "just now"))().result()
        return receive("mail", timeout=0)

    thread = flow.thread("t")
    assert thread.run().value == "just now"


def test_each_message_of_many_senders_is_received_once(inbox):
    thread = inbox.thread("t")
    with ThreadPoolExecutor(4) as senders:
        sent = [senders.submit(thread.send, "mail", n % 40, id=str(n % 40)) for n in range(80)]
        while thread.run(40).status != "done" and not all(each.done() for each in sent):
            pass
    assert sorted(thread.run(40).value) == list(range(40))
    assert thread.start(1).status == "paused"


def test_a_late_message_is_kept_for_the_next_receive(saver, clock):
    @entrypoint(checkpointer=saver)
    def flow():
        return [receive("mail", timeout=60, default="none") for _ in range(3)]

    thread = flow.thread("t")
    thread.run()
    thread.send("mail", "in time")
    clock.advance(600)
    thread.resume()
    clock.advance(61)
    thread.send("mail", "late")
    assert thread.resume().value == ["in time", "none", "late"]


def test_a_timeout_without_a_default_raises(saver):
    with pytest.raises(InterruptTimeout, match="mail"):
        entrypoint(checkpointer=saver)(lambda: receive("mail", timeout=0)).thread("t").run()


def test_a_retried_task_gets_the_same_message(saver, clock):
    seen = []

    @task(retry_policy=2)
    def handle():
        seen.append(receive("mail"))
        if current_step().attempt == 1:
            raise ConnectionError

    thread = entrypoint(checkpointer=saver)(lambda: handle().result()).thread("t")
    for text in "ab":
        thread.send("mail", text)
    thread.run()
    assert seen == ["a", "a"]


def test_items_of_a_map_get_a_message_each(saver):
    take = task(lambda _: receive("mail"))
    thread = entrypoint(checkpointer=saver)(lambda: take.map(range(4))).thread("t")
    for number in range(4):
        assert thread.run().status == "paused"
        thread.send("mail", number)
    assert sorted(thread.run().value) == [0, 1, 2, 3]


def test_a_deleted_thread_loses_its_messages(inbox):
    inbox.thread("t").send("mail", "old")
    inbox.thread("t").delete()
    assert inbox.thread("t").run(1).status == "paused"


def test_bad_messages_are_refused(inbox):
    thread = inbox.thread("t")
    with pytest.raises(UsageError, match="topic"):
        thread.send("", 1)
    with pytest.raises(UsageError, match="id="):
        thread.send("mail", 1, id=7)
    with pytest.raises(SerializationError, match="not sent"):
        thread.send("mail", threading.Lock())
    with pytest.raises(UsageError, match="outside a flow"):
        receive("mail")


@each_caller
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_messages_carry_over_to_the_run_that_continues(saver, caller, durability):
    def add(total):
        number = receive("number")
        return total if number is None else continue_as_new(total + number)

    async def aadd(total):
        return add(total)

    flow = entrypoint(checkpointer=saver)(add if caller == "sync" else aadd)
    thread = flow.thread("t", durability=durability, labels={"team": "a"})
    for number in (1, 2):
        thread.send("number", number, id=str(number))
    assert call(caller, thread, "run", 0).status == "paused"
    for number in (2, 4, None):
        thread.send("number", number, id=str(number))
    outcome = call(caller, flow.thread("t"), "run", 0)
    assert (outcome.value, outcome.labels) == (7, {"team": "a"})
    assert (len(thread.runs()), len(thread.steps())) == (4, 1)


def test_continuing_waits_for_tasks(saver):
    ran = []

    @entrypoint(checkpointer=saver)
    def count(left):
        task(ran.append)(left)
        return continue_as_new(left=left - 1) if left else "done"

    assert count(3) == "done"
    assert ran == [3, 2, 1, 0]


@pytest.mark.slow
def test_continuing_does_not_grow_the_stack():
    @entrypoint()
    def count(left):
        task(abs)(left)
        return continue_as_new(left=left - 1) if left else "done"

    assert count(1100) == "done"


def test_a_branch_may_continue_as_new(saver, caplog):
    async def branch(left):
        return continue_as_new(left - 1) if left else "done"

    @entrypoint(checkpointer=saver)
    async def flow(left):
        return await asyncio.create_task(branch(left))

    assert flow.thread("t").run(2).value == "done"
    gc.collect()
    assert caplog.text == ""


def test_continuing_is_refused_in_a_task_and_with_wrong_arguments(saver):
    with pytest.raises(UsageError, match="own flow"):
        entrypoint(checkpointer=saver)(lambda: task(lambda: continue_as_new())().result())()
    thread = entrypoint(checkpointer=saver)(lambda: continue_as_new(1)).thread("t")
    with pytest.raises(TypeError):
        thread.run()
    assert [run.status for run in thread.runs()] == ["failed"]


@each_caller
def test_queued_runs_wait_behind_an_unfinished_one(saver, caller):
    @entrypoint(checkpointer=saver)
    def turn(word, *, previous=None):
        return [*(previous or []), interrupt("First?") if word == "ask" else word]

    thread = turn.thread("t")
    thread.run("ask")
    assert [call(caller, thread, "enqueue", word).status for word in "bc"] == ["queued"] * 2
    assert thread.outcome().status == "paused"
    assert thread.resume("a").value == ["a"]
    assert [run.status for run in thread.runs()] == ["done", "queued", "queued"]
    assert thread.resume().value == ["a", "b"]
    assert thread.resume().value == ["a", "b", "c"]


def test_a_run_that_continues_stays_ahead_of_the_queue(saver):
    @entrypoint(checkpointer=saver)
    def flow(name, left):
        interrupt(name)
        return continue_as_new(name, left - 1) if left else name

    thread = flow.thread("t")
    thread.run("first", 1)
    thread.enqueue("second", 0)
    assert thread.resume(True).interrupts[0].value == "first"
    assert thread.resume(True).value == "first"
    assert thread.resume().interrupts[0].value == "second"
    assert thread.resume(True).value == "second"
    assert thread.outcome().value == "second"


@each_caller
def test_waiting_follows_a_run_that_another_executes(saver, caller):
    began, go = threading.Event(), threading.Event()

    @entrypoint(checkpointer=saver)
    def flow(left):
        began.set()
        go.wait(PATIENCE)
        return continue_as_new(left - 1) if left else "done"

    def wait(timeout):
        if caller == "sync":
            return thread.wait(timeout)
        return call(caller, thread, "wait_", timeout)

    thread = flow.thread("t")
    with pytest.raises(UnknownThread):
        wait(0)
    thread.enqueue(2)
    with pytest.raises(TimeoutError, match=r"still queued.* worker"):
        wait(0)
    with ThreadPoolExecutor(1) as other:
        other.submit(thread.resume)
        began.wait(PATIENCE)
        with pytest.raises(TimeoutError, match="still running"):
            wait(0.01)
        threading.Timer(0.05, go.set).start()
        assert wait(PATIENCE).value == "done"


def test_labels_add_up_and_select_threads(inbox):
    odd = "a\"' %_\\ é"
    inbox.thread("a", labels={"team": "x", odd: odd}).run(1)
    inbox.thread("b", labels={"team": "xy"}).enqueue(0)
    inbox.thread("a", labels={"night": "1"}).run(1)

    def found(labels):
        return [outcome.thread_id for outcome in inbox.threads(labels=labels)]

    assert found({"team": "x"}) == found({odd: odd}) == found({"team": "x", "night": "1"}) == ["a"]
    assert found({"team": "%"}) == found({"team": "X"}) == found({"team": "xy", "night": "1"}) == []
    with pytest.raises(UsageError, match="labels="):
        inbox.thread("c", labels={"night": 1})


@pytest.mark.parametrize(
    "text", ["a\xa0b", "👩\u200d💻", "two\nlines", " ", "\x1b[2J", "x" * 10_000], ids=len
)
def test_a_key_and_a_topic_are_any_text(saver, text):
    flow = entrypoint(lambda: (interrupt("?", key=text), receive(text)), checkpointer=saver)
    thread = flow.thread("t")
    assert thread.run().interrupts[0].key == text
    assert thread.resume(1, to=text).status == "paused"
    thread.send(text, 2)
    assert thread.resume().value == (1, 2)


@pytest.mark.parametrize("text", ["", "a\0b", "\ud800"], ids=ascii)
def test_text_that_no_database_holds_is_refused(text):
    for body in (lambda: interrupt("?", key=text), lambda: receive(text)):
        with pytest.raises(UsageError, match="no NUL or lone surrogate"):
            entrypoint(body)()
    with pytest.raises(UsageError, match="no NUL or lone surrogate"):
        entrypoint(print).thread("t").send(text, 1)
