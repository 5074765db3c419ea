"""How long a search takes in a large store: `python -m benchmarks.store`.

It starts its own PostgreSQL, which has pgvector if $PGVECTOR_BIN or Debian's packages give one.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy

from flowfn import DatabaseStore, PostgresSaver, SqliteSaver
from flowfn._savers.namespaces import place, seal
from flowfn._savers.tables import chunks
from tests.savers import servers
from tests.store import pgvector

DIMENSIONS = 384
ROUNDS = 5


def embed(texts):
    return [numpy.random.default_rng(list(text.encode())).normal(size=DIMENSIONS) for text in texts]


def fill(store, count):
    """Write the rows that `put` would, but many in a statement."""
    chance = numpy.random.default_rng(0)

    async def insert(numbers, tables):
        vectors = chance.normal(size=(len(numbers), DIMENSIONS))
        vectors /= numpy.linalg.norm(vectors, axis=1, keepdims=True)
        cells = []
        for n, vector in zip(numbers, vectors, strict=True):
            where = ("notes", f"user {n % 100}"), str(n)
            value = {"text": f"note {n}", "n": n, "topic": n % 5000}
            cells += [*place(*where), store._codec.dump(value, seal(b"store", *where))]
            cells.append(DIMENSIONS.to_bytes(4, "little") + vector.astype("<f8").tobytes())
        await tables.change(
            "INSERT INTO flowfn_items (namespace, key, value, vectors, created, updated) VALUES "
            + ", ".join(["(?, ?, ?, ?, 0, 0)"] * len(numbers)),
            cells,
        )

    for numbers in chunks(range(count), 1000):
        written = store._saver.write(partial(insert, numbers), may_block=True)
        written.block()
        written.result()


def measure(name, open_saver, count):
    searches = {
        "filter, few pass": {"filter": {"topic": 7}},
        "filter, a range": {"filter": {"n": {"$gte": count - 10}}},
        "filter, half pass": {"filter": {"n": {"$gte": count // 2}}},
        "vector": {"query": "tea"},
        "vector and filter": {"query": "tea", "filter": {"n": {"$gte": count // 2}}},
    }
    with open_saver() as one, open_saver() as another:
        store, writer = (DatabaseStore(each, index={"embed": embed}) for each in (one, another))
        fill(writer, count)
        for label, options in searches.items():
            times = []
            for turn in range(1 + ROUNDS):
                writer.put(("notes", "user 0"), "new", {"n": turn})  # Each has to catch up.
                began = time.perf_counter()
                found = store.search(("notes",), **options)
                times.append(1000 * (time.perf_counter() - began))
                assert found
            first, *later = times
            figures = f"{first:9.0f}{statistics.median(later):9.0f}{min(later):9.0f}"
            print(f"{name:12}{label:20}{figures}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--encrypt", action="store_true")
    options = parser.parse_args(arguments)
    key = os.urandom(32) if options.encrypt else None
    print(f"{f'{options.items:,} items, in ms':32}{'first':>9}{'median':>9}{'best':>9}")
    with ExitStack() as stack:
        if options.only != "postgres":
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db")
            measure("SQLite", partial(SqliteSaver, path, fsync=False, encrypt=key), options.items)
        if options.only == "sqlite":
            return
        if reason := servers.why_missing():
            raise SystemExit(reason)
        has_pgvector = pgvector.find_programs() is not None
        server = stack.enter_context(
            (pgvector.WithPgvector if has_pgvector else servers.Postgres)()
        )
        name = "pgvector" if has_pgvector and not key else "PostgreSQL"
        measure(name, partial(PostgresSaver, server.url(), encrypt=key), options.items)


if __name__ == "__main__":
    main()
