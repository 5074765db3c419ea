"""Sync and async flows, tasks and callers, in every mix."""

import asyncio
import concurrent.futures
import contextvars
import threading

import anyio
import pytest

from flowfn import Command, entrypoint, interrupt, task
from tests.hosts.support import CALLERS, LOOPS, PATIENCE, call, on_loop

KINDS = ["sync", "async"]
user = contextvars.ContextVar("user", default=None)


def make_flow(flow_kind, task_kind, work, checkpointer=None, pause=False):
    """A flow that runs `work(x)` as a task, perhaps pauses, and then runs it on the result."""

    async def awork(x):
        await anyio.sleep(0)
        return work(x)

    step = task(work if task_kind == "sync" else awork)

    def flow(x):
        first = step(x).result()
        return step(first + (interrupt("More?") if pause else 0)).result()

    async def aflow(x):
        first = await step(x)
        return await step(first + (interrupt("More?") if pause else 0))

    return entrypoint(flow if flow_kind == "sync" else aflow, checkpointer=checkpointer)


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("task_kind", KINDS)
@pytest.mark.parametrize("flow_kind", KINDS)
class TestEveryMix:
    def test_pauses_and_resumes(self, saver, flow_kind, task_kind, caller):
        ran = []
        flow = make_flow(flow_kind, task_kind, lambda x: ran.append(x) or 2 * x, saver, pause=True)
        before = set(threading.enumerate())
        assert call(caller, flow.thread("t"), "run", 1).status == "paused"
        assert call(caller, flow.thread("t"), "resume", 10).value == 24
        assert call(caller, flow.thread("t"), "outcome").value == 24
        assert ran == [1, 12]
        assert set(threading.enumerate()) <= before

    def test_invoke_resumes_with_a_command(self, saver, flow_kind, task_kind, caller):
        flow = make_flow(flow_kind, task_kind, lambda x: 2 * x, saver, pause=True)
        config = {"configurable": {"thread_id": "t"}}
        [question] = call(caller, flow, "invoke", 1, config)["__interrupt__"]
        assert question.value == "More?"
        assert call(caller, flow, "invoke", Command(resume=10), config) == 24

    def test_raises_the_tasks_own_exception(self, flow_kind, task_kind, caller):
        with pytest.raises(ZeroDivisionError):
            call(caller, make_flow(flow_kind, task_kind, lambda x: 1 / x), "invoke", 0)

    def test_context_variables_go_in_and_do_not_come_out(self, flow_kind, task_kind, caller):
        seen = []

        def work(x):
            seen.append(user.get())
            user.set("task")
            return x

        def main():
            user.set("caller")
            call(caller, make_flow(flow_kind, task_kind, work), "invoke", 1)
            return user.get()

        assert contextvars.copy_context().run(main) == "caller"
        assert seen == ["caller", "caller"]


@pytest.mark.parametrize("caller", ["sync", "notebook"])
def test_a_sync_flow_stays_on_its_sync_callers_thread(saver, caller):
    flow = entrypoint(lambda: threading.get_ident(), checkpointer=saver)
    assert call(caller, flow.thread("t"), "run").value == threading.get_ident()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("flow_kind", KINDS)
def test_async_tasks_run_on_their_async_callers_loop(flow_kind, loop):
    threads = []
    flow = make_flow(flow_kind, "async", lambda x: threads.append(threading.get_ident()) or x)
    call(loop, flow, "invoke", 1)
    assert threads == [threading.get_ident()] * 2


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("flow_kind", KINDS)
def test_sync_code_leaves_the_loop_free(saver, flow_kind, loop):
    began, go = threading.Event(), threading.Event()

    def work(x):
        began.set()
        assert go.wait(PATIENCE)
        return x

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(make_flow(flow_kind, "sync", work, saver).thread("t").arun, 1)
            await anyio.to_thread.run_sync(began.wait, PATIENCE)
            go.set()

    on_loop(loop, main)


@pytest.mark.parametrize("loop", LOOPS)
def test_inline_coroutines_work_in_a_task_group(saver, loop):
    ran = []

    @task(inline=True)
    async def work(x):
        ran.append(x)

    @entrypoint(checkpointer=saver)
    async def flow():
        async with anyio.create_task_group() as group:
            for x in range(3):
                group.start_soon(work, x)
        return interrupt("Go on?")

    call(loop, flow.thread("t"), "run")
    assert call(loop, flow.thread("t"), "resume", "yes").value == "yes"
    assert sorted(ran) == [0, 1, 2]


def test_a_sync_task_may_run_a_loop_of_its_own(saver):
    @task
    async def inner(x):
        return x + 1

    async def main():
        return await asyncio.gather(inner(1), inner(2))

    flow = entrypoint(lambda: task(lambda: asyncio.run(main()))().result(), checkpointer=saver)
    assert flow() == [2, 3]


def test_a_sync_flow_may_run_a_loop_that_pauses(saver):
    @task(inline=True)
    async def ask(x):
        return interrupt(x)

    async def main():
        return await ask("Go on?")

    thread = entrypoint(lambda: asyncio.run(main()), checkpointer=saver).thread("t")
    assert thread.run().status == "paused"
    assert thread.resume("yes").value == "yes"


async def test_many_runs_share_a_loop_and_leave_nothing_on_it(saver):
    flow = make_flow("async", "sync", lambda x: 2 * x, saver)
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    await asyncio.gather(*(flow.thread(x).arun(x) for x in range(40)))
    outcomes = await asyncio.gather(*(flow.thread(x).aoutcome() for x in range(40)))
    assert [outcome.value for outcome in outcomes] == [4 * x for x in range(40)]
    assert asyncio.all_tasks() == tasks
    assert len(set(threading.enumerate()) - threads) <= 1  # A file's connection for reads.
    saver.close()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("flow_kind", KINDS)
def test_cancelling_the_caller_leaves_the_run_resumable(saver, flow_kind, loop):
    ran, scopes = [], []

    @task
    async def work(x):
        ran.append(x)
        if len(ran) == 2:
            scopes[0].cancel()
            await anyio.sleep_forever()
        return x

    async def aflow():
        return await work(1) + await work(2)

    body = aflow if flow_kind == "async" else lambda: work(1).result() + work(2).result()
    thread = entrypoint(body, checkpointer=saver).thread("t")

    async def main():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await thread.arun()
        assert scope.cancelled_caught
        return await thread.aresume()

    assert on_loop(loop, main).value == 3
    assert ran == [1, 2, 2]


@pytest.mark.parametrize("turns", range(12))
async def test_a_caller_cancelled_at_any_turn_frees_the_thread(saver, turns):
    thread = make_flow("async", "async", lambda x: 2 * x, saver).thread("t")
    before = asyncio.all_tasks()
    running = asyncio.create_task(thread.arun(1))
    for _ in range(turns):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() or running.result().value == 4
    assert asyncio.all_tasks() == before
    assert (await thread.arun(1)).value == 4


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("flow_kind", KINDS)
def test_a_loop_that_shuts_down_leaves_the_run_resumable(saver, flow_kind, nested):
    began = asyncio.Event()

    @task
    async def inner():
        if not began.is_set():
            began.set()
            await anyio.sleep_forever()
        return "done"

    @task
    async def outer():
        return await inner()

    work = outer if nested else inner

    async def aflow():
        return await work()

    body = aflow if flow_kind == "async" else lambda: work().result()
    thread = entrypoint(body, checkpointer=saver, quiet_seconds=0.1).thread("t")

    async def main():
        running = asyncio.create_task(thread.arun())
        await began.wait()
        return running

    assert asyncio.run(main()).cancelled()
    assert thread.run().value == "done"


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_may_end_before_a_task_outside_a_flow_has_begun(loop):
    async def main():
        return task(anyio.sleep_forever)()

    for _ in range(100):  # trio shuffles the order in which its tasks run.
        future = on_loop(loop, main)
        assert concurrent.futures.wait([future], PATIENCE).done
