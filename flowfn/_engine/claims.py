"""Match a scope's calls with its records."""

from __future__ import annotations

import warnings
from collections import defaultdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowfn._engine.journal import Entry, repeat_key, step_key
from flowfn._engine.spec import BUILT_IN, Spec, task_names
from flowfn._model import records
from flowfn._model.errors import FlowWarning
from flowfn._model.tracebacks import call_site

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt
    from flowfn._engine.step import Step


class Claims:
    def __init__(self, attempt: Attempt, scope: bytes) -> None:
        self._attempt = attempt
        self._scope = scope
        self.recorded = dict(attempt.journal.scopes.get(scope, ()))
        self.unclaimed = dict(self.recorded)
        self._aliases = {e.alias: key for key, e in self.recorded.items() if e.alias is not None}
        self._last_branches: dict[bytes, tuple[object, int]] = {}
        self._first_callers: dict[bytes, Spec] = {}
        self._repeats: dict[bytes, int] = {}
        self._calls_by_name: dict[str, int] = {}
        self._rivals: dict[object, dict[bytes, Entry]] | None = None

    def identify(self, step: Step) -> None:
        """Give a step its key, and its record if it has one."""
        name = step.spec.name
        first = key = step_key(self._scope, name, step.call.digest if step.call else b"")
        if first in self._first_callers:
            key = self._next_key(first)
            self._check_namesake(step, self._first_callers[first])
        else:
            self._first_callers[first] = step.spec
        if step.call is not None and (branch := step.scope.unordered_branch()) is not None:
            self._check_order(step, first, branch)
        step.key = self._aliases.get(key, key)
        if not self.recorded:
            return
        place = self._calls_by_name.get(name, 0)
        self._calls_by_name[name] = place + 1
        while step.key in self.recorded and step.key not in self.unclaimed:
            step.key = self._next_key(first)  # Another call has reused its record.
        if step.key not in self.unclaimed and step.on_mismatch == "reuse":
            namesakes = self._by_name.get(name, ())
            if place < len(namesakes) and namesakes[place] in self.unclaimed:
                step.key = namesakes[place]
                if step.spec.on_mismatch is None:  # A task's own setting holds in every attempt.
                    self.excuse(self.unclaimed[step.key], alias=key)
        step.entry = self.unclaimed.pop(step.key, None)
        if step.entry is None:
            return
        step.began, step.preview = step.entry.began, step.entry.first.args or ""
        if self._rivals is not None:
            for group in self._groups(step.entry):
                self._rivals[group].pop(step.key, None)

    def next_key(self, name: str, digest: bytes, ahead: int = 0) -> bytes:
        """The key that such a call will get, after `ahead` more of them."""
        first = step_key(self._scope, name, digest)
        count = ahead + self._repeats.get(first, 0) + (first in self._first_callers)
        return repeat_key(first, count) if count else first

    def rivals(self, step: Step) -> dict[bytes, Entry]:
        """The unclaimed records that may be of this very call, made in another way before."""
        if self._rivals is None:
            self._rivals = defaultdict(dict)
            for key, entry in self.unclaimed.items():
                if self.holds_something(entry):
                    for group in self._groups(entry):
                        self._rivals[group][key] = entry
        renamed = self._rivals.get(step.call.digest) if step.call and step.call.hints else None
        return self._rivals.get((step.spec.name, step.batch is None)) or renamed or {}

    def count_recorded(self, name: str) -> int:
        return len(self._by_name.get(name, ())) if self.recorded else 0

    def holds_something(self, entry: Entry) -> bool:
        attempt, key = self._attempt, entry.first.step
        return not entry.excused and (
            entry.end is not None
            or entry.armed is not None
            or bool(attempt.journal.scopes.get(key))
            or attempt.mail.has_reply(key)
        )

    def excuse(self, entry: Entry, alias: bytes | None = None) -> None:
        """Record that the user has accepted a difference, so that it is not reported again."""
        detail = {} if alias is None else {"alias": alias.hex()}
        self._attempt.writer.remark(records.EXCUSED, entry.first.step, self._scope, detail)

    def expects_more(self) -> bool:
        """Whether a step that was under way in an earlier attempt has not been called again."""
        return any(entry.last is None and not entry.excused for entry in self.unclaimed.values())

    def _next_key(self, first: bytes) -> bytes:
        occurrence = self._repeats[first] = self._repeats.get(first, 0) + 1
        return repeat_key(first, occurrence)

    @cached_property
    def _by_name(self) -> dict[str | None, list[bytes]]:
        keys = defaultdict(list)
        for key, entry in sorted(self.recorded.items(), key=lambda item: item[1].began):
            keys[entry.first.name].append(key)
        return keys

    @staticmethod
    def _groups(entry: Entry) -> list[object]:
        name = entry.first.name or ""
        is_orphan = name not in task_names and not name.startswith(BUILT_IN)
        # A map's items come and go, so what it leaves unclaimed says nothing about other calls.
        namesakes = name, entry.first.batch is None
        return [namesakes, entry.digest] if is_orphan and entry.hints else [namesakes]

    def _check_order(self, step: Step, first: bytes, branch: tuple[object, int]) -> None:
        last = self._last_branches.get(first, branch)
        self._last_branches[first] = branch
        if last[0] != branch[0] and last[1] == branch[1]:
            warn(
                f"{step.about()}: two branches make this same call at once, in an order that "
                "replay cannot repeat, so they may get each other's results. Make each branch a "
                "task, or pass an argument that tells them apart."
            )

    def _check_namesake(self, step: Step, other: Spec) -> None:
        if other is not step.spec and step.call and not other.has_same_function(step.spec):
            warn(
                f"{step.about()}: two different tasks have this name and these arguments, so only "
                "their order tells them apart. Give each its own @task(name=...)."
            )


def warn(message: str) -> None:
    file, line = call_site() or ("flowfn", 0)
    warnings.warn_explicit(message, FlowWarning, file, line, registry=_warned)


_warned: dict[Any, Any] = {}
