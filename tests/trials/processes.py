"""What the trials share: real child processes, a log that survives them, and a command line."""

import argparse
import inspect
import multiprocessing
import os
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
import uuid
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from flowfn import PostgresSaver, SqliteSaver

PATIENCE = 60

# A fork server starts a clean process in milliseconds, where a new interpreter takes hundreds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["asyncio", "aiosqlite", "flowfn", "psycopg", "pytest", __name__])


def sqlite_path(location):
    return str(location).removeprefix("sqlite:///")


def open_saver(location, **options):
    """The saver for a path or a URL, with options that a bare location cannot carry."""
    if str(location).startswith("postgres"):
        return PostgresSaver(location, **options)
    return SqliteSaver(sqlite_path(location), **options)


@contextmanager
def write_lock(location):
    """Keep all writers out, as another program would."""
    with closing(sqlite3.connect(sqlite_path(location), timeout=PATIENCE)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def new_id():
    """A thread id that no earlier trial on the same checkpointer has used."""
    return uuid.uuid4().hex


def wait_until(condition, what):
    """For changes in another process that announce themselves in no other way."""
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, f"gave up waiting until {what}"
        time.sleep(0.005)


class Child:
    """Runs `function(parent, *args)` in a process. `parent` has `send()` and `recv()`.

    Leaving its `with` block kills it.
    """

    def __init__(self, function, *args, context=_context):
        self._link, theirs = context.Pipe()
        self._process = context.Process(target=_child_main, args=(function, theirs, args))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def send(self, message=None):
        self._link.send(message)

    def has_news(self):
        return self._link.poll()

    def receive(self):
        """Its next message. The last is what the function returned."""
        assert self._link.poll(PATIENCE), f"process {self.pid} has gone quiet"
        message = self._link.recv()
        assert not isinstance(message, _Crash), f"process {self.pid} raised:\n{message}"
        return message

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.pid}/task")

        def is_stopped():
            with suppress(FileNotFoundError, ProcessLookupError):  # A thread has just ended.
                stats = (stat.read_text() for stat in threads.glob("*/stat"))
                return all(stat.rpartition(")")[2].split()[0] == "T" for stat in stats)
            return False

        wait_until(is_stopped, "all of its threads have stopped")

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        """Send SIGKILL, and say whether that is what ended it."""
        self._process.kill()
        self._process.join()
        return self._process.exitcode == -signal.SIGKILL

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.close()
        self._link.close()


class _Crash(str):
    """A child's traceback."""


def _child_main(function, parent, args):
    try:
        parent.send(function(parent, *args))
    except BaseException:
        parent.send(_Crash(traceback.format_exc()))


def call_in_child(function, *args):
    with Child(function, *args) as child:
        return child.receive()


class Log:
    """Lines from any number of processes. One that was added survives a SIGKILL."""

    def __init__(self, folder):
        self.path = Path(folder, f"{new_id()}.log")
        self.path.touch()

    def add(self, *words):
        with open(self.path, "ab", buffering=0) as file:
            file.write(" ".join(map(str, words)).encode() + b"\n")

    def lines(self):
        return self.path.read_text().splitlines()

    def after(self, word):
        """The rest of each line that begins with this word."""
        split = (line.partition(" ") for line in self.lines())
        return [rest for first, _, rest in split if first == word]


class Tally(Counter):
    """A trial's counts, and the cases that went wrong."""

    def __init__(self):
        super().__init__()
        self.failures = []

    @contextmanager
    def case(self, name):
        try:
            yield
        except Exception as error:
            self.failures.append(f"{name}: {type(error).__name__}: {error}")

    def __str__(self):
        counts = [f"{count:,} {what}" for what, count in self.items()]
        return ", ".join([*counts, f"{len(self.failures)} failures"])

    def check(self):
        assert not self.failures, "\n".join([str(self), *self.failures])


def main(trial):
    """Run `trial(checkpointer, folder, **sizes)`. Its whole-number defaults become options."""
    parser = argparse.ArgumentParser(description=inspect.getmodule(trial).__doc__)
    parser.add_argument("--checkpointer", help="a path or URL (default: a temporary file)")
    for name, parameter in inspect.signature(trial).parameters.items():
        if isinstance(parameter.default, int):
            option, default = f"--{name.replace('_', '-')}", parameter.default
            parser.add_argument(option, type=int, default=default, help=f"default: {default}")
    options, began = vars(parser.parse_args()), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        checkpointer = options.pop("checkpointer") or os.path.join(folder, "runs.db")
        tally = trial(checkpointer, folder, **options)
    for failure in tally.failures:
        print(failure, file=sys.stderr)
    print(f"{trial.__name__}: {tally} ({time.monotonic() - began:.1f} s)")
    sys.exit(bool(tally.failures))
