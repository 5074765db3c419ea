"""The paths that a model sees: POSIX, with `/` as the top of its files."""

from __future__ import annotations

from fnmatch import fnmatchcase
from unicodedata import category

from langchain_core.tools import ToolException

_DEPTH = 100
"""Python makes and walks folders by recursion."""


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


def fits(pattern: str, relative: str) -> bool:
    """Match a glob. `**` is any number of folders, and a bare name matches at any depth."""
    names = relative.split("/")
    reached = {0}
    for part in pattern.strip("/").split("/") if "/" in pattern else ("**", pattern):
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif part != ".":
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
        if not reached:
            return False
    return len(names) in reached
