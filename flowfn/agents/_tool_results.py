"""What a tool or its wrapper returns, in one of two forms: a `ToolMessage` or a `Command`."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from flowfn._adapter.command import Command
from flowfn._adapter.inputs import is_command
from flowfn._model.errors import UsageError
from flowfn.agents._state import with_ids
from flowfn.graph import REMOVE_ALL_MESSAGES
from flowfn.graph._plan import listed


class ToolUsageError(UsageError, ValueError):
    """A tool asks for what the run lacks, or returns what it cannot use."""


def is_result(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [value]
    return all(isinstance(each, ToolMessage) or is_command(each) for each in parts)


def to_result(call: Any, value: Any, key: str) -> Any:
    """`key` is where the state has its messages. In a `Command`, those become a list of objects."""
    if not is_result(value):  # It is from the person who was asked about a call that was cut off.
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"])
    if isinstance(value, ToolMessage):
        if value.tool_call_id == call["id"]:
            return value
        return value.model_copy(update={"tool_call_id": call["id"], "id": None})  # As from a cache.
    command = _joined(call, value, key) if isinstance(value, list) else value
    if isinstance(command.update, list):  # The whole state is a list of messages.
        return command
    update = dict(command.update or {})
    messages = with_ids({"messages": update.get(key)}).get("messages")
    return replace(command, update={**update, key: messages}) if messages else command


def _joined(call: Any, parts: list[Any], key: str) -> Command[Any]:
    commands: list[Any] = [
        each if is_command(each) else Command(update={key: [each]}) for each in parts
    ]
    update: dict[str, Any] = {}
    messages: list[Any] = []
    for command in commands:
        own = dict(command.update or {})
        messages += with_ids({"messages": own.pop(key, None)}).get("messages", [])
        if update.keys() & own.keys() or command.graph != commands[0].graph:
            raise ToolUsageError(
                f"The tool {call['name']} returned a list whose parts set one key twice, or are "
                "for different graphs. Return one Command."
            )
        update |= own
    gotos = [to for command in commands for to in listed(command.goto)]
    goto = gotos[0] if len(gotos) == 1 else gotos
    return Command(update={**update, key: messages}, goto=goto, graph=commands[0].graph)


def with_sendable_content(result: Any) -> Any:
    """LangChain takes a tool's list of strings for blocks of content, which providers refuse."""
    content = result.content if isinstance(result, ToolMessage) else None
    if not (isinstance(content, list) and any(isinstance(each, str) for each in content)):
        return result
    if all(isinstance(each, str) for each in content):
        return result.model_copy(update={"content": json.dumps(content, ensure_ascii=False)})
    # Among real blocks, such as an image, which would be lost as text.
    blocks = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return result.model_copy(update={"content": blocks})


def check_is_answered(call: Any, result: Any, key: str) -> None:
    """`result` may also be a list of results, of which one must answer."""
    if isinstance(result, ToolMessage) and _answers(call, result):
        return
    parts = [with_tool_name(call, each, key) for each in listed(result)]
    if sum(_answers(call, each) for each in parts) > 1:
        raise ToolUsageError(f"The tool {call['name']} gave more than one result. Join them.")
    if any(_is_exempt(each, key) for each in parts):
        return
    if not any(_answers(call, message) for each in parts for message in _messages_of(each, key)):
        raise ToolUsageError(
            f"The Command of the tool {call['name']} leaves its call without a result. Add "
            f"update={{{key!r}: [ToolMessage('Done', tool_call_id=runtime.tool_call_id)]}}."
        )


def with_tool_name(call: Any, result: Any, key: str) -> Any:
    """Name the tool in the message of a `Command` that answers its call."""
    messages = _messages_of(result, key) if is_command(result) else None
    for message in messages if isinstance(messages, list) else ():
        if _answers(call, message):
            message.name = message.name or call["name"]
    return result


def _answers(call: Any, message: Any) -> bool:
    return bool(getattr(message, "tool_call_id", None) == call["id"])


def _messages_of(result: Any, key: str) -> Any:
    if not is_command(result):
        return [result]
    update = result.update
    return update if isinstance(update, list) else dict(update or {}).get(key) or []


def _is_exempt(result: Any, key: str) -> bool:
    """Whether it leaves the conversation, replaces it, or has messages that cannot be read yet."""
    messages = _messages_of(result, key)
    if getattr(result, "graph", None) is not None or not isinstance(messages, list):
        return True
    return any(not isinstance(m, BaseMessage) or m.id == REMOVE_ALL_MESSAGES for m in messages)


def with_results_changed(result: Any, change: Callable[[ToolMessage], BaseMessage]) -> Any:
    """Change a tool's message, or those in its `Command`."""
    if isinstance(result, ToolMessage):
        return change(result)
    given = result.update.get("messages") if isinstance(result.update, dict) else None
    if not given:
        return result
    messages = given if isinstance(given, list) else given.value  # The other is an `Overwrite`.
    changed = [change(each) if isinstance(each, ToolMessage) else each for each in messages]
    return replace(result, update={**result.update, "messages": type(given)(changed)})
