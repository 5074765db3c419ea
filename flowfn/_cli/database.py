"""A checkpointer as the commands see it that lack the user's code: it loads no pickle."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from flowfn._api.operations import Records
from flowfn._checkpointers.base import LEASE_SECONDS, Checkpointer, SqliteSaver
from flowfn._checkpointers.opening import default_checkpointer, to_checkpointer
from flowfn._checkpointers.postgres import PostgresSaver
from flowfn._cli.options import Refusal
from flowfn._cli.values import read_value
from flowfn._codec.codec import Codec
from flowfn._codec.serializers import JsonSerializer
from flowfn._hosts.calling import blocking
from flowfn._model.options import check_text, to_thread_id
from flowfn._model.records import Run, Wait
from flowfn._runs.answers import Answer
from flowfn._runs.runs import Address, Snapshot, status_of
from flowfn._savers.sqlite import SQLITE, is_read_only
from flowfn._savers.tables import Tables

SHORT_ID = 8
_SHORTEST_ID = 4


def require_runs(checkpointer: Checkpointer) -> None:
    """Refuse a checkpointer that does not exist. Opening it would make its file and its tables."""
    if isinstance(checkpointer, PostgresSaver) and not checkpointer._postgres.has_tables():
        raise Refusal(
            f"There is no checkpointer at {checkpointer!r}. Check the URL, which may end in "
            "?schema=NAME."
        )
    if not isinstance(checkpointer, SqliteSaver):
        return
    path = checkpointer.path
    advice = (
        "Name it with --db or $FLOWFN_CHECKPOINTER, or change to the folder that the flow ran in."
    )
    if not os.path.isfile(path):
        raise Refusal(f"There is no checkpointer at {path!r}. {advice}")
    if is_read_only(path):  # The saver makes nothing there, and this would leave a log.
        return
    try:
        with closing(sqlite3.connect(path)) as connection:
            has_tables = bool(connection.execute(SQLITE.has_meta).fetchall())
    except sqlite3.OperationalError:  # It is locked, say. The saver waits, or explains.
        return
    except sqlite3.DatabaseError:
        has_tables = False
    if not has_tables:
        raise Refusal(f"{path!r} is not a flowfn checkpointer, and was left as it is. {advice}")


def open_database(location: str | None) -> Checkpointer:
    found = default_checkpointer() if location is None else to_checkpointer(location)
    require_runs(found)
    codec = Codec(JsonSerializer(), secret=os.environ.get("FLOWFN_SECRET") or None)
    return Checkpointer(found._saver, codec, LEASE_SECONDS)


def open_thread(location: str | None, thread: str) -> Records:
    return Records(open_database(location), Address(to_thread_id(thread)))


async def snapshot_in(tables: Tables, run: Run) -> Snapshot:
    """Read a run without its result, which may be large and is not shown."""
    waits = (await tables.open_waits([run.id]))[run.id]
    return Snapshot(run, status_of(run, await tables.now()), waits, None)


def snapshot_of(records: Records) -> Snapshot:
    found: Snapshot = blocking(records.read, snapshot_in)
    return found


def whole_id(given: str, ids: Iterable[str]) -> str:
    """The one id that begins so. Anything else is left for the library to find or refuse."""
    found = [each for each in ids if len(given) >= _SHORTEST_ID and each.startswith(given)]
    return found[0] if len(found) == 1 else given


def schema_of(wait: Wait) -> Any:
    return None if wait.schema is None else json.loads(wait.schema)


def read_answer(records: Records, typed: str, to: str | None, by: str | None) -> Answer:
    """Read a typed answer by the schema of the question that it is for."""
    for option, text in (("--to", to), ("--by", by)):
        if text is not None:
            check_text(option, text)
    waits: list[Wait] = blocking(records.read, lambda tables, run: tables.waits(run.id))
    asked = [wait for wait in waits if wait.kind == "interrupt"]
    if to is not None and all(to != wait.key for wait in asked):
        to = whole_id(to, (wait.id for wait in asked))
    fitting = [wait for wait in asked if to is None or to in (wait.id, wait.key)]
    waiting = [wait for wait in fitting if wait.state == "open"]
    if len(waiting) == 1:
        # By its id, so that it cannot land on a question that is asked meanwhile.
        return Answer(read_value(typed, schema_of(waiting[0])), waiting[0].id, by)
    is_repeat = not waiting and fitting and fitting[-1].state == "answered"
    return Answer(read_value(typed, schema_of(fitting[-1]) if is_repeat else None), to, by)
