"""The iterators that `stream` and `astream` return. The run goes on beside their reader."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Generator
from typing import Any

from flowfn._adapter.background import in_background, wait_after_abort
from flowfn._adapter.channel import END, Channel
from flowfn._adapter.invocation import Invocation
from flowfn._adapter.nested import InnerCall
from flowfn._concurrency.signal import Signal, run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.loops import running_host
from flowfn._lowlevel import CalledStep, Host
from flowfn._model.tracebacks import trim

_RECHECK_SECONDS = 0.05

Connect = Callable[[Channel], Invocation | InnerCall]
"""Makes the call that is to write its chunks to a channel."""


class _Feed:
    """A run that has begun, and the channel that it writes to."""

    def __init__(self, host: Host, channel: Channel) -> None:
        self.host = host
        self.channel = channel

    async def next(self) -> Any:
        """The next chunk, or `END`. A failure is raised after the chunks that came before it."""
        try:
            chunk = await self.channel.get(self._wait)
        except BaseException as error:
            self.leave(error)
            await self.settle()
            raise
        if chunk is END:
            await self.conclude()
        return chunk

    async def _wait(self, news: Signal) -> None:
        await self.host.wait(news)

    def leave(self, error: BaseException | None = None) -> None:
        self.channel.close()

    async def settle(self) -> None:
        """Wait for what is to stop, now that the reader has left."""

    async def conclude(self) -> None:
        """Raise the failure, if there is one."""


class _RunFeed(_Feed):
    """A run of its own, which stops if the reader leaves."""

    def __init__(self, host: Host, channel: Channel, invocation: Invocation) -> None:
        super().__init__(host, channel)
        self._invocation = invocation
        self._ended = in_background(host, invocation.run)
        self._ended.on_set(self.channel.end)

    def leave(self, error: BaseException | None = None) -> None:
        if not self._ended.is_set:
            self._invocation.leave(self._ended, getattr(self.host, "token", None))
            if error is not None:
                self._invocation.canceller.abort(error)
        super().leave()

    async def settle(self) -> None:
        if self._invocation.canceller.error is not None:
            await wait_after_abort(self.host, self._ended)
        else:
            await self.host.wait(self._ended, shield=True)

    async def conclude(self) -> None:
        if self._ended.is_set and (outcome := self._ended.result()).status == "cancelled":
            outcome.value  # noqa: B018 (It raises the error that says so.)


class _StepFeed(_Feed):
    """A step of the outer flow, which sees it through even if the reader leaves."""

    def __init__(self, host: Host, channel: Channel, call: InnerCall) -> None:
        super().__init__(host, channel)
        self._call = call
        self._step = CalledStep.of(call.start())
        self._step.on_end(self._end)

    async def _wait(self, news: Signal) -> None:
        while self.host.loop is None and not news.is_set:
            self._step.poll()
            news.block(_RECHECK_SECONDS)
        await super()._wait(news)

    def _end(self) -> None:
        if self._call.translator is not None and self._step.ending is not None:
            self._call.translator.close(*self._step.ending)
        self.channel.end()

    async def conclude(self) -> None:
        await self._call.result(self.host)


def _begin(connect: Connect, host: Host) -> _Feed:
    if isinstance(call := connect(channel := Channel(host)), InnerCall):
        return _StepFeed(host, channel, call)
    return _RunFeed(host, channel, call)


def sync_stream(connect: Connect) -> Generator[Any, None, None]:
    feed, reader = _begin(connect, BLOCKING), threading.current_thread()
    try:
        while (chunk := run_now(feed.next())) is not END:
            yield chunk
    except Exception as error:
        raise trim(error)  # noqa: B904
    finally:
        feed.leave()
        # The collector may close this on one of the run's own threads, or after they are frozen.
        here = threading.current_thread()
        if not sys.is_finalizing() and (here is reader or here.name != "flowfn"):
            run_now(feed.settle())


class AsyncStream:
    """What `astream` returns. Unlike a generator, it learns at once of a reader's `break`."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._feed: _Feed | None = None
        self._is_over = False

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Any:
        if self._is_over:
            raise StopAsyncIteration
        self._feed = self._feed or _begin(self._connect, running_host())
        try:
            if (chunk := await self._feed.next()) is END:
                raise StopAsyncIteration
        except BaseException as error:
            self._is_over = True
            raise trim(error)  # noqa: B904
        return chunk

    async def aclose(self) -> None:
        """Leave, and wait until nothing of the run is running."""
        self._is_over = True
        if self._feed is not None:
            self._feed.leave()
            await self._feed.settle()

    def __del__(self) -> None:
        if self._feed is not None and not self._is_over:
            self._feed.leave()
