"""The file tools. Their docstrings are what the model reads.

They answer in pages and capped lists, so that no file floods its context.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool

from flowfn import Command
from flowfn.agents._deep.backends import Backend, Changes, Files, StateBackend
from flowfn.agents._deep.paths import FileProblem, alternatives, below, checked, fits, normal
from flowfn.agents._injection import ToolRuntime
from flowfn.agents._state import open_calls

LARGE_RESULTS = "/large_tool_results"
"""Always in the state, so that it litters no folder and goes when its thread does."""

_CHANGING = ("write_file", "edit_file", "delete_file")

GrepMode = Literal["files_with_matches", "content", "count"]

LINE_WIDTH = 2_000
PAGE_SIZE = 40_000
"""In characters."""


class FileTools:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def all(self) -> list[BaseTool]:
        methods: list[Callable[..., Any]] = [self.ls, self.read_file, self.write_file]
        methods += [self.edit_file, self.delete_file, self.glob, self.grep]
        tell = "Error: {}".format
        return [StructuredTool.from_function(each, handle_tool_error=tell) for each in methods]

    def _open(self, given: str | None, runtime: ToolRuntime) -> tuple[Files, str]:
        path = checked(given or "/")
        is_ours = path == LARGE_RESULTS or below(LARGE_RESULTS, path)
        return (StateBackend() if is_ours else self._backend).files(runtime.state), path

    def ls(self, runtime: ToolRuntime, path: str = "/") -> str:
        """List what is in a folder. Paths begin at /, and those of folders end in a slash."""
        files, path = self._open(path, runtime)
        return _listing(files.entries(path))

    def read_file(
        self, file_path: str, runtime: ToolRuntime, offset: int = 0, limit: int = 100
    ) -> str:
        """Read `limit` lines of a text file, skipping the first `offset`. A heading says which
        lines they are. A line of over 2,000 characters is shown as several."""
        files, path = self._open(file_path, runtime)
        return _page(files.read(path), offset, limit)

    def write_file(self, file_path: str, content: str, runtime: ToolRuntime) -> Any:
        """Create a text file and its folders, or replace all of it. Change a file once a turn."""
        files, path = self._open(file_path, runtime)
        _check_is_first(path, runtime)
        return _reply(f"Updated file {path}", files.write(path, content), runtime)

    def edit_file(
        self,
        file_path: str,
        old_string: str,
        new_string: str,
        runtime: ToolRuntime,
        replace_all: bool = False,
    ) -> Any:
        """Replace exact text in a file that you have read. It must occur just once, unless you
        set `replace_all`. Change a file once a turn."""
        files, path = self._open(file_path, runtime)
        _check_is_first(path, runtime)
        change = partial(_edited, old=old_string, new=new_string, everywhere=replace_all)
        return _reply(f"Edited file {path}", files.edit(path, change), runtime)

    def delete_file(self, file_path: str, runtime: ToolRuntime) -> Any:
        """Delete one file for good. It takes no folder and no pattern."""
        files, path = self._open(file_path, runtime)
        _check_is_first(path, runtime)
        return _reply(f"Deleted file {path}", files.delete(path), runtime)

    def glob(self, pattern: str, runtime: ToolRuntime, path: str | None = None) -> str:
        """Find files below `path` by name. `*.md` matches at any depth, and in `src/**/*.py`,
        `**` is any number of folders. `*.{md,txt}` matches either."""
        return _listing(_matching(*self._open(path, runtime), pattern))

    def grep(
        self,
        pattern: str,
        runtime: ToolRuntime,
        path: str | None = None,
        glob: str | None = None,
        output_mode: GrepMode = "files_with_matches",
    ) -> str:
        """Find exact text, not a regular expression, in the files at or below `path` whose names
        match `glob`. With output_mode "content", each hit is `path:line: text`."""
        files, path = self._open(path, runtime)
        paths = _matching(files, path, glob)
        return _listing(list(_search(files, paths, pattern, output_mode)))


def _check_is_first(path: str, runtime: ToolRuntime) -> None:
    """A turn's calls run at once, so a second change of a file would not know of the first."""
    for call in open_calls(runtime.state["messages"]):
        if call["id"] == runtime.tool_call_id:
            return
        is_change = call["name"] in _CHANGING and "error" not in call
        if is_change and normal(str(call["args"].get("file_path"))) == path:
            raise FileProblem(
                f"an earlier call of this turn also changes {path}, so this one did not run. "
                "Make it again."
            )


def _edited(text: str, *, old: str, new: str, everywhere: bool) -> str:
    """New lines end as those around them do, unless the edit is of the endings alone."""
    old_lines, new_lines = (re.split(r"\r?\n", each) for each in (old, new))
    if "\r\n" not in text or old_lines == new_lines:
        _check_count(text.count(old) if old or not text else 0, everywhere)
        return text.replace(old, new)
    if old.endswith("\r") and old != "\r" and old + "\n" in text:  # It was copied with its line.
        old_lines[-1], new_lines[-1] = old_lines[-1][:-1], new_lines[-1].removesuffix("\r")
    pattern = re.compile(r"\r?\n".join(map(re.escape, old_lines)))
    _check_count(len(pattern.findall(text)) if old else 0, everywhere)
    breaks = [each.start() for each in re.finditer("\n", text)]

    def replacement(match: re.Match[str]) -> str:
        at = breaks[min(bisect_left(breaks, match.start()), len(breaks) - 1)]
        return ("\r\n" if text[at - 1 : at] == "\r" else "\n").join(new_lines)

    return pattern.sub(replacement, text)


def _check_count(found: int, everywhere: bool) -> None:
    if not found:
        raise FileProblem("old_string is not in the file. Read it, and copy the text exactly.")
    if found > 1 and not everywhere:
        raise FileProblem(f"old_string occurs {found} times. Give more of it, or set replace_all.")


def _reply(text: str, changes: Changes, runtime: ToolRuntime) -> Any:
    message = ToolMessage(text, tool_call_id=runtime.tool_call_id)
    return Command(update={"files": changes, "messages": [message]}) if changes else text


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


def _listing(lines: Sequence[str]) -> str:
    shown = _fitting(lines)
    left = len(lines) - len(shown)
    more = f"\n[{left} more are left out. Narrow the search.]" if left else ""
    return "\n".join(shown) + more if lines else "Nothing was found."


def _page(text: str, offset: int, limit: int) -> str:
    lines = _lines(text)
    if not lines:
        return "The file is empty."
    if not 0 <= offset < len(lines) or limit < 1:
        raise FileProblem(f"Give an offset from 0 to {len(lines) - 1}, and a limit of 1 or more.")
    shown = _fitting(lines[offset : offset + limit])
    return "\n".join([f"@@ lines {offset + 1}-{offset + len(shown)} of {len(lines)} @@", *shown])


def _matching(files: Files, folder: str, pattern: str | None) -> list[str]:
    if pattern is None:
        return files.walk(folder)
    globs = alternatives(pattern)

    def is_wanted(path: str) -> bool:
        relative = below(folder, path) or path.rpartition("/")[2]
        return any(fits(each, path[1:] if each.startswith("/") else relative) for each in globs)

    return [path for path in files.walk(folder) if is_wanted(path)]


def _search(files: Files, paths: Sequence[str], wanted: str, mode: GrepMode) -> Iterator[str]:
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
    number = 1  # As `_page` counts, so that it leads to the right offset.
    for line in text.split("\n"):
        if (at := line.find(wanted)) >= 0:
            start = max(at - 200, 0)
            yield f"{path}:{number + at // LINE_WIDTH}: {line[start : start + 500]}"
        number += max(len(line) - 1, 0) // LINE_WIDTH + 1
