"""Where runs are kept, and how their values are stored."""

from __future__ import annotations

import inspect
import os
import re
import sqlite3
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, TypeVar

from flowfn._codec.codec import Codec
from flowfn._codec.serializers import Serializer
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.options import to_thread_id
from flowfn._runs import runs, scratch
from flowfn._savers.memory import SqliteMemory
from flowfn._savers.saver import Saver
from flowfn._savers.sqlite import SqliteFile

if TYPE_CHECKING:
    import aiosqlite

    from flowfn._adapter.request import Config
    from flowfn._adapter.state.shapes import CheckpointTuple

C = TypeVar("C", bound="Closing")

Keys = str | bytes | Sequence[str | bytes]

MAX_VALUE_BYTES = 256 * 2**20
LEASE_SECONDS = 30.0

# These would pass for the name of a file, and put a password in it.
_MISTYPED_ADDRESS = re.compile(
    r"\s*postgres(ql)?:|\s*(host|hostaddr|port|dbname|user|password|service)\s*=.*\s\w+\s*="
)


class _AlreadyDone:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Closing:
    """Gives `with` and `async with` to a class that has connections to close."""

    close: Callable[..., None]

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self: C) -> C:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Checkpointer(Closing):
    """The base of the savers. Each serves sync and async callers, and needs no setup or closing."""

    def __class_getitem__(cls, version: Any) -> Any:
        """Annotations written for LangGraph say `BaseCheckpointSaver[str]`."""
        return cls

    def __init__(
        self, saver: Saver, codec: Codec, lease: Duration, encrypt: Keys | None = None
    ) -> None:
        self._saver = saver
        self._codec = codec
        self._lease_seconds = to_seconds(lease, "lease=")
        if not self._lease_seconds:
            raise UsageError("lease= must be longer than zero.")
        if encrypt is not None:
            self._encrypt_with(encrypt, "encrypt=")

    def _encrypt_with(self, keys: Keys, source: str) -> None:
        from flowfn._encryption.keyring import Keyring
        from flowfn._encryption.keys import to_keys

        self._saver.encryption = Keyring(to_keys(keys, source), self._saver.description)

    def close(self) -> None:
        """Close its connections now. They open again if it is used again."""
        self._saver.close()

    def setup(self) -> Awaitable[None]:
        """Does nothing, awaited or not: tables are made at first use."""
        return _AlreadyDone()

    def delete_thread(self, thread_id: str) -> None:
        """Remove a thread of any flow, with all of its runs."""
        blocking(self._delete, thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await awaiting(self._delete, thread_id)

    async def _delete(self, host: Host, thread_id: str) -> None:
        address = runs.Address(to_thread_id(thread_id))
        await scratch.commit(host, self._saver, lambda tables: runs.delete(tables, address))

    def get_tuple(self, config: Config) -> CheckpointTuple | None:
        """A thread's newest checkpoint, or the config's `checkpoint_id`, if there is one."""
        return blocking(self._newest, config)

    async def aget_tuple(self, config: Config) -> CheckpointTuple | None:
        return await awaiting(self._newest, config)

    async def _newest(self, host: Host, config: Config) -> CheckpointTuple | None:
        from flowfn._inspection import newest

        return await newest(host, self, config)

    def get(self, config: Config) -> dict[str, Any] | None:
        """Just the `checkpoint` of that tuple."""
        return None if (found := self.get_tuple(config)) is None else found.checkpoint

    async def aget(self, config: Config) -> dict[str, Any] | None:
        return None if (found := await self.aget_tuple(config)) is None else found.checkpoint

    def list(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """A thread's checkpoints, newest first. With None, those of one thread after another."""
        from flowfn._inspection import Listing

        listing = Listing(self, config, limit, filter=filter, before=before)
        while page := blocking(listing.next):
            yield from page

    async def alist(
        self,
        config: Config | None,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        from flowfn._inspection import Listing

        listing = Listing(self, config, limit, filter=filter, before=before)
        while page := await awaiting(listing.next):
            for each in page:
                yield each


class InMemorySaver(Checkpointer):
    """Keeps runs for as long as it lives. Values are serialized, just as they are for a file.

    The options are those of `SqliteSaver`.
    """

    def __init__(
        self,
        *,
        serializer: Serializer | None = None,
        secret: str | bytes | None = None,
        encrypt: Keys | None = None,
        max_value_bytes: int = MAX_VALUE_BYTES,
    ) -> None:
        codec = Codec(serializer, secret=secret, max_bytes=max_value_bytes)
        super().__init__(SqliteMemory(), codec, LEASE_SECONDS, encrypt)

    def __repr__(self) -> str:
        return "InMemorySaver()"


class SqliteSaver(Checkpointer):
    """Keeps runs in a SQLite file, which any number of processes on one machine may share.

    Args:
        path: The file. It and its folder are made at first use. A connection stands for its file,
            and is itself left alone.
        fsync: With False, commits survive a killed process, but a power cut may lose the newest.
        serializer: How values become bytes. The default is `PickleSerializer()`.
        secret: Sign every value with this, and load none whose signature is wrong.
        encrypt: Encrypt what is stored with this key, from `flowfn key`. While one key replaces
            another, give a list, newest first.
        max_value_bytes: The largest value that may be stored.
        lease: How long an executor may stall before another may take its thread over.
        timeout: How long to wait for a database that another program keeps locked.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | sqlite3.Connection | aiosqlite.Connection,
        *,
        fsync: bool = True,
        serializer: Serializer | None = None,
        secret: str | bytes | None = None,
        encrypt: Keys | None = None,
        max_value_bytes: int = MAX_VALUE_BYTES,
        lease: Duration = LEASE_SECONDS,
        timeout: Duration = 60.0,
    ) -> None:
        path = _file_of(path)
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(
                f"SqliteSaver takes the path of a file, such as 'runs.db', not {path!r}."
            )
        if os.fspath(path).startswith(("postgresql://", "postgres://")):
            raise UsageError("SqliteSaver takes the path of a file. Use PostgresSaver(url).")
        if _MISTYPED_ADDRESS.match(os.fspath(path)):
            raise UsageError(
                "A checkpointer takes a file's path, or a URL such as "
                "postgresql://user@host/database. This one is neither."
            )
        timeout = to_seconds(timeout, "timeout=")
        self.path = os.fspath(path)
        if self.path == ":memory:":
            saver: Saver = SqliteMemory()
        else:
            self.path = os.path.abspath(os.path.expanduser(self.path))
            saver = SqliteFile(self.path, fsync=fsync, timeout=timeout)
        codec = Codec(serializer, secret=secret, max_bytes=max_value_bytes)
        super().__init__(saver, codec, lease, encrypt)

    @classmethod
    def from_conn_string(cls, conn_string: str | os.PathLike[str]) -> SqliteSaver:
        """LangGraph's way to write `SqliteSaver(path)`."""
        return cls(conn_string)

    def __repr__(self) -> str:
        return f"SqliteSaver({self.path!r})"


def _file_of(given: Any) -> Any:
    if isinstance(given, sqlite3.Connection):
        cursor = given.cursor()
        cursor.row_factory = None
        return cursor.execute("PRAGMA database_list").fetchall()[0][2] or ":memory:"
    if inspect.isfunction(connector := getattr(given, "_connector", None)):
        # An aiosqlite connection answers only through its loop, but knows what it was to open.
        return inspect.getclosurevars(connector).nonlocals.get("database", given)
    return given
