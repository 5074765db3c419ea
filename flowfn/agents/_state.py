"""An agent's state: its keys, and how updates are folded into it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, Generic, Literal
from uuid import UUID

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, RemoveMessage, ToolMessage
from pydantic import BaseModel
from typing_extensions import (
    NotRequired,
    Required,
    TypedDict,
    TypeVar,
    get_type_hints,
    is_typeddict,
)

from flowfn._adapter.inputs import is_command
from flowfn._codec.classes import is_a, lineage
from flowfn._model.errors import UsageError
from flowfn.graph import add_messages
from flowfn.graph._frontier import KEPT
from flowfn.graph._messages import to_messages
from flowfn.graph._outlines import Outline, outline_of
from flowfn.graph._schema import Key, Keys, empty_maker, split_hint

ResponseT = TypeVar("ResponseT", default=Any)
Update = dict[str, Any]
JumpTo = Literal["tools", "model", "end"]

_OVERWRITES = ("flowfn.Overwrite", "langgraph.Overwrite")
JUMP = "jump_to"
STRUCTURED = "structured_response"
INVALID = "invalid_call"
"""In a result's `response_metadata`, says that the model's call made no sense."""


@dataclass(frozen=True)
class OmitFromSchema:
    """In `Annotated`, keeps a key of the state out of the agent's input, its output, or both."""

    input: bool = True
    output: bool = True


OmitFromInput = OmitFromSchema(output=False)
OmitFromOutput = OmitFromSchema(input=False)
PrivateStateAttr = OmitFromSchema()


class AgentState(TypedDict, Generic[ResponseT]):
    """Subclass it for more keys. `Annotated[list, operator.add]` gives a key a reducer."""

    messages: Required[Annotated[list[AnyMessage], add_messages]]
    structured_response: NotRequired[Annotated[ResponseT, OmitFromInput]]


class Schema:
    """The keys of an agent's state, from its own schema and those of its middleware."""

    untracked: frozenset[str] = frozenset()
    """Keys marked with LangGraph's `UntrackedValue`. They last one attempt, and are not stored."""

    _hints: Mapping[str, Any] = MappingProxyType({})  # A stored one may have none.

    def __init__(self, schemas: Iterable[type]) -> None:
        self.keys = Keys()
        self.not_input: set[str] = set()
        self.not_output: set[str] = set()
        for schema in dict.fromkeys([AgentState, *schemas]):
            if not is_typeddict(schema):
                raise UsageError(f"state_schema takes a subclass of AgentState, not {schema!r}.")
            for key, hint in get_type_hints(schema, include_extras=True).items():
                self._add(key, hint)
                self._hints = {**self._hints, key: hint}
        self.keys.pop(JUMP, None)
        self.not_output.add(KEPT)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "reducers" in stored:  # The agent was stored by the first release.
            reducers, blanks = stored.pop("reducers"), stored.pop("blanks")
            stored["keys"] = Keys({k: Key(reducers.get(k), blanks.get(k)) for k in stored["keys"]})
        vars(self).update(stored)

    def _add(self, key: str, hint: Any) -> None:
        """Unlike in a graph, a class is no reducer, and a later schema's reducer wins."""
        self.keys.setdefault(key, Key())
        base, marks = split_hint(hint)
        for mark in marks:
            kind = mark if isinstance(mark, type) else type(mark)
            if is_a(mark, "flowfn.OmitFromSchema", "langchain.OmitFromSchema"):
                self.not_input.update([key] if mark.input else [])
                self.not_output.update([key] if mark.output else [])
            elif "langgraph.UntrackedValue" in lineage(kind):
                self.untracked |= {key}
                self.not_output.add(key)
            elif callable(mark) and not isinstance(mark, type):
                is_theirs = getattr(mark, "__module__", None) == "langgraph.graph.message"
                reducer = add_messages if is_theirs else mark  # Ours appends in constant time.
                self.keys[key] = Key(reducer, empty_maker(base) or self.keys[key].empty)

    def outline(self) -> Outline:
        return {"agent": outline_of(self.keys)}

    def as_type(self) -> Any:
        """One TypedDict with all the keys."""
        hints = {key: self._hints.get(key, Any) for key in self.keys}
        return TypedDict("AgentState", hints)  # type: ignore[operator]

    def to_input(self, given: Any) -> Update:
        if isinstance(given, BaseModel) or is_dataclass(given):  # The state of a graph.
            given = {key: getattr(given, key) for key in self.keys if hasattr(given, key)}
        taken = self.keys.keys() - self.not_input
        if not isinstance(given, Mapping) or (given and taken.isdisjoint(given)):
            raise UsageError(
                f"An agent takes a dict, as in {{'messages': [('user', 'Hi')]}}, not {given!r}. "
                "An answer to its question goes in Command(resume=...)."
            )
        return with_ids({key: given[key] for key in given if key in taken})

    def to_output(self, values: Mapping[str, Any]) -> Update:
        return {key: value for key, value in values.items() if key not in self.not_output}


class State:
    """The values of those keys, which each update changes in place."""

    def __init__(self, schema: Schema, saved: Mapping[str, Any] | None) -> None:
        self.schema = schema
        self.version = 0
        self.unmerged: Callable[[], Iterable[Update | None]] = tuple
        """The results that have come, of tool calls that are still waited for together."""
        self._values = schema.keys.initial(dict(saved or {}))
        self._set_messages(self._values.get("messages", ()))

    def _set_messages(self, messages: Iterable[Any]) -> None:
        self.messages = self._values["messages"] = list(messages)
        self._ids = {message.id for message in self.messages}

    def kept(self) -> tuple[Update, int]:
        """What its subagents with `checkpointer=True` remember."""
        return self._values.get(KEPT, {}), self.version

    def has_message(self, id: str | None) -> bool:
        return id in self._ids

    def read(self) -> Update:
        return {**self._values, "messages": list(self.messages)}

    def withhold(self, result: Any) -> Any:
        """Take the untracked keys out of a step's updates, before those are recorded."""
        if isinstance(result, list):
            return list(map(self.withhold, result))
        if not self.schema.untracked:
            return result
        if is_command(result) and result.graph is None:
            return replace(result, update=self.withhold(result.update))
        if not (isinstance(result, dict) and (found := self.schema.untracked.intersection(result))):
            return result
        self._values.update({key: result[key] for key in found})
        return {key: value for key, value in result.items() if key not in found}

    def to_save(self) -> Update:
        return {k: value for k, value in self.read().items() if k not in self.schema.untracked}

    def so_far(self) -> Update:
        """The output, with what has not been merged yet."""
        return self.schema.to_output(self.trying(self.unmerged())[0].read())

    def trying(self, updates: Iterable[Update | None]) -> tuple[State, list[Update]]:
        """A copy with these updates, and those of them that no reducer has refused."""
        trial = State(self.schema, {key: copy.copy(value) for key, value in self.to_save().items()})
        accepted = []
        for update in filter(None, updates):
            with suppress(Exception):  # Its own run has failed with that. The thread must go on.
                trial.apply(update)
                accepted.append(update)
        return trial, accepted

    def apply(self, *updates: Update | None) -> None:
        for update in filter(None, updates):
            self.version += 1
            if KEPT in update:
                self._values[KEPT] = self.kept()[0] | update[KEPT]
            for key in filter(self.schema.keys.__contains__, update):
                self._write(key, update[key])

    def _write(self, key: str, value: Any) -> None:
        keys = self.schema.keys
        if key == "messages" and keys[key].reducer is add_messages and self._are_new(value):
            self.messages += value  # A round must not cost more as the conversation grows.
            self._ids.update(message.id for message in value)
            return
        if is_a(value, *_OVERWRITES):
            self._values[key] = value.value
        else:
            keys.reduce(self._values, key, value)
        if key == "messages":
            self._set_messages(self._values[key])

    def _are_new(self, messages: Any) -> bool:
        if not isinstance(messages, list):
            return False
        ids = {each.id for each in messages if not isinstance(each, RemoveMessage)}
        return len(ids) == len(messages) and self._ids.isdisjoint(ids)


def new_id() -> str:
    return str(UUID(bytes=os.urandom(16), version=4))


def with_ids(update: Mapping[str, Any]) -> Update:
    """Give its messages their ids before it is recorded, so that each attempt sees the same."""
    given = update.get("messages")
    if given is None:
        return {key: value for key, value in update.items() if key != "messages"}
    if is_a(given, *_OVERWRITES):
        return {**update, "messages": type(given)(_identified(given.value))}
    return {**update, "messages": _identified(given)}


def _identified(given: Any) -> list[BaseMessage]:
    return [m if m.id else m.model_copy(update={"id": new_id()}) for m in to_messages(given)]


def last_turn(messages: list[Any]) -> tuple[AIMessage | None, list[ToolMessage]]:
    """The model's last message, and the tool results since."""
    for place in range(len(messages) - 1, -1, -1):
        if isinstance(messages[place], AIMessage):
            return messages[place], [m for m in messages[place:] if isinstance(m, ToolMessage)]
    return None, []


def open_calls(messages: list[Any]) -> list[Any]:
    """The tool calls of the model's last message that have no result, unreadable ones included."""
    asked, results = last_turn(messages)
    answered = {result.tool_call_id for result in results}
    calls = [*asked.tool_calls, *asked.invalid_tool_calls] if asked else []
    return [call for call in calls if call["id"] not in answered]


def feedback(call: Any, text: str) -> ToolMessage:
    """Tell the model that a call gave no result."""
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")


def invalid(message: ToolMessage) -> ToolMessage:
    """Mark the result of a call that made no sense, so that a run of those can be stopped."""
    message.response_metadata[INVALID] = True
    return message
