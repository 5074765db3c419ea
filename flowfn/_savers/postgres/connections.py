"""Where connections come from: a few of flowfn's own, or the application's pool."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from flowfn._concurrency.forks import ForkAware
from flowfn._model.errors import LimitExceeded, StorageError
from flowfn._savers.postgres.address import Address
from flowfn._savers.postgres.dialect import dialect_of, translate

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool

READERS = 4
_SHORTEST_WAIT = 0.1  # With none at all, a pool does not even lend an idle connection.


class Session:
    """A `Connection` of the saver's, on one of psycopg's that is in autocommit mode."""

    may_prepare = False
    is_new = False
    """It is flowfn's own, and has yet to get its settings."""

    def __init__(self, raw: psycopg.Connection[Any], schema: str) -> None:
        self.raw, self.dialect, self._schema = raw, dialect_of(schema), schema
        self._cursor = psycopg.RawCursor(raw, row_factory=tuple_row)

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        self._execute(sql, parameters, binary=True)
        return self._cursor.fetchall()

    async def change(self, sql: str, parameters: Any = ()) -> int:
        # In text mode, SQL without parameters may be several statements in one round trip.
        self._execute(sql, parameters, binary=False)
        return self._cursor.rowcount

    def _execute(self, sql: str, parameters: Any, *, binary: bool) -> None:
        # PostgreSQL's text cannot hold a NUL. Ids have none, and values are bytes.
        values = [x.replace("\0", "\u2400") if isinstance(x, str) else x for x in parameters]
        prepare = None if values and self.may_prepare else False
        try:
            query = translate(sql, self._schema)
            self._cursor.execute(query, values or None, prepare=prepare, binary=binary)
        except psycopg.errors.ProgramLimitExceeded as error:
            # It is one writer's own doing, and must not fail those who share its commit.
            raise LimitExceeded(
                f"PostgreSQL cannot hold this: {error.diag.message_primary}. Keep a namespace with "
                "its key, and a thread id with a message's id, under 2,600 bytes."
            ) from error

    def is_reusable(self) -> bool:
        return self.raw.pgconn.transaction_status == TransactionStatus.IDLE


class Connections(ABC, ForkAware):
    """Neither kind starts a thread."""

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self._opened: set[psycopg.Connection[Any]] = set()
        super().__init__()

    @abstractmethod
    def lend(self, *, writing: bool) -> AbstractContextManager[Session]: ...

    @abstractmethod
    def address(self) -> Address: ...

    def open(self) -> psycopg.Connection[Any]:
        """One outside any pool, which the caller must `discard`."""
        raw = self.address().connect()
        self._opened.add(raw)
        return raw

    def discard(self, raw: psycopg.Connection[Any]) -> None:
        self._opened.discard(raw)
        raw.close()

    def close(self) -> None:
        """Close those that are flowfn's own, and idle."""

    def after_fork(self, *, in_child: bool) -> None:
        # The child must neither say goodbye on its parent's sockets, nor keep them open.
        for raw in list(self._opened) if in_child else ():
            with suppress(psycopg.Error), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), raw.fileno())
            self.discard(raw)


class OwnConnections(Connections):
    """One for the writer and up to `READERS` more, opened on demand."""

    def __init__(self, address: Address, schema: str) -> None:
        self._address = address
        self._reset()
        super().__init__(schema)

    def _reset(self) -> None:
        self._idle: list[Session] = []
        self._readers = threading.Semaphore(READERS)

    def address(self) -> Address:
        return self._address

    @contextmanager
    def lend(self, *, writing: bool) -> Iterator[Session]:
        with nullcontext() if writing else self._readers:  # A saver has one writer at a time.
            if (session := self._take_idle()) is None:
                session = Session(self.open(), self.schema)
                session.is_new = True
            try:
                yield session
            finally:
                if session.is_reusable():
                    self._idle.append(session)
                else:
                    self.discard(session.raw)

    def _take_idle(self) -> Session | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def close(self) -> None:
        while session := self._take_idle():
            self.discard(session.raw)

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        if in_child:
            self._reset()


class PoolConnections(Connections):
    """Each is borrowed for one transaction, and goes back as it came."""

    def __init__(self, pool: ConnectionPool[Any], schema: str, patience: float) -> None:
        self._pool, self._patience, self._is_the_parents = pool, patience, False
        super().__init__(schema)

    def address(self) -> Address:
        with self.lend(writing=False) as session:
            return Address.of(session.raw)

    @contextmanager
    def lend(self, *, writing: bool) -> Iterator[Session]:
        if self._is_the_parents or self._pool.closed:
            why = "was opened before this process forked" if self._is_the_parents else "is closed"
            raise StorageError(
                f"The checkpointer's pool {why}. Open the pool in the process that uses it, or "
                "give PostgresSaver a URL."
            )
        raw = self._pool.getconn(max(self._patience, _SHORTEST_WAIT))
        autocommit = raw.autocommit
        try:
            raw.autocommit = True
            yield Session(raw, self.schema)
        finally:
            try:
                raw.autocommit = autocommit
            except psycopg.Error:  # It is broken, or Ctrl-C left it in a transaction.
                raw.close()
            self._pool.putconn(raw)

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        self._is_the_parents |= in_child and not self._pool.closed
