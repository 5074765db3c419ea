"""A backtest as graphs and agents see it. They choose their steps' records, and compare results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flowfn._codec.preview import preview_error
from flowfn._engine.journal import Entry, Journal
from flowfn._engine.step import Spec
from flowfn._lowlevel.handles import RunningStep
from flowfn._lowlevel.positions import Work, with_work
from flowfn._lowlevel.revision import Match, Revision
from flowfn._model.policies import Final
from flowfn._model.records import Record

MODEL = "model"
"""In `rerun`, it names every agent's model."""


class Trial:
    """One run under the present code."""

    def __init__(self, step: RunningStep) -> None:
        revision = step.attempt.revision
        assert isinstance(revision, Revision)
        self._revision, self._codec = revision, step.attempt.codec
        self.journal: Journal = revision.old
        self.names = revision.names
        self.name_too = revision.also_named.append
        self.cannot_tell = revision.unknowns.append

    def is_named(self, *things: Any) -> bool:
        """Whether `rerun` has any of these names, functions or objects."""
        return sum(self.names.has(each) for each in things if each is not None) > 0

    def is_named_model(self, model: Any) -> bool:
        return self.is_named(MODEL, model, getattr(model, "bound", None))

    def entries_in(self, key: bytes) -> list[Entry]:
        """The old run's steps in a scope, as they began."""
        return sorted(self.journal.scopes.get(key, {}).values(), key=lambda each: each.began)

    def load(self, entry: Entry) -> Any:
        """A new copy of its result, or None."""
        return entry.done and self._codec.load(entry.done.value or b"", entry.done.step)

    def failure_of(self, entry: Entry) -> str | None:
        if (end := entry.end) is None or entry.done is not None:
            return None
        return preview_error(self._codec.load_error(end.value or b"", end.step))

    def old_state(self, step: RunningStep) -> Mapping[str, Any]:
        """What a graph or an agent ended with then. It is empty if that is not known."""
        ended = self._revision.old_value
        if (caller := step.caller) is not None:
            entry = self.journal.scopes.get(caller.key, {}).get(step.key)
            ended = entry and self.load(entry)
        ended = ended.save if isinstance(ended, Final) else ended
        return ended if isinstance(ended, dict) else {}

    def reusing(self, spec: Spec, entry: Entry, call: str) -> Spec:
        return replace(spec, revisit=Match("replay", entry, call))

    def refusing(self, spec: Spec, call: str, reason: str) -> Spec:
        return replace(spec, revisit=Match("diverge", None, call, reason))

    def running(
        self, spec: Spec, entry: Entry | None, work: Work, *, is_recorded: bool = True
    ) -> Spec:
        """It runs past any cache, among the inner records of `entry`."""
        match = Match("rerun", entry, is_recorded=is_recorded)
        return replace(with_work(spec, work), around=(), revisit=match)

    def differ(self, call: str, reason: str = "", **results: Any) -> None:
        """Report a step's `old` and `new` results."""
        self._revision.note_difference(call, reason, results)

    def pass_over(self, step: RunningStep, is_passed: Callable[[Record], bool]) -> None:
        """The step's records of this sort go to no call, and that is no difference."""
        step._scope.retire_records(lambda entry: is_passed(entry.first))
