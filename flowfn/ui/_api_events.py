"""A run as server-sent events."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import anyio
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from flowfn._hosts.loops import running_host
from flowfn._model.errors import StorageError, UnknownThread
from flowfn._model.log import log
from flowfn._model.reports import RunEvent, StepEvent, step_json
from flowfn._runs import runs
from flowfn._streams.following import Followed, Follower, find_run
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit

SECONDS_BETWEEN_CHECKS = 15.0
"""How often a stream asks `authorize` again, and sends a comment to keep proxies from closing."""

_FIRST_REST, _LONGEST_REST = 0.025, 0.25
_CHARACTERS_PER_SEND = 2**16
_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}


async def respond(visit: Visit, thread: str, run_id: str | None, after: str | None) -> Response:
    follower = await visit.do(Follower.open, visit.checkpointer._saver, thread, run_id, after)
    texts = _texts(visit, follower)
    first = await anext(texts, None)  # Until something is sent, a refusal can have its status.
    # With 204, a browser stops connecting again.
    return (
        Response(status_code=204)
        if first is None
        else _EventStream(first, texts, visit.is_stopping)
    )


async def _texts(visit: Visit, follower: Follower) -> AsyncGenerator[str]:
    """The stream, in pieces. One comes after each poll, so it may be empty."""
    rest, checked = _FIRST_REST, time.monotonic()
    while True:
        text = ""
        async with aclosing(follower.news(running_host())) as news:
            async for followed in news:
                kind, data = await _event(visit, followed)
                data = {"run_id": followed.run.uid, **data}
                text += f"id: {followed.id}\nevent: {kind}\ndata: {json.dumps(data)}\n\n"
                rest = _FIRST_REST
                if len(text) >= _CHARACTERS_PER_SEND:
                    yield text
                    text = ""
        if text or not follower.is_over:
            yield text
        if follower.is_over:
            return
        await anyio.sleep(rest)
        rest = min(1.2 * rest, _LONGEST_REST)
        if time.monotonic() - checked >= SECONDS_BETWEEN_CHECKS:
            await visit.admit()
            await visit.allow("view", follower.run.thread)
            checked = time.monotonic()
            yield ":\n\n"


async def _event(visit: Visit, followed: Followed) -> tuple[str, dict[str, Any]]:
    event, run = followed.event, followed.run
    if isinstance(event, StepEvent):
        return "step", {"kind": event.kind, "step": step_json(event.step)}
    if not isinstance(event, RunEvent):
        return event.kind, event.data
    data: dict[str, Any] = {"status": event.status, "summary": event.summary}
    if event.status not in runs.UNDER_WAY:

        async def look(tables: Any) -> runs.Snapshot:
            return await runs.snapshot(tables, await find_run(tables, run.thread, run.uid))

        data["run"] = visit.records(run.thread).present(await visit.read(look)).to_json()
    return "status", data


class _EventStream(Response):
    """It ends with its texts, when its reader goes, or when the server begins to shut down."""

    def __init__(
        self, first: str, rest: AsyncGenerator[str], is_stopping: Callable[[], bool]
    ) -> None:
        self._is_stopping = is_stopping
        self.status_code, self._first, self._rest = 200, first, rest
        self.init_headers(_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with aclosing(self._rest), anyio.create_task_group() as tasks:

            async def until_reader_goes() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(until_reader_goes)
            with suppress(OSError):  # Some servers raise this once the reader has gone.
                if scope["method"] != "HEAD":
                    await self._send_all(send)
                await send({"type": "http.response.body"})
            tasks.cancel_scope.cancel()

    async def _send_all(self, send: Send) -> None:
        text: str | None = f"retry: 1000\n\n{self._first}"
        while text is not None and not self._is_stopping():
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            try:
                text = await anext(self._rest, None)
            except (Problem, UnknownThread, HTTPException):  # The reader's next request is told.
                return
            except StorageError as error:
                log.warning("A stream of events has ended, and its reader will be back. %s", error)
                return
