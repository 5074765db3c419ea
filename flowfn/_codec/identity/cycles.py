"""Encoding values that lead back to themselves, alike in every process.

A way back is encoded by how far up it leads. So the encoding of a part in a cycle depends on where
the cycle was entered, and says what that part is only together with the parts around it.
"""

from __future__ import annotations

import types
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flowfn._codec.classes import attributes_of, name_of
from flowfn._codec.encoding import SCALARS, digest, joined, text
from flowfn._codec.format1.fingerprint import Stack
from flowfn._codec.format1.kinds import FROZEN, kind_of

OWNER = -1
"""The depth of an object whose parts are being encoded one by one."""

_PLAIN_KEYS = {*SCALARS, tuple}
_MOST_SKETCHED = 16


@dataclass(slots=True)
class _Inside:
    """The place in a cycle of a part that leads back to something around it."""

    outer: object
    reach: int
    """The least depth that it leads back to."""
    total: int | None = None
    """The sum of the digests of it and of the parts between it and `outer`."""


class Cycles:
    def __init__(self) -> None:
        self.owner: object = None
        self.found = False
        self.inside: dict[int, _Inside] = {}

    def revisit(self, part: object, seen: dict[int, tuple[object, Any]], stack: Stack) -> bytes:
        """Encode a part met before by all that is around it, as equal leaves differ by parents."""
        self.found, trail = True, []
        while isinstance(state := seen[id(part)][1], bytes) and id(part) in self.inside:
            trail.append((self.inside[id(part)], state))
            part = trail[-1][0].outer
        total = 0
        for inside, encoded in reversed(trail):  # Shortened, so that no trail is followed twice.
            total += inside.total or int.from_bytes(digest(encoded), "big")
            inside.total, inside.outer = total, part
        end = state if isinstance(state, bytes) else self._way_back(state, stack)
        return joined(b"^", [b"%x;" % total, end])

    def _way_back(self, depth: int, stack: Stack) -> bytes:
        for at in range(len(stack) - 1, depth, -1):
            number = id(stack[at][1])
            if number in self.inside and self.inside[number].reach <= depth:
                break
            self.inside[number] = _Inside(stack[at - 1][1] if at else self.owner, depth)
        return b"^%d;" % (len(stack) - depth)


def members_in_order(members: Collection[Any]) -> Collection[Any]:
    """A set's members, in an order that owes nothing to hashes or addresses."""
    return members if _are_plain(members) else sorted(members, key=_sketch)


def items_in_order(value: dict[Any, Any]) -> list[tuple[Any, Any]]:
    items = list(value.items())
    return items if _are_plain(value) else sorted(items, key=lambda item: _sketch(item[0]))


def _are_plain(keys: Collection[Any]) -> bool:
    return len(keys) < 2 or _PLAIN_KEYS.issuperset(map(type, keys))


def _sketch(value: Any, depth: int = 2) -> bytes:
    if scalar := SCALARS.get(type(value)):
        return scalar(value)
    nature, encode = kind_of(value)
    if nature is FROZEN and not isinstance(value, tuple | frozenset):
        with suppress(Exception):
            if isinstance(encoded := encode(value), bytes):
                return encoded
    inner = _inner(value) if depth else ()
    held = tuple(inner) if len(inner) <= _MOST_SKETCHED else ()  # Another thread may change it.
    parts = [_sketch(part, depth - 1) for part in held]
    return joined(b"", [text(name_of(type(value))), *sorted(parts)])


def _inner(value: Any) -> Collection[Any]:
    if type(value) in (list, tuple, set, frozenset, dict):
        return value.values() if type(value) is dict else value
    if type(value) is types.FunctionType:
        with suppress(ValueError):  # A variable is not assigned yet.
            cells = (cell.cell_contents for cell in value.__closure__ or ())
            return [*cells, *(value.__defaults__ or ())]
        return ()
    return attributes_of(value).values()
