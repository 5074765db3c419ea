"""Run transactions on a database. Writers that come at the same time share one commit."""

from __future__ import annotations

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, Protocol

from flowfn._concurrency import background, locks
from flowfn._concurrency.forks import ForkAware
from flowfn._concurrency.signal import Pending, Signal
from flowfn._model.errors import StorageError
from flowfn._model.records import Record
from flowfn._model.typevars import T
from flowfn._savers.migration import LATEST, AsIfMigrated, key_ids, version_of
from flowfn._savers.tables import Tables, fits_one_statement

Transaction = Callable[[Tables], Coroutine[Any, Any, T]]
"""It is run again if a fault undoes it, so it changes nothing outside the database."""

Appended = Callable[[Pending[bool]], object]

_FIRST_RETRY = 0.002
_LAST_RETRY = 0.25
# For so many commits after one that was shared, other writers are expected. A chain never yields.
_CROWDED_COMMITS = 3
_MOST_YIELDS = 8


class Encryption(Protocol):
    """What `encrypt=` puts between a saver's transactions and its connections."""

    async def readable(self, tables: Tables) -> Tables: ...

    async def writable(self, tables: Tables) -> Tables: ...

    def around(self, transaction: Transaction[T], atomic: bool) -> tuple[Transaction[T], bool]:
        """The write to queue in this one's place, and whether that is atomic."""

    def is_outdated(self, fault: Exception) -> bool:
        """Whether the database has changed to another key, which the next try will use."""

    def seal(self, value: bytes) -> bytes:
        """Encrypt a codec's value that is to be kept outside the saver's tables."""

    def open(self, value: bytes) -> bytes: ...


class _Write(Pending[T]):
    __slots__ = ("atomic", "last", "transaction")

    def __init__(
        self,
        transaction: Transaction[T],
        atomic: bool,
        last: bool,
        then: Callable[[Any], object] | None,
    ) -> None:
        # Every step makes one, so this does its bases' work without calling them.
        self.is_set, self.error = False, None
        self._callbacks = [] if then is None else [partial(then, self)]
        self.transaction = transaction
        self.atomic, self.last = atomic, last


class Saver(ABC, ForkAware):
    """A database and its queue of writes. A subclass says how to connect and which faults pass."""

    faults: ClassVar[type[Exception]]
    """The base of the driver's errors."""
    begin_read = "BEGIN"
    never_blocks = False

    def __init__(self, description: str, timeout: float) -> None:
        self.description = description
        self.encryption: Encryption | None = None
        self._timeout = timeout
        self._is_migrated = False  # Until that is known, each transaction looks at the format.
        self.leases: weakref.WeakSet[Any] = weakref.WeakSet()  # Of the runs now executing here.
        self.workers: list[Callable[[], object]] = []  # What wakes each of this process.
        self._lock = locks.Lock()
        self._queue: list[_Write[Any]] = []
        self._leader: _Write[Any] | None = None  # Its caller sees to it that the queue commits.
        self._crowded_for = 0
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # The queue is the parent's to commit.
            self._lock, self._queue, self._leader = locks.Lock(), [], None
            self.leases.clear()

    @abstractmethod
    def use(self, work: Transaction[T], *, writing: bool) -> T:
        """Run `work` on a blocking connection that is in no transaction.

        For `writing`, the database is migrated first.

        A context manager in its place would keep its lock if a Ctrl-C came in `__exit__`.
        """

    @abstractmethod
    def is_transient(self, fault: Exception) -> bool: ...

    @abstractmethod
    def begin_write(self) -> str:
        """The SQL that begins the next writing transaction. One is under way at a time."""

    def was_committed(self) -> bool:
        """Whether the last of those took effect though its COMMIT raised, as at a lost reply."""
        return False

    def listen(self, wake: Callable[[], object]) -> AbstractContextManager[None]:
        """Meanwhile call `wake` when another process queues a run, if the database tells."""
        return nullcontext()

    def announce(self) -> None:
        """Tell this process's workers that a run may have become due. Polling finds the rest."""
        for wake in self.workers[:]:
            wake()

    @abstractmethod
    def close(self) -> None:
        """Let go of the connections. They open again on demand."""

    def read_on_asyncio(self, transaction: Transaction[T]) -> Coroutine[Any, Any, T] | None:
        """Read through an asyncio driver, if there is one."""
        return None

    def migrate(self) -> bool:
        """Migrate now, as the first write would. False if there was nothing to do."""
        self.read(Tables.now, may_block=True).result()
        if self._is_migrated:
            return False
        self._with_retries(partial(self.use, Tables.now, writing=True), "migrated")
        return True

    def set_up(self) -> None:
        """Do now all that the first write would do to the tables, which needs their owner."""
        self.migrate()
        if self.encryption is not None:
            written = self.write(Tables.now, may_block=True)
            written.block()
            written.result()

    def erase_deleted(self) -> None:
        """Remove the traces of deleted and replaced rows from the files, if that can be done."""

    async def _migrate(self, begin: str, alter: Transaction[None], tables: Tables) -> None:
        if await version_of(tables, self.description) != LATEST:
            await self._within(begin, alter, tables)
        await self._refuse_without_key(tables)
        self._is_migrated = True

    async def _refuse_without_key(self, tables: Tables) -> None:
        if self.encryption is None and await key_ids(tables):
            raise StorageError(
                f"{self.description} is encrypted, but was given no key. Nothing was changed. Pass "
                "encrypt= to the saver, or set $FLOWFN_KEY for one that is named by its path or "
                "URL. For a store or a cache there, write DatabaseStore(saver) or "
                "DatabaseCache(saver)."
            )

    async def readable(self, tables: Tables) -> Tables:
        """What a reading transaction that has begun reads through. It migrates nothing."""
        if not self._is_migrated:
            version = await version_of(tables, self.description)
            if version is not None and version < LATEST:
                tables = Tables(AsIfMigrated(tables, version))
            if version is not None:
                await self._refuse_without_key(tables)
            self._is_migrated = version == LATEST
        return tables if self.encryption is None else await self.encryption.readable(tables)

    async def writable(self, tables: Tables) -> Tables:
        """What to write through on a connection that is not the saver's, once it is migrated."""
        if not self._is_migrated:
            await self._refuse_without_key(tables)
        return tables if self.encryption is None else await self.encryption.writable(tables)

    def read(self, transaction: Transaction[T], *, may_block: bool) -> Pending[T]:
        pending: Pending[T] = Pending()

        async def look(tables: Tables) -> T:
            return await transaction(await self.readable(tables))

        def attempt() -> T:
            return self.use(partial(self._within, self.begin_read, look), writing=False)

        def work() -> None:
            try:
                pending.value = self._with_retries(attempt, "read")
            except Exception as error:
                pending.error = error
            pending.set()

        if may_block or self.never_blocks:
            work()
        else:
            background.submit(work)
        return pending

    def write(
        self,
        transaction: Transaction[T],
        *,
        may_block: bool,
        atomic: bool = False,
        last: bool = False,
        then: Callable[[Pending[T]], object] | None = None,
    ) -> Pending[T]:
        """Queue a transaction. An `atomic` one makes its change in one statement, safe to repeat.

        A caller that may block, and finds nobody committing, commits the queue itself: a chain of
        steps then pays for no thread switch. One that takes a lock which many wait for should go
        `last` in its commit, so that the lock is not held while the others run.
        """
        if self.encryption is not None:
            transaction, atomic = self.encryption.around(transaction, atomic)
        write = _Write(transaction, atomic, last, then)
        try:
            with self._lock:
                self._queue.append(write)
                self._leader = self._leader or write
            if self._leader is write and (may_block or self.never_blocks):
                self._commit_queue()
        finally:
            if self._leader is write:  # More has come, or a Ctrl-C has left some.
                background.submit(partial(self._commit_all, write))
        return write

    def append_at_once(self, run: int, token: str, records: list[Record]) -> bool:
        """Append records, if that needs no wait and no lock. After False, call `append`."""
        return False

    def append(
        self, run: int, token: str, records: list[Record], then: Appended, *, may_block: bool
    ) -> None:
        """Queue `Tables.append` alone, which is what nearly every step asks."""
        transaction = methodcaller("append", run, token, records)
        self.write(transaction, may_block=may_block, atomic=fits_one_statement(records), then=then)

    def newest_write(self) -> Signal | None:
        """The newest write that is yet to be committed, once ready threads have added theirs."""
        self._gather()
        return next(iter(self._queue[-1:]), None)

    def _gather(self) -> None:
        """Let the threads that are ready run, for as long as they add writes.

        A commit wakes all its writers, and the first to come back would otherwise commit alone.
        """
        for _ in range(_MOST_YIELDS):
            count = len(self._queue)
            time.sleep(0)
            if len(self._queue) <= count:
                return

    def _commit_all(self, leader: _Write[Any]) -> None:
        try:
            while self._leader is leader:
                self._commit_queue()
        finally:
            if self._leader is leader:
                background.submit(partial(self._commit_all, leader))

    def _commit_queue(self) -> None:
        if self._crowded_for:
            self._gather()
        # Writes leave the queue last, so that after a Ctrl-C another thread commits those not set.
        taken = self._queue[:]
        if len(taken) > 1 and not self.never_blocks:
            self._crowded_for = _CROWDED_COMMITS
        elif self._crowded_for:
            self._crowded_for -= 1
        batch = [write for write in taken if not write.is_set]
        try:
            if batch:
                self._with_retries(partial(self._commit, batch), "written")
        except Exception as error:
            for write in batch:
                write.error = error
        except BaseException:
            self._give_up_on_doubtful(batch)
            raise
        try:
            for write in batch:
                write.set()
        except BaseException:
            for write in batch:  # Nobody else would, and setting one twice does nothing.
                write.set()
            raise
        finally:
            with self._lock:
                del self._queue[: len(taken)]
                if not self._queue:
                    self._leader = None

    def _give_up_on_doubtful(self, batch: list[_Write[Any]]) -> None:
        """Fail the writes that may be committed, unless they are atomic and so safe to repeat."""
        doubtful = [write for write in batch if not write.atomic and hasattr(write, "value")]
        with self._lock:
            self._queue = [write for write in self._queue if write not in doubtful]
        for write in doubtful:
            write.error = StorageError(
                f"{self.description} was interrupted in a commit, which may have taken effect. "
                "Look at the thread's outcome()."
            )
            write.set()

    def _commit(self, batch: list[_Write[Any]]) -> None:
        if len(batch) == 1 and batch[0].atomic:
            batch[0].value = self.use(batch[0].transaction, writing=True)
            return
        reached_commit = False

        async def work(tables: Tables) -> None:
            nonlocal reached_commit
            await self._run_each(tables, batch)
            reached_commit = True

        try:
            self.use(partial(self._within, self.begin_write(), work), writing=True)
        except self.faults:
            if not (reached_commit and self.was_committed()):
                raise

    async def _run_each(self, tables: Tables, batch: list[_Write[Any]]) -> None:
        """Run a batch. A transaction that refuses to go on is undone alone; a fault undoes all.

        Few refuse, so only after one has does each get a savepoint, in a second pass.
        """
        if len(batch) == 1:
            batch[0].value = await batch[0].transaction(tables)
            return
        batch = sorted(batch, key=attrgetter("last"))
        if not all(write.atomic for write in batch):
            await tables.send("SAVEPOINT whole")
            try:
                for write in batch:
                    write.error, write.value = None, await write.transaction(tables)
                return
            except self.faults:
                raise
            except Exception:
                await tables.change("ROLLBACK TO SAVEPOINT whole")
        for write in batch:
            write.error = None
            if not write.atomic:
                await tables.change("SAVEPOINT one")
            try:
                write.value = await write.transaction(tables)
            except self.faults:
                raise
            except Exception as refusal:
                write.error = refusal
                if not write.atomic:
                    await tables.change("ROLLBACK TO SAVEPOINT one")
            if not write.atomic:
                await tables.change("RELEASE SAVEPOINT one")

    def _with_retries(self, attempt: Callable[[], T], verb: str) -> T:
        delay, give_up = _FIRST_RETRY, time.monotonic() + self._timeout
        while True:
            try:
                return attempt()
            except self.faults as fault:
                is_outdated = self.encryption is not None and self.encryption.is_outdated(fault)
                if not (is_outdated or self.is_transient(fault)) or time.monotonic() > give_up:
                    raise self.explain(fault, verb) from fault
            time.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY)

    def explain(self, fault: Exception, verb: str) -> StorageError:
        return StorageError(
            f"{self.description} could not be {verb}: {fault}. What was committed before is "
            "safe. Once the cause is gone, run or resume the thread again."
        )

    async def _within(self, begin: str, work: Transaction[T], tables: Tables) -> T:
        try:
            await tables.change(begin)
            value = await work(tables)
            await tables.change("COMMIT")
        except BaseException:
            with suppress(Exception):  # The fault may have ended the transaction already.
                await tables.change("ROLLBACK")
            raise
        return value
