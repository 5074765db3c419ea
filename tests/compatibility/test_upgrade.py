"""This version on a database of the first release, and beside a process of it that still runs."""

import os
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from flowfn import PostgresSaver, SqliteSaver, StorageError, Worker, prune
from flowfn._savers import migration
from flowfn._savers.schema import MIGRATION
from tests.cli.support import copy, flowfn
from tests.compatibility import upgraded_programs as programs
from tests.compatibility.released import ReleaseRaised, released
from tests.compatibility.upgraded_programs import BEFORE_THE_STOP, RESULT, STATUSES
from tests.savers.servers import quoted
from tests.trials import migration as trial
from tests.trials.processes import PATIENCE, Child, open_saver

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)


class SqliteDatabase:
    def __init__(self, path):
        self.location = str(path)

    def sql(self, query):
        with closing(sqlite3.connect(self.location, isolation_level=None)) as connection:
            return connection.execute(query).fetchall()

    def layout(self):
        return self.sql("SELECT type, name, sql FROM sqlite_master ORDER BY name")


class PostgresDatabase:
    def __init__(self, server, schema):
        self.location, self._server, self._schema = server.url(schema), server, schema

    def sql(self, query):
        with self._server.connect() as connection:
            connection.execute(f"SET search_path = {quoted(self._schema)}")
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else None

    def layout(self):
        ours = "(SELECT oid FROM pg_namespace WHERE nspname = current_schema)"
        tables = f"(SELECT oid FROM pg_class WHERE relnamespace = {ours})"
        return self.sql(f"""
            SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type, is_nullable,
                column_default, collation_name, is_identity)
            FROM information_schema.columns WHERE table_schema = current_schema
            UNION SELECT pg_get_indexdef(indexrelid, 0, true) FROM pg_index
                WHERE indrelid IN {tables}
            UNION SELECT pg_get_triggerdef(oid, true) FROM pg_trigger WHERE tgrelid IN {tables}
            UNION SELECT proname || prosrc FROM pg_proc WHERE pronamespace = {ours}
            ORDER BY 1""")


def contents(database):
    names = "meta", "runs", "journal", "results", "waits", "messages"
    return [Counter(database.sql(f"SELECT * FROM flowfn_{name}")) for name in names]


def format_of(database):
    return database.sql("SELECT format FROM flowfn_meta")[0][0]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with released(tmp_path_factory.mktemp("released")) as process:
        yield process


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return SqliteDatabase(tmp_path / "runs.db")
    return PostgresDatabase(*map(request.getfixturevalue, ["postgres", "schema"]))


@pytest.fixture
def old(release, database):
    """The first release, which has made the database and keeps it open."""
    release(f"use_database({database.location!r})")
    programs.ran.clear()
    return release


@pytest.fixture
def new(old, database):
    with open_saver(database.location) as checkpointer:
        yield checkpointer


@pytest.fixture
def waiting(old):
    assert old("leave_a_run_of_each_status()") == STATUSES


def check_all_finish(checkpointer, finish):
    flow = programs.flows(checkpointer)[0]
    flow.thread("paused").answer("yes")
    finish(flow)
    assert [flow.thread(status).outcome().value for status in STATUSES] == [RESULT] * 4
    left = [(status, kind) for status in STATUSES for kind in ("stop", "last")]
    assert programs.ran == Counter([*left, *(("queued", kind) for kind in BEFORE_THE_STOP)])


def by_a_worker(flow):
    Worker(flow).run(until_idle=True)


def by_the_same_calls(flow):
    for status in STATUSES:
        flow.thread(status).run(*programs.call_for(status))


@pytest.mark.parametrize("finish", [by_a_worker, by_the_same_calls])
def test_waiting_runs_finish_and_repeat_nothing(waiting, new, database, finish):
    check_all_finish(new, finish)
    assert format_of(database) == 2
    assert database.sql("SELECT DISTINCT format FROM flowfn_runs") == [(1,)]


def test_a_migrated_schema_equals_a_fresh_one(new, database, request, tmp_path):
    before = database.layout()
    new.delete_thread("none")
    with ExitStack() as stack:
        if isinstance(new, SqliteSaver):
            fresh = SqliteDatabase(tmp_path / "fresh.db")
        else:
            server = request.getfixturevalue("postgres")
            fresh = PostgresDatabase(server, stack.enter_context(server.new_schema()))
        stack.enter_context(open_saver(fresh.location)).delete_thread("none")
        assert before != database.layout() == fresh.layout()
        assert contents(database) == contents(fresh)


def test_a_killed_migration_loses_nothing(waiting, new, database):
    before = database.layout(), contents(database)
    for after in (2, len(MIGRATION)):
        with Child(trial.die_in_migration, database.location, after) as child:
            with pytest.raises(EOFError):
                child.receive()
            assert child.kill()
        assert (database.layout(), contents(database)) == before
    check_all_finish(new, by_a_worker)


def test_many_processes_migrate_at_once_while_an_old_worker_works(old, database):
    old("[thread(n).enqueue(n, 3) for n in range(20)]")
    with ExitStack() as stack:
        children = [
            stack.enter_context(Child(trial.migrate_with_the_others, database.location, number))
            for number in range(4)
        ]
        assert [child.receive() for child in children] == [[]] * 4
        old("start_working()")
        stack.callback(old, "stop_working()")
        list(map(Child.send, children))
        assert [child.receive() for child in children] == [0, 1, 2, 3]
        assert old(f"[thread(n).wait({PATIENCE}).value for n in range(20)]") == [3] * 20
    assert old("threads_that_ran()") == sorted([*range(20)] * 3)


def test_a_later_statement_reaches_a_database_that_had_the_earlier_ones(new, database, monkeypatch):
    async def read(tables):
        return await tables.rows("SELECT r.format, r.rank FROM flowfn_runs AS r WHERE r.rank < 9")

    programs.flows(new)[1].thread("t").run("t")
    later = [*MIGRATION, "ALTER TABLE flowfn_runs ADD COLUMN rank BIGINT NOT NULL DEFAULT 7"]
    monkeypatch.setattr(migration, "MIGRATION", later)
    for module in ("migration", "saver", "postgres.driver"):
        monkeypatch.setattr(f"flowfn._savers.{module}.LATEST", migration.Version(2, len(later)))
    with open_saver(database.location) as newer:
        assert newer._saver.read(read, may_block=True).result() == [(2, 7)]
        assert newer._saver.migrate()
        assert database.sql("SELECT rank FROM flowfn_runs") == [(7,)]
    monkeypatch.undo()
    with open_saver(database.location) as ours, pytest.raises(StorageError, match="Upgrade"):
        programs.flows(ours)[1].threads()


def test_the_trial(database, tmp_path):
    trial.migration(database.location, tmp_path, runs=5, steps=5, limit_ms=1000 * PATIENCE).check()


# Reading


def check_reads(checkpointer):
    flow = programs.flows(checkpointer)[0]
    assert {each.thread_id: each.status for each in flow.threads()} == {s: s for s in STATUSES}
    assert len(flow.thread("paused").steps()) == len(BEFORE_THE_STOP) + 2
    assert flow.thread("paused").outcome().interrupts[0].value["pay"] == programs.Order(10)
    assert prune(checkpointer, older_than=0, status="paused", dry_run=True).threads == ("paused",)


def test_reading_does_not_migrate(waiting, new, database, tmp_path):
    before = database.layout(), contents(database)
    check_reads(new)
    with SqliteSaver(tmp_path / "copy.db") as target:
        assert copy(new, target).runs == 4
        check_all_finish(target, by_a_worker)
    assert (database.layout(), contents(database)) == before


def test_a_reader_notices_a_migration_by_another(old, new, database):
    old("thread('old').run('old')")
    flow = programs.flows(new)[1]
    assert [each.thread_id for each in flow.threads()] == ["old"]
    with open_saver(database.location) as another:
        programs.flows(another)[1].thread("new").run("new", 2)
    assert [each.value for each in flow.threads()] == [2, 1]


@on_sqlite
async def test_reading_under_asyncio(old, new, database):
    old("thread('old').run('old')")
    for _ in range(2):  # The second read finds the file open.
        assert (await programs.flows(new)[1].thread("old").aoutcome()).value == 1
    assert format_of(database) == 1


@on_sqlite
@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_read_only_file(waiting, old, new, database, is_in_use):
    if not is_in_use:
        old("here.saver.close()")
    path = Path(database.location)
    path.chmod(0o444)
    before = path.read_bytes(), sorted(os.listdir(path.parent))
    check_reads(new)
    with pytest.raises(StorageError, match="read-only"):
        new.delete_thread("paused")
    assert (path.read_bytes(), sorted(os.listdir(path.parent))) == before


@on_sqlite
def test_a_read_only_file_that_changes_during_a_read_is_read_again(old, new, database):
    old("thread('first').run('first'), here.saver.close()")
    os.chmod(database.location, 0o444)
    counts = []

    async def read(tables):
        counts.append(len(await tables.current_runs()))
        if len(counts) == 1:
            os.chmod(database.location, 0o644)
            old("thread('second').run('second'), here.saver.close()")
            os.chmod(database.location, 0o444)
        return counts[-1]

    assert new._saver.read(read, may_block=True).result() == 2


@on_postgres
def test_a_role_that_may_not_alter_tables(waiting, database, postgres, schema):
    database.sql(
        f"CREATE ROLE app LOGIN PASSWORD 'hidden'; GRANT USAGE ON SCHEMA {quoted(schema)} TO app; "
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {quoted(schema)} TO app"
    )
    url = postgres.url(schema, "app", "hidden")
    with PostgresSaver(url) as app:
        check_reads(app)
        database.sql(
            f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {quoted(schema)} TO app"
        )
        with pytest.raises(StorageError, match="Run `flowfn migrate --db URL` once") as caught:
            app.delete_thread("paused")
        assert ("hidden" in str(caught.value), format_of(database)) == (False, 1)
        assert flowfn("migrate", "--db", database.location).out == "Migrated to storage format 2.\n"
        check_all_finish(app, by_a_worker)


@on_postgres
def test_a_migration_gives_way_to_a_backup(old, database, postgres, schema):
    with postgres.connect() as backup, PostgresSaver(database.location, timeout=0.1) as impatient:
        backup.execute(f"BEGIN; LOCK {quoted(schema)}.flowfn_runs IN ACCESS SHARE MODE")
        with pytest.raises(StorageError, match=r"could not be migrated.*lock timeout"):
            impatient.setup()
        assert old("thread('t').run('t').value") == 1
        backup.execute("COMMIT")
        impatient.setup()
    assert format_of(database) == 2


@on_sqlite
def test_only_migrate_among_these_commands_migrates(old, database, tmp_path):
    old("thread('t').run('t', asks=True)")
    db, app = ["--db", database.location], tmp_path / "app.py"
    app.write_text(f"import flowfn, {programs.__name__} as p\nplain = flowfn.entrypoint(p.plain)")
    assert "Go on?" in flowfn("ls", *db).out
    assert "use" in flowfn("show", "t", *db).out
    assert "1 unfinished run: 1 ok." in flowfn("check", app, *db).out
    assert format_of(database) == 1
    assert flowfn("migrate", "--json", *db).json == {"format": 2, "migrated": True}
    assert "already" in flowfn("migrate", *db).out


# Beside the first release


def test_an_old_process_can_do_nothing_to_a_new_run(old, new, database):
    flow = programs.flows(new)[1]
    flow.thread("paused").run("paused", asks=True)
    flow.thread("done").run("done")
    flow.thread("queued").enqueue("queued")
    before = contents(database)
    calls = ["run('x')", "start('x')", "enqueue('x')", "resume()", "resume(1)", "answer(1)"]
    calls += ["redo('use')", "fork('other')", "send('topic', 1)", "cancel()", "delete()"]
    for code in (f"thread({name!r}).{call}" for name in ("paused", "queued") for call in calls):
        with pytest.raises(ReleaseRaised, match=r"ThreadConflict.*storage format 2"):
            old(code)
    for code in (
        "command('paused', 'answer', 1)",
        "command('paused', 'cancel')",
        "command('queued', 'cancel')",
        "command('done', 'redo', 'use')",
        "command('done', 'fork', 'other', None)",
        "here.saver.delete_thread('paused')",
        "flowfn.prune(here.saver, older_than=0)",
    ):
        with pytest.raises(ReleaseRaised, match=r"StorageError.*format 2.*Upgrade flowfn"):
            old(code)
    old("work_until_idle()")
    assert (contents(database), old("threads_that_ran()")) == (before, [])
    assert flow.thread("paused").resume("yes").value == "yes"
    assert prune(new, older_than=0, flow=flow.name).threads == ("done", "paused")


def test_an_old_worker_goes_on_with_old_runs_behind_any_number_of_new_ones(old, new, database):
    flow = programs.flows(new)[1]
    old("thread('asks').run('asks', asks=True)")
    for number in range(20):  # More than it looks at in one go.
        flow.thread(number).enqueue(number)
    old("thread('shared').enqueue('old')")
    flow.thread("shared").enqueue("new", 2)
    flow.thread("asks").answer("yes")
    old("work_until_idle()")
    assert old("threads_that_ran()") == ["asks", "old"]
    assert flow.thread("asks").outcome().value == "yes"
    by_a_worker(flow)
    assert [run.value for run in flow.thread("shared").runs()] == [1, 2]
    assert Counter(name for name, _ in programs.ran.elements()) == Counter(
        [*range(20), *["new"] * 2]
    )
    formats = "SELECT format FROM flowfn_runs WHERE thread = 'shared' ORDER BY id"
    assert database.sql(formats) == [(1,), (2,)]
