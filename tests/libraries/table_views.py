"""What the table says of a value, as plain data that tests can compare."""

import os
import subprocess
import sys
from pathlib import Path

from flowfn._codec.identity.entries import Data, Handle
from flowfn._codec.identity.table import entry_of


def view(value):
    entry = entry_of(value)
    assert isinstance(entry, Data), f"{type(value)} is {entry}"
    return _plain(entry.view(value))


def target(value):
    entry = entry_of(value)
    assert isinstance(entry, Handle), f"{type(value)} is {entry}"
    return entry.target and _plain(entry.target(value))


def is_cacheable(value):
    return entry_of(value).is_cacheable


def _plain(value):
    if isinstance(entry_of(value), Handle):
        return target(value)
    if isinstance(value, dict):
        return {name: _plain(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return (str(value.dtype), value.tolist()) if hasattr(value, "dtype") else value


def in_new_process(code):
    """What the code prints, with another seed for hashes."""
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
