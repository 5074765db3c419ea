"""Output. Text is never read as markup, and its control characters are spelled out."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import TextIO

from flowfn._drawing.diagram import printable

Piece = str | tuple[str, str]
"""Text, or text and a rich style."""
Line = Sequence[Piece]

STYLES = {
    **dict.fromkeys(("done", "ok"), "green"),
    **dict.fromkeys(("failed", "crashed", "mismatch", "fails", "skips", "repeats"), "red"),
    **dict.fromkeys(("paused", "waiting", "doubts", "unchecked"), "yellow"),
    **dict.fromkeys(("running", "started", "queued", "sleeping"), "cyan"),
    "cancelled": "dim",
}
_WIDEST_PADDING = 40

# The library's errors name the way out in Python.
_CLI_TERMS = {
    r'on_mismatch="(\w+)"': r"--on-mismatch \1",
    r"\bwith to=": "with --to",
    r"call resume\(\) with no value": "use `flowfn resume` with no value",
    r"begin it with run\(\) or start\(\)": "begin it with `flowfn run`",
    r"(?:use|with) start\(\)": "use `flowfn run --new`",
    r"Read it with outcome\(\), or begin a new run ": "See `flowfn show`, or ",
    r"resume\(\) or cancel\(\) it first, or open .*": "Resume or cancel it first.",
    r"wait\(\) for its outcome, or cancel\(\) it": "Wait for it, or use `flowfn cancel`",
    r"one of the thread's steps\(\), or its id": "an id that `flowfn show --all` lists",
    r"call redo\('(\w+)'\) on the thread": r"use `flowfn redo THREAD \1`",
    r"and resume\(\) it": "and use `flowfn resume`",
    r"cancel\(rollback=False\)": "`flowfn cancel --no-rollback`",
    r"a later deadline=": "a later --deadline",
    r"\bmax_(errors|changed)=": r"--max-\1",
    r"no secret= is set": "$FLOWFN_SECRET is not set",
}


def in_cli_terms(message: str) -> str:
    for pattern, ours in _CLI_TERMS.items():
        message = re.sub(pattern, ours, message)
    return message


def has_person() -> bool:
    """Whether someone can be asked."""
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def status(name: str) -> Piece:
    return name, STYLES[name]


def _parts(piece: Piece) -> tuple[str, str]:
    text, style = (piece, "") if isinstance(piece, str) else piece
    return printable(text), style


def write(lines: Iterable[Line], stream: TextIO | None = None, *, crop: bool = False) -> None:
    """Write lines. `crop` cuts each to the width of a terminal."""
    stream = stream or sys.stdout
    if not stream.isatty():
        stream.writelines("".join(_parts(piece)[0] for piece in line) + "\n" for line in lines)
        return
    from rich.console import Console
    from rich.text import Text

    # For NO_COLOR, rich itself would keep bold and dim.
    console = Console(file=stream, color_system=None if os.environ.get("NO_COLOR") else "auto")
    for line in lines:
        text = Text.assemble(*map(_parts, line))
        if crop:
            text.truncate(console.width, overflow="ellipsis")
        console.print(text, soft_wrap=True)


def say(*pieces: Piece) -> None:
    write([pieces])


def tell(*pieces: Piece) -> None:
    """Write a line that is not the command's result."""
    write([pieces], sys.stderr)


def complain(message: str) -> None:
    tell(("Error: ", "bold red"), message)


def table(heads: Sequence[str], rows: Sequence[Line]) -> None:
    """Write a table that can be grepped, with a line for each row. A rich table is too slow."""
    from rich.cells import cell_len

    cells = [[_parts(cell) for cell in row] for row in [[(x, "bold") for x in heads], *rows]]
    widths = [
        min(max(cell_len(text) for text, _ in column), _WIDEST_PADDING)
        for column in zip(*cells, strict=True)
    ]

    def padded(row: list[tuple[str, str]]) -> Line:
        while not row[-1][0]:
            row.pop()
        pieces: list[Piece] = []
        for cell, width in zip(row[:-1], widths, strict=False):
            pieces += cell, " " * (max(width - cell_len(cell[0]), 0) + 2)
        return [*pieces, row[-1]]

    write(map(padded, cells), crop=True)


def write_json(data: object) -> None:
    # ASCII, so that it has no control character either.
    sys.stdout.write(json.dumps(data, indent=2, allow_nan=False) + "\n")


def prints_to_stderr(as_json: bool) -> AbstractContextManager[object]:
    """Keep what the user's code prints out of the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def show_traceback(error: BaseException) -> None:
    text = "".join(traceback.format_exception(error)).rstrip("\n")
    text = re.sub(r"(?m)^flowfn: .*", lambda note: in_cli_terms(note[0]), text)
    write(([line] for line in text.split("\n")), sys.stderr)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).rstrip("\n").split("\n")))


def show_log(level: int, layout: str = "%(message)s") -> None:
    """Print flowfn's log and Python's warnings, which quote stored text too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter(layout))
    logging.captureWarnings(True)
    for logger in map(logging.getLogger, ("flowfn", "py.warnings")):
        logger.addHandler(handler)
        logger.setLevel(logger.level or level)
        logger.propagate = logger.propagate and _has_own_handler_above()


def _has_own_handler_above() -> bool:
    """Whether the user's code logs to somewhere other than the terminal, and only there."""
    handlers = logging.getLogger().handlers
    streams = [getattr(handler, "stream", None) for handler in handlers]
    return bool(handlers) and sys.stderr not in streams and sys.stdout not in streams
