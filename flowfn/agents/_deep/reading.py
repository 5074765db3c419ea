"""What the model is shown of files: in pages and capped lists, so that none floods its context."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from flowfn.agents._deep.backends import Files
from flowfn.agents._deep.paths import FileProblem, below, fits

GrepMode = Literal["files_with_matches", "content", "count"]

LINE_WIDTH = 2_000
PAGE_SIZE = 40_000
"""In characters."""


def _lines(text: str) -> list[str]:
    """A very long line counts as several, so that every part of a file can be paged to."""
    whole = text.removesuffix("\n").split("\n") if text else []
    return [
        line[at : at + LINE_WIDTH] for line in whole for at in range(0, len(line) or 1, LINE_WIDTH)
    ]


def _fitting(lines: Sequence[str]) -> Sequence[str]:
    size = 0
    for count, line in enumerate(lines):
        size += len(line) + 1
        if size > PAGE_SIZE:
            return lines[:count]
    return lines


def listing(lines: Sequence[str]) -> str:
    shown = _fitting(lines)
    left = len(lines) - len(shown)
    more = f"\n[{left} more are left out. Narrow the search.]" if left else ""
    return "\n".join(shown) + more if lines else "Nothing was found."


def page(text: str, offset: int, limit: int) -> str:
    lines = _lines(text)
    if not lines:
        return "The file is empty."
    if not 0 <= offset < len(lines) or limit < 1:
        raise FileProblem(f"Give an offset from 0 to {len(lines) - 1}, and a limit of 1 or more.")
    shown = _fitting(lines[offset : offset + limit])
    return "\n".join([f"@@ lines {offset + 1}-{offset + len(shown)} of {len(lines)} @@", *shown])


def matching(files: Files, folder: str, pattern: str | None) -> list[str]:
    def is_wanted(path: str) -> bool:
        if pattern is None:
            return True
        relative = below(folder, path) or path.rpartition("/")[2]
        return fits(pattern, path[1:] if pattern.startswith("/") else relative)

    return [path for path in files.walk(folder) if is_wanted(path)]


def search(files: Files, paths: Sequence[str], wanted: str, mode: GrepMode) -> Iterator[str]:
    for path in paths:
        try:
            text = files.read(path)
        except FileProblem:
            if len(paths) == 1:
                raise
            continue  # It is binary, or too large.
        if wanted not in text:
            continue
        if mode == "files_with_matches":
            yield path
        elif mode == "count":
            yield f"{path}: {sum(wanted in line for line in text.split(chr(10)))}"
        else:
            yield from _hits(path, text, wanted)


def _hits(path: str, text: str, wanted: str) -> Iterator[str]:
    number = 1  # As `page` counts, so that it leads to the right offset.
    for line in text.split("\n"):
        if (at := line.find(wanted)) >= 0:
            start = max(at - 200, 0)
            yield f"{path}:{number + at // LINE_WIDTH}: {line[start : start + 500]}"
        number += max(len(line) - 1, 0) // LINE_WIDTH + 1
