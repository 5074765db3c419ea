import os
import sqlite3
import sys
from contextlib import closing

import pytest

from flowfn import InMemorySaver, SqliteSaver, StorageError, entrypoint, task
from tests.hosts.support import LOOPS, call
from tests.savers.test_contract import Database, record
from tests.trials.big_map import usage
from tests.trials.processes import call_in_child


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def run(path, caller="sync", **options):
    with SqliteSaver(path, **options) as saver:
        return call(caller, entrypoint(abs, checkpointer=saver).thread("t"), "run", -1).value


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def files(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes.")
def test_new_files_are_private(tmp_path):
    folder = tmp_path / "new" / "é ?#%20"
    old = os.umask(0)
    try:
        with SqliteSaver(folder / "runs.db") as saver:
            entrypoint(abs, checkpointer=saver)(1)
            modes = {each.name: each.stat().st_mode & 0o777 for each in folder.iterdir()}
    finally:
        os.umask(old)
    assert modes == dict.fromkeys(["runs.db", "runs.db-wal", "runs.db-shm"], 0o600)


def growth_from_commits_of_every_size(parent, path):
    with SqliteSaver(path, fsync=False) as saver:
        db, value = Database(saver._saver), bytes(200_000)
        run, before = db.new(), usage()[1]
        for count in range(1, 25):
            places = range(100 * count, 101 * count)
            assert db.append(run.id, "mine", [record(seq)._replace(value=value) for seq in places])
        return usage()[1] - before


@pytest.mark.slow
def test_committed_values_do_not_stay_in_memory(path):
    assert call_in_child(growth_from_commits_of_every_size, path) < 20e6  # Of 60 MB.


def test_closing_leaves_one_file(path):
    assert run(path) == run(path, "asyncio") == 1
    assert list(files(path.parent)) == ["runs.db"]


def test_it_shares_a_database_with_an_application(path):
    sql(path, "CREATE TABLE runs AS SELECT 7 AS x")
    assert run(path) == 1
    assert sql(path, "SELECT x FROM runs") == [(7,)]
    names = [name for (name,) in sql(path, "SELECT name FROM sqlite_master")]
    assert [name for name in names if not name.startswith(("flowfn_", "sqlite_"))] == ["runs"]


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
class TestRefusals:
    def refuses(self, path, caller, why):
        before = files(path.parent)
        with pytest.raises(StorageError, match=why) as caught:
            run(path, caller)
        assert repr(str(path)) in str(caught.value)
        with pytest.raises(StorageError, match=why):
            call(caller, entrypoint(abs, checkpointer=path), "threads")
        assert files(path.parent) == before

    def test_a_newer_format(self, path, caller):
        run(path)
        sql(path, "UPDATE flowfn_meta SET format = format + 1")
        sql(path, "PRAGMA journal_mode = DELETE")
        self.refuses(path, caller, "Upgrade flowfn")

    @pytest.mark.parametrize("text", ["x", "notes\n" * 1000], ids=["short", "long"])
    def test_a_file_that_is_no_database(self, path, caller, text):
        path.write_text(text)
        self.refuses(path, caller, "not a SQLite database.*another path")

    def test_a_read_only_file_without_tables(self, path, caller):
        sql(path, "CREATE TABLE other (x)")
        path.chmod(0o444)
        self.refuses(path, caller, "read-only.*Allow writing")

    def test_a_read_only_file_is_read_but_not_written(self, path, caller):
        run(path)
        path.chmod(0o444)
        before = files(path.parent)
        with pytest.raises(StorageError, match=r"runs\.db.*read-only.*Allow writing"):
            run(path, caller)
        [found] = call(caller, entrypoint(abs, checkpointer=path), "threads")
        assert (found.value, files(path.parent)) == (1, before)

    def test_a_folder(self, tmp_path, caller):
        with pytest.raises(StorageError, match=r"is a folder.*runs\.db"):
            run(tmp_path, caller)

    def test_a_path_below_a_file(self, path, caller):
        path.write_text("notes")
        with pytest.raises(StorageError, match="cannot be created"):
            run(path / "runs.db", caller)


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_only_a_write_puts_a_file_into_wal_mode(path, caller):
    run(path)
    sql(path, "PRAGMA journal_mode = DELETE")
    before = files(path.parent)
    with SqliteSaver(path) as saver:
        flow = entrypoint(abs, checkpointer=saver)
        assert [each.value for each in call(caller, flow, "threads")] == [1]
        assert files(path.parent) == before
        call(caller, flow.thread("u"), "run", -2)
        assert sorted(each.value for each in call(caller, flow, "threads")) == [1, 2]
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_a_database_that_stays_locked_is_an_error_that_passes(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError, match="locked"):
            run(path, timeout=0)
    assert run(path) == 1


def test_in_memory_a_reader_and_a_cancel_find_every_step_recorded():
    seen, ran = [], []

    @task
    def step(number):
        ran.append(number)
        if number in (3, 6):
            seen.append([each.status for each in thread.steps()].count("done"))
        if number == 8:
            thread.cancel()

    thread = entrypoint(
        lambda: [step(number).result() for number in range(12)], checkpointer=InMemorySaver()
    ).thread("t")
    assert thread.run().status == "cancelled"
    assert (seen, ran) == ([3, 6], list(range(9)))
    assert [each.status for each in thread.steps()].count("done") == 8
