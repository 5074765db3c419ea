"""Locks on a SQLite file that outlast a task's `open()` and `close()` of it. Linux only.

SQLite's locks belong to the process, which loses them all when it closes any descriptor of the
file. These belong to an open file description. Each stands in for some of SQLite's.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sqlite3
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from flowfn._concurrency.forks import in_child
from flowfn._model.typevars import T

# F_OFD_GETLK and F_OFD_SETLK. A Python that was built against an old C library lacks the names.
_GET, _SET = 36, 37


def _request(kind: int, start: int = 0, length: int = 0) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)


# On the database. With SQLite's shared range held, nobody who closes it removes the log.
_CONNECTED = _request(fcntl.F_RDLCK, 0x40000002, 510)
# SQLite's write lock would shut our own connection out, so flowfn takes turns on a spare byte.
# A commit's checkpoint falls within its turn, which rules out SQLite's WAL-reset bug too.
_WRITING = _request(fcntl.F_WRLCK, 0x40000200, 1), _request(fcntl.F_UNLCK, 0x40000200, 1)
_OPENING_OR_CLOSING = _request(fcntl.F_WRLCK, 0x40000201, 1), _request(fcntl.F_UNLCK, 0x40000201, 1)
_DISCONNECTED = _request(fcntl.F_UNLCK, 0x40000002, 510)

# On the log's index. With byte 128 held, nobody who opens the index empties it.
_INDEX_IN_USE = _request(fcntl.F_RDLCK, 128, 1)
# With the first read lock held, no checkpoint changes the database, and so the log is not reset.
_READING = _request(fcntl.F_RDLCK, 123, 1), _request(fcntl.F_UNLCK, 123, 1)

_ALL, _NONE = _request(fcntl.F_WRLCK), _request(fcntl.F_UNLCK)

_POLL_SECONDS = 0.001


class Locks:
    """One connection's locks. One that is not had within `timeout` raises as SQLite's would."""

    def __init__(self, path: str, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._database, self._index, self._log = _borrow(path), -1, -1

    def open(self, connect: Callable[[], T]) -> T:
        def connect_and_join() -> T:
            # SQLite goes first: it locks the database to start a log, and empties a stale index.
            connection = connect()
            self.join()
            self._log = _borrow(f"{self._path}-wal")
            return connection

        return self._holding(self._database, _OPENING_OR_CLOSING, connect_and_join)

    def join(self) -> None:
        """Take the locks of a connection, which must have the log open already."""
        self._take(self._database, _CONNECTED)
        self._index = _borrow(f"{self._path}-shm")
        self._take(self._index, _INDEX_IN_USE)

    def during(self, work: Callable[[], T], *, writing: bool) -> T:
        if writing:
            return self._holding(self._database, _WRITING, work)
        return self._holding(self._index, _READING, work)

    def begin_read(self) -> None:
        """Take the lock for a read, until `release`."""
        self._take(self._index, _READING[0])

    def close(self, disconnect: Callable[[], object]) -> None:
        """Disconnect. The caller keeps forks out, as no child may inherit a closing descriptor."""
        try:
            with suppress(sqlite3.OperationalError):  # Then we are not the last to close.
                self._take(self._database, _OPENING_OR_CLOSING[0])
                fcntl.fcntl(self._database, _SET, _DISCONNECTED)
                if self._index in _files:  # A newer SQLite keeps a log whose index is locked.
                    fcntl.fcntl(self._index, _SET, _NONE)
            disconnect()
        finally:
            self.release()
        _close_unused()

    def release(self) -> None:
        descriptors = {self._database, self._index, self._log}
        self._database = self._index = self._log = -1
        for descriptor in descriptors & _files.keys():
            fcntl.fcntl(descriptor, _SET, _NONE)
            _idle[descriptor] = True

    def locate_log(self) -> object:
        """A value that changes when the log is deleted or moved."""
        try:
            return os.readlink(f"/proc/self/fd/{self._log}")
        except OSError:
            return os.stat(f"{self._path}-wal").st_ino

    def checkpoints(self) -> bytes:
        """The log's salt, and how much of the log is in the database. Empty amid a checkpoint."""
        header = os.pread(self._index, 132, 0)
        return header[32:40] + header[96:100] if header[96:100] == header[128:132] else b""

    def _holding(self, descriptor: int, lock: tuple[bytes, bytes], work: Callable[[], T]) -> T:
        try:
            self._take(descriptor, lock[0])
            return work()
        finally:
            fcntl.fcntl(descriptor, _SET, lock[1])

    def _take(self, descriptor: int, request: bytes) -> None:
        waited = 0.0
        while not _try(descriptor, request):
            if waited >= self._timeout:
                raise sqlite3.OperationalError("database is locked")
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS


def can_lock(path: str) -> bool:
    """Whether these locks work. Some sandboxes that stand in for Linux do not know them."""
    try:
        is_in_use(path)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def is_in_use(path: str) -> bool:
    """Whether any connection has a lock on this file."""
    descriptor = _borrow(path)
    try:
        found = fcntl.fcntl(descriptor, _GET, _ALL)
        return bool(struct.unpack_from("h", found)[0] != fcntl.F_UNLCK)
    finally:
        _idle[descriptor] = True


def _try(descriptor: int, request: bytes) -> bool:
    try:
        fcntl.fcntl(descriptor, _SET, request)
    except (BlockingIOError, PermissionError):
        return False
    return True


# Closing one of these would drop the locks of the application's own connections. So it waits, to
# be used again, until nobody has a lock on its file. There is no mutex, as finalizers come here.
_files: dict[int, os.stat_result] = {}
_idle: dict[int, bool] = {}


def _borrow(path: str) -> int:
    wanted = os.stat(path)
    for descriptor, status in _files.copy().items():
        if os.path.samestat(status, wanted) and _idle.pop(descriptor, False):
            if _files[descriptor] is status:
                return descriptor
            _idle[descriptor] = True  # Another thread has closed it, and its number was reused.
    descriptor = os.open(path, os.O_RDWR)
    _files[descriptor] = os.fstat(descriptor)
    return descriptor


def _close_unused() -> None:
    for descriptor in _idle.copy():
        if _idle.pop(descriptor, False):
            if _try(descriptor, _ALL):
                del _files[descriptor]
                os.close(descriptor)
            else:
                _idle[descriptor] = True


def _forget() -> None:
    """Close a child's copies, which would keep its parent's locks alive after its death."""
    _idle.clear()
    while _files:
        os.close(_files.popitem()[0])


in_child(_forget)
