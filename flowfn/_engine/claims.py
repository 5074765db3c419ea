"""Match a scope's calls with its records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from math import inf

from flowfn._codec.calls import Call
from flowfn._engine.journal import Entry, Journal, repeat_key, step_key
from flowfn._engine.mail import Mail
from flowfn._engine.spec import BUILT_IN, Declaration, task_names
from flowfn._engine.writer import Writer
from flowfn._model import records


class Claims:
    """The records of one scope, and which of them its calls have claimed. Use it under the lock."""

    def __init__(self, scope: bytes, journal: Journal, mail: Mail, writer: Writer) -> None:
        self._scope, self._journal, self._mail, self._writer = scope, journal, mail, writer
        self.recorded = dict(journal.scopes.get(scope, ()))
        self.unclaimed = dict(self.recorded)
        self._aliases = {e.alias: key for key, e in self.recorded.items() if e.alias is not None}
        self._calls_by_name: dict[str, int] = {}
        self._similar: dict[object, dict[bytes, Entry]] | None = None
        # These go by the key of the first of several equal calls.
        self._first_callers: dict[bytes, Declaration] = {}
        self._repeats: dict[bytes, int] = {}
        self._last_branches: dict[bytes, tuple[object, int]] = {}

    def count_call(self, first: bytes, task: Declaration) -> tuple[bytes, Declaration]:
        """The key of this call among those that equal it, and the task that made the first."""
        if first in self._first_callers:
            return self._repeat(first), self._first_callers[first]
        self._first_callers[first] = task
        return first, task

    def next_key(self, name: str, digest: bytes, ahead: int = 0) -> bytes:
        """The key that such a call will get, after `ahead` more of them."""
        first = step_key(self._scope, name, digest)
        count = ahead + self._repeats.get(first, 0) + (first in self._first_callers)
        return repeat_key(first, count) if count else first

    def is_out_of_order(self, first: bytes, branch: tuple[object, int]) -> bool:
        """Whether another branch has made an equal call at the same moment."""
        last = self._last_branches.get(first, branch)
        self._last_branches[first] = branch
        return last[0] != branch[0] and last[1] == branch[1]

    def claim(
        self, first: bytes, own_key: bytes, task: Declaration, *, may_reuse: bool
    ) -> tuple[bytes, Entry | None]:
        """The key under which a call is recorded, and its record if it has one."""
        key = self._aliases.get(own_key, own_key)
        place = self._calls_by_name.get(task.name, 0)
        self._calls_by_name[task.name] = place + 1
        while key in self.recorded and key not in self.unclaimed:
            key = self._repeat(first)  # Another call has reused its record.
        if key not in self.unclaimed and may_reuse:
            namesakes = self._by_name.get(task.name, ())
            if place < len(namesakes) and namesakes[place] in self.unclaimed:
                key = namesakes[place]
                if task.on_mismatch is None:  # A task's own setting holds in every attempt.
                    self.accept_mismatch(self.unclaimed[key], alias=own_key)
        return key, self._take(key)

    def retire(self, keys: Iterable[bytes], until: float = inf) -> None:
        """Keep those records that began by that place from all calls, which so get new keys."""
        for key in keys:
            if key in self.unclaimed and self.unclaimed[key].began <= until:
                self._take(key)

    def _take(self, key: bytes) -> Entry | None:
        entry = self.unclaimed.pop(key, None)
        if entry is not None and self._similar is not None:
            for group in _groups(entry):
                self._similar[group].pop(key, None)
        return entry

    def similar_records(self, name: str, call: Call | None, *, in_map: bool) -> dict[bytes, Entry]:
        """The unclaimed records that may be of this very call, made in another way before."""
        if self._similar is None:
            self._similar = defaultdict(dict)
            for key, entry in self.unclaimed.items():
                if self.holds_something(entry):
                    for group in _groups(entry):
                        self._similar[group][key] = entry
        renamed = self._similar.get(call.digest) if call and call.hints else None
        return self._similar.get((name, in_map)) or renamed or {}

    def count_recorded(self, name: str) -> int:
        return len(self._by_name.get(name, ())) if self.recorded else 0

    def holds_something(self, entry: Entry) -> bool:
        """Whether work or an answer would be lost if nothing claimed this record."""
        key = entry.first.step
        return not entry.is_accepted and (
            entry.end is not None
            or entry.armed is not None
            or bool(self._journal.scopes.get(key))
            or self._mail.has_reply(key)
            or self._mail.has_child(key)
        )

    def accept_mismatch(self, entry: Entry, alias: bytes | None = None) -> None:
        """Record that the user has accepted a difference, so that it is not reported again."""
        detail = {} if alias is None else {"alias": alias.hex()}
        self._writer.remark(records.ACCEPTED, entry.first.step, self._scope, detail)

    def expects_more(self, *, other_than: str | None) -> bool:
        """Whether a step that was under way in an earlier attempt has not been called again."""
        under_way = (e for e in self.unclaimed.values() if e.last is None and not e.is_accepted)
        return any(entry.first.name != other_than for entry in under_way)

    def _repeat(self, first: bytes) -> bytes:
        occurrence = self._repeats[first] = self._repeats.get(first, 0) + 1
        return repeat_key(first, occurrence)

    @cached_property
    def _by_name(self) -> dict[str | None, list[bytes]]:
        keys = defaultdict(list)
        for key, entry in sorted(self.recorded.items(), key=lambda item: item[1].began):
            keys[entry.first.name].append(key)
        return keys


def _groups(entry: Entry) -> list[object]:
    name = entry.first.name or ""
    is_orphan = name not in task_names and not name.startswith(BUILT_IN)
    # A map's items come and go, so what it leaves unclaimed says nothing about other calls.
    namesakes = name, entry.first.batch is not None
    return [namesakes, entry.digest] if is_orphan and entry.hints else [namesakes]
