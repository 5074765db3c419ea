"""Send several statements to PostgreSQL in one round trip, and prepare those that recur.

This uses psycopg's binding of libpq. A cursor would take several times the CPU for each statement.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
from psycopg import errors
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

_MOST_PREPARED = 100
_MOST_COUNTED = 1000
_NAMES = b"SELECT name FROM pg_catalog.pg_prepared_statements"
_FAILED, _SYNC = ExecStatus.FATAL_ERROR, ExecStatus.PIPELINE_SYNC

_Key = tuple[bytes, tuple[int, ...]]


class Request(NamedTuple):
    """A statement and its parameters, as libpq takes them."""

    query: bytes
    values: Sequence[Any]
    types: tuple[int, ...]
    formats: Sequence[Format] | None
    name: bytes | None
    """What it is prepared as."""


class Prepared:
    """The statements that flowfn has prepared on one connection. It outlasts a pool's loan."""

    def __init__(self, threshold: int) -> None:
        self._threshold = threshold
        self._uses: Counter[_Key] = Counter()
        self._names: dict[_Key, bytes] = {}  # The one that was used longest ago comes first.

    @staticmethod
    def on(raw: psycopg.Connection[Any]) -> Prepared | None:
        """None if the connection's owner has told psycopg to prepare nothing."""
        if (threshold := raw.prepare_threshold) is None:
            return None
        return _prepared.get(raw) or _prepared.setdefault(raw, Prepared(threshold))

    def name_for(self, raw: psycopg.Connection[Any], key: _Key) -> bytes | None:
        """Note a use of a query with these types, and prepare it if it has had enough."""
        if (name := self._names.pop(key, None)) is None:
            if len(self._uses) > _MOST_COUNTED:
                self._uses.clear()
            self._uses[key] += 1
            if self._uses[key] <= self._threshold:
                return None
            del self._uses[key]
            if len(self._names) >= _MOST_PREPARED:
                run_script(raw, b"DEALLOCATE " + self._names.pop(next(iter(self._names))))
            name = b"flowfn_" + os.urandom(8).hex().encode()
            raw.pgconn.send_prepare(name, *key)
            raw.wait(_last_reply(raw))
        self._names[key] = name
        return name

    def forget(self, raw: psycopg.Connection[Any]) -> None:
        """Deallocate them all, on a connection that is in no transaction."""
        names, self._names = set(self._names.values()), {}
        found = run_script(raw, _NAMES)
        left = names & {found.get_value(row, 0) for row in range(found.ntuples)}
        if left != names:  # A pool's other users have deallocated some, and may do so often.
            self._threshold = 2 * self._threshold + 1
        run_script(raw, b"".join([b"DEALLOCATE %s;" % name for name in left]))


def is_outdated(fault: psycopg.Error) -> bool:
    """Whether a prepared statement is gone, or a table that it reads has other types by now."""
    if isinstance(fault, errors.FeatureNotSupported):
        return fault.diag.source_function == "RevalidateCachedQuery"  # Its text is translated.
    return isinstance(fault, errors.InvalidSqlStatementName)


_prepared: WeakKeyDictionary[psycopg.Connection[Any], Prepared] = WeakKeyDictionary()


def run_script(raw: psycopg.Connection[Any], script: bytes) -> PGresult:
    """Run SQL without parameters, which may be several statements. It returns the last reply."""
    raw.pgconn.send_query(script)
    return raw.wait(_last_reply(raw))


def run_together(raw: psycopg.Connection[Any], requests: Sequence[Request]) -> PGresult:
    """Run statements until one fails. It returns the last reply, whose rows are binary.

    Only several need a pipeline, which libpq has since version 14.
    """
    pgconn = raw.pgconn
    if len(requests) == 1:
        _send(pgconn, requests[0])
        return raw.wait(_last_reply(raw))
    try:
        pgconn.enter_pipeline_mode()
        for request in requests:
            _send(pgconn, request)
        pgconn.pipeline_sync()
        return raw.wait(_last_reply(raw))
    finally:
        with suppress(psycopg.OperationalError):  # It is lost or busy, and so is not used again.
            pgconn.exit_pipeline_mode()


def _send(pgconn: PGconn, request: Request) -> None:
    query, values, types, formats, name = request
    if name is None:
        pgconn.send_query_params(query, values, types, formats, Format.BINARY)
    else:
        pgconn.send_query_prepared(name, values, formats, Format.BINARY)


def _last_reply(raw: psycopg.Connection[Any]) -> Generator[Wait, int, PGresult]:
    """Read all replies, and raise the first error. `raw.wait` drives it, and heeds a Ctrl-C."""
    replies: list[PGresult] = []
    try:
        yield from _exchange(raw.pgconn, replies)
    except psycopg.OperationalError:
        # A server that hangs up may have said why. An error with no state is libpq's own.
        if not any(reply.error_field(DiagnosticField.SQLSTATE) for reply in replies):
            raise
    for reply in replies:
        if reply.status == _FAILED:
            raise errors.error_from_result(reply, raw.info.encoding)
    return replies[-1]


def _exchange(pgconn: PGconn, replies: list[PGresult]) -> Generator[Wait, int, None]:
    while pgconn.flush():
        if (yield Wait.RW) & Wait.R:  # The server may not read on until its replies are taken.
            pgconn.consume_input()
    while True:
        while pgconn.is_busy():
            if (yield Wait.R):
                pgconn.consume_input()
        if (reply := pgconn.get_result()) is not None:
            if reply.status == _SYNC:
                return
            replies.append(reply)
        elif pgconn.status == ConnStatus.BAD:
            raise psycopg.OperationalError("the connection is lost")
        elif not pgconn.pipeline_status:  # In a pipeline, this ends only one statement's replies.
            return
