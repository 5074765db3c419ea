"""A stream is live, holds little, and can be left."""

import asyncio
import subprocess
import sys
import threading
import weakref
from contextlib import aclosing, closing

import pytest
import trio
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

from flowfn import (
    Command,
    RetryPolicy,
    RunCancelled,
    UsageError,
    entrypoint,
    get_stream_writer,
    interrupt,
    task,
)
from flowfn._adapter import invocation
from flowfn._adapter.channel import CAPACITY, IN_MEMORY

CONFIG = {"configurable": {"thread_id": "t"}}
MANY = 3 * IN_MEMORY


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(invocation, "GRACE_SECONDS", 0.01)


IN_RAM = weakref.WeakSet()


class Chunk:
    def __init__(self, number):
        self.number = number
        IN_RAM.add(self)

    def __reduce__(self):
        return Chunk, (self.number,)


def write_many(peaks):
    for number in range(MANY):
        get_stream_writer()(Chunk(number))
        peaks.append(len(IN_RAM))


def test_a_sync_task_streams_while_it_runs(saver):
    heard = threading.Event()

    @task
    def work():
        get_stream_writer()("first")
        assert heard.wait(10)

    stream = entrypoint(checkpointer=saver)(lambda _: work().result()).stream(
        1, CONFIG, stream_mode=["custom", "values"]
    )
    assert next(stream) == ("custom", "first")
    heard.set()
    assert list(stream) == [("values", None)]


def test_the_last_chunk_comes_after_its_commit(saver):
    flow = entrypoint(checkpointer=saver)(lambda n: n)
    for _ in flow.stream(1, CONFIG):
        assert flow.thread("t").outcome().status == "done"


def test_a_writer_on_a_thread_waits_for_the_reader():
    flow = entrypoint()(write_many)
    stream = flow.stream(peaks := [], stream_mode="custom")
    assert [chunk.number for chunk in stream] == list(range(MANY))
    assert max(peaks) <= CAPACITY + 5


async def test_a_writer_on_the_readers_own_loop_holds_bounded_memory():
    @entrypoint()
    async def flow(peaks):
        write_many(peaks)  # It never lets the reader run.
        get_stream_writer()(lock)

    lock, numbers = threading.Lock(), []
    async for chunk in flow.astream(peaks := [], stream_mode="custom"):
        numbers.append(getattr(chunk, "number", chunk))
    assert numbers == [*range(MANY), lock]
    assert max(peaks) <= IN_MEMORY + 5


@pytest.mark.slow
async def test_a_writer_does_not_wait_for_a_loop_that_waits_for_it():
    @entrypoint()
    async def flow(peaks):
        task(lambda: write_many(peaks))().result()

    assert len([None async for _ in flow.astream([], stream_mode="custom")]) == MANY


def counting(saver, ran, gate):
    @task
    def count(n):
        if n == 1:
            get_stream_writer()("in flight")
            assert gate.wait(10)
        ran.append(n)
        return n

    return entrypoint(checkpointer=saver)(lambda n: [count(i).result() for i in range(n)])


@pytest.fixture
def gate(monkeypatch):
    """It opens once a reader has left. The grace lasts however slow the machine is."""
    monkeypatch.setattr(invocation, "GRACE_SECONDS", 60 * invocation.GRACE_SECONDS)
    opened, drain = threading.Event(), invocation.StreamCanceller.drain
    monkeypatch.setattr(
        invocation.StreamCanceller, "drain", lambda self: (drain(self), opened.set())
    )
    return opened


def test_leaving_keeps_the_task_in_flight_and_starts_no_other(saver, gate):
    flow = counting(saver, ran := [], gate)
    for _ in flow.stream(4, CONFIG, stream_mode="custom"):
        break
    assert (ran, flow.thread("t").outcome().status) == ([0, 1], "queued")
    assert flow.invoke(None, CONFIG) == ran == [0, 1, 2, 3]


async def test_a_run_resumes_right_after_a_break_from_astream(saver, gate):
    flow = counting(saver, ran := [], gate)
    async for _ in flow.astream(4, CONFIG, stream_mode="custom"):
        break
    assert gate.is_set()
    assert await flow.ainvoke(None, CONFIG) == ran == [0, 1, 2, 3]


def test_leaving_stops_a_sync_task_that_writes_for_ever(saver, short_grace):
    ended = []

    @task
    def chatter():
        try:
            while not ended:
                get_stream_writer()("more")
        finally:
            ended.append(True)
        return "quiet"

    flow = entrypoint(checkpointer=saver)(lambda _: chatter().result())
    with closing(flow.stream(1, CONFIG, stream_mode="custom")) as stream:
        next(stream)
    assert ended == [True]
    assert flow.invoke(None, CONFIG) == "quiet"


def test_leaving_never_cuts_an_at_most_once_task_short(saver, monkeypatch):
    is_due, cut_short = threading.Event(), invocation.StreamCanceller._cut_short
    monkeypatch.setattr(invocation, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(
        invocation.StreamCanceller, "_cut_short", lambda *a: (cut_short(*a), is_due.set())
    )

    @task(at_most_once=True)
    def charge():
        get_stream_writer()("charging")
        assert is_due.wait(10)
        get_stream_writer()("charged")
        return "receipt"

    flow = entrypoint(checkpointer=saver)(lambda _: charge().result())
    for _ in flow.stream(1, CONFIG, stream_mode="custom"):
        break
    assert flow.thread("t").outcome().value == "receipt"


def hanging(saver, ended):
    @task
    async def hang():
        if ended:
            return "went on"
        try:
            get_stream_writer()("waiting")
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    @entrypoint(checkpointer=saver)
    async def flow(_):
        return await hang()

    return flow


async def test_leaving_cancels_an_async_task(saver, short_grace):
    flow = hanging(saver, ended := [])
    async with aclosing(flow.astream(1, CONFIG, stream_mode="custom")) as stream:
        await anext(stream)
    assert ended == [True]
    assert await flow.ainvoke(None, CONFIG) == "went on"


def test_a_sync_reader_leaves_an_async_flow(saver, short_grace):
    flow = hanging(saver, ended := [])
    for _ in flow.stream(1, CONFIG, stream_mode="custom"):
        break
    assert ended == [True]
    assert flow.invoke(None, CONFIG) == "went on"


async def test_cancelling_the_reader_stops_the_run(saver):
    flow = hanging(saver, ended := [])
    stream = flow.astream(1, CONFIG, stream_mode="custom")
    await anext(stream)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)
    assert ended == [True]
    assert await flow.ainvoke(None, CONFIG) == "went on"


async def test_cancelling_a_batch_stops_its_runs():
    began, ended = asyncio.Event(), []

    @entrypoint()
    async def flow(n):
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            ended.append(n)

    batch = asyncio.create_task(flow.abatch([1, 2], {"max_concurrency": 1}))
    await began.wait()
    batch.cancel()
    with pytest.raises(asyncio.CancelledError):
        await batch
    assert ended == [1]


@pytest.mark.parametrize("call", ["list(flow.stream(1))", "flow.batch([1, 2])"])
@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_sync_task(call):
    script = f"""
import signal, threading
from flowfn import entrypoint, task

@task
def hang(n):
    if n == 1:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.Event().wait()

flow = entrypoint(lambda n: hang(n).result())
try:
    {call}
except KeyboardInterrupt:
    print("stopped")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert done.stdout.strip() == b"stopped"


async def test_a_sync_stream_that_would_block_its_own_loop_is_refused():
    @entrypoint()
    async def inner(n):
        return n

    @entrypoint()
    async def outer(n):
        return list(inner.stream(n))

    with pytest.raises(UsageError, match="block the event loop"):
        await outer.ainvoke(1)


def test_a_run_that_is_cancelled_says_so(saver):
    @entrypoint(checkpointer=saver)
    def flow(_):
        flow.thread("t").cancel()

    with pytest.raises(RunCancelled):
        list(flow.stream(1, CONFIG))


@pytest.mark.slow
def test_a_stream_that_is_never_closed_lets_the_process_end():
    script = """
import sys
from flowfn import entrypoint, get_stream_writer

@entrypoint()
def flow(_):
    while True:
        get_stream_writer()(1)

stream = flow.stream(1, stream_mode="custom")
print(next(stream), [name for name in sys.modules if name.startswith("lang")])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == ([b"1", b"[]"], b"")


def test_under_trio(saver):
    @task
    async def work(n):
        get_stream_writer()("working")
        await trio.sleep(0)
        return n

    @entrypoint(checkpointer=saver)
    async def flow(n):
        return await work(n) + interrupt("More?")

    async def main():
        chunks = [chunk async for chunk in flow.astream(1, CONFIG, stream_mode="custom")]
        return chunks, await flow.abatch([Command(resume=2)], CONFIG)

    assert trio.run(main) == (["working"], [3])


def test_a_reader_can_drop_the_tokens_of_a_retried_try():
    model = GenericFakeChatModel(messages=iter(["kept intro", "bad try", "good try"]))
    say = task(lambda part: model.invoke(part).content)

    @task
    def answer():
        if model.invoke("?").content == "bad try":
            raise ConnectionError

    @entrypoint(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def flow(_):
        say("intro").result()
        answer().result()

    texts = {}
    for message, metadata in flow.stream(1, stream_mode="messages"):
        if metadata.get("retried"):
            del texts[message.id]
        else:
            texts[message.id] = texts.get(message.id, "") + message.content
    assert list(texts.values()) == ["kept intro", "good try"]


def test_a_stream_inside_a_flow_is_live_and_pauses_it(saver):
    heard = threading.Event()

    @entrypoint()
    def inner(n):
        get_stream_writer()("asking")
        assert heard.wait(10)
        return n + interrupt("More?")

    @entrypoint(checkpointer=saver)
    def outer(n):
        for _, data in inner.stream(n, stream_mode=["custom", "values"]):
            heard.set()
            last = data
        return last, interrupt("Done?")

    assert outer.invoke(1, CONFIG)["__interrupt__"][0].value == "More?"
    assert outer.invoke(Command(resume=2), CONFIG)["__interrupt__"][0].value == "Done?"
    assert outer.invoke(Command(resume=True), CONFIG) == (3, True)
