"""Where an agent's files are: in its state, or in a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowfn import UsageError, task
from flowfn._concurrency import locks
from flowfn.agents._deep.merging import deleting, digest, replacing
from flowfn.agents._deep.paths import FileProblem, below

Changes = dict[str, Any]
"""An update of `files` in the state."""


class StateFiles:
    """Text files by their normal paths. What cannot be done raises `FileProblem`."""

    def __init__(self, files: Mapping[str, Any]) -> None:
        self._files = files

    def entries(self, folder: str) -> list[str]:
        """What is right inside a folder. The paths of folders end in a slash."""
        found = set()
        for path in self.walk(folder):
            _, slash, deeper = (below(folder, path) or "").partition("/")
            found.add(path.removesuffix(deeper) if slash else path)
        return sorted(found)

    def walk(self, path: str) -> list[str]:
        """Every file at or below a path."""
        found = sorted(each for each in self._files if each == path or below(path, each))
        if not found and path != "/":
            raise FileProblem(f"{path} does not exist.")
        return found

    def read(self, path: str) -> str:
        if path not in self._files:
            self.walk(path)
            raise FileProblem(f"{path} is not a file.")
        text = self._files[path]["content"]
        if not isinstance(text, str):
            raise FileProblem(f"{path} is not text.")
        return text

    def write(self, path: str, text: str) -> Changes:
        if path == "/" or any(below(path, each) or below(each, path) for each in self._files):
            raise FileProblem(f"{path} is a folder, or is below a file.")
        return {path: replacing(self._files.get(path), text)}

    def edit(self, path: str, change: Callable[[str], str]) -> Changes:
        return self.write(path, change(self.read(path)))

    def delete(self, path: str) -> Changes:
        if path not in self._files:
            self.walk(path)
            raise FileProblem(f"{path} is not a file.")
        return {path: deleting(self._files[path])}


class StateBackend:
    """Keep the files in the agent's state, under `files`. They belong to the thread."""

    def files(self, state: Mapping[str, Any]) -> Files:
        return StateFiles(state.get("files") or {})


# One for all backends, since two of them may share a folder.
_WRITING = locks.RLock()


class FilesystemBackend:
    """Keep the files in a folder, which the agent sees as `/` and cannot leave."""

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        virtual_mode: bool = True,
        max_file_size_mb: float = 10,
    ) -> None:
        if not virtual_mode:
            raise UsageError(
                "An agent cannot leave its folder, so virtual_mode=False is not offered. "
                "Pass a root_dir that holds all that it needs."
            )
        self._root = Path(os.path.realpath(root_dir))
        self._most_bytes = max_file_size_mb * 2**20
        if not self._root.is_dir():
            raise UsageError(f"root_dir={str(root_dir)!r} is not a folder. Create it first.")

    def files(self, state: Mapping[str, Any]) -> Files:
        return self

    def entries(self, folder: str) -> list[str]:
        with self._located(folder) as real:
            if real.is_file():
                return [folder]
            inside = [each for each in real.iterdir() if self._holds(each)]
            top = folder.rstrip("/")
            return sorted(f"{top}/{each.name}{'/' * each.is_dir()}" for each in inside)

    def walk(self, path: str) -> list[str]:
        with self._located(path) as real:
            real.stat()
            if real.is_file():
                return [path]
            found = (Path(folder, name) for folder, _, names in os.walk(real) for name in names)
            return sorted(
                f"{path.rstrip('/')}/{each.relative_to(real).as_posix()}"
                for each in found
                if self._holds(each) and os.path.isfile(each)
            )

    def read(self, path: str) -> str:
        with self._located(path) as real:
            if real.stat().st_size > self._most_bytes:
                raise FileProblem(f"{path} is over {self._most_bytes / 2**20:g} MB.")
            if not real.is_file():  # Reading a pipe would never end.
                raise FileProblem(f"{path} is not a file.")
            return real.read_bytes().decode()

    def write(self, path: str, text: str) -> Changes:
        with _WRITING, self._located(path) as real:
            if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
                raise FileProblem(f"{path} is not a file that may be written.")
            _replace(real, text.encode())
        return {}

    def edit(self, path: str, change: Callable[[str], str]) -> Changes:
        # A crash may come between the write and the tool's record. What the file is to become
        # is recorded first, so that the edit is not made twice.
        intended = _intention(path, lambda: digest(change(self.read(path))))
        with _WRITING:
            text = self.read(path)
            return {} if digest(text) == intended else self.write(path, change(text))

    def delete(self, path: str) -> Changes:
        def check() -> str:
            with self._located(path) as real:
                real.stat()
                if not (real.is_file() and os.access(real, os.W_OK)):
                    raise FileProblem(f"{path} is not a file that may be deleted.")
            return path

        _intention(path, check)  # After a crash, a file that is gone was deleted by this call.
        folder, _, name = path.rpartition("/")
        with _WRITING, self._located(folder or "/") as real:
            (real / name).unlink(missing_ok=True)  # Of a link, the link goes and its target stays.
        return {}

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        # At a loop of links `realpath` gives up, and leaves the later ones unfollowed.
        is_resolved = not any(map(os.path.islink, (real, *real.parents)))
        return is_resolved and real.is_relative_to(self._root)

    @contextmanager
    def _located(self, path: str) -> Iterator[Path]:
        """The real path. Errors name only the agent's, which tells it nothing of the machine."""
        try:
            joined = self._root / path.lstrip("/")
            if not self._holds(joined):
                raise FileProblem(f"{path} leads to no place in your folder.")
            yield Path(os.path.realpath(joined))
        except FileNotFoundError:
            raise FileProblem(f"{path} does not exist.") from None
        except UnicodeError:
            raise FileProblem(f"{path} is not UTF-8 text.") from None
        except OSError as error:
            raise FileProblem(f"{path}: {error.strerror}.") from None


@task(inline=True, name="intend_edit", ignore=["result"])
def _intention(path: str, result: Callable[[], str]) -> str:
    return result()


def _replace(target: Path, data: bytes) -> None:
    """Write whole or not at all, and never through a hard link to a file elsewhere."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".flowfn-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


Backend = StateBackend | FilesystemBackend
Files = StateFiles | FilesystemBackend
