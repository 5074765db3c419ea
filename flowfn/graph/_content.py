"""What a value says, apart from the ids that messages and tool calls get anew each time."""

from __future__ import annotations

import pickle
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from hashlib import blake2b
from typing import Any

from flowfn._codec.classes import names_of

ToolCall = dict[str, Any]

_SCALARS = (str, int, float, bool, bytes, type(None))
_IDS = ("id", "call_id", "tool_use_id", "signature")
_DEEPEST = 60


def is_message(value: Any) -> bool:
    return "langchain_core.BaseMessage" in names_of(type(value))


def digest(*values: Any) -> bytes:
    """It is equal for values that say the same. When in doubt, it differs."""
    return blake2b(ascii(_content(values, _DEEPEST)).encode(), digest_size=16).digest()


def _content(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth and is_message(value):
        return "message", _content(_said_by(value), depth - 1)
    if depth and isinstance(value, list | tuple | deque):
        return kind.__name__, [_content(each, depth - 1) for each in value]
    if depth and isinstance(value, set | frozenset):
        return "set", sorted(ascii(_content(each, depth - 1)) for each in value)
    if depth and (parts := _parts_of(value)) is not None:
        pairs = [(_content(k, depth - 1), _content(v, depth - 1)) for k, v in parts.items()]
        return kind.__name__, sorted(pairs, key=lambda pair: ascii(pair[0]))
    try:
        return "object", pickle.dumps(value, 5)
    except Exception:
        return "object", id(value)


def _parts_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        is_call = value.get("type") == "tool_call" if type(value.get("type")) is str else False
        return {key: each for key, each in value.items() if key != "id"} if is_call else value
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    return dict(value) if "pydantic.BaseModel" in names_of(type(value)) else None


def _said_by(message: Any) -> list[Any]:
    if message.type == "remove":
        return ["remove", message.id]
    content = message.content
    if not isinstance(content, str):
        content = [
            {k: v for k, v in block.items() if k not in _IDS} if type(block) is dict else block
            for block in content
        ]
    calls = [(call["name"], call["args"]) for call in _calls_of(message)]
    more = [getattr(message, name, None) for name in ("name", "role", "status", "artifact")]
    # A provider fills those of its own messages with ids and raw copies of the calls.
    own = None if message.type == "ai" else message.additional_kwargs
    return [message.type, content, calls, own, *more]


def _calls_of(message: Any) -> list[ToolCall]:
    return [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]


def messages_in(value: Any) -> Iterator[Any]:
    """The messages in an update, a record or a list of those."""
    if is_message(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from messages_in(each)


def readable(value: Any) -> Any:
    """The value with each message as a line of text."""
    if is_message(value):
        said = [value.text] if value.text else []
        said += map(show_call, _calls_of(value))
        return f"{value.type}: {' '.join(said)}"
    if type(value) is dict:
        return {key: readable(each) for key, each in value.items()}
    return list(map(readable, value)) if type(value) is list else value


def show_call(call: ToolCall) -> str:
    args = call["args"]
    shown = ", ".join(f"{k}={v!r}" for k, v in args.items()) if isinstance(args, dict) else args
    return f"{call['name']}({shown})"


class CallIds:
    """The ids of a run's recorded tool calls, for the same calls of a model that runs again.

    With its old id, a call fits its recorded result and the question that was asked about it.
    """

    def __init__(self) -> None:
        self._free: dict[bytes, list[str]] = defaultdict(list)
        self._known: set[tuple[bytes, str]] = set()

    def add(self, recorded: Any) -> None:
        for call, what in self._calls_in(recorded):
            if (what, call["id"]) not in self._known:  # A hook may write a message again.
                self._known.add((what, call["id"]))
                self._free[what].append(call["id"])

    def spend(self, reused: Any) -> None:
        for call, what in self._calls_in(reused):
            if call["id"] in self._free[what]:
                self._free[what].remove(call["id"])

    def lend_to(self, new: Any, is_known: set[str | None]) -> None:
        """Change the ids in place, in those messages whose own ids are not known."""
        for message in messages_in(new):
            if message.id in is_known or not (calls := _calls_of(message)):
                continue
            free = [self._free[digest(call["name"], call["args"])] for call in calls]
            lent = [ids.pop(0) if ids else None for ids in free]
            ids = {
                call["id"]: old or (f"{call['id']}_new" if call["id"] in lent else call["id"])
                for call, old in zip(calls, lent, strict=True)
                if call["id"]
            }
            for call in calls:
                call["id"] = ids.get(call["id"])
            _rename([message.content, message.additional_kwargs], ids)

    def _calls_in(self, value: Any) -> Iterator[tuple[ToolCall, bytes]]:
        for message in messages_in(value):
            for call in _calls_of(message):
                yield call, digest(call["name"], call["args"])


def _rename(value: Any, ids: Mapping[str, str]) -> None:
    """Providers repeat a call's id in the message's content."""
    if isinstance(value, dict):
        for key in value.keys() & _IDS:
            if isinstance(value[key], str):
                value[key] = ids.get(value[key], value[key])
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _rename(each, ids)
