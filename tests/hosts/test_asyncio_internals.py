"""If one of these fails on a new Python, mend `flowfn/_hosts/asyncio_internals.py`."""

import asyncio
import re
from pathlib import Path

import anyio
import pytest

import flowfn
from flowfn._hosts import asyncio_internals as internals


def test_the_running_loop_is_found():
    async def main():
        return internals.running_asyncio() is asyncio.get_running_loop()

    assert asyncio.run(main()), "asyncio.events._get_running_loop has changed"
    assert internals.running_asyncio() is None


def test_a_loop_tells_whether_anything_is_ready():
    async def main():
        loop = asyncio.get_running_loop()
        before = internals.has_nothing_ready(loop)
        loop.call_soon(int)
        return before, internals.has_nothing_ready(loop)

    assert asyncio.run(main()) == (True, False), "the loop's _ready has changed"


def test_asyncio_takes_a_tasks_future_for_its_own():
    @flowfn.task
    async def forever():
        await asyncio.Event().wait()

    @flowfn.entrypoint()
    async def flow():
        future = forever()
        assert asyncio.isfuture(future), "_asyncio_future_blocking has changed"
        future.cancel("why")
        [listed] = await asyncio.gather(future, return_exceptions=True)
        with pytest.raises(asyncio.CancelledError) as raised:
            await asyncio.gather(future)
        return listed.args, raised.value.args

    assert asyncio.run(flow()) == (("why",), ("why",)), "gather reads a cancellation otherwise"


def test_what_a_task_waits_for_is_seen():
    async def gathers(wait):
        await asyncio.gather(wait(), wait())

    async def is_stuck(wait):
        task = asyncio.ensure_future(gathers(wait))
        for _ in range(3):
            await asyncio.sleep(0)
        return internals.is_stuck(task)

    assert asyncio.run(is_stuck(lambda: asyncio.Event().wait())), "_fut_waiter or _children changed"
    assert not asyncio.run(is_stuck(lambda: asyncio.sleep(60)))


since_3_11 = pytest.mark.only_if(hasattr(asyncio, "TaskGroup"))


@pytest.mark.parametrize("kind", [pytest.param("asyncio", marks=since_3_11), "anyio", "none"])
def test_a_task_group_is_found_through_the_tasks_that_wait(kind):
    found = []

    async def leaf():
        internals.if_in_task_group(asyncio.current_task(), lambda: found.append(kind))

    async def branch():
        await asyncio.gather(leaf())

    async def main():
        if kind == "asyncio":
            async with asyncio.TaskGroup() as group:
                group.create_task(branch())
        elif kind == "anyio":
            async with anyio.create_task_group() as group:
                group.start_soon(branch)
        else:
            await asyncio.gather(branch())

    asyncio.run(main())
    assert found == [kind] * (kind != "none"), "a task's _callbacks have changed"


def test_no_other_file_uses_those_names():
    private = re.compile(
        r"(asyncio|events)\._[a-z]|\b_(ready|children|fut_waiter|log_traceback)\""
        r"|_asyncio_future_blocking|_cancel_message|_make_cancelled_error|\._fut_waiter"
    )
    files = Path(flowfn.__file__).parent.rglob("*.py")
    users = [file.name for file in files if private.search(file.read_text("utf-8"))]
    assert users == ["asyncio_internals.py"]
