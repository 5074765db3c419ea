"""The messages that waited when an attempt began. Of a long backlog, only the front is read."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from flowfn._model.records import Message
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_FIRST_PAGE = 8  # A run that continues as new after each message pays for all of these.
_LARGEST_PAGE = 256


class Front(NamedTuple):
    """The oldest of a thread's waiting messages."""

    messages: tuple[Message, ...] = ()
    last: int | None = None
    """The id of the newest, if more wait than these."""


async def read_front(tables: Tables, thread: str) -> Front:
    found = tuple(await tables.waiting_messages(thread, _FIRST_PAGE))
    return Front(found, await tables.last_waiting(thread) if len(found) == _FIRST_PAGE else None)


async def first_on(
    tables: Tables, thread: str, topics: set[str | None]
) -> dict[str | None, Message]:
    """The oldest waiting message of each of these topics that has one."""
    front = await tables.waiting_messages(thread, _FIRST_PAGE)
    found: dict[str | None, Message] = {message.topic: message for message in reversed(front)}
    for topic in topics - found.keys() if len(front) == _FIRST_PAGE else ():
        for message in await tables.waiting_messages(thread, 1, topic):
            found[topic] = message
    return found


ReadPage = Callable[[str, int, int], list[Message]]
"""Gives a topic's waiting messages after an id, up to a number of them."""


def page_reader(saver: Saver, thread: str) -> ReadPage:
    def read(topic: str, after: int, limit: int) -> list[Message]:
        look = partial(
            Tables.waiting_messages, thread=thread, limit=limit, topic=topic, after=after
        )
        return saver.read(look, may_block=True).result()

    return read


class Inbox:
    """A queue of messages for each topic."""

    def __init__(self, front: Front | None = None, read: ReadPage | None = None) -> None:
        messages, self._last = front or Front()
        self._read = read
        self._queues: dict[str, deque[Message]] = defaultdict(deque)
        self._front_end = messages[-1].id if messages else 0
        self._read_to: dict[str, int] = {}  # The id up to which each topic has been read.
        self._given_back: set[int] = set()
        self._page = _FIRST_PAGE
        for message in messages:
            self._queues[message.topic].append(message)

    def queue(self, topic: str) -> deque[Message]:
        """A topic's oldest messages, at least up to the first that was never given back."""
        queue = self._queues[topic]
        while self._last is not None and self._read is not None and _all_given_back(queue):
            after = self._read_to.get(topic, self._front_end)
            if after >= self._last:
                break
            self._page = min(2 * self._page, _LARGEST_PAGE)
            page = self._read(topic, after, self._page)
            self._read_to[topic] = page[-1].id if len(page) == self._page else self._last
            for message in page:
                # A later one might pass an answer that came before it, and that is not loaded.
                if message.id <= self._last and message.id not in self._given_back:
                    insort(queue, message)
        return queue

    def remove(self, message: Message) -> None:
        self._queues[message.topic].remove(message)

    def put_back(self, message: Message) -> None:
        self._given_back.add(message.id)  # Its row waits again, and must not be read as another.
        insort(self._queues[message.topic], message)


def _all_given_back(messages: Iterable[Message]) -> bool:
    return all(message.receipt for message in messages)
