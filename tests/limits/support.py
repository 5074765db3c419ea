import threading
from contextlib import contextmanager

from flowfn._limits import report
from tests.trials.processes import PATIENCE, wait_until


class Door:
    """Bodies wait at it until their item is let through. It notes who came, and the peak."""

    def __init__(self):
        self.came, self.peak, self._inside = [], 0, 0
        self._open, self._changed = set(), threading.Condition()

    def __call__(self, item):
        with self.visit(item), self._changed:
            assert self._changed.wait_for(lambda: self._open & {item, all}, PATIENCE)
        return item

    @contextmanager
    def visit(self, item):
        with self._changed:
            self.came.append(item)
            self._inside += 1
            self.peak = max(self.peak, self._inside)
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1

    def open(self, item=all):
        with self._changed:
            self._open.add(item)
            self._changed.notify_all()

    def wait_for(self, item):
        wait_until(lambda: item in self.came, f"{item} has come")


def read(saver, transaction):
    return saver._saver.read(transaction, may_block=True).result()


def count_waiting(saver):
    return sum(use.waiting for limit in read(saver, report.limits) for use in limit.keys.values())


def wait_for_waiters(saver, count):
    wait_until(lambda: count_waiting(saver) == count, f"{count} wait")


def rows(saver, table):
    return read(saver, lambda tables: tables.rows(f"SELECT * FROM flowfn_{table}"))


def wait_until_parked(thread):
    wait_until(lambda: "waiting for" in (thread.outcome().summary or ""), "it is parked")
