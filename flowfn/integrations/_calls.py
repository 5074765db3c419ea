"""What the integrations share: a step for a call, a review of tool calls, and streamed text."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from hashlib import blake2b
from typing import Any

from flowfn._api.inside import get_stream_writer, interrupt
from flowfn._api.task import task
from flowfn._lowlevel import running_step, step_in_flow
from flowfn._model.errors import SerializationError, UsageError
from flowfn._model.reviews import answer_schema, question_of

Work = Callable[[], Awaitable[Any]]


def is_in_flow() -> bool:
    step = running_step()
    return step is not None and step.attempt.in_flow


def digest(value: object) -> str:
    return blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()


def check_storable(reply: object) -> None:
    """Try the serializer on an empty reply, before a real one is paid for and lost."""
    attempt = step_in_flow("An agent").attempt
    try:
        if attempt.stores:
            attempt.codec.load(attempt.codec.dump(reply, b"reply"), b"reply")
    except SerializationError as error:
        raise UsageError(
            "A durable agent stores its framework's own objects, which this checkpointer's "
            "serializer refuses. Give this flow a checkpointer with the default serializer."
        ) from error


async def _perform(work: Work, /, **identity: Any) -> Any:
    return await work()


def step_named(name: str, **options: Any) -> Callable[..., Awaitable[Any]]:
    """A task that is called as `(work, **identity)`. Only the keywords tell its calls apart."""
    return task(_perform, inline=True, name=name, ignore=["work"], **options)


def review(name: str, args: Mapping[str, Any], description: str, allowed: list[str]) -> Any:
    """Ask about one tool call, and give the decision. Call it in a step for that call alone."""
    action = {"name": name, "args": args, "description": description}
    config = {"action_name": name, "allowed_decisions": allowed}
    answer = interrupt(question_of([action], [config]), response_schema=answer_schema([config]))
    return answer["decisions"][0]


def send_text(agent: str, text: str) -> None:
    """Give a piece of a model's reply to whoever streams the run."""
    get_stream_writer()({"agent": agent, "text": text})
