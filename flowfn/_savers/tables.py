"""All that the engine reads and writes, as SQL. It sees bytes, never users' values."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from operator import attrgetter, countOf, itemgetter
from typing import Any, NamedTuple

from flowfn._model.errors import LimitExceeded
from flowfn._model.records import (
    CANCELLED,
    DONE,
    HELD,
    IN_EVALUATION,
    SPENT,
    STANDING,
    UNDO_PENDING,
    UNFINISHED,
    VOIDED,
    WAITING,
    Message,
    Record,
    Run,
    Wait,
    as_record,
)
from flowfn._model.typevars import T
from flowfn._savers.results import ResultsTable
from flowfn._savers.schema import DELETING, Dialect, columns, flow_from, stored_flow, stored_flows

# A record's place is its run's id, then its seq. So a journal is one range of the table's own
# key, and a commit touches no second index.
_SEQ_BITS = 28
_ROWS_PER_INSERT = 32
# SQLite keeps the last values of each cached statement, and each count of rows has a statement.
_BYTES_PER_INSERT = 2**18
_IDS_PER_QUERY = 500
_WORTH_COPYING = 1024

_RUN_FIELDS = [field.name for field in fields(Run) if field.name != "id"]
_RUN_COLUMNS = ", ".join(_RUN_FIELDS).replace("current", "is_current")
_RUN_NAMES = tuple(_RUN_COLUMNS.split(", "))
_SELECT_RUNS = f"SELECT {_RUN_COLUMNS}, id FROM flowfn_runs"
_FLOW, _LABELS = _RUN_FIELDS.index("flow"), _RUN_FIELDS.index("labels")
_run_values = attrgetter(*_RUN_FIELDS)
# Naming an indexed column in an UPDATE rewrites its index, even if the value stays.
_RUN_STATE = "updated status summary token holder due wake_at crashes parent depth notes".split()  # noqa: SIM905
_RUN_STATE += ["priority", "deadline"]
_run_state = attrgetter(*_RUN_STATE)
_UPDATE_RUN = (
    f"UPDATE flowfn_runs SET {' = ?, '.join(_RUN_STATE)} = ?, labels = ?, "
    "revision = revision + 1 WHERE id = ?"
)

_WAIT_FIELDS = [field.name for field in fields(Wait)]
_WAIT_COLUMNS = ", ".join(_WAIT_FIELDS)
_wait_values = attrgetter(*_WAIT_FIELDS)
# With `received = 0`, PostgreSQL may look for the oldest by its id, among all that are spent.
_WAITING_ON_THREAD = f"thread = ? AND received BETWEEN {WAITING} AND {WAITING}"
_RECORD_COLUMNS = ", ".join(Record._fields[1:])
# Binding a parameter is much of what an append costs, so it leaves out what no record has.
_RARE_FIELDS = ["batch", "tries", "detail", "changes"]
_USUAL_FIELDS = [name for name in Record._fields[1:] if name not in _RARE_FIELDS]
_rare_values = itemgetter(*map(Record._fields.index, _RARE_FIELDS))
_NONE_RARE = (None,) * len(_RARE_FIELDS)


def placeholders(count: int) -> str:
    return ", ".join("?" * count)


def chunks(items: Sequence[T], size: int = _IDS_PER_QUERY) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _label_lines(labels: Mapping[str, str]) -> list[str]:
    if not labels:
        return []
    # JSON holds no bare newline, so any database can match one whole label as a substring.
    return [f"\n{json.dumps(label)}\n" for label in sorted(labels.items())]


def labels_from(stored: str) -> dict[str, str]:
    return dict(json.loads(line) for line in stored.split("\n") if line) if stored else {}


class Condition(NamedTuple):
    """A condition in SQL, with its parameters."""

    sql: str
    parameters: Iterable[Any] = ()

    @staticmethod
    def all_of(tests: Sequence[Condition]) -> tuple[str, list[Any]]:
        return " AND ".join(x.sql for x in tests), [each for x in tests for each in x.parameters]


def run_conditions(
    flow: str | None,
    statuses: Collection[str],
    labels: Mapping[str, str] | None,
    spawned_by: str | None,
) -> list[Condition]:
    """What chooses the current runs with these. An empty `spawned_by` stands for no parent."""
    tests = [Condition("is_current = 1")]
    tests += [
        Condition("replace(labels, ?, '') <> labels", [x]) for x in _label_lines(labels or {})
    ]
    if flow is not None:
        tests.append(Condition("flow IN (?, ?)", stored_flows(flow)))
    if statuses:
        tests.append(Condition(f"status IN ({placeholders(len(statuses))})", statuses))
    if spawned_by is not None:
        tests.append(Condition("coalesce(spawned_by, '') = ?", [spawned_by]))
    return tests


def _to_run(row: Sequence[Any]) -> Run:
    run = Run(*row)
    run.flow = flow_from(run.flow, run.format)
    run.labels = labels_from(row[_LABELS])
    return run


def _to_row(run: Run) -> list[Any]:
    values = [int(value) if type(value) is bool else value for value in _run_values(run)]
    values[_FLOW] = stored_flow(run.flow, run.format)
    values[_LABELS] = "".join(_label_lines(run.labels))
    return values


def _insert(table: str, names: tuple[str, ...], row: Sequence[Any]) -> tuple[str, list[Any]]:
    """An insert and its values. None is slow to bind, so it is left out where that is the same."""
    # Encryption seals even a summary that is None.
    given = {n: v for n, v in zip(names, row, strict=True) if v is not None or n == "summary"}
    return _insert_sql(table, tuple(given)), list(given.values())


@cache
def _insert_sql(table: str, names: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES ({placeholders(len(names))})"


def journal_range(run: int) -> tuple[int, int]:
    return run << _SEQ_BITS, ((run + 1) << _SEQ_BITS) - 1


def _to_bind(run: int, records: Sequence[Record], has_rare: bool) -> list[Any]:
    values: list[Any] = []
    for record in records:
        row = record[:]  # A plain tuple unpacks faster.
        seq, kind, step, scope, at, name, call, args, began, _, value, shown, took, _, _, _ = row
        if seq >> _SEQ_BITS:
            raise LimitExceeded("The run's journal is full. Use continue_as_new().")
        # sqlite3 looks in vain for an adapter for bytes and for None, but not for a bytearray.
        cell = bytearray(value) if value and len(value) < _WORTH_COPYING else value
        values += (
            run << _SEQ_BITS | seq, kind, bytearray(step), bytearray(scope), at, name,
            call and bytearray(call), args, began, cell, shown, took,
        )  # fmt: skip
        if has_rare:
            values += _rare_values(row)
    return values


@cache
def _append_sql(dialect: Dialect, count: int, has_rare: bool) -> str:
    """The insert. It locks the run's row, so a takeover sees these records or bars them."""
    types = {column.name: column.type for column in columns("flowfn_journal")}
    names = _USUAL_FIELDS + _RARE_FIELDS * has_rare
    first = [dialect.typed.format(kind) for kind in ("BIGINT", *map(types.get, names))]
    rows = f"({', '.join(first)})".format_map(vars(dialect))
    rows += f", ({placeholders(len(first))})" * (count - 1)
    return (
        f"INSERT INTO flowfn_journal (place, {', '.join(names)}) "
        f"SELECT * FROM (VALUES {rows}) AS r "
        f"WHERE EXISTS (SELECT 1 FROM flowfn_runs WHERE id = ? AND token = ? {dialect.for_share}) "
        "ON CONFLICT DO NOTHING"
    )


def fits_one_statement(records: Sequence[Record]) -> bool:
    return len(records) <= 1 or (
        len(records) <= _ROWS_PER_INSERT
        and sum(len(r.value or b"") + len(r.changes or b"") for r in records) <= _BYTES_PER_INSERT
    )


def _inserts(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    if not fits_one_statement(records):
        for part in chunks(records, min(_ROWS_PER_INSERT, (len(records) + 1) // 2)):
            yield from _inserts(part)
    elif records:
        yield records


class Tables(ResultsTable):
    """The saver contract: what one transaction can do."""

    async def now(self) -> float:
        """The clock that leases go by."""
        query = self.dialect.now
        return time.time() if query is None else float((await self.rows(query))[0][0])

    # Runs

    async def lock(self, thread: str) -> Run | None:
        """Keep other writers off the thread until the commit, and return its current run."""
        if self.dialect.lock_thread is not None:
            await self.send(self.dialect.lock_thread, [thread])
        # Appends and renewals lock only the row.
        return await self.current_run(thread, self.dialect.for_update)

    async def try_lock(self, thread: str) -> Run | None:
        """Do as `lock` does, but return None in place of waiting for another writer."""
        query = self.dialect.try_lock_thread
        if query is not None and not (await self.rows(query, [thread]))[0][0]:
            return None
        return await self.current_run(thread, self.dialect.skip_locked)

    async def lock_all(self) -> None:
        """Keep out all who would `lock` a thread. A database has room for only so many locks."""
        if self.dialect.lock_all is not None:
            await self.rows(self.dialect.lock_all)

    async def lock_to_alter(self) -> None:
        """Do as `lock_all` does. A wait for a table then soon fails, and is tried again."""
        await self.lock_all()
        if self.dialect.give_way is not None:
            await self.change(self.dialect.give_way)

    async def current_run(self, thread: str, locking: str = "") -> Run | None:
        return await self._first_run("thread = ? AND is_current = 1", thread, locking=locking)

    async def run(self, run_id: int) -> Run | None:
        return await self._first_run("id = ?", run_id)

    async def run_by_uid(self, thread: str, uid: str) -> Run | None:
        return await self._first_run("thread = ? AND uid = ?", thread, uid)

    async def continuation_of(self, run: Run) -> Run | None:
        where = "id > ? AND thread = ? AND is_continuation = 1 ORDER BY id"
        return await self._first_run(where, run.id, run.thread)

    async def next_queued(self, run: Run) -> Run | None:
        where = "thread = ? AND is_current = 0 AND status = 'queued' ORDER BY id"
        return await self._first_run(where, run.thread)

    async def last_queued(self, run: Run) -> Run | None:
        where = "thread = ? AND is_current = 0 AND status = 'queued' ORDER BY id DESC"
        return await self._first_run(where, run.thread)

    async def runs(self, thread: str) -> list[Run]:
        return await self.select_runs("thread = ? ORDER BY id", [thread])

    async def runs_before(self, run: Run, limit: int) -> list[Run]:
        """The thread's earlier runs, newest first."""
        where = "thread = ? AND is_current = 0 AND id < ? ORDER BY id DESC LIMIT ?"
        return await self.select_runs(where, [run.thread, run.id, limit])

    async def current_runs(
        self,
        *,
        flow: str | None = None,
        statuses: Collection[str] = (),
        labels: Mapping[str, str] | None = None,
        after: str | None = None,
        limit: int | None = None,
        newest_first: bool = False,
        before: int | None = None,
        spawned_by: str | None = None,
        with_cases: bool = False,
    ) -> list[Run]:
        """One run for each thread: by the threads' ids, or by their own from `before` down.

        An empty `spawned_by` asks for those that have no parent. The runs of an evaluation's cases
        would crowd out the real ones, so only their flow, label or parent brings them.
        """
        tests = run_conditions(flow, statuses, labels, spawned_by)
        if not (with_cases or flow or spawned_by or {"evaluation", "case"} & set(labels or ())):
            tests.append(Condition("flow NOT LIKE ?", [f"%{IN_EVALUATION}%"]))
        if after is not None:
            tests.append(Condition("thread > ?", [after]))
        if before is not None:
            tests.append(Condition("id < ?", [before]))
        where, parameters = Condition.all_of(tests)
        where += f" ORDER BY {'id DESC' if newest_first else 'thread'}"
        if limit is not None:
            where, parameters = f"{where} LIMIT ?", [*parameters, min(limit, 2**62)]
        return await self.select_runs(where, parameters)

    async def threads_with_old_runs(
        self, before: float, statuses: Collection[str], flow: str | None
    ) -> list[str]:
        test, flows = ("", ()) if flow is None else ("AND flow IN (?, ?)", stored_flows(flow))
        sql = (
            f"SELECT DISTINCT thread FROM flowfn_runs WHERE updated <= ? {test} "
            f"AND status IN ({placeholders(len(statuses))}) ORDER BY thread"
        )
        return [thread for (thread,) in await self.rows(sql, [before, *flows, *statuses])]

    async def is_previous(self, run: Run, after: int) -> bool:
        """Whether a run with an id past `after` goes on from this one."""
        where = "thread = ? AND is_current IN (0, 1) AND id > ? AND parent = ? LIMIT 1"
        return bool(await self.select_runs(where, [run.thread, after, run.id]))

    async def unfinished_runs(self, after: int, limit: int) -> list[Run]:
        where = "id > ? AND status NOT IN ('done', 'cancelled') ORDER BY id LIMIT ?"
        return await self.select_runs(where, [after, limit])

    async def select_runs(self, where: str, parameters: Sequence[Any]) -> list[Run]:
        return list(map(_to_run, await self.rows(f"{_SELECT_RUNS} WHERE {where}", parameters)))

    async def _first_run(self, where: str, *parameters: Any, locking: str = "") -> Run | None:
        found = await self.select_runs(f"{where} LIMIT 1 {locking}", parameters)
        return found[0] if found else None

    async def add_run(self, run: Run) -> None:
        sql, values = _insert("flowfn_runs", _RUN_NAMES, _to_row(run))
        [(run.id,)] = await self.rows(f"{sql} RETURNING id", values)
        await self._tell_workers(run)

    async def rewrite_run(self, run: Run) -> None:
        """Store all of a run, and empty its journal, as if it had just been added."""
        changes = f"{_RUN_COLUMNS.replace(',', ' = ?,')} = ?, revision = revision + 1"
        await self.change(f"UPDATE flowfn_runs SET {changes} WHERE id = ?", [*_to_row(run), run.id])
        await self._delete_journal(run.id)
        await self._tell_workers(run)

    async def update_run(self, run: Run) -> None:
        labels = "".join(_label_lines(run.labels))
        await self.send(_UPDATE_RUN, (*_run_state(run), labels, run.id))
        await self._tell_workers(run)

    async def set_alarm(self, run: int, at: float | None) -> None:
        if at is None:
            await self.change("DELETE FROM flowfn_alarms WHERE run = ?", [run])
        else:
            sql = "INSERT INTO flowfn_alarms (run, at) VALUES (?, ?) ON CONFLICT (run) DO UPDATE"
            await self.change(f"{sql} SET at = excluded.at", [run, at])

    async def _tell_workers(self, run: Run) -> None:
        # An alarm that is no longer needed may stay: the worker who hears it looks at the run.
        if run.deadline is not None or (run.wake_at is not None and run.alarm is not None):
            await self.set_alarm(run.id, run.alarm)
        if self.dialect.notify is not None and run.status == "queued" and run.due is not None:
            await self.change(self.dialect.notify)

    async def set_current(self, run: Run, current: bool) -> None:
        run.current = current
        sql = "UPDATE flowfn_runs SET is_current = ? WHERE id = ?"
        await self.change(sql, [int(current), run.id])
        if not current:  # Nothing can make it give its messages back now.
            sql = (
                f"UPDATE flowfn_messages SET received = {SPENT}, value = NULL, receipt = NULL "
                f"WHERE thread = ? AND received = {HELD}"
            )
            await self.change(sql, [run.thread])

    async def set_scratch(self, run: Run, path: str | None) -> None:
        """Store the path of the run's scratch folder. `update_run` leaves it as it is."""
        run.scratch = path
        await self.change("UPDATE flowfn_runs SET scratch = ? WHERE id = ?", [path, run.id])

    async def set_rollback(self, run: Run, state: str | None) -> None:
        """Store whether the run has something to undo. `update_run` leaves that as it is."""
        run.rollback = state
        await self.change("UPDATE flowfn_runs SET rollback = ? WHERE id = ?", [state, run.id])

    async def rollback_of(self, run: int, locking: str = "") -> str | None:
        found = await self.rows(f"SELECT rollback FROM flowfn_runs WHERE id = ? {locking}", [run])
        return found[0][0] if found else None

    async def mark_undo_pending(self, run: int, token: str, is_pending: bool) -> bool:
        """Store an executor's word on that. False if the run was cancelled, or is another's."""
        state = UNDO_PENDING if is_pending else None
        stored = await self.rollback_of(run, self.dialect.for_update)
        if stored == state or stored not in (None, UNDO_PENDING):
            return stored == state
        sql = "UPDATE flowfn_runs SET rollback = ? WHERE id = ? AND token = ?"
        return bool(await self.change(sql, [state, run, token]))

    async def holds(self, run: int, token: str, locking: str = "") -> bool:
        sql = f"SELECT 1 FROM flowfn_runs WHERE id = ? AND token = ? {locking}"
        return bool(await self.rows(sql, [run, token]))

    async def renew(self, run: int, token: str, until: float) -> bool:
        sql = "UPDATE flowfn_runs SET due = ? WHERE id = ? AND token = ?"
        return bool(await self.change(sql, [until, run, token]))

    async def delete_thread(self, thread: str) -> None:
        sql = "SELECT id FROM flowfn_runs WHERE thread = ? ORDER BY id"
        for (run,) in await self.rows(sql, [thread]):
            await self.delete_run(run)
        await self.change("DELETE FROM flowfn_messages WHERE thread = ?", [thread])

    async def delete_run(self, run: int) -> None:
        """Delete a run. Of several, go oldest first, so that no result is made whole again."""
        # The row goes first, which waits for an append under way and bars any other.
        await self.change("UPDATE flowfn_runs SET revision = ? WHERE id = ?", [DELETING, run])
        await self.change("DELETE FROM flowfn_runs WHERE id = ?", [run])
        await self._delete_journal(run)
        await self.set_alarm(run, None)
        await self.change("DELETE FROM flowfn_waits WHERE run = ?", [run])
        await self.change("DELETE FROM flowfn_chunks WHERE run = ?", [run])
        await self.drop_result(run)

    # Journals

    async def _delete_journal(self, run: int) -> None:
        sql = "DELETE FROM flowfn_journal WHERE place BETWEEN ? AND ?"
        await self.change(sql, journal_range(run))

    async def append(self, run: int, token: str, records: Sequence[Record]) -> bool:
        """Add records if `token` still holds the run, and say so. Doing it twice is harmless."""
        for chunk in (records,) if len(records) == 1 else _inserts(records):
            has_rare = countOf(map(_rare_values, chunk), _NONE_RARE) < len(chunk)
            values = _to_bind(run, chunk, has_rare)
            values += run, token
            added = await self.change(_append_sql(self.dialect, len(chunk), has_rare), values)
            if added != len(chunk) and not await self.holds(run, token):
                return False
        return True

    async def records(self, run: int, *, after: int = -1, values: bool = True) -> list[Record]:
        first, last = journal_range(run)
        where = "place BETWEEN ? AND ? ORDER BY place"
        return await self.select_records(run, where, [first + after + 1, last], values=values)

    async def records_to_replay(self, run: int, *, values: bool = True) -> list[Record]:
        """The journal without the inner steps of steps that have a value to replay."""
        steps = "SELECT step FROM flowfn_journal WHERE place BETWEEN ? AND ? AND kind"
        done = f"{steps} = {DONE} AND length(value) >= 0"  # Unlike IS NOT NULL, it reads no value.
        done += f" EXCEPT {steps} IN {VOIDED, CANCELLED, UNFINISHED}"
        where = f"place BETWEEN ? AND ? AND (length(scope) < 2 OR scope NOT IN ({done}))"
        where += " ORDER BY place"
        return await self.select_records(run, where, journal_range(run) * 3, values=values)

    async def select_records(
        self, run: int, where: str, parameters: Sequence[Any], *, values: bool = True
    ) -> list[Record]:
        selected = _RECORD_COLUMNS if values else _RECORD_COLUMNS.replace("value", "NULL")
        sql = f"SELECT place - ?, {selected} FROM flowfn_journal WHERE {where}"
        return list(map(as_record, await self.rows(sql, [journal_range(run)[0], *parameters])))

    async def last_seq(self, run: int) -> int:
        first, last = journal_range(run)
        sql = "SELECT max(place) FROM flowfn_journal WHERE place BETWEEN ? AND ?"
        return int((await self.rows(sql, [first, last]))[0][0] or first) - first

    async def extent(self, run: int) -> tuple[int, int]:
        """A journal's last seq, and how many bytes its steps' values take."""
        first, last = journal_range(run)
        sql = (
            "SELECT max(place), sum(length(value)) FROM flowfn_journal WHERE place BETWEEN ? AND ?"
        )
        [(place, size)] = await self.rows(sql, [first + 1, last])
        return int(place or first) - first, int(size or 0)

    async def set_input(self, run: Run, record: Record) -> None:
        """Begin a journal. This takes no lease, as nobody else can know of the run yet."""
        row = [journal_range(run.id)[0], *record[1:]]
        await self.change(*_insert("flowfn_journal", ("place", *Record._fields[1:]), row))

    async def set_call(self, run: Run, token: str, arguments: bytes | None) -> None:
        """Store a run's call and its arguments anew, if `token` still holds it."""
        sql = "UPDATE flowfn_runs SET call = ?, args = ?, defaults = ?, module = ?"
        values = [run.call, run.args, run.defaults, run.module, run.id, token]
        if await self.change(f"{sql} WHERE id = ? AND token = ?", values):
            sql = "UPDATE flowfn_journal SET value = ? WHERE place = ?"
            await self.change(sql, [arguments, journal_range(run.id)[0]])

    async def input(self, run: int) -> bytes | None:
        found = await self.rows(
            "SELECT value FROM flowfn_journal WHERE place = ?", journal_range(run)[:1]
        )
        return found[0][0] if found else None

    # Waits

    async def waits(self, run: int) -> list[Wait]:
        return [wait for _, wait in await self._select_waits("run = ?", [run])]

    async def find_wait(self, thread: str, wait_id: str) -> Wait | None:
        """The wait of this id, in any of a thread's runs."""
        where = "id = ? AND run IN (SELECT id FROM flowfn_runs WHERE thread = ?)"
        found = await self._select_waits(where, [wait_id, thread])
        return found[0][1] if found else None

    async def open_waits(self, runs: Sequence[int]) -> dict[int, list[Wait]]:
        found: dict[int, list[Wait]] = {run: [] for run in runs}
        for chunk in chunks(runs):
            where = f"run IN ({placeholders(len(chunk))}) AND state = 'open'"
            for run, wait in await self._select_waits(where, chunk):
                found[run].append(wait)
        return found

    async def waits_among(self, runs: Sequence[int], ids: Sequence[str]) -> dict[str, Wait]:
        """A few waits of a few runs, by their ids."""
        where = f"run IN ({placeholders(len(runs))}) AND id IN ({placeholders(len(ids))})"
        return {wait.id: wait for _, wait in await self._select_waits(where, [*runs, *ids])}

    async def is_waiting(self, run: int, wait_id: str) -> bool:
        sql = "SELECT 1 FROM flowfn_waits WHERE run = ? AND id = ? AND state = 'open'"
        return bool(await self.rows(sql, [run, wait_id]))

    async def is_receiving(self, run: int, topic: str) -> bool:
        sql = "SELECT 1 FROM flowfn_waits WHERE run = ? AND state = 'open' AND kind = 'receive'"
        return bool(await self.rows(f"{sql} AND key = ? LIMIT 1", [run, topic]))

    async def is_in_line(self, step_id: str) -> bool:
        """Whether a step has a ticket that still waits for a limit."""
        sql = f"SELECT 1 FROM flowfn_tickets WHERE step = ? AND state <= {STANDING} LIMIT 1"
        return bool(await self.rows(sql, [step_id]))

    async def _select_waits(self, where: str, parameters: Sequence[Any]) -> list[tuple[int, Wait]]:
        sql = f"SELECT run, {_WAIT_COLUMNS} FROM flowfn_waits WHERE {where} ORDER BY began"
        return [(run, Wait(*values)) for run, *values in await self.rows(sql, parameters)]

    async def put_wait(self, run: int, wait: Wait) -> None:
        changes = ", ".join(f"{name} = excluded.{name}" for name in _WAIT_FIELDS[1:])
        await self.change(
            f"INSERT INTO flowfn_waits (run, {_WAIT_COLUMNS}) "
            f"VALUES (?, {placeholders(len(_WAIT_FIELDS))}) "
            f"ON CONFLICT (run, id) DO UPDATE SET {changes}",
            [run, *_wait_values(wait)],
        )

    async def withdraw(self, run: int, ids: Sequence[str] | None = None) -> None:
        """Withdraw those of these waits, or of all, that are still open."""
        sql = "UPDATE flowfn_waits SET state = 'withdrawn' WHERE run = ? AND state = 'open'"
        if ids is None:
            await self.change(sql, [run])
        for chunk in chunks(ids or ()):
            await self.change(f"{sql} AND id IN ({placeholders(len(chunk))})", [run, *chunk])

    # Messages

    async def add_message(
        self,
        thread: str,
        topic: str,
        name: str | None,
        value: bytes,
        at: float,
        receipt: str | None = None,
    ) -> bool:
        """Store a message. This gives False if the thread has had one of that name."""
        sql = (
            "INSERT INTO flowfn_messages (thread, topic, name, at, received, receipt, value) "
            "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        )
        state = WAITING if receipt is None else HELD
        return bool(await self.change(sql, [thread, topic, name, at, state, receipt, value]))

    async def messages(self, thread: str, states: Sequence[int] = (WAITING,)) -> list[Message]:
        """A thread's messages in these states, oldest first."""
        sql = (
            f"SELECT {', '.join(Message._fields)} FROM flowfn_messages "
            f"WHERE thread = ? AND received IN ({placeholders(len(states))})"
        )
        return sorted(map(Message._make, await self.rows(sql, [thread, *states])))

    async def waiting_messages(
        self, thread: str, limit: int, topic: str | None = None, after: int = 0
    ) -> list[Message]:
        """The oldest that wait, on one topic or on any, among those with an id past `after`."""
        test, topics = ("", []) if topic is None else ("AND topic = ?", [topic])
        sql = (
            f"SELECT {', '.join(Message._fields)} FROM flowfn_messages WHERE {_WAITING_ON_THREAD} "
            f"AND id > ? {test} ORDER BY received, id LIMIT {limit:d}"
        )
        return list(map(Message._make, await self.rows(sql, [thread, after, *topics])))

    async def last_waiting(self, thread: str) -> int | None:
        """The id of the newest message that waits."""
        sql = f"SELECT id FROM flowfn_messages WHERE {_WAITING_ON_THREAD}"
        found = await self.rows(f"{sql} ORDER BY received DESC, id DESC LIMIT 1", [thread])
        return found[0][0] if found else None

    async def has_message_since(self, thread: str, since: float) -> bool:
        """Whether one that is still to be received came after that time."""
        sql = "SELECT 1 FROM flowfn_messages WHERE thread = ? AND received = 0 AND at > ? LIMIT 1"
        return bool(await self.rows(sql, [thread, since]))

    async def update_message(self, message: Message) -> None:
        sql = "UPDATE flowfn_messages SET received = ?, receipt = ? WHERE id = ?"
        await self.change(sql, [message.received, message.receipt, message.id])
