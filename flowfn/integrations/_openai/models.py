"""Each call of a model is a step.

It is known by its turn and by what the tools returned, and never by the prompt. The run's branch
already stands for the user's input.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelProvider, ModelResponse

from flowfn.integrations._calls import Work, digest, send_text
from flowfn.integrations._openai.run import the_run, view
from flowfn.integrations._openai.tools import approval_rules, follow_rules

_LAST_EVENTS = "response.completed", "response.incomplete", "response.failed"


def recorded(model: Any) -> Any:
    """A name is left to the provider."""
    if not isinstance(model, Model) or isinstance(model, _RecordedModel):
        return model
    twin: Any = view(model, _RecordedModel)
    object.__setattr__(twin, "flowfn_original", model)
    return twin


def plain(model: Any) -> Any:
    return model.flowfn_original if isinstance(model, _RecordedModel) else model


class RecordingProvider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        model: Model = recorded(self._provider.get_model(model_name))
        return model


class _RecordedModel(Model):
    """The mixin for a view of a model."""

    __slots__ = ("flowfn_original",)  # The view's other attributes are the model's own.
    flowfn_original: Model

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        call = plain(self).get_response
        response: ModelResponse = await _turn(lambda: call(*args, **kwargs), args, kwargs)
        return response

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        call, agent, sent = plain(self).stream_response, the_run().agent, 0
        queue: asyncio.Queue[Any] = asyncio.Queue()

        async def work() -> list[Any]:
            events, is_over = [], False
            async for event in call(*args, **kwargs):
                events.append(event)
                if event.type == "response.output_text.delta":
                    send_text(agent, event.delta)
                # The SDK acts on the last event, so that waits for the record.
                if not (is_over := is_over or event.type in _LAST_EVENTS):
                    queue.put_nowait(event)
            return events

        step = asyncio.ensure_future(_turn(work, args, kwargs, streamed=True))
        async for event in until_done(queue, step):
            sent += 1
            yield event
        for event in step.result()[sent:]:
            yield event


async def until_done(queue: asyncio.Queue[Any], task: asyncio.Future[Any]) -> AsyncIterator[Any]:
    """What a task puts into a queue. It is cancelled if the reader stops early."""
    task.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while (item := await queue.get()) is not None:
            yield item
    finally:
        task.cancel()


def _output_of(reply: ModelResponse | list[Any]) -> list[Any]:
    if not isinstance(reply, list):
        return reply.output
    return [event.item for event in reply if event.type == "response.output_item.done"]


async def _turn(call: Work, args: tuple[Any, ...], kwargs: dict[str, Any], **identity: Any) -> Any:
    run, tools = the_run(), kwargs["tools"] if "tools" in kwargs else args[3]

    async def work() -> tuple[Any, dict[str, bool | None]]:
        return await call(), approval_rules(tools)

    if run.outcomes:
        identity["results"] = digest(sorted(run.outcomes.items()))
    reply, rules = await run.step(f"{run.agent}:model", work, turn=run.turn + 1, **identity)
    run.note_reply(_output_of(reply))
    follow_rules(tools, rules)
    return reply
