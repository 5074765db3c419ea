"""How transactions begin on PostgreSQL, which faults pass, and what a lost reply meant.

Each writing transaction updates its saver's row in flowfn_commits, so that row tells whether it
was committed. `pg_xact_status` cannot: after a crash or a failover, the id of a transaction that
was lost is given to another.
"""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

import psycopg

from flowfn._concurrency.signal import run_now
from flowfn._model.errors import StorageError
from flowfn._model.typevars import T
from flowfn._savers.migration import LATEST, migrate, version_of
from flowfn._savers.postgres.address import ConnectFailed, is_read_only
from flowfn._savers.postgres.connections import Connections, Session
from flowfn._savers.postgres.dialect import identifier
from flowfn._savers.postgres.listener import is_direct, listening
from flowfn._savers.postgres.pipeline import Prepared, is_outdated
from flowfn._savers.postgres.statements import Statements
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.tables import Tables

SHORTEST_STALL = 2.0
_LONGEST_SETTING_MS = 2**31 - 1
_ANY_TEXT = ("UTF8", "SQL_ASCII")

# A lost connection, a deadlock, too many clients, a lock's timeout, a restart, a stalled session,
# and a primary that has become a standby.
_TRANSIENT = ("08", "40", "53300", "55P03", "57P01", "57P02", "57P03", "57P05", "25P03", "25006")
_IS_COMING_UP = re.compile("the database system is|too many|closed the connection unexpectedly")

_CREATE_COMMITS = (
    "CREATE TABLE flowfn_commits "
    "(saver TEXT PRIMARY KEY, number BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL DEFAULT now())"
)
_UPSERT_COMMIT = "INSERT INTO flowfn_commits VALUES ('{}', {}) ON CONFLICT (saver) DO UPDATE SET"
_FORGET_OLD_SAVERS = (
    "DELETE FROM flowfn_commits WHERE saver IN (SELECT saver FROM flowfn_commits "
    "WHERE at < now() - interval '1 day' FOR UPDATE SKIP LOCKED)"
)


class Postgres(Saver):
    faults = psycopg.Error

    def __init__(self, connections: Connections, where: str, timeout: float, lease: float) -> None:
        super().__init__(f"The checkpointer {where}", timeout)
        self._connections, self.schema = connections, connections.schema
        self._has_connected = self._is_ready = self._is_direct = False
        self._name, self._number = os.urandom(12).hex(), 0
        # Whoever waits for a frozen session's locks must get them before its own leases run out.
        stall = _milliseconds(max(lease / 3, SHORTEST_STALL))
        self._lock_timeout = f"lock_timeout = {_milliseconds(timeout)}"
        # With less memory, the test for a long journal's inner steps would take quadratic time.
        self.begin_read = (
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL work_mem = '64MB'; "
            f"SET LOCAL {self._lock_timeout}"
        )
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {stall}; "
            f"SET LOCAL {self._lock_timeout}"
        )
        weakref.finalize(self, connections.close)
        # At the exit, a daemon thread may still be in a statement.
        weakref.finalize(self, connections.discard_all).atexit = False

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        if in_child:
            self._name = os.urandom(12).hex()

    def use(self, work: Transaction[T], *, writing: bool) -> T:
        return self._connections.lend(partial(self._run, work, writing), writing=writing)

    def _run(
        self, work: Transaction[T], writing: bool, session: Session, is_first_try: bool = True
    ) -> T:
        try:
            # The check of a lease changes nothing, but must not see the past.
            if writing and is_read_only(session.raw):
                raise psycopg.errors.ReadOnlySqlTransaction("the server is read-only")
            tables = session.tables or run_now(self._set_up(session))
            if writing and not self._is_migrated:
                run_now(self._migrate(self._begin, self._alter, Tables(self._unprepared(session))))
            return run_now(work(tables))
        except psycopg.errors.ReadOnlySqlTransaction:
            session.raw.close()  # So that the next try can reach the new primary.
            raise
        except psycopg.Error as fault:
            # A statement that was prepared before a table changed could fail for ever.
            if not self.is_transient(fault) and (prepared := Prepared.on(session.raw)):
                with suppress(psycopg.Error):
                    prepared.forget(session.raw)
            if not (is_first_try and is_outdated(fault)):
                raise
        return self._run(work, writing, session, is_first_try=False)

    def write_apart(self, transaction: Transaction[None]) -> None:
        """Try once to write beside the queue, so that a refusal fails nobody else's write."""
        try:
            self.use(partial(self._within, self._begin, transaction), writing=False)
        except self.faults as fault:
            raise self.explain(fault, "written") from fault

    def close(self) -> None:
        self._connections.close()

    def listen(self, wake: Callable[[], object]) -> AbstractContextManager[None]:
        return listening(self._connections, wake)

    def is_transient(self, fault: Exception) -> bool:
        if state := getattr(fault, "sqlstate", None):
            return bool(state.startswith(_TRANSIENT))
        if isinstance(fault, ConnectFailed) and not self._has_connected:  # A typing error, say.
            return bool(_IS_COMING_UP.search(str(fault)))
        return isinstance(fault, psycopg.OperationalError)

    def explain(self, fault: Exception, verb: str) -> StorageError:
        # The whole text would quote flowfn's SQL.
        reason = getattr(getattr(fault, "diag", None), "message_primary", None) or str(fault)
        if isinstance(fault, psycopg.errors.InsufficientPrivilege):
            reason += ". The role needs USAGE on the schema, and SELECT, INSERT, UPDATE and DELETE "
            reason += "on its tables"
        return super().explain(Exception(reason.rstrip(".")), verb)

    def begin_write(self) -> str:
        self._number += 1
        upsert = _UPSERT_COMMIT.format(self._name, self._number)
        begin = f"{self._begin}; {upsert} number = excluded.number, at = now()"
        return f"{begin}; {_FORGET_OLD_SAVERS}" if self._number == 1 else begin

    def was_committed(self) -> bool:
        async def ask(tables: Tables) -> bool:
            # Unlike a SELECT, this waits for a transaction that has yet to end.
            query = f"{_UPSERT_COMMIT.format(self._name, 0)} at = now() RETURNING number"
            return bool(await tables.rows(query) == [(self._number,)])

        def attempt() -> bool:
            return self.use(partial(self._within, self._begin, ask), writing=True)

        try:
            return self._with_retries(attempt, "reached")
        except StorageError as error:
            raise StorageError(
                f"{self.description} was lost in a commit, which may have taken effect: "
                f"{error.__cause__ or error}. Once it is back, look at the thread's outcome()."
            ) from error.__cause__

    def has_tables(self) -> bool:
        """Whether the tables exist. Unlike any other use, this does not make them."""

        def look(session: Session) -> bool:
            return run_now(version_of(self._unprepared(session), self.description)) is not None

        return self._with_retries(partial(self._connections.lend, look, writing=False), "read")

    def _unprepared(self, session: Session) -> Statements:
        return Statements(session.raw, self._connections.schema, may_prepare=False)

    async def _set_up(self, session: Session) -> Tables:
        self._has_connected = True
        if not self._is_ready:
            await self._check_database(session)
        schema = self._connections.schema
        tables = Tables(Statements(session.raw, schema, may_prepare=self._is_direct))
        if session.is_own and self._is_direct:
            await tables.change(f"SET {self._lock_timeout}")  # An append has no BEGIN to set it.
        session.tables = tables
        return tables

    async def _check_database(self, session: Session) -> None:
        setting = session.raw.info.parameter_status
        if setting("client_encoding") != "UTF8" or setting("server_encoding") not in _ANY_TEXT:
            raise StorageError(
                f"{self.description} cannot hold every character. Create the database with "
                "ENCODING 'UTF8', and connect with client_encoding=UTF8."
            )
        self._is_direct = is_direct(session.raw)
        tables = Tables(self._unprepared(session))
        if await version_of(tables, self.description) is None:
            await self._within(self._begin, self._create, tables)
        self._is_ready = True

    async def _create(self, tables: Tables) -> None:
        await tables.lock_all()
        if await version_of(tables, self.description) is not None:  # Another process was first.
            return
        schema = self._connections.schema
        try:
            # IF NOT EXISTS would need the right to create schemas, even for one that is there.
            if not await tables.rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", [schema]):
                await tables.change(f"CREATE SCHEMA {identifier(schema)}")
            await migrate(tables, self.description)
            await tables.change(_CREATE_COMMITS)
        except psycopg.errors.InsufficientPrivilege as error:
            raise StorageError(
                f"{self.description} has no tables yet, and this role may not create them: "
                f"{error.diag.message_primary}. Call setup() once as a role that may."
            ) from error

    async def _alter(self, tables: Tables) -> None:
        await tables.lock_to_alter()
        try:
            await migrate(tables, self.description)
        except psycopg.errors.InsufficientPrivilege as error:
            raise StorageError(
                f"{self.description} must be migrated to storage format {LATEST.format} before it "
                f"is written, and this role may not alter it: {error.diag.message_primary}. "
                "Nothing was changed. Run `flowfn migrate --db URL` once, with the URL of the role "
                "that owns the tables."
            ) from error


def _milliseconds(seconds: float) -> int:
    return int(min(max(1, 1000 * seconds), _LONGEST_SETTING_MS))
