"""A list of LangChain's messages as a key of the state."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from hashlib import blake2b
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID, uuid4

from flowfn._model.extras import how_to_install
from flowfn._model.policies import check_choice

REMOVE_ALL_MESSAGES = "__remove_all__"
"""As the id of a `RemoveMessage`, it removes every message before that one."""

Format = Literal["langchain-openai"]

_seeded: ContextVar[tuple[str, Iterator[int]] | None] = ContextVar("flowfn_ids", default=None)


def langchain_messages() -> Any:
    try:
        from langchain_core import messages
    except ImportError as error:
        raise ImportError(
            f"A graph's messages need LangChain, which is missing. {how_to_install('agents')}"
        ) from error
    return messages


def add_messages(left: Any = None, right: Any = None, *, format: Format | None = None) -> Any:
    """A reducer that appends messages, replaces those of the same id, and obeys `RemoveMessage`.

    Each side is a message or a list of them. Text, `(role, text)` and dicts become messages.
    With only `format="langchain-openai"`, it returns a reducer that gives OpenAI's content blocks.
    """
    if format is not None:
        check_choice("format", format, Format)
    if left is None and right is None:
        return partial(add_messages, format=format)
    if left is None or right is None:
        raise ValueError("add_messages() takes two lists of messages, not None. Pass [] for none.")
    merged = _merged(_by_id(to_messages(left)), _named(to_messages(right)))
    if format is None:
        return merged
    library = langchain_messages()
    plain = library.convert_to_openai_messages(merged, include_id=True)
    return library.convert_to_messages(plain)


def _by_id(messages: list[Any]) -> dict[str, Any]:
    by_id = {message.id: message for message in messages}
    return {message.id: message for message in _named(messages)} if None in by_id else by_id


def _merged(by_id: dict[str, Any], new: list[Any]) -> list[Any]:
    removed = set()
    for message in new:
        if message.type != "remove":
            by_id[message.id] = message
            removed.discard(message.id)
        elif message.id == REMOVE_ALL_MESSAGES:
            by_id.clear()
        elif message.id in by_id:
            removed.add(message.id)
        else:
            raise ValueError(f"RemoveMessage names the id {message.id!r}, which no message has.")
    for id in removed:
        by_id.pop(id, None)
    return list(by_id.values())


def to_messages(given: Any) -> list[Any]:
    """A list of whole messages, from one or a list of anything that stands for a message."""
    library = langchain_messages()
    listed = given if isinstance(given, list) else [given]
    chunk, join = library.BaseMessageChunk, library.message_chunk_to_message
    kinds = set(map(type, listed))  # A long conversation has few, and each is slow to ask about.
    if all(issubclass(kind, library.BaseMessage) and not issubclass(kind, chunk) for kind in kinds):
        return list(listed)
    messages = library.convert_to_messages(listed)
    return [join(each) if isinstance(each, chunk) else each for each in messages]


def _named(messages: list[Any]) -> list[Any]:
    for message in messages:
        if message.id is None:
            message.id = _new_id()
    return messages


def _new_id() -> str:
    if (seeded := _seeded.get()) is None:
        return str(uuid4())
    text = f"{seeded[0]} {next(seeded[1])}".encode(errors="replace")
    return str(UUID(bytes=blake2b(text, digest_size=16).digest(), version=4))


@contextmanager
def ids_from(seed: str) -> Iterator[None]:
    """Have `add_messages` give the same ids at each replay, even inside a user's own reducer."""
    token = _seeded.set((seed, itertools.count()))
    try:
        yield
    finally:
        _seeded.reset(token)


def give_ids(reducer: Any, update: Any) -> None:
    """Name the messages that are objects already, so that streams and the state agree."""
    module = sys.modules.get("langchain_core.messages.base")
    if module is not None and getattr(reducer, "func", reducer) is add_messages:
        for each in update if isinstance(update, list) else [update]:
            if isinstance(each, module.BaseMessage) and each.id is None:
                each.id = str(uuid4())


class MessagesState(TypedDict):
    """The state of a chat. Subclass it to add keys."""

    messages: Annotated[list[Any], add_messages]
