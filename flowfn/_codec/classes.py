"""What the codec needs to know about a class: its name, its fields and its attributes."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from flowfn._model.typevars import T

MISSING: Any = object()

UNCOUNTED = {"flowfn_counts": False}
"""The metadata of a field of our own that differs between attempts, or that older runs lack."""

MODEL_PARTS = "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
"""All that a pydantic model holds."""

# Python 3.12 took list, set and dict comprehensions out of qualified names.
_COMPREHENSION = r"<(?:list|set|dict)comp>\."


def per_class(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache by class, with a bound, since a flow may define new classes at every attempt."""
    return functools.lru_cache(maxsize=1024)(compute)


class Field(NamedTuple):
    """A field of a dataclass, a named tuple, an attrs class or a pydantic model."""

    name: str
    default: Any = MISSING
    factory: Callable[..., Any] | None = None
    factory_takes: str = ""  # "instance" or "values", if the factory has a parameter
    init: bool = True
    shown: bool = True
    counts: bool = True  # Whether it is part of a fingerprint


class Receiver(NamedTuple):
    """A mark on an object that may drift though it is data: a method's `self`, a closure's list."""

    obj: object
    label: str = ""
    """What it is the only one of, if that is not its type."""


def name_of(thing: Any) -> str:
    """The name of a class or function, without its module, which depends on how it was run."""
    name = str(getattr(thing, "__qualname__", None) or getattr(thing, "__name__", ""))
    return re.sub(_COMPREHENSION, "", name) if "comp>" in name else name


def lineage(cls: type) -> Iterator[str]:
    """Name a class and its bases as "package.Class", to recognise them without an import."""
    for base in cls.__mro__:
        yield f"{str(base.__module__).partition('.')[0]}.{base.__name__}"


@per_class
def names_of(cls: type) -> frozenset[str]:
    """Its `lineage`, for a question that is asked often."""
    return frozenset(lineage(cls))


def nearest_in(table: Mapping[str, T], cls: type) -> T | None:
    """The entry of a class, or of its nearest base, in a table whose keys are as `lineage`'s."""
    return next((table[name] for name in lineage(cls) if name in table), None)


def is_a(value: object, *names: str) -> bool:
    """Whether its `lineage` has one of these names. A bare name would fit a user's class too."""
    return any(name in names for name in lineage(type(value)))


@per_class
def is_pydantic(cls: type) -> bool:
    return "pydantic.BaseModel" in lineage(cls)


def model_setters(cls: type) -> list[Callable[[Any, Any], None]]:
    """What sets each of `MODEL_PARTS` in a blank pydantic model, and runs no code of its class."""
    return [_setter(cls, name) for name in MODEL_PARTS]


def _setter(cls: type, name: str) -> Callable[[Any, Any], None]:
    slot = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if isinstance(slot, types.MemberDescriptorType | types.GetSetDescriptorType):
        return slot.__set__  # It takes half the time.
    return lambda model, value: object.__setattr__(model, name, value)


def is_frozen(cls: Any) -> bool:
    """Whether the fields of a record class cannot be assigned."""
    if hasattr(cls, "__dataclass_params__"):
        return bool(cls.__dataclass_params__.frozen)
    if is_pydantic(cls):
        return bool(getattr(cls, "model_config", {}).get("frozen"))
    return issubclass(cls, tuple) or cls.__setattr__.__name__ == "_frozen_setattrs"


@per_class
def fields_of(cls: Any) -> tuple[Field, ...] | None:
    """The fields of a record class, or None for any other class."""
    if is_pydantic(cls):
        declared = cls.model_fields if hasattr(cls, "model_fields") else cls.__fields__
        return tuple(_pydantic_field(name, info) for name, info in declared.items())
    if hasattr(cls, "__dataclass_fields__"):
        return tuple(map(_dataclass_field, dataclasses.fields(cls)))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(map(_attrs_field, cls.__attrs_attrs__))
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return tuple(Field(name, cls._field_defaults.get(name, MISSING)) for name in cls._fields)
    return None


@per_class
def has_named_fields(cls: type) -> bool:
    """Whether it is a record class whose fields are attributes, and so not a named tuple."""
    return fields_of(cls) is not None and not issubclass(cls, tuple)


def _dataclass_field(field: Any) -> Field:
    if is_a(field.default, "pydantic.FieldInfo"):
        return _pydantic_field(field.name, field.default)
    # By type, since a class that cloudpickle has loaded holds a copy of the marker.
    absent = type(dataclasses.MISSING)
    default = MISSING if isinstance(field.default, absent) else field.default
    factory: Any = None if isinstance(field.default_factory, absent) else field.default_factory
    counts = field.metadata != UNCOUNTED
    return Field(field.name, default, factory, "", field.init, field.repr, counts)


def _attrs_field(field: Any) -> Field:
    default, shown = field.default, field.repr is True
    if is_a(default, "attr.Factory"):
        takes = "instance" if default.takes_self else ""
        return Field(field.name, MISSING, default.factory, takes, field.init, shown)
    if is_a(default, "attr._Nothing"):
        default = MISSING
    return Field(field.name, default, None, "", field.init, shown)


def _pydantic_field(name: str, info: Any) -> Field:
    required = info.is_required() if hasattr(info, "is_required") else info.required
    default = MISSING if required or info.default_factory else info.default
    takes = "values" if getattr(info, "default_factory_takes_validated_data", False) else ""
    return Field(name, default, info.default_factory, takes, True, getattr(info, "repr", True))


@per_class
def all_slots_of(cls: type) -> dict[str, Any]:
    """The descriptors of what instances hold outside `__dict__`: slots, and fields kept in C."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).copy().items()  # Pickling, on any thread, adds to it.
        if isinstance(member, types.MemberDescriptorType)
        and name not in ("__dict__", "__weakref__")
    }


@per_class
def slots_of(cls: type) -> dict[str, Any]:
    """The slots without special names, under which pydantic and others keep their own state."""
    return {name: slot for name, slot in all_slots_of(cls).items() if not name.startswith("__")}


def attributes_of(obj: object) -> dict[str, Any]:
    """What an object holds, read without running any code of its class."""
    try:
        found = dict(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        found = {}
    slots = slots_of(type(obj))
    return found | filled(slots, obj) if slots else found


def is_wrapper(value: object) -> bool:
    # Not `hasattr(value, ...)`, which a proxy with `__getattr__` answers for any name.
    return hasattr(type(value), "__wrapped__") or "__wrapped__" in attributes_of(value)


def filled(slots: dict[str, Any], obj: object) -> dict[str, Any]:
    """The values of those of these slots that are set."""
    found = {}
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    return found


def set_attributes(obj: object, values: dict[str, Any]) -> None:
    """Undo `attributes_of`. What the class no longer has a place for is left out."""
    slots = slots_of(type(obj))
    for name, value in values.items():
        try:
            if name in slots:
                slots[name].__set__(obj, value)
            else:
                object.__getattribute__(obj, "__dict__")[name] = value
        except AttributeError:
            continue
