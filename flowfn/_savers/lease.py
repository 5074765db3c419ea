"""The right to execute a thread, and how to tell that its holder is gone."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Container, Iterable
from functools import cache
from typing import NamedTuple

from flowfn._model.records import Run
from flowfn._savers.saver import Saver
from flowfn._savers.tables import Tables

# A lease that ends this much later than it can was written before the clock was set back. After a
# smaller step it is waited out, as its holder may be alive and about to renew it.
_LONGEST_OVERHANG = 3600.0

_held_here: set[str] = set()


class Moment(NamedTuple):
    """A time by two clocks: one stops while the machine sleeps, and the other can be set."""

    monotonic: float
    wall: float

    @classmethod
    def now(cls) -> Moment:
        return cls(time.monotonic(), time.time())

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self.monotonic > seconds or abs(time.time() - self.wall) > seconds


class Lease:
    """One attempt's right to a run. It is made first, so that taking the run can be repeated."""

    run: Run

    def __init__(self, saver: Saver, seconds: float) -> None:
        self.saver = saver
        self.seconds = seconds
        self.token = f"{os.urandom(12).hex()}/{seconds}"  # Others may have another length.
        self._renewed = Moment.now()

    def __enter__(self) -> Lease:
        _held_here.add(self.token)
        return self

    def __exit__(self, *_: object) -> None:
        # Even if the release could not be written, this process knows that the run is free.
        _held_here.discard(self.token)
        self.saver.leases.discard(self)

    async def take(self, tables: Tables, run: Run, at: tuple[Moment, float] | None = None) -> None:
        """Mark the run as held by this lease, from now or from `at`. The caller stores the run."""
        self._renewed, now = at or (Moment.now(), await tables.now())
        self.run = run
        self.saver.leases.add(self)
        run.status, run.token, run.holder = "running", self.token, this_process()
        run.due, run.wake_at, run.summary = now + self.seconds, None, None

    async def tend(self, tables: Tables) -> tuple[bool, Moment]:
        """Whether it still holds, and since when. It writes only if a renewal is due."""
        if not self._renewed.is_older_than(self.seconds / 3):
            return await tables.holds(self.run.id, self.token), self._renewed
        now = Moment.now()
        return await tables.renew(self.run.id, self.token, await tables.now() + self.seconds), now

    def note_renewal(self, at: Moment) -> None:
        self._renewed = max(self._renewed, at)

    def is_stale(self) -> bool:
        """Whether it may have run out, as when the process was frozen."""
        return self._renewed.is_older_than(0.9 * self.seconds)


def is_any_held_here() -> bool:
    return bool(_held_here)


def is_executing(run: Run, now: float) -> bool:
    return is_held(run.token, run.holder, (run.due or 0) - now, _held_here)


def not_executing(runs: Iterable[Run], now: float) -> list[Run]:
    """This asks the system about each holder once, however many of the runs it has."""
    is_alive = cache(_is_alive)
    return [
        run
        for run in runs
        if not is_held(run.token, run.holder, (run.due or 0) - now, _held_here, is_alive)
    ]


def is_held(
    token: str | None,
    holder: str | None,
    left: float,
    here: Container[str],
    is_alive: Callable[[int, str], bool] | None = None,
) -> bool:
    """Whether a lease with so many seconds left has a holder. `here` has this process's tokens."""
    if token is None or holder is None or left <= 0:
        return False
    if holder == this_process():
        return token in here
    host, pid, born = holder.rsplit(" ", 2)
    if host == _host():
        return (is_alive or _is_alive)(int(pid), born)
    return left < float(token.partition("/")[2] or "inf") + _LONGEST_OVERHANG


def this_process() -> str:
    return _this_process(os.getpid())


@cache
def _this_process(pid: int) -> str:
    return f"{_host()} {pid} {_birth(pid) or os.urandom(4).hex()}"


@cache
def _host() -> str:
    """An id of this host, which two processes share only if a process id means the same to both."""
    try:
        boot = _read("/proc/sys/kernel/random/boot_id").decode()
        return f"{os.uname().nodename}/{boot[:13]}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        import socket

        # Machines can share a name. With no id of the boot, no other process counts as a neighbour.
        return f"{socket.gethostname()}/{_macos_boot() or os.urandom(8).hex()}"


def _macos_boot() -> str | None:
    if sys.platform == "darwin":
        import ctypes

        uuid = ctypes.create_string_buffer(64)
        size = ctypes.pointer(ctypes.c_size_t(len(uuid)))
        read = ctypes.CDLL(None).sysctlbyname
        if read(b"kern.bootsessionuuid", uuid, size, None, ctypes.c_size_t(0)) == 0:
            return uuid.value.decode()
    return None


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
