"""The entries of the table that says what the objects of a class are, and what they count by.

A view is any value that can be fingerprinted in its turn. One that is a dict with text keys names
the object's parts, so that a mismatch can say which differs. A part whose name begins with an
underscore is private: if nothing else differs, that is a doubt and no mismatch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

View = Callable[[Any], object]


class UnreadableError(Exception):
    """A view could not read an object's content. The text says why."""


@dataclass(frozen=True)
class Data:
    """An object that counts by its content, at each call."""

    view: View
    is_cacheable: bool = True
    """False where the view does not hold all that a task will read, as with a query."""


@dataclass(frozen=True)
class Handle:
    """A way to something else. It counts by its type and its target, and using it is no change."""

    target: View | None = None
    is_cacheable: bool = False
    """True only where a task reads nothing through it, as with a logger."""


@dataclass(frozen=True)
class Row:
    """An object that stands for a row of a database."""

    key: View
    """The table and the primary key, or None for a row that is not saved."""
    columns: Callable[[Any], Mapping[str, object]]
    """The columns that are loaded. Reading them runs no query."""
    is_attached: Callable[[Any], bool]
    """Whether it belongs to a session, which a replayed copy would not."""
    is_dirty: Callable[[Any], bool] | None = None
    """Whether it holds changes that are not saved, where the library can tell."""
    count_saves: Callable[[Any], int] = lambda row: 0
    """Where it cannot: how often the row has been saved since this was first asked."""


@dataclass(frozen=True)
class Ignoring:
    """An object that counts as any other does, but without these attributes."""

    names: frozenset[str]


Entry = Data | Handle | Row | Ignoring
