"""One suite over every store, called from sync code, asyncio and trio."""

import asyncio
import random
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import trio
from langchain_core.embeddings import Embeddings

from flowfn import (
    DatabaseStore,
    InMemoryStore,
    InvalidNamespaceError,
    JsonSerializer,
    PostgresStore,
    SerializationError,
    SqliteSaver,
    SqliteStore,
    UsageError,
)
from flowfn.testing import FakeClock

NS = ("notes",)


def on_asyncio(make_coroutine):
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(make_coroutine())


class Awaited:
    def __init__(self, store, run):
        self.store, self.run = store, run

    def __getattr__(self, name):
        return lambda *a, **k: self.run(lambda: getattr(self.store, "a" + name)(*a, **k))


@pytest.fixture(params=["memory", "sqlite", "postgres", "signed json", "asyncio", "trio"])
def make(request, tmp_path):
    def make_store(**options):
        if request.param in ("memory", "trio"):
            store = InMemoryStore(**options)
            return store if request.param == "memory" else Awaited(store, trio.run)
        if request.param == "postgres":
            return PostgresStore(request.getfixturevalue("postgres_url"), **options)
        if request.param == "sqlite":
            return SqliteStore(tmp_path / "s.db", **options)
        json = {"serializer": JsonSerializer(), "secret": "s"} if "json" in request.param else {}
        store = DatabaseStore(SqliteSaver(tmp_path / "s.db", fsync=False, **json), **options)
        return store if json else Awaited(store, on_asyncio)

    return make_store


def keys(items):
    return [item.key for item in items]


def letters(texts):
    return [[text.count("a"), text.count("b")] for text in texts]


def test_an_item_is_put_replaced_and_deleted(make):
    store = make()
    with FakeClock() as clock:
        born = clock.now()
        store.put(NS, "k", {"n": 1})
        clock.advance(5)
        store.put(NS, "k", {"n": 2})
        item = store.get(NS, "k")
        assert (item.namespace, item.key, item.value) == (NS, "k", {"n": 2})
        assert (item.created_at, item.updated_at) == (born, clock.now())
    store.delete(NS, "k")
    store.delete(NS, "k")
    assert store.get(NS, "k") is None
    assert store.list_namespaces() == []


def test_values_are_copies(make):
    store, value = make(), {"list": [1]}
    store.put(NS, "k", value)
    value["list"].append(2)
    store.get(NS, "k").value["list"].append(3)
    assert store.search(NS)[0].value == {"list": [1]}


def test_labels_and_keys_stay_text(make):
    store = make()
    odd = ["a", "a.b", "ab", "a%", "a_", "'; --", "a\0", "é", "\U0010ffff", "\udcff", "A", "?"]
    for label in odd:
        store.put((label,), label, {})
    store.put(("a", "b"), "deep", {})
    for label in odd:
        assert keys(store.search((label,))) == [label, *(["deep"] if label == "a" else [])]
    assert store.get(("a.b",), "deep") is None
    assert store.list_namespaces(max_depth=1) == sorted((label,) for label in odd)


def test_pages_cover_each_match_once(make, monkeypatch):
    monkeypatch.setattr("flowfn._store.searching._ROWS_PER_READ", 4)
    store, chance, model = make(), random.Random(7), {}
    for n in range(30):
        namespace = ("u", chance.choice("zyx"))
        store.put(namespace, str(n), {"odd": n % 2})
        model.setdefault(namespace, []).append(n)
    ordered = [n for group in model.values() for n in group]
    for wanted, expected in [(None, ordered), ({"odd": 1}, [n for n in ordered if n % 2])]:
        pages = [store.search(("u",), filter=wanted, limit=7, offset=n) for n in range(0, 35, 7)]
        assert [int(item.key) for page in pages for item in page] == expected
    assert store.search(("u",), limit=0) == []


def test_filters(make):
    store = make()
    store.put(NS, "a", {"n": 1, "day": "2026-01-02", "by": {"name": "x", "age": 30}})
    store.put(NS, "b", {"n": 2**60 + 1, "day": "2026-03-01", "tags": ["p", "q"]})
    store.put(NS, "c", {"n": None})
    for wanted, expected in [
        ({"n": {"$gte": 1, "$lt": 2}}, "a"),
        ({"n": {"$gt": 2**60}}, "b"),
        ({"n": {"$ne": 1}}, "bc"),
        ({"day": {"$lte": "2026-02"}}, "a"),
        ({"by": {"age": {"$eq": 30}}}, "a"),
        ({"tags": ["p", "q"]}, "b"),
        ({"tags": ["p"]}, ""),
        ({"n": 1, "day": "2026-03-01"}, ""),
    ]:
        assert "".join(keys(store.search(NS, filter=wanted))) == expected, wanted


def test_ranking(make, monkeypatch):
    monkeypatch.setattr("flowfn._store.searching._ROWS_PER_READ", 2)
    store = make(index={"embed": letters, "fields": ["text", "parts[*]"]})
    store.put(NS, "plain", {"text": "a"}, index=False)
    store.put(NS, "far", {"text": "b"})
    store.put(NS, "mid", {"text": "ab", "kept": True})
    store.put(NS, "near", {"parts": ["b", "aa"]})
    found = store.search(NS, query="a")
    assert keys(found) == ["near", "mid", "far", "plain"]
    assert [item.score for item in found] == [1, pytest.approx(0.5**0.5), 0, None]
    assert keys(store.search(NS, query="a", offset=1, limit=2)) == ["mid", "far"]
    assert keys(store.search(NS, query="a", filter={"kept": True})) == ["mid"]
    store.put(NS, "near", {"text": "a"}, index=False)
    assert keys(store.search(NS, query="a", limit=1)) == ["mid"]


def test_langchain_embeddings(make):
    class Opposite(Embeddings):
        def embed_documents(self, texts):
            return letters(texts)

        def embed_query(self, text):
            return letters([text])[0][::-1]

    store = make(index={"dims": 2, "embed": Opposite(), "fields": ["t"]})
    store.put(NS, "a", {"t": "a"})
    store.put(NS, "b", {"t": "b"})
    assert keys(store.search(NS, query="a")) == ["b", "a"]


def test_a_sentence_transformer_is_asked_to_encode(make):
    class Transformer:
        def __call__(self, features):
            return features.get("input_ids")

        def encode_document(self, texts):
            return letters(texts)

        def encode_query(self, texts):
            return [vector[::-1] for vector in letters(texts)]

    store = make(index={"embed": Transformer(), "fields": ["t"]})
    store.put(NS, "a", {"t": "a"})
    store.put(NS, "b", {"t": "b"})
    assert keys(store.search(NS, query="a")) == ["b", "a"]


@pytest.mark.parametrize("vectors", [[], [[]], [[float("nan")]], [1.0], None])
def test_a_bad_embedding_stores_nothing(vectors):
    store = InMemoryStore(index={"embed": lambda texts: vectors})
    with pytest.raises(UsageError, match="one list of finite numbers"):
        store.put(NS, "k", {})
    assert store.get(NS, "k") is None


async def test_embedding_never_blocks_the_loop():
    threads = []

    def embed(texts):
        threads.append(threading.current_thread())
        return letters(texts)

    async def aembed(texts):
        return letters(texts)

    await InMemoryStore(index={"embed": embed}).aput(NS, "k", {})
    assert threads[0] is not threading.current_thread()
    store = InMemoryStore(index={"embed": aembed})
    await store.aput(NS, "k", {"t": "a"})
    assert (await store.asearch(NS, query="a"))[0].score == 1
    with pytest.raises(UsageError, match="aput"):
        store.put(NS, "k", {})


def test_a_changed_embedding_model_is_noticed(tmp_path):
    SqliteStore(tmp_path / "s.db", index={"embed": letters}).put(NS, "k", {})
    wider = SqliteStore(tmp_path / "s.db", index={"embed": lambda texts: [[1, 2, 3]]})
    with pytest.raises(UsageError, match="put the items again"):
        wider.search(NS, query="a")


def test_ttl(make):
    store = make(ttl={"default_ttl": 1})
    with FakeClock() as clock:
        for key in ("got", "peeked", "idle"):
            store.put(NS, key, {})
        store.put(("found",), "found", {}, ttl=timedelta(seconds=55))
        store.put(("forever",), "forever", {}, ttl=None)
        clock.advance(50)
        assert store.get(NS, "got") and store.get(NS, "peeked", refresh_ttl=False)
        assert store.search(("found",))
        clock.advance(50)
        assert store.get(NS, "peeked") is None
        assert keys(store.search((), refresh_ttl=False)) == ["got", "found", "forever"]
        assert store.sweep_ttl() == 2
        clock.advance(50)
        assert store.list_namespaces() == [("forever",)]
        store.put(NS, "got", {})
        assert store.get(NS, "got").created_at == clock.now()
        assert store.sweep_ttl() == 0


def test_reads_can_leave_ttl_alone(make):
    store = make(ttl={"refresh_on_read": False})
    with FakeClock() as clock:
        store.put(NS, "k", {}, ttl=1)
        clock.advance(50)
        assert store.get(NS, "k")
        clock.advance(11)
        assert store.get(NS, "k") is None


@pytest.mark.parametrize(
    ("call", "error", "hint"),
    [
        (lambda s: s.put("notes", "k", {}), InvalidNamespaceError, "tuple of text"),
        (lambda s: s.search("notes"), InvalidNamespaceError, "tuple of text"),
        (lambda s: s.put(NS, "k", "text"), UsageError, "values are dicts"),
        (lambda s: s.put(NS, "k", {"l": threading.Lock()}), SerializationError, "'k'"),
        (lambda s: s.put(NS, "k", {}, ttl=-1), UsageError, "minutes"),
        (lambda s: s.search(NS, limit=-1), UsageError, "limit="),
        (lambda s: s.search(NS, filter={"n": {"$like": 1}}), ValueError, r"\$gte"),
        (lambda s: InMemoryStore(index={"embed": "model"}), UsageError, "init_embeddings"),
        (lambda s: InMemoryStore(ttl=5), UsageError, "default_ttl"),
        (lambda s: InMemoryStore(ttl={"default": 5}), UsageError, "default_ttl"),
        (lambda s: SqliteStore(object()), UsageError, "takes a path"),
    ],
)
def test_bad_input(call, error, hint):
    with pytest.raises(error, match=hint):
        call(InMemoryStore())


@pytest.mark.slow
def test_threads_and_another_process_share_a_file(tmp_path):
    path = str(tmp_path / "s.db")
    script = "import flowfn, sys; flowfn.SqliteStore(sys.argv[1]).put(('notes',), 'other', {})"
    with subprocess.Popen([sys.executable, "-c", script, path]), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: SqliteStore(path).put(NS, str(n), {}), range(20)))
    assert set(keys(SqliteStore(path).search(NS, limit=99))) == {"other", *map(str, range(20))}


def test_a_signed_value_cannot_be_moved(tmp_path):
    store = DatabaseStore(SqliteSaver(tmp_path / "s.db", secret="s"))
    store.put(NS, "a", {})
    with closing(sqlite3.connect(tmp_path / "s.db")) as db, db:
        db.execute("UPDATE flowfn_items SET key = ?", [b"b"])
    with pytest.raises(SerializationError, match=r"'b'.*signature"):
        store.get(NS, "b")


def test_work_does_not_grow_with_the_store():
    store = InMemoryStore(ttl={"default_ttl": 60})

    def instructions():
        ticks = []
        raw = store._checkpointer._saver._writer._open[0]
        raw.set_progress_handler(lambda: ticks.append(1), 1)
        store.put(("m", "x"), "0", {})
        store.get(("m", "x"), "0")
        store.search(("m",), limit=3)
        store.list_namespaces(prefix=("m",))
        raw.set_progress_handler(None, 1)
        return len(ticks)

    def fill(numbers):
        for n in numbers:
            for namespace in (("a", str(n)), ("m", "x"), ("z",)):
                store.put(namespace, str(n), {})

    fill(range(5))
    instructions()  # Newer versions of SQLite also tick while they prepare a statement.
    small = instructions()
    fill(range(5, 300))
    assert instructions() == small > 0
