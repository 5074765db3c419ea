"""Checking a value against a JSON Schema, which is all that a process without the types has."""

from __future__ import annotations

import datetime as dt
import enum
import operator
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from flowfn._codec.classes import MISSING, fields_of, is_pydantic
from flowfn._codec.preview import preview
from flowfn._model.errors import InvalidAnswer, UsageError

_TYPES: dict[str, tuple[str, Any]] = {
    "null": ("None", type(None)),
    "boolean": ("a boolean", bool),
    "integer": ("an integer", int),
    "number": ("a number", (int, float, Decimal)),
    "string": ("a string", str),
    "array": ("a list", list),
    "object": ("a dict", dict),
}
_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "exclusiveMinimum": (operator.gt, "more than"),
    "exclusiveMaximum": (operator.lt, "less than"),
}


def _iso(cls: Any) -> Callable[[str], Any]:
    # Python 3.10 does not read the Z.
    return lambda spelled: cls.fromisoformat(re.sub("Z$", "+00:00", spelled))


# The class that a string of each format stands for, and how to read one.
FORMATS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "date-time": (dt.datetime, _iso(dt.datetime)),
    "date": (dt.date, _iso(dt.date)),
    "time": (dt.time, _iso(dt.time)),
    "duration": (dt.timedelta, str),
    "uuid": (UUID, UUID),
    "decimal": (Decimal, Decimal),
    "path": (PurePath, Path),
    "binary": (bytes, str.encode),
}
_EXAMPLES = {
    "date-time": " such as 2030-01-31T09:30",
    "date": " such as 2030-01-31",
    "time": " such as 09:30",
}


class _WrongType(InvalidAnswer):
    """The value is not even of the right kind, so another member of a union may say more."""

    def __init__(self, path: str, expected: str, value: object) -> None:
        super().__init__(*refusal(path, expected, value).args)
        self.expected = expected


def refusal(path: str, expected: str, value: object) -> InvalidAnswer:
    return InvalidAnswer(f"{path} must be {expected}, not {preview(value, 60)}")


def inside(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) and key.isidentifier() else f"{path}[{key!r}]"


def plain(value: Any) -> Any:
    """The value as JSON sees it, one level deep."""
    cls = type(value)
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, tuple | set | frozenset):
        return list(value)
    if (fields := fields_of(cls)) is None:
        return dict(value) if isinstance(value, Mapping) else value
    held = {field.name: getattr(value, field.name, MISSING) for field in fields}
    if getattr(cls, "__pydantic_root_model__", False):
        return plain(held["root"])
    return {name: item for name, item in held.items() if item is not MISSING}


def same(left: Any, right: Any) -> bool:
    """Equality as in JSON, where True is not 1."""
    left, right = plain(left), plain(right)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    return isinstance(left, bool) == isinstance(right, bool) and (left == right) is True


def _is_of_type(value: object, name: str) -> bool:
    if name not in _TYPES:
        raise UsageError(f"response_schema has the type {name!r}; use one of {', '.join(_TYPES)}.")
    return isinstance(value, _TYPES[name][1]) and isinstance(value, bool) == (name == "boolean")


class Checker:
    """Checks values against one schema and the schemas inside it."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def check(self, given: Any, schema: Any, path: str) -> None:
        if isinstance(schema, bool):
            if not schema:
                raise InvalidAnswer(f"{path} is not allowed")
            return
        if is_pydantic(type(given)) and schema.get("title") == type(given).__name__:
            return  # pydantic has checked it, and its fields may hold types unknown here
        if "$ref" in schema:
            self.check(given, self._follow(schema["$ref"]), path)
        native = FORMATS.get(_format_of(schema), (None,))[0]
        if native and isinstance(given, native):
            if native is dt.date and isinstance(given, dt.datetime):
                raise refusal(path, "a date", given)
            return
        value = plain(given)
        _check_identity(value, schema, path)
        self._check_combinations(given, schema, path)
        if isinstance(value, str):
            _check_string(value, schema, path)
        elif isinstance(value, list):
            self._check_list(value, schema, path)
        elif isinstance(value, dict):
            self._check_keys(value, schema, path)
            self._check_values(value, schema, path)
        elif _is_of_type(value, "number"):
            _check_number(value, schema, path)

    def problem(self, value: Any, schema: Any, path: str = "") -> InvalidAnswer | None:
        try:
            self.check(value, schema, path)
        except InvalidAnswer as error:
            return error
        return None

    def _follow(self, reference: str) -> Any:
        found: Any = self._root
        first, *steps = reference.split("/")
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            found = None
        if first != "#" or found is None:
            raise UsageError(f"response_schema refers to {reference!r}, which is not inside it.")
        return found

    def _check_combinations(self, value: Any, schema: dict[str, Any], path: str) -> None:
        for part in schema.get("allOf", ()):
            self.check(value, part, path)
        for keyword in ("anyOf", "oneOf"):
            if keyword not in schema:
                continue
            problems = [self.problem(value, option, path) for option in schema[keyword]]
            if None not in problems:
                raise _best_refusal(problems, path, value)
            if keyword == "oneOf" and problems.count(None) > 1:
                raise InvalidAnswer(f"{path} must fit only one of its forms, but fits several")
        if "not" in schema and not self.problem(value, schema["not"]):
            raise InvalidAnswer(f"{path} must not be {preview(value, 60)}")
        if "if" in schema:
            branch = "else" if self.problem(value, schema["if"]) else "then"
            self.check(value, schema.get(branch, True), path)

    def _check_list(self, value: list[Any], schema: dict[str, Any], path: str) -> None:
        _check_size(value, schema, "Items", "items", path)
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # how drafts before 2020 spell a tuple
            first, rest = rest, schema.get("additionalItems", True)
        for index, item in enumerate(value):
            self.check(item, first[index] if index < len(first) else rest, inside(path, index))
        if schema.get("uniqueItems") and (repeated := _repeated(value)):
            raise InvalidAnswer(f"{path} must not hold {preview(repeated[0], 60)} twice")
        if "contains" in schema:
            fitting = [item for item in value if not self.problem(item, schema["contains"])]
            _check_size(fitting, {"minContains": 1, **schema}, "Contains", "fitting items", path)

    def _check_keys(self, value: dict[Any, Any], schema: dict[str, Any], path: str) -> None:
        _check_size(value, schema, "Properties", "keys", path)
        required = list(schema.get("required", ()))
        for key, others in schema.get("dependentRequired", {}).items():
            required += others if key in value else ()
        for key in required:
            if key not in value:
                raise InvalidAnswer(f"{inside(path, key)} is required")
        for key, dependent in schema.get("dependentSchemas", {}).items():
            if key in value:
                self.check(value, dependent, path)
        if names := schema.get("propertyNames"):
            for key in value:
                # JSON can only spell a number key as a string.
                spelled = str(key) if "pattern" in names and "type" not in names else key
                self.check(spelled, names, f"a key of {path}")

    def _check_values(self, value: dict[Any, Any], schema: dict[str, Any], path: str) -> None:
        declared, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        for key, item in value.items():
            parts = [part for pattern, part in patterns.items() if _matches(pattern, str(key))]
            parts += [declared[key]] if key in declared else []
            for part in parts or [schema.get("additionalProperties", True)]:
                self.check(item, part, inside(path, key))


def _format_of(schema: dict[str, Any]) -> str:
    return str(schema.get("format", "")).rstrip("0123456789")  # pydantic writes "uuid4"


def _repeated(items: list[Any]) -> list[Any]:
    buckets: dict[object, list[Any]] = {}
    for item in items:
        value = plain(item)
        bucket = buckets.setdefault(value if isinstance(value, str | int | float) else None, [])
        if any(same(item, earlier) for earlier in bucket):
            return [item]
        bucket.append(item)
    return []


def _best_refusal(problems: list[Any], path: str, value: object) -> InvalidAnswer:
    opening = f"{path} must be "
    near = [
        str(problem)
        for problem in problems
        if not (isinstance(problem, _WrongType) and str(problem).startswith(opening))
    ]
    if near:
        return InvalidAnswer(", or ".join(dict.fromkeys(near)))
    return _WrongType(path, " or ".join(dict.fromkeys(each.expected for each in problems)), value)


def _check_identity(value: Any, schema: dict[str, Any], path: str) -> None:
    options = [schema["const"]] if "const" in schema else schema.get("enum")
    if options is not None and not any(same(value, option) for option in options):
        expected = " or ".join(preview(option, 40) for option in options[:20])
        raise _WrongType(path, expected + " or ..." * (len(options) > 20), value)
    names = schema.get("type", ())
    names = [names] if isinstance(names, str) else names
    if names and not any(_is_of_type(value, name) for name in names):
        raise _WrongType(path, " or ".join(_TYPES[name][0] for name in names), value)


def _check_number(value: Any, schema: dict[str, Any], path: str) -> None:
    for keyword, (holds, words) in _BOUNDS.items():
        if keyword in schema and (value != value or not holds(value, schema[keyword])):
            raise refusal(path, f"{words} {schema[keyword]}", value)
    if step := schema.get("multipleOf"):
        try:
            # By their decimal spelling, or 0.3 would be no multiple of 0.1.
            fits = not Fraction(str(value)) % Fraction(str(step))
        except ValueError:
            fits = False
        if not fits:
            raise refusal(path, f"a multiple of {step}", value)


def _check_string(value: str, schema: dict[str, Any], path: str) -> None:
    _check_size(value, schema, "Length", "characters", path)
    if "pattern" in schema and not _matches(schema["pattern"], value):
        raise refusal(path, f"a string that matches {schema['pattern']!r}", value)
    if (name := _format_of(schema)) in FORMATS:
        try:
            FORMATS[name][1](value)
        except (ValueError, ArithmeticError):
            raise refusal(path, f"a valid {name}{_EXAMPLES.get(name, '')}", value) from None


def _matches(pattern: str, value: str) -> bool:
    if pattern.endswith("$") and not pattern.endswith("\\$"):
        pattern = pattern[:-1] + r"\Z"  # Python's $ also matches before a final newline
    try:
        return bool(re.search(pattern, value))
    except re.error:
        return True  # a dialect that only the model's own validator reads


def _check_size(value: Any, schema: dict[str, Any], keyword: str, unit: str, path: str) -> None:
    least, most = schema.get("min" + keyword, 0), schema.get("max" + keyword, len(value))
    if not least <= len(value) <= most:
        bound = f"at least {least}" if len(value) < least else f"at most {most}"
        raise InvalidAnswer(f"{path} must have {bound} {unit}, not {len(value)}")
