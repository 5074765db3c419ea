"""The result of `Runner.run_streamed`, which goes on across approvals."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from agents import Agent, RunResultStreaming, StreamEvent

from flowfn._model.errors import UsageError
from flowfn.integrations._openai.models import until_done


class Streamed:
    """The SDK makes a new result after each approval. This has the attributes of the latest."""

    def __init__(self, agent: Agent[Any], run: Callable[[Streamed], Awaitable[Any]]) -> None:
        self._events: asyncio.Queue[StreamEvent] = asyncio.Queue()
        self._latest: RunResultStreaming | None = None
        self._at_first = {"current_agent": agent, "last_agent": agent, "final_output": None}
        self._task = asyncio.ensure_future(run(self))

    async def follow(self, result: RunResultStreaming) -> RunResultStreaming:
        self._latest = result
        async for event in result.stream_events():
            self._events.put_nowait(event)
        return result

    @property
    def is_complete(self) -> bool:
        return self._task.done()

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        async for event in until_done(self._events, self._task):
            yield event
        self._task.result()

    def cancel(self, mode: str = "immediate") -> None:
        if not self._task.done():
            raise UsageError(
                "A durable agent's stream cannot be cancelled, as a resume would not stop at the "
                "same event. Read it to its end, or run the agent in a @task with timeout=."
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._latest is not None:
            return getattr(self._latest, name)
        if name not in self._at_first:
            raise AttributeError(f"The run has no {name} yet. Read its stream_events() first.")
        return self._at_first[name]
