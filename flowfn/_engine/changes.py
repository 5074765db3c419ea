"""A step that changes its arguments: it records the changes, and replay puts them back.

A step has its arguments to itself from its call to its end. So the changes to an object come in
the order of the calls, and replay makes each as the scope gets that step's result.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from flowfn._codec.changes.delta import Delta, make_delta
from flowfn._codec.changes.iterators import Counted
from flowfn._codec.changes.kind import MisfitError
from flowfn._codec.changes.patch import Patch
from flowfn._codec.changes.snapshot import Snapshot, outline
from flowfn._codec.changes.table import is_queue, is_value, kinds_of, needs_counting
from flowfn._codec.classes import MISSING
from flowfn._codec.codec import Codec
from flowfn._concurrency import forks, locks
from flowfn._engine import replay
from flowfn._engine.host import Ending
from flowfn._engine.journal import detail_of
from flowfn._engine.step import CANCELLED, ENDED, PAUSED, READY, RUNNING, Step
from flowfn._model.errors import FlowWarning, ReplayMismatch, SerializationError, UsageError
from flowfn._model.records import RETRIED, Record

Arguments = dict[str, Any]
Find = Callable[[tuple[Any, ...], dict[str, Any]], Arguments]
"""Picks a call's arguments by their parameters: those that `changes=` names, or the rest."""

_SEAL = b"changes"
_SPARE_SNAPSHOTS = 2
_OBJECTS_REMEMBERED = 16_384


class _Register:
    """An attempt's steps that are changing something. It is used under the attempt's lock."""

    def __init__(self) -> None:
        self.by_object: dict[int, list[Changes]] = {}
        self.running: dict[Changes, Snapshot] = {}
        self.spare: dict[object, Snapshot] = {}  # Of the last steps, for the next to build on.


class Changes:
    """What one step does to the arguments that its task declares."""

    def __init__(self, find: Find, find_others: Find, step: Step) -> None:
        """Claim the arguments. This runs under the lock, and raises if another step has one."""
        self._find, self._step = find, step
        # Without a checkpointer a delta serves retries, and must still be a copy.
        self._codec = step.scope.attempt.codec if step.scope.attempt.stores else _PICKLE
        self._others = find_others(step.args, step.kwargs)
        self._objects = dict(objects_in(find(step.args, step.kwargs)))
        self._snapshot: Snapshot | None = None
        self._has_inner = False
        self.recorded: Record | None = None
        """The record whose changes are still to be put back."""
        self._data: bytes | None = None  # The delta for the step's next record.
        step.note_site()
        self._register = step.scope.attempt.top.local(_Register)
        for name, obj in self._objects.items():
            for other in list(self._register.by_object.get(id(obj), ())):
                self._come_after(other, name)
        for obj in self._objects.values():
            self._register.by_object.setdefault(id(obj), []).append(self)

    def _come_after(self, other: Changes, name: str) -> None:
        step, earlier = self._step, other._step
        if _is_inside(step, earlier):
            other._has_inner = True
        elif other.recorded is not None and earlier.state is READY:
            other.put_back()  # It has not passed the gate, but it had ended by now.
        elif earlier.state in (RUNNING, PAUSED) and not step.scope.paused:
            raise self._clash(earlier, f"`{name}`")
        elif earlier.state in (ENDED, READY) or (earlier.state is CANCELLED and not earlier.inner):
            other.release()

    def _clash(self, other: Step, place: str) -> UsageError:
        return UsageError(
            f"{self._step.scope.attempt.about}: {self._step.describe()} and {other.describe()} "
            f"both change {place} at once, in an order that replay could not repeat. Wait for one "
            "before calling the other, or have them return values that the caller collects."
        )

    def release(self) -> None:
        """Let other steps have the objects."""
        self._register.running.pop(self, None)
        if self._snapshot is not None and self._step.state is not CANCELLED:
            spare = self._register.spare
            spare[_key_of(self._snapshot.arguments)] = self._snapshot
            if len(spare) > _SPARE_SNAPSHOTS:
                del spare[next(iter(spare))]
        self._snapshot = None
        self._step.track_changes(None)
        for obj in self._objects.values():
            holders = self._register.by_object.get(id(obj), [])
            if self in holders:
                holders.remove(self)
                if not holders:
                    del self._register.by_object[id(obj)]

    # While it runs

    def begin(self) -> None:
        """Take the snapshot. If earlier tries were in another attempt, put back what they did."""
        step = self._step
        if step.call is None:  # Nothing will be replayed.
            return
        stand_ins = {id(obj): Counted(obj) for obj in self._objects.values() if needs_counting(obj)}
        step.substitute(stand_ins)
        arguments = self._find(step.args, step.kwargs)
        with step.scope.attempt.lock:
            spare = self._register.spare.pop(_key_of(arguments), None)
        self._snapshot = spare if spare is not None and spare.catch_up() else Snapshot(arguments)
        retried = step.entry.retried if step.entry is not None and step.tries else None
        with step.scope.attempt.lock:
            self._register.running[self] = self._snapshot
            if retried is not None and retried.changes:
                try:
                    self._apply(retried)
                except (MisfitError, SerializationError, FlowWarning) as error:
                    if step.on_mismatch not in ("run", "reuse"):
                        step.scope.attempt.drain(self._refusal(error), step.scope)

    def record_try(self) -> None:
        """A try has failed, and the next will begin with what it left."""
        # Inner steps put back their own changes when the body runs again.
        if self._snapshot is not None and not self._has_inner:
            self._data = make_delta(self._snapshot, None, self._dump, self._others).data

    def record(self, ending: Ending) -> bytes | None:
        """Make the delta. If that holds the result, this gives what to store in its place."""
        snapshot = self._snapshot
        if snapshot is None:  # It was cancelled just now.
            return None
        delta = make_delta(snapshot, ending.value, self._dump, self._others)
        self._data = delta.data
        self._check_alone(snapshot, delta)
        for place, reason in delta.lost.items():
            self._doubt(
                place,
                f"changed `{place}` in a way that cannot be recorded, so a resume will lack that "
                f"change: {reason}. Make the change outside the task, or if it does not matter, "
                "say so with flowfn.identify(cls, ignore=[...]).",
            )
        return self._copy_of(ending.value, snapshot.arguments) if delta.has_result else None

    def _copy_of(self, result: Any, arguments: Arguments) -> bytes:
        """A copy of the result serves when the changes are not put back."""
        step, codec = self._step, self._step.scope.attempt.codec
        name = next((name for name, value in arguments.items() if value is result), None)
        try:
            if name is None:
                return codec.dump(result, step.key)
        except SerializationError:
            pass
        step.note("returns", name)
        return codec.dump(None, step.key)

    def _check_alone(self, snapshot: Snapshot, delta: Delta) -> None:
        """Two steps with different arguments may still reach the same object."""
        step = self._step
        with step.scope.attempt.lock:
            self._register.running.pop(self, None)
            for other, theirs in self._register.running.items():
                if other._step.state is not RUNNING:
                    continue
                node = next((node for node in delta.changed if node in theirs), MISSING)
                if node is not MISSING and _is_inside(step, other._step):
                    other._has_inner = True
                elif node is not MISSING:
                    raise self._clash(other._step, f"`{snapshot.place_of(node)}`")

    def note_unrecorded(self) -> None:
        """The body has paused or was cancelled, so it has no record."""
        snapshot = self._snapshot
        if snapshot is not None and self._was_cancelled() and next(snapshot.changes(), None):
            self._doubt_if_cancelled()

    def add_to(self, record: Record) -> Record:
        data, self._data = self._data, None
        if data is None:
            return record
        self._note_made(record)
        if record.kind != RETRIED:  # A cancellation outranks a result that was not yet seen.
            self._step.on_set(self._doubt_if_cancelled)
        return record._replace(changes=data)

    def _was_cancelled(self) -> bool:
        """By its caller. A step that is dropped as its scope stops will run again."""
        return self._step.state is CANCELLED and self._step.seen_at is not None

    def _doubt_if_cancelled(self) -> None:
        if not self._was_cancelled():
            return
        names = " and ".join(f"`{name}`" for name in self._objects)
        try:
            self._doubt(
                "",
                f"was cancelled after it had changed {names}, so a resume will lack that change. "
                "Let it end, or give it a timeout= of its own.",
            )
        except FlowWarning as warning:  # Warnings are errors, and this step has no caller left.
            self._step.scope.attempt.drain(warning)

    def _note_made(self, record: Record) -> None:
        """The arguments now hold this record's changes."""
        step = self._step
        for obj in self._objects.values():
            _made.note(step.scope.attempt.run_id, obj, record.seq)
        # These changes build on what the failed steps left, so those must not run again.
        ours = set(map(id, self._objects.values()))
        for failed in step.scope.failed_or_cancelled:
            theirs = (*failed.args, *failed.kwargs.values()) if failed.spec.changes else ()
            if not ours.isdisjoint(map(id, theirs)):
                failed.note_seen(-1)

    # In replay

    def put_back(self) -> bool:
        """Apply the recorded changes, if that is still to do. False if the step cannot settle."""
        step, record = self._step, self.recorded
        self.recorded = None
        if record is not None:
            try:
                ending = self._replay(record)
            except (MisfitError, SerializationError, FlowWarning) as error:
                if isinstance(error, MisfitError) and step.on_mismatch == "run":
                    step.scope.launch(step)
                else:
                    step.scope.refuse(step, self._refusal(error))
                return False
            step.replay(ending)
        self.release()
        return True

    def _replay(self, record: Record) -> Ending:
        try:
            result = self._apply(record)
        except MisfitError:
            if self._step.on_mismatch != "reuse":
                raise
            result = MISSING
        if result is not MISSING:
            return Ending(result)
        detail = detail_of(record)
        if "returns" not in detail:
            return replay.load(self._step, record)
        arguments = self._find(self._step.args, self._step.kwargs)
        if detail["returns"] not in arguments:
            raise MisfitError("its result was a part of the arguments as they were then")
        return Ending(arguments[detail["returns"]])

    def _apply(self, record: Record) -> Any:
        """Returns the result if the delta holds it, and otherwise `MISSING`."""
        step, run = self._step, self._step.scope.attempt.run_id
        # An object that outlives a try or an attempt has the changes, unless the body has reset it.
        is_made = all(_made.holds(run, obj, record.seq) for obj in self._objects.values())
        is_made = is_made and bool(self._objects)
        try:
            arguments = self._find(step.args, step.kwargs)
            patch = Patch(self._load(record.changes or b""), arguments, self._others)
        except MisfitError:
            if is_made:
                return MISSING
            raise
        if is_made and not patch.is_exact:
            return MISSING
        for place in patch.differing[:1]:
            self._doubt(
                place,
                f"first changed `{place}` from another value than it has now. It is set as was "
                "recorded. If it comes from the clock or from chance, take it from flowfn.now(), "
                "uuid() or random(), or leave it out with flowfn.identify(cls, ignore=[...]).",
            )
        patch.apply()
        self._note_made(record)
        return patch.result

    def _refusal(self, error: Exception) -> Exception:
        step = self._step
        if not isinstance(error, MisfitError):
            return error
        return ReplayMismatch(
            f"{step.about()} recorded changes that no longer fit its arguments: {error}. The run "
            "is unharmed. Have the flow build the arguments as it first did. To run the task "
            'again, resume with on_mismatch="run"; to go on without its changes, with '
            'on_mismatch="reuse".'
        )

    def _doubt(self, place: str, text: str) -> None:
        step = self._step
        # One doubt for an attribute, however many of its items are concerned.
        where = f"changes:{step.spec.name}:{place.partition('[')[0]}"
        step.scope.attempt.doubt(where, f"{step.about()} {text}", step.site)

    def _dump(self, delta: Any) -> bytes:
        return self._codec.dump(delta, self._step.key + _SEAL)

    def _load(self, data: bytes) -> Any:
        try:
            return self._codec.load(data, self._step.key + _SEAL)
        except SerializationError as error:
            raise replay.unloadable(self._step, error) from error


def objects_in(arguments: Arguments) -> Iterator[tuple[str, Any]]:
    """The objects that can change among arguments, each with a name."""
    for name, value in arguments.items():
        if type(value) is tuple:
            yield from objects_in({f"{name}[{at}]": item for at, item in enumerate(value)})
        elif not is_value(value) and kinds_of(value) and not is_queue(value):
            yield name, value


def has_outlived(run: str, obj: object) -> bool:
    """Whether an object holds changes that this process made to it earlier in the run."""
    return _made.holds(run, obj, 0)


def _key_of(arguments: Arguments) -> object:
    return tuple(zip(arguments, map(id, arguments.values()), strict=True))


def _is_inside(step: Step, outer: Step) -> bool:
    while not step.is_root:
        step = step.scope.step
        if step is outer:
            return True
    return False


class _Made:
    """For the objects that were changed last in this process: the latest record that each holds."""

    def __init__(self) -> None:
        self._lock = locks.Lock()
        self._latest: OrderedDict[tuple[str, int], tuple[object, int]] = OrderedDict()

    def note(self, run: str, obj: object, seq: int) -> None:
        with self._lock:
            self._latest[run, id(obj)] = _trace_of(obj), seq
            self._latest.move_to_end((run, id(obj)))
            if len(self._latest) > _OBJECTS_REMEMBERED:
                self._latest.popitem(last=False)

    def holds(self, run: str, obj: object, seq: int) -> bool:
        trace, latest = self._latest.get((run, id(obj)), (None, 0))
        is_same = trace() is obj if isinstance(trace, weakref.ref) else trace == _trace_of(obj)
        return is_same and latest >= seq


def _trace_of(obj: Any) -> object:
    """Tells an object from a later one with the same id, without keeping it alive."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return type(obj), outline(obj)


_PICKLE = Codec()
_made = _Made()
forks.in_child(_made.__init__)  # type: ignore[misc]
