"""Each of many steps appends one row to `self`. Storage must grow no faster than the rows."""

import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from flowfn import SqliteSaver, entrypoint, interrupt, task

ROWS = {"numbers": lambda n: n, "dicts": lambda n: {"id": n, "name": f"row {n}", "price": n / 2}}


class Table:
    def __init__(self):
        self.rows = []

    @task(inline=True, changes="self")
    def add(self, kind, n):
        self.rows.append(ROWS[kind](n))


def trial(folder, kind, count):
    """The processor's seconds for the first attempt and for the replay, and the bytes per row."""
    path = Path(folder, f"{kind}-{count}.db")
    with SqliteSaver(path, fsync=False) as saver:

        @entrypoint(checkpointer=saver)
        def fill():
            table = Table()
            for n in range(count):
                table.add(kind, n)
            interrupt("go on?")
            return table.rows

        start = time.process_time()
        fill.thread("t").run()
        paused = time.process_time()
        rows = fill.thread("t").resume(True).value
        end = time.process_time()
    assert rows == list(map(ROWS[kind], range(count)))
    with closing(sqlite3.connect(path)) as db:
        (size,) = db.execute("SELECT sum(length(changes)) FROM flowfn_journal").fetchone()
    return paused - start, end - paused, size / count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for kind in ROWS:
            for count in (1000, 10_000):
                first, replay, size = trial(folder, kind, count)
                print(f"{count:,} {kind}: {first:.2f} s, replay {replay:.2f} s, {size:.0f} B a row")
