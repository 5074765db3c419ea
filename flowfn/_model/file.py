"""A path that counts by its file's content."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from flowfn._model.errors import UsageError

if TYPE_CHECKING:
    from pathlib import Path


class File:
    """The path of an input file, which counts by the file's content when it is passed to a task.

    So an edited file is noticed on replay, and by the cache. It works wherever a path does, as in
    `open(file)`. Only the path is ever stored.
    """

    __module__ = "flowfn"  # Stored pickles name it, so they use its public home.
    __slots__ = ("_path",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"File takes the path of a file, such as 'orders.csv', not {path!r}.")
        self._path = os.fsdecode(path)

    @property
    def path(self) -> Path:
        """The same path as a `pathlib.Path`."""
        from pathlib import Path  # slow to import

        return Path(self._path)

    def __fspath__(self) -> str:
        return self._path

    def __str__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"File({self._path!r})"

    def __eq__(self, other: object) -> bool:
        return self._path == other._path if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._path)

    def __reduce__(self) -> tuple[type[File], tuple[str]]:
        return type(self), (self._path,)
