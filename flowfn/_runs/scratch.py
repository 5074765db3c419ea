"""A run's scratch folder: it is made when first asked for, and removed once no run needs it.

The run's row keeps the path for good, since its records may hold it. A fork that copies those
records shares the folder. Folders change only after the commit that decides it.
"""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import field

from flowfn._engine import host as hosts
from flowfn._engine.attempt import Attempt
from flowfn._hosts.calling import in_background
from flowfn._model.errors import StorageError
from flowfn._model.records import Run
from flowfn._model.structs import struct
from flowfn._model.tracebacks import warn_caller
from flowfn._model.typevars import T
from flowfn._savers.memory import SqliteMemory
from flowfn._savers.saver import Saver, Transaction
from flowfn._savers.sqlite import SqliteFile
from flowfn._savers.tables import Tables

_PREFIX = "flowfn-scratch-"
_OWN_NAME = _PREFIX + "[0-9a-f]{32}"


def _is_ours(path: str) -> bool:
    """A path comes from the database, so only one that `new_folder` could give is touched."""
    return bool(re.fullmatch(_OWN_NAME, os.path.basename(path))) and not os.path.islink(path)


def make(path: str) -> None:
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"The scratch folder {path} cannot be made: {error.strerror}. Set FLOWFN_SCRATCH to a "
            "folder that this user may write to."
        ) from None


def remove(paths: Iterable[str]) -> None:
    import shutil

    for path in filter(_is_ours, paths):
        shutil.rmtree(path, ignore_errors=True)


def new_folder(attempt: Attempt) -> str:
    if attempt.reviser is not None:  # A backtest's tasks need one, far from those of real runs.
        import tempfile

        make(path := os.path.join(tempfile.gettempdir(), _PREFIX + os.urandom(16).hex()))
        return path
    path = os.path.join(os.path.abspath(_parent(attempt)), _PREFIX + attempt.run_id)
    if attempt.is_dry:
        return path
    make(path)
    if (lease := attempt.lease) is not None:
        run = lease.run
        run.scratch = path
        # It is committed no later than the first record that could hold the path.
        attempt.writer.also(lambda tables: tables.set_scratch(run, path))
        attempt.writer.flush()
        if isinstance(lease.saver, SqliteMemory):  # Its runs end with it.
            weakref.finalize(lease.saver, _remove_in, os.getpid(), path)
    return path


def _remove_in(process: int, path: str) -> None:
    if os.getpid() == process:  # A forked child must not remove its parent's.
        remove([path])


def _parent(attempt: Attempt) -> str:
    """A stored run outlasts a reboot, which the system's temporary folder may not."""
    if chosen := os.environ.get("FLOWFN_SCRATCH"):
        return chosen
    saver = None if attempt.lease is None else attempt.lease.saver
    if saver is None or isinstance(saver, SqliteMemory):
        import tempfile

        return tempfile.gettempdir()
    if isinstance(saver, SqliteFile):
        return os.path.dirname(saver.path)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "flowfn")


def check_present(run: Run) -> StorageError | None:
    """The error that stops a run whose finished steps may have left files which are gone."""
    if run.scratch is None or os.path.isdir(run.scratch):
        return None
    return StorageError(
        f"Thread {run.thread!r} cannot go on: its scratch folder {run.scratch} is missing. It was "
        "deleted, or is on another machine. The run is unharmed. Continue it on that machine, or "
        "copy the folder here. To do without its files, make an empty folder at that path and "
        "redo() the steps that wrote them. For runs that move between machines, set "
        "FLOWFN_SCRATCH to a folder that all of them share."
    )


@struct(frozen=False)
class _Changes:
    """The folders of the runs that a transaction ends or revives."""

    released: dict[str, Run] = field(default_factory=dict)
    revived: dict[str, Run] = field(default_factory=dict)


_changes: ContextVar[_Changes | None] = ContextVar("flowfn_scratch_changes", default=None)


def release(run: Run) -> None:
    """Note, in a transaction, that a run has ended or is deleted."""
    if run.scratch is not None and (changes := _changes.get()) is not None:
        changes.released[run.scratch] = run


def revive(run: Run) -> None:
    """Note, in a transaction, that a run's records are to be replayed, though it may have ended."""
    if run.scratch is not None and run.finished and (changes := _changes.get()) is not None:
        changes.revived[run.scratch] = run


async def _is_needed(tables: Tables, path: str, run: Run) -> bool:
    first = run.id if path.endswith(run.uid) else 0  # Nobody had it before the run that made it.
    where = "id >= ? AND scratch = ? AND status NOT IN ('done', 'cancelled') LIMIT 1"
    return bool(await tables.select_runs(where, [first, path]))


async def commit(
    host: hosts.Host, saver: Saver, transaction: Transaction[T], *, last: bool = False
) -> T:
    """Commit a transaction that may end or revive runs, and then see to their folders."""

    async def noting(tables: Tables) -> tuple[T, _Changes]:
        reset = _changes.set(changes := _Changes())
        try:
            value = await transaction(tables)
        finally:
            _changes.reset(reset)
        for path, run in list(changes.released.items()):
            if await _is_needed(tables, path, run):
                del changes.released[path]
        return value, changes

    value, changes = await hosts.commit(host, saver, noting, last=last)
    if changes.released:
        await remove_aside(host, list(changes.released))
    for path, run in changes.revived.items():
        if _is_ours(path) and not os.path.isdir(path):
            make(path)
            warn_caller(
                f"The scratch folder of thread {run.thread!r} was removed when its run ended, so "
                "it is empty now. If later steps read its files, redo() those that wrote them."
            )
    return value


async def remove_aside(host: hosts.Host, paths: list[str]) -> None:
    """Remove folders, which may be large, without blocking an event loop."""
    await host.wait(in_background(lambda: remove(paths)), shield=True)
