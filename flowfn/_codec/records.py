"""Pickling dataclasses, attrs classes and pydantic models so that they may gain fields.

Stored pickles call `restore` and `fill` by name, so they cannot be moved or renamed.
"""

from __future__ import annotations

import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any

from flowfn._codec.classes import (
    MISSING,
    MODEL_PARTS,
    Field,
    attributes_of,
    fields_of,
    has_named_fields,
    is_a,
    is_pydantic,
    model_setters,
    name_of,
    per_class,
    set_attributes,
)
from flowfn._model.errors import SerializationError

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_GENERATED_HOOKS = "_dataclass_getstate", "_dataclass_setstate", "slots_getstate", "slots_setstate"


@per_class
def is_restorable(cls: type) -> bool:
    """Whether this is a record class that leaves pickling to its library."""
    if not has_named_fields(cls) or hasattr(cls, "_sa_class_manager"):
        return False
    return cls not in copyreg.dispatch_table and all(
        hook is getattr(object, name, None)
        or getattr(hook, "__name__", "") in _GENERATED_HOOKS
        or getattr(hook, "__module__", "") == "pydantic.main"
        for name in _PICKLE_HOOKS
        for hook in [getattr(cls, name, None)]
    )


@per_class
def _plain_fields(cls: Any) -> frozenset[str] | None:
    """The fields of a pydantic model that has nothing else to it, as a chat's messages have."""
    is_plain = (
        hasattr(cls, "__pydantic_fields_set__")
        and cls.__new__ is object.__new__
        and not getattr(cls, "__private_attributes__", True)
        and not getattr(cls, "__pydantic_root_model__", True)
    )
    return frozenset(field.name for field in fields_of(cls) or ()) if is_plain else None


def fill(model: Any, stored: tuple[dict[str, Any], str, Any]) -> None:
    """Restore a plain pydantic model from its short form."""
    values, given, extra = stored
    cls: Any = type(model)
    names, fields_set, (set_values, set_given, set_extra, set_private) = _filling(cls, given)
    if values.keys() != names:  # Its class has changed since.
        state = dict(zip(MODEL_PARTS, (values, given.split(), extra, None), strict=True))
        restore(model, (state, ()))
        return
    set_values(model, values)
    set_given(model, fields_set.copy())
    set_extra(model, extra)
    set_private(model, None)


@functools.lru_cache(maxsize=1024)
def _filling(cls: Any, given: str) -> tuple[frozenset[str] | None, set[str], list[Any]]:
    """All that `fill` needs in one look-up, as a conversation has thousands of messages."""
    return _plain_fields(cls), set(given.split()), model_setters(cls)


@functools.lru_cache(maxsize=1024)
def _spelled(names: frozenset[str]) -> str:
    return " ".join(sorted(names))


@per_class
def record_reducer(cls: type) -> Callable[[Any], tuple[Any, ...]]:
    """What reduces the instances of a record class: to the short form, where that says all."""
    names = _plain_fields(cls)
    if not names:
        return _reduce_in_full
    create, arguments = copyreg.__newobj__, (cls,)  # type: ignore[attr-defined]

    def reduce_model(model: Any) -> tuple[Any, ...]:
        values = model.__dict__
        if values.keys() == names and (given := frozenset(model.__pydantic_fields_set__)) <= names:
            short = values, _spelled(given), model.__pydantic_extra__
            return create, arguments, short, None, None, fill
        return _reduce_in_full(model)

    return reduce_model


def _reduce_in_full(record: Any) -> tuple[Any, ...]:
    cls: Any = type(record)
    if cls.__new__ is object.__new__:
        reduced: tuple[Any, ...] = copyreg.__newobj__, (cls,)  # type: ignore[attr-defined]
    else:
        reduced = record.__reduce_ex__(5)
    create, arguments, _, items, pairs = (*reduced, None, None, None)[:5]
    if is_pydantic(cls):
        # A set's order varies between processes, and equal values should give equal bytes.
        state = _with_fields_set(record.__getstate__(), sorted)
        values = state["__dict__"]
    else:
        values = state = attributes_of(record)
        if "_attrs_cached_hash" in state:
            state["_attrs_cached_hash"] = None  # hashes differ between processes
    unset = tuple(field.name for field in fields_of(cls) or () if field.name not in values)
    return create, arguments, (state, unset), items, pairs, restore


def restore(record: Any, stored: tuple[dict[str, Any], tuple[str, ...]]) -> None:
    """Give a blank record its stored attributes, and defaults for the fields added since."""
    state, unset = stored
    cls = type(record)
    values = state.get("__dict__", state)
    if is_pydantic(cls):
        _restore_model(record, state, values)
    else:
        set_attributes(record, values)
    for field in fields_of(cls) or ():
        if field.name not in values and field.name not in unset:
            set_attributes(record, {field.name: _default(record, field)})


def _with_fields_set(state: dict[str, Any], convert: Any) -> dict[str, Any]:
    return {
        name: convert(part) if name.endswith("fields_set__") else part
        for name, part in state.items()
    }


def _restore_model(model: Any, state: dict[str, Any], values: dict[str, Any]) -> None:
    if "__dict__" not in state:
        raise SerializationError(
            f"the stored {name_of(type(model))} is from before its class became a pydantic model"
        )
    names = {field.name for field in fields_of(type(model)) or ()}
    kept = {name: value for name, value in values.items() if name in names}
    model.__setstate__({**_with_fields_set(state, set), "__dict__": kept})
    if "__pydantic_extra__" in values:  # A class that gives it a type keeps it in `__dict__`.
        object.__setattr__(model, "__pydantic_extra__", values["__pydantic_extra__"])
    declared = getattr(type(model), "__private_attributes__", {})
    if declared and hasattr(model, "__pydantic_private__"):
        private = model.__pydantic_private__ or {}
        for name in declared.keys() - private.keys():
            attribute = declared[name]
            if attribute.default_factory:
                private[name] = attribute.default_factory()
            elif not is_a(attribute.default, "pydantic_core.PydanticUndefinedType"):
                private[name] = copy.deepcopy(attribute.default)
        object.__setattr__(model, "__pydantic_private__", private)


def _default(record: Any, field: Field) -> Any:
    if field.factory is not None:
        if not field.factory_takes:
            return field.factory()
        return field.factory(record if field.factory_takes == "instance" else vars(record))
    if field.default is MISSING:
        raise SerializationError(
            f"the stored {name_of(type(record))} has no field {field.name!r}, which was added "
            f"since; give the field a default"
        )
    # Only pydantic allows a mutable default, which it copies for each instance.
    return copy.deepcopy(field.default) if is_pydantic(type(record)) else field.default
