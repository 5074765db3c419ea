"""Tell the user's frames from ours."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType, TracebackType
from typing import TypeVar

from flowfn._model.errors import FlowError, FlowWarning

E = TypeVar("E", bound=BaseException)

_PLUMBING = ("flowfn", "asyncio", "anyio", "trio", "threading", "concurrent", "contextlib")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def trim(error: E) -> E:
    """Drop our frames from the traceback. Those that end it stay, as they may show our own bug."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    trimmed = None
    in_tail = isinstance(error, Exception) and not isinstance(error, FlowError)
    for entry in reversed(entries):
        ours = _package(entry.tb_frame) == "flowfn"
        in_tail = in_tail and ours
        if in_tail or not ours:
            trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno or 0)
    return error.with_traceback(trimmed)


def call_site() -> tuple[str, int] | None:
    """The file and line of the user's code that called us."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _package(frame) == "flowfn":
        frame = frame.f_back
    if frame is None or _package(frame) in _PLUMBING:
        return None
    return frame.f_code.co_filename, frame.f_lineno


def warn_caller(message: str) -> None:
    """Issue a `FlowWarning` at the line of the user's code that called us."""
    warnings.warn_explicit(message, FlowWarning, *(call_site() or ("flowfn", 0)))


def show_site(site: tuple[str, int]) -> str:
    path, line = site
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{line}"


def add_note(error: BaseException, note: str) -> None:
    """Add a note unless it is there already. Python 3.10 lacks `BaseException.add_note`."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def was_told_to_stop(error: BaseException) -> bool:
    """Whether an exit comes from a signal's handler or follows Ctrl-C."""
    import signal
    import traceback

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handling = {getattr(handler, "__code__", None) for handler in handlers}
    frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error.__context__, KeyboardInterrupt) or not handling.isdisjoint(frames)
