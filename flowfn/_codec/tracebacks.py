"""A traceback as JSON, which can be read without pickle.

Source may hold a password, so a frame has only a checksum of its line. A reader who has the same
line in that file gets to see it.
"""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from itertools import islice
from traceback import walk_tb
from typing import Any
from zlib import crc32

from flowfn._codec.exceptions import members_of
from flowfn._codec.preview import clip, preview_error

TRACEBACK = "traceback"
"""Its name among a run's notes, and in the detail of a step's failure."""

_MOST_ERRORS, _MOST_FRAMES, _LONGEST_NOTE = 10, 50, 500


def to_json(error: BaseException) -> list[dict[str, Any]]:
    """The error, and then those behind it."""
    return [_describe(*each) for each in islice(_related(error, "", set()), _MOST_ERRORS)]


def to_text(errors: list[dict[str, Any]]) -> str:
    lines = []
    for each in reversed(errors):
        lines += ["Traceback (most recent call last):"] * bool(each["frames"])
        for file, line, name, checksum in each["frames"]:
            lines.append(f'  File "{file}", line {line}, in {name}')
            if (source := _source(file, line)) and _checksum(source) == checksum:
                lines.append(f"    {source}")
        lines += each["error"], *each["notes"], *(["", each["link"], ""] if each["link"] else [])
    return "\n".join(lines)


def _related(error: BaseException, link: str, seen: set[int]) -> Iterator[tuple[Any, str]]:
    """An error and those behind it, each with the words that lead from it to the one before."""
    if id(error) in seen:
        return
    seen.add(id(error))
    yield error, link
    if error.__cause__ is not None:
        yield from _related(error.__cause__, "That was the cause of:", seen)
    elif error.__context__ is not None and not error.__suppress_context__:
        yield from _related(error.__context__, "While that was handled:", seen)
    for member in members_of(error):
        yield from _related(member, "That is one of a group of errors:", seen)


def _describe(error: BaseException, link: str) -> dict[str, Any]:
    frames = [
        [code.co_filename, line, code.co_name, _checksum(_source(code.co_filename, line))]
        for frame, line in list(walk_tb(error.__traceback__))[-_MOST_FRAMES:]
        for code in [frame.f_code]
    ]
    notes = vars(error).get("__notes__")
    texts = [each for each in notes if isinstance(each, str)] if isinstance(notes, list) else []
    shown = [clip(text, _LONGEST_NOTE) for text in texts[:_MOST_ERRORS]]
    return {"frames": frames, "error": preview_error(error), "notes": shown, "link": link}


def _source(file: str, line: int | None) -> str:
    return linecache.getline(file, line or 0).strip() if os.path.isfile(file) else ""


def _checksum(source: str) -> int:
    return crc32(source.encode(errors="replace")) & 0xFFFF
