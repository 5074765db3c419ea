"""The messages for what `jsonschema` found wrong with an answer. Its own print whole values."""

from __future__ import annotations

from typing import Any

from flowfn._codec.answers.json_values import inside, plain, refusal, same
from flowfn._codec.preview import preview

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


def explain(error: Any, path: str) -> str:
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
