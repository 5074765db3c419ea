"""`scratch_dir()`: where a run keeps the files that it needs until it ends."""

from __future__ import annotations

import os
import tempfile
import weakref
from pathlib import Path

from flowfn._engine.attempt import Attempt
from flowfn._lowlevel import steps
from flowfn._runs import scratch
from flowfn._savers.memory import SqliteMemory
from flowfn._savers.sqlite import SqliteFile


def scratch_dir() -> Path:
    """A folder for this run's files, which only this user can open.

    It has the same path in each attempt, in the flow's body and in its tasks. It is kept while the
    run is paused or has failed, and removed when the run is done, cancelled or deleted.
    """
    attempt = steps.flow_scope("scratch_dir()").attempt
    with attempt.lock:
        if attempt.scratch is None:
            attempt.scratch = _new_folder(attempt)
        return Path(attempt.scratch)


def _new_folder(attempt: Attempt) -> str:
    path, lease = scratch.path_in(_parent(attempt), attempt.run_id), attempt.lease
    if attempt.is_dry:
        return path
    scratch.make(path)
    if lease is not None:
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
        scratch.remove([path])


def _parent(attempt: Attempt) -> str:
    """A stored run outlasts a reboot, which the system's temporary folder may not."""
    if chosen := os.environ.get("FLOWFN_SCRATCH"):
        return chosen
    saver = None if attempt.lease is None else attempt.lease.saver
    if saver is None or isinstance(saver, SqliteMemory):
        return tempfile.gettempdir()
    if isinstance(saver, SqliteFile):
        return os.path.dirname(saver.path)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "flowfn")
