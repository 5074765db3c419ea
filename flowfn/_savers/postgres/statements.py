"""Run the saver's SQL on a connection of psycopg's that is in autocommit mode."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.adapt import Dumper, PyFormat, Transformer
from psycopg.pq import Format, TransactionStatus
from psycopg.pq.abc import PGresult

from flowfn._model.errors import LimitExceeded
from flowfn._savers.postgres.dialect import dialect_of, translate
from flowfn._savers.postgres.pipeline import Prepared, Request, run_script, run_together
from flowfn._savers.schema import Untyped

# The server hangs up on a message of 1 GiB, which would pass for a fault worth retrying.
_MOST_BYTES = 2**30 - 2**20
# Unless it may block, libpq moves all that is left after each piece it sends: quadratic time.
_MOST_WITHOUT_BLOCKING = 4 * 2**20
# So few that their replies fit a socket's buffer, and that `Prepared` drops none of their names.
_MOST_HELD = 32
_LARGEST_HELD = 2**16
_NUL_SIGN = "\u2400"  # PostgreSQL's text cannot hold a NUL. Ids have none, and values are bytes.


def storable(parameters: Any) -> list[Any]:
    return [x.replace("\0", _NUL_SIGN) if isinstance(x, str) else x for x in parameters]


def _size(parameters: Any) -> int:
    return sum([len(each) for each in parameters if type(each) is bytes])


def _run_blocking(raw: psycopg.Connection[Any], requests: list[Request]) -> PGresult:
    try:
        raw.pgconn.nonblocking = 0
        return run_together(raw, requests)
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
        self._raw, self._schema = raw, schema
        self._prepared = Prepared.on(raw) if may_prepare else None
        self._owes_notice = False
        self._held: list[Request] = []
        self._most_held = _MOST_HELD if psycopg.capabilities.has_pipeline() else 0
        context = psycopg.RawCursor(raw)  # Its adapters are a copy of the connection's.
        context.adapters.register_dumper(Untyped, _AsItIs)
        self._adapter = Transformer(context)

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        reply = self._execute(sql, parameters, has_rows=True)
        if not reply.ntuples:
            return []
        self._adapter.set_pgresult(reply)
        rows = self._adapter.load_rows(0, reply.ntuples, tuple)
        self._adapter.set_pgresult(None)  # Or an idle connection would hold on to large values.
        return rows

    async def change(self, sql: str, parameters: Any = ()) -> int:
        # The server lets one transaction with a NOTIFY commit at a time, flush and all. On its own
        # right after the commit, a NOTIFY needs no flush, and no round trip either.
        if sql == self.dialect.notify:
            self._owes_notice = True
            return 0
        if sql == "ROLLBACK":
            self._owes_notice, self._held = False, []
        elif sql == "COMMIT" and self._owes_notice:
            self._owes_notice, sql = False, f"{sql}; {self.dialect.notify}"
        return self._execute(sql, parameters, has_rows=False).command_tuples or 0

    async def send(self, sql: str, parameters: Any = ()) -> None:
        """In a transaction, hold a statement back until the next round trip."""
        may_hold = self._raw.pgconn.transaction_status == TransactionStatus.INTRANS
        if may_hold and len(self._held) < self._most_held and _size(parameters) < _LARGEST_HELD:
            self._held.append(self._request(sql, parameters))
        else:
            self._execute(sql, parameters, has_rows=False)

    def _execute(self, sql: str, parameters: Any, *, has_rows: bool) -> PGresult:
        raw = self._raw
        if (size := _size(parameters)) > _MOST_BYTES:
            raise LimitExceeded(
                f"PostgreSQL cannot hold {size:,} bytes in one row, whatever max_value_bytes= "
                "allows. Store the data elsewhere, and pass its path or key."
            )
        request = self._request(sql, parameters) if parameters or has_rows else None
        held, self._held = self._held, []
        try:
            if request is None:
                if held:
                    run_together(raw, held)
                return run_script(raw, translate(sql, self._schema))
            if size <= _MOST_WITHOUT_BLOCKING:
                return run_together(raw, [*held, request])
            return _run_blocking(raw, [*held, request])
        except errors.ProgramLimitExceeded as error:  # It must not fail those who share its commit.
            raise LimitExceeded(
                f"PostgreSQL cannot hold this: {error.diag.message_primary}. Keep a namespace with "
                "its key, and a thread id with a message's id, under 2,600 bytes."
            ) from error

    def _request(self, sql: str, parameters: Any) -> Request:
        query, adapter = translate(sql, self._schema), self._adapter
        if not parameters:
            return Request(query, [], (), None, None)
        values = adapter.dump_sequence(storable(parameters), [PyFormat.AUTO] * len(parameters))
        types = adapter.types or ()
        name = self._prepared.name_for(self._raw, (query, types)) if self._prepared else None
        return Request(query, values, types, adapter.formats, name)
