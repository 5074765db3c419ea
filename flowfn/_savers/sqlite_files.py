"""A connection's hold on the database, its log and the log's index: locked, and still in place."""

from __future__ import annotations

import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from flowfn._model.typevars import T

_IS_LINUX = sys.platform == "linux"
if _IS_LINUX:
    from flowfn._savers.sqlite_locks import Locks, can_lock, is_in_use


Identity = tuple[int, int] | None


def identify(path: str) -> Identity:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Files:
    """One connection, with its locks and what it knows of the files that it opened."""

    def __init__(
        self, path: str, connect: Callable[[], sqlite3.Connection], timeout: float
    ) -> None:
        self.path, self._real = path, os.path.realpath(path)  # The log is beside a link's target.
        self._logs = f"{self._real}-wal", f"{self._real}-shm"
        self._locks: Locks | None = None
        self._is_open = True
        self._readers: list[Any] = []  # Other connections, which are idle.
        with ExitStack() as undo:

            def open_connection() -> None:
                self.connection = connect()
                undo.callback(self.connection.close)

            try:
                if _IS_LINUX and can_lock(self._real):
                    self._locks = Locks(self._real, timeout)
                    undo.callback(self._locks.close, lambda: None)
                    self._locks.open(open_connection)
                else:
                    open_connection()
                self.identity = identify(path)
                self._found = self._find_logs()
                self._note_checkpoint()
            except OSError as error:
                raise sqlite3.OperationalError(error) from error
            undo.pop_all()

    def during(self, work: Callable[[], T], *, writing: bool) -> T:
        if self._locks is None:
            return work()
        value = self._locks.during(work, writing=writing)
        if writing and self._locks.checkpoints() != self._checkpoint[0]:
            with suppress(OSError):
                self._note_checkpoint()
        return value

    @contextmanager
    def locked_for_reader(self) -> Iterator[bool]:
        """Lock for a read by another connection, without waiting. Gives whether that worked."""
        with ExitStack() as stack:
            try:
                if self._locks is not None:
                    locks = Locks(self._real, 0)
                    stack.callback(locks.release)
                    locks.join()
                    locks.begin_read()
                is_safe = self._is_open
            except (OSError, sqlite3.OperationalError):
                is_safe = False
            yield is_safe

    def take_reader(self) -> Any:
        """An idle connection that was kept for `locked_for_reader`, or None. Any thread may ask."""
        try:
            return self._readers.pop()
        except IndexError:
            return None

    def keep_reader(self, reader: Any) -> None:
        """Keep a connection for as long as these locks cover it, and its file is known."""
        self._readers.append(reader)
        if not self._is_open:
            self._close_readers()

    def _close_readers(self) -> None:
        while reader := self.take_reader():
            reader.close()

    def have_changed(self) -> bool:
        """Whether one was deleted, moved, replaced or overwritten. Any thread may ask."""
        try:
            checkpoint, status = self._checkpoint, os.stat(self.path)
            has_changed = (
                (status.st_dev, status.st_ino) != self.identity
                or self._find_logs() != self._found
                or (status.st_mtime_ns != checkpoint[1] and self._has_none_since(checkpoint[0]))
            )
        except OSError:
            has_changed = True
        return has_changed and self._is_open  # Closing them changes them too.

    def _find_logs(self) -> object:
        # On Linux, a stat of the log makes the next commit sync a new time too, at twice the cost.
        log = identify(self._logs[0]) if self._locks is None else self._locks.locate_log()
        return log, identify(self._logs[1])

    def _note_checkpoint(self) -> None:
        progress = b"" if self._locks is None else self._locks.checkpoints()
        self._checkpoint = progress, os.stat(self.path).st_mtime_ns

    def _has_none_since(self, checkpoint: bytes) -> bool:
        """Whether no checkpoint has come since. Any other change to the file is not SQLite's."""
        if checkpoint and self._locks is not None and self._locks.checkpoints() == checkpoint:
            return True
        self._note_checkpoint()
        return False

    def close(self) -> None:
        self._is_open = False
        self._close_readers()
        if self._locks is None:
            self.connection.close()
            return
        try:
            with suppress(OSError, sqlite3.Error):
                self._remove_orphaned_log()
        finally:
            self._locks.close(self.connection.close)

    def _remove_orphaned_log(self) -> None:
        """Remove a moved database's log, which SQLite would apply to the next file of that name."""
        successor = identify(self._real)
        if successor == self.identity or self._find_logs() != self._found:
            return
        if successor is not None and is_in_use(self._real):  # The log may hold its commits by now.
            return
        is_busy, *_ = self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0]
        if not is_busy:
            for log in self._logs:
                os.unlink(log)
