"""An attempt's records on their way to the saver."""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any

from flowfn._concurrency import background
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine.journal import Journal
from flowfn._model import clock
from flowfn._model.policies import Durability
from flowfn._model.records import Record
from flowfn._model.structs import struct
from flowfn._savers.lease import Lease
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables

# Half of the 50 ms that durability="async" promises. The commit gets the other half.
_BACKGROUND_DELAY = 0.025

WriteBatch = Callable[[list[tuple[int, Any]], Tables], Coroutine[Any, Any, None]]
"""Stores some items, each with the seq that says where it came among the records."""


@struct(frozen=False)
class _Batch:
    """The items that one commit has for `write`."""

    write: WriteBatch
    items: list[tuple[int, Any]]

    async def __call__(self, tables: Tables) -> None:
        await self.write(self.items, tables)


class Commit:
    """What one transaction writes for an attempt."""

    __slots__ = ("effects", "records", "waiting")

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.effects: list[Transaction[None]] = []  # What must be committed with them.
        self.waiting: list[Callable[[], None]] = []  # Called once they are, under the lock.

    async def write(self, run: int, token: str, tables: Tables) -> bool:
        """False if the lease is lost."""
        if not await tables.append(run, token, self.records):
            return False
        is_unchecked = self.effects and not self.records
        if is_unchecked and not await tables.holds(run, token, tables.dialect.for_share):
            return False
        for effect in self.effects:
            await effect(tables)
        return True


class Writer:
    """Numbers an attempt's records and commits them.

    One commit is under way at a time, so what is stored is always a prefix of what happened. The
    methods that flush or seal take the attempt's lock. All others are called under it.
    """

    def __init__(
        self,
        journal: Journal,
        *,
        lock: AbstractContextManager[object],
        lease: Lease | None,
        durability: Durability | None,
        last_seq: int,
        on_failure: Callable[[BaseException | None], None],
    ) -> None:
        """With no durability nothing is stored. `on_failure` gets None for a lost lease."""
        self._journal, self._lock, self._lease = journal, lock, lease
        self._durability, self._on_failure = durability, on_failure
        self.next_seq = count(last_seq + 1).__next__
        self._unwritten_starts: dict[bytes, tuple[int, Callable[[int], Record]]] = {}
        self._next = Commit()
        self._in_flight: Commit | None = None
        self._wanted = self._sealed = self._broken = False
        self._timer: background.Timer | None = None

    def add_start(self, step: bytes, make_record: Callable[[int], Record]) -> int:
        """A start goes into the next commit, unless the step's end gets there too."""
        seq = self.next_seq()
        if self._durability is not None:
            self._unwritten_starts[step] = seq, make_record
        return seq

    def take_back_start(self, step: bytes) -> bool:
        """False if it is too late to make one record of a step's start and its end."""
        return self._unwritten_starts.pop(step, None) is not None

    def add(self, record: Record) -> None:
        if self._durability is not None:
            self._next.records.append(record)
            if self._durability == "async" and self._timer is None:
                self._timer = background.after(_BACKGROUND_DELAY, self.flush)

    def remark(
        self,
        kind: int,
        step: bytes,
        scope: bytes,
        detail: dict[str, Any],
        value: bytes | None = None,
        preview: str | None = None,
    ) -> None:
        """Add a record that no running step stands behind."""
        text = json.dumps(detail) if detail else None
        seq, now = self.next_seq(), clock.current.now()
        record = Record(seq, kind, step, scope, now, value=value, preview=preview, detail=text)
        self._journal.apply(record)
        self.add(record)

    def also(self, effect: Transaction[None]) -> None:
        self._next.effects.append(effect)

    def add_to_batch(self, write: WriteBatch, item: Any) -> None:
        """Have the next commit store an item, with all the others that it has for `write`."""
        batches = (e for e in self._next.effects if isinstance(e, _Batch) and e.write is write)
        if (batch := next(batches, None)) is None:
            self.also(batch := _Batch(write, []))
        batch.items.append((self.next_seq(), item))
        if self._timer is None:
            self._timer = background.after(_BACKGROUND_DELAY, self.flush)

    def defer(self, release: Callable[[], None]) -> bool:
        """Keep an ending from its scope until the next flush has committed, if that is asked."""
        if self._durability != "sync":
            return False
        lease, commit = self._lease, self._next
        # A saver in memory needs no commit for plain records that overtake nothing.
        if (
            lease is not None
            and not (self._in_flight or self._sealed or self._broken)
            and not (self._unwritten_starts or commit.effects or commit.waiting)
            and lease.saver.append_at_once(lease.run.id, lease.token, commit.records)
        ):
            commit.records.clear()
            return False
        commit.waiting.append(release)
        return True

    def flush_all(self, *, may_block: bool = False) -> Signal:
        """The signal is set when all that was added is committed, or the attempt has failed."""
        signal = Signal()
        with self._lock:
            self._next.waiting.append(signal.set)
        self.flush(may_block=may_block)
        return signal

    def flush(self, *, may_block: bool = False) -> None:
        lease, commit = self._lease, None
        try:
            with self._lock:
                self._wanted = self._in_flight is not None
                if self._wanted:
                    return
                if self._sealed:
                    _release(self._next)
                    return
                commit = self._take()
                if lease is None or self._broken or not (commit.records or commit.effects):
                    _release(commit)
                    return
                self._in_flight = commit
            run, token, then = lease.run.id, lease.token, partial(self._committed, commit)
            if commit.effects:
                lease.saver.write(partial(commit.write, run, token), may_block=may_block, then=then)
            else:
                lease.saver.append(run, token, commit.records, then, may_block=may_block)
        except BaseException as error:  # After a Ctrl-C, the saver may or may not have the commit.
            cut_short: Pending[bool] = Pending()
            cut_short.error = error
            self._committed(commit or Commit(), cut_short)
            raise

    def seal(self) -> Signal | None:
        """Leave the rest to the attempt's last commit. The signal is for the one under way."""
        with self._lock:
            self._sealed = True
            return self.flush_all() if self._in_flight else None

    def seal_without_waiting(self) -> None:
        """If a commit is still under way, the rest is dropped, as nothing must overtake that."""
        self._broken |= self.seal() is not None

    def last_commit(self) -> Commit:
        with self._lock:
            return Commit() if self._broken else self._take()

    def _take(self) -> Commit:
        commit, self._next = self._next, Commit()
        if self._unwritten_starts:
            starts, self._unwritten_starts = self._unwritten_starts.values(), {}
            commit.records[:0] = [make_record(seq) for seq, make_record in starts]
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        return commit

    def _committed(self, commit: Commit, written: Pending[bool]) -> None:
        with self._lock:
            if self._in_flight is commit:
                self._in_flight = None
            if written.error is not None or not written.value:
                self._broken = True  # Later records must not be stored without these.
                self._on_failure(written.error)
            _release(commit)
            again = self._wanted and self._in_flight is None
        if again:
            self.flush()


def _release(commit: Commit) -> None:
    for callback in commit.waiting:
        callback()
