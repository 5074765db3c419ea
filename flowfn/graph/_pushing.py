"""`push_message`: a node shows a message before it returns."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from flowfn._adapter.chunks import NODE
from flowfn._adapter.command import Command
from flowfn._adapter.tokens import Token
from flowfn._api.inside import writer_of
from flowfn._lowlevel import step_in_flow
from flowfn._model.errors import UsageError
from flowfn.graph._messages import langchain_messages


def push_message(message: Any, *, state_key: str | None = "messages") -> Any:
    """Send a message to the "messages" stream now. It joins the node's update under `state_key`."""
    step = step_in_flow("push_message()")
    [message] = langchain_messages().convert_to_messages([message])
    if message.id is None:
        message.id = str(uuid4())
    if state_key is not None:
        if step.spec.tag != NODE:  # A task that is replayed would not write it again.
            raise UsageError(
                "push_message() writes to the state only in a node's own code. Here, pass "
                "state_key=None, and return the message."
            )
        step.kwargs["call"].pushed += (Command(update={state_key: [message]}),)
    writer_of(step)(Token(message, {}, is_whole=True))
    return message
