"""The JSON Schema of a Python type, in the shape that pydantic would give it."""

from __future__ import annotations

import collections.abc as abc
import dataclasses
import enum
import json
import types
import typing
from typing import Any, NamedTuple

from flowfn._codec.answers.json_values import FORMATS, plain
from flowfn._codec.classes import MISSING, fields_of, is_a, is_pydantic, name_of
from flowfn._model.errors import UsageError

_SCALARS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_SETS = (set, frozenset, abc.Set, abc.MutableSet)
_DICTS = (dict, abc.Mapping, abc.MutableMapping)
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")
# As annotated-types and pydantic's Field() call them.
_CONSTRAINTS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
    "description": "description",
}


class Shape(NamedTuple):
    """What sort of type a hint is, its class, and the hints or values inside it."""

    sort: str
    cls: Any = None
    args: tuple[Any, ...] = ()


class Member(NamedTuple):
    hint: Any
    required: bool
    default: Any = MISSING


def shape_of(hint: Any) -> Shape:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or hint is object or isinstance(hint, typing.TypeVar):
        return Shape("any")
    if hint is None:
        return Shape("scalar", type(None))
    if origin is typing.Annotated or getattr(origin, "_name", "") in _QUALIFIERS:
        return Shape("alias", args[0], args[1:])
    if isinstance(hint, dataclasses.InitVar):
        return Shape("alias", hint.type)
    for attribute in ("__supertype__", "__value__"):  # NewType, and the `type` statement
        if not isinstance(hint, type) and hasattr(hint, attribute):
            return Shape("alias", getattr(hint, attribute))
    if origin is typing.Union or origin is types.UnionType:
        return Shape("union", None, args)
    if getattr(origin, "_name", "") == "Literal":
        return Shape("literal", None, args)
    if isinstance(origin or hint, type) and (shape := _class_shape(origin or hint, args)):
        return shape
    raise UsageError(
        f"{hint!r} cannot be a response_schema or a part of one. Use a plain type, a Literal, an "
        f"Enum, a dataclass, a TypedDict, a pydantic model or a JSON Schema."
    )


def _class_shape(cls: Any, args: tuple[Any, ...]) -> Shape | None:
    if cls in _SCALARS:
        return Shape("scalar", cls)
    if issubclass(cls, enum.Enum):
        return Shape("literal", cls, tuple(cls))
    if is_pydantic(cls):
        return Shape("model", cls)
    if cls is tuple and args and args[-1] is not ...:
        return Shape("tuple", cls, args)
    if cls is tuple or cls in _LISTS or cls in _SETS:
        concrete = cls if cls in (tuple, frozenset) else set if cls in _SETS else list
        return Shape("list", concrete, args[:1] or (Any,))
    if cls in _DICTS:
        return Shape("dict", dict, args or (Any, Any))
    if issubclass(cls, tuple) and (fields := fields_of(cls)):
        hints = _hints_of(cls)
        return Shape("tuple", cls, tuple(hints.get(field.name, Any) for field in fields))
    if hasattr(cls, "__required_keys__") or fields_of(cls) is not None:
        return Shape("record", cls, args)
    for name, (native, _) in FORMATS.items():
        if issubclass(cls, native) and name != "duration":
            return Shape("format", native, (name,))
    return None


def _hints_of(cls: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except NameError as error:
        raise UsageError(
            f"The annotations of {name_of(cls)} cannot be read: {error}. Define the classes of a "
            f"response_schema at the top level of their module."
        ) from None


def members_of(shape: Shape) -> dict[str, Member]:
    """What the constructor of a dataclass, attrs class or TypedDict takes."""
    cls = shape.cls
    given = dict(zip(getattr(cls, "__parameters__", ()), shape.args, strict=False))
    hints = {name: _substitute(hint, given) for name, hint in _hints_of(cls).items()}
    if (fields := fields_of(cls)) is None:
        return {name: Member(hint, _is_required(cls, name, hint)) for name, hint in hints.items()}
    members = {
        field.name: Member(
            hints.get(field.name, Any),
            field.default is MISSING and not field.factory,
            field.default,
        )
        for field in fields
        if field.init
    }
    for name, hint in hints.items():
        if isinstance(hint, dataclasses.InitVar):
            members[name] = Member(hint, not hasattr(cls, name))
    return members


def _substitute(hint: Any, given: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, Any)
    if given and typing.get_origin(hint) and getattr(hint, "__parameters__", ()):
        return hint[tuple(given.get(parameter, Any) for parameter in hint.__parameters__)]
    return hint


def _is_required(cls: Any, name: str, hint: Any) -> bool:
    # `__required_keys__` misses these two where annotations are strings.
    qualifier = getattr(typing.get_origin(hint), "_name", "")
    return qualifier == "Required" or (qualifier != "NotRequired" and name in cls.__required_keys__)


def as_json(value: Any) -> Any:
    """The value as JSON would give it back, or MISSING if JSON cannot spell it."""

    def one_level(part: Any) -> Any:
        if (flat := plain(part)) is part:
            raise TypeError
        return flat

    try:
        return json.loads(json.dumps(value, default=one_level, allow_nan=False))
    except (TypeError, ValueError):
        return MISSING


def schema_of(hint: Any) -> dict[str, Any]:
    return _Describer().root(hint)


class _Describer:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._reused: set[str] = set()

    def root(self, hint: Any) -> dict[str, Any]:
        if (shape := shape_of(hint)).sort == "model":
            return _model_schema(shape.cls, "")
        schema = self._describe(hint)
        name = schema.get("$ref", "").rpartition("/")[2]
        if name and name not in self._reused:
            schema = {**self._definitions.pop(name), **schema}
            del schema["$ref"]
        return {"$defs": self._definitions, **schema} if self._definitions else schema

    def _describe(self, hint: Any) -> dict[str, Any]:
        sort, cls, args = shape = shape_of(hint)
        is_type_statement = is_a(hint, "typing.TypeAliasType", "typing_extensions.TypeAliasType")
        if sort in ("record", "model") or (sort == "literal" and cls) or is_type_statement:
            return self._reference(hint, shape)
        if sort == "alias":
            return _constrained(self._describe(cls), args)
        if sort == "union":
            return {"anyOf": [self._describe(option) for option in args]}
        if sort == "tuple":
            items = [self._describe(item) for item in args]
            least = len(items) - len(getattr(cls, "_field_defaults", ()))
            bounds = {"minItems": least, "maxItems": len(items)}
            return {"type": "array", "prefixItems": items, **bounds}
        if sort == "list":
            unique = {"uniqueItems": True} if cls in _SETS else {}
            return {"type": "array", "items": self._describe(args[0]), **unique}
        if sort == "dict":
            return self._dict(*args)
        if sort == "format":
            return {"type": "string", "format": args[0]}
        if sort == "literal":
            return _choices(args)
        return {"type": _SCALARS[cls]} if sort == "scalar" else {}

    def _dict(self, key: Any, item: Any) -> dict[str, Any]:
        schema = {"type": "object", "additionalProperties": self._describe(item) or True}
        names = {"pattern": "^-?[0-9]+$"} if key is int else self._describe(key)
        return {**schema, "propertyNames": names} if names else schema

    def _reference(self, hint: Any, shape: Shape) -> dict[str, Any]:
        if hint in self._names:
            self._reused.add(self._names[hint])
        else:
            name = title = hint.__name__
            while name in self._names.values():
                name += "_"
            self._names[hint] = name
            self._definitions[name] = self._define(name, title, shape)
        return {"$ref": f"#/$defs/{self._names[hint]}"}

    def _define(self, name: str, title: str, shape: Shape) -> dict[str, Any]:
        if shape.sort == "alias":
            return self._describe(shape.cls)
        if shape.sort == "literal":
            return {"title": title, **_choices(shape.args)}
        if shape.sort == "model":
            schema = _model_schema(shape.cls, name + ".")
            self._definitions |= {
                f"{name}.{key}": it for key, it in schema.pop("$defs", {}).items()
            }
            return schema
        members = members_of(shape)
        properties = {key: self._property(key, member) for key, member in members.items()}
        schema = {"type": "object", "title": title, "properties": properties}
        required = [key for key, member in members.items() if member.required]
        return {**schema, "required": required} if required else schema

    def _property(self, key: str, member: Member) -> dict[str, Any]:
        schema = self._describe(member.hint)
        if "$ref" not in schema:
            schema["title"] = key.replace("_", " ").title().strip()
        if (default := as_json(member.default)) is not MISSING:
            schema["default"] = default
        return schema


def _choices(options: tuple[Any, ...]) -> dict[str, Any]:
    values = [as_json(option) for option in options]
    if any(value is MISSING for value in values):
        raise UsageError(f"The choices of a response_schema must be JSON values, not {options!r}.")
    kinds = {_SCALARS.get(type(value)) for value in values}
    return {"enum": values, **({"type": kinds.pop()} if len(kinds) == 1 and all(kinds) else {})}


def _model_schema(model: Any, prefix: str) -> dict[str, Any]:
    try:
        return dict(model.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}"))
    except Exception as error:
        raise UsageError(f"{name_of(model)} cannot be a response_schema: {error}") from error


def _constrained(schema: dict[str, Any], notes: Any) -> dict[str, Any]:
    """Add what `Annotated` says about bounds, lengths and patterns."""
    unit = {"array": "Items", "object": "Properties"}.get(schema.get("type", ""), "Length")
    keywords = {**_CONSTRAINTS, "min_length": "min" + unit, "max_length": "max" + unit}
    for note in notes:
        _constrained(schema, getattr(note, "metadata", ()))
        for attribute, keyword in keywords.items():
            if isinstance(value := getattr(note, attribute, None), int | float | str):
                schema[keyword] = value
    return schema
