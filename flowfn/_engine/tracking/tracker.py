"""The objects that a scope has passed, and what stands for each in its calls' fingerprints.

An object counts by its state when the scope first passes it, so that it may change afterwards.
Data counts by its content at each call. In replay, one whose state has no record may be taken for
one that has, with a doubt: if it is the only one of its type, or differs only in private parts.
"""

from __future__ import annotations

import json
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from flowfn._codec.encoding import digest
from flowfn._codec.identity.looks import Look, differing
from flowfn._codec.identity.parts import is_private
from flowfn._codec.identity.pins import Pins
from flowfn._engine.journal import detail_of
from flowfn._engine.scope import Scope
from flowfn._engine.tracking import messages

State = dict[str, str]
"""A digest of each part of an object."""

_LOOKALIKE = "like "
_FEWEST_SWEPT = 16


def token_of(kind: str, state: State) -> bytes:
    return digest(json.dumps([kind, sorted(state.items())]).encode())


@dataclass(slots=True, eq=False)
class Known:
    """An object that the scope has passed."""

    kind: str
    token: bytes
    has_outlived: bool = False  # It came with changes from an earlier try or attempt.
    differed: Container[str] = ()  # The parts in which it is not the recorded object.
    # Kept only for data: its state at the first pass, and the state that this counts as.
    first: State = field(default_factory=dict)
    recorded: State = field(default_factory=dict)
    # Kept only for other objects, from the first look at them.
    look: Look | None = None
    large: frozenset[str] = frozenset()


class Leniency(NamedTuple):
    """When an object may be taken for a recorded one."""

    if_only: bool = False
    if_private: bool = False


class Tracker:
    def __init__(self, scope: Scope, pins: Pins) -> None:
        self.scope, self.pins = scope, pins
        self.touched: dict[str, bool] = {}
        """The parts that tasks have changed, as `Type.part`, and whether replay puts that back."""
        self._known: dict[int, tuple[Known, object]] = {}
        self._held: dict[int, object] = {}  # Those that take no weak reference.
        self._sweep_at = _FEWEST_SWEPT
        self._passed: set[str] = set()
        self._stand_ins: dict[str, tuple[State, State]] = {}
        # By their public parts: the recorded objects that have not been passed again.
        self._lookalikes: dict[str, dict[str, State]] = defaultdict(dict)
        for place, private in pins.values.items():
            if place.startswith(_LOOKALIKE):
                self._lookalikes[place.split()[1]][place] = private

    @cached_property
    def recorded_changes(self) -> set[str]:
        """The parts whose changes the scope's records put back."""
        notes = (
            detail_of(entry.end).get("touched", {}) for entry in self.scope.claims.recorded.values()
        )
        return {place for note in notes for place, is_replayed in note.items() if is_replayed}

    def find(self, obj: object) -> Known | None:
        found = self._known.get(id(obj))
        return found[0] if found else None

    def remember(self, obj: object, known: Known) -> Known:
        """No other object may get this one's id while it is remembered."""
        table, number = self._known, id(obj)
        with self.scope.attempt.lock:
            try:
                guard: object = weakref.ref(obj, lambda _: table.pop(number, None))
            except TypeError:
                guard = None
                self._sweep()
                self._held[number] = obj
            return table.setdefault(number, (known, guard))[0]

    def forget(self, obj: object) -> None:
        """Count it by its present state when it is next passed."""
        self._known.pop(id(obj), None)

    def _sweep(self) -> None:
        """Let go of the objects that nothing else refers to."""
        if len(self._held) < self._sweep_at:
            return
        self._held[0] = object()
        counts = {number: sys.getrefcount(self._held[number]) for number in self._held}
        for number, count in counts.items():
            if count <= counts[0]:
                del self._held[number]
                self._known.pop(number, None)
        self._sweep_at = max(_FEWEST_SWEPT, 2 * len(self._held))

    def match(
        self,
        kind: str,
        state: State,
        leniency: Leniency,
        on_doubt: Callable[[list[str], bool], None],
        *,
        may_be_only: bool,
    ) -> State:
        """The state that a newly passed object counts by: its own, or a recorded one.

        `on_doubt` is given the parts that differ, and whether the object is its type's only one.
        """
        with self.scope.attempt.lock:
            if may_be_only and (only := self._as_only(kind, state, leniency)) is not None:
                on_doubt(differing(only, state), True)
                return only
            if (other := self._lookalike(kind, state, leniency)) is not None:
                on_doubt(differing(other, state), False)
                return other
            return state

    def _as_only(self, kind: str, state: State, leniency: Leniency) -> State | None:
        attempt = self.scope.attempt
        several = f"several {kind} in {self.scope.key.hex()}"
        if kind in self._stand_ins:
            own, recorded = self._stand_ins[kind]
            if state == own:
                return recorded
            # What the first was given may not be its own. The next attempt must not repeat that.
            attempt.note(several, True)
            self.scope.halt(messages.mistaken(attempt.about, kind, differing(recorded, own)))
        first: State = self.pins.pin(f"first {kind}", state)
        is_first = kind not in self._passed
        self._passed.add(kind)
        if state == first:
            return None
        is_only = f"several {kind}" not in self.pins.values and several not in attempt.journal.notes
        if is_first and is_only and leniency.if_only:
            self._stand_ins[kind] = state, first
            return first
        self.pins.pin(f"several {kind}", 1)
        return None

    def _lookalike(self, kind: str, state: State, leniency: Leniency) -> State | None:
        private = {name: part for name, part in state.items() if is_private(name)}
        public = {name: part for name, part in state.items() if name not in private}
        if not (private and public):
            return None
        shown = token_of(kind, public)[:8].hex()
        place = f"{_LOOKALIKE}{shown} {token_of(kind, private)[:8].hex()}"
        unclaimed = self._lookalikes.get(shown, {})
        if place in self.pins.values:
            unclaimed.pop(place, None)
            return None
        if ("taken for", place) not in self.pins.known and unclaimed and leniency.if_private:
            self.pins.known["taken for", place] = unclaimed.pop(next(iter(unclaimed)))
        if (recorded := self.pins.known.get(("taken for", place))) is not None:
            return {**public, **recorded}
        self.pins.pin(place, private)
        return None
