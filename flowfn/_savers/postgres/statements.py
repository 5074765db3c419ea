"""Run the saver's SQL on a connection of psycopg's that is in autocommit mode."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import errors
from psycopg.adapt import Dumper
from psycopg.pq import Format
from psycopg.rows import tuple_row

from flowfn._model.errors import LimitExceeded
from flowfn._savers.postgres.dialect import dialect_of, translate
from flowfn._savers.schema import Untyped

# The server hangs up on a message of 1 GiB, which would pass for a fault worth retrying.
_MOST_BYTES = 2**30 - 2**20
# Unless it may block, libpq moves all that is left after each piece it sends: quadratic time.
_MOST_WITHOUT_BLOCKING = 4 * 2**20
_NUL_SIGN = "\u2400"  # PostgreSQL's text cannot hold a NUL. Ids have none, and values are bytes.


def storable(parameters: Any) -> list[Any]:
    return [x.replace("\0", _NUL_SIGN) if isinstance(x, str) else x for x in parameters]


def _send(raw: psycopg.Connection[Any], parameters: Any, send: Callable[[], object]) -> None:
    size = sum([len(each) for each in parameters if type(each) is bytes])
    if size > _MOST_BYTES:
        raise LimitExceeded(
            f"PostgreSQL cannot hold {size:,} bytes in one row, whatever max_value_bytes= allows. "
            "Store the data elsewhere, and pass its path or key."
        )
    if size <= _MOST_WITHOUT_BLOCKING:
        send()
        return
    try:
        raw.pgconn.nonblocking = 0
        send()
    finally:
        with suppress(psycopg.OperationalError):  # The connection is lost.
            raw.pgconn.nonblocking = 1


class _AsItIs(Dumper):
    format = Format.BINARY

    def dump(self, obj: Untyped) -> bytes:
        return bytes(obj)


class Statements:
    """A `Connection` of the saver's. It suits any pool, and any pooler if it may not prepare."""

    def __init__(self, raw: psycopg.Connection[Any], schema: str, *, may_prepare: bool) -> None:
        self.dialect = dialect_of(schema)
        self._raw, self._schema, self._may_prepare = raw, schema, may_prepare
        self._owes_notice = False
        self._cursor = psycopg.RawCursor(raw, row_factory=tuple_row)
        self._cursor.adapters.register_dumper(Untyped, _AsItIs)

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        self._execute(sql, parameters, binary=True)
        return self._cursor.fetchall()

    async def change(self, sql: str, parameters: Any = ()) -> int:
        # The server lets one transaction with a NOTIFY commit at a time, flush and all. On its own
        # right after the commit, a NOTIFY needs no flush, and no round trip either.
        if sql == self.dialect.notify:
            self._owes_notice = True
            return 0
        if self._owes_notice and sql in ("COMMIT", "ROLLBACK"):
            self._owes_notice = False
            sql = f"{sql}; {self.dialect.notify}" if sql == "COMMIT" else sql
        # In text mode, SQL without parameters may be several statements in one round trip.
        self._execute(sql, parameters, binary=False)
        return self._cursor.rowcount

    def _execute(self, sql: str, parameters: Any, *, binary: bool) -> None:
        values = storable(parameters)
        prepare = None if values and self._may_prepare else False
        query = translate(sql, self._schema)
        send = partial(self._cursor.execute, query, values or None, prepare=prepare, binary=binary)
        try:
            _send(self._raw, parameters, send)
        except errors.ProgramLimitExceeded as error:  # It must not fail those who share its commit.
            raise LimitExceeded(
                f"PostgreSQL cannot hold this: {error.diag.message_primary}. Keep a namespace with "
                "its key, and a thread id with a message's id, under 2,600 bytes."
            ) from error
        except BaseException:
            # On Python 3.14, a Ctrl-C can leave psycopg's lock held. Nobody else has this one.
            if self._raw.lock.locked():
                self._raw.lock.release()
            raise
