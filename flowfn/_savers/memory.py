"""SQLite in memory. With no disk to reach, records wait in a backlog until anyone could tell."""

from __future__ import annotations

from flowfn._concurrency.signal import Pending, run_now
from flowfn._model.records import Record
from flowfn._model.typevars import T
from flowfn._savers.saver import Appended, Transaction
from flowfn._savers.sqlite import LazyConnection, Sqlite, open_database

# SQLite may refuse a huge value, and the step that made it must be the one to hear of that.
_LARGEST_IN_BACKLOG = 2**16

_HELD: Pending[bool] = Pending()
_HELD.value = _HELD.is_set = True


class SqliteMemory(Sqlite):
    never_blocks = True

    def __init__(self) -> None:
        description = "The in-memory checkpointer"
        connection = LazyConnection(lambda: open_database(":memory:", description, fsync=False))
        super().__init__(description, timeout=0, writer=connection, reader=connection)
        self._is_migrated = True
        self._backlogs: dict[tuple[int, str], list[Record]] = {}
        """For each run and token whose lease has been seen to hold since the last transaction."""
        self._is_inserting = False

    def close(self) -> None:
        """Do nothing, as the connection is the data."""

    def use(self, work: Transaction[T], *, writing: bool) -> T:
        with self._writer.lock:
            tables = self._writer.ready()
            self._is_inserting = True
            for (run, token), records in self._backlogs.items():
                run_now(tables.append(run, token, records[:]))
            self._backlogs.clear()
            self._is_inserting = False
            return run_now(work(tables))

    def append_at_once(self, run: int, token: str, records: list[Record]) -> bool:
        if (backlog := self._backlogs.get((run, token))) is None:
            return False
        for record in records:
            if len(record.value or b"") > _LARGEST_IN_BACKLOG:
                return False
        backlog += records
        # Another thread's transaction may have missed them. To append them twice is harmless.
        return not self._is_inserting and self._backlogs.get((run, token)) is backlog

    def append(
        self, run: int, token: str, records: list[Record], then: Appended, *, may_block: bool
    ) -> None:
        if self.encryption is None and self._defer(run, token, records):
            then(_HELD)
        else:
            super().append(run, token, records, then, may_block=may_block)

    def _defer(self, run: int, token: str, records: list[Record]) -> bool:
        with self._writer.lock:
            if (run, token) not in self._backlogs:
                if not run_now(self._writer.ready().holds(run, token)):
                    return False
                self._backlogs[run, token] = []
            return self.append_at_once(run, token, records)
