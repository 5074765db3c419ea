"""A run's rollback blocks, and what its journal says of each.

A block begins with a record of its own, whose place names it. Its state is a note in the journal:

    open -> kept                        nothing was undone
    open -> undoing -> undone -> spent
            undoing <-> failed          a call failed, and is made again if the run is continued

Replay takes a block that is undoing, undone or failed to the same end again, so that its caller
sees what it saw before. A spent one starts over: its records are retired, and its steps run anew.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from typing import Any, Literal, NamedTuple

from flowfn._codec.calls import Binder
from flowfn._engine import calls
from flowfn._engine.attempt import Attempt
from flowfn._engine.scope import Scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import Spec, Step
from flowfn._model import records
from flowfn._model.errors import FlowError

State = Literal["open", "kept", "undoing", "failed", "undone", "spent"]
Note = dict[str, Any]

_NOTE = "rollback:"
_innermost: ContextVar[Block | None] = ContextVar("flowfn_rollback", default=None)


def bookkeeping(name: str, fn: Any, **options: Any) -> Spec:
    """A step of ours whose call is not acting on a failure, and never a mismatch."""
    binder = Binder(fn, ignore=options.pop("ignore", ()))
    options.update(inline=True, tag=BUILT_IN, has_effects=False, on_mismatch="run")
    return Spec(fn, BUILT_IN + name, name, binder, **options)


_BEGIN = bookkeeping("rollback", lambda *key: None)


class UndoCall(NamedTuple):
    spec: Spec
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Ledger:
    """The notes on a run's blocks. Use it under the attempt's lock."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.pending: dict[int, Note] = {}  # The blocks that a cancellation must roll back.
        self.failed: dict[int, Note] = {}
        for name, note in attempt.journal.notes.items():
            if name.startswith(_NOTE):
                number = int(name.removeprefix(_NOTE))
                if not self.was_voided(note["path"][0], note["begin"], number):
                    self._sort(number, note)

    def was_voided(self, scope: str, step: str, until: int) -> bool:
        """Whether `redo` has taken back a step that had begun by that place in the journal."""
        journal, key = self._attempt.journal, bytes.fromhex(step)
        entry = journal.scopes.get(bytes.fromhex(scope), {}).get(key)
        return journal.was_voided(key) and (entry is None or entry.began > until)

    def get(self, number: int) -> Note:
        note: Note = self._attempt.journal.notes.get(f"{_NOTE}{number}", {})
        return note

    def put(self, number: int, state: State, **more: Any) -> None:
        note = {**self.get(number), "state": state, **more}
        self._attempt.note(f"{_NOTE}{number}", note)
        self._sort(number, note)

    def _sort(self, number: int, note: Note) -> None:
        self.pending.pop(number, None)
        self.failed.pop(number, None)
        if note["state"] in ("open", "undoing", "failed"):
            self.pending[number] = note
        if note["state"] == "failed":
            self.failed[number] = note


class Block:
    """One pass through `with rollback()`. Make it under the attempt's lock."""

    def __init__(self, scope: Scope, ledger: Ledger, key: tuple[object, ...]) -> None:
        self.scope, self._ledger = scope, ledger
        self._before, self.context = _innermost.get(), copy_context()
        self.undo_calls: list[UndoCall] = []
        self.keys: set[bytes] = set()  # Of the steps that its own scope has called in it.
        self.is_restarted = self.has_steps = False
        self.is_over = False  # Whether it takes no more undo calls.
        self.is_held_up = False  # Whether its rollback, or that of a block in it, has to wait.
        self.calls_at_exit = 0
        self.done_children: set[str] = set()  # Their results come, though it is rolling back.
        first = self._begin(key)
        while self._is_spent():
            self._retire()
            first = self._begin(key)
        if not ledger.get(self.number):
            path = [each.key.hex() for each in scopes_around(scope)]
            ledger.put(self.number, "open", begin=first.key.hex(), path=path)
        self.keys.add(first.key)
        self.is_closing = self.state not in ("open", "kept")  # It starts no more steps.

    def _begin(self, key: tuple[object, ...]) -> Step:
        step = calls.prepare(self.scope, _BEGIN, key, {})
        self.scope.admit(step)
        calls.claim_record(step)
        if step.entry is None:
            step.record_start()
            step.record(records.DONE, preview="None")
        self.number = step.began
        return step

    def _is_spent(self) -> bool:
        note, ledger = self._ledger.get(self.number), self._ledger
        is_undone = note.get("state") == "undone"
        if is_undone and ledger.was_voided(note["path"][0], note["undo"], note["until"]):
            ledger.put(self.number, "spent")
        return ledger.get(self.number).get("state") == "spent"

    def _retire(self) -> None:
        note, self.is_restarted = self._ledger.get(self.number), True
        keys = list(map(bytes.fromhex, note["keys"]))
        self.scope.claims.retire(keys, note["until"])
        for outer in self.with_outer():
            if outer is not self and outer.scope is self.scope:
                outer.keys.update(keys)

    @property
    def state(self) -> State:
        state: State = self._ledger.get(self.number)["state"]
        return state

    def save(self, state: State, **more: Any) -> None:
        self._ledger.put(self.number, state, **more)

    def add(self, call: UndoCall) -> None:
        with self.scope.attempt.lock:
            self.undo_calls.append(call)
            if len(self.undo_calls) > self._ledger.get(self.number).get("count", 0):
                self.save(self.state, count=len(self.undo_calls))

    @property
    def is_behind(self) -> bool:
        """Whether replay has yet to reach an earlier attempt's undo call, or its step in flight."""
        note = self._ledger.get(self.number)
        if len(self.undo_calls) < note.get("count", 0):
            return self.scope.abandoned or bool(self.scope.claims.unclaimed)
        left = self.scope.unclaimed_records() if note["state"] == "open" else []
        in_flight = (each for each in left if each.armed is not None and not each.is_accepted)
        return any(each.began > self.number for each in in_flight)

    def active_steps(self) -> list[Step]:
        with self.scope.attempt.lock:
            return [step for step in self.scope.active if step.key in self.keys]

    def children(self) -> list[str]:
        """The threads of the runs that were spawned in it, other than by undo calls."""
        mail, step_id = self.scope.attempt.mail, self.scope.attempt.journal.step_id
        if not mail.children:
            return []
        found = {thread for key in self.keys for thread in mail.children.get(step_id(key), ())}
        return sorted(found - mail.undo_children)

    def parked_children(self) -> set[str]:
        """Those for which one of its steps has parked."""
        with self.scope.attempt.lock:
            parked = (step for step in self.scope.parked if step.key in self.keys)
            waits = (ask.wait for step in parked for ask in step.asks or ())
            return {wait.id for wait in waits if wait.kind == "child"}

    def enter_context(self) -> None:
        _innermost.set(self)

    def leave_context(self) -> None:
        _innermost.set(self._before)

    def with_outer(self) -> Iterator[Block]:
        """It and the blocks around it. A run that is executed in a block is not part of it."""
        block: Block | None = self
        while block is not None and block.scope.attempt is self.scope.attempt:
            yield block
            block = block._before

    def refusal(self) -> FlowError:
        """What it raises in place of going on."""
        return FlowError(
            f"{self.scope.step.about()}: this rollback block cannot go on, as it has failed and "
            "its calls are undone. It starts over when the run is continued after all of them "
            "have succeeded. If the flow has called a task since, first redo() a step of the block."
        )


def blocks_around(step: Step) -> Iterator[Block]:
    """The blocks in which a step was called, innermost first."""
    block = step.context.get(_innermost)
    if block is not None and block.scope.attempt is step.scope.attempt:
        yield from block.with_outer()


def leave_all_blocks() -> None:
    _innermost.set(None)


def scopes_around(scope: Scope) -> Iterator[Scope]:
    """A scope and those that it lies in, up to the root's."""
    yield scope
    while not scope.step.is_root:
        yield (scope := scope.step.scope)
