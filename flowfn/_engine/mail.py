"""A run's answers and messages. A message stays in its row while it may have to be given back.

That is until the thread's next run, since `redo` may void the step that received it. Within an
attempt all of this runs under the lock, and only the inbox reads, if the backlog is long.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from itertools import pairwise, takewhile
from typing import NamedTuple

from flowfn._engine.inbox import Inbox
from flowfn._engine.journal import Journal
from flowfn._engine.writer import Writer
from flowfn._model import records
from flowfn._model.records import Message, Wait

NEVER = float("inf")


class Receipt(NamedTuple):
    run: str
    seq: int
    path: tuple[bytes, ...]
    """A scope, and then the steps in it that hold the message. The last is the `receive`."""

    def dump(self) -> str:
        return json.dumps([self.run, self.seq, [key.hex() for key in self.path]])


def receipt_of(message: Message, run: str) -> Receipt | None:
    """Where in this run a message is, or was before it was given back."""
    if not message.receipt:
        return None
    its_run, seq, path = json.loads(message.receipt)
    return Receipt(run, seq, tuple(map(bytes.fromhex, path))) if its_run == run else None


class Mail:
    """What had come for a run when its attempt began."""

    def __init__(
        self,
        journal: Journal,
        waits: Iterable[Wait] = (),
        held: Iterable[Message] = (),
        inbox: Inbox | None = None,
        *,
        expects_answers: bool = False,
    ) -> None:
        """A dry attempt stands for the next real one, by when the open questions are answered."""
        self._expects_answers = expects_answers
        # A step that was redone has a new id, and its old answer is not used twice.
        self.waits = {wait.step: wait for wait in waits if wait.id == journal.step_id(wait.step)}
        self.inbox = inbox or Inbox()
        self.held: dict[bytes, dict[Message, Receipt]] = {}  # By each task that holds them.
        self.count_taken = 0
        self.children: dict[str, list[str]] = {}  # Their threads, by each step that they lie in.
        self.undo_children: set[str] = set()
        self._run = journal.uid
        for wait in [wait for wait in self.waits.values() if wait.kind == "child"]:
            self.add_child(wait)
        for message in held:
            if receipt := receipt_of(message, self._run):
                self._hold(message, receipt)

    def add_child(self, wait: Wait) -> None:
        self.waits[wait.step] = wait
        if wait.key == records.FOR_UNDO:
            self.undo_children.add(wait.id)
        for step in (wait.id, *(id for _, id in json.loads(wait.path))):
            self.children.setdefault(step, []).append(wait.id)

    def has_child(self, key: bytes) -> bool:
        return key in self.waits and self.waits[key].kind == "child"

    def state(self, key: bytes) -> str | None:
        wait = self.waits.get(key)
        return wait.state if wait else None

    def has_reply(self, key: bytes) -> bool:
        state = None if self.has_child(key) else self.state(key)
        is_to_come = state == "open" and self.waits[key].kind == "interrupt"
        return state == "answered" or (is_to_come and self._expects_answers)

    def next_for(self, step: bytes, topic: str, *, is_new: bool) -> Message | None:
        """The oldest, unless this very step gave one back: its task's records go with that."""
        queue = self.inbox.queue(topic)
        for message in takewhile(lambda message: message.receipt, () if is_new else queue):
            if (receipt := receipt_of(message, self._run)) and receipt.path[-1] == step:
                return message
        return queue[0] if queue else None

    def take(self, message: Message, path: tuple[bytes, ...], writer: Writer) -> None:
        self.inbox.remove(message)
        self.count_taken += 1
        self._store(message, Receipt(self._run, writer.next_seq(), path), writer)

    def keep_handled(self, step: bytes, before: int, writer: Writer) -> None:
        """A task is done with the messages that it took before this place in the journal."""
        for message, receipt in list(self.held.get(step, {}).items()):
            if receipt.seq < before:
                self._let_go(message, receipt)
                inner = receipt.path[receipt.path.index(step) :]
                self._store(message, receipt._replace(path=inner), writer)

    def give_back(self, step: bytes, writer: Writer) -> None:
        """Nothing will have this step's result. If it is ever reopened, it receives anew."""
        for message, receipt in list(self.held.get(step, {}).items()):
            self._let_go(message, receipt)
            for scope, key in pairwise(receipt.path[receipt.path.index(step) - 1 :]):
                writer.remark(records.UNFINISHED, key, scope, {})
            self._store(message, receipt, writer, records.WAITING)

    def _store(
        self, message: Message, receipt: Receipt, writer: Writer, state: int = records.HELD
    ) -> None:
        message = message._replace(received=state, receipt=receipt.dump())
        writer.also(lambda tables: tables.update_message(message))
        if message.received:
            self._hold(message, receipt)
        else:
            self.inbox.put_back(message)

    def _hold(self, message: Message, receipt: Receipt) -> None:
        for key in receipt.path[1:-1]:
            self.held.setdefault(key, {})[message] = receipt

    def _let_go(self, message: Message, receipt: Receipt) -> None:
        for key in receipt.path[1:-1]:
            del self.held[key][message]
            if not self.held[key]:
                del self.held[key]


def head_start(seconds: float) -> float:
    """How long what came first may take to act. There is a limit, as it may need what came next."""
    return min(max(seconds, 1), 60)


class Backlog:
    """When the first waiting answer, message or timer came, and the first timer, if one ran out.

    What follows a later event waits for the first, which may have it cancelled.
    """

    def __init__(self, journal: Journal, mail: Mail) -> None:
        self._since = time.monotonic()
        self.first_timer = self.first = NEVER
        if not any(wait.state == "expired" for wait in mail.waits.values()):
            return
        unfinished: set[bytes] = set()
        for entry in journal.under(records.ROOT):
            key, scope = entry.first.step, entry.first.scope
            if scope != records.ROOT and scope not in unfinished:
                continue
            if entry.last is None:
                unfinished.add(key)
            wait = mail.waits.get(key)
            if wait is None or entry.cancel or (entry.end and scope == records.ROOT):
                continue
            queue = mail.inbox.queue(wait.key or "") if wait.kind == "receive" else None
            reply = queue[0].at if queue else wait.answered_at or NEVER
            timer = (wait.state == "expired" and wait.deadline) or NEVER
            self.first = min(self.first, reply, timer)
            if timer < reply:
                self.first_timer = min(self.first_timer, timer)

    def time_to_give(self, lateness: float) -> float:
        """How much longer a step waits whose event came so much later than the first."""
        return self._since + head_start(lateness) - time.monotonic() if lateness > 0 else 0

    def clear(self) -> None:
        self.first_timer = self.first = NEVER
