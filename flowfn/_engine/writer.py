"""An attempt's records on their way to the saver."""

from __future__ import annotations

import json
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from flowfn._concurrency import crew
from flowfn._concurrency.signal import Pending, Signal
from flowfn._engine.step import Step
from flowfn._model import clock, records
from flowfn._model.records import Record
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._engine.attempt import Attempt

# Half of the 50 ms that durability="async" promises. The commit gets the other half.
_BACKGROUND_DELAY = 0.025


class Batch:
    __slots__ = ("effects", "records", "waiting")

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.effects: list[Transaction[None]] = []  # What must be committed with them.
        self.waiting: list[Step | Signal] = []  # What is released once they are.

    async def write(self, run: int, token: str, tables: Tables) -> bool:
        """False if the lease is lost."""
        if not await tables.append(run, token, self.records):
            return False
        for effect in self.effects:
            await effect(tables)
        return True


class Writer:
    """One commit is under way at a time, so what is stored is always a prefix of what happened.

    The flushes take the attempt's lock. All else is called under it.
    """

    def __init__(self, attempt: Attempt, last_seq: int) -> None:
        self._attempt = attempt
        self.next_seq = count(last_seq + 1).__next__
        self._durability = attempt.settings.durability if attempt.stores else None
        self._unwritten_starts: dict[bytes, Step] = {}
        self._batch = Batch()
        self._in_flight: Batch | None = None
        self._wanted = False
        self._sealed = False
        self._timer: crew.Timer | None = None
        self.broken = False

    def begin(self, step: Step) -> None:
        """A start goes into the next commit, unless the step's end gets there too."""
        step.began = self.next_seq()
        if self._durability is not None:
            self._unwritten_starts[step.key] = step
        if step.scope.keeps_records:
            self._attempt.journal.apply(self._first(step, step.began, records.STARTED))

    def add(
        self,
        step: Step,
        kind: int,
        value: bytes | None = None,
        preview: str | None = None,
        at: float | None = None,
        detail: dict[str, Any] | None = None,
    ) -> Record:
        seq, took = self.next_seq(), (at or clock.current.monotonic()) - step.timed_from
        ends = kind in (records.DONE, records.FAILED)
        if step.moment:
            step.note("moment", step.moment)
        if ends and self._unwritten_starts.pop(step.key, None) is not None:
            record = self._first(step, seq, kind, value, preview, took)
        else:
            detail = step.detail if ends else detail
            record = Record(
                *(seq, kind, step.key, step.scope.key, step.started),
                value=value,
                preview=preview,
                took=took,
                tries=step.tries or None,
                detail=json.dumps(detail) if detail else None,
            )
        if step.changes is not None and (ends or kind == records.RETRIED):
            record = step.changes.add_to(record)
        if step.scope.keeps_records:
            self._attempt.journal.apply(record)
        self._queue(record)
        return record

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
        self._attempt.journal.apply(record)
        self._queue(record)

    def _queue(self, record: Record) -> None:
        if self._durability is not None:
            self._batch.records.append(record)
            if self._durability == "async" and self._timer is None:
                self._timer = crew.after(_BACKGROUND_DELAY, self.flush)

    def also(self, effect: Transaction[None]) -> None:
        self._batch.effects.append(effect)

    def defer(self, step: Step) -> bool:
        """Keep an ending from its scope until the next flush has committed, if that is asked."""
        if self._durability == "sync":
            self._batch.waiting.append(step)
        return self._durability == "sync"

    def flush_all(self, *, may_block: bool = False) -> Signal:
        """The signal is set when all that was added is committed, or the attempt has failed."""
        signal = Signal()
        with self._attempt.lock:
            self._batch.waiting.append(signal)
        self.flush(may_block=may_block)
        return signal

    def flush(self, *, may_block: bool = False) -> None:
        lease, batch = self._attempt.lease, None
        try:
            with self._attempt.lock:
                self._wanted = self._in_flight is not None
                if self._wanted:
                    return
                if self._sealed:
                    self._release(self._batch)
                    return
                batch = self.take()
                if lease is None or self.broken or not (batch.records or batch.effects):
                    self._release(batch)
                    return
                self._in_flight = batch
            run, token, then = lease.run.id, lease.token, partial(self._committed, batch)
            if batch.effects:
                lease.saver.write(partial(batch.write, run, token), may_block=may_block, then=then)
            else:
                lease.saver.append(run, token, batch.records, then, may_block=may_block)
        except BaseException as error:  # After a Ctrl-C, the saver may or may not have the batch.
            cut_short: Pending[bool] = Pending()
            cut_short.error = error
            self._committed(batch or Batch(), cut_short)
            raise

    def take(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        if self._unwritten_starts:
            starts, self._unwritten_starts = self._unwritten_starts.values(), {}
            batch.records[:0] = [self._first(step, step.began, records.STARTED) for step in starts]
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        return batch

    def seal(self) -> Signal | None:
        """Leave the rest to the attempt's last commit. The signal is for the one under way."""
        with self._attempt.lock:
            self._sealed = True
            return self.flush_all() if self._in_flight else None

    def _committed(self, batch: Batch, written: Pending[bool]) -> None:
        attempt = self._attempt
        with attempt.lock:
            if self._in_flight is batch:
                self._in_flight = None
            if written.error is not None or not written.value:
                self.broken = True  # Later records must not be stored without these.
                attempt.abort(written.error or attempt.lost_lease())
            self._release(batch)
            again = self._wanted and self._in_flight is None
        if again:
            self.flush()

    def _release(self, batch: Batch) -> None:
        for waiter in batch.waiting:
            if isinstance(waiter, Step):
                self._attempt.release(waiter)
            else:
                waiter.set()

    @staticmethod
    def _first(
        step: Step,
        seq: int,
        kind: int,
        value: bytes | None = None,
        preview: str | None = None,
        took: float | None = None,
    ) -> Record:
        call = step.call.digest + step.call.hints if step.call else b""
        detail = json.dumps(step.detail) if step.detail else None
        return records.as_record((
            seq, kind, step.key, step.scope.key, step.started, step.spec.name, call, step.preview,
            step.began, step.batch, value, preview, took, step.tries or None, detail, None,
        ))  # fmt: skip
