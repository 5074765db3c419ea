"""The walk that makes the cache's keys. In doubt two calls differ, as a miss only costs time."""

from __future__ import annotations

import enum
import io
import types
from collections import UserList, defaultdict, deque
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

from flowfn._codec.classes import Receiver, name_of
from flowfn._codec.encoding import SCALARS, Steps, as_steps, each, joined, text
from flowfn._codec.format1 import arrays
from flowfn._codec.format1.columns import mapping
from flowfn._codec.format1.kinds import BUILTINS, MUTABLE, Kind, kind_of
from flowfn._codec.format1.objects import closure_of
from flowfn._codec.identity.entries import Data, Entry, Handle, Row, UnreadableError
from flowfn._codec.identity.parts import Parts, held_by, hidden_in_model, parts_of, without_ignored
from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.table import entry_of
from flowfn._codec.identity.walk import Encoded, StrictWalk, fields_in
from flowfn._codec.modules import module_of

_CONTAINERS = (Mapping, MappingView, list, tuple, deque, UserList)
_FRAMES = (arrays.pandas_frame, arrays.pandas_series)


class _Variables(dict[str, Any]):
    """What a function closes over. Their order means nothing."""


class ExactWalk(StrictWalk):
    """A walk in which order, defaults, private parts and code all count.

    It raises `UnreadableError` for what it cannot read. With a `home`, it reads a cached function
    of that module and what that encloses. There, what cannot be read counts by its type and target,
    as the user has said to cache this very function.
    """

    __slots__ = ("_home",)

    hashes_quickly = omits_defaults = False

    def __init__(self, home: str | None = None) -> None:
        super().__init__(Pins())
        self._home = home

    def name(self, thing: Any) -> str:
        module = module_of(thing)
        return name_of(thing) if module == self._home else f"{module}:{name_of(thing)}"

    def _enter(self, value: Any, stack: list[Any]) -> bytes | None:
        return super()._enter(value.obj if type(value) is Receiver else value, stack)

    def _kind_of(self, value: Any) -> Kind:
        cls = type(value)
        if cls is dict and len(value) > 1:
            return Kind(MUTABLE, _ordered)
        if cls in (list, tuple) and not SCALARS.keys() >= set(map(type, value)):
            tag = b"l" if cls is list else b"t"  # Packed columns would lose the order of dicts.
            return Kind(MUTABLE, lambda items: each(tag, items))
        if cls in BUILTINS:
            return super()._kind_of(value)
        if cls is _Variables:
            return Kind(MUTABLE, lambda variables: mapping(b"d", variables))
        kind = super()._kind_of(value)
        if kind.nature is MUTABLE and kind_of(value).encode in _FRAMES:
            return Kind(MUTABLE, self._frame)
        if kind.encode is kind_of(value).encode and not hasattr(cls, "__flowfn_key__"):
            if isinstance(value, BaseException):
                return Kind(kind.nature, self._error)
            if isinstance(value, _CONTAINERS):
                return Kind(kind.nature, self._container)
        return kind

    def _container(self, value: Any) -> Steps:
        items = list(value.items()) if isinstance(value, Mapping) else list(value)
        own = yield from as_steps(kind_of(value).encode(value))
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return (yield from each(b"X", [self.name(type(value)), own, items, factory]))

    def _frame(self, value: Any) -> Steps:
        own = yield from as_steps(kind_of(value).encode(value))  # With its dtypes.
        return (yield from each(b"P", [own, value.attrs])) if value.attrs else own

    def _error(self, value: BaseException) -> Steps:
        own = yield from as_steps(kind_of(value).encode(value))
        held = value.args, held_by(value), value.__cause__
        return (yield from each(b"x", [self.name(type(value)), own, held]))

    def _member(self, value: enum.Enum) -> Steps:
        return each(b"u", [self.name(type(value)), value._name_, value._value_])

    def _function(self, value: types.FunctionType) -> Steps:
        """Encode a function with its code. Only a journal goes by its name, to outlast edits."""
        enclosed = _Variables(closure_of(value))
        defaults = value.__defaults__, value.__kwdefaults__
        parts = [self.name(value), _instructions(value.__code__), defaults, enclosed]
        # The cached function's own attributes are its decorators' bookkeeping.
        if self._home is None and vars(value):
            parts.append(vars(value))
        return each(b"t", parts)

    def _record(self, value: Any) -> Steps:
        parts = fields_in(value) if isinstance(value, tuple) else self._parts_of(value, None)
        parts = without_ignored(parts, entry_of(value))
        given = sorted(getattr(value, "__pydantic_fields_set__", ()))
        return each(b"r", [self.name(type(value)), given, list(parts.items())])

    def _row(self, value: Any, entry: Row, key: object) -> Steps:
        columns = entry.columns(value)
        if getattr(vars(value).get("_sa_instance_state"), "expired_attributes", None):
            self._refuse(value, "has columns that are not loaded")
        return each(b"w", [key, sorted(columns.items())])

    def _joined(self, value: object, parts: Encoded) -> bytes:
        pieces = [text(name) + encoded for name, encoded in parts.items()]
        return joined(b"r", [text(self.name(type(value))), *pieces])

    def _parts_of(self, value: object, entry: Entry | None) -> Parts:
        if isinstance(entry, Handle | Data) and not entry.is_cacheable:
            self._refuse(value, "leads to data that may change")
        elif isinstance(value, Iterator | io.IOBase) and not isinstance(entry, Handle):
            self._refuse(value, "cannot be read without using it up")
        try:
            parts = parts_of(value, entry)
        except UnreadableError:
            self._refuse(value, "does not show what it holds")
            return {}
        if entry is None and type(value).__module__ != "unittest.mock":
            return {**held_by(value), **hidden_in_model(value), **parts}  # Pickle may leave some.
        return parts

    def _refuse(self, value: object, why: str) -> None:
        if self._home is None:
            raise UnreadableError(f"its arguments hold a {type(value).__name__}, which {why}")


def _ordered(value: dict[Any, Any]) -> Steps:
    return each(b"D", [list(value), list(value.values())])


def _instructions(code: types.CodeType) -> object:
    constants = [_instructions(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
