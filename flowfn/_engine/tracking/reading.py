"""The arguments of one step: read at its call, compared in replay, and looked at when it ends."""

from __future__ import annotations

import sys
import types
from functools import partial
from typing import Any, NamedTuple

from flowfn._codec.calls import Reader
from flowfn._codec.classes import Receiver
from flowfn._codec.format1.arguments import Watched
from flowfn._codec.format1.kinds import MUTABLE, kind_of
from flowfn._codec.identity.content import ContentReader, QuestionWalk
from flowfn._codec.identity.entries import Data, Entry, Handle, Ignoring, Row
from flowfn._codec.identity.looks import Look, differing, large_parts, look_at
from flowfn._codec.identity.parts import WHOLE
from flowfn._codec.identity.walk import NAMESPACE, StrictWalk, entry_for, short_digest
from flowfn._engine import journal
from flowfn._engine.host import Ending
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import Step
from flowfn._engine.tracking import blame, draws, messages, outputs, results, shared_state
from flowfn._engine.tracking.tracker import Known, Leniency, State, Tracker, token_of

MOST_WATCHED = 200
"""How many of the objects in one call are looked at for changes."""

_MOST_HINTS = 24
_ENCLOSED = "<enclosed>"
_CELL = Data(lambda cell: cell.cell_contents)


def reader_for(step: Step, tracker: Tracker) -> Reader:
    if step.spec.name == BUILT_IN + "interrupt":  # An answer goes only to the question shown.
        return ContentReader(tracker.pins, QuestionWalk)
    step.watch_arguments(reading := Reading(step, tracker))
    return reading


class Passed(NamedTuple):
    """An object in a call's arguments, and how it was at the call."""

    parameter: str
    path: str
    """What a message calls it."""
    obj: Any
    entry: Entry | None
    known: Known
    before: Look | State


class Reading(ContentReader):
    def __init__(self, step: Step, tracker: Tracker) -> None:
        super().__init__(tracker.pins)
        self._step, self._tracker = step, tracker
        self._inner = StrictWalk(tracker.pins)  # Shared, as many objects may lead to one graph.
        # Data has a walk of its own, which the task's end can repeat.
        self._data = StrictWalk(tracker.pins)
        self._states: dict[int, tuple[object, State]] = {}
        self._passed: dict[int, Passed] = {}
        self._rows: list[tuple[str, Any, Row, dict[str, Any], int]] = []
        self._outputs: list[Any] = []
        self._chance: dict[str, bytes] = {}
        self._classes: list[tuple[str, object, dict[str, Any]]] = []
        self._drift: dict[str, str] = {}
        self._doubts: list[tuple[str, str]] = []
        scope = step.scope
        self._calls_before, self._was_alone = scope.calls, not scope.active

    # At the call

    def encode(self, name: str, value: Any, *, watch: bool) -> bytes:
        step, parameter = self._step, name.lstrip("*")
        watch = watch and step.scope.attempt.stores
        whole = value.obj if type(value) is Receiver else value
        may_change = parameter in ("self", "cls") or parameter in step.spec.changes
        if watch and may_change and (shared := shared_state.look_at_class(whole)):
            self._classes.append((parameter, whole, shared))
        if parameter in step.spec.changes and type(value) is not Receiver:
            value = Receiver(value)
        walk = StrictWalk(self._pins, partial(self._track, parameter, whole, watch))
        encoded = walk.encode(value)
        if watch and walk.found_mutable and type(value) is not Receiver:
            # A second walk skips functions, and so may enter a cycle at another place.
            before = walk.again().encode(value) if walk.cycles.found else encoded
            self.watched.append(Watched(name, value, walk, before))
        for held in walk.enclosed[: MOST_WATCHED - len(self._passed)] if watch else ():
            path = messages.path_to(parameter, held, "", is_whole=False)
            self._watch(Passed(parameter, path, held, None, Known(_ENCLOSED, b""), {}))
        self.hint_at_parts(name, value, walk, encoded)
        return encoded

    def _track(self, parameter: str, whole: Any, watch: bool, obj: Any, label: str) -> bytes | None:
        entry = _CELL if type(obj) is types.CellType else entry_for(obj)
        known = self._tracker.find(obj)
        path = messages.path_to(parameter, obj, label, is_whole=obj is whole)
        if watch and len(self._outputs) < MOST_WATCHED and len(self._passed) < MOST_WATCHED:
            self._outputs += outputs.among(obj)
        if isinstance(entry, Handle) and entry.target is None:
            return None
        if isinstance(entry, Row) and known is None and entry.key(obj) is not None:
            if watch and len(self._rows) < MOST_WATCHED:
                columns = dict(entry.columns(obj))
                self._rows.append((path, obj, entry, columns, entry.count_saves(obj)))
            return None
        if known is None and not isinstance(entry, Data):
            known = self._inherited(obj)
        state: State = {}
        if known is None or isinstance(entry, Data):
            state = self._state_of(obj, entry)
            if obj is whole:
                for name in [name for name in state if name != WHOLE][:_MOST_HINTS]:
                    self.parts[f"{parameter}.{name}"] = state[name].encode()
        if known is None:
            leniency = self._leniency(parameter, whole, obj, entry)
            known = self._meet(obj, entry, label, state, path, leniency)
        if watch and not isinstance(entry, Handle) and len(self._passed) < MOST_WATCHED:
            self._watch(Passed(parameter, path, obj, entry, known, state))
        return self._content(known, state) if isinstance(entry, Data) else known.token

    def _state_of(self, obj: object, entry: Entry | None) -> State:
        if id(obj) not in self._states:
            parts = (self._data if isinstance(entry, Data) else self._inner).read(obj, entry)
            self._states[id(obj)] = obj, {name: short_digest(part) for name, part in parts.items()}
        return self._states[id(obj)][1]

    def _forget_states(self) -> None:
        self._inner, self._data, self._states = StrictWalk(self._pins), StrictWalk(self._pins), {}

    def _inherited(self, obj: object) -> Known | None:
        """What a task was given, it may pass on without the cost of reading it again."""
        outer = self._step.scope.step.reading
        if not isinstance(outer, Reading) or (passed := outer._passed.get(id(obj))) is None:
            return None
        kind, token, large = passed.known.kind, passed.known.token, passed.known.large
        known = Known(kind, token, self._has_outlived(obj), large=large)
        return self._tracker.remember(obj, known)

    def _has_outlived(self, obj: object) -> bool:
        changes = sys.modules.get("flowfn._engine.changes")
        return changes is not None and changes.has_outlived(self._step.scope.attempt.run_id, obj)

    def _leniency(self, parameter: str, whole: Any, obj: object, entry: Entry | None) -> Leniency:
        step = self._step
        is_self = parameter == "self"
        is_item = step.batch is not None and not any(whole is each for each in step.kwargs.values())
        if is_item and not is_self:
            return Leniency()  # The items of a map come and go.
        if kind_of(obj).nature is MUTABLE and not is_self and parameter in step.spec.changes:
            return Leniency()  # A list that `changes=` names is still data.
        if step.on_mismatch == "run" and not (is_self or isinstance(entry, Handle)):
            # Likewise the items of a loop, unless the one recorded object served several calls.
            is_tool = step.scope.claims.count_recorded(step.spec.name) > 1
            return Leniency(if_only=is_tool)
        return Leniency(if_only=True, if_private=True)

    def _meet(
        self,
        obj: object,
        entry: Entry | None,
        label: str,
        state: State,
        path: str,
        leniency: Leniency,
    ) -> Known:
        kind, attempt = self._inner.name(type(obj)), self._step.scope.attempt
        if label:
            kind = label if type(obj) is types.CellType else f"{kind} in {label}"
        ignored = entry.names if isinstance(entry, Ignoring) else frozenset()
        has_outlived = self._has_outlived(obj)
        leniency = Leniency(if_only=True) if has_outlived else leniency
        differed: list[str] = []

        def doubt(parts: list[str], is_only: bool) -> None:
            differed.extend(parts)
            if has_outlived and not attempt.stores:  # Nothing says which parts its tasks changed.
                return
            put_back = self._tracker.recorded_changes if has_outlived else ()
            parts = [part for part in parts if f"{kind}.{part}" not in put_back]
            if parts := [part for part in parts if part not in ignored]:
                message = messages.taken_for_recorded(path, obj, parts, is_only=is_only)
                self._doubts.append((f"differs {kind}", message))

        may_be_only = entry is NAMESPACE or not isinstance(entry, Data)
        recorded = self._tracker.match(kind, state, leniency, doubt, may_be_only=may_be_only)
        known = Known(kind, token_of(kind, recorded), has_outlived, differed)
        if isinstance(entry, Data):
            known.first, known.recorded = state, recorded
        return self._tracker.remember(obj, known)

    def _content(self, known: Known, state: State) -> bytes:
        """What a task has changed counts as it was, since replay skips that task."""
        if state is known.first:
            return known.token
        counted = dict(known.recorded)
        for name in differing(known.first, state):
            if f"{known.kind}.{name}" not in self._tracker.touched:
                counted[name] = state.get(name, "")
        return token_of(known.kind, {name: part for name, part in counted.items() if part})

    def _watch(self, passed: Passed) -> None:
        obj, known = passed.obj, passed.known
        if id(obj) in self._passed:
            return
        if not isinstance(passed.entry, Data):
            if known.look is None:
                known.large = known.large or large_parts(obj)
            look = look_at(obj, known.large)
            known.look = known.look if known.look is not None else look
            passed = passed._replace(before=look)
            for name in differing(known.look, look):
                self._note_drift(passed, name, known.look.get(name), look.get(name))
        self._passed[id(obj)] = passed

    def _note_drift(
        self, passed: Passed, name: str, first: tuple[bytes, int] | None, now: Any
    ) -> None:
        """The part is not as it was when the scope first passed the object."""
        place = f"{passed.known.kind}.{name}"
        if first and now and first[0] == now[0]:
            return
        if self._is_comparable(passed, place):
            seen = self._drift.get(place, "").encode() + (now[0] if now else b"")
            self._drift[place] = short_digest(seen)[:8]

    def conclude(self) -> None:
        """All the arguments have been read."""
        step = self._step
        self._forget_states()
        if self._passed or self._classes or self._rows or self._outputs or self._doubts:
            step.note_site()
        if self._passed and draws.has_them_to_itself(step):
            self._chance = draws.states()
        if self._drift:
            step.note("drift", self._drift)
        for place, message in self._doubts:
            step.doubt(place, message)

    # In replay

    def compare(self, entry: journal.Entry) -> None:
        """The call has a record. Did the body bring its objects to the same state this time?"""
        step = self._step
        if self._outputs:
            sizes = journal.detail_of(entry.end).get("sizes", {})
            for name, size in outputs.sizes(self._outputs).items():
                if size < sizes.get(name, 0):
                    step.doubt(f"shrunk {name}", messages.erased(name, size, sizes[name]))
        if not self._passed:
            return
        recorded = journal.detail_of(entry.first).get("drift", {})
        for place in differing(recorded, self._drift):
            kind, _, name = place.rpartition(".")
            passed = next((p for p in self._passed.values() if p.known.kind == kind), None)
            if passed is None or not self._is_comparable(passed, place):
                continue
            if passed.known.has_outlived and place in self._tracker.recorded_changes:
                continue
            is_ignored = isinstance(passed.entry, Ignoring) and name in passed.entry.names
            if not is_ignored and name not in passed.known.differed:
                step.doubt(f"drifts {place}", messages.drifted(passed.path, passed.obj, name))
        self._touch(journal.detail_of(entry.end).get("touched", {}))
        if moved := journal.detail_of(entry.end).get("draws"):
            draws.repeat(moved)

    def _is_comparable(self, passed: Passed, place: str) -> bool:
        """A change that replay puts back is certain to be complete only at the next such task."""
        is_replayed = self._tracker.touched.get(place)
        return is_replayed is None or (is_replayed and passed.parameter in self._step.spec.changes)

    def _touch(self, places: dict[str, bool]) -> None:
        touched = self._tracker.touched
        for place, is_replayed in places.items():
            touched[place] = touched.get(place, True) and is_replayed

    def restore(self, entry: journal.Entry, ending: Ending) -> Ending:
        """Where the task returned an object that it was given, return that very object again."""
        returned = journal.detail_of(entry.end).get("returned") if self._passed else None
        passed = list(self._passed.values())
        value = ending.value
        for number, at, names in returned or ():
            if number < len(passed):
                value = results.put_back(value, at, passed[number].obj, names)
        return Ending(value, ending.error)

    # When the task has ended

    def review(self, ending: Ending) -> None:
        step = self._step
        touched: dict[str, bool] = {}
        returned = []
        places = results.members(ending.value) if self._passed else {}
        for number, passed in enumerate(self._passed.values()):
            names = self._changed_parts(passed)
            is_replayed = passed.parameter in step.spec.changes
            if not is_replayed and id(passed.obj) in places:
                if isinstance(passed.entry, Data):  # Like any data, it lives on in the result.
                    self._tracker.forget(passed.obj)
                    continue
                if is_replayed := results.can_put_back(passed.obj, names):
                    put_back = sorted({*names, *passed.known.large})
                    returned.append([number, places[id(passed.obj)], put_back])
            if not is_replayed:
                names = self._blamed(passed.obj, names)
            touched.update((f"{passed.known.kind}.{name}", is_replayed) for name in names)
            if names and not is_replayed and not results.is_read_through(passed.obj, names):
                message = messages.changed(passed.parameter, passed.path, passed.obj, names)
                step.doubt(f"changes {step.spec.name}({passed.parameter})", message)
        self._forget_states()
        for parameter, owner, shared in self._classes:
            for name in self._blamed(owner, differing(shared, shared_state.look_at_class(owner))):
                step.doubt(f"changes class {name}", messages.changed_class(parameter, name))
        for path, row, entry, columns, saves in self._rows:
            is_kept = id(row) in places or entry.count_saves(row) > saves
            if not is_kept and (names := results.unsaved(step, row, entry, columns)):
                step.doubt(f"changes {step.spec.name}({path})", messages.unsaved(path, names))
        if sizes := outputs.sizes(self._outputs):
            step.note("sizes", sizes)
        if self._chance and ending.error is None and (moved := draws.since(self._chance)):
            step.note("draws", moved)
        if returned:
            step.note("returned", returned)
        if touched:
            step.note("touched", touched)
            self._touch(touched)

    def close(self) -> None:
        """Break the cycle with its step, which would keep the arguments until a collection."""
        del self._step

    def _changed_parts(self, passed: Passed) -> list[str]:
        obj, entry = passed.obj, passed.entry
        try:
            if not isinstance(entry, Data):
                return differing(passed.before, look_at(obj, passed.known.large))
            return differing(passed.before, self._state_of(obj, entry))
        except Exception:  # It cannot be read any more, as a file that the task closed.
            return []

    def _blamed(self, obj: object, names: list[str]) -> list[str]:
        """While a task runs, its caller may go on and change the object itself."""
        step, caller = self._step, self._step.scope.step
        is_alone = self._was_alone and step.scope.calls <= self._calls_before + 1
        while caller.spec.is_branch:  # It is a part of the body that began it, which goes on too.
            caller, is_alone = caller.scope.step, False
        if not names or is_alone:
            return names
        cls = obj if isinstance(obj, type) else type(obj)
        in_task, in_caller = (blame.names_used(each.spec.fn, cls) for each in (step, caller))
        return [name for name in names if name in in_task or name not in in_caller]
