"""The tables: those of format 1, and the statements that make today's of them."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol

from flowfn._model.structs import struct


@struct()
class Dialect:
    """What differs between databases."""

    serial_key: str
    integer_key: str
    blob: str
    real: str
    has_meta: str  # A query with a row if the table flowfn_meta exists.
    refuse: str  # The body of a trigger that fails its statement with `REFUSAL`.
    stamp_item: str  # The body of a trigger that gives an item a new stamp: see item_changes.py.
    unstamp_item: str  # The body of one that removes its stamp.
    item_mark: str  # A query for an era, and for "any:next stamp:uncommitted stamps".
    define_stamping: str = ""  # A statement that makes what those bodies need.
    define_refusal: str = ""  # A statement that makes what that body needs.
    drop_trigger: str = "DROP TRIGGER IF EXISTS {name}"
    now: str | None = None  # A query for the database's clock, if that is not this process's.
    text: str = "TEXT"  # It must sort by code point.
    typed: str = "?"  # A parameter whose type, `{}`, nothing else gives away.
    skip_run_ids: str | None = None  # Makes later runs' ids greater than its parameter.
    notify: str | None = None  # Wakes the workers of other processes, at the commit.
    rights: str | None = None  # A query for each right to flowfn_runs, and its holder, as SQL.
    plan_anew: str | None = None  # Has a transaction's queries planned for their own parameters.
    has_lateral: bool = False
    # None of the rest is needed where one transaction writes at a time.
    give_way: str | None = None  # Makes a transaction that alters tables wait only briefly.
    lock_all: str | None = None
    lock_thread: str | None = None
    try_lock_thread: str | None = None  # A query for whether it got the lock, without waiting.
    for_share: str = ""
    for_update: str = ""
    skip_locked: str = ""


class Untyped(bytes):
    """A parameter in PostgreSQL's binary form, whose type the statement gives."""


class Connection(Protocol):
    """A driver's connection. Parameters are written `?`."""

    dialect: Dialect

    async def rows(self, sql: str, parameters: Any = ()) -> list[Any]: ...

    async def change(self, sql: str, parameters: Any = ()) -> int:
        """Run a statement, and return how many rows it changed."""


def sender(connection: Connection) -> Callable[..., Awaitable[object]]:
    """The way to run a statement whose reply nobody needs. It takes what `change` takes.

    A connection that has `send` may hold the statement back until its next round trip, which then
    raises its fault. So this is not for a statement whose refusal must fail only its own caller.
    """
    return getattr(connection, "send", connection.change)


_FORMAT_1 = """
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

FIRST_TABLES = [*_FORMAT_1.split(";"), "INSERT INTO flowfn_meta VALUES (1)"]
"""Format 1, which never changes. A new database gets these statements, and then `MIGRATION`."""

# A process of format 1 looks at the format only when it starts. Two things keep one that is still
# running away from newer runs. Their flow's name is stored with this mark, so its workers never
# find them, and its threads take them for another flow's. Triggers refuse what it does by a
# thread's id alone. They know newer code by `revision`, which it changes with each update, and
# sets to `DELETING` before a deletion.
_MARK = " (storage format 2)"
DELETING = -1
REFUSAL = "This run has storage format 2, and this process knows only format 1. Upgrade flowfn"


def stored_flow(flow: str, format: int) -> str:
    """What the column `flow` holds for a run of this format."""
    return flow if format == 1 else flow + _MARK


def stored_flows(flow: str) -> tuple[str, str]:
    """Both names under which a flow's runs may be stored."""
    return flow, flow + _MARK


def flow_from(stored: str, format: int) -> str:
    return stored if format == 1 else stored.removesuffix(_MARK)


def _fence(name: str, event: str, condition: str) -> str:
    return (
        f"CREATE TRIGGER flowfn_fence_{name} AFTER {event} ON flowfn_runs FOR EACH ROW "
        f"WHEN ({condition}) {{refuse}}"
    )


# Add only at the end: a database counts how many of these it has had. No statement may read a
# table's rows, as an index or a CHECK does, for all writers wait meanwhile. Format 1's statements
# must go on working, so a new column is NULL or has a default, and flowfn_results gets none.
MIGRATION = [
    # The tables are locked in the order in which readers and appends take them.
    "ALTER TABLE flowfn_meta ADD COLUMN applied BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE flowfn_journal ADD COLUMN changes {blob}",
    "ALTER TABLE flowfn_runs ADD COLUMN format BIGINT NOT NULL DEFAULT 1",
    "ALTER TABLE flowfn_runs ADD COLUMN module {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN defaults {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN scratch {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN revision BIGINT NOT NULL DEFAULT 0",
    "{define_refusal}",
    _fence("forks", "INSERT", f"NEW.format = 1 AND NEW.flow LIKE '%{_MARK}'"),
    # Format 1 names `depth` in each update of a run's state. When it ends a run of its own, it
    # may still move the thread's next one up in the queue.
    _fence(
        "updates",
        "UPDATE OF depth",
        "OLD.format > 1 AND NEW.revision = OLD.revision "
        "AND NOT (OLD.status = 'queued' AND NEW.status = 'queued' AND NEW.token IS NULL)",
    ),
    _fence("deletions", "DELETE", f"OLD.format > 1 AND OLD.revision <> {DELETING}"),
    "ALTER TABLE flowfn_waits ADD COLUMN answered_at {real}",
    "ALTER TABLE flowfn_messages ADD COLUMN receipt {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN priority BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE flowfn_runs ADD COLUMN deadline {real}",
    "CREATE TABLE flowfn_alarms (run {integer_key}, at {real} NOT NULL)",
    "CREATE INDEX flowfn_alarms_by_time ON flowfn_alarms (at)",
    "ALTER TABLE flowfn_meta ADD COLUMN key_ids {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN rollback {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN spawned_by {text}",
    "ALTER TABLE flowfn_runs ADD COLUMN has_children BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE flowfn_waits ADD COLUMN continued BIGINT NOT NULL DEFAULT 0",
    "CREATE TABLE flowfn_limits (name {text} NOT NULL PRIMARY KEY, concurrency {real}, "
    "rate {real}, per {real} NOT NULL, used {real} NOT NULL)",
    "CREATE TABLE flowfn_tickets (id {text} NOT NULL, line {text} NOT NULL, name {text} NOT NULL, "
    "places {real} NOT NULL, starts {real} NOT NULL, state BIGINT NOT NULL, look_at {real}, "
    "party {text} NOT NULL, rank BIGINT NOT NULL, since {real} NOT NULL, run BIGINT, step {text}, "
    "inside {text}, token {text}, holder {text}, until {real} NOT NULL, setbacks BIGINT NOT NULL, "
    "PRIMARY KEY (id, line))",
    "CREATE INDEX flowfn_tickets_in_line ON flowfn_tickets (line, state, rank, since)",
    "CREATE INDEX flowfn_tickets_by_party ON flowfn_tickets (party, rank, since) WHERE state <= 2",
    "CREATE INDEX flowfn_tickets_by_step ON flowfn_tickets (step)",
    "CREATE INDEX flowfn_tickets_by_desk ON flowfn_tickets (token, state)",
    "CREATE INDEX flowfn_tickets_by_look ON flowfn_tickets (look_at) WHERE look_at IS NOT NULL",
    "CREATE TABLE flowfn_starts (line {text} NOT NULL, until {real} NOT NULL, "
    "name {text} NOT NULL, cost {real} NOT NULL, PRIMARY KEY (line, until))",
    "CREATE INDEX flowfn_starts_by_end ON flowfn_starts (until)",
    "CREATE TABLE flowfn_chunks (run BIGINT NOT NULL, last BIGINT NOT NULL, "
    "batch {text} NOT NULL, PRIMARY KEY (run, last))",
    "ALTER TABLE flowfn_waits ADD COLUMN asked_at {real}",
    "ALTER TABLE flowfn_waits ADD COLUMN shown {text}",
    "ALTER TABLE flowfn_waits ADD COLUMN refusal {text}",
    "CREATE TABLE flowfn_workers (token {text} NOT NULL PRIMARY KEY, until {real} NOT NULL, "
    "about {text} NOT NULL)",
    "ALTER TABLE flowfn_meta ADD COLUMN item_stamp BIGINT NOT NULL DEFAULT 0",
    "CREATE TABLE flowfn_item_stamps (item {integer_key}, stamp BIGINT NOT NULL)",
    "CREATE INDEX flowfn_item_stamps_in_order ON flowfn_item_stamps (stamp)",
    "{define_stamping}",
    "CREATE TRIGGER flowfn_item_added AFTER INSERT ON flowfn_items FOR EACH ROW {stamp_item}",
    "CREATE TRIGGER flowfn_item_changed AFTER UPDATE OF namespace, key, value, vectors "
    "ON flowfn_items FOR EACH ROW {stamp_item}",
    "CREATE TRIGGER flowfn_item_deleted AFTER DELETE ON flowfn_items FOR EACH ROW {unstamp_item}",
]


class Column(NamedTuple):
    name: str
    type: str
    """With a `Dialect`'s fields in braces."""
    default: str = "NULL"


_COLUMN = r"([a-z_]+) (BIGINT|{\w+})"


def columns(table: str, statements: Iterable[str] = MIGRATION) -> list[Column]:
    """The columns that a table has after these statements of the migration, oldest first."""
    statements = list(statements)
    created = ";".join([_FORMAT_1, *statements])
    body = created.partition(f"CREATE TABLE {table} (")[2].partition(";")[0]
    first = [Column(*found) for found in re.findall(_COLUMN, body)]
    pattern = re.compile(rf"ALTER TABLE {table} ADD COLUMN {_COLUMN}(?:.* DEFAULT (.+))?")
    added = filter(None, map(pattern.match, statements))
    return first + [Column(*each.groups("NULL")) for each in added]
