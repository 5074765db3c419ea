"""Each line marked `wrong` must be rejected, and no other. This file is never run."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from typing_extensions import assert_type

import flowfn
from flowfn import Future, InMemorySaver, Outcome, RetryPolicy, entrypoint, interrupt, task
from flowfn._lowlevel import RunningStep


@task
def quote(item: str, qty: int = 1) -> int:
    return qty


@task(retry_policy=[RetryPolicy(retry_on=KeyError)], timeout=timedelta(seconds=1))
async def fetch(url: str) -> bytes:
    return b""


@task(inline=True)
def parse(text: str) -> float:
    return 0


@task(inline=True, retry_policy=3)
async def send(text: str) -> bool:
    return True


@entrypoint(checkpointer=Path("runs.db"))
def order(item: str, *, qty: int = 1) -> str:
    return item


@entrypoint
async def crawl(url: str) -> list[str]:
    return [url]


class Shop:
    @task
    def price(self, item: str) -> int:
        return 1

    @staticmethod
    @task
    def tax(total: int) -> float:
        return 0

    @entrypoint(checkpointer=InMemorySaver())
    async def sell(self, item: str) -> float:
        return await self.price(item)


async def right() -> None:
    assert_type(quote("book", qty=2), Future[int])
    quote.fn("book")
    assert_type(await quote("book"), int)
    assert_type(fetch("url").result(), bytes)
    assert_type(parse("1"), float)
    assert_type(order.spawn("book", qty=2).thread.outcome().value, str)
    assert_type(await crawl.spawn("url"), list[str])
    order.spawn(1)  # type: ignore[arg-type]
    assert_type(await asyncio.create_task(send("hi")), bool)
    assert_type(await asyncio.gather(quote("book"), fetch("url")), tuple[int, bytes])
    assert_type(await asyncio.wait_for(fetch("url"), 1), bytes)
    assert_type(next(concurrent.futures.as_completed([quote("book")])).result(), int)
    assert_type(next(flowfn.as_completed([quote("book")])).result(), int)
    assert_type(await flowfn.race(quote("a"), quote("b")), int)
    assert_type(interrupt("Sure?", response_schema=bool), bool)
    assert_type(order("book", qty=2), str)
    assert_type(await crawl("url"), list[str])
    assert_type(order.thread("t").run("book"), Outcome[str])
    assert_type((await order.thread("t").aresume(True)).value, str)
    assert_type(crawl.thread(1).start("url").value, list[str])
    assert_type(order.threads(status="paused"), list[Outcome[str]])
    assert_type(Shop().price("book").result(), int)
    assert_type(Shop.price(Shop(), "book").result(), int)
    assert_type(Shop.tax(1).result(), float)
    assert_type(await Shop().sell("book"), float)
    assert_type(Shop().sell.thread("t").run("book").value, float)
    done, _ = await asyncio.wait([quote("book")])
    assert_type(done.pop().result(), int)
    for each in asyncio.as_completed([quote("book")]):
        assert_type(await each, int)
    as_callable: Callable[[str], float] = parse
    as_callable("1")


async def wrong() -> None:
    quote(1)  # wrong
    quote()  # wrong
    quote("book", amount=2)  # wrong
    quote.fn(1)  # wrong
    quote("book").result().upper()  # wrong
    fetch(b"url")  # wrong
    parse("1").result()  # wrong
    await send(1)  # wrong
    order("book", 2)  # wrong
    await crawl(1)  # wrong
    order.thread("t").run(1)  # wrong
    await order.thread("t").astart("book", qty="2")  # wrong
    order.thread("t").outcome().value.append(1)  # wrong
    order.thread("t", durability="never")  # wrong
    order.threads(status="waiting")  # wrong
    Shop().price(1)  # wrong
    quote.fn(1)  # wrong
    Shop().sell.thread("t").run()  # wrong
    task(retries=3)  # wrong
    task(timeout="1s")  # wrong
    entrypoint(checkpointer=3)  # wrong


def the_face_hides_the_engine(step: RunningStep) -> None:
    assert_type(step.attempt.thread_id, str | None)
    assert_type(step.local(lambda _: [1.5]), list[float])
    print(step.scope)  # wrong
    print(step.attempt.lock)  # wrong
    step.spec = step.spec  # wrong
    step.attempt.stores = False  # wrong
