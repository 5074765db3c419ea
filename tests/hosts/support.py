"""Ways to be a caller: under each event loop, and as a process of one's own."""

import asyncio
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import trio

ROOT = Path(__file__).parents[2]
PATIENCE = 20
"""Seconds after which a wait that should end at once counts as a hang."""

LOOPS = ["asyncio", "trio"]
CALLERS = ["sync", "notebook", *LOOPS]


def on_loop(loop, main):
    return trio.run(main) if loop == "trio" else asyncio.run(main())


def call(caller, target, method, /, *args, **kwargs):
    """Call a method, or its async twin. A notebook makes sync calls on a running loop's thread."""

    async def main():
        if caller == "notebook":
            return getattr(target, method)(*args, **kwargs)
        return await getattr(target, "a" + method)(*args, **kwargs)

    return getattr(target, method)(*args, **kwargs) if caller == "sync" else on_loop(caller, main)


@contextmanager
def script(folder, source, *args):
    """A running Python process, which is killed if it outlives the block."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    with subprocess.Popen(
        [sys.executable, "-u", "-W", "error", str(path), *args],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, source, *args, typed=""):
    """What a script prints. It must succeed, and write nothing to stderr."""
    with script(folder, source, *args) as process:
        out, err = process.communicate(typed, timeout=PATIENCE)
    assert (process.returncode, err) == (0, ""), err
    return out
