"""Encodings of functions, records, errors and the state of other objects."""

from __future__ import annotations

import collections
import copyreg
import functools
import io
import re
import types
from typing import Any

from flowfn._codec.classes import MISSING, Field, Receiver, attributes_of, lineage, name_of
from flowfn._codec.encoding import SCALARS, Steps, each, joined, text
from flowfn._codec.exceptions import group_arguments
from flowfn._codec.preview import error_text

_ADDRESS = r" at 0x[0-9a-fA-F]+"
_PURE_FACTORIES = (
    *(list, dict, set, frozenset, tuple, str, bytes, bytearray, int, float, bool),
    *(collections.deque, collections.Counter, collections.OrderedDict),
)


def function(value: Any) -> bytes | Steps:
    if "__wrapped__" in value.__dict__:
        return wrapper(value)
    if value.__name__ != "<lambda>":
        return named(value)
    bound = {**(value.__kwdefaults__ or {}), **closure_of(value)}
    return each(b"y", [name_of(value), value.__defaults__, bound])


def closure_of(fn: types.FunctionType) -> dict[str, Any]:
    """The variables that a function closes over, without those that are not assigned yet."""
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:
            continue
    return variables


def named(value: Any) -> bytes:
    return b"g" + text(name_of(value))


def wrapper(value: Any) -> Steps:
    return (yield value.__wrapped__)


def builtin(value: Any) -> bytes | Steps:
    owner = value.__self__
    if owner is None or isinstance(owner, types.ModuleType):
        return named(value)
    return each(b"h", [name_of(value), Receiver(owner)])


def partial(value: functools.partial[Any]) -> Steps:
    return each(b"p", [value.func, value.args, value.keywords])


def keyed(value: Any) -> Steps:
    return each(b"k", [name_of(type(value)), value.__flowfn_key__()])


def error(value: BaseException) -> Steps:
    """Encode an error by only what a replayed one is sure to have kept."""
    plain = {name: item for name, item in vars(value).items() if type(item) in SCALARS}
    message = re.sub(_ADDRESS, "", error_text(value))
    return each(b"x", [name_of(type(value)), message, plain, group_arguments(value)[1:]])


class RecordEncoder:
    """The encoder of one record class, which takes the fields that are not at their default."""

    def __init__(self, cls: type, fields: tuple[Field, ...]) -> None:
        is_message = "langchain_core.BaseMessage" in lineage(cls)
        self._name = text(name_of(cls))
        self._declared = {field.name for field in fields}
        self._has_undeclared = _may_hold_undeclared_data(cls)
        self._fields = [
            (field.name, text(field.name), known_default(field), field.factory)
            for field in sorted(fields, key=lambda field: field.name)
            if field.counts and not (is_message and field.name == "id")
        ]

    def __call__(self, value: Any) -> Steps:
        parts = [self._name]
        # A pydantic field that is deprecated warns when it is read as an attribute.
        held = getattr(value, "__dict__", {})
        for name, label, default, factory in self._fields:
            item = held[name] if name in held else getattr(value, name, MISSING)
            if item is default or item is MISSING:
                continue
            scalar = SCALARS.get(type(item))
            encoded = scalar(item) if scalar else (yield item)
            if type(item) is type(default):
                if encoded == (scalar(default) if scalar else (yield default)):
                    continue
            elif type(item) is factory and encoded == joined(b"r", [text(name_of(factory))]):
                continue  # a nested record, itself all defaults
            parts.append(label + encoded)
        if extra := self._undeclared(value):
            parts.append((yield extra))
        return joined(b"r", parts)

    def parts(self, value: Any) -> dict[str, Any]:
        """All that counts, by name, whether or not it is at its default."""
        held = getattr(value, "__dict__", {})
        found = {}
        for name, *_ in self._fields:
            item = held[name] if name in held else getattr(value, name, MISSING)
            if item is not MISSING:
                found[name] = item
        return {**found, **(self._undeclared(value) or {})}

    def _undeclared(self, value: Any) -> Any:
        if self._has_undeclared:
            held = lasting(type(value), attributes_of(value))
            return {name: item for name, item in held.items() if name not in self._declared}
        return hasattr(type(value), "__pydantic_extra__") and value.__pydantic_extra__


def _may_hold_undeclared_data(cls: Any) -> bool:
    """Whether the constructor may keep arguments in attributes that are not fields."""
    if hasattr(cls, "__dataclass_fields__"):
        kinds = (field._field_type.name for field in cls.__dataclass_fields__.values())
        own = "__dataclass_fields__" in vars(cls) and cls.__dataclass_params__.init
        return not own or not cls.__dataclass_fields__ or "_FIELD_INITVAR" in kinds
    return hasattr(cls, "__attrs_attrs__") and "__attrs_attrs__" not in vars(cls)


def known_default(field: Field) -> Any:
    """A field's default. A factory is called only if it cannot have effects or vary."""
    factory = field.factory
    if factory is None or field.factory_takes:
        return field.default
    code = getattr(factory, "__code__", None)
    is_literal = code and not (code.co_names or code.co_freevars or code.co_argcount)
    return factory() if is_literal or factory in _PURE_FACTORIES else MISSING


def lasting(cls: type, attributes: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out caches and bookkeeping, which come and go as an object is used."""
    return {
        name: item
        for name, item in attributes.items()
        if not isinstance(name, str)
        or not (
            name.startswith(("_sa_", "__orig_class__"))
            or isinstance(getattr(cls, name, None), functools.cached_property)
        )
    }


def state(value: Any) -> Steps:
    """Encode what pickle would store of an object, or only its type if pickle would refuse."""
    try:
        content = _stored_parts(value)
    except Exception:
        content = ()
    return each(b"O", [name_of(type(value)), *content])


def _stored_parts(value: Any) -> tuple[Any, ...]:
    cls: Any = type(value)
    # A mock records its calls, and itertools warns when it is pickled.
    if cls.__module__ in ("itertools", "unittest.mock"):
        return ()
    if isinstance(value, io.IOBase) and isinstance(path := getattr(value, "name", 0), str | bytes):
        return (path,)
    if isinstance(reduced := pickled_parts(value), str):
        return (reduced,)
    arguments, held, items, pairs = reduced
    return arguments, (lasting(cls, held) or None) if type(held) is dict else held, items, pairs


def pickled_parts(value: Any) -> str | tuple[Any, ...]:
    """What pickle would store: a global's name, or the arguments, state, items and pairs."""
    cls: Any = type(value)
    reducer: Any = copyreg.dispatch_table.get(cls)
    reduced: Any = reducer(value) if reducer else cls.__reduce_ex__(value, 4)
    if isinstance(reduced, str):
        return reduced
    padded: tuple[Any, ...] = (*reduced, None, None, None)
    _, arguments, held, items, pairs = padded[:5]
    if type(held) is tuple and len(held) == 2 and not hasattr(cls, "__setstate__"):
        held = {**(held[0] or {}), **held[1]}
    arguments = tuple(argument for argument in arguments if argument is not cls)
    return arguments, held, list(items or ()), list(pairs or ())


def sqlalchemy_instance(value: Any) -> Steps:
    """Encode a saved row by its primary key, since its other columns load and expire unasked."""
    held = vars(value)
    tracker = held["_sa_instance_state"]
    if tracker.identity is not None:
        return each(b"O", [name_of(type(value)), tuple(tracker.identity)])
    columns = {
        column.key: held[column.key]
        for column in tracker.mapper.column_attrs
        if held.get(column.key) is not None
    }
    related = {
        link.key: held[link.key] for link in tracker.mapper.relationships if held.get(link.key)
    }
    return each(b"O", [name_of(type(value)), columns, related])


def django_instance(value: Any) -> Steps:
    """Encode a row by its loaded columns, without the related rows that Django caches on it."""
    held = vars(value)
    columns = {field.attname: held.get(field.attname) for field in value._meta.concrete_fields}
    return each(b"O", [name_of(type(value)), columns])
