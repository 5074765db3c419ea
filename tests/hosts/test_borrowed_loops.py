"""A sync flow that runs an event loop of its own."""

import asyncio
from contextlib import closing

import pytest

from flowfn import InMemorySaver, entrypoint, interrupt, task


@pytest.mark.parametrize("is_async", [False, True])
def test_gathered_tasks_may_pause(caplog, is_async):
    async def ask(question):
        return interrupt(question)

    asking = task(ask if is_async else lambda question: interrupt(question), name="ask")

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        async def both():
            return await asyncio.gather(asking("a"), asking("b"))

        return asyncio.run(both())

    thread = flow.thread("1")
    outcome = thread.run()
    assert len(outcome.interrupts) == 2
    while outcome.interrupts:
        question = outcome.interrupts[0]
        outcome = thread.resume(question.value.upper(), to=question.id)
    assert outcome.value == ["A", "B"] and not caplog.records


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_step_that_is_left_on_a_stopped_loop_is_finished(is_cancelled):
    ended = []

    @task
    async def slow():
        try:
            began.set()
            await (asyncio.Event() if is_cancelled else began).wait()
        finally:
            for _ in range(100):
                await asyncio.sleep(0)
            ended.append(True)

    async def leave():
        future = slow()
        await began.wait()
        return is_cancelled and future.cancel()

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        return loop.run_until_complete(leave())

    with closing(asyncio.new_event_loop()) as loop:
        began = asyncio.Event()
        assert flow.thread("1").run().value == is_cancelled
    assert ended == [True]
