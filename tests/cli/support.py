import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from flowfn._checkpointers.opening import to_checkpointer
from flowfn._savers import copying
from tests.trials.processes import wait_until

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "flowfn"]
NASTY = "[red]x[/] \x1b]0;title\x07\x1b[2J\x9b1m\u202e\r:smile:"


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def flowfn(*arguments):
    done = subprocess.run(
        [*COMMAND, *arguments], stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8"
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def write(path, source):
    Path(path).parent.mkdir(exist_ok=True)
    imports = "import flowfn\nfrom flowfn import entrypoint, interrupt, task\n"
    Path(path).write_text(imports + textwrap.dedent(source), encoding="utf-8")


def is_harmless(text):
    """Lines may be indented with tabs, as Mermaid's are."""
    return re.sub(r"\r?\n\t*", "", text).isprintable()


class Terminal:
    """The command on a pseudo-terminal."""

    def __init__(self, *arguments, **env):
        self._fd, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, **env},
        )
        os.close(theirs)
        self._seen, self._at = b"", 0

    def _read(self):
        try:
            data = os.read(self._fd, 4096)
        except OSError:
            data = b""
        self._seen += data
        return data

    def type(self, keys):
        """Wait for the next prompt first."""
        while (found := self._seen.find(b"> ", self._at)) < 0:
            assert self._read(), self._seen
        self._at = found + 2
        os.write(self._fd, keys.encode())

    def press_ctrl_c(self):
        """Wait until it reads, as Python overlooks a signal that comes just before a read."""
        self.type("")
        stat = Path(f"/proc/{self.process.pid}/stat")
        wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "S", "it reads")
        self.process.send_signal(signal.SIGINT)

    def finish(self):
        while self._read():
            pass
        os.close(self._fd)
        return self.process.wait(), self._seen.decode()


def copy(source, target):
    return copying.copy(to_checkpointer(source)._saver, to_checkpointer(target)._saver)
