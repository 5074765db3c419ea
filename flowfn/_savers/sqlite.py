"""The SQLite driver."""

from __future__ import annotations

import os
import sqlite3
import weakref
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import Any

from flowfn._concurrency import locks
from flowfn._concurrency.forks import ForkAware
from flowfn._concurrency.signal import run_now
from flowfn._model.errors import StorageError
from flowfn._model.typevars import T
from flowfn._savers.migration import migrate, version_of
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.schema import REFUSAL, Dialect
from flowfn._savers.sqlite_files import Files, Identity, identify
from flowfn._savers.tables import Tables

SQLITE = Dialect(
    serial_key="INTEGER PRIMARY KEY AUTOINCREMENT",
    integer_key="INTEGER PRIMARY KEY",
    blob="BLOB",
    real="REAL",
    has_meta="SELECT 1 FROM sqlite_master WHERE name = 'flowfn_meta'",
    refuse=f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END",
    stamp_item="BEGIN UPDATE flowfn_meta SET item_stamp = item_stamp + 1; "
    "DELETE FROM flowfn_item_stamps WHERE item = NEW.id; "
    "INSERT INTO flowfn_item_stamps SELECT NEW.id, item_stamp FROM flowfn_meta; END",
    unstamp_item="BEGIN DELETE FROM flowfn_item_stamps WHERE item = OLD.id; END",
    item_mark="SELECT schema_version, ':' || (item_stamp + 1) || ':' "
    "FROM flowfn_meta, pragma_schema_version",
)

# SQLite's own wait for a lock backs off far, and Ctrl-C cannot reach it. So it is kept short, and
# the saver's retries do the rest.
BUSY_SECONDS = 0.05

# Syncing a file that has grown takes about twice as long. So the write-ahead log is kept short,
# and is overwritten in place after these pages, not after SQLite's default of 1,000.
_LOG_PAGES = 128


class _Connection:
    dialect = SQLITE

    def __init__(self, raw: sqlite3.Connection) -> None:
        self._execute = raw.execute

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        return self._execute(sql, parameters).fetchall()

    async def change(self, sql: str, parameters: Any = ()) -> int:
        return self._execute(sql, parameters).rowcount


class LazyConnection(ForkAware):
    """A connection that opens on demand, and that one thread uses at a time."""

    def __init__(self, open_raw: Callable[[], sqlite3.Connection], path: str | None = None) -> None:
        self._open_raw, self._path = open_raw, path
        self.lock = locks.RLock()
        self._open: tuple[sqlite3.Connection, Tables] | None = None
        self.files: Files | None = None
        super().__init__()

    def ready(self) -> Tables:
        """The tables, on an open connection in no transaction. The caller holds `lock`."""
        if self._open is None:
            if self._path is None:
                raw = self._open_raw()
            else:
                self.files = Files(self._path, self._open_raw, BUSY_SECONDS)
                raw = self.files.connection
            self._open = raw, Tables(_Connection(raw))
        if self._open[0].in_transaction:  # A Ctrl-C cut a rollback short.
            self._open[0].rollback()
        return self._open[1]

    def close(self) -> None:
        with self.lock:
            opened, files, self._open, self.files = self._open, self.files, None, None
            if files is not None:
                files.close()
            elif opened is not None:
                opened[0].close()

    def before_fork(self) -> None:
        # A child would inherit SQLite's belief that it holds the file's locks, but not the locks.
        self.lock.acquire()
        if self._path is not None:
            self.close()

    def after_fork(self, *, in_child: bool) -> None:
        self.lock.release()


class Sqlite(Saver):
    faults = sqlite3.Error

    def __init__(
        self, description: str, timeout: float, writer: LazyConnection, reader: LazyConnection
    ) -> None:
        super().__init__(description, timeout)
        self._writer, self._reader = writer, reader
        weakref.finalize(self, reader.close)
        weakref.finalize(self, writer.close)

    def begin_write(self) -> str:
        return "BEGIN IMMEDIATE"

    def is_transient(self, fault: Exception) -> bool:
        return isinstance(fault, sqlite3.OperationalError) and "lock" in str(fault)


class SqliteFile(Sqlite):
    def __init__(self, path: str, *, fsync: bool, timeout: float) -> None:
        self.path = path
        description = f"The checkpointer {path!r}"
        connect = partial(open_database, path, description, fsync=fsync)
        writer = LazyConnection(connect, path)
        reader = LazyConnection(partial(connect, only_reads=True), path)
        super().__init__(description, timeout, writer=writer, reader=reader)
        self._identity: Identity = None  # It outlasts the connections, which a fork closes.
        self._is_lost = False
        self.openings = 0  # It grows whenever reads may have come to another file.

    def use(self, work: Transaction[T], *, writing: bool) -> T:
        if self._has_lost_file():
            if self.leases:  # They must not go on in a file that lacks their earlier steps.
                raise StorageError(
                    f"{self.description}, or its -wal or -shm file, was deleted, moved or replaced "
                    "while a run was using it, so the run is not saved. Keep these files where "
                    "nothing removes or restores them, and run the thread again."
                )
            self.close()
            self._identity, self._is_lost = None, False
        connection = self._writer if writing else self._reader
        with connection.lock:
            if connection.files is None:
                self._is_migrated = False  # The file may have been replaced while it was closed.
                self.openings += not writing
                if not writing and is_read_only(self.path):
                    return _read_untouched(self.path, self.description, work)
                _check_path(self.path, self.description)
            try:
                tables = connection.ready()
            except _NotInWalMode:
                tables = None
            if tables is None:
                return _read_without_wal(self.path, work)
            assert connection.files is not None
            self._identity = self._identity or connection.files.identity
            run = partial(self._run, work, tables, writing)
            return connection.files.during(run, writing=writing)

    def _run(self, work: Transaction[T], tables: Tables, writing: bool) -> T:
        if writing and not self._is_migrated:
            alter = partial(migrate, where=self.description)
            run_now(self._migrate(self.begin_write(), alter, tables))
        return run_now(work(tables))

    def _has_lost_file(self) -> bool:
        files = self._writer.files or self._reader.files
        if files.have_changed() if files else self._identity not in (None, identify(self.path)):
            self._is_lost = True
        return self._is_lost

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def listen(self, wake: Callable[[], object]) -> AbstractContextManager[None]:
        from flowfn._savers.sqlite_listener import listening

        return listening(self._writer, wake)

    def erase_deleted(self) -> None:
        async def empty_log(tables: Tables) -> None:
            if (await tables.rows("PRAGMA wal_checkpoint(TRUNCATE)"))[0][0]:
                raise sqlite3.OperationalError("its log is locked by a reader")

        for work in (lambda tables: tables.rows("VACUUM")), empty_log:
            self._with_retries(partial(self.use, work, writing=True), "compacted")

    def read_on_asyncio(self, transaction: Transaction[T]) -> Coroutine[Any, Any, T] | None:
        files = self._writer.files or self._reader.files
        if not self._is_migrated or files is None or self._has_lost_file():
            return None  # The blocking driver checks the file and its format, and makes its tables.
        from flowfn._savers.sqlite_asyncio import read

        return read(self, files, transaction)


def _check_path(path: str, description: str) -> None:
    folder = os.path.dirname(path)
    if os.path.isdir(path):
        example = os.path.join(path, "runs.db")
        raise StorageError(f"{description} is a folder. Name a file in it, such as {example!r}.")
    try:
        if not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            # Only a new file is opened here: closing any descriptor of one that is in use would
            # drop the locks that this process holds on it.
            with _creating, suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        with _creating:
            status = os.stat(path)
    except OSError as error:
        raise StorageError(
            f"{description} cannot be created: {error.strerror}. Choose a path in a folder "
            "that you may write to."
        ) from error
    if status.st_size == 1:  # SQLite would take it for empty, and overwrite it.
        raise _no_database(description)
    if is_read_only(path):
        raise _read_only(description)


def is_read_only(path: str) -> bool:
    """Whether there is a file that this process may not write, or not write beside."""
    if not os.path.isfile(path):
        return False
    may_write = os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)
    return not (may_write and os.stat(path).st_mode & 0o222)


def _read_untouched(path: str, description: str, work: Transaction[T]) -> T:
    """Read a read-only file, and leave no log beside it that its owner could not write to.

    Without a log, nobody has the file open. SQLite makes none for an immutable file, but then
    takes no locks and sees no later change. So each read has its own connection, and is checked.
    """
    from pathlib import Path

    modified, had_log = os.stat(path).st_mtime_ns, os.path.exists(f"{os.path.realpath(path)}-wal")
    uri = f"{Path(path).as_uri()}?{'mode=ro' if had_log else 'immutable=1'}"
    try:
        with closing(sqlite3.connect(uri, timeout=0, isolation_level=None, uri=True)) as raw:
            tables = Tables(_Connection(raw))
            if run_now(version_of(tables, description)) is None:
                raise _read_only(description)
            return run_now(work(tables))
    finally:
        if not had_log and os.stat(path).st_mtime_ns != modified:
            # What was read may be torn. As with any fault about a lock, the saver tries again.
            raise sqlite3.OperationalError("it changed while it was read without a lock")


class _NotInWalMode(Exception):
    """The file has a rollback journal, as a backup may. Only a write changes that."""


def _read_without_wal(path: str, work: Transaction[T]) -> T:
    """Each read has its own connection, as one that is kept needs the locks of `Files`."""
    with closing(sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)) as raw:
        return run_now(work(Tables(_Connection(raw))))


def _read_only(description: str) -> StorageError:
    return StorageError(
        f"{description} is read-only, or its folder is. Allow writing to both, or choose another "
        "path."
    )


def _no_database(description: str) -> StorageError:
    return StorageError(
        f"{description} is not a SQLite database, and was left as it is. Choose another path."
    )


_creating = locks.Lock()


def open_database(
    path: str, description: str, *, fsync: bool, only_reads: bool = False
) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < (3, 35):
        raise StorageError(f"flowfn needs SQLite 3.35 or later, not {sqlite3.sqlite_version}.")
    raw = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        run_now(_prepare(_Connection(raw), description, fsync, only_reads))
    except BaseException as error:
        raw.close()
        if "not a database" in str(error):
            raise _no_database(description) from None
        raise
    return raw


async def _prepare(
    connection: _Connection, description: str, fsync: bool, only_reads: bool
) -> None:
    is_new = await version_of(connection, description) is None
    if only_reads and not is_new and await connection.rows("PRAGMA journal_mode") != [("wal",)]:
        raise _NotInWalMode
    await connection.rows("PRAGMA journal_mode = WAL")
    await connection.rows(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
    await connection.rows(f"PRAGMA fullfsync = {int(fsync)}")  # macOS needs it to mean it.
    await connection.rows(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
    if is_new:
        await connection.change("BEGIN IMMEDIATE")
        await migrate(connection, description)
        await connection.change("COMMIT")
    else:
        await connection.rows(SQLITE.has_meta)  # A new log's files appear at the first read.
