"""Fail each commit of a run in turn, in every way. The checkpointer's path names the files."""

import asyncio
import itertools
import os
import resource
import sqlite3
import threading
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from unittest.mock import patch

from flowfn import RetryPolicy, StorageError, UnknownThread, current_step, entrypoint, interrupt
from flowfn import task as plain_task
from tests.trials.processes import Tally, call_in_child, main, new_id, open_saver, sqlite_path

real_connect = sqlite3.connect


class Fault:
    """Strikes at the commit with this number, and lasts until `mend()` unless it says otherwise."""

    is_reported = True

    def __init__(self, path, point):
        self.path, self.point = path, point
        self.commits = self.errors = 0
        self.undo = ExitStack()

    def begin(self, execute):
        """The chosen transaction is about to begin."""

    def commit(self, run):
        """`run()` would commit the chosen transaction."""
        return run()

    def noticed(self):
        self.errors += 1

    def mend(self):
        self.undo.close()


class DiskFull(Fault):
    """A commit that fits the pages that the file has already gets through."""

    def begin(self, execute):
        execute("PRAGMA max_page_count = 1")
        self.undo.callback(self._lift, execute)

    @staticmethod
    def _lift(execute):
        with suppress(sqlite3.ProgrammingError):  # It went with its connection.
            execute("PRAGMA max_page_count = 1000000")


class FileTooLarge(Fault):
    """The kernel refuses each write, which SQLite reports as an I/O error."""

    def begin(self, execute):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        self.undo.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)


class Locked(Fault):
    def begin(self, execute):
        execute("PRAGMA busy_timeout = 0")
        other = real_connect(self.path, isolation_level=None, check_same_thread=False)
        self.undo.enter_context(closing(other)).execute("BEGIN IMMEDIATE")


class LockedBriefly(Locked):
    is_reported = False

    def noticed(self):
        super().noticed()
        if self.errors == 3:
            self.mend()


class OneIoError(Fault):
    """Later commits would work, so one that skipped the lost records would leave a gap."""

    def commit(self, run):
        raise sqlite3.OperationalError("disk I/O error")


class CommittedWithError(Fault):
    def commit(self, run):
        run().fetchall()
        raise sqlite3.OperationalError("disk I/O error")


class BusyAtCommit(Fault):
    """The transaction has done all of its work, and is then undone and made a second time."""

    is_reported = False

    def commit(self, run):
        raise sqlite3.OperationalError("database is locked")


FAULTS = [
    *(DiskFull, FileTooLarge, Locked, LockedBriefly),
    *(OneIoError, CommittedWithError, BusyAtCommit),
]
STYLES = ["sync", "async"]
DURABILITIES = ["sync", "async", "exit"]


def injected(fault):
    """Have the connections that are opened in this block count their commits for `fault`."""

    class Connection(sqlite3.Connection):
        is_chosen = False

        def execute(self, sql, parameters=()):
            run = partial(super().execute, sql, parameters)
            alone = not self.in_transaction and sql.startswith(("INSERT", "UPDATE", "DELETE"))
            if alone or sql == "BEGIN IMMEDIATE":
                fault.commits += 1
                self.is_chosen = fault.commits == fault.point
                if self.is_chosen:
                    fault.begin(super().execute)
            try:
                if self.is_chosen and (alone or sql == "COMMIT"):
                    self.is_chosen = False
                    return fault.commit(run)
                return run()
            except sqlite3.Error:
                if sql != "ROLLBACK":
                    fault.noticed()
                raise

    return patch("sqlite3.connect", partial(real_connect, factory=Connection))


class Order:
    """A flow with a step of each kind, and what it has been seen to do."""

    PADDING = "." * 9000  # Over two pages, so that a value makes the file grow.
    RESULT = ("a", "b", "c", "flaky", "yes", "charge", "sure", "d", PADDING)

    def __init__(self, style):
        self.ran, self.seen, self.caught = [], set(), []
        retries = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)

        def work(name):
            self.ran.append((name, current_step().attempt))
            if self.ran[-1] == ("flaky", 1):
                raise ConnectionError
            return name + self.PADDING

        async def work_async(name):
            return work(name)

        task = partial(plain_task, work if style == "sync" else work_async)
        self.work = task(name="work", retry_policy=retries)
        self.charge = task(name="charge", at_most_once=True)
        self.body = self._sync_body() if style == "sync" else self._async_body()

    def see(self, value):
        self.seen.add(value.removesuffix(self.PADDING))
        return value.removesuffix(self.PADDING)

    def _sync_body(self):
        def order():
            try:
                got = [self.see(self.work("a").result())]
                got += [self.see(future.result()) for future in [self.work("b"), self.work("c")]]
                got += [self.see(self.work("flaky").result()), self.see(interrupt(1, key="yes"))]
                got += [self.see(self.charge("charge").result()), interrupt(2, key="sure")]
                return (*got, self.see(self.work("d").result()), self.PADDING)
            except BaseException as error:
                self.caught.append(error)
                return "swallowed"

        return order

    def _async_body(self):
        async def order():
            try:
                got = [self.see(await self.work("a"))]
                got += map(self.see, await asyncio.gather(self.work("b"), self.work("c")))
                got += [self.see(await self.work("flaky")), self.see(interrupt(1, key="yes"))]
                got += [self.see(await self.charge("charge")), interrupt(2, key="sure")]
                return (*got, self.see(await self.work("d")), self.PADDING)
            except BaseException as error:
                self.caught.append(error)
                return "swallowed"

        return order


# Each call of the user's, its arguments, and the questions that wait once it has returned.
SCRIPT = [
    ("run", (), {}, ["yes"]),
    ("answer", ("yes" + Order.PADDING,), {"to": "yes"}, []),
    ("resume", (), {}, ["sure"]),
    ("resume", ("sure",), {}, []),
]


class Case:
    def __init__(self, fault, style, durability):
        self.fault, self.style, self.durability = fault, style, durability
        self.order = Order(style)
        timeout = 0.005 if fault.is_reported else 60
        self.saver = open_saver(fault.path, fsync=False, timeout=timeout)
        flow = entrypoint(checkpointer=self.saver)(self.order.body)
        self.thread = flow.thread("t", durability=durability)

    def call(self, method, *args, **kwargs):
        try:
            if self.style == "async":
                return asyncio.run(getattr(self.thread, f"a{method}")(*args, **kwargs))
            return getattr(self.thread, method)(*args, **kwargs)
        finally:
            for thread in threading.enumerate():  # An abandoned body may still be ending.
                if thread.name == "flowfn":
                    thread.join()

    def play(self, tally):
        for method, args, kwargs, waiting in SCRIPT:
            errors, settled = self.fault.errors, {name for name, _ in self.order.ran}
            try:
                outcome = self.call(method, *args, **kwargs)
                assert self.fault.errors == errors or not self.fault.is_reported, "not reported"
                tally["retried unseen"] += self.fault.errors > errors
            except StorageError:
                assert self.fault.is_reported, "a passing fault was not retried"
                assert self.fault.errors > errors, "reported again after it was mended"
                tally["reported"] += 1
                self.fault.mend()
                outcome = self.recover(partial(self.call, method, *args, **kwargs), settled)
            assert [asked.key for asked in outcome.interrupts] == waiting, outcome
        self.fault.mend()
        self.check_the_end(outcome)

    def recover(self, call_again, settled):
        status = "unknown"
        with suppress(UnknownThread):
            status = self.thread.outcome().status
            assert "failed" not in [step.status for step in self.thread.steps()]
        assert status not in ("running", "failed", "cancelled"), status
        settled |= self.order.seen if self.durability == "sync" else set()
        before = len(self.order.ran)
        outcome = self.thread.outcome() if status == "done" else call_again()
        if outcome.interrupts and outcome.interrupts[0].key is None:  # at_most_once asks.
            was_charged = ("charge", 1) in self.order.ran
            outcome = self.call("resume", {"result": "charge"} if was_charged else "retry")
        again = settled.intersection(name for name, _ in self.order.ran[before:])
        assert not again, f"acknowledged, but run again: {again}"
        return outcome

    def check_the_end(self, outcome):
        ran = Counter(self.order.ran)
        assert outcome.value == Order.RESULT, outcome
        assert not [error for error in self.order.caught if isinstance(error, Exception)]
        assert {try_ for try_ in ran if try_[1] > 1} == {("flaky", 2)}, "a fault used up a try"
        assert ran["charge", 1] == 1
        assert self.fault.is_reported or set(ran.values()) == {1}, ran
        self.saver.close()
        assert self.thread.outcome().value == Order.RESULT
        assert len(self.thread.runs()) == 1
        with closing(real_connect(self.fault.path)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def fail_each_commit(parent, checkpointer, kind, style, durability, stride):
    """This runs in a process of its own, as a limit on file size holds for all of its files."""
    tally = Tally()
    for point in itertools.count(1, stride):
        fault = kind(f"{sqlite_path(checkpointer)}.{new_id()}", point)
        name = f"{kind.__name__} at commit {point}, {style} flow, durability {durability}"
        with tally.case(name), injected(fault), fault.undo:
            case = Case(fault, style, durability)
            with case.saver:
                case.play(tally)
        os.remove(fault.path)
        if fault.commits < point:
            break
        tally["commit points"] += 1
    return dict(tally), tally.failures


def write_faults(checkpointer, folder, *, stride=1, faults=tuple(FAULTS)):
    tally = Tally()
    for case in itertools.product(faults, STYLES, DURABILITIES):
        counts, failures = call_in_child(fail_each_commit, checkpointer, *case, stride)
        tally.update(counts)
        tally.failures += failures
        if not (counts.get("reported") or counts.get("retried unseen") or failures):
            tally.failures.append(f"{case}: the fault never struck")
    return tally


if __name__ == "__main__":
    main(write_faults)
