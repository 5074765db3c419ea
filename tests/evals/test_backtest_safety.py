"""A backtest can be pointed at production."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import flowfn
from flowfn import PostgresSaver, SqliteSaver, entrypoint, task
from flowfn.evals import backtest
from tests.compatibility import stored_programs
from tests.savers.servers import quoted


def contents(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump()), sorted(os.listdir(path.parent))


@task
def double(n):
    return 2 * n


def doubled(n):
    return double(n).result()


@pytest.fixture
def production(tmp_path):
    """A flow whose body, task or scorer can be made to try a write, and the writes to try."""
    path, acts = tmp_path / "runs.db", {}
    with SqliteSaver(path, fsync=False) as saver:
        store, cache = flowfn.DatabaseStore(saver), flowfn.DatabaseCache(saver)
        other = entrypoint(doubled, checkpointer=saver)

        @task(cache_policy=flowfn.CachePolicy(), limit=flowfn.Limit("api", concurrency=1))
        def work():
            acts.get("task", int)()
            return len(acts)

        @entrypoint(checkpointer=saver, store=store, cache=cache, on_failure=acts.get)
        def flow():
            acts.get("body", int)()
            return work().result()

        @task(transaction=path)
        def book():
            flowfn.current_transaction().execute("CREATE TABLE bookings (x)")

        def join():
            with closing(sqlite3.connect(path)) as connection:
                connection.execute("BEGIN")
                other.thread("new", connection=connection).enqueue(1)
                connection.commit()

        other.thread("old").run(1)
        flow()
        writes = {
            "run": lambda: other.thread("new").run(1),
            "enqueue": lambda: other.thread("new").enqueue(1),
            "join": join,
            "send": lambda: other.thread("old").send("topic", 1),
            "delete": lambda: saver.delete_thread("old"),
            "spawn": lambda: other.spawn(1).result(),
            "put": lambda: store.put(("a",), "b", {}),
            "own store": lambda: flowfn.get_store().put(("a",), "b", {}),
            "clear": lambda: work.clear_cache(cache),
            "transaction": lambda: book().result(),
        }
        yield path, flow, [work, book], acts, writes


@pytest.mark.parametrize("where", ["body", "task", "scorer"])
def test_no_write_gets_through(production, where):
    path, flow, named, acts, writes = production
    before = contents(path)
    for name, write in writes.items():
        acts[where] = write
        stopped = ["failed" if (name, where) == ("join", "body") else "diverged"]
        scorers = {"score": lambda: acts.get("scorer", int)() or 1}
        [result] = backtest(flow, rerun=named, scorers=scorers).results
        assert result.score_errors if where == "scorer" else result.status in stopped, name
        assert contents(path) == before, name


def test_a_named_task_passes_the_cache_and_its_failure_calls_no_handler(production):
    path, flow, named, acts, _ = production
    before, acts["nothing"] = contents(path), None
    assert backtest(flow, rerun=named).results[0].output == 1
    acts["task"] = lambda: 1 / 0
    assert backtest(flow, rerun=named).counts == {"failed": 1}
    assert contents(path) == before


def test_new_code_gets_a_scratch_folder_that_goes_again(production):
    path, flow, named, acts, _ = production
    before, files = contents(path), []

    def write():
        files.append(flowfn.scratch_dir() / "notes")
        files[0].write_text("x")

    acts["task"] = write
    assert backtest(flow, rerun=named).counts == {"changed": 1}
    assert (files[0].parent.exists(), contents(path)) == (False, before)


def test_a_run_that_had_a_scratch_folder_is_unchecked(tmp_path):
    with SqliteSaver(tmp_path / "runs.db") as saver:
        flow = entrypoint(lambda: flowfn.scratch_dir().name, checkpointer=saver)
        flow()
        assert backtest(flow).counts == {"unchecked": 1}


@pytest.mark.parametrize("key", [None, os.urandom(32)], ids=["plain", "encrypted"])
def test_a_read_only_file_in_a_read_only_folder(tmp_path, key):
    (folder := tmp_path / "data").mkdir()
    with SqliteSaver(path := folder / "runs.db", encrypt=key) as saver:
        entrypoint(doubled, checkpointer=saver)(4)
    before = path.read_bytes()
    path.chmod(0o444)
    folder.chmod(0o555)
    try:
        with SqliteSaver(path, encrypt=key) as saver:
            report = backtest(entrypoint(doubled, checkpointer=saver), rerun=[double])
    finally:
        folder.chmod(0o755)
    assert (report.counts, report.results[0].output) == ({"same": 1}, 8)
    assert (path.read_bytes(), os.listdir(folder)) == (before, ["runs.db"])


def test_a_writable_backup_that_is_not_in_wal_mode_keeps_its_bytes(tmp_path):
    with SqliteSaver(path := tmp_path / "runs.db") as saver:
        entrypoint(doubled, checkpointer=saver)(4)
    (folder := tmp_path / "backups").mkdir()
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM INTO ?", [str(backup := folder / "runs.db")])
    before = backup.read_bytes()
    with SqliteSaver(backup) as saver:
        report = backtest(entrypoint(doubled, checkpointer=saver), rerun=[double])
    assert (report.counts, report.results[0].output) == ({"same": 1}, 8)
    assert (backup.read_bytes(), os.listdir(folder)) == (before, ["runs.db"])


def test_format_1_is_read_and_not_migrated(tmp_path):
    source = Path(stored_programs.__file__).with_name("format_1") / "flows.db"
    path = shutil.copyfile(source, tmp_path / "flows.db")
    path.chmod(0o444)
    stored_programs.ran.clear()
    with SqliteSaver(path) as saver:
        flow, chat = stored_programs.flows(saver)[:2]
        assert (backtest(flow).counts, backtest(chat).counts) == ({"same": 2}, {"same": 5})
    assert (path.read_bytes(), stored_programs.ran) == (source.read_bytes(), [])


def test_a_role_that_may_only_read(postgres, schema, postgres_url):
    with PostgresSaver(postgres_url) as saver:
        entrypoint(doubled, checkpointer=saver).thread("t", labels={"a": "b"}).run(4)
    postgres.sql(
        f"CREATE ROLE tryer LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA {quoted(schema)} TO tryer; "
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {quoted(schema)} TO tryer"
    )
    with PostgresSaver(postgres.url(schema, "tryer", "x")) as saver:
        flow = entrypoint(doubled, checkpointer=saver)
        assert backtest(flow, rerun=[double], labels={"a": "b"}, since=60).counts == {"same": 1}
