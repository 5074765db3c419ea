"""The paths that a model sees: POSIX, with `/` as the top of its files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from unicodedata import category

from langchain_core.tools import ToolException

_DEPTH = 100
"""Python makes and walks folders by recursion."""
_MOST_ALTERNATIVES = 256
_CHOICE = re.compile(r"\{(?:([^{}]*,[^{}]*)|(\d{1,9})\.\.(\d{1,9}))\}")


class FileProblem(ToolException):
    """What the model is told when a file tool cannot do as asked."""


def normal(path: str) -> str:
    """The one spelling of a path: it begins with a slash and has no empty or `.` parts."""
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


def checked(path: str) -> str:
    has_control = any(category(each) in ("Cc", "Cs") for each in path)
    if ".." in path.split("/") or "\\" in path or has_control:
        raise FileProblem(
            f"{path!r} is not allowed. Write a path from the top, such as /notes/a.md, "
            "with no '..', backslash or control character."
        )
    if path.count("/") > _DEPTH:
        raise FileProblem(f"a path may be at most {_DEPTH} folders deep.")
    return normal(path)


def below(folder: str, path: str) -> str | None:
    """The rest of `path`, if it is inside `folder`."""
    prefix = folder.rstrip("/") + "/"
    return path.removeprefix(prefix) if path.startswith(prefix) else None


def alternatives(pattern: str) -> set[str]:
    """The globs that one with `{a,b}` or `{1..3}` stands for. It may also be a file's very name."""
    found, waiting, seen = {pattern}, [pattern], {pattern}
    while waiting:
        each = waiting.pop()
        if (choice := _CHOICE.search(each)) is None:
            found.add(each)
            continue
        for option in _options(*choice.groups()):
            if (filled := each[: choice.start()] + option + each[choice.end() :]) not in seen:
                seen.add(filled)
                waiting.append(filled)
            if len(seen) > _MOST_ALTERNATIVES:
                raise FileProblem("the pattern has too many alternatives. Use * for some of them.")
    return found


def _options(listed: str | None, first: str, last: str) -> Iterable[str]:
    if listed is not None:  # "{md, txt}" means no space, and "{a b,c}" does.
        return [*listed.split(","), *map(str.strip, listed.split(","))]
    low, high = sorted([int(first), int(last)])
    width = len(first) if first.startswith("0") else 0
    return (str(number).zfill(width) for number in range(low, high + 1))


def fits(pattern: str, relative: str) -> bool:
    """Match a glob. `**` is any number of folders, and a bare name matches at any depth."""
    names, pattern = relative.split("/"), pattern.replace("[^", "[!")
    reached = {0}
    for part in pattern.strip("/").split("/") if "/" in pattern else ("**", pattern):
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif part != ".":
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
        if not reached:
            return False
    return len(names) in reached
