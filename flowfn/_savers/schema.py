"""The tables, and the version of their format."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Protocol

from flowfn._model.errors import StorageError
from flowfn._model.records import FORMAT


@dataclass(frozen=True, eq=False)
class Dialect:
    """What differs between databases."""

    serial_key: str
    integer_key: str
    blob: str
    real: str
    has_meta: str  # A query with a row if the table flowfn_meta exists.
    now: str | None = None  # A query for the database's clock, if that is not this process's.
    text: str = "TEXT"  # It must sort by code point.
    typed: str = "?"  # A parameter whose type, `{}`, nothing else gives away.
    skip_run_ids: str | None = None  # Makes later runs' ids greater than its parameter.
    notify: str | None = None  # Wakes the workers of other processes, at the commit.
    # None of the rest is needed where one transaction writes at a time.
    lock_all: str | None = None
    lock_thread: str | None = None
    try_lock_thread: str | None = None  # A query for whether it got the lock, without waiting.
    for_share: str = ""
    for_update: str = ""
    skip_locked: str = ""


class Connection(Protocol):
    """A driver's connection. Parameters are written `?`."""

    dialect: Dialect

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]: ...

    async def change(self, sql: str, parameters: Any = ()) -> int:
        """Run a statement, and return how many rows it changed."""


_TABLES = """
CREATE TABLE flowfn_meta (format BIGINT NOT NULL);

CREATE TABLE flowfn_runs (
    id {serial_key}, uid {text} NOT NULL, thread {text} NOT NULL, flow {text} NOT NULL,
    call {blob} NOT NULL, args {text} NOT NULL, created {real} NOT NULL, updated {real} NOT NULL,
    status {text} NOT NULL, is_current BIGINT NOT NULL, labels {text} NOT NULL, summary {text},
    token {text}, holder {text}, due {real}, wake_at {real}, crashes BIGINT NOT NULL, parent BIGINT,
    is_continuation BIGINT NOT NULL, notes {text}, depth BIGINT NOT NULL);
CREATE INDEX flowfn_runs_by_thread ON flowfn_runs (thread, is_current, id);
CREATE INDEX flowfn_runs_in_line ON flowfn_runs (thread, is_current, status, id)
    WHERE status = 'queued';
CREATE INDEX flowfn_runs_by_due ON flowfn_runs (flow, status, due) WHERE due IS NOT NULL;

CREATE TABLE flowfn_journal (
    place {integer_key}, kind BIGINT NOT NULL, step {blob} NOT NULL, scope {blob} NOT NULL,
    at {real} NOT NULL, name {text}, call {blob}, args {text}, began BIGINT, batch BIGINT,
    preview {text}, took {real}, tries BIGINT, detail {text}, value {blob});

CREATE TABLE flowfn_results (
    run {integer_key}, value {blob} NOT NULL, saved {blob}, base BIGINT);
CREATE INDEX flowfn_results_by_base ON flowfn_results (base) WHERE base IS NOT NULL;

CREATE TABLE flowfn_waits (
    run BIGINT NOT NULL, id {text} NOT NULL, step {blob} NOT NULL, began BIGINT NOT NULL,
    kind {text} NOT NULL, key {text}, path {text} NOT NULL, deadline {real},
    preview {text} NOT NULL, question {blob}, schema {text}, schema_type {blob},
    state {text} NOT NULL, answer {blob}, answer_print {blob}, answered_by {text}, PRIMARY KEY (run,
    id));

CREATE TABLE flowfn_ticks (schedule {text} NOT NULL PRIMARY KEY, tick {real} NOT NULL);

CREATE TABLE flowfn_messages (
    id {serial_key}, thread {text} NOT NULL, topic {text} NOT NULL, name {text}, at {real} NOT NULL,
    received BIGINT NOT NULL, value {blob});
CREATE INDEX flowfn_messages_by_thread ON flowfn_messages (thread, received, id);
CREATE UNIQUE INDEX flowfn_messages_by_name ON flowfn_messages (thread, name);

CREATE TABLE flowfn_items (
    id {serial_key}, namespace {blob} NOT NULL, key {blob} NOT NULL, created {real} NOT NULL,
    updated {real} NOT NULL, ttl {real}, expires {real}, value {blob} NOT NULL, vectors {blob});
CREATE UNIQUE INDEX flowfn_items_by_key ON flowfn_items (namespace, key);
CREATE INDEX flowfn_items_in_order ON flowfn_items (namespace, id, expires);
CREATE INDEX flowfn_items_by_expiry ON flowfn_items (expires) WHERE expires IS NOT NULL;

CREATE TABLE flowfn_cache (
    namespace {blob} NOT NULL, key {blob} NOT NULL, expires {real}, value {blob} NOT NULL,
    PRIMARY KEY (namespace, key));
CREATE INDEX flowfn_cache_by_expiry ON flowfn_cache (expires) WHERE expires IS NOT NULL
"""

_MIGRATION = [
    "ALTER TABLE flowfn_runs ADD COLUMN format BIGINT NOT NULL DEFAULT 1",
    "ALTER TABLE flowfn_runs ADD COLUMN module {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN defaults {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN scratch {text}",
    "ALTER TABLE flowfn_journal ADD COLUMN changes {blob}",
]


def column_types(table: str) -> dict[str, str]:
    """Each column's type, with a `Dialect`'s fields in braces."""
    body = _TABLES.partition(f"CREATE TABLE {table} (")[2].partition(";")[0]
    body += "".join(f"{x}," for x in _MIGRATION if x.startswith(f"ALTER TABLE {table} ADD"))
    return dict(re.findall(r"([a-z_]+) (BIGINT|{\w+})", body))


async def has_tables(connection: Connection, where: str) -> bool:
    """Whether the tables exist. A format that this version does not know is refused."""
    if not await connection.rows(connection.dialect.has_meta):
        return False
    found = [row[0] for row in await connection.rows("SELECT format FROM flowfn_meta")]
    if found == [1]:
        return False
    if found != [FORMAT]:
        raise StorageError(
            f"{where} has storage format {', '.join(map(str, found)) or 'none'}, and this flowfn "
            f"knows only format {FORMAT}. Nothing was changed. Upgrade flowfn to open it."
        )
    return True


async def create_tables(connection: Connection) -> None:
    if not await connection.rows(connection.dialect.has_meta):
        for statement in _TABLES.format_map(vars(connection.dialect)).split(";"):
            await connection.change(statement)
        await connection.change("INSERT INTO flowfn_meta VALUES (1)")
    for statement in _MIGRATION:
        await connection.change(statement.format_map(vars(connection.dialect)))
    await connection.change("UPDATE flowfn_meta SET format = ?", [FORMAT])
