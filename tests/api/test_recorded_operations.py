"""`enqueue`, `send`, `answer` and `cancel` in a flow's body."""

import asyncio
from dataclasses import replace

import pytest

from flowfn import (
    InMemorySaver,
    JsonSerializer,
    ReplayMismatch,
    check_runs,
    entrypoint,
    interrupt,
    receive,
    task,
)
from flowfn._api import recorded
from flowfn._api.program import Program
from tests.api.test_worker import work


def others(saver):
    """Four threads, each of which would show it if its operation were repeated."""

    @entrypoint(checkpointer=saver)
    def other(kind):
        if kind == "mail":
            return [receive("t"), receive("t")]
        return [interrupt("First?"), interrupt("Second?")]

    other.thread("mail").run("mail")
    other.thread("ask").run("ask")
    other.thread("line").enqueue("first")
    other.thread("line").enqueue("second")
    return other


def check_done_once(other):
    work(other)
    assert len(other.thread("new").runs()) == 1
    assert other.thread("mail").outcome().status == "paused"
    assert other.thread("ask").outcome().interrupts[0].value == "Second?"
    assert [each.status for each in other.thread("line").runs()] == ["cancelled", "paused"]


def meddler(other, saver):
    @entrypoint(checkpointer=saver)
    def flow():
        queued = other.thread("new").enqueue("new")
        other.thread("mail").send("t", 1)
        other.thread("ask").answer(1)
        cancelled = other.thread("line").cancel()
        interrupt("Go on?")
        return queued.run_id, queued.status, cancelled.status

    return flow


def test_a_resume_repeats_none_of_them_and_gets_the_same_outcomes(saver):
    other = others(saver)
    flow = meddler(other, InMemorySaver(serializer=JsonSerializer()))
    flow.thread("t").run()
    work(other)
    assert [each.verdict for each in check_runs(flow)] == ["ok"]
    value = flow.thread("t").resume(1).value
    assert value == (other.thread("new").outcome().run_id, "queued", "cancelled")
    names = [step.name for step in flow.thread("t").steps()]
    assert names == ["enqueue", "send", "answer", "cancel", "interrupt"]
    check_done_once(other)


def test_nor_does_an_async_flow():
    other = others(saver := InMemorySaver())

    @entrypoint(checkpointer=saver)
    async def flow():
        await asyncio.gather(
            other.thread("new").aenqueue("new"), other.thread("mail").asend("t", 1)
        )
        await other.thread("ask").aanswer(1)
        await other.thread("line").acancel()
        interrupt("Go on?")

    flow.thread("t").run()
    work(other)
    flow.thread("t").resume(1)
    check_done_once(other)


def test_nor_does_a_stop_between_an_operation_and_its_record(saver, monkeypatch):
    other, perform, stopped = others(saver), recorded._perform, set()

    async def perform_and_stop(step, do, name, given):
        ending = await perform(step, do, name, given)
        if name not in stopped:
            stopped.add(name)
            raise KeyboardInterrupt
        return ending

    monkeypatch.setattr(recorded, "_perform", perform_and_stop)
    thread = meddler(other, saver).thread("t")
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            thread.run()
        work(other)
    assert thread.run().status == "paused"
    assert thread.resume(1).value[0] == other.thread("new").outcome().run_id
    check_done_once(other)


def test_other_arguments_are_a_mismatch_unless_the_message_has_an_id():
    other, values = others(saver := InMemorySaver()), iter(range(10))

    @entrypoint(checkpointer=saver)
    def flow(id):
        other.thread("mail").send("t", next(values), id=id)
        interrupt("Go on?")

    flow.thread("named").run("x")
    assert flow.thread("named").resume(1).status == "done"
    flow.thread("unnamed").run(None)
    with pytest.raises(ReplayMismatch, match="send"):
        flow.thread("unnamed").resume(1)


def test_a_task_is_a_step_already_and_a_run_of_format_1_records_nothing(monkeypatch):
    other = others(saver := InMemorySaver())
    tell = task(lambda: other.thread("mail").send("t", 1), name="tell")

    @entrypoint(checkpointer=saver)
    def flow():
        tell().result()
        other.thread("new").enqueue("new")

    flow.thread("today").run()
    assert [step.name for step in flow.thread("today").steps()] == ["tell", "enqueue"]
    new_run = Program.new_run
    monkeypatch.setattr(Program, "new_run", lambda *a, **k: replace(new_run(*a, **k), format=1))
    flow.thread("old").run()
    assert [step.name for step in flow.thread("old").steps()] == ["tell"]
