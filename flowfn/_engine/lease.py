"""The right to execute a thread, and how to tell that its holder is gone."""

from __future__ import annotations

import os
import sys
import time
from functools import cache

from flowfn._model.records import Run
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

_held_here: set[str] = set()


class Lease:
    """It is made before the run is taken, so that the transaction that takes it can be repeated."""

    run: Run

    def __init__(self, saver: Saver, seconds: float) -> None:
        self.saver = saver
        self.seconds = seconds
        self.token = os.urandom(12).hex()
        self._renewed = 0.0

    def __enter__(self) -> Lease:
        _held_here.add(self.token)
        return self

    def __exit__(self, *_: object) -> None:
        # Even if the release could not be written, this process knows that the run is free.
        _held_here.discard(self.token)

    async def take(self, tables: Tables, run: Run) -> None:
        """The caller stores the run."""
        self._renewed = time.time()
        self.run = run
        run.status, run.token, run.holder = "running", self.token, _this_process(os.getpid())
        run.due, run.wake_at, run.summary = await tables.now() + self.seconds, None, None

    async def tend(self, tables: Tables) -> tuple[bool, float]:
        """Whether it still holds, and since when. It writes only if a renewal is due."""
        now = time.time()
        if now - self._renewed < self.seconds / 3:
            return await tables.holds(self.run.id, self.token), self._renewed
        return await tables.renew(self.run.id, self.token, await tables.now() + self.seconds), now

    def note_renewal(self, at: float) -> None:
        self._renewed = max(self._renewed, at)

    def is_stale(self) -> bool:
        """Whether it may have run out, as when the process was frozen."""
        return time.time() - self._renewed > 0.9 * self.seconds


def is_any_held_here() -> bool:
    return bool(_held_here)


def is_executing(run: Run, now: float) -> bool:
    if run.token is None or run.holder is None or (run.due or 0) <= now:
        return False
    if run.holder == _this_process(os.getpid()):
        return run.token in _held_here
    host, pid, born = run.holder.rsplit(" ", 2)
    return host != _host() or _is_alive(int(pid), born)


@cache
def _this_process(pid: int) -> str:
    return f"{_host()} {pid} {_birth(pid) or os.urandom(4).hex()}"


@cache
def _host() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        boot = _read("/proc/sys/kernel/random/boot_id").decode()
        return f"{os.uname().nodename}/{boot[:13]}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        import socket

        return socket.gethostname()


def _birth(pid: int) -> str | None:
    """When the process started, which tells it from a later one with its id. Linux only."""
    try:
        state, *fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return "zombie" if state in (b"Z", b"X") else fields[18].decode()


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _is_alive(pid: int, born: str) -> bool:
    if birth := _birth(pid):
        return birth == born
    if sys.platform == "win32":  # There, os.kill ends the process. The lease runs out instead.
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
