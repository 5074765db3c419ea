"""A search by shortlist gives what reading every item gives."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks import store as benchmark
from flowfn import DatabaseStore, PostgresSaver, SqliteSaver, SqliteStore
from flowfn._encryption.rewriting import rewrite
from flowfn._model.errors import SerializationError, UsageError
from flowfn._savers import store_items
from flowfn._store import searching, shortlists
from tests.savers.servers import quoted
from tests.store.pgvector import WithPgvector, find_programs

# CI must not leave these out, so there they fail if the server is missing.
with_pgvector = pytest.mark.only_if(bool(find_programs() or os.environ.get("CI")))
PGVECTOR = pytest.param("postgres-pgvector", marks=with_pgvector)

VALUES = [None, 0, 1, 1.0, True, 2.5, "1", "10", "a", "", float("nan"), [1, 2], (1, 2), {"a": 1}]
NAMESPACES = [("a",), ("a", "x"), ("a", "y"), ("b",)]


def embed(texts):
    """Many vectors are equal, and many differ by less than single precision shows."""
    found = []
    for text in texts:
        coarse, fine = random.Random(int(text) % 7), random.Random(int(text) % 40)
        found.append([coarse.gauss(0, 1) + fine.gauss(0, 1e-7) for _ in range(6)])
    return found


INDEX = {"embed": embed, "fields": ["texts[*]"]}


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(searching, "_MANY", 0)
    monkeypatch.setattr(searching, "_SPARE", 1)
    monkeypatch.setattr(searching, "_ROWS_PER_READ", 8)
    monkeypatch.setattr(shortlists, "_WORTH_COPYING", 3)


@pytest.fixture(scope="module")
def pgvector():
    assert find_programs(), "No PostgreSQL has pgvector. Set $PGVECTOR_BIN, as .ci/run does."
    with WithPgvector() as server:
        yield server


@pytest.fixture
def open_store(kind, request, tmp_path):
    """Each call gives another store in the same database, with connections of its own."""
    key = os.urandom(32) if "encrypted" in kind else None
    if "postgres" in kind:
        server = request.getfixturevalue("pgvector" if "pgvector" in kind else "postgres")
        naming = server.new_schema()
        schema = naming.__enter__()
        request.addfinalizer(lambda: naming.__exit__(None, None, None))

    def open_store(key=key, **login):
        if "postgres" in kind:
            saver = PostgresSaver(server.url(schema, **login), encrypt=key)
        else:
            saver = SqliteSaver(tmp_path / "store.db", fsync=False, encrypt=key)
        request.addfinalizer(saver.close)
        return DatabaseStore(saver, index=INDEX)

    if "postgres" in kind:
        open_store.server, open_store.schema = server, quoted(schema)
    return open_store


def fill(store, count=60):
    for number in range(count):
        store.put(("a",), str(number), {"texts": [number], "n": number})


def assert_as_if_all_were_read(store, prefix=("a",), **options):
    found = store.search(prefix, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(searching.Search, "best", searching.Search._of_all)
        assert repr(found) == repr(store.search(prefix, **options)), (prefix, options)
    return found


def count_copies(open_store):
    [(count,)] = open_store.server.sql(
        f"SELECT count(*) FROM {open_store.schema}.flowfn_item_vectors"
    )
    return count


def write_by_chance(chance, store):
    place = chance.choice(NAMESPACES), str(chance.randrange(30))
    if chance.random() < 0.2:
        store.delete(*place)
        return
    value = {field: chance.choice(VALUES) for field in chance.sample("pqr", 2)}
    value["texts"] = [chance.randrange(999) for _ in range(chance.choice([0, 1, 1, 1, 3]))]
    store.put(*place, value, ttl=chance.choice([None, None, None, 0, 60]))


def search_by_chance(chance):
    def wanted():
        operator = chance.choice(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "a", None])
        return {operator: chance.choice(VALUES)} if operator else chance.choice(VALUES)

    return {
        "prefix": chance.choice([(), ("a",), ("a",), ("b",)]),
        "filter": {field: wanted() for field in chance.sample("pqr", chance.choice([0, 1, 1, 2]))},
        "query": chance.choice([None, str(chance.randrange(999)), str(chance.randrange(999))]),
        "limit": chance.choice([1, 3, 10, 200]),
        "offset": chance.choice([0, 0, 4]),
        "refresh_ttl": False,
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "sqlite-encrypted", "postgres", PGVECTOR])
def test_random_searches_between_anothers_writes(kind, open_store):
    chance, reader, writer = random.Random(kind), open_store(), open_store()
    for turn in range(60):
        for _ in range(chance.randrange(6) if turn else 100):
            write_by_chance(chance, writer)
        assert_as_if_all_were_read(reader, **search_by_chance(chance))
    assert "pgvector" not in kind or count_copies(open_store)


@pytest.mark.parametrize("kind", ["sqlite", "postgres", PGVECTOR])
async def test_a_later_search_reads_few_items(open_store, monkeypatch):
    store, read = open_store(), []
    fill(store, 150)
    await store.asearch(("a",), query="3", filter={"n": {"$gt": 5}})
    to_row = store_items._to_row
    monkeypatch.setattr(store_items, "_to_row", lambda *row: read.append(row) or to_row(*row))
    assert [item.key for item in await store.asearch(("a",), filter={"n": 149})] == ["149"]
    assert len(await store.asearch(("a",), query="3", limit=1)) == 1
    assert len(read) < 40


@pytest.mark.parametrize("kind", ["sqlite"])
def test_another_process_writes(open_store, tmp_path):
    fill(store := open_store())
    assert store.search(("a",), filter={"n": -1}) == []
    code = "import flowfn, sys; flowfn.SqliteStore(sys.argv[1]).put(('a',), '7', {'n': -1})"
    subprocess.run([sys.executable, "-c", code, tmp_path / "store.db"], check=True)
    assert [item.key for item in store.search(("a",), filter={"n": -1})] == ["7"]


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_write_that_commits_after_a_later_one_is_seen(open_store):
    fill(store := open_store(), 5)
    items = f"{open_store.schema}.flowfn_items"
    with open_store.server.connect() as slow, slow.transaction():
        slow.execute(
            f"UPDATE {items} SET value = (SELECT value FROM {items} WHERE key = '1') "
            "WHERE key = '2'"
        )
        store.put(("a",), "later", {"n": 9})
        assert len(store.search(("a",), filter={"n": 1})) == 1
    assert len(store.search(("a",), filter={"n": 1})) == 2


def test_a_file_that_was_replaced_is_read_anew(tmp_path):
    with SqliteStore(tmp_path / "a.db") as store, SqliteStore(tmp_path / "b.db") as other:
        store.put(("a",), "k", {"n": 1})
        other.put(("a",), "k", {"n": 2})
        assert store.search(("a",), filter={"n": 2}) == []
        store.close()
        other.close()
        shutil.copy(tmp_path / "b.db", tmp_path / "a.db")
        assert len(store.search(("a",), filter={"n": 2})) == 1


def test_the_first_releases_items_are_found_before_and_after_the_migration(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "compatibility/format_1/flows.db", tmp_path)
    with SqliteStore(tmp_path / "flows.db") as store:
        before = store.search((), filter={"absent": None}, refresh_ttl=False)
        store.put(("new",), "k", {"absent": 1})
        assert store.search((), filter={"absent": None}, refresh_ttl=False) == before != []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_damaged_item_is_not_passed_over(open_store, tmp_path):
    fill(store := open_store(), 5)
    with closing(sqlite3.connect(tmp_path / "store.db")) as database, database:
        database.execute("UPDATE flowfn_items SET value = x'70' WHERE id = 1")
    with pytest.raises(SerializationError, match="The item '0'"):
        store.search(("a",), filter={"n": 3})
    store.delete(("a",), "0")
    assert len(store.search(("a",), filter={"n": 3})) == 1


@pytest.mark.parametrize("kind", ["sqlite", PGVECTOR])
def test_an_item_of_another_model_is_not_passed_over(open_store):
    fill(store := open_store())
    DatabaseStore(store._checkpointer, index={"embed": lambda _: [[1, 2]]}).put(("a",), "k", {})
    with pytest.raises(UsageError, match="embedded with 2 dimensions"):
        store.search(("a",), query="1", limit=1)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_without_numpy(open_store, monkeypatch):
    fill(store := open_store())
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert assert_as_if_all_were_read(store, query="1")


@pytest.mark.parametrize("kind", [PGVECTOR])
def test_items_from_before_the_migration_get_copies(open_store):
    fill(store := open_store())
    open_store.server.sql(f"DELETE FROM {open_store.schema}.flowfn_item_stamps")
    assert assert_as_if_all_were_read(store, query="1")
    assert count_copies(open_store) == 60


@pytest.mark.parametrize("kind", [PGVECTOR])
def test_a_role_that_may_not_create_the_extension(open_store):
    fill(owner := open_store())
    sql, schema = open_store.server.sql, open_store.schema
    sql(
        "DROP EXTENSION IF EXISTS vector CASCADE; CREATE ROLE app LOGIN PASSWORD 'app'; "
        f"GRANT USAGE ON SCHEMA {schema} TO app; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO app"
    )
    assert assert_as_if_all_were_read(open_store(user="app", password="app"), query="1")
    assert not sql("SELECT 1 FROM pg_extension WHERE extname = 'vector'")

    owner.search(("a",), query="1")  # From now on, the role can use it too.
    fill(app := open_store(user="app", password="app"), 70)
    assert assert_as_if_all_were_read(app, query="1")
    assert count_copies(open_store) == 70


@pytest.mark.parametrize("kind", [PGVECTOR])
def test_an_encrypted_database_has_no_copies(open_store):
    fill(plain := open_store())
    before = plain.search(("a",), query="1")
    assert count_copies(open_store) == 60
    store = open_store(key=os.urandom(32))
    rewrite(store._saver, store._saver.encryption)
    assert store.search(("a",), query="1") == before
    assert count_copies(open_store) == 0


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    benchmark.main(["--items", "50", "--only", "sqlite"])
    assert capsys.readouterr().out.count("SQLite") == 5
