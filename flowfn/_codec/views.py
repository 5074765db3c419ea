"""Any value as JSON, for readers who lack its classes. A view is to be read, not loaded again.

As with a preview, no `__repr__`, property or iterator of the user's is run, and neither a plain
object's attributes nor a field with `repr=False` is shown, as they may hold credentials.
"""

from __future__ import annotations

import datetime as dt
import enum
import json
import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

from flowfn._codec.classes import attributes_of, fields_of, is_a, lineage, per_class
from flowfn._codec.preview import preview, preview_error

LIMIT = 200_000
"""About how many characters a view has at most, unless it is told otherwise."""
CUT = "…"
"""Stands where a view was cut off."""

_DEEPEST = 40
_BLOCK = 128
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_SPELLED = {"decimal.Decimal", "uuid.UUID", "pathlib.PurePath", "fractions.Fraction"}
_SPELLED |= {"pydantic.AnyUrl", "ipaddress._BaseAddress", "builtins.complex", "builtins.range"}


class View(NamedTuple):
    value: Any
    """Only dicts, lists, strings, finite numbers, booleans and None."""
    is_whole: bool = True
    """False if it was cut off, or has a placeholder such as "<DataFrame of shape (9, 2)>"."""

    def dumps(self) -> str:
        return _encode(self)

    @classmethod
    def loads(cls, stored: str) -> View:
        return cls(*json.loads(stored))


def view(value: Any, limit: float = LIMIT) -> View:
    """Records become objects, and dates and the like become text. It never raises."""
    viewer = _Viewer(limit)
    return View(viewer.show(value), viewer.is_whole)


def dumps(value: Any, limit: float = LIMIT) -> str:
    """A view as it is stored. Every run's result has one, so the commonest take a short cut."""
    if value is None:
        return "[null,true]"
    if type(value) is int and value.bit_length() < 64:
        return f"[{value},true]"
    return view(value, limit).dumps()


def _width_if_plain(items: Any) -> float:
    """About how much room items take that are their own view, or else infinity."""
    kinds = set(map(type, items))
    if kinds == {int} and (bits := max(map(int.bit_length, items))) < 1000:
        return len(items) * (4 + bits // 3)
    return math.inf


@per_class
def _is_plain_record(cls: type) -> bool:
    return fields_of(cls) is not None and not issubclass(cls, enum.Enum | str | int | float)


@per_class
def _names_if_all_shown(cls: type) -> tuple[str, ...] | None:
    fields = fields_of(cls) or ()
    return tuple(field.name for field in fields) if all(field.shown for field in fields) else None


def _overflows(items: list[Any], room: float) -> bool:
    """Whether a long list begins with records whose names and texts alone need more room."""
    for item in items if len(items) > _BLOCK else ():
        names = _names_if_all_shown(cls) if _is_plain_record(cls := type(item)) else None
        if not names or tuple(held := attributes_of(item)) != names:
            return False
        room -= len("".join([*names, *[part for part in held.values() if type(part) is str]]))
        if (room := room - 8 * len(names)) < 0:
            return True
    return False


class _Viewer:
    def __init__(self, room: float) -> None:
        self._room, self.is_whole = room, True
        self._open: set[int] = set()

    def show(self, value: Any) -> Any:
        self._room -= 4
        cls = type(value)
        if cls is str:
            return self._text(value)
        if value is None or cls is bool:
            return value
        if cls is int and (bits := value.bit_length()) < 1000:
            self._room -= bits // 3
            return value
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return self._instead(CUT)
        self._open.add(id(value))
        try:
            return self._show(value)
        except Exception:
            return self._instead(f"<{type(value).__name__}>")
        finally:
            self._open.discard(id(value))

    def _instead(self, placeholder: str) -> str:
        self.is_whole = False
        self._room -= len(placeholder)
        return placeholder

    def _show(self, value: Any) -> Any:
        cls = type(value)
        if cls is dict:
            return self._entries(value.items())
        if cls is list:
            return (
                self._start_of(value) if _overflows(value, self._room) else self._items(iter(value))
            )
        if _is_plain_record(cls):
            return self._record(value)
        if issubclass(cls, enum.Enum):
            return self.show(value._value_)
        if issubclass(cls, str):
            return self._text(str.__str__(value))
        if issubclass(cls, int) and int.bit_length(value) < 1000:
            self._room -= int.bit_length(value) // 3
            return int.__int__(value)
        if issubclass(cls, float):
            number = float.__float__(value)
            self._room -= len(repr(number))
            return number if math.isfinite(number) else repr(number)
        for kind in (OrderedDict, dict, MappingProxyType):
            if issubclass(cls, kind):
                return self._entries(kind.items(value))
        for base in (list, tuple, deque, set, frozenset):
            if issubclass(cls, base):
                items = self._items(base.__iter__(value))
                return sorted(items, key=json.dumps) if base in (set, frozenset) else items
        return self._other(value)

    def _other(self, value: Any) -> Any:
        cls = type(value)
        for kind in (dt.datetime, dt.date, dt.time):
            if issubclass(cls, kind):
                return self._text(kind.isoformat(value))
        if issubclass(cls, dt.timedelta):
            return self._text(dt.timedelta.__str__(value))
        if issubclass(cls, BaseException):
            return self._text(preview_error(value))
        for base, name in zip(cls.__mro__, lineage(cls), strict=True):
            if name in _SPELLED:
                return self._text(base.__str__(value))  # type: ignore[call-arg]
        if is_a(value, "numpy.number", "numpy.bool", "numpy.bool_"):
            return self.show(value.item())
        if is_a(value, "numpy.ndarray") and value.size <= self._room:
            return self.show(value.tolist())
        if cls in (bytes, bytearray) and len(value) <= self._room:
            return self._text(repr(bytes(value)))
        return self._instead(preview(value))

    def _text(self, text: str) -> str:
        if len(text) > self._room and text:
            text = text[: int(max(self._room, 0))] + self._instead(CUT)
        self._room -= len(text)
        # A lone surrogate is no text that a database or a page can hold.
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    def _record(self, value: Any) -> Any:
        cls = type(value)
        held = value._asdict() if issubclass(cls, tuple) else attributes_of(value)
        if getattr(cls, "__pydantic_root_model__", False):
            return self.show(held["root"])
        entries: Iterable[tuple[Any, Any]] = held.items()
        if tuple(held) != _names_if_all_shown(cls):
            fields = [field for field in fields_of(cls) or () if field.name in held]
            entries = [
                (f.name, held[f.name] if f.shown else self._instead("<hidden>")) for f in fields
            ]
        extra = getattr(value, "__pydantic_extra__", None)
        return self._entries([*entries, *extra.items()] if extra else entries)

    def _start_of(self, items: list[Any]) -> list[Any]:
        """A list that would be cut in any case takes little time, and leaves room for the rest."""
        spared = self._room * 7 // 8
        self._room -= spared
        shown = self._items(iter(items))
        self._room += spared
        return shown

    def _items(self, items: Iterator[Any]) -> list[Any]:
        shown: list[Any] = []
        while block := list(islice(items, _BLOCK)):
            if len(block) == _BLOCK and (width := _width_if_plain(block)) < self._room:
                self._room -= width
                shown += block
                continue
            for item in block:
                if self._room <= 0:
                    return [*shown, self._instead(CUT)]
                shown.append(self.show(item))
        return shown

    def _entries(self, entries: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for key, item in entries:
            if self._room <= 0:
                return {**shown, CUT: self._instead(CUT)}
            # What is its own view costs no call: most keys, and most of what a message holds.
            if type(key) is str and key.isascii() and key not in shown:
                room, cls = self._room - len(key) - 8, type(item)
                if cls is str and item.isascii() and len(item) <= room:
                    shown[key], self._room = item, room - len(item)
                    continue
                if room >= 0 and (item is None or ((cls is dict or cls is list) and not item)):
                    shown[key], self._room = None if item is None else cls(), room
                    continue
            name = self.show(key)
            name = name if isinstance(name, str) else json.dumps(name, ensure_ascii=False)
            # JSON spells 1 and "1" alike, and neither may hide the other.
            shown[f"{name} ({len(shown) + 1})" if name in shown else name] = self.show(item)
        return shown
