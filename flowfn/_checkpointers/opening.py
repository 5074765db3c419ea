"""From a path or a URL to its checkpointer."""

from __future__ import annotations

import os
import weakref

from flowfn._checkpointers.base import Checkpointer, SqliteSaver
from flowfn._model.errors import UsageError

DEFAULT_PATH = os.path.join(".flowfn", "runs.db")
CheckpointerLike = Checkpointer | str | os.PathLike[str]


# Flows that name one file or URL share its connections, and so its commits.
_shared: weakref.WeakValueDictionary[tuple[str, int], Checkpointer] = weakref.WeakValueDictionary()


def to_checkpointer(given: CheckpointerLike) -> Checkpointer:
    """This opens nothing yet."""
    if isinstance(given, Checkpointer):
        return given
    if not isinstance(given, str | os.PathLike):
        kind = given if isinstance(given, type) else type(given)
        raise UsageError(
            "checkpointer= takes a path, a URL or one of flowfn's savers, such as 'runs.db' or "
            f"InMemorySaver(), not {'the class' if kind is given else 'a'} "
            f"{kind.__module__}.{kind.__qualname__}."
        )
    location = os.fspath(given)
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        from flowfn._checkpointers.postgres import PostgresSaver

        return _share(location, PostgresSaver(location))
    if is_url and not location.startswith("sqlite:///"):
        raise UsageError(
            f"flowfn cannot open a {scheme}:// URL of this form. Use a path, sqlite:///runs.db or "
            "postgresql://user@host/database."
        )
    made = SqliteSaver(location.removeprefix("sqlite:///"))
    if made.path == ":memory:":
        return made
    return _share(made.path, made)


def _share(location: str, made: Checkpointer) -> Checkpointer:
    """A path or a URL has no room for options, so its keys come from the environment."""
    if keys := os.environ.get("FLOWFN_KEY", ""):
        made._encrypt_with(keys, "$FLOWFN_KEY")
    return _shared.setdefault((location, hash(keys)), made)


def default_checkpointer() -> Checkpointer:
    return to_checkpointer(os.environ.get("FLOWFN_CHECKPOINTER") or DEFAULT_PATH)


class InDatabase:
    """The base of the stores and the caches, which live in a checkpointer's database."""

    def __init__(self, checkpointer: CheckpointerLike) -> None:
        self._checkpointer = to_checkpointer(checkpointer)
        self._saver, self._codec = self._checkpointer._saver, self._checkpointer._codec

    def close(self) -> None:
        """Close its connections now. They open again if it is used again."""
        self._checkpointer.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self._checkpointer!r}>"
