"""Checking a Python value against a JSON Schema with `jsonschema`, and saying what is wrong."""

from __future__ import annotations

import datetime as dt
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any

from jsonschema import exceptions, validators  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from flowfn._codec.answers.json_values import FORMATS, inside, plain, refusal, same
from flowfn._codec.classes import is_pydantic, per_class
from flowfn._codec.preview import preview, preview_error
from flowfn._model.errors import InvalidAnswer, UsageError

ValidationError = exceptions.ValidationError
Errors = Iterator[Any]
Keyword = Callable[[Any, Any, Any, Any], Errors]

_DRAFT = validators.Draft202012Validator
_STANDARD: dict[str, Keyword] = {
    **_DRAFT.VALIDATORS,
    "dependencies": validators.Draft7Validator.VALIDATORS["dependencies"],
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# These hand on the value as it was given, since a part of theirs may know its class.
_IN_PLACE = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if")
# A check ends at the first fault, so the plainest come first.
_FIRST = ("$ref", "const", "enum", "type", "required", "propertyNames")
_NOTHING: dict[str, Any] = {"not": {}}  # For `false`, whose errors lack their path.

SEARCH: ContextVar[Callable[[str, str], object]] = ContextVar("search", default=re.search)
"""Finds a pattern in a text. A server puts one here that gives up in time."""

KEY = object()
"""In an error's path, says that a key is wrong and not its value."""

TYPES = {
    "null": "None",
    "boolean": "a boolean",
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "array": "a list",
    "object": "a dict",
}
_EXPECTED = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "pattern": "a string that matches {!r}",
}
_UNITS = {"Length": "characters", "Items": "items", "Properties": "keys"}
_EXAMPLES = {
    "date-time": " such as 2030-01-31T09:30",
    "date": " such as 2030-01-31",
    "time": " such as 09:30",
}


def problem(value: Any, schema: dict[str, Any], path: str = "") -> InvalidAnswer | None:
    """The first thing that is wrong with a value. `path` is what the message calls it."""
    schema = _without_dialect(schema)
    try:
        try:
            error = _first_error(_Validator, schema, value)
        except (Unresolvable, AttributeError):
            # Generators write an `$id` on every part, and still mean "#" for the whole.
            error = _first_error(_ValidatorWithoutIds, schema, value)
    except Unresolvable as fault:
        raise UsageError(
            f"response_schema refers to {fault.ref!r}, which is not inside it."
        ) from None
    except exceptions.UnknownType as fault:
        raise UsageError(
            f"response_schema has the type {fault.type!r}; use one of {', '.join(TYPES)}."
        ) from None
    except (AttributeError, TypeError, re.error) as fault:
        raise UsageError(
            f"response_schema is not a valid JSON Schema: {preview_error(fault)}."
        ) from fault
    return None if error is None else InvalidAnswer(explain(error, path))


def _first_error(validator: Any, schema: dict[str, Any], value: Any) -> Any:
    # The default registry fetches remote references. An empty one has no means to.
    return next(validator(schema, registry=Registry()).iter_errors(value), None)


def _without_dialect(schema: Any) -> Any:
    """Drop `$schema`, at which the library changes to a validator without the rules below."""
    if isinstance(schema, list):
        return list(map(_without_dialect, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: part if key in ("const", "enum") else _without_dialect(part)
        for key, part in schema.items()
        if not (key == "$schema" and isinstance(part, str))
    }


def _for_python(name: str, keyword: Keyword) -> Keyword:
    """Let a keyword see records, enums and tuples as JSON would, and stop at its first error."""

    def check(validator: Any, wanted: Any, given: Any, schema: Any) -> Errors:
        if name != "format" and _is_native(given, schema):
            return iter(())
        value = given if name in _IN_PLACE else plain(given)
        return islice(keyword(validator, wanted, value, schema), 1)

    return check


def _is_native(given: Any, schema: dict[str, Any]) -> bool:
    """Whether it is of the very class that the schema stands for, and so needs no spelling."""
    if "format" in schema and (name := format_of(schema["format"])) in FORMATS:
        return isinstance(given, FORMATS[name][0])
    # pydantic has checked its own, whose fields may hold types unknown here.
    cls = type(given)
    is_namesake = schema.get("title") == cls.__name__ and is_pydantic(cls)
    return is_namesake and _model_fields(cls) == _fields(schema)


@per_class
def _model_fields(model: Any) -> str | None:
    with suppress(Exception):
        schema = model.model_json_schema()
        return _fields(schema["$defs"][model.__name__] if "$ref" in schema else schema)
    return None


def _fields(schema: dict[str, Any]) -> str:
    return re.sub(r'"#/[^"]*"', "", json.dumps(schema.get("properties"), sort_keys=True))


def _rule(holds: Callable[[Any, Any], object], applies_to: str = "") -> Keyword:
    def check(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        if (not applies_to or validator.is_type(value, applies_to)) and not holds(value, wanted):
            yield ValidationError("")

    return check


def _is_multiple(value: Any, step: Any) -> bool:
    with suppress(ValueError):  # By their decimal spelling, or 0.3 would be no multiple of 0.1.
        return not step or not Fraction(str(value)) % Fraction(str(step))
    return False


def _matches(value: str, pattern: str) -> bool:
    if pattern.endswith("$") and not pattern.endswith("\\$"):
        pattern = pattern[:-1] + r"\Z"  # Python's $ also matches before a final newline
    try:
        return bool(SEARCH.get()(pattern, value))
    except re.error:
        return True  # a dialect that only the model's own validator reads


def _has_format(value: Any, name: Any) -> bool:
    name = format_of(name)
    if isinstance(value, str) and name in FORMATS:
        try:
            FORMATS[name][1](value)
        except (ValueError, ArithmeticError):
            return False
    return not (name == "date" and isinstance(value, dt.datetime))


def _bound(name: str) -> Keyword:
    def check(validator: Any, limit: Any, value: Any, schema: Any) -> Errors:
        if isinstance(limit, bool):  # Draft 4 says only whether the plain bound is exclusive.
            limit = schema.get(name.removeprefix("exclusive").lower()) if limit else None
        applies = limit is not None and validator.is_type(value, "number")
        if applies and (value != value or any(_STANDARD[name](validator, limit, value, schema))):
            yield ValidationError("", validator_value=limit)

    return check


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    if isinstance(items, list):  # how drafts before 2020 spell a tuple
        spelled = {"prefixItems": items, "items": schema.get("additionalItems", True)}
        return validator.descend(value, spelled)  # type: ignore[no-any-return]
    return _STANDARD["items"](validator, _part(items), value, schema)


def _properties(validator: Any, declared: Any, value: Any, schema: Any) -> Errors:
    parts = {key: _part(part) for key, part in declared.items()}
    return _STANDARD["properties"](validator, parts, value, schema)


def _other_properties(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
    """Check undeclared keys. The library's own keywords take only keys that are strings."""
    declared, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for key, item in value.items() if isinstance(value, dict) else ():
        parts = [part for pattern, part in patterns.items() if _matches(str(key), pattern)]
        if wanted is not patterns:
            parts = [] if parts or key in declared else [wanted]
        for part in parts:
            for error in validator.descend(item, _part(part)):
                error.path.appendleft(key)
                yield error


def _property_names(validator: Any, names: Any, value: Any, schema: Any) -> Errors:
    # JSON can only spell a number key as a string.
    is_spelled = isinstance(names, dict) and "pattern" in names and "type" not in names
    for key in value if isinstance(value, dict) else ():
        yield from validator.descend(str(key) if is_spelled else key, _part(names), path=KEY)


def _union(most: int | None) -> Keyword:
    """Check `anyOf` or `oneOf`. The library's search for all faults doubles with each level."""

    def check(validator: Any, options: Any, value: Any, schema: Any) -> Errors:
        errors = [next(validator.descend(value, option), None) for option in options]
        if None not in errors:
            yield ValidationError("", context=errors)
        elif most and errors.count(None) > most:
            yield ValidationError("")

    return check


def _part(schema: Any) -> Any:
    return _NOTHING if schema is False else schema


def _in_order(schema: dict[str, Any]) -> list[tuple[str, Any]]:
    return list(({key: None for key in _FIRST if key in schema} | schema).items())


def _validator(meta_schema: Any) -> Any:
    keywords = {
        **_STANDARD,
        **{name: _bound(name) for name in _BOUNDS},
        "const": _rule(same),
        "enum": _rule(lambda value, options: any(same(value, option) for option in options)),
        "uniqueItems": _rule(lambda items, is_on: not (is_on and repeated(items)), "array"),
        "multipleOf": _rule(_is_multiple, "number"),
        "pattern": _rule(_matches, "string"),
        "format": _rule(_has_format),
        "items": _items,
        "properties": _properties,
        "patternProperties": _other_properties,
        "additionalProperties": _other_properties,
        "propertyNames": _property_names,
        "anyOf": _union(None),
        "oneOf": _union(1),
    }
    numbers = {"integer": int, "number": (int, float, Decimal)}  # 1.0 would stay a float.
    return validators.create(
        meta_schema,
        {name: _for_python(name, keyword) for name, keyword in keywords.items()},
        type_checker=_DRAFT.TYPE_CHECKER.redefine_many(
            {name: _number_check(classes) for name, classes in numbers.items()}
        ),
        applicable_validators=_in_order,
    )


def _number_check(classes: Any) -> Callable[[Any, Any], bool]:
    return lambda _, value: isinstance(value, classes) and not isinstance(value, bool)


_Validator = _validator(_DRAFT.META_SCHEMA)
_ValidatorWithoutIds = _validator({})


def explain(error: Any, path: str) -> str:
    """The message for what `jsonschema` found wrong. Its own print whole values."""
    for key in error.relative_path:
        path = f"a key of {path}" if key is KEY else inside(path, key)
    keyword, wanted, value = error.validator or "not", error.validator_value, plain(error.instance)
    if expected := _kinds(error):
        return refusal(path, " or ".join(dict.fromkeys(expected)), value)
    if keyword in _EXPECTED:
        return refusal(path, _EXPECTED[keyword].format(wanted), value)
    if keyword == "format":
        name = format_of(wanted)
        return refusal(path, f"a valid {name}{_EXAMPLES.get(name, '')}", value)
    if error.context:  # Those options say most that at least have the value's kind.
        near = [each for each in error.context if each.relative_path or not _kinds(each)]
        return ", or ".join(dict.fromkeys(explain(each, path) for each in near))
    if keyword == "oneOf":
        return f"{path} must fit only one of its forms, but fits several"
    if keyword == "not":
        return f"{path} must not be {preview(value, 60)}" if wanted else f"{path} is not allowed"
    if keyword == "uniqueItems":
        return f"{path} must not hold {preview(repeated(value)[0], 60)} twice"
    if keyword in ("required", "dependentRequired"):
        lists = [wanted] if keyword == "required" else [wanted.get(key, ()) for key in value]
        missing = next(key for keys in lists for key in keys if key not in value)
        return f"{inside(path, missing)} is required"
    if keyword == "contains":
        keyword, wanted = "minContains", error.schema.get("minContains", 1)
    if keyword.startswith(("min", "max")):
        unit = f"{_UNITS[keyword[3:]]}, not {len(value)}" if keyword[3:] in _UNITS else ""
        bound = "least" if keyword.startswith("min") else "most"
        return f"{path} must have at {bound} {wanted} {unit or 'fitting items'}"
    return f"{path} is not valid: {error.message[:200]}"


def _kinds(error: Any) -> list[str]:
    """What the value should have been, if it is not even of the right kind."""
    wanted = error.validator_value
    if error.validator == "type":
        return [TYPES[name] for name in ([wanted] if isinstance(wanted, str) else wanted)]
    if error.validator in ("const", "enum"):
        options = [wanted] if error.validator == "const" else wanted
        return [preview(option, 40) for option in options[:20]] + ["..."] * (len(options) > 20)
    each = [[] if inner.relative_path else _kinds(inner) for inner in error.context]
    return [kind for kinds in each for kind in kinds] if all(each) else []


def format_of(name: object) -> str:
    return str(name).rstrip("0123456789")  # pydantic writes "uuid4"


def repeated(items: list[Any]) -> list[Any]:
    """The first item that occurs twice, in a list, or an empty list."""
    buckets: dict[object, list[Any]] = {}
    for item in items:
        value = plain(item)
        bucket = buckets.setdefault(value if isinstance(value, str | int | float) else None, [])
        if any(same(item, earlier) for earlier in bucket):
            return [item]
        bucket.append(item)
    return []
