"""A journal's records, folded into one entry for each step."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from flowfn._model import records
from flowfn._model.hashes import blake2b
from flowfn._model.records import Record

DIGEST_SIZE = 16
_new_hasher = blake2b(digest_size=DIGEST_SIZE).copy  # Quicker than making one.


def step_key(scope: bytes, name: str, digest: bytes) -> bytes:
    """The key of the first such call in a scope. This scheme is part of the storage format."""
    hasher = _new_hasher()
    hasher.update(b"\0".join((scope, digest, name.encode("utf-8", "replace"))))
    return hasher.digest()


def repeat_key(first: bytes, occurrence: int) -> bytes:
    return blake2b(b"%b#%d" % (first, occurrence), digest_size=DIGEST_SIZE).digest()


def detail_of(record: Record | None) -> dict[str, Any]:
    return json.loads(record.detail) if record and record.detail else {}


class Entry:
    """What the journal says of one step."""

    __slots__ = (
        "alias", "armed", "cancel", "end", "failures", "first", "is_accepted", "retried", "tries",
    )  # fmt: skip

    def __init__(self, first: Record) -> None:
        self.first = first
        self.end: Record | None = None
        self.cancel: Record | None = None
        self.armed: int | None = None
        self.retried: Record | None = None
        self.tries = 0
        self.failures = 0  # With those that were reopened.
        self.is_accepted = False  # Whether the user has let it go unclaimed.
        self.alias: bytes | None = None  # The key of the call that reuses it.

    @property
    def last(self) -> Record | None:
        """The record that decides how the step replays."""
        return self.cancel or self.end

    @property
    def done(self) -> Record | None:
        """The record with its value, if it has returned one."""
        return self.end if self.end is not None and self.end.kind == records.DONE else None

    @property
    def began(self) -> int:
        return self.first.began or 0

    @property
    def digest(self) -> bytes:
        return (self.first.call or b"")[:DIGEST_SIZE]

    @property
    def hints(self) -> bytes:
        return (self.first.call or b"")[DIGEST_SIZE:]

    def describe(self) -> str:
        return describe_call(self.first.name or "", self.first.args or "")

    def apply(self, record: Record) -> None:
        kind = record.kind
        if record.name is not None:
            self.first = record
        if kind in (records.DONE, records.FAILED):
            self.end, self.armed = record, None
            self.failures += kind == records.FAILED
        elif kind == records.CANCELLED:
            self.cancel = record
        elif kind == records.RETRIED:
            self.retried, self.tries, self.armed = record, record.tries or 0, None
        elif kind == records.REOPENED:
            self.cancel, self.tries = None, 0
            if self.end is not None and self.end.kind == records.FAILED:
                self.end = None
        elif kind == records.UNFINISHED:
            self.end, self.cancel, self.tries = None, None, 0
        elif kind == records.ACCEPTED:
            alias = detail_of(record).get("alias")
            self.is_accepted, self.alias = alias is None, alias and bytes.fromhex(alias)
        elif kind == records.ARMED:
            self.armed = record.seq
        elif kind == records.DISARMED:
            self.armed = None


def describe_call(name: str, args: str) -> str:
    return f"{name.rpartition('<locals>.')[2].removeprefix('flowfn.')}({args})"


class Journal:
    def __init__(self, uid: str, stored: Iterable[Record] = ()) -> None:
        self.uid = uid
        self.scopes: dict[bytes, dict[bytes, Entry]] = {}
        # For each scope, what its fingerprints rest on. That outlasts a void.
        self.pins: dict[bytes, dict[str, Any]] = {}
        # In format 1, that is the types and states of the objects in its arguments.
        self.objects: dict[bytes, list[list[str]]] = {}
        self.notes: dict[str, Any] = {}
        self._times_voided: dict[bytes, int] = {}
        for record in stored:
            self.apply(record)

    def apply(self, record: Record) -> None:
        _, kind, key, scope = record[:4]
        if kind == records.NOTED:
            self.notes.update(detail_of(record))
            return
        entries = self.scopes.get(scope)
        if entries is None:
            entries = self.scopes[scope] = {}
        if kind == records.VOIDED:
            entries.pop(key, None)
            self._times_voided[key] = self._times_voided.get(key, 0) + 1
            if not entries:
                self.objects.pop(scope, None)
                self.pins.pop(scope, None)
            return
        if record.detail and record.name:
            detail = detail_of(record)
            self.pins.setdefault(scope, {}).update(detail.get("pins", ()))
            self.objects.setdefault(scope, []).extend(detail.get("objects", ()))
        entry = entries.get(key)
        if entry is None:
            entry = entries[key] = Entry(record)
        entry.apply(record)

    def was_voided(self, key: bytes) -> bool:
        return key in self._times_voided

    def step_id(self, key: bytes) -> str:
        """A step that is redone gets a new id: its effect, or its answer, is wanted anew."""
        text = b"%b\0%b\0%d" % (self.uid.encode(), key, self._times_voided.get(key, 0))
        return blake2b(text, digest_size=DIGEST_SIZE).hexdigest()

    def under(self, key: bytes) -> Iterator[Entry]:
        """The steps inside a scope, at any depth. Each comes before its own inner steps."""
        stack = [iter(self.scopes.get(key, {}).values())]
        while stack:
            entry = next(stack[-1], None)
            if entry is None:
                stack.pop()
                continue
            yield entry
            if inner := self.scopes.get(entry.first.step):
                stack.append(iter(inner.values()))
