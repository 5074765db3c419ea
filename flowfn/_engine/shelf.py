"""The values of a large journal, which stay in the database until replay comes to them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial

from flowfn._model.errors import StorageError
from flowfn._model.records import Record
from flowfn._savers import paging
from flowfn._savers.saver import Saver


class Shelf:
    """Reads a value with the next few, and forgets it once it is taken. Use it under the lock."""

    def __init__(self, saver: Saver, run: int, sizes: dict[int, int]) -> None:
        """`sizes` has the bytes of each value, by the seq of its record."""
        self._saver, self._run, self._sizes = saver, run, sizes
        self._seqs = sorted(sizes)
        self._was_read: set[int] = set()
        self._ahead: dict[int, bytes] = {}
        self._bytes_ahead = 0

    def with_value(self, record: Record) -> Record:
        seq = record.seq
        if seq not in self._sizes:
            return record
        if seq not in self._ahead:
            self._read(next(paging.pages(self._unread_from(seq), self._sizes)))
        value = self._take(seq)
        while self._bytes_ahead > paging.MOST_AT_ONCE:  # Replay has passed these by.
            self._take(next(iter(self._ahead)))
        return record._replace(value=value)

    def _unread_from(self, seq: int) -> Iterator[int]:
        """None is read ahead twice, so that calls in another order cost no more than double."""
        yield seq
        for index in range(bisect_right(self._seqs, seq), len(self._seqs)):
            if self._seqs[index] in self._was_read:
                return
            yield self._seqs[index]

    def _read(self, seqs: list[int]) -> None:
        read = partial(paging.values_at, run=self._run, seqs=seqs)
        values = self._saver.read(read, may_block=True).result()
        if len(values) < len(seqs):
            raise StorageError(
                f"{self._saver.description} no longer has the run that was being replayed: its "
                "thread was deleted meanwhile."
            )
        self._was_read.update(seqs)
        self._ahead |= values
        self._bytes_ahead += sum(map(len, values.values()))

    def _take(self, seq: int) -> bytes:
        value = self._ahead.pop(seq)
        self._bytes_ahead -= len(value)
        return value
