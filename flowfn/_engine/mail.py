"""A run's answers and messages. A message stays in its row while it may have to be given back.

That is until the thread's next run, since `redo` may void the step that received it. Within an
attempt all of this runs under the lock, and does no I/O.
"""

from __future__ import annotations

import json
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, NamedTuple

from flowfn._engine.journal import Journal
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import CANCELLED, Step
from flowfn._model import records
from flowfn._model.records import Message, Wait

if TYPE_CHECKING:
    from flowfn._engine.scope import Scope

_WORKED, _HOLDERS = object(), object()  # Keys of a scope's memo.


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
        self, journal: Journal, waits: Iterable[Wait] = (), messages: Iterable[Message] = ()
    ) -> None:
        # A step that was redone has a new id, and its old answer is not used twice.
        self.waits = {wait.step: wait for wait in waits if wait.id == journal.step_id(wait.step)}
        self.messages: dict[str | None, deque[Message]] = defaultdict(deque)
        self.held: dict[bytes, dict[Message, Receipt]] = {}  # By each task that holds them.
        self.count_taken = 0
        self._run = journal.uid
        for message in messages:
            if not message.received:
                self.messages[message.topic].append(message)
            elif receipt := receipt_of(message, self._run):
                self._hold(message, receipt)

    def state(self, key: bytes) -> str | None:
        wait = self.waits.get(key)
        return wait.state if wait else None

    def has_reply(self, key: bytes) -> bool:
        return self.state(key) == "answered"

    def next_for(self, step: Step, topic: str) -> Message | None:
        """The oldest, unless this very step gave one back: its task's records go with that."""
        queue = self.messages[topic]
        for message in takewhile(lambda message: message.receipt, queue if step.entry else ()):
            if (receipt := receipt_of(message, self._run)) and receipt.path[-1] == step.key:
                return message
        return queue[0] if queue else None

    def take(self, step: Step, message: Message) -> None:
        self.messages[message.topic].remove(message)
        self.count_taken += 1
        path, outer = [step.key], step
        while not outer.is_root:
            outer = outer.scope.step
            path.append(outer.key)
        seq = step.scope.attempt.writer.next_seq()
        self._store(step.scope, message, Receipt(self._run, seq, tuple(reversed(path))))

    def keep_handled(self, scope: Scope) -> None:
        """A task that has run another since a message, and is back for more, is done with it."""
        while not scope.step.is_root:
            worked = scope.memo.pop(_WORKED, 0)
            for message, receipt in list(self.held.get(scope.key, {}).items()) if worked else ():
                if receipt.seq < worked:
                    self._let_go(message, receipt)
                    inner = receipt.path[receipt.path.index(scope.key) :]
                    self._store(scope, message, receipt._replace(path=inner))
            scope = scope.step.scope

    def note_end(self, step: Step) -> None:
        memo = step.scope.memo
        if step.key in self.held:
            memo.setdefault(_HOLDERS, {}).setdefault(step, False)
        elif step.state is not CANCELLED and step.spec.tag != BUILT_IN:
            memo[_WORKED] = max(memo.get(_WORKED, 0), step.began)

    def note_loser(self, step: Step) -> None:
        """It has lost a race, but the body has waited for it too and may yet read its result."""
        if step.key in self.held:
            step.scope.memo.setdefault(_HOLDERS, {})[step] = True

    def give_back(self, step: Step) -> None:
        """Nothing will have this step's result. If it is ever reopened, it receives anew."""
        writer = step.scope.attempt.writer
        for message, receipt in list(self.held.get(step.key, {}).items()):
            self._let_go(message, receipt)
            for scope, key in pairwise(receipt.path[receipt.path.index(step.key) - 1 :]):
                writer.remark(records.UNFINISHED, key, scope, {})
            self._store(step.scope, message, receipt, records.WAITING)

    def give_back_unread(self, scope: Scope) -> None:
        """A body is over for good. A task that ran to its end and lost no race keeps its messages."""
        if scope.abandoned:
            self.give_back(scope.step)
        for step, has_lost in scope.memo.get(_HOLDERS, {}).items():
            if step.state is CANCELLED or (has_lost and step.seen_at is None):
                self.give_back(step)

    def _store(
        self, scope: Scope, message: Message, receipt: Receipt, state: int = records.HELD
    ) -> None:
        message = message._replace(received=state, receipt=receipt.dump())
        scope.attempt.writer.also(lambda tables: tables.update_message(message))
        if message.received:
            self._hold(message, receipt)
        else:
            insort(self.messages[message.topic], message)

    def _hold(self, message: Message, receipt: Receipt) -> None:
        for key in receipt.path[1:-1]:
            self.held.setdefault(key, {})[message] = receipt

    def _let_go(self, message: Message, receipt: Receipt) -> None:
        for key in receipt.path[1:-1]:
            del self.held[key][message]
            if not self.held[key]:
                del self.held[key]
