"""The two ways in which an object can change, and the edits that say how it did."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flowfn._codec.classes import MISSING

BY_NAME: dict[str, Kind] = {}
"""Every kind, by its name in stored deltas."""


class MisfitError(Exception):
    """An edit does not fit its object. The text goes on from the object's name: "has 2 items"."""


class UnrecordableError(Exception):
    """A change cannot be recorded. The text says why."""


class Edit(NamedTuple):
    how: Any
    """Data for the kind that made it, stored as it is."""
    values: Sequence[Any] = ()
    """The objects that it puts in or takes out. Their identity is kept."""
    key: Any = MISSING
    """The attribute or key that it is about, for messages."""


class Parts(NamedTuple):
    """What several objects hold, laid end to end, so that it is read and compared at C speed."""

    sizes: list[int]
    keys: list[Any]
    """The keys of dicts, the names of attributes and the members of sets."""
    values: list[Any]


class Kind:
    """One side of an object. A subclass of list has two: its items and its attributes."""

    def __init__(self, name: str) -> None:
        self.name = name
        BY_NAME[name] = self

    def check(self, node: Any, edit: Edit) -> bool:
        """Whether the edit finds what it first replaced. It raises if it cannot be applied."""
        return True

    def apply(self, node: Any, edit: Edit) -> None:
        raise NotImplementedError


class Holder(Kind):
    """A kind that holds other objects, which are compared by identity and entered in their turn."""

    def read(self, nodes: Sequence[Any]) -> Parts:
        raise NotImplementedError

    def edits(self, before: Parts, after: Parts) -> Iterable[Edit]:
        """How one object came from one state to the other."""
        raise NotImplementedError

    def members(self, node: Any) -> list[Any]:
        _, keys, values = self.read([node])
        return keys + values


class Content(Kind):
    """A kind with a state of its own, such as an array's numbers or an iterator's position."""

    def save(self, node: Any) -> Any:
        raise NotImplementedError

    def edit(self, saved: Any, node: Any) -> Edit | None:
        """How it has changed since, if it has. This may raise `UnrecordableError`."""
        raise NotImplementedError


def is_hashed_by_value(value: object) -> bool:
    """Whether it has a hash of its own, and so is not meant to change."""
    method: object = type(value).__hash__
    return method is not None and method is not object.__hash__
