"""Which encoder a class gets, and whether its instances are data."""

from __future__ import annotations

import enum
import functools
import os
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from flowfn._codec.classes import (
    Receiver,
    fields_of,
    is_frozen,
    is_wrapper,
    name_of,
    nearest_in,
    per_class,
)
from flowfn._codec.encoding import SCALARS, Steps, as_steps, each, sized, text
from flowfn._codec.format1 import arrays, objects
from flowfn._codec.format1.columns import mapping, sequence, unordered
from flowfn._model.step_config import StepConfig, lasting

Encoder = Callable[[Any], bytes | Steps]

FROZEN = "frozen"  # data that cannot change, though it may hold some that can
MUTABLE = "mutable"  # data that a task could change in place
SEALED = "sealed"  # counts by content, but a change inside it is not a change of data
OTHER = "other"  # not data: the resolver says what stands for it


class Kind(NamedTuple):
    nature: str
    encode: Encoder


def _spelled(tag: bytes, spell: Callable[[Any], str] = str) -> Kind:
    return Kind(FROZEN, lambda value: tag + text(spell(value)))


def _moment(value: Any) -> str:
    return f"{value.isoformat()} {getattr(value.tzinfo, 'key', '')}"


def _duration(value: Any) -> str:
    return f"{value.days} {value.seconds} {value.microseconds} {getattr(value, 'nanoseconds', 0)}"


def _member(value: Any) -> str:
    # The name of a combination of flags depends on the Python version.
    label = value._value_ if isinstance(value, enum.Flag) else value._name_
    return f"{name_of(type(value))}.{label}"


def _alias(value: Any) -> Steps:
    origin = typing.get_origin(value)
    name = "Union" if name_of(origin) == "UnionType" else name_of(origin)
    return each(b"G", [name, *typing.get_args(value)])


BUILTINS: dict[type, Kind] = {
    list: Kind(MUTABLE, functools.partial(sequence, b"l")),
    tuple: Kind(FROZEN, functools.partial(sequence, b"t")),
    **dict.fromkeys((dict, StepConfig), Kind(MUTABLE, lambda value: mapping(b"d", lasting(value)))),
    set: Kind(MUTABLE, functools.partial(unordered, b"e")),
    frozenset: Kind(FROZEN, functools.partial(unordered, b"z")),
    bytearray: Kind(MUTABLE, functools.partial(sized, b"B")),
    complex: _spelled(b"j", lambda value: f"{value.real.hex()} {value.imag.hex()}"),
    **{cls: Kind(FROZEN, encode) for cls, encode in SCALARS.items()},
}

_VIEW = Kind(MUTABLE, lambda value: mapping(b"v", value))
_ALIAS = Kind(SEALED, _alias)
_NAMED = Kind(FROZEN, objects.named)
_ADDRESS = _spelled(b"@")
_PRINTED = _spelled(b"R", repr)
_ARROW_TABLE = Kind(SEALED, lambda value: each(b"W", [value.schema.names, *value.columns]))
_ARROW_ARRAY = Kind(SEALED, lambda value: each(b"W", [str(value.type), value.to_pylist()]))

# Keyed as `lineage` spells them, so that no package has to be imported. Subclasses count alike.
_BY_NAME: dict[str, Kind] = {
    "builtins.type": Kind(FROZEN, lambda value: b"c" + text(name_of(value))),
    "builtins.module": _spelled(b"I", lambda value: value.__name__),
    "builtins.function": Kind(SEALED, objects.function),
    "builtins.method": Kind(SEALED, lambda it: each(b"h", [it.__func__, Receiver(it.__self__)])),
    "builtins.builtin_function_or_method": Kind(SEALED, objects.builtin),
    "builtins.method-wrapper": Kind(SEALED, objects.builtin),
    "builtins.method_descriptor": _NAMED,
    "builtins.wrapper_descriptor": _NAMED,
    "builtins.range": _PRINTED,
    "builtins.ellipsis": _PRINTED,
    "builtins.slice": Kind(FROZEN, lambda value: each(b":", [value.start, value.stop, value.step])),
    "builtins.memoryview": Kind(MUTABLE, arrays.memory),
    "builtins.mappingproxy": _VIEW,
    "builtins.dict_keys": Kind(MUTABLE, functools.partial(unordered, b"K")),
    "builtins.dict_items": Kind(MUTABLE, functools.partial(unordered, b"K")),
    "builtins.dict_values": Kind(MUTABLE, lambda value: sequence(b"V", list(value))),
    "functools.partial": Kind(SEALED, objects.partial),
    "types.GenericAlias": _ALIAS,
    "types.UnionType": _ALIAS,
    "typing._GenericAlias": _ALIAS,
    "typing.Union": _ALIAS,  # What `int | None` is from Python 3.14 on.
    "collections.OrderedDict": Kind(MUTABLE, lambda value: each(b"E", list(value.items()))),
    "collections.deque": Kind(MUTABLE, lambda value: sequence(b"q", list(value))),
    "collections.ChainMap": _VIEW,
    "collections.UserDict": Kind(MUTABLE, lambda value: _with_class(value, value.data)),
    "collections.UserList": Kind(MUTABLE, lambda value: _with_class(value, value.data)),
    "collections.UserString": Kind(FROZEN, lambda value: _with_class(value, value.data)),
    "array.array": Kind(MUTABLE, arrays.standard_array),
    "datetime.datetime": _spelled(b"Y", _moment),
    "datetime.time": _spelled(b"Y", _moment),
    "datetime.date": _spelled(b"Y", lambda value: value.isoformat()),
    "datetime.timedelta": _spelled(b"H", _duration),
    "datetime.timezone": _spelled(b"Z"),
    "zoneinfo.ZoneInfo": _spelled(b"Z"),
    "decimal.Decimal": _spelled(b"C", lambda value: str(value).upper()),
    "fractions.Fraction": _spelled(b"/"),
    "uuid.UUID": _spelled(b"U"),
    "pathlib.PurePath": _spelled(b"J"),
    "re.Pattern": Kind(FROZEN, lambda value: each(b"~", [value.pattern, value.flags])),
    "ipaddress._IPAddressBase": _ADDRESS,
    "httpx.URL": _ADDRESS,
    "pydantic._BaseUrl": _ADDRESS,
    "pydantic._BaseMultiHostUrl": _ADDRESS,
    "pydantic_core.Url": _ADDRESS,
    "sqlite3.Row": Kind(FROZEN, lambda value: each(b"w", [tuple(value.keys()), tuple(value)])),
    "sqlalchemy.Row": Kind(FROZEN, lambda value: each(b"w", [value._fields, tuple(value)])),
    "sqlalchemy.RowMapping": _VIEW,
    "django.Model": Kind(OTHER, objects.django_instance),
    "numpy.ndarray": Kind(MUTABLE, arrays.numpy_array),
    "numpy.MaskedArray": Kind(MUTABLE, arrays.masked_array),
    "numpy.generic": Kind(FROZEN, arrays.numpy_scalar),
    "numpy.dtype": _spelled(b"R"),
    "numpy.ufunc": _spelled(b"g", lambda value: value.__name__),
    "pandas.DataFrame": Kind(MUTABLE, arrays.pandas_frame),
    "pandas.Series": Kind(MUTABLE, arrays.pandas_series),
    "pandas.Index": Kind(SEALED, arrays.pandas_index),
    "pandas.ExtensionArray": Kind(MUTABLE, arrays.pandas_array),
    "pandas.NAType": _PRINTED,
    "pandas.NaTType": _PRINTED,
    "pandas.Period": _PRINTED,
    "pandas.Interval": _PRINTED,
    "polars.DataFrame": Kind(MUTABLE, lambda value: each(b"L", value.get_columns())),
    "polars.Series": Kind(MUTABLE, lambda it: each(b"L", [it.name, str(it.dtype), it.to_list()])),
    "pyarrow.Table": _ARROW_TABLE,
    "pyarrow.RecordBatch": _ARROW_TABLE,
    "pyarrow.Array": _ARROW_ARRAY,
    "pyarrow.ChunkedArray": _ARROW_ARRAY,
}

_OBJECT = Kind(OTHER, objects.state)
_WRAPPER = Kind(SEALED, objects.wrapper)
_CALLABLE = Kind(OTHER, objects.state)


def kind_of(value: object) -> Kind:
    kind = _kind_of_class(type(value))
    return _WRAPPER if kind is _CALLABLE and is_wrapper(value) else kind


@per_class
def _kind_of_class(cls: type) -> Kind:
    if cls in BUILTINS:
        return BUILTINS[cls]
    if hasattr(cls, "__flowfn_key__") and not issubclass(cls, type):
        return Kind(SEALED, objects.keyed)
    if cls.__module__ == "unittest.mock" and not issubclass(cls, tuple):
        return _OBJECT
    if issubclass(cls, enum.Enum):
        return _spelled(b"u", _member)
    if issubclass(cls, BaseException):
        return Kind(SEALED, objects.error)
    if hasattr(cls, "_sa_class_manager"):
        return Kind(OTHER, objects.sqlalchemy_instance)
    if (fields := fields_of(cls)) is not None:
        return Kind(FROZEN if is_frozen(cls) else MUTABLE, objects.RecordEncoder(cls, fields))
    if listed := nearest_in(_BY_NAME, cls):
        return listed
    for base in cls.__mro__:
        if base in BUILTINS:
            return Kind(BUILTINS[base].nature, functools.partial(_builtin_subclass, base))
    if hasattr(cls, "__fspath__"):
        return _spelled(b"J", os.fsdecode)
    return _CALLABLE if any("__call__" in vars(base) for base in cls.__mro__) else _OBJECT


def _with_class(value: object, content: object) -> Steps:
    return each(b"X", [name_of(type(value)), content])


def _builtin_subclass(base: type, value: Any) -> Steps:
    content = yield from as_steps(BUILTINS[base].encode(value))
    extra = objects.lasting(type(value), getattr(value, "__dict__", {}))
    return (yield from _with_class(value, (content, extra)))
