"""In a backtest, which record a step of a graph or an agent gets, and whether it runs.

A position says nothing once an earlier step has given something else. So the old records are
folded into the states that their steps were given, and each is filed under a digest of its input.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flowfn._codec.preview import preview, preview_error
from flowfn._lowlevel import BUILT_IN, Entry, RunningStep, Spec
from flowfn._lowlevel.matching import Trial
from flowfn._lowlevel.positions import work_of
from flowfn._model.records import Record
from flowfn.graph._content import CallIds, ToolCall, digest, messages_in, readable
from flowfn.graph._outlines import OUTLINE, outline_of
from flowfn.graph._schema import Keys

OTHER_INPUT = "It would get another input than it got then. To run it, name it in rerun."


class Recorded:
    """The records of one call of a graph or an agent. Each is given out once."""

    def __init__(self, step: RunningStep) -> None:
        self.trial = Trial(step)
        self.load = self.trial.load
        self._step, self.scope, self._ids = step, step.key, CallIds()
        self._filed: dict[Hashable, deque[Entry]] = defaultdict(deque)
        self._taken: set[Entry] = set()
        self.unsure: set[str] = set()
        """The keys whose old values are not known, as their reducers have changed."""

    def file(self, entry: Entry, *under: Hashable) -> None:
        for each in under:
            self._filed[each].append(entry)

    def learn_calls(self, value: Any) -> None:
        self._ids.add(value)

    def take(self, under: Hashable) -> Entry | None:
        entries = self._filed.get(under)
        while entries:
            if (entry := entries.popleft()) not in self._taken:
                self._taken.add(entry)
                return entry
        return None

    def check_reducers(self, keys: Keys, folded: Mapping[str, Any], kind: str) -> None:
        """Today's reducers made `folded` of the old records. Is that what the old ones made?"""
        step, now = self._step, outline_of(keys)
        then = self.trial.journal.notes.get(OUTLINE, {}).get(kind, {}) if step.is_root else {}
        ended = self.trial.old_state(step)
        for name, key in keys.items():
            had_reducer, has_reducer = bool(then.get(name, now[name])), key.reducer is not None
            differs = (
                has_reducer and name in ended and digest(ended[name]) != digest(folded.get(name))
            )
            if differs or had_reducer != has_reducer:
                self.unsure.add(name)

    def why_not(self, reads: Iterable[str]) -> str:
        if keys := sorted(self.unsure.intersection(reads)):
            return (
                f"It reads {keys[0]!r}, whose reducer no longer gives what it gave then. To run "
                "it, name it in rerun."
            )
        return OTHER_INPUT

    def reuse(self, spec: Spec, entry: Entry, call: str) -> Spec:
        self._ids.spend(self.load(entry))
        return self.trial.reusing(spec, entry, call)

    def run(self, spec: Spec, rerun: Rerun) -> Spec:
        """Run it among the inner records of its old self, and compare the two."""
        work = work_of(spec)

        async def compared(step: RunningStep) -> Any:
            step.local(Running).rerun = rerun
            if not rerun.has_same_input:
                self.trial.pass_over(step, _is_keyed_question)
            try:
                new = await work(step)
            except Exception as error:
                if step.is_going_on:
                    self._report(rerun, preview_error(error))
                raise
            return self._settle(rerun, new)

        return self.trial.running(spec, rerun.entry, compared)

    def _settle(self, rerun: Rerun, new: Any) -> Any:
        """Of two results that say the same, the old one has the ids that later records know."""
        known = _ids_in(rerun.given)
        if rerun.entry is not None and rerun.entry.done is not None:
            old = rerun.own(self.load(rerun.entry))
            if digest(rerun.essence(old)) == digest(rerun.essence(new)):
                if _references(old, known) != _references(new, known):
                    return new
                self._ids.spend(old)
                return old
            _lend_message_ids(old, new, known)
        if rerun.entry is not None or rerun.essence(new):  # A new hook may do nothing.
            self._report(rerun, rerun.shown(new), has_failed=False)
        self._ids.lend_to(new, known)
        return new

    def _report(self, rerun: Rerun, new: Any, *, has_failed: bool = True) -> None:
        entry, differ = rerun.entry, self.trial.differ
        if entry is None or entry.end is None:
            differ(rerun.call, f"It is new, and gives {preview(new)}.", new=new)
        elif entry.done is not None:
            differ(rerun.call, old=rerun.shown(rerun.own(self.load(entry))), new=new)
        elif (old := self.trial.failure_of(entry)) != new or not has_failed:
            differ(rerun.call, old=old, new=new)


def _is_keyed_question(record: Record) -> bool:
    """Its record does not say what was asked, which another input may well change."""
    return record.name == BUILT_IN + "interrupt" and (record.args or "").startswith("key=")


def _references(value: Any, known: set[str | None]) -> list[Any]:
    """The messages that it writes again, and the calls that it answers."""
    return [
        (each.id in known and each.id, getattr(each, "tool_call_id", None))
        for each in messages_in(value)
    ]


def _lend_message_ids(old: Any, new: Any, known: set[str | None]) -> None:
    """A later record may replace or remove a message that the two results have in common."""
    ids = {digest(each): each.id for each in messages_in(old) if each.id not in known}
    for message in messages_in(new):
        if message.id not in known:
            message.id = ids.pop(digest(message), None) or message.id


def _ids_in(value: Any) -> set[str | None]:
    return {each.id for each in messages_in(value)} - {None}


def _itself(value: Any) -> Any:
    return value


@dataclass
class Rerun:
    """A step that runs in a backtest."""

    call: str
    entry: Entry | None
    """Its old self, if it has one."""
    has_same_input: bool
    is_named: bool = False
    """If not, it only leads to inner steps, and each of those must be named or have a record."""
    given: Any = None
    """The messages that it got."""
    own: Callable[[Any], Any] = _itself
    """Gives the part of the old result that the step makes in a backtest."""
    essence: Callable[[Any], Any] = _itself
    """Gives the part of a result that is compared."""
    shown: Callable[[Any], Any] = readable
    graph: Recorded | None = None
    """For a `ToolNode`, the records of its graph."""


class Running:
    """What the inner steps of a step ask about it."""

    def __init__(self, step: RunningStep) -> None:
        self.rerun: Rerun | None = None


def tool_identity(call: ToolCall, *more: Any) -> Hashable:
    return "tool", call["id"], digest(call["name"], call["args"], *more)
