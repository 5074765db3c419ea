"""Locks that a Ctrl-C cannot leave held by a `with` statement.

Python 3.14 looks for signals after an `__enter__` that is written in C, and before the block that
would call `__exit__` (CPython's issue 148874). Other versions get `threading`'s own locks.
"""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

__all__ = ["Lock", "RLock"]


class _Guarded:
    __slots__ = ("__exit__", "_acquisitions", "acquire", "release")

    def __init__(self, lock: Any) -> None:
        # `__exit__` stays in C, as Python looks for signals when a function of its own begins.
        self.__exit__, self.acquire, self.release = lock.__exit__, lock.acquire, lock.release
        self._acquisitions = iter(lock.acquire, None)

    def __enter__(self) -> None:
        for _ in self._acquisitions:  # Unlike a call, this is not followed by a look for signals.
            return


if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    from threading import Lock, RLock
else:

    def Lock() -> _Guarded:
        return _Guarded(threading.Lock())

    def RLock() -> _Guarded:
        return _Guarded(threading.RLock())
