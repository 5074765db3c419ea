"""A live channel from any threads to one reader, sync or async, in bounded memory."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Awaitable, Callable
from typing import IO, Any

from flowfn._concurrency import locks
from flowfn._concurrency.signal import Signal
from flowfn._hosts.loops import LoopHost, running_token
from flowfn._lowlevel import Host

CAPACITY = 256
"""Writers that can wait do so while this many items are unread."""
IN_MEMORY = 1024
"""Writers that cannot wait fill it this far. The rest goes to a temporary file."""

END: Any = object()

_STUCK_SECONDS = 0.5


class Channel:
    def __init__(self, reader: Host) -> None:
        self._loop = reader if isinstance(reader, LoopHost) else None
        self._loop_is_stuck = False
        self._lock = locks.RLock()  # The collector may close a stream on any thread.
        self._items: deque[Any] = deque()
        self._overflow: _Overflow | None = None
        self._ended = False
        self._news: Signal | None = None
        self._room: Signal | None = None

    def put(self, item: Any) -> None:
        """Add an item. This never waits for the reader, so the engine may be holding its lock."""
        with self._lock:
            if self._ended:
                return
            if self._overflow is None and len(self._items) < IN_MEMORY:
                self._items.append(item)
            else:
                self._overflow = self._overflow or _Overflow()
                self._overflow.append(item)
            news, self._news = self._news, None
        if news is not None:
            news.set()

    def wait_for_room(self) -> None:
        """Block this thread until the reader catches up, unless that would stop the reader."""
        loop = self._loop
        if loop is not None and loop.token is running_token():
            return
        while not self._loop_is_stuck:
            with self._lock:
                if self._ended or (len(self._items) < CAPACITY and self._overflow is None):
                    return
                room = self._room = self._room or Signal()
            if loop is None:
                room.block()
            else:
                self._wait_beside(loop, room)

    def _wait_beside(self, loop: LoopHost, room: Signal) -> None:
        """Wait a while for room. The reader's loop may itself be blocked on this very writer."""
        turned = Signal()

        def note_turn() -> None:
            turned.set()
            self._loop_is_stuck = False

        loop.soon(note_turn)
        if not room.block(_STUCK_SECONDS) and not turned.is_set:
            self._loop_is_stuck = True
            self._loop_is_stuck = not turned.is_set  # It may have turned just now.

    async def get(self, wait: Callable[[Signal], Awaitable[None]]) -> Any:
        """The next item, or `END`."""
        while True:
            with self._lock:
                if not self._items and self._overflow is not None:
                    self._items.append(self._overflow.pop())
                    if self._overflow.read_at == self._overflow.write_at:
                        self._drop_overflow()
                if self._items:
                    item = self._items.popleft()
                    if len(self._items) <= CAPACITY // 2 and self._overflow is None:
                        self._make_room()
                    return item
                if self._ended:
                    return END
                news = self._news = self._news or Signal()
            await wait(news)

    def end(self) -> None:
        """Take nothing more. What is unread can still be read."""
        with self._lock:
            self._ended = True
            self._make_room()
            news, self._news = self._news, None
        if news is not None:
            news.set()

    def close(self) -> None:
        """The reader has left."""
        self.end()
        with self._lock:
            self._items.clear()
            self._drop_overflow()

    def _make_room(self) -> None:
        room, self._room = self._room, None
        if room is not None:
            room.set()

    def _drop_overflow(self) -> None:
        if self._overflow is not None:
            self._overflow.file.close()
            self._overflow = None


class _Overflow:
    """A queue in a file that has no name. An item that does not survive pickling stays here."""

    def __init__(self) -> None:
        import tempfile

        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._kept: deque[Any] = deque()
        self.read_at = self.write_at = 0

    def append(self, item: Any) -> None:
        try:
            data = pickle.dumps(item)
            pickle.loads(data)
        except Exception:
            data = b""
            self._kept.append(item)
        self.file.seek(self.write_at)
        self.write_at += self.file.write(len(data).to_bytes(8, "big") + data)

    def pop(self) -> Any:
        self.file.seek(self.read_at)
        data = self.file.read(int.from_bytes(self.file.read(8), "big"))
        self.read_at += 8 + len(data)
        return pickle.loads(data) if data else self._kept.popleft()
