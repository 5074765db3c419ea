"""A JSON view of the messages that a step writes, for readers who must not unpickle them.

It goes into the detail of the step's record, which replay does not depend on. A message has `role`
and `text`, and may have `id`, `name`, `calls`, the call that it `answers`, and `failed`. The role
"remove" drops the message of its `id`, or all. `_runs/conversation.py` reads the views.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from flowfn._codec.classes import is_a
from flowfn._codec.views import view
from flowfn._lowlevel import RunningStep
from flowfn._model.records import MESSAGES
from flowfn.graph._messages import REMOVE_ALL_MESSAGES, to_messages

_ROLES = {"human": "user", "ai": "assistant"}
_LONGEST, _MOST = 20_000, 200


def note_messages(
    step: RunningStep, updates: Iterable[Mapping[str, Any]], known: Iterable[Any] = ()
) -> None:
    """Keep the view of these updates. A `known` message that is only written again is left out."""
    attempt = step.attempt
    if not attempt.stores or attempt.codec.dump_view(None) is None:  # Its codec allows no views.
        return
    with suppress(Exception):  # What is no message is for the reducer to refuse.
        written = [message for update in updates for message in _messages_in(update)]
        if len(written) > 1 and not any(each is None or each.type == "remove" for each in written):
            old = {message.id: message for message in known}
            written = [each for each in written if old.get(each.id) != each]
        shown = [_view(message) for message in written[-_MOST:]]
        if left_out := len(written) - len(shown):
            shown.insert(0, {"role": "note", "text": f"{left_out:,} messages are left out here."})
        if shown:
            step.note(MESSAGES, shown)


def _messages_in(update: Mapping[str, Any]) -> list[Any]:
    """None stands for the removal of all."""
    given = update.get("messages")
    if given is not None and is_a(given, "flowfn.Overwrite", "langgraph.Overwrite"):
        return [None, *to_messages(given.value)]
    return [] if given is None else to_messages(given)


def _view(message: Any) -> dict[str, Any]:
    if message is None or message.id == REMOVE_ALL_MESSAGES:
        return {"role": "remove"}
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    optional = {
        "id": message.id,
        "name": message.name,
        "calls": [
            {"id": call["id"], "name": call["name"], "args": view(call["args"], _LONGEST).value}
            for call in calls
        ],
        "answers": getattr(message, "tool_call_id", None),
        "failed": getattr(message, "status", None) == "error",
    }
    role = str(getattr(message, "role", None) or _ROLES.get(message.type, message.type))
    text = view(_text(message.content), _LONGEST).value
    return {"role": role, "text": text, **{name: it for name, it in optional.items() if it}}


def _text(content: str | list[Any]) -> str:
    """An image, a file or a model's reasoning is only named."""
    if isinstance(content, str):
        return content
    blocks = ({"text": block} if isinstance(block, str) else block for block in content)
    return "\n".join(
        str(block["text"]) if "text" in block else f"[{block.get('type')}]"
        for block in blocks
        if block.get("type") not in ("tool_use", "tool_call", "function_call")
    )
