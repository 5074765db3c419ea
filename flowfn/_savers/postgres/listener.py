"""Wake a worker when any process queues a run. Its polling finds what this misses."""

from __future__ import annotations

import selectors
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from flowfn._model.errors import StorageError
from flowfn._model.log import log
from flowfn._savers.postgres.address import is_read_only
from flowfn._savers.postgres.connections import Connections
from flowfn._savers.postgres.dialect import channel

_RETRY_SECONDS = 1.0
_LONGEST_JOIN = 2.0


def is_direct(raw: psycopg.Connection[Any]) -> bool:
    """Whether no pooler is in between. A pooler makes up the process id that it announces."""
    query = "SELECT 1 WHERE pg_backend_pid() = $1"
    cursor = psycopg.RawCursor(raw).execute(query, [raw.info.backend_pid], prepare=False)
    return bool(cursor.rowcount)


@contextmanager
def listening(connections: Connections, wake: Callable[[], object]) -> Iterator[None]:
    stop, stopped = socket.socketpair()
    thread = threading.Thread(
        target=_keep_listening, args=[connections, wake, stopped], name="flowfn", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        with stop, suppress(OSError):  # Closing is not enough if a forked child has a copy.
            stop.shutdown(socket.SHUT_RDWR)
        thread.join(_LONGEST_JOIN)


def _keep_listening(
    connections: Connections, wake: Callable[[], object], stopped: socket.socket
) -> None:
    with stopped:
        while True:
            try:
                return _listen(connections, wake, stopped)
            except (psycopg.Error, StorageError) as fault:
                log.debug("The worker only polls, until it can listen again: %s", fault)
            if _wait(stopped, timeout=_RETRY_SECONDS):
                return None


def _listen(connections: Connections, wake: Callable[[], object], stopped: socket.socket) -> None:
    raw = connections.open()
    try:
        if not is_direct(raw):  # LISTEN would stay behind on a connection that others share.
            return
        if is_read_only(raw):
            raise StorageError("The server is read-only.")
        raw.execute(f"LISTEN {channel(connections.schema)}")
        wake()  # For what came while nobody listened.
        while not _wait(stopped, raw.fileno()):
            raw.pgconn.consume_input()
            while raw.pgconn.notifies():
                wake()
    finally:
        connections.discard(raw)


def _wait(stopped: socket.socket, *others: int, timeout: float | None = None) -> bool:
    """Wait until there is something to read. True if it is time to stop."""
    with selectors.DefaultSelector() as selector:
        for each in (stopped.fileno(), *others):
            selector.register(each, selectors.EVENT_READ)
        return any(key.fd == stopped.fileno() for key, _ in selector.select(timeout))
