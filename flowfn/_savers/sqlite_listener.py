"""Wake a worker when another connection commits to its SQLite file.

SQLite tells nobody of a commit, but a connection can ask in microseconds whether there was one.
That also finds the runs that an application enqueues in a transaction of its own.
"""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from flowfn._concurrency.signal import Wakeup

if TYPE_CHECKING:
    from flowfn._savers.sqlite import LazyConnection

# A run starts after half of this on average. To ask more often would take over 1% of a core.
_INTERVAL = 0.032
_LONGEST_JOIN = 2.0


@contextmanager
def listening(writer: LazyConnection, wake: Callable[[], object]) -> Iterator[None]:
    """It asks the saver's writer, so that the worker's own commits do not count."""
    stopped = Wakeup()

    def watch() -> None:
        seen = None
        while not stopped.wait(_INTERVAL):
            with suppress(sqlite3.Error, OSError):  # The worker's polls report a fault that lasts.
                if (version := _version(writer)) != seen:
                    seen = version
                    wake()

    thread = threading.Thread(target=watch, name="flowfn", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(_LONGEST_JOIN)


def _version(writer: LazyConnection) -> object:
    with writer.lock:
        if (files := writer.files) is None:  # It is closed until the next write, as after a fork.
            return None
        ask = files.connection.execute
        return files, files.during(lambda: ask("PRAGMA data_version").fetchall(), writing=False)
