"""Find a body that erases a file which its tasks then write.

A resume runs the body again but not its finished tasks, so what they wrote is lost. Seeing this
takes an audit hook, which can never be removed. So only `check_replay` and the command line, which
own their process, import this module.
"""

from __future__ import annotations

import ast
import functools
import gc
import io
import linecache
import os
import re
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from flowfn._concurrency import locks
from flowfn._lowlevel import BUILT_IN, AttemptHandle, RunningStep, running_step
from flowfn._model.events import Event, Frame
from flowfn._model.tracebacks import call_site, show_site

_AUDITED = frozenset({"open", "os.truncate", "os.remove", "os.rename", "shutil.rmtree"})
_LIBRARIES = (
    "<frozen ",
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
_ASKS_IF_THERE = re.compile("exist|is_?file")
_LINES_TO_A_CHOSEN_MODE = 5

_Address = tuple[str, ...]
"""The ids of the steps that lead to a body. The flow's own has none."""

_watches: list[Watch] = []


def is_branch(frame: Frame) -> bool:
    """Whether this is work in a thread pool, which runs again as part of the body around it."""
    return frame.tag == BUILT_IN and frame.name == "submit"


def _tasks_in(path: tuple[Frame, ...]) -> list[Frame]:
    return [frame for frame in path if not is_branch(frame)]


class Erasure(NamedTuple):
    """A body's emptying or deleting of a file or a folder."""

    path: str
    verb: str
    site: tuple[str, int] | None
    found_nothing: bool

    def explain(self, task: str) -> str:
        where = show_site(self.site) if self.site else "The flow"
        return (
            f"{where} {self.verb} {self.path}, and {task}() then writes there. A resume runs that "
            "line again but no finished task, so it erases their work. Move the line into a task "
            "of its own and have the others append, or write the file from the tasks' results."
        )

    def may_happen_again(self) -> bool:
        """False for a file that is only begun if it is missing, as with a CSV's header."""
        return not (self.found_nothing and self.site and _depends_on_existence(*self.site))


Report = Callable[[Erasure, str], None]
"""Gets an erasure, and the name of the task whose work it puts at risk."""


class Watch:
    """Follows what the bodies and tasks of one run do to files, over its attempts.

    `on_risk` hears when a task writes what a body around it has erased. `on_loss` hears when such a
    task is replayed, so that its work is really gone.
    """

    def __init__(self, *, on_risk: Report | None = None, on_loss: Report | None = None) -> None:
        self._on_risk, self._on_loss = on_risk, on_loss
        self.attempt: AttemptHandle | None = None
        self._erased: dict[_Address, dict[str, Erasure]] = {}
        self._written: dict[str, set[str]] = {}  # By the id of a step, inner steps included.
        self._opened: dict[str, weakref.ref[io.FileIO]] = {}
        self._lock = locks.Lock()

    @contextmanager
    def active(self) -> Iterator[None]:
        _install_hook()
        _watches.append(self)
        try:
            yield
        finally:
            _watches.remove(self)
            self.attempt = None

    def follow(self, attempt: AttemptHandle) -> None:
        self.attempt = attempt
        self._erased.clear()
        attempt.listen(self._hear)

    def _hear(self, event: Event) -> None:
        if event.path and is_branch(event.path[-1]):
            return
        address = tuple(frame.id for frame in _tasks_in(event.path))
        if event.kind in ("ended", "retrying"):
            self._erased.pop(address, None)
        elif event.kind == "started":
            self._tap_open_files()
        elif event.kind == "replayed" and self._on_loss is not None:
            for path in self._written.get(address[-1], ()):
                if erasure := self._erasure_of(path, address):
                    self._on_loss(erasure, event.path[-1].name)

    def audit(self, step: RunningStep, event: str, args: tuple[Any, ...]) -> None:
        path = _resolved(args[0])
        if path is None:
            return
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR):
                self._note_write(step, path)
            if args[2] & os.O_TRUNC and (os.path.isfile(path) or not os.path.exists(path)):
                self._note_erasure(step, path, "empties")
                if args[1] is not None and (raw := _file_being_opened()) is not None:
                    self._opened[path] = weakref.ref(raw)
        elif event == "os.truncate":
            if args[1] == 0:  # To cut a file back to a recorded length is a sound way to resume.
                self._note_erasure(step, path, "empties")
        elif event == "os.rename":
            if (target := _resolved(args[1])) is not None:
                self._note_write(step, target)
                self._note_erasure(step, target, "replaces")
        elif args[1:] in ((), (None,), (-1,)):  # Otherwise the name is relative to an open folder.
            self._note_erasure(step, path, "deletes")

    def _note_erasure(self, step: RunningStep, path: str, verb: str) -> None:
        address = tuple(frame.id for frame in _tasks_in(step.path()))
        erasure = Erasure(path, verb, _users_line(), verb == "empties" and not os.path.exists(path))
        self._erased.setdefault(address, {})[path] = erasure

    def _note_write(self, step: RunningStep, path: str) -> None:
        frames = _tasks_in(step.path())
        if self._on_loss is not None:
            for frame in frames:
                self._written.setdefault(frame.id, set()).add(path)
        address = tuple(frame.id for frame in frames)
        if self._on_risk is not None and (erasure := self._erasure_of(path, address)):
            self._on_risk(erasure, frames[-1].name)

    def _erasure_of(self, path: str, writer: _Address) -> Erasure | None:
        """How a body around the writer has erased this file, or a folder that holds it."""
        for depth in range(len(writer)):
            erased, place, inner = self._erased.get(writer[:depth]), path, None
            while erased and place != inner:
                if place in erased:
                    return erased[place]
                place, inner = os.path.dirname(place), place
        return None

    def _tap_open_files(self) -> None:
        """A task begins, and may write through the files that a body has left open."""
        with self._lock:
            while self._opened:
                path, reference = self._opened.popitem()
                if (raw := reference()) is not None and not raw.closed:
                    with suppress(ValueError, OSError):  # It was closed meanwhile.
                        _tap(raw, functools.partial(self._note_write_here, path))

    def _note_write_here(self, path: str) -> None:
        if (step := running_step()) is not None and step.attempt is self.attempt:
            self._note_write(step, path)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDITED and _watches and (step := running_step()) is not None:
        for watch in tuple(_watches):
            if step.attempt is watch.attempt:
                watch.audit(step, event, args)


def _resolved(path: Any) -> str | None:
    """None for a descriptor, and for what the call itself is about to refuse."""
    try:
        return os.path.realpath(os.fsdecode(path))
    except (TypeError, ValueError, OSError):
        return None


def _users_line() -> tuple[str, int] | None:
    """The line that called `to_csv`, say, and not the one in pandas."""
    frame = sys._getframe().f_back
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return call_site()


@functools.lru_cache(maxsize=256)
def _depends_on_existence(file: str, line: int) -> bool:
    """Whether the line is under an `if` that asks if a file exists, or just after such a choice."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp) and _ASKS_IF_THERE.search(ast.unparse(node.test)):
            reach = _LINES_TO_A_CHOSEN_MODE if isinstance(node, ast.IfExp) else 0
            if node.lineno <= line <= (node.end_lineno or 0) + reach:
                return True
    return False


def _file_being_opened() -> io.FileIO | None:
    """The audit event does not name the file object. It is the newest that has no name yet."""
    for generation in range(3):
        for found in reversed(gc.get_objects(generation)):
            if type(found) is io.FileIO and not hasattr(found, "name"):
                return found
    return None


def _tap(raw: io.FileIO, on_write: Callable[[], None]) -> None:
    """Hear of each write to an open file, on the writer's thread. No audit event tells of those.

    The tap sits under the text layer, since a `csv.writer` already holds that layer's `write`.
    """
    binary: Any = _layer_over(raw, io.BufferedWriter | io.BufferedRandom) or raw
    if (text := _layer_over(binary, io.TextIOWrapper)) is not None:
        text.reconfigure(write_through=True)
    # Weakly, so that a file which is dropped unclosed is still flushed at once.
    reference, write = weakref.ref(binary), type(binary).write

    def tapped(data: Any) -> Any:
        on_write()
        return write(reference(), data)

    binary.write = tapped


def _layer_over(file: object, kind: Any) -> Any:
    return next((each for each in gc.get_referrers(file) if issubclass(type(each), kind)), None)
