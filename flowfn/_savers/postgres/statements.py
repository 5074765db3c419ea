"""Run the saver's SQL on a connection of psycopg's that is in autocommit mode."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import errors, generators
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row

from flowfn._model.errors import LimitExceeded
from flowfn._savers.postgres.dialect import dialect_of, translate

_MOST_PREPARED = 200
# The server hangs up on a message of 1 GiB, which would pass for a fault worth retrying.
_MOST_BYTES = 2**30 - 2**20
# Unless it may block, libpq moves all that is left after each piece it sends: quadratic time.
_MOST_WITHOUT_BLOCKING = 4 * 2**20
_FAILED = ExecStatus.FATAL_ERROR
_NUL_SIGN = "\u2400"  # PostgreSQL's text cannot hold a NUL. Ids have none, and values are bytes.

Encoder = Callable[[Any], bytes] | None
_Prepared = tuple[bytes, list[Encoder], list[int]]  # Its name, and its parameters' forms.

_ENCODERS: dict[int, Encoder] = {
    psycopg.postgres.types[name].oid: encode
    for name, encode in {
        "int8": struct.Struct(">q").pack,
        "float8": struct.Struct(">d").pack,
        "text": lambda text: text.replace("\0", _NUL_SIGN).encode(),
        "bytea": None,
    }.items()
}


def storable(parameters: Any) -> list[Any]:
    return [x.replace("\0", _NUL_SIGN) if isinstance(x, str) else x for x in parameters]


def _too_large(error: psycopg.Error) -> LimitExceeded:
    """The error for a row that is too large, which must not fail those who share its commit."""
    return LimitExceeded(
        f"PostgreSQL cannot hold this: {error.diag.message_primary}. Keep a namespace with its "
        "key, and a thread id with a message's id, under 2,600 bytes."
    )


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


class Statements:
    """A `Connection` of the saver's. It suits any pool, and any pooler if it may not prepare."""

    def __init__(self, raw: psycopg.Connection[Any], schema: str, *, may_prepare: bool) -> None:
        self.dialect = dialect_of(schema)
        self._raw, self._schema, self._may_prepare = raw, schema, may_prepare
        self._cursor = psycopg.RawCursor(raw, row_factory=tuple_row)

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        self._execute(sql, parameters, binary=True)
        return self._cursor.fetchall()

    async def change(self, sql: str, parameters: Any = ()) -> int:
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
        except errors.ProgramLimitExceeded as error:
            raise _too_large(error) from error


class OwnStatements(Statements):
    """A `Connection` that sends changes straight to libpq, as a cursor is much of a step's cost.

    Nothing else may use the connection. psycopg drops all prepared statements at a ROLLBACK of its
    own, and a pooler does not keep them.
    """

    def __init__(self, raw: psycopg.Connection[Any], schema: str) -> None:
        super().__init__(raw, schema, may_prepare=True)
        self._prepared: dict[str, _Prepared] = {}
        self._numbers = itertools.count()

    async def change(self, sql: str, parameters: Any = ()) -> int:
        if parameters:
            name, encoders, formats = self._prepared.get(sql) or self._prepare(sql)
            values = [
                value if value is None or encode is None else encode(value)
                for encode, value in zip(encoders, parameters, strict=True)
            ]
            send = partial(self._raw.pgconn.send_query_prepared, name, values, formats)
            _send(self._raw, parameters, send)
        else:
            self._raw.pgconn.send_query(translate(sql, self._schema))
        return self._reply().command_tuples or 0

    def _prepare(self, sql: str) -> _Prepared:
        if len(self._prepared) >= _MOST_PREPARED:
            oldest, _, _ = self._prepared.pop(next(iter(self._prepared)))
            self._raw.pgconn.send_query(b"DEALLOCATE " + oldest)
            self._reply()
        name = b"flowfn_%d" % next(self._numbers)
        self._raw.pgconn.send_prepare(name, translate(sql, self._schema))
        self._reply()
        self._raw.pgconn.send_describe_prepared(name)
        described = self._reply()
        encoders = [_ENCODERS[described.param_type(index)] for index in range(described.nparams)]
        self._prepared[sql] = name, encoders, [Format.BINARY.value] * len(encoders)
        return self._prepared[sql]

    def _reply(self) -> PGresult:
        # The server stops at a statement that fails, so only the last result can be an error.
        result: PGresult = self._raw.wait(generators.execute(self._raw.pgconn))[-1]
        if result.status != _FAILED:
            return result
        error = errors.error_from_result(result)
        if isinstance(error, errors.ProgramLimitExceeded):
            raise _too_large(error) from error
        raise error
