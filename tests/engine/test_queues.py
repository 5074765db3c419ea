"""Pauses in flows whose parts wait for each other through queues."""

import asyncio
import logging
import queue
import threading
from contextlib import suppress

import pytest

from flowfn import interrupt, task
from tests.engine.support import PATIENCE, aask, ask, questions

NEVER = 3600


async def directly(items):
    return await items.get()


async def by_a_generator(items):
    async def each():
        yield await items.get()

    return [item async for item in each()][0]  # noqa: RUF015


async def by_a_consumer(items):
    return await asyncio.create_task(items.get())


async def by_gathered_consumers(items):
    return (await asyncio.gather(directly(items), asyncio.sleep(0)))[0]


async def after_a_while(items):
    await asyncio.sleep(0.03)
    return await items.get()


@pytest.mark.parametrize("in_task", [False, True])
@pytest.mark.parametrize(
    "take", [directly, by_a_generator, by_a_consumer, by_gathered_consumers, after_a_while]
)
async def test_a_body_that_waits_for_a_paused_producer_pauses_at_once(flow, take, in_task):
    async def produce(items):
        await items.put(await aask("ok?") if in_task else interrupt("ok?"))

    @flow(quiet_seconds=NEVER)
    async def main():
        items = asyncio.Queue()
        producer = asyncio.create_task(produce(items))
        return await take(items), await producer

    assert questions(await asyncio.wait_for(main.thread("t").arun(), PATIENCE)) == ["ok?"]
    assert (await main.thread("t").aresume(7)).value == (7, None)


async def test_the_producer_cleans_up_first(flow, ran):
    async def produce():
        try:
            interrupt("ok?")
        finally:
            await asyncio.sleep(0.05)
            ran.append("clean")

    @flow(quiet_seconds=NEVER)
    async def main():
        producer = asyncio.create_task(produce())
        try:
            await asyncio.Queue().get()
        finally:
            producer.cancel()

    assert questions(await asyncio.wait_for(main.thread("t").arun(), PATIENCE)) == ["ok?"]
    assert ran == ["clean"]


async def test_cleanup_may_wait_for_a_queue(flow, ran):
    @flow(quiet_seconds=NEVER)
    async def main():
        items = asyncio.Queue()
        try:
            interrupt("ok?")
        finally:
            asyncio.get_running_loop().call_later(0.05, items.put_nowait, "clean")
            ran.append(await items.get())

    assert questions(await main.thread("t").arun()) == ["ok?"]
    assert ran == ["clean"]


@pytest.fixture
def warnings_queue():
    """A queue that gets flowfn's warnings, so a task that reads it is stuck until there is one."""
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("flowfn")
    items = queue.Queue()
    handler.emit = lambda record: items.put(record.getMessage())
    logger.addHandler(handler)
    yield items
    logger.removeHandler(handler)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("stop", "verb"),
    [(interrupt, "pause"), (lambda text: ask(text).result(), "pause"), (int, "fail")],
)
def test_a_task_that_holds_up_the_stop_is_named(flow, ran, warnings_queue, is_async, stop, verb):
    began = threading.Event()

    @task
    def consume(name):
        began.set()
        ran.append(warnings_queue.get(timeout=PATIENCE))

    @task
    def outer():
        consume("orders").result()

    def body():
        outer()
        assert began.wait(PATIENCE)
        stop("ok?")

    async def async_body():
        outer()
        assert await asyncio.to_thread(began.wait, PATIENCE)
        await aask("ok?") if stop not in (interrupt, int) else stop("ok?")

    with suppress(ValueError):
        flow(async_body if is_async else body, quiet_seconds=0.1).thread("t").run()
    assert (
        f"thread 't' cannot {verb} until these tasks have ended: consume(name='orders')" in ran[0]
    )
    assert warnings_queue.empty()
