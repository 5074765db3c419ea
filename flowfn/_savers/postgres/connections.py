"""Where connections come from: a few of flowfn's own, or the application's pool."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.pq import TransactionStatus

from flowfn._concurrency.forks import ForkAware
from flowfn._model.errors import StorageError
from flowfn._model.typevars import T
from flowfn._savers.postgres.address import Address
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool


READERS = 4
_SHORTEST_WAIT = 0.1  # With none at all, a pool does not even lend an idle connection.


def _is_idle(raw: psycopg.Connection[Any]) -> bool:
    """False if it is broken, or a Ctrl-C has left it in a transaction or a pipeline."""
    pgconn = raw.pgconn
    return pgconn.transaction_status == TransactionStatus.IDLE and not pgconn.pipeline_status


@dataclass(slots=True)
class Session:
    """A connection in autocommit mode."""

    raw: psycopg.Connection[Any]
    is_own: bool
    tables: Tables | None = None
    """The driver makes these when it first gets the session."""


class Connections(ABC, ForkAware):
    """A source of connections. Neither kind starts a thread."""

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self._opened: set[psycopg.Connection[Any]] = set()
        super().__init__()

    @abstractmethod
    def lend(self, work: Callable[[Session], T], *, writing: bool) -> T: ...

    @abstractmethod
    def address(self) -> Address: ...

    def open(self) -> psycopg.Connection[Any]:
        """Open a connection outside any pool, which the caller must `discard`."""
        raw = self.address().connect()
        self._opened.add(raw)
        return raw

    def discard(self, raw: psycopg.Connection[Any]) -> None:
        self._opened.discard(raw)
        raw.close()

    def close(self) -> None:
        """Close those that are flowfn's own, and idle."""

    def discard_all(self) -> None:
        """Close all, once none is in use. A Ctrl-C may have kept one from being given back."""
        for raw in list(self._opened):
            self.discard(raw)

    def after_fork(self, *, in_child: bool) -> None:
        # The child must neither say goodbye on its parent's sockets, nor keep them open.
        for raw in list(self._opened) if in_child else ():
            with suppress(psycopg.Error), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), raw.fileno())
            self.discard(raw)


class OwnConnections(Connections):
    """flowfn's own connections: one for the writer and up to `READERS` more, opened on demand."""

    def __init__(self, address: Address, schema: str) -> None:
        self._address = address
        self._reset()
        super().__init__(schema)

    def _reset(self) -> None:
        # The writer keeps to the right end and readers to the left, as each prepares other queries.
        self._idle: deque[Session] = deque()
        self._readers = threading.Semaphore(READERS)

    def address(self) -> Address:
        return self._address

    def lend(self, work: Callable[[Session], T], *, writing: bool) -> T:
        if writing:  # A saver has one writer at a time.
            return self._lend(work, writing)
        with self._readers:
            return self._lend(work, writing)

    def _lend(self, work: Callable[[Session], T], writing: bool) -> T:
        session = self._take_idle(writing) or self._new_session()
        try:
            return work(session)
        finally:
            # A standby is not kept even for reads: it may follow a primary that is gone.
            raw = session.raw
            if _is_idle(raw) and not self._address.is_unwanted_standby(raw):
                (self._idle.append if writing else self._idle.appendleft)(session)
            else:
                self.discard(raw)

    def _new_session(self) -> Session:
        raw = self.open()
        raw.prepare_threshold = 1  # Planning takes several times as long as most statements.
        return Session(raw, is_own=True)

    def _take_idle(self, writing: bool = True) -> Session | None:
        try:
            return self._idle.pop() if writing else self._idle.popleft()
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
    """The application's pool. A connection is borrowed for one transaction, and left as it came."""

    def __init__(self, pool: ConnectionPool[Any], schema: str, timeout: float) -> None:
        self._pool, self._timeout, self._is_the_parents = pool, timeout, False
        super().__init__(schema)

    def address(self) -> Address:
        return self.lend(lambda session: Address.of(session.raw), writing=False)

    def lend(self, work: Callable[[Session], T], *, writing: bool) -> T:
        if self._is_the_parents or self._pool.closed:
            why = "was opened before this process forked" if self._is_the_parents else "is closed"
            raise StorageError(
                f"The checkpointer's pool {why}. Open the pool in the process that uses it, or "
                "give PostgresSaver a URL."
            )
        raw = self._pool.getconn(max(self._timeout, _SHORTEST_WAIT))
        autocommit = raw.autocommit
        try:
            raw.autocommit = True
            return work(Session(raw, is_own=False))
        finally:
            try:
                if _is_idle(raw):
                    raw.autocommit = autocommit
            finally:  # Even after a Ctrl-C, the pool gets it back, and replaces one that is closed.
                if not _is_idle(raw) or raw.autocommit != autocommit:
                    raw.close()
                self._pool.putconn(raw)

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        self._is_the_parents |= in_child and not self._pool.closed
