"""State that must not cross a fork as it is."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable

from flowfn._concurrency import locks

_objects: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_forking: list[ForkAware] = []
_one_fork = locks.RLock()


class ForkAware:
    def __init__(self) -> None:
        with _one_fork:
            _objects.add(self)

    def before_fork(self) -> None: ...

    def after_fork(self, *, in_child: bool) -> None: ...


def in_child(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _before() -> None:
    _one_fork.acquire()
    for aware in list(_objects):
        aware.before_fork()
        _forking.append(aware)


def _after(child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(in_child=child)
    _one_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True)
    )
